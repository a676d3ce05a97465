"""The gradient of a sliding window, in the form that a forward convolution has.

Near a border, some places of the window belong to no reader. `solve` masks those terms, which costs a test
for each product and keeps the operands out of tiles. Reading zeros from padded operands costs neither.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.arith import ZERO, Facts, Form
from tensorsched.te.define import compute
from tensorsched.te.gradient.derivatives import only_if
from tensorsched.te.gradient.reductions import copied_axes, reduction_stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import TRUE, Cast, FloatImm, Mul, PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import all_of
from tensorsched.tir.traverse import post_order, rewrite_expr

_MOST_GROWTH = 4  # Of an operand by its padding.
Margins = list[tuple[int, int]]  # For each axis, how many elements come before it and after it.


def _margins(load: Any, facts: Facts) -> Margins | None:
    """How far `load` reaches outside its tensor, if that is a known short way."""
    margins, growth = [], 1.0
    for index, extent in zip(load.indices, load.producer.shape, strict=True):
        place, size = facts.unbounded(index), facts.unbounded(extent)
        before, after = (
            0 if facts.nonnegative(room) else -facts.bounds_of(room)[0] for room in (place, size - 1 - place)
        )
        if index.reads or math.isinf(before + after):
            return None
        growth *= 1 + (before + after) / max(facts.bounds_of(size)[0], 1)
        margins.append((int(before), int(after)))
    return margins if growth <= _MOST_GROWTH else None


def _is_inside(index: Sequence[PrimExpr], tensor: Tensor, margins: Margins) -> PrimExpr:
    sides = list(zip(index, tensor.shape, margins, strict=True))
    lower = [place >= 0 for place, _, (before, _) in sides if before]
    return all_of(*lower, *(place < extent for place, extent, (_, after) in sides if after))


def _from_padded(load: Any, margins: Margins) -> PrimExpr:
    tensor = load.producer

    def element(*index: Var) -> PrimExpr:
        inner = [place - before for place, (before, _) in zip(index, margins, strict=True)]
        return only_if(_is_inside(inner, tensor, margins), tensor(*inner))

    if not any(map(sum, margins)):
        return load
    shape = [extent + sum(margin) for extent, margin in zip(tensor.shape, margins, strict=True)]
    padded = compute(shape, element, f"{tensor.name}.padded")
    return padded(*(place + before for place, (before, _) in zip(load.indices, margins, strict=True)))


def _keeps_zero(node: Any) -> bool:
    """Whether it may be part of a product that is zero if any of its loads is."""
    return type(node) in (Mul, FloatImm, ProducerLoad) or (type(node) is Cast and node.value.dtype.is_float)


def masked_term(condition: PrimExpr, value: PrimExpr, axes: Sequence[IterVar]) -> PrimExpr:
    """`value` where `condition` holds and else zero, for a sum. `axes` are all that they depend on.

    If `value` is a product of loads, and `condition` fails only where one is out of bounds, it has no mask.
    """
    nodes = list(post_order(value, enter=lambda node: node.dtype.is_float))
    if condition is TRUE or not all(map(_keeps_zero, nodes)):
        return only_if(condition, value)
    facts = Facts()
    for axis in axes:
        facts = facts.with_variable(axis.var, *map(facts.unbounded, (axis.dom.min, axis.dom.extent)))
    loads: list[Any] = [node for node in nodes if type(node) is ProducerLoad]
    margins: dict[int, Any] = {id(load): _margins(load, facts) for load in loads}
    if None in margins.values():
        return only_if(condition, value)
    for load in loads:
        facts = facts.assuming(_is_inside(load.indices, load.producer, margins[id(load)]))
    if not facts.proves(condition):
        return only_if(condition, value)
    return rewrite_expr(value, lambda x: _from_padded(x, margins[id(x)]) if id(x) in margins else x)


def cropped_sum(part: Any, axes: Sequence[IterVar]) -> PrimExpr:
    """`part`, which loads from a sum. If it takes a box out of that sum, then the sum over just that box.

    The gradient of a padding is such a box, and the gradient of its border is of no use.
    """
    op, facts = part.producer.op, Facts()
    pairs = zip(part.indices, axes, strict=False)
    shifts = [facts.unbounded(index) - Form.of(axis.var) for index, axis in pairs]
    is_box = len(op.axis) == len(axes) and all(
        shift.value is not None or facts.unbounded(axis.dom.extent) - 1 == ZERO
        for shift, axis in zip(shifts, axes, strict=True)
    )
    if op.reduction is None or not is_box:
        return part
    values = {axis.var: index for axis, index in zip(op.axis, part.indices, strict=True)}
    inner = copied_axes(op.reduce_axis, IterVar.CommReduce, values)
    return reduction_stage(op.name, list(axes), inner, op.reduction, values).body[0]
