"""Evaluating a ComputeOp, in blocks of points that keep memory bounded. Reductions run in their own order."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsched.te.contraction import factors_of
from tensorsched.te.laws import operator_of
from tensorsched.te.operation import ComputeOp
from tensorsched.te.reference.elements import OPERATORS, Array
from tensorsched.te.reference.expressions import Evaluator, Value, kept
from tensorsched.te.reference.slack import SumSlack
from tensorsched.tir.axis import CommReducer, IterVar
from tensorsched.tir.dtype import NOT_IN_NUMPY
from tensorsched.tir.expr import Add, Max, Min, Mul, Reduce
from tensorsched.tir.traverse import post_order

_LIVE_VALUES = 2**20  # In one block, over all the nodes of an expression.
_STEPS_PER_BLOCK = 16  # Of a reduction, at least.


def evaluate_compute(
    op: ComputeOp, scope: Mapping[Any, Any], tracks_slack: bool, row: int | None = None, checks: bool = True
) -> None:
    """Fill the memory that `scope` holds for the outputs of `op`, or only `row` of their first axis."""
    outputs = [scope[tensor] for tensor in op.outputs]
    shape = outputs[0].shape
    points = max(_LIVE_VALUES // sum(node.dtype.lanes for node in post_order(*op.expressions)), 1024)
    width = points // _STEPS_PER_BLOCK if op.reduce_axis else points
    size = math.prod(shape if row is None else shape[1:])
    first = (row or 0) * size
    for start in range(first, first + size, width):
        elements = np.arange(start, min(start + width, first + size)).reshape(1, -1, 1)
        coordinates = zip(op.axis, _digits(elements, shape), strict=True)
        axes = {axis.var: Value(index.astype(axis.dtype)) for axis, index in coordinates}
        block = _Block(ChainMap(axes, scope), elements.size, points, tracks_slack, checks)  # type: ignore[arg-type]
        for memory, value in zip(outputs, block.values(op), strict=True):
            memory.write(memory.offsets(elements), value)


def _digits(numbers: Array, extents: Sequence[int]) -> list[Array]:
    digits = []
    for extent in reversed(extents):
        numbers, digit = np.divmod(numbers, extent)
        digits.append(digit)
    return digits[::-1]


class _Block:
    """Some output elements, whose axes have their values in `scope`."""

    def __init__(self, scope: Mapping[Any, Any], size: int, points: int, tracks_slack: bool, checks: bool):
        self.scope, self.size, self.tracks_slack, self.checks = scope, size, tracks_slack, checks
        self.steps_at_once = points // size

    def _value(self, evaluator: Evaluator, expr: Any, mask: Any = True, is_index: bool = False) -> Value:
        value = evaluator.value(expr, is_index)
        if self.checks:
            evaluator.check(kept(value.marks, np.atleast_1d(mask)))
        return Value(value.data, value.slack)

    def values(self, op: ComputeOp) -> list[Value]:
        evaluator = Evaluator(self.scope, self.tracks_slack)
        if op.reduction is None:
            return [self._value(evaluator, expr) for expr in op.body]
        start = op.reduction.init or op.reduction.combiner.identity_element
        results = self._reduce(op.reduction, [self._value(evaluator, expr) for expr in start])
        return [results[expr.value_index] for expr in op.body if isinstance(expr, Reduce)]

    def _steps(self, axes: Sequence[IterVar], extents: Sequence[int]) -> Iterator[tuple[Evaluator, Array]]:
        """Runs of steps through the box `extents`, each with the mask of those within their axes' ranges."""
        count = math.prod(extents)
        for start in range(0, count, self.steps_at_once):
            steps = np.arange(start, min(start + self.steps_at_once, count)).reshape(-1, 1, 1)
            scope: Any = ChainMap({}, self.scope)  # type: ignore[arg-type]
            evaluator, mask = Evaluator(scope, self.tracks_slack), np.ones(steps.shape, bool)
            for axis, step in zip(axes, _digits(steps, extents), strict=True):
                first = self._value(evaluator, axis.dom.min, mask, is_index=True).data
                mask = mask & (step < self._value(evaluator, axis.dom.extent, mask, is_index=True).data)
                scope[axis.var] = Value((first + step).astype(axis.dtype))
            yield evaluator, mask

    def _box(self, axes: Sequence[IterVar]) -> list[int]:
        """The greatest extent of each axis, whose range may depend on the element and on earlier axes."""
        extents: list[int] = []
        for position, axis in enumerate(axes):
            earlier = axes[:position] if axis.dom.extent.variables or axis.dom.extent.reads else []
            greatest = 0
            for evaluator, mask in self._steps(earlier, extents[: len(earlier)]):
                extent = self._value(evaluator, axis.dom.extent, mask, is_index=True).data
                greatest = max(greatest, int(np.where(mask, extent, 0).max()))
            extents.append(greatest)
        return extents

    def _reduce(self, reduction: Reduce, state: list[Value]) -> list[Value]:
        kind = _plain_operator(reduction.combiner)
        dtype = reduction.dtype
        bounds_sum = self.tracks_slack and kind is Add and dtype.is_float
        regrouping = SumSlack(state[0].data) if bounds_sum else None
        for evaluator, mask in self._steps(reduction.axis, self._box(reduction.axis)):
            mask = mask & self._value(evaluator, reduction.condition, mask).data
            terms = [self._value(evaluator, source, mask) for source in reduction.source]
            if kind is None:
                state = self._fold(reduction.combiner, state, terms, mask)
                continue
            # A step that is masked off becomes a term that changes nothing.
            idle = {Add: -0.0, Mul: 1}.get(kind, state[0].data)
            data = np.where(mask, terms[0].data, np.asarray(idle).astype(terms[0].data.dtype))
            slack = _combined_slack(kind, state[0].slack, terms[0].slack, mask)
            if regrouping is not None:
                regrouping.add(data)
            if dtype.scalar in NOT_IN_NUMPY:
                rounded = self._fold(reduction.combiner, [Value(state[0].data)], [Value(data)], mask)[0].data
            else:
                rounded = _accumulate(OPERATORS[kind], state[0].data, data)
            state = [Value(rounded, slack)]
        if regrouping is not None:
            inherited = 0 if state[0].slack is None else state[0].slack
            factors = factors_of(reduction.source[0])
            is_rough = factors is not None and factors.a.dtype.bits == 8
            return [Value(state[0].data, regrouping.total(state[0].data, dtype, is_rough) + inherited)]
        return state

    def _fold(
        self, combiner: CommReducer, state: list[Value], terms: list[Value], mask: Array
    ) -> list[Value]:
        for step, active in enumerate(mask[:, None]):
            values = [*state, *(Value(*(_at_step(part, step) for part in term)) for term in terms)]
            bound = dict(zip((*combiner.lhs, *combiner.rhs), values, strict=True))
            evaluator = Evaluator(ChainMap(bound, self.scope), self.tracks_slack, True)  # type: ignore[arg-type]
            results = [self._value(evaluator, result, active) for result in combiner.result]
            state = [_chosen(active, new, old) for new, old in zip(results, state, strict=True)]
        return state


