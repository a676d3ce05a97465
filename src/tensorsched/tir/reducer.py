"""`comm_reducer`, and the reductions made with it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tensorsched.error import TVMError
from tensorsched.tir import operators
from tensorsched.tir.axis import CommReducer, IterVar
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import PrimExpr, Reduce, Var, convert
from tensorsched.tir.operators import cast, const


def as_tuple(value: Any) -> tuple[Any, ...]:
    """The items of a list or tuple, or else the lone value."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """Make a reduction such as `sum` from its combining function and its identity for a dtype.

    The result is called as `reducer(expr, axis, where=None, init=None)`, where `expr` may be a tuple.
    Given plain values instead of an axis, it combines them.
    """

    def combiner_for(dtypes: list[DataType], is_tuple: bool) -> CommReducer:
        lhs, rhs = ([Var(f"{side}{n}", dtype) for n, dtype in enumerate(dtypes)] for side in "xy")
        result = as_tuple(fcombine(lhs, rhs) if is_tuple else fcombine(lhs[0], rhs[0]))
        identity = as_tuple(fidentity(*dtypes))
        if not len(result) == len(identity) == len(dtypes):
            raise TVMError(
                f"Reducer {name} is given {len(dtypes)} values, but its combiner returns {len(result)} "
                f"and its identity has {len(identity)}."
            )
        typed = [tuple(map(cast, values, dtypes)) for values in (result, identity)]
        return CommReducer(lhs, rhs, typed[0], typed[1], name)

    def reducer(expr: Any, axis: Any, *more: Any, where: Any = None, init: Any = None) -> Any:
        is_list = isinstance(axis, list | tuple)
        if not is_list and not (isinstance(axis, IterVar) and axis.iter_type == IterVar.CommReduce):
            return functools.reduce(fcombine, (axis, *more), expr)
        axes = as_tuple(axis)
        for each in axes:
            if not isinstance(each, IterVar) or each.iter_type != IterVar.CommReduce:
                raise TVMError(f"{name} cannot reduce over `{each}`. Make its axes with te.reduce_axis.")
        if len(set(axes)) != len(axes):
            raise TVMError(f"{name} is given the same axis twice in {list(axes)}.")
        where, init = (*more, *(where, init)[len(more) :])
        source = [convert(value) for value in as_tuple(expr)]
        dtypes = [value.dtype for value in source]
        if init is not None and len(as_tuple(init)) != len(source):
            raise TVMError(f"{name} reduces {len(source)} values, so `init` needs as many.")
        start = () if init is None else tuple(map(cast, as_tuple(init), dtypes))
        combiner = combiner_for(dtypes, isinstance(expr, list | tuple))
        condition = True if where is None else where
        results = tuple(Reduce(combiner, source, axes, condition, n, start) for n in range(len(source)))
        return results if len(results) > 1 else results[0]

    reducer.__name__ = name
    return reducer


def extreme(end: int) -> Callable[[DataType], PrimExpr]:
    """The least (0) or the greatest (1) value of a dtype, which is an infinity if it has them."""

    def value(dtype: DataType) -> PrimExpr:
        has_infinity = dtype.is_float and math.isinf(dtype.round(math.inf))
        return const((-math.inf, math.inf)[end] if has_infinity else dtype.limits[end], dtype)

    return value


sum = comm_reducer(operators.add, lambda dtype: const(0, dtype), "sum")
max = comm_reducer(operators.maximum, extreme(0), "max")
min = comm_reducer(operators.minimum, extreme(1), "min")
