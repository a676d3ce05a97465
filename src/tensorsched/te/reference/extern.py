"""Running the statements of an ExternOp, one at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorsched.error import TVMError, call_user
from tensorsched.te.operation import ExternOp
from tensorsched.te.reference.elements import Array, from_stored, intrinsic_name, to_stored
from tensorsched.te.reference.expressions import Evaluator, Memory, Value, scalar
from tensorsched.te.reference.slack import opaque_slack
from tensorsched.tir import stmt as statements
from tensorsched.tir.axis import BLOCK_TAGS
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import INT32
from tensorsched.tir.expr import Call, Immediate, Var, is_call
from tensorsched.tir.traverse import Task, run

type Scope = Mapping[Any, Any]
_SHARED = object()  # In the scope of a kernel: the shared memory of each of its blocks.


class _Returned(Exception):
    """The body ran `tir.ret`."""


def evaluate_extern(op: ExternOp, scope: Scope, tracks_slack: bool) -> None:
    """Fill the memory that `scope` holds for the outputs of `op`."""
    inner = dict(scope)
    buffers, tensors = op.input_placeholders + op.output_placeholders, op.inputs + op.outputs
    for buffer, tensor in zip(buffers, tensors, strict=True):
        memory = inner[buffer.data] = scope[tensor]
        strides = [math.prod(memory.shape[axis + 1 :]) for axis in range(len(memory.shape))]
        declared = [(buffer.elem_offset, 0), *zip(buffer.shape, memory.shape, strict=False)]
        for field, number in [*declared, *zip(buffer.strides, strides, strict=False)]:
            if isinstance(field, Var):
                inner.setdefault(field, scalar(number, field.dtype))
    try:
        for _ in _execute(op.body, inner, tracks_slack):
            pass
    except _Returned:
        pass


def _execute(stmt: Any, scope: Scope, tracks_slack: bool) -> Iterator[None]:
    """Run `stmt`, pausing at each barrier."""
    pending: list[Iterator[Any]] = [iter([(stmt, scope)])]
    while pending:
        step: Any = next(pending[-1], False)
        if step is False:
            pending.pop()
        elif step is None:
            yield None
        else:
            pending.append(_steps(step[0], step[1], tracks_slack))


def _steps(stmt: Any, scope: Scope, tracks_slack: bool) -> Iterator[Any]:
    """Do the work of `stmt` itself. Yields each child to run, with its scope, or None for a barrier."""
    kind, evaluator = type(stmt), _EffectEvaluator(scope, tracks_slack)
    if kind is statements.BufferStore:
        evaluator.store(stmt)
    elif kind is statements.Evaluate and is_call(stmt.value, "tir.tvm_storage_sync"):
        yield None
    elif kind is statements.Evaluate:
        evaluator.data(stmt.value)
    elif kind is statements.For:
        first = evaluator.number(stmt.min)
        for index in range(first, first + evaluator.number(stmt.extent)):
            yield stmt.body, {**scope, stmt.loop_var: scalar(index, stmt.loop_var.dtype)}
    elif kind is statements.While:
        while _EffectEvaluator(scope).number(stmt.condition):
            yield stmt.body, scope
    elif kind is statements.IfThenElse:
        taken = stmt.then_case if evaluator.number(stmt.condition) else stmt.else_case
        yield taken if taken is not None else statements.NOTHING, scope
    elif kind is statements.LetStmt:
        yield stmt.body, {**scope, stmt.var: evaluator.checked(stmt.value)}
    elif kind is statements.Allocate:
        memory = Memory([max(evaluator.number(extent), 0) for extent in stmt.extents], stmt.dtype)
        if stmt.buffer_var.scope.startswith("shared") and _SHARED in scope:
            memory = scope[_SHARED].setdefault((stmt, *map(scope.get, BLOCK_TAGS)), memory)
        yield stmt.body, {**scope, stmt.buffer_var: memory}
    elif kind is statements.AttrStmt and stmt.attr_key in ("thread_extent", "virtual_thread"):
        yield from _threads(stmt, evaluator.number(stmt.value), scope, tracks_slack)
    elif kind is statements.AssertStmt and not evaluator.number(stmt.condition):
        raise TVMError(str(stmt.message.value))
    elif kind in (statements.SeqStmt, statements.AttrStmt, statements.AssertStmt):
        yield from ((child, scope) for child in stmt.children)
    else:
        raise TVMError(f"The reference evaluator cannot run {kind.__name__}, which only lowering makes.")


def _threads(stmt: statements.AttrStmt, count: int, scope: Scope, tracks_slack: bool) -> Iterator[None]:
    """Run every thread up to its next barrier before any goes further."""
    axis, shared = stmt.node, scope.get(_SHARED, {})
    is_again = stmt.attr_key == "thread_extent" and axis.thread_tag in scope
    threads = []
    for index in [scope[axis.thread_tag]] if is_again else range(count):
        inner = {**scope, _SHARED: shared, axis.thread_tag: index, axis.var: scalar(index, axis.dtype)}
        threads.append(_execute(stmt.body, inner, tracks_slack))
    for _ in itertools.zip_longest(*threads):
        yield None


class _EffectEvaluator(Evaluator):
    def evaluate(self, node: Any, is_index: bool) -> Task[Value]:
        name = intrinsic_name(node)
        if name == "ret":
            raise _Returned
        if name in ("call_packed", "prefetch"):
            return scalar(self._call_packed(node) if name == "call_packed" else 0, INT32)
        return (yield from super().evaluate(node, is_index))

    def store(self, stmt: statements.BufferStore) -> None:
        data, slack, _ = self.checked(stmt.value)
        offsets, mask, marks = run(self.locate(stmt.buffer, stmt.indices, stmt.predicate))
        self.check(marks)
        value = Value(data[mask], None if slack is None else np.broadcast_to(slack, mask.shape)[mask])
        self.lookup(stmt.buffer.data).write(offsets[mask], value)

    def _call_packed(self, call: Call) -> int:
        from tensorsched.runtime import get_global_func, ndarray

        name, *expressions = call.args
        arguments, arrays = [], []
        for expr in expressions:
            if is_call(expr, "tir.packed_array"):
                buffer, offsets = self._window(*expr.operands)
                before = self.lookup(buffer.data).read(offsets)
                stored = to_stored(before.data, buffer.dtype)
                array = ndarray.empty(offsets.shape[:-1], buffer.dtype)
                arguments.append(array.copyfrom(stored if buffer.dtype.lanes > 1 else stored[..., 0]))
                arrays.append((array, buffer, offsets, before))
            else:
                arguments.append(expr.value if isinstance(expr, Immediate) else self.data(expr).item())
        result = call_user(get_global_func(name.value), *arguments)  # type: ignore[attr-defined]
        for array, buffer, offsets, before in arrays:
            after = from_stored(array.numpy(), buffer.dtype).reshape(offsets.shape)
            if after.tobytes() != before.data.tobytes():
                inputs = [(each.data, each.slack) for *_, each in arrays]
                self.lookup(buffer.data).write(offsets, Value(after, opaque_slack(inputs, after)))
        return result if isinstance(result, int) else 0

    def _window(self, address: Any, *layout: Any) -> tuple[Buffer, Array]:
        """The buffer of a packed array, and the offset of each lane of each of its elements."""
        first, numbers = address.args[0], [self.number(each) for each in layout]
        offsets = run(self.locate(first.buffer, first.indices, None))[0][0, 0]
        rank = len(numbers) // 2
        for extent, stride in zip(numbers[:rank], numbers[rank:], strict=True):
            offsets = offsets[..., None, :] + np.arange(extent)[:, None] * stride * first.dtype.lanes
        return first.buffer, offsets
