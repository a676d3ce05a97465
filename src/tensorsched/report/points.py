"""The iterations of a nest of loops as NumPy arrays: all of them if they are few, and else a fair sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import networkx
import numpy as np

from tensorsched.te.reference import Evaluator, Value
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.stmt import ForKind

Values = Mapping[Var, Any]  # A number for each size, and perhaps an array for each loop.
_MOST_COUNTED = 2**16


class Loop(NamedTuple):
    variable: Var
    start: PrimExpr
    extent: PrimExpr
    kind: ForKind = ForKind.SERIAL
    tag: str = ""  # Of the block or thread that it is bound to.


def evaluated(expr: PrimExpr, values: Values) -> np.ndarray:
    """A row for each point, with a column for each lane."""
    scope = {each: Value(np.reshape(values[each], (1, -1, 1))) for each in expr.variables}
    with np.errstate(all="ignore"):
        return Evaluator(scope).data(expr, is_index=True)[0]


def points_of(loops: Sequence[Loop], sizes: Values, most: int) -> tuple[dict[Var, Any], int, float]:
    """Up to `most` iterations, their number, and how many others each one stands for."""
    random, count, weight = np.random.default_rng(0), 1, 1.0
    values: dict[Var, Any] = {}
    for loop in loops:
        start, extent = (
            np.broadcast_to(evaluated(each, {**sizes, **values})[:, 0], count).astype("int64")
            for each in (loop.start, loop.extent)
        )
        ends = np.cumsum(np.maximum(extent, 0))
        total = int(ends[-1]) if count else 0
        chosen = np.arange(total) if total <= most else random.integers(total, size=most)
        parents = np.searchsorted(ends, chosen, side="right")
        values = {variable: each[parents] for variable, each in values.items()}
        values[loop.variable] = chosen - (ends - extent - start)[parents]
        count, weight = len(chosen), weight * max(total / most, 1)
    return {**sizes, **values}, count, weight


def passing(conditions: Sequence[PrimExpr], values: Values, count: int) -> np.ndarray:
    """Which of `count` points meet all the conditions."""
    passes = np.ones(count, bool)
    for condition in conditions:
        passes &= evaluated(condition, values).any(axis=1)
    return passes


def count_of(
    loops: Sequence[Loop], conditions: Sequence[PrimExpr], sizes: Values, seen: frozenset[Var] | None = None
) -> float:
    """How many iterations meet the conditions. Loops that nothing ties together are counted apart.

    With `seen`, loops that are tied to none of those variables count as one iteration.
    """
    own = {loop.variable for loop in loops}
    tied: Any = networkx.utils.UnionFind(own)
    for loop in loops:
        tied.union(loop.variable, *(loop.start.variables | loop.extent.variables) & own)
    for condition in conditions:
        tied.union(*condition.variables & own)
    total = float(passing([each for each in conditions if own.isdisjoint(each.variables)], sizes, 1)[0])
    for group in tied.to_sets():
        if seen is not None and seen.isdisjoint(group):
            continue
        values, count, weight = points_of([x for x in loops if x.variable in group], sizes, _MOST_COUNTED)
        total *= weight * passing([x for x in conditions if x.variables & group], values, count).sum()
    return float(total)
