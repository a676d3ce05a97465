"""Sizes and random inputs that suit a tensor graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsched.error import TVMError
from tensorsched.te.dependencies import producers_first
from tensorsched.te.operation import ComputeOp, PlaceholderOp
from tensorsched.te.reference import OutOfRange, Result, array_shape, bind_sizes, evaluate
from tensorsched.te.reference.elements import Array, from_stored
from tensorsched.te.reference.sampling import draw, given_sizes
from tensorsched.te.tensor import Tensor
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import ProducerLoad, Var
from tensorsched.tir.traverse import post_order, touches_memory

_SIZES = (13, 7, 17, 5, 11, 3)  # Primes, so that no split divides them.


def choose_sizes(
    args: Sequence[Any], arrays: Mapping[Tensor, Array], scalars: Mapping[Var, Any], sizes: Mapping[Any, Any]
) -> dict[Var, Any]:
    roots = [root for arg in args for root in (arg.shape if isinstance(arg, Tensor) else [arg])]
    variables = [node for node in post_order(*roots) if isinstance(node, Var)]
    chosen = bind_sizes(arrays, {**scalars, **given_sizes(sizes, variables)})
    for position, variable in enumerate(variables):
        size = _SIZES[position % len(_SIZES)]
        chosen.setdefault(
            variable, size / 8 if variable.dtype.is_float else min(size, variable.dtype.limits[1])
        )
    return chosen


def random_case(
    args: Sequence[Any], outputs: list[Tensor], sizes: dict[Var, Any], random: np.random.Generator
) -> tuple[dict[Tensor, Array], list[Result]]:
    """Inputs and their results: the most varied inputs that read in range and, if possible, give no NaN."""
    placeholders = [arg for arg in args if isinstance(arg, Tensor) and isinstance(arg.op, PlaceholderOp)]
    limits = _index_limits(outputs, sizes)
    for shrink, signs in _attempts(max(limits.values(), default=1)):
        arrays = {}
        for tensor in placeholders:
            integers = _integers(tensor.dtype, limits.get(tensor), shrink)
            arrays[tensor] = draw(array_shape(tensor, sizes), tensor.dtype, random, signs, integers)
        try:
            results = evaluate(outputs, arrays, sizes, tracks_slack=True)
        except OutOfRange as error:
            failure = error
            continue
        pairs = zip(outputs, results, strict=True)
        if len(signs) == 1 or not any(
            np.isnan(from_stored(result.data, t.dtype)).any() for t, result in pairs
        ):
            return arrays, results
    raise TVMError(f"{failure}\nIf only some inputs are valid, pass them as `inputs`.")


def _integers(dtype: DataType, index_limit: int | None, shrink: int) -> range:
    if index_limit is not None:
        return range(max(min(index_limit, dtype.limits[1]) // shrink, 1))
    return range(-100, 101) if dtype.is_signed or dtype.is_float else range(min(dtype.limits[1], 200) + 1)


def _attempts(greatest_limit: int) -> Iterator[tuple[int, list[int]]]:
    for halvings in range(max(greatest_limit, 1).bit_length()):
        yield 2**halvings, [-1, 1]
        yield 2**halvings, [1]


def _index_limits(outputs: list[Tensor], sizes: dict[Var, Any]) -> dict[Tensor, int]:
    """For each integer tensor that leads to an index or a reduction's bound, the least extent it must fit."""
    limits: dict[Tensor, int] = {}

    def limit(roots: Sequence[Any], extent: int) -> None:
        for node in post_order(*roots, enter=touches_memory):
            if type(node) is ProducerLoad and node.dtype.is_integer:
                limits[node.producer] = min(limits.get(node.producer, extent), extent)

    for op in reversed(producers_first(tensor.op for tensor in outputs)):
        if not isinstance(op, ComputeOp):
            continue
        ranges = {axis.var: [axis.dom.min, axis.dom.extent] for axis in op.reduce_axis}
        for node in post_order(*op.expressions, enter=touches_memory):
            if type(node) is ProducerLoad:
                for index, extent in zip(node.indices, array_shape(node.producer, sizes), strict=False):
                    limit(
                        [index, *(bound for each in index.variables for bound in ranges.get(each, ()))],
                        extent,
                    )
        limit(op.expressions[len(op.body) :], 100)
        for tensor, body in zip(op.outputs, op.body, strict=True):
            if tensor in limits:
                limit([body], limits[tensor])
    return limits
