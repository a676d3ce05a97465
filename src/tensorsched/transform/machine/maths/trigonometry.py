"""The circular functions and their inverses."""

from __future__ import annotations

import math

from tensorsched.tir import maths
from tensorsched.tir.expr import Call, PrimExpr
from tensorsched.tir.operators import any_of, cast, const
from tensorsched.transform.machine.maths.floats import (
    bits_of,
    choose,
    coefficients,
    divide,
    flip_sign,
    fma,
    minus_multiple,
    nearest_whole,
    odd_series,
    polynomial,
    rarely,
    widened,
)

# Up to here, multiples of the pieces of pi / 2 are exact.
_LARGEST_ANGLE = 2.0**20


def _quarter_turns(x: PrimExpr) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
    """The low bits of `n`, `sin(r)` and `cos(r)`, where `|x| = n * pi / 2 + r` and `|r| <= pi / 4`."""
    # Near a multiple of pi / 2 nearly all digits cancel, so float32 is reduced in float64 too.
    size = widened(maths.abs(x))
    n, turns = nearest_whole(size, 2 / math.pi)
    r = cast(minus_multiple(size, n, coefficients("half_pi", x)), x.dtype)
    cosine = polynomial(r * r, (1.0, *coefficients("cos", x)))
    return cast(turns, bits_of(x).dtype), odd_series("sin", r), cosine


def _turned_sine(turns: PrimExpr, sine: PrimExpr, cosine: PrimExpr) -> PrimExpr:
    """`sin(turns * pi / 2 + r)` from the sine and cosine of `r`."""
    return flip_sign(choose((turns & 1) == 0, sine, cosine), turns << (turns.dtype.bits - 2))


def _unless_huge(name: str, x: PrimExpr, inline: PrimExpr) -> PrimExpr:
    """`inline`, but the C library's answer in the lanes, if any, whose angle is too large for it."""
    return rarely(maths.abs(x) > _LARGEST_ANGLE, Call(x.dtype, name, [x]), inline)


def sin(x: PrimExpr) -> PrimExpr:
    return _unless_huge("tir.sin", x, flip_sign(_turned_sine(*_quarter_turns(x)), bits_of(x)))


def cos(x: PrimExpr) -> PrimExpr:
    turns, sine, cosine = _quarter_turns(x)
    return _unless_huge("tir.cos", x, _turned_sine(turns + 1, sine, cosine))


def tan(x: PrimExpr) -> PrimExpr:
    turns, sine, cosine = _quarter_turns(x)
    is_even = (turns & 1) == 0
    ratio = divide(choose(is_even, sine, -cosine), choose(is_even, cosine, sine))
    return _unless_huge("tir.tan", x, flip_sign(ratio, bits_of(x)))


def _angle(rise: PrimExpr, run: PrimExpr) -> PrimExpr:
    """atan(rise / run), for sides that are not negative, nor both zero or both infinite."""
    is_steep = rise > run
    angle = odd_series("atan", divide(choose(is_steep, run, rise), choose(is_steep, rise, run)))
    return choose(is_steep, math.pi / 2 - angle, angle)


def _other_side(x: PrimExpr) -> PrimExpr:
    """sqrt(1 - x**2), without cancellation near 1."""
    size = maths.abs(x)
    gap = 1.0 - size
    return maths.sqrt(choose(size < 0.5, fma(size, -size, 1.0), fma(gap, size, gap)))


def atan(x: PrimExpr) -> PrimExpr:
    return maths.copysign(_angle(maths.abs(x), const(1, x.dtype)), x)


def asin(x: PrimExpr) -> PrimExpr:
    return maths.copysign(_angle(maths.abs(x), _other_side(x)), x)


def acos(x: PrimExpr) -> PrimExpr:
    angle = _angle(_other_side(x), maths.abs(x))
    return choose(x < 0.0, math.pi - angle, angle)


def atan2(y: PrimExpr, x: PrimExpr) -> PrimExpr:
    rise, run = maths.abs(y), maths.abs(x)
    angle = choose(rise == run, choose(rise == 0.0, rise, math.pi / 4), _angle(rise, run))
    return maths.copysign(choose(bits_of(x) < 0, math.pi - angle, angle), y)


def hypot(x: PrimExpr, y: PrimExpr) -> PrimExpr:
    """For float32, whose squares neither overflow nor vanish in float64. Infinity beats NaN, as in C."""
    a, b = widened(x), widened(y)
    is_infinite = any_of(maths.abs(x) == math.inf, maths.abs(y) == math.inf)
    return choose(is_infinite, math.inf, cast(maths.sqrt(fma(a, a, b * b)), x.dtype))
