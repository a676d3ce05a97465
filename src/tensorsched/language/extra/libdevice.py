"""The functions of CUDA's maths library, on every target."""

from __future__ import annotations

from collections.abc import Callable
from math import pi
from typing import Any

from tensorsched.language import math
from tensorsched.language.arithmetic import cast, umulhi, where
from tensorsched.language.core import builtin, elementwise, to_tensor
from tensorsched.language.dtypes import float32, float64, get_int_dtype, int1, int32, int64, uint32
from tensorsched.tir import maths
from tensorsched.tir.expr import PrimExpr
from tensorsched.tir.intrinsic import BINARY_MATHS, UNARY_MATHS

_INTRINSICS = {name: name for name in (*UNARY_MATHS, *BINARY_MATHS, "fma") if name != "ldexp"}
_INTRINSICS |= {"rint": "nearbyint", "sqrt_rn": "sqrt", "rsqrt_rn": "rsqrt", "fma_rn": "fma"}
_INTRINSICS |= {
    f"fast_{name}f": name for name in ("sin", "cos", "tan", "tanh", "log", "log2", "log10", "pow", "exp10")
}
_INTRINSICS |= {"fast_expf": "quick_exp", "fast_dividef": "quick_divide"}
globals().update({name: builtin(math.on_floats(name, each)) for name, each in _INTRINSICS.items()})
abs, div_rn, max, min, mulhi = math.abs, math.div_rn, math.maximum, math.minimum, umulhi
_exp, _pow = math.on_floats("exp", "exp"), math.on_floats("pow", "pow")


def _to(dtype: Any, formula: Callable[[PrimExpr], PrimExpr]) -> Any:
    return builtin(lambda x: elementwise(lambda value: formula(value).astype(dtype.ir), dtype, to_tensor(x)))


isnan, isinf = _to(int1, maths.isnan), _to(int1, maths.isinf)
finitef = isfinited = _to(int1, maths.isfinite)
popc, clz = _to(int32, maths.popcount), _to(int32, maths.clz)
llrint, llround = _to(int64, maths.nearbyint), _to(int64, maths.round)
float2int_rn, float2int_rz = _to(int32, maths.nearbyint), _to(int32, maths.trunc)
float2int_rd, float2int_ru = _to(int32, maths.floor), _to(int32, maths.ceil)


def _bits_as(dtype: Any) -> Any:
    return builtin(lambda x: cast(x, dtype, bitcast=True))


float_as_int, float_as_uint, double_as_longlong = map(_bits_as, (int32, uint32, int64))
int_as_float, uint_as_float, longlong_as_double = map(_bits_as, (float32, float32, float64))


@builtin
def ffs(x: Any) -> Any:
    """The position of the lowest bit that is set, from 1, or else 0."""
    return where(x == 0, 0, popc(x ^ (x - 1)))


@builtin
def cbrt(x: Any) -> Any:
    """A step of Newton's method makes up for the rounding of the exponent."""
    root = _pow(math.abs(x), 1 / 3)
    better = root - (root - div_rn(math.abs(x), root * root)) * (1 / 3)
    size = where(isnan(better), root, better)
    return where(x == 0, x, where(x < 0, -size, size))


@builtin
def erfc(x: Any) -> Any:
    """In the tail `1 - erf(x)` would cancel, and Laplace's continued fraction converges."""
    start, fraction = 2 if to_tensor(x).dtype is float64 else 1, x
    for term in range(48, 0, -1):
        fraction = x + div_rn(term / 2, fraction)
    return where(x < start, 1 - math.erf(x), div_rn(_exp(-x * x) * pi**-0.5, fraction))


@builtin
def normcdf(x: Any) -> Any:
    return erfc(x * -(0.5**0.5)) * 0.5


@builtin
def ldexp(x: Any, exponent: Any) -> Any:
    return elementwise(maths.ldexp, to_tensor(x).dtype, to_tensor(x), to_tensor(exponent))


@builtin
def signbit(x: Any) -> Any:
    return cast(cast(x, get_int_dtype(x.dtype.primitive_bitwidth, True), bitcast=True) < 0, int32)


@builtin
def expm1(x: Any) -> Any:
    """Near 0, `exp(x) - 1` would cancel. It is `2 * tanh(x / 2) / (1 - tanh(x / 2))`."""
    half = math.on_floats("expm1", "tanh")(x * 0.5)
    return where(math.abs(x) < 1, div_rn(2 * half, 1 - half), _exp(x) - 1)


@builtin
def rcp_rn(x: Any) -> Any:
    return div_rn(1, x)


@builtin
def saturatef(x: Any) -> Any:
    return math.clamp(x, 0.0, 1.0)
