"""Spell out with shifts the reinterpretations that change the number of lanes, which C cannot write."""

from __future__ import annotations

import functools
from typing import Any

from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import Call, PrimExpr, Shuffle, is_call
from tensorsched.tir.operators import bitwise_or, cast, const, reinterpret
from tensorsched.tir.traverse import rebuilt
from tensorsched.transform.machine.calls import EXTERNAL_CALLS
from tensorsched.transform.machine.rewriting import each_repeated, from_lanes, integer_like, rewrite_nodes
from tensorsched.transform.machine.unit import Function, Unit


def _regrouped(value: PrimExpr, dtype: DataType) -> PrimExpr:
    """The bits of `value` as `dtype`. The first lane is the least significant."""
    source, target = integer_like(value.dtype), integer_like(dtype)
    bits = reinterpret(source, value)
    if source.lanes > target.lanes:
        ratio = source.lanes // target.lanes
        parts = [cast(Shuffle([bits], range(at, source.lanes, ratio)), target) for at in range(ratio)]
        shifted = [part << at * source.bits for at, part in enumerate(parts)]
        return reinterpret(dtype, functools.reduce(bitwise_or, shifted))
    ratio = target.lanes // source.lanes
    counts = from_lanes([const(lane % ratio * target.bits, source.scalar) for lane in range(target.lanes)])
    return reinterpret(dtype, cast(each_repeated(bits, ratio) >> counts, target))


def _passed(argument: PrimExpr) -> PrimExpr:
    """Functions such as CUDA's `__dp4a` take four bytes as one integer."""
    dtype = argument.dtype
    return _regrouped(argument, DataType(f"{dtype.kind}32")) if dtype in ("int8x4", "uint8x4") else argument


def lower_packing(function: Function, unit: Unit) -> Function:
    def lower(node: Any, operands: list[PrimExpr]) -> PrimExpr:
        if is_call(node, "tir.reinterpret") and operands[0].dtype.lanes != node.dtype.lanes:
            return _regrouped(operands[0], node.dtype)
        if type(node) is Call and node.op.name in EXTERNAL_CALLS:
            operands = list(map(_passed, operands))
        return rebuilt(node, operands)

    return rewrite_nodes(function, lower)
