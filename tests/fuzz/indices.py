"""Shapes and indices, as Python text. The sizes of the run are known, and so is each index's range."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

_NUMPY_TE = SimpleNamespace(min=np.minimum, max=np.maximum, truncmod=np.fmod, abs=np.abs)


class Size(NamedTuple):
    text: str
    value: int

    def mapped(self, template, *others):
        """The size that `template` makes of this one and `others`: a plain number unless one is symbolic."""
        sizes = (self, *others)
        value = eval(template.format(*(size.value for size in sizes)))
        if all(size.text.isdigit() for size in sizes):
            return fixed(value)
        return Size(f"({template.format(*(size.text for size in sizes))})", value)


def fixed(value):
    return Size(str(value), value)


def listed(texts):
    """The text of a tuple."""
    texts = list(texts)
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


class Space:
    """The axes that an expression may use, each with its size."""

    def __init__(self, dice, sizes, axes):
        self.dice, self.sizes, self.axes = dice, sizes, dict(axes)

    def values(self, index):
        """All that `index` can come to. An empty axis counts as 0, since at other sizes it is not empty."""
        grids = np.meshgrid(*(np.arange(max(size.value, 1)) for size in self.axes.values()), indexing="ij")
        return np.asarray(
            eval(index, {"te": _NUMPY_TE, **self.sizes, **dict(zip(self.axes, grids, strict=True))})
        )

    def index(self):
        dice = self.dice
        if not self.axes:
            return str(dice.below(3))
        a, b, c = dice.pick(self.axes), dice.pick(self.axes), dice.between(2, 5)
        forms = {
            a: 12,
            f"{a} + {c - 1}": 3,
            f"{a} - {c - 1}": 3,
            f"{a} + {b}": 3,
            f"{a} - {b}": 1,
            f"{a} * {c}": 1,
            f"{a} * {c} + {b} - 1": 2,
            f"{self.axes[a].text} - 1 - {a}": 2,
            f"{a} // {c}": 2,
            f"{a} % {c}": 2,
            f"({a} + {b} * {c} - 3) // {dice.between(2, 7)}": 1,
            f"({a} * {c} + {b}) % {dice.between(2, 7)}": 1,
            f"{a} // {c} * {c} + {b} % 2": 1,
            f"te.truncmod({a} - 4, {c}) + {c - 1}": 1,
            f"te.min({a}, {b} + 1)": 1,
            f"te.abs({a} - {c})": 1,
            f"{a} * {b}": 1,
            f"{a} ^ 1": 1,
            str(c - 2): 1,
        }
        return dice.weighted(forms)

    def condition(self):
        if not self.axes:
            return f"te.const({self.dice.chance(50)})"
        a, b = self.dice.pick(self.axes), self.index()
        return self.dice.pick(
            [f"{a} < 3", f"{a} % 3 != 1", f"{a} <= ({b})", f"{a} + ({b}) > 4", f"{a} == ({b})"]
        )

    def fitted(self, index, size):
        """`index` kept within `size`, and the conditions under which it may be read."""
        values = self.values(index)
        if self.axes.get(index) == size or (values.min() >= 0 and values.max() < size.value):
            return index, []
        way = self.dice.pick(["pad", "pad", "clamp", "wrap"]) if size.value else "pad"
        if way != "pad":
            return self.forced(index, size, way), []
        bounds = [
            (values.min() < 0, f"({index}) >= 0"),
            (values.max() >= size.value, f"({index}) < {size.text}"),
        ]
        return index, [condition for needed, condition in bounds if needed]

    def forced(self, index, size, way):
        return f"({index}) % {size.text}" if way == "wrap" else f"te.max(te.min({index}, {size.text} - 1), 0)"


def derived_shape(dice, shape, reduces):
    """A stage's own axes and reduction axes, as names with sizes, and how they index a tensor of `shape`."""
    spatial, reduced, indices = {}, {}, []

    def axis(size, group=spatial):
        name = ("ijxyzw" if group is spatial else "kpqruv")[len(group)]
        group[name] = size
        return name

    pending = list(shape)
    while pending:
        size, c = pending.pop(0), dice.between(2, 4)
        ways = {
            "same": 12,
            "reduce": 14 * reduces,
            "window": 4 * reduces * (size.value >= c),
            "shift": 2 * (size.value >= c),
            "pad": 2,
            "stride": 2,
            "repeat": 1,
            "reverse": 1,
            "flatten": 2 * bool(pending and pending[0].value),
            "fold": len(spatial) + len(pending) < 3,
        }
        match dice.weighted(ways):
            case "same":
                indices.append(axis(size))
            case "reduce":
                indices.append(axis(size, reduced))
            case "window":
                stride = dice.between(1, 2)
                count = size.mapped(f"({{}} - {c}) // {stride} + 1")
                indices.append(f"{axis(count)} * {stride} + {axis(fixed(c), reduced)} - {dice.below(2)}")
            case "shift":
                indices.append(f"{axis(size.mapped(f'{{}} - {c}'))} + {dice.between(0, c)}")
            case "pad":
                indices.append(f"{axis(size.mapped(f'{{}} + {c}'))} - {c // 2}")
            case "stride":
                indices.append(f"{axis(size.mapped(f'({{}} + {c - 1}) // {c}'))} * {c}")
            case "repeat":
                indices.append(f"{axis(size.mapped('{} * 2'))} // 2")
            case "reverse":
                indices.append(f"{size.text} - 1 - {axis(size)}")
            case "flatten":
                inner = pending.pop(0)
                name = axis(size.mapped("{} * {}", inner))
                indices += [f"{name} // {inner.text}", f"{name} % {inner.text}"]
            case "fold":
                indices.append(f"{axis(size.mapped(f'{{}} // {c}'))} * {c} + {axis(fixed(c))}")
    if reduces and not reduced:
        axis(fixed(dice.between(0, 5)), reduced)
    if len(spatial) < 3 and dice.chance(25):
        axis(fixed(dice.pick([2, 1, 3, 4, 7, 8])))
    order = dice.shuffled(spatial) if dice.chance(30) else spatial
    return {name: spatial[name] for name in order}, reduced, indices
