"""`transform_layout`: storing a tensor's elements in another order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.arith.form import Compound
from tensorsched.error import call_user
from tensorsched.te.define import index_names
from tensorsched.te.operation import ComputeOp, PlaceholderOp
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import FloorDiv, FloorMod, Var, convert
from tensorsched.tir.reducer import as_tuple

if TYPE_CHECKING:
    from tensorsched.te.stage import Stage

AXIS_SEPARATOR = "axis_separator"  # All memory here is flat, so a separator changes nothing.


class Digit(NamedTuple):
    """`(index[axis] // unit) % radix`, with no remainder taken if `radix` is None."""

    axis: int
    unit: int
    radix: int | None

    def extent(self, facts: Facts, shape: Sequence[Form]) -> Form:
        return facts.ceildiv(shape[self.axis], self.unit) if self.radix is None else Form.of(self.radix)

    def of(self, facts: Facts, indices: Sequence[Form]) -> Form:
        quotient = facts.floordiv(indices[self.axis], self.unit)
        return quotient if self.radix is None else facts.floormod(quotient, self.radix)


class Layout(NamedTuple):
    """Each stored axis as digits of the tensor's own, most significant first."""

    axes: tuple[tuple[Digit, ...], ...]

    def stored_axis(self, axis: int) -> int:
        """The outermost stored axis that holds a digit of the tensor's `axis`."""
        return next((n for n, digits in enumerate(self.axes) if axis in (digit.axis for digit in digits)), 0)

    def shape(self, facts: Facts, shape: Sequence[Form]) -> list[Form]:
        extents = []
        for digits in self.axes:
            extents.append(ONE)
            for digit in digits:
                extents[-1] *= digit.extent(facts, shape)
        return extents

    def indices(self, facts: Facts, shape: Sequence[Form], indices: Sequence[Form]) -> list[Form]:
        stored = []
        for digits in self.axes:
            stored.append(ZERO)
            for digit in digits:
                stored[-1] = stored[-1] * digit.extent(facts, shape) + digit.of(facts, indices)
        return stored


def _digit(atom: Any, variables: Sequence[Var]) -> Digit | None:
    """The digit that a term of an index is, if it is one."""
    sizes: dict[type, int] = {}
    for kind in (FloorMod, FloorDiv):
        if type(atom) is Compound and atom.kind is kind and atom.b.value:
            sizes[kind], atom = atom.b.value, atom.a.atom
    axes = [n for n, variable in enumerate(variables) if variable is atom]
    return Digit(axes[0], sizes.get(FloorDiv, 1), sizes.get(FloorMod)) if axes else None


def _parse(stage: Stage, function: Callable[..., Any]) -> tuple[Layout, list[list[Digit]]]:
    """The layout, and each of the tensor's axes as its digits, least significant first."""
    tensor = stage.op.output(0)
    variables = [Var(name) for name in index_names(function, tensor.ndim, f"The layout of {stage.name}")]
    written = [index for index in as_tuple(call_user(function, *variables)) if index is not AXIS_SEPARATOR]
    facts = Facts.of_sizes([*variables, *tensor.shape])
    shape = [facts.unbounded(extent) for extent in tensor.shape]
    forms = [facts.unbounded(convert(index)) for index in written]
    axes = [
        [_digit(atom, variables) for atom in sorted(form.terms, key=form.terms.__getitem__)] for form in forms
    ]
    layout = Layout(tuple(tuple(digit for digit in reversed(axis) if digit) for axis in axes))
    digits = [digit for axis in layout.axes for digit in axis]
    chains = [
        sorted((d for d in digits if d.axis == axis), key=lambda d: d.unit) for axis in range(tensor.ndim)
    ]

    def covers(chain: list[Digit], extent: Form) -> bool:
        reach = 1  # The indices that the digits so far tell apart; 0 for all.
        for digit in chain:
            if digit.unit != reach:
                return False
            reach *= digit.radix or 0
        return reach == 0 or facts.nonnegative(-extent + reach)

    rebuilt = layout.indices(facts, shape, list(map(Form.of, variables)))
    if not all(map(covers, chains, shape)) or list(map(facts.expr, rebuilt)) != list(map(facts.expr, forms)):
        raise stage.refusal(
            f"cannot store element {variables} at {written}. A layout may only split axes by constants, "
            "reorder them and fuse them, and must give every element a place of its own."
        )
    return layout, chains


def transform(stage: Stage, function: Callable[..., Any]) -> list[IterVar] | None:
    """Give `stage` its layout, and loops that write it in order."""
    if not isinstance(stage.op, ComputeOp | PlaceholderOp) or stage.layout or stage.relations:
        raise stage.refusal(
            "transform_layout works once on a placeholder or a te.compute, before any split or fuse."
        )
    if not callable(function):
        raise stage.refusal("transform_layout needs a function, such as `lambda i, j: [j, i]`.")
    stage.require_replaceable(stage.leaf_iter_vars, "lay out")
    stage.layout, chains = _parse(stage, function)
    if not isinstance(stage.op, ComputeOp):
        return None
    loops = {}
    for axis, chain in zip(stage.op.axis, chains, strict=True):
        for digit in chain[:-1]:
            axis, loops[digit] = stage.split(axis, digit.radix)
        loops.update(dict.fromkeys(chain[-1:], axis))
    stage.reorder(*(loops[digit] for digits in stage.layout.axes for digit in digits))
    return [stage.fuse(*(loops[digit] for digit in digits)) for digits in stage.layout.axes]
