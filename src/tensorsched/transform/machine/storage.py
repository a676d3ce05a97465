"""Make every buffer hold plain scalars: a vector element is its lanes, a bool a byte and a half its bits."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import INT64, DataType
from tensorsched.tir.expr import Broadcast, BufferLoad, PrimExpr, Ramp, is_call
from tensorsched.tir.operators import cast, const, if_then_else, reinterpret
from tensorsched.tir.stmt import BufferStore, Stmt, guarded
from tensorsched.tir.traverse import rebuilt
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.rewriting import (
    Rewriter,
    constant_stride,
    each_repeated,
    element_address,
    flat_buffer,
    from_lanes,
    lane_of,
)
from tensorsched.transform.machine.unit import Function, Unit


def stored_dtype(dtype: DataType) -> DataType:
    """The scalars that memory holds for `dtype`."""
    is_bits = dtype.is_bool or (dtype.is_float and dtype.bits < 32)
    return DataType(f"uint{8 * dtype.scalar.bytes}") if is_bits else dtype.scalar


def converted(value: PrimExpr, dtype: DataType) -> PrimExpr:
    return cast(value, dtype) if dtype.is_bool or value.dtype.is_bool else reinterpret(dtype, value)


def _uniform(mask: PrimExpr | None) -> PrimExpr | None:
    """The one condition of a mask that is the same in every lane."""
    return (
        lane_of(mask, 0) if mask is not None and (mask.dtype.lanes == 1 or type(mask) is Broadcast) else None
    )


def _scalar_index(index: Any, width: int) -> PrimExpr:
    """The positions of the scalars in the elements at `index`, which have `width` lanes each."""
    lanes = index.dtype.lanes * width
    if index.dtype.lanes == 1 or constant_stride(index) == 1:
        return Ramp(cast(lane_of(index, 0), INT64) * width, 1, lanes)
    first = cast(index, INT64.with_lanes(index.dtype.lanes)) * width
    return each_repeated(first, width) + from_lanes([const(lane % width, INT64) for lane in range(lanes)])


def lower_storage(function: Function, unit: Unit) -> Function:
    views: dict[Buffer, Buffer] = {}

    def place(buffer: Buffer, index: PrimExpr, mask: PrimExpr | None = None) -> BufferLoad:
        dtype, width = stored_dtype(buffer.dtype), buffer.dtype.lanes
        if dtype is not buffer.dtype:
            buffer = views.setdefault(buffer, flat_buffer(buffer.data, dtype))
        index = index if width == 1 else _scalar_index(index, width)
        if mask is not None and mask.dtype.lanes < index.dtype.lanes:
            mask = each_repeated(mask, index.dtype.lanes // mask.dtype.lanes)
        return BufferLoad(buffer, [index], mask)

    def lower(node: Any, operands: list[PrimExpr]) -> PrimExpr:
        if type(node) is BufferLoad:
            load: Any = place(node.buffer, *operands)
            if (condition := _uniform(load.predicate)) is not None:
                load = if_then_else(condition, load.buffer[load.indices], const(0, load.dtype))
            return converted(load, node.dtype)
        if is_call(node, "tir.address_of"):
            load = place(node.args[0].buffer, rewriter(node.args[0].indices[0]))
            return element_address(load.buffer.data, lane_of(load.indices[0], 0), load.buffer.dtype)
        return rebuilt(node, operands)

    def store(stmt: BufferStore) -> Stmt:
        value, *position = map(rewriter, stmt.expressions)
        load = place(stmt.buffer, *position)
        condition = _uniform(load.predicate)
        mask = load.predicate if condition is None else None
        stored = BufferStore(load.buffer, converted(value, load.dtype), load.indices, mask)
        return stored if condition is None else guarded(condition, stored)

    rewriter = Rewriter(lower)
    return function._replace(body=rewrite(function.body, {BufferStore: store, Stmt: rewriter.statement}))
