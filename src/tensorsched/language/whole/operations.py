"""Maths on whole tensors. Types and values are those of TE, and padding never reaches a result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched import te, tir, topi
from tensorsched.error import refusal
from tensorsched.language import dtypes
from tensorsched.language.whole import regions
from tensorsched.language.whole.regions import defined, least_valid, operand, static_shape
from tensorsched.language.whole.values import Size, Tensor, as_expr, as_size, recorder
from tensorsched.te.broadcast import broadcast, broadcast_load, broadcast_shape
from tensorsched.tir import maths, operators
from tensorsched.tir.expr import PrimExpr
from tensorsched.tir.reducer import extreme
from tensorsched.topi.utils import axis_numbers


def _elementwise(name: str, formula: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        tensors = [each for each in operands if isinstance(each, Tensor)]
        values = [
            operand(x) if isinstance(x, Tensor) else x.expr if isinstance(x, Size) else x for x in operands
        ]
        if not tensors:
            return as_size(recorder().simplified(formula(*values)))
        result = broadcast(formula, *values, name=name.strip("_"))
        return defined(result, least_valid(tensors, result.shape))

    return function


def _divide(a: Any, b: Any) -> PrimExpr:
    a, b = operators.promote(a, b)
    return operators.div(*((a, b) if a.dtype.is_float else (a.astype("float32"), b.astype("float32"))))


_MATHS = "exp exp2 log log2 log1p sqrt rsqrt sin cos tanh erf sigmoid floor ceil round trunc abs"
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(maths, name) for name in _MATHS.split()},
    **{"add": operators.add, "sub": operators.subtract, "mul": operators.multiply, "div": _divide},
    **{"__add__": operators.add, "__sub__": operators.subtract, "__mul__": operators.multiply},
    **{"__truediv__": _divide, "__floordiv__": topi.floor_divide, "__mod__": topi.floor_mod},
    **{"__and__": operators.bitwise_and, "__or__": operators.bitwise_or, "__xor__": operators.bitwise_xor},
    **{"__lshift__": operators.shift_left, "__rshift__": operators.shift_right, "__pow__": maths.power},
    **{"__lt__": operators.less, "__le__": operators.less_equal, "__eq__": operators.equal},
    **{"__gt__": operators.greater, "__ge__": operators.greater_equal, "__ne__": operators.not_equal},
    **{"__neg__": operators.negative, "__invert__": operators.bitwise_not, "__abs__": maths.abs},
    **{"neg": operators.negative, "pow": maths.power, "reciprocal": functools.partial(_divide, 1)},
    **{"minimum": operators.minimum, "maximum": operators.maximum, "where": topi.where},
    "relu": lambda x: operators.maximum(x, 0),
    "clamp": lambda x, low, high: operators.minimum(operators.maximum(x, low), high),
}


def cast(input: Any, dtype: Any) -> Any:
    return _elementwise("cast", lambda x: operators.cast(x, dtypes.as_dtype(dtype).ir))(input)


def full(shape: Any, value: Any, dtype: Any = dtypes.float32) -> Tensor:
    element = operators.cast(value.expr if isinstance(value, Size) else value, dtypes.as_dtype(dtype).ir)
    return defined(te.compute(static_shape(shape, "full"), lambda *_: element, "full"))


def zeros(shape: Any, dtype: Any = dtypes.float32) -> Tensor:
    return full(shape, 0, dtype)


def arange(start: Any, end: Any = None) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    return defined(te.compute(static_shape([end - start], "arange"), lambda i: as_expr(start) + i, "arange"))


def _padded_with(x: Tensor, axes: Sequence[int], filler: Callable[[Any], PrimExpr], dtype: Any = None) -> Any:
    """The TE tensor of `x` as `dtype`, with `filler(dtype)` in its padding along `axes`."""
    values = operand(x)
    dtype, partial = (
        dtype or values.dtype,
        [n for n in axes if not operators.is_const(x.valid[n], x.shape[n])],
    )

    def element(*index: Any) -> PrimExpr:
        is_valid = operators.all_of(*(index[axis] < x.valid[axis] for axis in partial))
        return te.if_then_else(is_valid, values[index].astype(dtype), filler(dtype))

    return te.compute(values.shape, element, values.name) if partial or dtype is not values.dtype else values


def _total_dtype(dtype: Any) -> Any:
    """Narrow types are summed in 32 bits."""
    return dtype if dtype.bits >= 32 else tir.DataType("float32" if dtype.is_float else "int32")


_zero = functools.partial(operators.const, 0)


def _reduction(
    name: str, reduce: Callable[..., Any], filler: Callable[[Any], PrimExpr]
) -> Callable[..., Tensor]:
    def function(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keep_dims: bool = False
    ) -> Tensor:
        dim, keep = axis if dim is None else dim, keepdim or keep_dims
        axes = range(input.ndim) if dim is None else axis_numbers(dim, input.ndim, name)
        own, sums = input.storage.dtype, name in ("sum", "mean")
        result = reduce(
            _padded_with(input, axes, filler, _total_dtype(own) if sums else own), list(axes), keep
        )
        if name == "mean":
            count = math.prod(input.valid[n] for n in axes)
            result = broadcast(lambda total: _divide(total, count), result, name=name)
        valid = [te.const(1) if n in axes else x for n, x in enumerate(input.valid) if keep or n not in axes]
        return defined(topi.cast(result, own) if sums and own.is_float else result, valid)

    return function


sum, mean = _reduction("sum", topi.sum, _zero), _reduction("mean", topi.sum, _zero)
amax, amin = _reduction("amax", topi.max, extreme(0)), _reduction("amin", topi.min, extreme(1))


def softmax(input: Any, dim: int = -1) -> Any:
    powers = OPERATIONS["exp"](input - amax(input, dim, True))
    return powers / sum(powers, dim, True)


def matmul(a: Any, b: Any, out_dtype: Any = None, *, a_trans: bool = False, b_trans: bool = False) -> Tensor:
    """The product over the last two axes. Any before them broadcast."""
    if not all(isinstance(each, Tensor) and each.ndim >= 2 for each in (a, b)):
        raise refusal(f"matmul takes two tensors of two or more axes, not {a!r} and {b!r}.")
    a, b = (regions.trans(x) if is_transposed else x for x, is_transposed in ((a, a_trans), (b, b_trans)))
    dtype = operators.common_dtype(a.dtype.ir, b.dtype.ir)
    total, left, right = _total_dtype(dtype), _padded_with(a, [-1], _zero), _padded_with(b, [-2], _zero)
    if a.shape[-1] != b.shape[-2]:
        raise refusal(f"matmul cannot multiply the shapes {a.shape} and {b.shape}.")
    batch = broadcast_shape([te.placeholder(x.shape[:-2]) for x in (a, b)])
    k = te.reduce_axis((0, a.shape[-1]), "k")

    def element(*index: Any) -> PrimExpr:
        x, y = broadcast_load(left, [*index[:-1], k]), broadcast_load(right, [*index[:-2], k, index[-1]])
        return te.sum(x.astype(total) * y.astype(total), axis=k)

    product = te.compute([*batch, a.shape[-2], b.shape[-1]], element, "matmul")
    wanted = dtypes.as_dtype(out_dtype).ir if out_dtype else dtype if dtype.is_float else total
    return defined(topi.cast(product, wanted), [*least_valid([a, b], batch, 2), a.valid[-2], b.valid[-1]])


def one_hot(input: Tensor, num_classes: int) -> Tensor:
    """A new last axis, with 1 at each index and 0 elsewhere."""
    indices, (depth,) = operand(input), static_shape([num_classes], "one_hot")
    if not indices.dtype.is_integer:
        raise refusal(f"one_hot takes integers, not {input.dtype}.")
    return defined(topi.one_hot(indices, 1, 0, depth, -1, indices.dtype), [*input.valid, te.const(depth)])


def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    joined = topi.concatenate(list(map(operand, tensors)), dim)
    if not all(operators.is_const(x.valid[dim], x.shape[dim]) for x in tensors):
        raise refusal(f"concat cannot join tensors that may have padding along axis {dim}. Use tl.assemble.")
    valid = [
        functools.reduce(operators.minimum, each) for each in zip(*(x.valid for x in tensors), strict=True)
    ]
    valid[dim] = joined.shape[dim]
    return defined(joined, valid)


def _static_assert(holds: Any, message: str = "") -> None:
    if not holds:
        raise refusal(message or "This static assertion does not hold.")


def _hint(*shapes: Any, **options: Any) -> None:
    """The tiles of another processor. They are checked, and `autoschedule` chooses for this one."""
    recorder()
    extents = [
        extent for shape in shapes for extent in (shape if isinstance(shape, tuple | list) else [shape])
    ]
    if not all(isinstance(extent, int) and extent > 0 for extent in extents):
        raise refusal(f"Tile shapes are positive integers, not {shapes}.")


set_vec_tile_shapes = set_cube_tile_shapes = _hint
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(name, formula) for name, formula in _FORMULAS.items()},
    **{each.__name__: each for each in (cast, full, zeros, arange, softmax, matmul, one_hot)},
    **{"sum": sum, "mean": mean, "amax": amax, "amin": amin, "max": amax, "min": amin, "__matmul__": matmul},
    **{
        "argmax": _reduction("argmax", topi.argmax, extreme(0)),
        "argmin": _reduction("argmin", topi.argmin, extreme(1)),
    },
    "zeros_like": lambda x: zeros(x.shape, x.dtype),
    "static_assert": _static_assert,
    **regions.OPERATIONS,
}
div, neg, pow, reciprocal, relu, tanh = map(
    OPERATIONS.get, ("div", "neg", "pow", "reciprocal", "relu", "tanh")
)
