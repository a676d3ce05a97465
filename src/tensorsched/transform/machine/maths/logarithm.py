"""log, and the functions made from it."""

from __future__ import annotations

import math

from tensorsched.tir import maths
from tensorsched.tir.dtype import INT32
from tensorsched.tir.expr import Broadcast, FloatImm, PrimExpr
from tensorsched.tir.operators import all_of, any_of, cast, const
from tensorsched.transform.machine.maths.exponential import LN2, exp
from tensorsched.transform.machine.maths.floats import (
    bits_of,
    choose,
    coefficients,
    divide,
    exponent_bias,
    fma,
    fraction_bits,
    from_bits,
    polynomial,
    widened,
)


def _split_normal(x: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """`n` and `log(m)`, where the positive normal `x` is `2**n * m` and `sqrt(1/2) <= m < sqrt(2)`."""
    width = fraction_bits(x)
    # The bits of sqrt(1/2). Taking them away makes the exponent field step there instead of at 1.
    lowest = ((exponent_bias(x) - 2) << width) + int(math.ldexp(math.sqrt(2), width))
    shifted = bits_of(x) - lowest
    n = cast(cast(shifted >> width, INT32.with_lanes(x.dtype.lanes)), x.dtype)
    f = from_bits((shifted & ((1 << width) - 1)) + lowest) - 1.0
    # 1 + f is (1 + s) / (1 - s). Writing 2 * s as f - s * f keeps the leading term exact.
    s = divide(f, f + 2.0)
    square = s * s
    return n, fma(s, fma(square, polynomial(square, coefficients("log", x)), -f), f)


def _split(x: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """As `_split_normal`, for denormals too."""
    is_denormal, width = x < 2.0 ** (1 - exponent_bias(x)), fraction_bits(x)
    n, rest = _split_normal(choose(is_denormal, x * 2.0**width, x))
    return choose(is_denormal, n - width, n), rest


def _with_edges(x: PrimExpr, value: PrimExpr) -> PrimExpr:
    """`value`, which is a logarithm of `x` where that is positive and finite, for every `x`."""
    edge = choose(x == 0.0, const(-math.inf, x.dtype), math.nan)
    return choose(x > 0.0, choose(x < math.inf, value, x), edge)


def log(x: PrimExpr) -> PrimExpr:
    n, rest = _split(x)
    return _with_edges(x, fma(n, LN2, rest))


def log2(x: PrimExpr) -> PrimExpr:
    n, rest = _split(x)
    return _with_edges(x, fma(rest, 1 / LN2, n))


def _wide_log(x: PrimExpr) -> PrimExpr:
    """The float64 log of a float32, which is never a float64 denormal."""
    wide = widened(x)
    n, rest = _split_normal(wide)
    return _with_edges(wide, fma(n, LN2, rest))


def log10(x: PrimExpr) -> PrimExpr:
    """For float32. The spare digits make powers of ten exact."""
    return cast(_wide_log(x) * (1 / math.log(10)), x.dtype)


def log1p(x: PrimExpr) -> PrimExpr:
    total = x + 1.0
    n, rest = _split_normal(total)
    lost = x - (total - 1.0)  # What rounding took from the sum, put back to first order.
    return choose(x == 0.0, x, _with_edges(total, fma(n, LN2, rest + divide(lost, total))))


def _inverse_hyperbolic(size: PrimExpr, excess: PrimExpr) -> PrimExpr:
    """`log1p(excess)`, or `log(2 * size)` where that is the same and a square in `excess` might overflow."""
    is_large = size > 2.0 ** (fraction_bits(size) + 1)
    value = log1p(choose(is_large, size, excess))
    return choose(is_large, value + LN2, value)


def asinh(x: PrimExpr) -> PrimExpr:
    size, square = maths.abs(x), x * x
    excess = size + divide(square, maths.sqrt(square + 1.0) + 1.0)
    return maths.copysign(_inverse_hyperbolic(size, excess), x)


def acosh(x: PrimExpr) -> PrimExpr:
    above = x - 1.0
    excess = above + maths.sqrt(fma(above, above, above + above))
    return choose(x < 1.0, math.nan, _inverse_hyperbolic(x, excess))


def atanh(x: PrimExpr) -> PrimExpr:
    size = maths.abs(x)
    return maths.copysign(log1p(divide(size + size, 1.0 - size)) * 0.5, x)


def power(x: PrimExpr, y: PrimExpr) -> PrimExpr:
    """For float32. exp magnifies the error of `y * log(x)` up to a hundredfold, which float64 can afford."""
    size = maths.abs(x)
    value = cast(exp(widened(y) * _wide_log(size)), x.dtype)
    is_whole, half = maths.trunc(y) == y, y * 0.5
    value = choose(all_of(is_whole, maths.trunc(half) != half), maths.copysign(value, x), value)
    value = choose(all_of(x < 0.0, size < math.inf, ~is_whole), math.nan, value)
    return choose(any_of(y == 0.0, x == 1.0, all_of(size == 1.0, maths.abs(y) == math.inf)), 1.0, value)


def small_power(x: PrimExpr, y: PrimExpr) -> PrimExpr | None:
    """`x**y` by multiplying, if `y` is a constant for which that is as accurate as `power`."""
    exponent = y.value if type(y) is Broadcast else y
    if type(exponent) is not FloatImm:
        return None
    if exponent.value == 2:
        return x * x
    if x.dtype.bits == 64 or exponent.value not in range(-8, 9):
        return None
    product = const(1, widened(x).dtype)
    for _ in range(abs(int(exponent))):
        product = product * widened(x)
    return cast(divide(1.0, product) if exponent.value < 0 else product, x.dtype)
