"""Reductions and scans along an axis, and what is built from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tensorsched.language import dtypes, math, shapes
from tensorsched.language.arithmetic import cast, where
from tensorsched.language.builder import Formula, activated
from tensorsched.language.core import (
    builtin,
    checked_axis,
    checked_shape,
    common_shape,
    current,
    described,
    kept,
    made,
    method,
    positions,
    spread,
    tensor,
    to_tensor,
)
from tensorsched.language.dtypes import bfloat16, float32, int32
from tensorsched.tir import operators
from tensorsched.tir.axis import CommReducer
from tensorsched.tir.blocks import Map, Reduction, Scan, fill, new_tile
from tensorsched.tir.calls import address_of
from tensorsched.tir.expr import BufferLoad, Call, Var
from tensorsched.tir.reducer import as_tuple
from tensorsched.tir.stmt import NOTHING, LetStmt, guarded
from tensorsched.tir.traverse import substitute_expr


def _as_formula() -> AbstractContextManager[None]:
    outer = current()
    formula = Formula(outer.program_ids, outer.grid)
    formula.inline = outer.inline
    return activated(formula)


@builtin
def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    """Apply a function of scalars, which may branch, to each element."""
    if pack != 1:
        raise NotImplementedError("map_elementwise takes one element at a time. Leave out `pack`.")
    inputs = list(map(to_tensor, args))
    names, shape = [Var("element", x.dtype.ir) for x in inputs], common_shape(*(x.shape for x in inputs))
    with _as_formula():
        returned = scalar_fn(*(tensor(name, (), x.dtype) for name, x in zip(names, inputs, strict=True)))
        results = list(map(to_tensor, as_tuple(returned)))
    if any(each.shape for each in results):
        raise TypeError("The function of map_elementwise must return scalars.")
    elements = {name: spread(x, shape) for name, x in zip(names, inputs, strict=True)}
    tiles = tuple(made(substitute_expr(each.expr, elements), shape, each.dtype) for each in results)
    return tiles if isinstance(returned, tuple | list) else tiles[0]


def _combiner(function: Callable[..., Any], inputs: Sequence[tensor], identity: Any = None) -> CommReducer:
    name = getattr(function, "__name__", "combine")
    lhs, rhs = ([Var(f"{side}{n}", x.dtype.ir) for n, x in enumerate(inputs)] for side in "ab")
    with _as_formula():
        arguments = [tensor(each, (), x.dtype) for each, x in zip((*lhs, *rhs), [*inputs] * 2, strict=True)]
        results = list(map(to_tensor, as_tuple(function(*arguments))))
        if len(results) != len(inputs) or any(each.shape for each in results):
            raise TypeError(f"The combiner {name} must return a scalar for each of the {len(inputs)} inputs.")
        combined = [cast(each, x.dtype).expr for each, x in zip(results, inputs, strict=True)]
    start = [] if identity is None else [operators.const(identity, inputs[0].dtype.ir)]
    return CommReducer(lhs, rhs, combined, start, name)


def _inputs(input: Any) -> list[Any]:
    inputs = list(map(to_tensor, as_tuple(input)))
    if len({each.shape for each in inputs}) != 1:
        raise ValueError(f"The inputs must have one shape, but have {[list(each.shape) for each in inputs]}.")
    return inputs


def _folded(kind: Any, inputs: Sequence[Any], axis: int, combiner: CommReducer, *options: Any) -> list[Any]:
    shape = inputs[0].shape
    result = shape if kind is Scan else shape[:axis] + shape[axis + 1 :]
    if shape[axis] == 1:
        return [shapes.reshape(x, result) for x in inputs]
    targets = [new_tile(result, x.dtype.ir, current().name) for x in inputs]
    current().emit(kind(shape, targets, [x.expr for x in inputs], axis, combiner, *options))
    return [made(target, result, x.dtype) for target, x in zip(targets, inputs, strict=True)]


def _reduced(
    input: Any, axis: Any, combine: Callable[..., Any], keep_dims: bool, identity: Any = None
) -> Any:
    values = _inputs(input)
    combiner, rank = _combiner(combine, values, identity), len(values[0].shape)
    axes = list(range(rank)) if axis is None else [checked_axis(axis, rank)]
    for done, each in enumerate(axes):
        values = _folded(Reduction, values, each - done, combiner)
    values = [shapes.expand_dims(x, axes) for x in values] if keep_dims else values
    return tuple(values) if isinstance(input, tuple | list) else values[0]


@method
def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    """`combine_fn` takes two of each input's elements, and must be associative and commutative."""
    return _reduced(input, axis, combine_fn, keep_dims)


@method
def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: bool = False) -> Any:
    """The first arguments of `combine_fn` are the elements that the scan has met earlier."""
    values = _inputs(input)
    axis = checked_axis(axis, len(values[0].shape))
    values = _folded(Scan, values, axis, _combiner(combine_fn, values), bool(reverse))
    return tuple(values) if isinstance(input, tuple | list) else values[0]


