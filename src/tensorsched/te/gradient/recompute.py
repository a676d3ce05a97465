"""Gradients that would share a broadcast each get their own copy of it.

All distances between two sets of points are never stored by a forward pass, because one reduction reads them
and so can work them out as it goes. Backwards, each input's gradient reads them. A schedule has one place for
a stage, so it would have to store them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorsched.te.dataflow import derived
from tensorsched.te.dependencies import producers_first
from tensorsched.te.gradient.reductions import copied_axes, reduction_stage
from tensorsched.te.operation import ComputeOp, Operation
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import IntImm, PrimExpr, ProducerLoad, Var
from tensorsched.tir.traverse import rewrite_expr, substitute_expr, touches_memory

_MOST_STEPS = 32  # Of a reduction that is cheaper to repeat than to store.
_MOST_STAGES = 24  # That one reader repeats, which keeps the graph's growth linear.
_EXPANSION = 4
_UNKNOWN = 1024  # What a symbolic extent is taken to be.


def _count(extents: Iterable[PrimExpr]) -> int:
    return math.prod(extent.value if type(extent) is IntImm else _UNKNOWN for extent in extents)


def _volume(op: Operation) -> int:
    return _count(op.output(0).shape)


def _broadcasts(ops: Sequence[Operation], kept: set[Operation]) -> dict[Operation, set[ComputeOp]]:
    """The cheap stages that are far larger than their sources, or carry on from one that is.

    With each come the stages that are repeated for it, itself among them.
    """
    found: dict[Operation, set[ComputeOp]] = {}
    for op in ops:
        if not isinstance(op, ComputeOp) or op in kept:
            continue
        producers, volume = {tensor.op for tensor in op.input_tensors}, _volume(op)
        repeated = {op}.union(*(found.get(each, ()) for each in producers))
        sources = {tensor.op for each in repeated for tensor in each.input_tensors} - repeated
        is_cheap = _count(axis.dom.extent for axis in op.reduce_axis) <= _MOST_STEPS
        expands = volume > _EXPANSION * sum(map(_volume, sources))
        carries_on = any(each in found and _volume(each) <= volume for each in producers)
        if is_cheap and (expands or carries_on) and len(repeated) <= _MOST_STAGES:
            found[op] = repeated
    return found


def _reading(op: ComputeOp, copies: Mapping[Operation, Operation]) -> ComputeOp:
    """A stage like `op`, which reads the copies in place of their originals."""

    def redirect(node: Any) -> PrimExpr:
        if type(node) is ProducerLoad and node.producer.op in copies:
            return ProducerLoad(copies[node.producer.op].output(node.producer.value_index), node.indices)
        return node

    values: dict[Var, PrimExpr] = {}
    axes = copied_axes(op.axis, IterVar.DataPar, values)
    if op.reduction is None:
        body = [substitute_expr(rewrite_expr(each, redirect, touches_memory), values) for each in op.body]
    else:
        inner = copied_axes(op.reduce_axis, IterVar.CommReduce, values)
        reduction: Any = rewrite_expr(op.reduction, redirect, touches_memory)
        every = reduction_stage(op.name, axes, inner, reduction, values).body
        body = [every[each.value_index] for each in op.body]  # type: ignore[attr-defined]
    return derived(op, op.name, axes, body)


def with_own_broadcasts(gradients: Sequence[Tensor], forward: set[Operation]) -> list[Tensor]:
    """`gradients`, where no two new stages share a broadcast. Other stages of `forward` stay as they are."""
    ops = producers_first(each.op for each in gradients)
    position = {op: n for n, op in enumerate(ops)}
    broadcasts = _broadcasts(ops, {each.op for each in gradients})
    copies: dict[Any, Any] = {}
    for op in ops:
        if op in broadcasts or op in forward:
            continue
        assert isinstance(op, ComputeOp)
        repeated = set[ComputeOp]().union(*(broadcasts.get(tensor.op, ()) for tensor in op.input_tensors))
        for each in (*sorted(repeated, key=position.__getitem__), op):
            copies[each] = _reading(each, copies)
        for each in repeated:
            del copies[each]
    return [copies.get(each.op, each.op).output(each.value_index) for each in gradients]