def _plain_operator(combiner: CommReducer) -> Any:
    """The class of the one operator that `combiner` is, if it can take a whole run of steps at once."""
    kind = operator_of(combiner) if len(combiner.result) == 1 else None
    is_plain = kind in (Add, Min, Max) or (kind is Mul and not combiner.result[0].dtype.is_float)
    return kind if is_plain else None


def _accumulate(operator: np.ufunc, state: Array, terms: Array) -> Array:
    """Fold `terms` into `state` one after another, which `operator.reduce` would not promise."""
    shape = np.broadcast_shapes(state.shape[1:], terms.shape[1:])
    rows = np.concatenate([np.broadcast_to(part, (len(part), *shape)) for part in (state, terms)])
    return operator.accumulate(rows, axis=0, dtype=rows.dtype)[-1:]


def _combined_slack(kind: type, state: Array | None, terms: Array | None, mask: Array) -> Array | None:
    if terms is None:
        return state
    operator = np.maximum if kind in (Min, Max) else np.add
    slack = operator.reduce(np.where(mask, terms, 0), axis=0, keepdims=True)
    return slack if state is None else operator(state, slack)


def _at_step(array: Any, step: int) -> Any:
    return array if array is None or len(array) == 1 else array[step : step + 1]


def _chosen(condition: Array, a: Value, b: Value) -> Value:
    if a.slack is None and b.slack is None:
        return Value(np.where(condition, a.data, b.data))
    slacks = [0 if each.slack is None else each.slack for each in (a, b)]
    return Value(np.where(condition, a.data, b.data), np.where(condition, *slacks))
