"""Random tensor graphs. Each is written as a program, which is then run, so that a failure can be printed."""

import math
from typing import NamedTuple

from tensorsched import TVMError
from tensorsched.te.dependencies import producers_first
from tensorsched.tir.dtype import DataType

from . import terms
from .indices import Size, Space, derived_shape, fixed, listed
from .terms import Term

_HEADER = ["import numpy as np", "import tensorsched as ts", "from tensorsched import te, tir", ""]
_EXTENTS = {
    4: 6,
    2: 3,
    3: 6,
    5: 6,
    6: 3,
    7: 6,
    8: 6,
    12: 3,
    13: 5,
    16: 4,
    17: 3,
    31: 2,
    64: 1,
    67: 1,
    1: 5,
    0: 1,
}
# With these, an automatic schedule has several tiles, threads and long reductions.
_LARGE_EXTENTS = {64: 5, 3: 4, 37: 5, 48: 3, 100: 3, 131: 3, 256: 2, 9: 2, 16: 3, 1000: 1, 20011: 1, 1: 1}


class Graph(NamedTuple):
    source: str
    names: dict  # All that the source defines.
    outputs: list  # The operations to schedule.
    args: list
    sizes: dict  # The value of each variable, by name. The graph reads in range at these sizes.


class _Tensor(NamedTuple):
    name: str
    shape: list
    element: Term  # What is known of each element.


def random_graph(dice, max_stages=5, is_large=False):
    writer = _Writer(dice, is_large)
    for _ in range(dice.between(1, max_stages)):
        writer.add_stage()
    source = writer.finish()
    names = {}
    try:
        exec(compile(source, "<graph>", "exec"), names)
    except TVMError as error:
        if "Cannot shift" not in str(error):  # Folding has made a count that is out of range a constant.
            raise
        return random_graph(dice, max_stages, is_large)
    outputs = [names[name].op for name in writer.outputs]
    for arg in reversed(
        names["args"]
    ):  # Folding a constant condition may have dropped a stage's only reader.
        if arg.name.startswith("T") and arg.op not in producers_first(outputs):
            outputs.append(arg.op)
    return Graph(source, names, outputs, names["args"], writer.sizes)


def _count(sizes):
    return math.prod(max(size.value, 1) for size in sizes)


