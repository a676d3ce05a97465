"""Evaluating an expression at many points at once.

Every array has three axes, any of which may be 1 and broadcast: reduction step, output element and lane.
Both sides of a choice are computed. A load out of range does not raise but marks its value, a choice keeps
only the marks of the side taken, and a mark that reaches the result is an error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.error import TVMError
from tensorsched.te.reference.elements import Array, apply, held_as, intrinsic_name
from tensorsched.te.reference.slack import operation_slack
from tensorsched.tir import expr as nodes
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import INT32, INT64, DataType
from tensorsched.tir.expr import PrimExpr
from tensorsched.tir.guards import written_outcomes
from tensorsched.tir.traverse import Task, run


class OutOfRange(TVMError):
    """An access that is evaluated falls outside its tensor."""


class Value(NamedTuple):
    data: Array
    slack: Array | None = None  # See slack.py.
    marks: Array | None = None  # Where a load was out of range: its number, from 1.


def scalar(number: Any, dtype: DataType) -> Value:
    return Value(np.full((1, 1, 1), number, held_as(dtype)))


class Memory:
    """The elements of a tensor or a buffer, one row of lanes for each."""

    def __init__(self, shape: Sequence[int], dtype: DataType) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.data = np.zeros((math.prod(shape), dtype.lanes), held_as(dtype))
        self.slack: Array | None = None

    def read(self, offsets: Array) -> Value:
        """The scalars at `offsets`, which count lanes rather than elements."""
        if not self.data.size:
            return Value(np.zeros(offsets.shape, self.data.dtype))
        slack = None if self.slack is None else self.slack.take(offsets, mode="clip")
        return Value(self.data.take(offsets, mode="clip"), slack)

    def write(self, offsets: Array, value: Value) -> None:
        self.data.reshape(-1)[offsets] = value.data
        if self.slack is None and value.slack is not None:
            self.slack = np.zeros(self.data.shape)
        if self.slack is not None:
            self.slack.reshape(-1)[offsets] = 0 if value.slack is None else value.slack

    def offsets(self, elements: Array, lanes: int = 0) -> Array:
        """The offsets of the lanes of `elements`, each of which has `lanes` if not the usual number."""
        lanes = lanes or self.dtype.lanes
        if lanes == 1:
            return elements
        return (elements[..., None] * lanes + np.arange(lanes)).reshape(*elements.shape[:-1], -1)


def _is_index_arithmetic(node: PrimExpr) -> bool:
    is_signed_word = all(each.dtype in (INT32, INT64) for each in (node, *node.operands))
    return is_signed_word and isinstance(node, nodes.Binary | nodes.Cast)


def merged(*marks: Array | None) -> Array | None:
    present = [each for each in marks if each is not None]
    return functools.reduce(np.maximum, present) if present else None


def kept(marks: Array | None, condition: Array) -> Array | None:
    """The marks of a value that counts only where `condition` holds."""
    return None if marks is None else np.where(condition.any(axis=-1, keepdims=True), marks, 0)


class Evaluator:
    """`scope` maps variables to values, and tensors and data pointers to memory."""

    def __init__(self, scope: Mapping[Any, Any], tracks_slack: bool = False, regroups: bool = False) -> None:
        self.scope, self.tracks_slack = scope, tracks_slack
        self.regroups = regroups  # In a reducer, whose operations a schedule may give other operands.
        self._known: dict[tuple[int, bool], tuple[PrimExpr, Value]] = {}
        self._bad_loads: list[tuple[str, Sequence[Array], Sequence[int]]] = []

    def value(self, expr: PrimExpr, is_index: bool = False) -> Value:
        """`is_index` makes arithmetic on axes and sizes exact. Arithmetic on loaded values still wraps."""
        return run(self._visit(expr, is_index))

    def check(self, marks: Array | None) -> None:
        if marks is None or not marks.any():
            return
        point = np.unravel_index(np.argmax(marks > 0), marks.shape)
        name, indices, shape = self._bad_loads[marks[point] - 1]
        index = [each[point[0] % each.shape[0], point[1] % each.shape[1]] for each in indices]
        text = ", ".join(str(lanes[0] if lanes.size == 1 else lanes.tolist()) for lanes in index)
        raise OutOfRange(f"{name}[{text}] is out of range, as the shape of {name} is {tuple(shape)}.")

    def checked(self, expr: PrimExpr, is_index: bool = False) -> Value:
        value = self.value(expr, is_index)
        self.check(value.marks)
        return Value(value.data, value.slack)

    def data(self, expr: PrimExpr, is_index: bool = False) -> Array:
        return self.checked(expr, is_index).data

    def number(self, expr: PrimExpr) -> Any:
        """The value of an extent, or of anything else that is the same at every point."""
        return self.data(expr, is_index=True).item()

    def _visit(self, node: PrimExpr, is_index: bool = False) -> Task[Value]:
        is_index = is_index and bool(node.operands) and _is_index_arithmetic(node)
        key = (id(node), is_index)
        if key not in self._known:
            self._known[key] = (node, (yield from self.evaluate(node, is_index)))
        return self._known[key][1]

    def evaluate(self, node: Any, is_index: bool) -> Task[Value]:
        if isinstance(node, nodes.Var):
            return self.lookup(node)
        if isinstance(node, nodes.IntImm | nodes.FloatImm):
            return scalar(node.value, node.dtype)
        if type(node) is nodes.ProducerLoad:
            return (yield from self._tensor_load(node))
        if type(node) is nodes.BufferLoad:
            offsets, mask, marks = yield from self.locate(node.buffer, node.indices, node.predicate)
            data, slack, _ = self.lookup(node.buffer.data).read(offsets)
            return Value(np.where(mask, data, np.zeros_like(data)), slack, marks)
        if type(node) is nodes.Let:
            bound = yield self._visit(node.value)
            outer = self.scope, self._known
            self.scope, self._known = {**self.scope, node.var: bound}, {}
            body = yield self._visit(node.body)
            self.scope, self._known = outer
            return body._replace(marks=merged(bound.marks, body.marks))
        if not node.operands or node.operands[0].dtype.kind == "handle":
            raise TVMError(
                f"The reference evaluator cannot run `{node}`, which leaves the expression language."
            )
        is_exact = is_index and not node.reads
        is_index = is_exact or (is_index and type(node) in (nodes.Add, nodes.Sub, nodes.Mul))
        first = yield self._visit(node.operands[0], is_index)
        if intrinsic_name(node) == "if_then_else" and first.data.size == 1 and first.slack is None:
            taken = yield self._visit(node.operands[1 if first.data.item() else 2])
            return taken._replace(marks=merged(first.marks, taken.marks))
        operands = [first]
        for operand in node.operands[1:]:
            operands.append((yield self._visit(operand, is_index)))
        return self._operate(node, operands, is_exact)

    def lookup(self, variable: nodes.Var) -> Any:
        if variable not in self.scope:
            raise TVMError(
                f"Nothing gives a value to {variable.name}. Use it in the shape of an input, or list it "
                "among the arguments."
            )
        return self.scope[variable]

    def _operate(self, node: PrimExpr, operands: list[Value], is_exact: bool) -> Value:
        arrays, marks = [each.data for each in operands], [each.marks for each in operands]
        for position, outcome in enumerate(written_outcomes(node) or ()):
            if outcome is not None and marks[position] is not None:
                marks[position] = kept(marks[position], arrays[0] == outcome)
        if is_exact:
            return Value(apply(node, [each.astype("int64") for each in arrays], INT64), None, merged(*marks))
        result = apply(node, arrays, node.dtype)
        slacks = [each.slack for each in operands]
        slack = operation_slack(node, arrays, slacks, result, self.regroups) if self.tracks_slack else None
        return Value(result, slack, merged(*marks))

    def _indices(self, expressions: Sequence[PrimExpr]) -> Task[tuple[list[Array], Array | None]]:
        values = []
        for expr in expressions:
            values.append((yield self._visit(expr, is_index=True)))
        indices = [value.data.astype("int64", copy=False) for value in values]
        return indices, merged(*(value.marks for value in values))

    def _marked(self, is_outside: Array, name: str, indices: Sequence[Array], shape: Sequence[int]) -> Any:
        if not is_outside.any():
            return None
        self._bad_loads.append((name, indices, shape))
        return is_outside.any(axis=-1, keepdims=True) * len(self._bad_loads)

    def _tensor_load(self, node: nodes.ProducerLoad) -> Task[Value]:
        memory = self.scope[node.producer]
        indices, marks = yield from self._indices(node.indices)
        element = np.zeros((1, 1, 1), "int64")
        for index, extent in zip(indices, memory.shape, strict=True):
            element = element * extent + index
            is_outside = (index < 0) | (index >= extent)
            marks = merged(marks, self._marked(is_outside, node.producer.name, indices, memory.shape))
        return memory.read(memory.offsets(element))._replace(marks=marks)

    def locate(
        self, buffer: Buffer, expressions: Sequence[PrimExpr], predicate: PrimExpr | None
    ) -> Task[tuple[Array, Array, Array | None]]:
        """The offsets that an access to `buffer` names, which of them it touches, and its marks."""
        memory = self.lookup(buffer.data)
        if memory.dtype.scalar is not buffer.dtype.scalar:
            raise TVMError(f"The reference evaluator cannot view {memory.dtype} memory as {buffer.dtype}.")
        indices, marks = yield from self._indices(expressions)
        element = self.data(buffer.elem_offset, is_index=True)
        for index, stride in zip(indices, buffer.element_strides(), strict=True):
            element = element + index * self.number(stride)
        offsets = memory.offsets(element.astype("int64"), buffer.dtype.lanes)
        mask = np.ones((1, 1, 1), bool) if predicate is None else self.data(predicate)
        mask = np.repeat(mask, offsets.shape[-1] // mask.shape[-1], axis=-1)
        is_outside = mask & ((offsets < 0) | (offsets >= memory.data.size))
        return offsets, mask, merged(marks, self._marked(is_outside, buffer.name, indices, memory.shape))
