"""Functions of each element."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorsched import tir
from tensorsched.te.tensor import Tensor
from tensorsched.tir import operators
from tensorsched.topi.broadcast import apply, unary
from tensorsched.topi.utils import differ, misfit


def _maths(names: str) -> list[Any]:
    return [unary(name, getattr(tir, name)) for name in names.split()]


def _sign(x: Any) -> Any:
    zero, one = tir.const(0, x.dtype), tir.const(1, x.dtype)
    return tir.Select(x > zero, one, tir.Select(x < zero, -one, x))


exp, log, log2, log10, sqrt, rsqrt, sigmoid, erf = _maths("exp log log2 log10 sqrt rsqrt sigmoid erf")
sin, cos, tan, asin, acos, atan = _maths("sin cos tan asin acos atan")
sinh, cosh, tanh, asinh, acosh, atanh = _maths("sinh cosh tanh asinh acosh atanh")
abs, floor, ceil, trunc, round, isnan, isinf, isfinite = _maths(
    "abs floor ceil trunc round isnan isinf isfinite"
)
identity, negative = unary("identity", lambda x: x), unary("negative", operators.negative)
sign = unary("sign", _sign)
# The accurate functions are inline vector code already.
fast_exp, fast_tanh, fast_erf = exp, tanh, erf


def cast(x: Any, dtype: Any) -> Any:
    return apply(lambda value: operators.cast(value, dtype), "cast", x)


def reinterpret(x: Any, dtype: Any) -> Any:
    """The bits of each element as `dtype`."""
    return apply(lambda value: tir.reinterpret(dtype, value), "reinterpret", x)


def clip(x: Tensor, a_min: Any, a_max: Any) -> Tensor:
    def bound(value: Any) -> Any:
        if x.dtype.is_integer and isinstance(value, int | float):  # It must not wrap around.
            value = min(max(value, x.dtype.limits[0]), x.dtype.limits[1])
            return tir.const(value, x.dtype)
        return operators.cast(value, x.dtype)

    return apply(lambda value: tir.max(tir.min(value, bound(a_max)), bound(a_min)), "clip", x)


def elemwise_sum(xs: Sequence[Tensor]) -> Tensor:
    if not xs or any(differ(x.shape, xs[0].shape) for x in xs):
        raise misfit("elemwise_sum", "tensors of one shape", *xs)
    return apply(lambda *values: functools.reduce(tir.add, values), "elemwise_sum", *xs)