class _Writer:
    def __init__(self, dice, is_large):
        self.dice, self.lines = dice, []
        self.extents = _LARGE_EXTENTS if is_large else _EXTENTS
        self.max_elements, self.max_steps = (30_000, 1000) if is_large else (1000, 200)
        self.sizes = {name: dice.weighted(self.extents) for name in "nm"} if dice.chance(25) else {}
        self.lanes = dice.pick([4, 2]) if dice.chance(4) else 1
        self.favourite = self.dtype(terms.DTYPES)
        self.inputs, self.stages, self.outputs = [], [], []  # A stage is the list of its outputs.
        self.read = set()
        self.placeholder(self.new_shape())

    def dtype(self, weights):
        return DataType(self.dice.weighted(weights)).with_lanes(self.lanes)

    def usual_dtype(self, usual):
        return self.dtype(terms.DTYPES) if self.dice.chance(20) else usual

    def new_shape(self):
        shape = []
        for _ in range(self.dice.weighted({1: 6, 2: 10, 3: 4, 4: 1, 0: 1})):
            name = self.dice.pick(self.sizes) if self.sizes and self.dice.chance(60) else None
            size = Size(name, self.sizes[name]) if name else fixed(self.dice.weighted(self.extents))
            shape.append(size if _count([*shape, size]) <= self.max_elements else fixed(1))
        return shape

    def placeholder(self, shape, dtype=None):
        name, dtype = f"A{len(self.inputs)}", dtype or self.usual_dtype(self.favourite)
        self.lines.append(
            f"{name} = te.placeholder({listed(size.text for size in shape)}, '{dtype}', '{name}')"
        )
        self.inputs.append(_Tensor(name, shape, Term("", dtype)))
        return self.inputs[-1]

    def tensors(self):
        """All that can be read, the newest first."""
        computed = [tensor for stage in reversed(self.stages) for tensor in stage]
        return computed + [tensor for tensor in self.inputs if tensor.element.dtype.lanes == self.lanes]

    def gather(self, space, size):
        """An index into `size` that comes from an integer tensor."""
        dice = self.dice
        tables = [each for each in self.tensors() if each.element.dtype.is_integer and self.lanes == 1]
        if tables and dice.chance(50):
            index = self.load(space, dice.pick(tables), may_gather=False).text
        else:
            axes = dice.shuffled(space.axes)[:1]
            table = self.placeholder(
                [space.axes[axis] for axis in axes], DataType(dice.pick(["int32", "int64"]))
            )
            index = self.load(space, table, axes).text
            if dice.chance(40):
                self.inputs[-1] = table._replace(element=Term("", DataType("handle")))  # For this use only.
                return index
        scrambled = dice.pick([index, f"{index} - 3", f"{index} * 1103515245 + 12345"])
        return space.forced(scrambled, size, dice.pick(["wrap", "clamp"]))

    def load(self, space, tensor, indices=None, may_gather=True):
        self.read.add(tensor.name)
        texts, conditions = [], []
        for position, size in enumerate(tensor.shape):
            if indices is None and may_gather and size.value and self.dice.chance(8):
                texts.append(self.gather(space, size))
                continue
            index, needed = space.fitted(space.index() if indices is None else indices[position], size)
            texts.append(index)
            conditions += needed
        term = tensor.element._replace(
            text=f"{tensor.name}[{', '.join(texts)}]" if texts else f"{tensor.name}()"
        )
        if conditions:
            return terms.chosen(
                f"te.all({', '.join(conditions)})", term, terms.constant(self.dice, term.dtype)
            )
        return term

    def operand(self, space, dtype, main, indices):
        dice = self.dice
        readable = [each for each in self.tensors() if each.element.dtype != "handle"]
        readable = [each for each in readable if dtype.is_float or each.element.is_exact]
        ways = {
            "constant": 3,
            "other": 6,
            "neighbour": 4 * bool(indices),
            "input": 4,
            "axes": 2 * bool(space.axes),
        }
        match dice.weighted(ways):
            case "constant":
                return terms.constant(dice, dtype)
            case "other":
                term = self.load(space, dice.pick(readable))
            case "neighbour":
                term = self.load(space, main, [f"({index}) + {dice.between(-1, 2)}" for index in indices])
            case "input":
                axes = dice.shuffled(space.axes)[: dice.between(1, 2)]
                shape = [space.axes[axis] for axis in axes]
                term = (
                    self.load(space, self.placeholder(shape), axes)
                    if _count(shape) <= self.max_elements
                    else None
                )
            case "axes":
                factor = dice.pick([1, 5, 1103515245])
                term = Term(f"({dice.pick(space.axes)} * {factor} + ({space.index()}))", DataType("int32"))
        return terms.converted(dice, term, dtype) if term else terms.constant(dice, dtype)

    def expression(self, space, main, indices, dtype=None):
        dice, term = self.dice, self.load(space, main, indices)
        dtype = dtype or self.usual_dtype(term.dtype)
        dtype = dtype if dtype.is_float or term.is_exact else term.dtype
        term = terms.converted(dice, term, dtype)
        for _ in range(dice.weighted({1: 5, 0: 2, 2: 3, 3: 1})):
            other = self.operand(space, dtype, main, indices)
            if dice.chance(12):
                if dtype.is_float and dice.chance(30):
                    other = Term(f"te.const(np.nan, '{dtype}')", dtype, False)
                term = terms.chosen(space.condition(), term, other)
            else:
                term = terms.combined(dice, term, other)
        return term

    def define(self, name, axes, body, elements):
        names = [name, *(f"{name}_{n}" for n in range(1, len(elements)))]
        shape = listed(size.text for size in axes.values())
        self.lines.append(
            f"{', '.join(names)} = te.compute({shape}, lambda {', '.join(axes)}: {body}, '{name}')"
        )
        return [
            _Tensor(each, list(axes.values()), element) for each, element in zip(names, elements, strict=True)
        ]

    def add_stage(self):
        dice, name = self.dice, f"T{len(self.stages)}"
        tensors = [each for each in self.tensors() if each.element.dtype != "handle"]
        main = dice.pick(tensors) if dice.chance(25) else tensors[0]
        kind = dice.weighted({"map": 12, "reduction": 8, "scan": bool(main.shape and main.shape[0].value)})
        if kind == "scan":
            self.stages.append(self.scan(name, main))
            return
        axes, reduced, indices = derived_shape(dice, main.shape, kind == "reduction")
        if (
            _count(axes.values()) > self.max_elements
            or _count(reduced.values()) > self.max_steps
            or len(axes) > 4
        ):
            axes, reduced = dict(zip("ijxy", main.shape, strict=False)), {}
            indices = list(axes)
        space = Space(dice, self.sizes, axes | reduced)
        indices = None if dice.chance(15) else indices
        term = self.expression(space, main, indices)
        if reduced:
            self.stages.append(self.reduction(name, axes, reduced, term))
            return
        elements = [term, self.expression(space, main, indices)] if dice.chance(5) else [term]
        body = term.text if len(elements) == 1 else listed(each.text for each in elements)
        self.stages.append(self.define(name, axes, body, elements))

    def bounds(self, spatial, size):
        """The text of a range within `size`, which may depend on the element."""
        dice = self.dice
        way = dice.weighted({"whole": 24, "late": 2, "triangle": 3 * bool(spatial.axes), "ragged": 1})
        if way == "whole" or not size.value:
            return f"0, {size.text}"
        if way == "late":
            return f"1, {size.text}"
        end = f"{dice.pick(spatial.axes)} + 1" if way == "triangle" else self.gather(spatial, size)
        end = f"te.min(({end}).astype('int32'), {size.text})"
        return dice.pick([f"0, {end}", f"{end}, {size.text}"])

    def reduction(self, name, axes, reduced, term):
        dice = self.dice
        spatial, space = Space(dice, self.sizes, axes), Space(dice, self.sizes, axes | reduced)
        position = " + ".join(f"{axis} * {self.max_steps**n}" for n, axis in enumerate(reduced))
        reducer, sources, elements = terms.reduced(
            dice, term, _count(reduced.values()), f"({position}) % 30011"
        )
        options = f", where={space.condition()}" if dice.chance(20) else ""
        if len(sources) == 1 and dice.chance(20):
            start = self.operand(spatial, term.dtype, None, None)
            options += f", init={start.text}"
            is_exact = elements[0].is_exact and start.is_exact
            elements = [elements[0]._replace(is_exact=is_exact, bound=elements[0].bound + start.bound)]
        source = sources[0] if len(sources) == 1 else listed(sources)
        call = f"{reducer}({source}, axis=[{', '.join(reduced)}]{options})"
        made = [f"te.reduce_axis(({self.bounds(spatial, size)}), '{axis}')" for axis, size in reduced.items()]
        return self.define(name, axes, f"(lambda {', '.join(reduced)}: {call})({', '.join(made)})", elements)

    def scan(self, name, main):
        dice, axes = self.dice, dict(zip("tijx", main.shape, strict=False))
        dtype, rows = main.element.dtype, min(dice.between(1, 2), main.shape[0].value)
        space, first = Space(dice, self.sizes, axes), Space(dice, self.sizes, axes | {"t": fixed(rows)})
        start = self.expression(first, main, list(axes), dtype)
        self.define(f"{name}_init", first.axes, start.text, [start])
        shape = listed(size.text for size in main.shape)
        self.lines.append(f"{name}_state = te.placeholder({shape}, '{dtype}', '{name}_state')")

        def across(tensor, row):
            others = [
                f"({axis} + {dice.below(3)}) % {size.text}" if size.value else axis
                for axis, size in axes.items()
            ]
            indices = [row, *(others[1:] if dice.chance(50) else list(axes)[1:])]
            return Term(f"{tensor}[{', '.join(indices)}]", dtype, not dtype.is_float, 8)

        def step(earlier):
            fresh = self.expression(space, main, list(axes), dtype)
            if not dtype.is_float:
                return terms.combined(dice, earlier, fresh)
            return Term(
                f"{earlier.text} * {terms.number(0.5, dtype).text} + {fresh.text}", dtype, False, math.inf
            )

        term = step(across(f"{name}_state", f"t - {dice.between(1, rows)}"))
        if dice.chance(40):
            self.define(f"{name}_cell", axes, term.text, [term])
            term = step(across(f"{name}_cell", "t"))
        self.define(f"{name}_update", axes, term.text, [term])
        self.lines.append(f"{name} = te.scan({name}_init, {name}_update, {name}_state, name='{name}')")
        return [_Tensor(name, main.shape, term)]

    def finish(self):
        args = [tensor.name for tensor in self.inputs]
        for stage in self.stages:
            names = [tensor.name for tensor in stage]
            if self.read.isdisjoint(names) or self.dice.chance(8):
                self.outputs.append(names[0])
                args += names
            elif self.dice.chance(8):
                args += names
        in_shapes = {size.text for tensor in self.inputs for size in tensor.shape}
        args += [name for name in self.sizes if name not in in_shapes or self.dice.chance(10)]
        kinds = ["te.var('{}')", "te.size_var('{}')"]
        variables = [f"{name} = {self.dice.pick(kinds).format(name)}" for name in self.sizes]
        return "\n".join([*_HEADER, *variables, *self.lines, f"args = [{', '.join(args)}]", ""])