def _widened(x: Any) -> Any:
    if x.dtype.primitive_bitwidth >= 32:
        return x
    return cast(x, float32 if x.dtype.is_floating() else dtypes.get_int_dtype(32, x.dtype.is_int_signed()))


def _summed(x: Any, dtype: Any, add_up: Callable[[Any], Any]) -> Any:
    """Narrow integers become 32 bits. Narrow floats keep their dtype, but are rounded only at the end."""
    x = to_tensor(x) if dtype is None else cast(x, dtype)
    total = add_up(_widened(x))
    return cast(total, x.dtype) if dtype is not None or x.dtype.is_floating() else total


@method
def sum(input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None) -> Any:
    return _summed(input, dtype, lambda x: _reduced(x, axis, operator.add, keep_dims, -0.0))


def _without_bfloat16(x: Any) -> Any:
    return cast(x, float32) if to_tensor(x).dtype is bfloat16 else to_tensor(x)


@method
def cumsum(input: Any, axis: Any = 0, reverse: bool = False, dtype: Any = None) -> Any:
    return _summed(
        _without_bfloat16(input), dtype, lambda x: associative_scan(x, axis, operator.add, reverse)
    )


@method
def cumprod(input: Any, axis: Any = 0, reverse: bool = False) -> Any:
    return associative_scan(_without_bfloat16(input), axis, operator.mul, reverse)


def _on_integers(name: str, combine: Callable[..., Any]) -> Any:
    def function(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
        if not to_tensor(input).dtype.is_int():
            raise TypeError(f"{name} takes integers, but got {described(input)}.")
        return _reduced(input, axis, combine, keep_dims, 0)

    function.__name__ = name
    return method(function)


xor_sum, reduce_or = _on_integers("xor_sum", operator.xor), _on_integers("reduce_or", operator.or_)


def _extreme(name: str, choose: Callable[..., Any], beats: Callable[..., Any], worst: int) -> tuple[Any, Any]:
    def combine(a: Any, a_index: Any, b: Any, b_index: Any) -> tuple[Any, Any]:
        # A NaN loses to any number, and ties go by position, so that no order of meeting changes the result.
        is_tie = (a == b) | ((a != a) & (b != b))
        wins = beats(a, b) | ((b != b) & (a == a)) | (is_tie & (a_index < b_index))
        return where(wins, a, b), where(wins, a_index, b_index)

    def value(
        input: Any,
        axis: Any = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
    ) -> Any:
        x = _without_bfloat16(input)
        if return_indices:
            flat = shapes.reshape(shapes.arange(0, x.numel), x.shape)
            index = flat if axis is None else positions(x.shape, checked_axis(axis, len(x.shape)))
            return _reduced((x, index), axis, combine, keep_dims)
        x = cast(x, int32) if x.dtype.is_int() and x.dtype.primitive_bitwidth < 32 else _widened(x)
        return _reduced(
            x, axis, choose, keep_dims, float("nan") if x.dtype.is_floating() else x.dtype.ir.limits[worst]
        )

    def position(input: Any, axis: Any, tie_break_left: bool = True, keep_dims: bool = False) -> Any:
        return value(input, axis, True, keep_dims=keep_dims)[1]

    value.__name__, position.__name__ = name, f"arg{name}"
    return method(value), method(position)


max, argmax = _extreme("max", math.maximum, operator.gt, 0)
min, argmin = _extreme("min", math.minimum, operator.lt, 1)


@method
def softmax(x: Any, dim: Any = None, keep_dims: bool = False, ieee_rounding: bool = False) -> Any:
    axis = 0 if dim is None else dim
    powers = kept(math.exp(x - max(x, axis, keep_dims=True)))
    return math.fdiv(powers, sum(powers, axis, keep_dims=True), ieee_rounding)


@method
def histogram(input: Any, num_bins: Any, mask: Any = None) -> Any:
    """How often each integer from 0 to `num_bins - 1` occurs. Any other is not counted."""
    if not to_tensor(input).dtype.is_int():
        raise TypeError(f"histogram takes integers, but got {described(input)}.")
    shape, builder = checked_shape([num_bins]), current()
    counts = new_tile(shape, int32.ir, builder.name)
    builder.emit(fill(counts, operators.const(0)))
    is_counted = (
        (input >= 0) & (input < shape[0]) & shapes.broadcast_to(True if mask is None else mask, input.shape)
    )
    place = address_of(BufferLoad(counts.buffer, [cast(input, int32).expr]))
    count = LetStmt(Var("old"), Call(int32.ir, "tir.atomic", ["add", "gpu", place, 1]), NOTHING)
    builder.emit(Map(input.shape, guarded(is_counted.expr, count)))
    return made(counts, shape, int32)
