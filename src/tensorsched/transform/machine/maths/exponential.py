"""exp, and the functions made from it."""

from __future__ import annotations

import math

from tensorsched.tir import maths
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import PrimExpr
from tensorsched.tir.operators import cast
from tensorsched.transform.machine.maths.floats import (
    at_least,
    at_most,
    choose,
    coefficients,
    divide,
    exponent_bias,
    fma,
    minus_multiple,
    nearest_whole,
    odd_series,
    polynomial,
    power_of_two,
    widened,
)

LN2 = math.log(2)


def _exp_near_zero(r: PrimExpr) -> PrimExpr:
    return polynomial(r, (1.0, 1.0, *coefficients("exp", r)))


def _exp_limit(x: PrimExpr) -> float:
    """Far enough out that exp is 0 or infinite. At minus this the scale is 0, so no denormal is ever made."""
    return 2 * LN2 * exponent_bias(x)


def _exp_factors(x: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """Two floats whose product is exp(x), for `|x| <= _exp_limit(x)`. The second is a power of two.

    With `x = 2 * n * log(2) + r`, `exp(x) = exp(r) * 2**n * 2**n`. Scaling twice reaches the denormals and
    infinity with no test, and using one scale for both steps saves more than the wider range of `r` costs.
    """
    n, exponent = nearest_whole(x, 0.5 / LN2, exponent_bias(x))
    r = minus_multiple(x, n, [2 * piece for piece in coefficients("ln2", x)])
    scale = power_of_two(exponent)
    return _exp_near_zero(r) * scale, scale


def _expm1(x: PrimExpr) -> PrimExpr:
    """exp(x) - 1, with all its digits near 0, for `|x| < 80`."""
    n, exponent = nearest_whole(x, 1 / LN2, exponent_bias(x))
    r = minus_multiple(x, n, coefficients("ln2", x))
    scale = power_of_two(exponent)
    return fma(fma(r * r, polynomial(r, coefficients("expm1", x)), r), scale, scale - 1.0)


def exp(x: PrimExpr) -> PrimExpr:
    value, scale = _exp_factors(at_most(at_least(x, -_exp_limit(x)), _exp_limit(x)))
    return value * scale


def exp2(x: PrimExpr) -> PrimExpr:
    """Splits off the nearest whole number, rather than the nearest even one, so that those are exact."""
    limit = 2 * exponent_bias(x)
    x = at_most(at_least(x, -limit), limit)
    n, exponent = nearest_whole(x, 1.0, limit)
    half = exponent >> 1
    return _exp_near_zero((x - n) * LN2) * power_of_two(half) * power_of_two(exponent - half)


def exp10(x: PrimExpr) -> PrimExpr:
    """For float32."""
    return cast(exp(widened(x) * math.log(10)), x.dtype)


def ldexp(x: PrimExpr, exponent: PrimExpr) -> PrimExpr:
    """For float32. The product is exact in float64, so it rounds once."""
    wide, reach = widened(x), 4 * exponent_bias(x)
    exponent = cast(at_most(at_least(exponent, -reach), reach), INT64.with_lanes(x.dtype.lanes))
    return cast(wide * power_of_two(exponent + exponent_bias(wide)), x.dtype)


def sigmoid(x: PrimExpr) -> PrimExpr:
    """Uses exp(-|x|), which cannot overflow."""
    value, scale = _exp_factors(at_least(maths.copysign(x, -1.0), -_exp_limit(x)))
    small = value * scale
    return divide(choose(x < 0.0, small, 1.0), small + 1.0)


def tanh(x: PrimExpr) -> PrimExpr:
    # From 20 on, the answer rounds to 1 even in float64.
    grown = _expm1(at_most(maths.abs(x), 20.0) * 2.0)
    return maths.copysign(divide(grown, grown + 2.0), x)


def erf(x: PrimExpr) -> PrimExpr:
    """`log(1 - erf(x))` is nearly a parabola, so one polynomial serves the whole range."""
    size = at_most(maths.abs(x), *coefficients("erf_limit", x))
    correction = polynomial(size, [-term for term in coefficients("erf", x)])
    return maths.copysign(_expm1(fma(size, correction, -size)), x)


def _half_exp(size: PrimExpr) -> PrimExpr:
    """exp(size) / 2, which is finite a little further than exp(size)."""
    value, scale = _exp_factors(at_most(size, _exp_limit(size)))
    return value * (scale * 0.5)


def cosh(x: PrimExpr) -> PrimExpr:
    half = _half_exp(maths.abs(x))
    return half + divide(0.25, half)


def sinh(x: PrimExpr) -> PrimExpr:
    size = maths.abs(x)
    half = _half_exp(size)
    return maths.copysign(choose(size < 1.0, odd_series("sinh", size), half - divide(0.25, half)), x)
