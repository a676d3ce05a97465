"""Give every buffer one index, and every realized region an allocation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsched.arith.widen import widened
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import INT64, DataType
from tensorsched.tir.expr import BufferLoad, PrimExpr, Ramp, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import cast, const, is_const
from tensorsched.tir.stmt import Allocate, BufferRealize, Stmt
from tensorsched.tir.walk import redirect, rewrite, statements


def _size(buffer: Buffer) -> PrimExpr:
    if buffer.strides:
        return widened(buffer.strides[0]) * widened(buffer.shape[0])
    size = const(1, INT64)
    for extent in buffer.shape:
        size *= widened(extent)
    return size


def flat_view(buffer: Buffer, dtype: DataType | None = None) -> Buffer:
    """All of the memory of `buffer`, along one axis."""
    return Buffer(buffer.data, dtype or buffer.dtype, (_size(buffer),), buffer.name)


def flat_index(buffer: Buffer, indices: Sequence[PrimExpr], start: Any = 0) -> PrimExpr:
    """How many elements past `buffer.data` an element lies, plus `start`. The simplifier narrows it."""
    if indices and type(indices[-1]) is Ramp:
        *leading, ramp = indices
        stride = cast(ramp.operands[1], INT64) * (widened(buffer.strides[-1]) if buffer.strides else 1)
        return Ramp(flat_index(buffer, [*leading, ramp.operands[0]], start), stride, ramp.dtype.lanes)
    offset = const(0, INT64)
    for axis, index in enumerate(indices):
        index = cast(index, INT64.with_lanes(index.dtype.lanes))
        if buffer.strides:
            offset += index * widened(buffer.strides[axis])
        else:
            offset = offset * widened(buffer.shape[axis]) + index
    return offset + widened(buffer.elem_offset) + start


def flatten(func: PrimFunc) -> PrimFunc:
    views: dict[tuple[Var, DataType], Buffer] = {}
    starts = {
        stmt.buffer.data: [bound.min for bound in stmt.bounds]
        for stmt in statements(func.body)
        if type(stmt) is BufferRealize and not all(is_const(bound.min, 0) for bound in stmt.bounds)
    }

    def move(access: Any) -> BufferLoad | None:
        buffer, indices = access.buffer, access.indices
        if buffer.data in starts:
            indices = [index - start for index, start in zip(indices, starts[buffer.data], strict=True)]
        elif len(buffer.shape) == 1 and not buffer.strides and is_const(buffer.elem_offset, 0):
            return None
        key = (buffer.data, buffer.dtype)
        if key not in views:
            views[key] = flat_view(buffer)
        return BufferLoad(views[key], [flat_index(buffer, indices)])

    def allocate(stmt: BufferRealize) -> Stmt:
        buffer = stmt.buffer
        return Allocate(buffer.data, buffer.dtype, [_size(buffer)], stmt.condition, stmt.body, span=stmt.span)

    return func.with_body(rewrite(redirect(func.body, move), {BufferRealize: allocate}))
