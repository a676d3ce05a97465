"""The rolling reduction: a sum of terms weighted by `exp(score - peak)`, in the pass that finds the peak.

Its state is the greatest score so far, and the sums so far with weights relative to that. When the peak
rises, the sums shrink to match.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import networkx

from tensorsched.arith import Facts
from tensorsched.te import dataflow, laws
from tensorsched.te.contraction import is_sum, total_dtype, unwidened
from tensorsched.te.operation import ComputeOp
from tensorsched.tir.axis import CommReducer, IterVar
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import (
    TRUE,
    Add,
    Call,
    Cast,
    Div,
    FloatImm,
    Max,
    Mul,
    PrimExpr,
    ProducerLoad,
    Reduce,
    Select,
    Sub,
    Var,
    is_call,
)
from tensorsched.tir.operators import all_of, cast, const, if_then_else, is_const, maximum, negated
from tensorsched.tir.traverse import post_order, rewrite_expr, substitute_expr, touches_memory

if TYPE_CHECKING:
    from tensorsched.te.stage import Stage

_RATES = {"tir.exp": math.log2(math.e), "tir.exp2": 1.0}


@dataclass(frozen=True, slots=True, eq=False)
class Rolling(CommReducer):
    """Its first slot is the peak. A term is its score, and what each other slot multiplies its weight by."""

    rate: float = 1.0  # A weight is `2 ** (rate * (score - peak))`.
    weights: tuple[DataType, ...] = ()  # What each sum's definition rounds them to.


def finite(peak: PrimExpr) -> PrimExpr:
    """What to measure scores from. Before the first that counts, anything finite gives weights of zero."""
    return Select(peak.equal(const(-math.inf, peak.dtype)), const(0, peak.dtype), peak)


def weight_of(exponent: PrimExpr) -> PrimExpr:
    return Call(exponent.dtype, "tir.quick_exp2", [exponent])


def _reducer(dtype: DataType, rate: float, weights: tuple[DataType, ...]) -> Rolling:
    a, b = ([Var(f"{side}{n}", dtype) for n in range(len(weights) + 1)] for side in "xy")
    peak = maximum(a[0], b[0])
    left, right = (weight_of((side[0] - finite(peak)) * const(rate, dtype)) for side in (a, b))
    sums = [x * left + y * right for x, y in zip(a[1:], b[1:], strict=True)]
    start = [const(-math.inf, dtype), *[const(0, dtype)] * len(weights)]
    return Rolling(a, b, [peak, *sums], start, "rolling", rate, weights)


def _scaled(value: Any) -> tuple[Any, float]:
    """`value` as something times a positive constant."""
    scale = 1.0
    while type(value := unwidened(value)) in (Mul, Div):
        rest, number = value.operands[:: -1 if type(value) is Mul and type(value.a) is FloatImm else 1]
        if type(number) is not FloatImm or not 0 < number.value < math.inf:
            break
        value, scale = rest, scale * number.value if type(value) is Mul else scale / number.value
    return value, scale


def _choice(value: Any, taken: float) -> tuple[PrimExpr, Any] | None:
    """Where `value` is not the constant `taken`, and what it is there, if indices alone decide that."""
    if (type(value) is Select or is_call(value, "tir.if_then_else")) and not value.operands[0].reads:
        condition, a, b = value.operands
        if is_const(a, taken) or is_const(b, taken):
            return (condition, a) if is_const(b, taken) else (negated(condition), b)
    return None


def _unmasked(score: Any) -> tuple[PrimExpr, float, PrimExpr]:
    """A score as something times a positive constant, and the condition without which it is -inf."""
    score, scale = _scaled(score)
    masked = _choice(score, -math.inf)
    for term, other in (score.operands, score.operands[::-1]) if type(score) is Add else ():
        if (found := _choice(unwidened(term), -math.inf)) and is_const(found[1], 0):
            masked = found[0], other
    if masked is None:
        return score, scale, TRUE
    score, more, condition = _unmasked(masked[1])
    return score, scale * more, all_of(masked[0], condition)


class _Term(NamedTuple):
    """`outside * round(exp2(rate * (score - peak))) * factor`, with `outside` the same in all terms."""

    score: PrimExpr
    peak: ProducerLoad
    rate: float
    dtype: DataType
    factor: PrimExpr
    outside: PrimExpr


class Softmax:
    """The weighted sum that a stage is. `term` is None if it is none."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.schedule, self.op = stage, stage.schedule, stage.op
        self.term: _Term | None = None
        if self._is_plain(stage) and is_sum(self.op.reduction) and self.op.reduction.dtype.is_float:
            self.dtype, self.axis = total_dtype(self.op.reduction.dtype), self.op.reduce_axis[0]
            self.term = self._term(ProducerLoad(self.op.output(0), [axis.var for axis in self.op.axis]))
        self.sums = [self.term[3:5]] if self.term else []  # The dtype of the weights, and the factor.

    def _is_plain(self, stage: Stage) -> bool:
        op: Any = stage.op
        if (
            type(op) is not ComputeOp
            or op.reduction is None
            or len(op.reduce_axis) != 1
            or stage.domain
            or op.num_outputs > 1
        ):
            return False
        (axis,), own = op.reduce_axis, {each.var for each in op.axis}
        is_box = not any(x.reads or x.variables & own for x in (axis.dom.min, axis.dom.extent))
        return is_box and op.reduction.condition is TRUE and not op.reduction.init

    def _is_peak(self, stage: Stage) -> bool:
        if not self._is_plain(stage) or laws.operator_of(combiner := stage.op.reduction.combiner) is not Max:
            return False
        return is_const(combiner.identity_element[0], -math.inf)

    @functools.cached_property
    def _after_peaks(self) -> set[Stage]:
        """The stages that a maximum reaches through at most one other reduction."""
        graph, passed = self.schedule.graph(), dict[Any, int]()
        for stage in self.schedule.stages:
            count = min((passed[each] for each in graph.predecessors(stage) if each in passed), default=2)
            count = 0 if self._is_peak(stage) else count + (not dataflow.is_elementwise(stage))
            passed.update({stage: count} if count < 2 else {})
        return set(passed)

    def _opened(self, value: PrimExpr) -> PrimExpr:
        return dataflow.expanded(self.schedule, value, self._after_peaks.__contains__)

    def _is_same(self, a: PrimExpr, b: PrimExpr) -> bool:
        facts = Facts()
        x, y = (dataflow.expanded(self.schedule, each, lambda _: True) for each in (a, b))
        return facts.simplify(unwidened(x)) is facts.simplify(unwidened(y))

    def _source(self, load: Any) -> PrimExpr | None:
        """The term of the reduction that `load` reads, if that runs over the same range as this one."""
        stage = self.schedule[load.producer]
        if not self._is_plain(stage):
            return None
        (axis,), ours = stage.op.reduce_axis, self.axis.dom
        if not (self._is_same(axis.dom.min, ours.min) and self._is_same(axis.dom.extent, ours.extent)):
            return None
        values = {each.var: index for each, index in zip(stage.op.axis, load.indices, strict=True)}
        return substitute_expr(stage.op.reduction.source[0], {**values, axis.var: self.axis.var})

    def _weight(self, node: Any) -> tuple[PrimExpr, ProducerLoad, float] | None:
        if type(node) is not Call or node.op.name not in _RATES:
            return None
        gap, scale = _scaled(node.args[0])
        peak: Any = unwidened(gap.b) if type(gap) is Sub else None
        if type(peak) is not ProducerLoad or self.axis.var in peak.variables:
            return None
        source = self._source(peak) if self._is_peak(self.schedule[peak.producer]) else None
        is_own = source is not None and self._is_same(source, gap.a)
        return (unwidened(gap.a), peak, scale * _RATES[node.op.name]) if is_own else None

    def _term(self, load: ProducerLoad) -> _Term | None:
        is_added = is_sum(getattr(self.schedule[load.producer].op, "reduction", None))
        if not is_added or (source := self._source(load)) is None:
            return None
        node: Any = self._opened(source)
        one = const(1, self.dtype)
        factor, outside, dtype = one, one, source.dtype
        while not (weight := self._weight(node)):
            dtype = min(dtype, node.dtype, key=lambda each: each.bits)
            sides = [x for x in node.operands if x.dtype.is_float and any(map(self._weight, post_order(x)))]
            if (
                type(node) not in (Cast, Mul, Div)
                or len(sides) != 1
                or (type(node) is Div and sides[0] is node.b)
            ):
                return None
            for other in (cast(x, self.dtype) for x in node.operands if x is not sides[0]):
                if self.axis.var not in other.variables:
                    outside *= one / other if type(node) is Div else other
                elif type(node) is Div:
                    return None
                else:
                    factor = other if factor is one else factor * other
            node = sides[0]
        return _Term(*weight, min(dtype, node.dtype, key=lambda each: each.bits), factor, outside)

    def _slot(self, load: Any, place: dict[Var, PrimExpr]) -> int | None:
        """Which part of the state at `place` a load stands for."""
        assert self.term is not None
        if type(load) is not ProducerLoad or load.producer.op is self.op:
            return None
        score = substitute_expr(self.term.score, place)
        other = self._term(load)
        if other is None or not is_const(other.factor, 1) or not is_const(other.outside, 1):
            return None
        if not (math.isclose(other.rate, self.term.rate) and self._is_same(other.score, score)):
            return None
        if not any(is_const(factor, 1) for _, factor in self.sums):
            self.sums.append((other.dtype, other.factor))
        return 1 + next(n for n, (_, factor) in enumerate(self.sums) if is_const(factor, 1))

    def _with_state(self, value: PrimExpr, indices: Any, state: Any) -> PrimExpr:
        place = {axis.var: index for axis, index in zip(self.op.axis, indices, strict=True)}

        def rule(node: PrimExpr) -> PrimExpr:
            slot = self._slot(node, place)
            return node if slot is None or not state else cast(state[slot](*indices), node.dtype)

        return rewrite_expr(value, rule, touches_memory)

    def _readers(self, state: Any) -> dict[Stage, list[PrimExpr]]:
        """Later stages that normalise the sum themselves, with bodies that take the norm from the state."""
        graph, found = self.schedule.graph(), {}
        later = networkx.descendants(graph, self.stage)
        for stage in [x for x in self.schedule.stages if x in later and dataflow.is_elementwise(x)]:
            body = list(map(self._opened, stage.op.body))
            nodes = post_order(*body, enter=touches_memory)
            own = [x for x in nodes if type(x) is ProducerLoad and self.schedule[x.producer] is self.stage]
            new = (
                [self._with_state(value, own[0].indices, state) for value in body] if len(own) == 1 else body
            )
            if any(a is not b for a, b in zip(body, new, strict=True)):
                found[stage] = new
        return found

    def rolled(self) -> tuple[ComputeOp, dict[Stage, ComputeOp]]:
        """The operation of the state, and the new ones of the stages that read it."""
        assert self.term is not None
        op, dtype, indices = self.op, self.dtype, [axis.var for axis in self.op.axis]
        self._with_state(self.term.outside, indices, None)  # These two find the sums that are wanted.
        self._readers(None)
        score, scale, condition = _unmasked(dataflow.expanded(self.schedule, self.term.score, lambda _: True))
        reducer = _reducer(dtype, self.term.rate * scale, tuple(rounded for rounded, _ in self.sums))
        axes = [IterVar(axis.dom, Var(f"{axis}.r", axis.dtype), axis.iter_type) for axis in op.axis]
        renamed = {old.var: new.var for old, new in zip(op.axis, axes, strict=True)}
        parts = (condition, cast(score, dtype), *(factor for _, factor in self.sums))
        condition, *source = (substitute_expr(each, renamed) for each in parts)
        body = [Reduce(reducer, source, op.reduce_axis, condition, n) for n in range(len(source))]
        worker = dataflow.derived(op, f"{op.name}.rolling", axes, body)
        peak, total = (tensor(*indices) for tensor in worker.outputs[:2])
        # With no score above -inf, the definition's weights are `exp(-inf - -inf)`.
        sign = Select(peak.equal(const(-math.inf, dtype)), const(math.nan, dtype), const(1, dtype))
        total *= sign * self._with_state(self.term.outside, indices, worker.outputs)
        result = cast(if_then_else(self.axis.dom.extent > 0, total, const(0, dtype)), op.reduction.dtype)
        bodies = {self.stage: [result], **self._readers(worker.outputs)}
        return worker, {x: dataflow.derived(x.op, x.op.name, x.op.axis, body) for x, body in bodies.items()}
