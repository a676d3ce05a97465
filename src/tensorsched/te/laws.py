"""The laws that a reducer must obey for its terms to be regrouped, checked on seeded samples."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorsched.error import TVMError
from tensorsched.tir.axis import CommReducer
from tensorsched.tir.expr import Add, Max, Min, Mul, Select, Var
from tensorsched.tir.operators import all_of, is_const

if TYPE_CHECKING:
    from tensorsched.te.stage import Stage

type State = Sequence[Any]  # A value of the reference evaluator for each slot of the reducer.
_SAMPLES = 128


def operator_of(combiner: CommReducer, slot: int = 0) -> type | None:
    """The class of the one operator that joins the two sides of `slot`, if that is all that is done."""
    result = combiner.result[slot]
    sides = {id(combiner.lhs[slot]), id(combiner.rhs[slot])}
    return type(result) if len(result.operands) == 2 and set(map(id, result.operands)) == sides else None


def _is_standard(combiner: CommReducer) -> bool:
    """Whether every slot is a sum, a product, a minimum or a maximum, with its usual identity."""

    def is_standard(slot: int) -> bool:
        identity = combiner.identity_element[slot]
        least, greatest = (-math.inf, math.inf) if identity.dtype.is_float else identity.dtype.limits
        usual: dict[Any, float] = {Add: 0, Mul: 1, Min: greatest, Max: least}
        return is_const(identity, usual.get(operator_of(combiner, slot), math.nan))

    return all(map(is_standard, range(len(combiner.result))))


class _Trial:
    """Three batches of sample states, `a`, `b` and `c`, and the means to combine and compare them."""

    def __init__(self, combiner: CommReducer) -> None:
        from tensorsched.te import reference  # Most programs never need it.

        self.combiner, self.reference = combiner, reference
        self.random = np.random.default_rng(0)
        mentioned = {
            each for expr in (*combiner.result, *combiner.identity_element) for each in expr.variables
        }
        self.outside = {each: self._sample(each, False) for each in sorted(mentioned, key=lambda v: v.name)}
        self.identity = list(map(reference.Evaluator(self.outside).value, combiner.identity_element))
        # A slot that is merely summed beside others is a count or a weight, and so is never negative.
        signed = [
            len(combiner.lhs) == 1 or operator_of(combiner, n) is not Add for n in range(len(combiner.lhs))
        ]
        self.a, self.b, self.c = (list(map(self._sample, combiner.lhs, signed)) for _ in range(3))

    def _sample(self, variable: Var, is_signed: bool) -> Any:
        dtype = variable.dtype
        shape = (1, _SAMPLES, dtype.lanes)
        values = self.random.integers(0, 2, shape) if dtype.is_bool else self.random.integers(1, 100, shape)
        if is_signed and (dtype.is_float or dtype.is_signed):
            values *= self.random.choice([-1, 1], shape)
        return self.reference.Value(
            self.reference.converted(values / 32 if dtype.is_float else values, dtype)
        )

    def fold(self, state: State, *terms: State) -> State:
        for term in terms:
            sides = dict(zip((*self.combiner.lhs, *self.combiner.rhs), (*state, *term), strict=True))
            evaluator = self.reference.Evaluator(self.outside | sides, tracks_slack=True, regroups=True)
            with np.errstate(all="ignore"):
                state = list(map(evaluator.value, self.combiner.result))
        return state

    def differ(self, got: State, wanted: State) -> bool:
        """Whether rounding cannot explain the gap. Samples for which `wanted` is NaN prove nothing."""
        for x, y in zip(got, wanted, strict=True):
            slack = sum(each.slack for each in (x, y) if each.slack is not None)
            with np.errstate(all="ignore"):
                is_near = np.abs(np.subtract(x.data, y.data, dtype="float64")) <= slack
            if not (is_near | (x.data == y.data) | np.isnan(y.data)).all():
                return True
        return False


def _broken_law(combiner: CommReducer, has_init: bool) -> str:
    trial = _Trial(combiner)
    fold, a, b, c, identity = trial.fold, trial.a, trial.b, trial.c, trial.identity
    if trial.differ(fold(a, fold(b, c)), fold(a, b, c)):
        return "is not associative: f(a, f(b, c)) differs from f(f(a, b), c)"
    # The identity need only leave alone the states that can arise: 0 will do for a maximum that starts there.
    state = a if has_init else fold(identity, a)
    if trial.differ(fold(state, identity), state) or trial.differ(fold(identity, state), fold(identity, a)):
        return f"has the identity {list(combiner.identity_element)}, which changes what it is combined with"
    return ""


def require_regrouping(stage: Stage, action: str) -> None:
    """Refuse `action` unless partial results, each begun from the identity, combine to the same answer."""
    reduction = stage.op.reduction
    if _is_standard(reduction.combiner):
        return
    try:
        fault = _broken_law(reduction.combiner, bool(reduction.init))
    except TVMError:
        return  # It calls foreign code, so its author's word is all there is.
    if fault:
        raise stage.refusal(
            f"cannot {action}, which regroups the terms: the reducer {reduction.combiner.name} {fault}. "
            "Keep the reduction in serial loops, or move what is done to each term out of the reducer."
        )


def combiner_of_partials(combiner: CommReducer) -> CommReducer:
    """`combiner`, made safe for partial results that had no terms and so are still the identity.

    Welford's mean divides by the joint count, so two empty parts would make a NaN that no term explains.
    """
    if _is_standard(combiner):
        return combiner
    try:
        trial = _Trial(combiner)
        doubled = trial.fold(trial.identity, trial.identity)
    except TVMError:
        return combiner
    if not any(np.isnan(value.data).any() for value in doubled):
        return combiner
    is_empty = all_of(*(y.equal(e) for y, e in zip(combiner.rhs, combiner.identity_element, strict=True)))
    result = [Select(is_empty, x, joined) for x, joined in zip(combiner.lhs, combiner.result, strict=True)]
    return dataclasses.replace(combiner, result=tuple(result))


def order_is_free(combiner: CommReducer) -> bool:
    """Whether folding in two terms gives the same state in either order."""
    if _is_standard(combiner):
        return True
    trial = _Trial(combiner)
    a, b = trial.fold(trial.identity, trial.a), trial.b
    # Order shows most where two terms tie in one slot and differ in another.
    ties = [[*trial.c[:slot], b[slot], *trial.c[slot + 1 :]] for slot in range(len(b))]
    return not any(trial.differ(trial.fold(a, b, c), trial.fold(a, c, b)) for c in (trial.c, *ties))
