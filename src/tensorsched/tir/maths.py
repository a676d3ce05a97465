"""Maths functions of expressions. Integers given to a float function become float32."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

from tensorsched.error import TVMError
from tensorsched.tir import operators
from tensorsched.tir.dtype import BOOL, FLOAT32, INT32
from tensorsched.tir.expr import Call, FloatImm, Immediate, PrimExpr, Select, convert
from tensorsched.tir.operators import cast, const, promote


def _as_float(value: PrimExpr) -> PrimExpr:
    return value if value.dtype.is_float else cast(value, FLOAT32.with_lanes(value.dtype.lanes))


def _unary(name: str) -> Callable[[Any], PrimExpr]:
    def function(x: Any) -> PrimExpr:
        x = _as_float(convert(x))
        return Call(x.dtype, f"tir.{name}", [x])

    return function


def _binary(name: str) -> Callable[[Any, Any], PrimExpr]:
    def function(x: Any, y: Any) -> PrimExpr:
        x, y = map(_as_float, promote(x, y))
        return Call(x.dtype, f"tir.{name}", [x, y])

    return function


def _rounding(name: str, on_constant: Callable[[float], int]) -> Callable[[Any], PrimExpr]:
    def function(x: Any) -> PrimExpr:
        x = convert(x)
        if type(x) is FloatImm and math.isfinite(x.value):
            return const(math.copysign(on_constant(x.value), x.value), x.dtype)
        return Call(x.dtype, f"tir.{name}", [x]) if x.dtype.is_float else x

    return function


def _half_away_from_zero(value: float) -> int:
    fraction, whole = math.modf(builtins.abs(value))
    return int(whole) + (fraction >= 0.5)


exp, exp2, exp10, log, log2, log10, log1p = map(
    _unary, ("exp", "exp2", "exp10", "log", "log2", "log10", "log1p")
)
sqrt, rsqrt, sigmoid, erf = map(_unary, ("sqrt", "rsqrt", "sigmoid", "erf"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
fmod, atan2, hypot, copysign, nextafter = map(_binary, ("fmod", "atan2", "hypot", "copysign", "nextafter"))
floor, ceil = _rounding("floor", math.floor), _rounding("ceil", math.ceil)
trunc, nearbyint = _rounding("trunc", math.trunc), _rounding("nearbyint", builtins.round)
round = _rounding("round", _half_away_from_zero)


def power(x: Any, y: Any) -> PrimExpr:
    x, y = promote(x, y)
    if not x.dtype.is_float:
        raise TVMError(f"power needs a float, but both `{x}` and `{y}` are integers. Cast one with astype.")
    return Call(x.dtype, "tir.pow", [x, y])


def ldexp(x: Any, exponent: Any) -> PrimExpr:
    """`x * 2**exponent`, for a whole exponent."""
    x, exponent = _as_float(convert(x)), convert(exponent)
    lanes = operators.common_dtype(x.dtype, exponent.dtype).lanes
    x = operators.broadcast(x, lanes)
    return Call(x.dtype, "tir.ldexp", [x, cast(exponent, INT32.with_lanes(lanes))])


def abs(x: Any) -> PrimExpr:
    x = convert(x)
    if isinstance(x, Immediate):
        return operators.negative(x) if math.copysign(1, x.value) < 0 else x
    if x.dtype.is_float:
        return Call(x.dtype, "tir.fabs", [x])
    return Select(x < const(0, x.dtype), operators.negative(x), x) if x.dtype.is_signed else x


def _bit_count(name: str, x: Any) -> PrimExpr:
    x = convert(x)
    if not x.dtype.is_integer:
        raise TVMError(f"{name} needs an integer, not {x.dtype}.")
    return Call(x.dtype, f"tir.{name}", [x])


def popcount(x: Any) -> PrimExpr:
    """How many bits are set."""
    return _bit_count("popcount", x)


def clz(x: Any) -> PrimExpr:
    """How many zero bits lead, as an int32."""
    count = _bit_count("clz", x)
    return cast(count, INT32.with_lanes(count.dtype.lanes))


def isnan(x: Any) -> PrimExpr:
    x = convert(x)
    return operators.not_equal(x, x) if x.dtype.is_float else const(False, BOOL.with_lanes(x.dtype.lanes))


def isinf(x: Any) -> PrimExpr:
    x = _as_float(convert(x))
    return operators.greater(abs(x), operators.max_value(x.dtype))


def isfinite(x: Any) -> PrimExpr:
    x = _as_float(convert(x))
    return operators.less_equal(abs(x), operators.max_value(x.dtype))
