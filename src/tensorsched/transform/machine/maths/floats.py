"""What the expansions are built from. Each helper works on float32 and float64 of any lane count.

An fma may round twice and a product may fuse with a sum, so a step that must be exact never relies on either.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsched.tir.dtype import BOOL, FLOAT64, DataType
from tensorsched.tir.expr import Call, Div, PrimExpr, Select
from tensorsched.tir.operators import cast, const, if_then_else, promote, reinterpret
from tensorsched.transform.machine.maths.coefficients import COEFFICIENTS


def fraction_bits(x: PrimExpr) -> int:
    return 23 if x.dtype.bits == 32 else 52


def exponent_bias(x: PrimExpr) -> int:
    return 127 if x.dtype.bits == 32 else 1023


def bits_of(x: PrimExpr) -> PrimExpr:
    return reinterpret(DataType(f"int{x.dtype.bits}").with_lanes(x.dtype.lanes), x)


def from_bits(bits: PrimExpr) -> PrimExpr:
    return reinterpret(DataType(f"float{bits.dtype.bits}").with_lanes(bits.dtype.lanes), bits)


def widened(x: PrimExpr) -> PrimExpr:
    return cast(x, FLOAT64.with_lanes(x.dtype.lanes))


def coefficients(name: str, x: PrimExpr) -> tuple[float, ...]:
    return COEFFICIENTS[x.dtype.scalar][name]


def fma(a: PrimExpr, b: Any, c: Any) -> PrimExpr:
    return Call(a.dtype, "tir.fma", [a, promote(a, b)[1], promote(a, c)[1]])


def divide(a: Any, b: Any) -> PrimExpr:
    """`a / b`, even if a constant argument has made `b` a constant zero."""
    return Div(*promote(a, b))


def choose(condition: PrimExpr, a: Any, b: Any) -> PrimExpr:
    return Select(condition, *promote(a, b))


def rarely(condition: PrimExpr, slow: PrimExpr, usual: PrimExpr) -> PrimExpr:
    """A choice that works out `slow` only if some lane needs it."""
    if condition.dtype.lanes == 1:
        return if_then_else(condition, slow, usual)
    return if_then_else(Call(BOOL, "tir.any_lane", [condition]), Select(condition, slow, usual), usual)


def at_most(x: PrimExpr, limit: float) -> PrimExpr:
    """A minimum in one instruction. A NaN stays."""
    return choose(x > limit, limit, x)


def at_least(x: PrimExpr, limit: float) -> PrimExpr:
    return choose(x < limit, limit, x)


def flip_sign(x: PrimExpr, bits: PrimExpr) -> PrimExpr:
    """`x`, negated where the top one of `bits` is set."""
    return from_bits(bits_of(x) ^ (bits & bits.dtype.limits[0]))


def polynomial(x: PrimExpr, terms: Sequence[float]) -> PrimExpr:
    """`terms[0] + terms[1] * x + ...`"""
    result = const(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        result = fma(result, x, term)
    return result


def odd_series(name: str, x: PrimExpr) -> PrimExpr:
    """`x + x**3 * P(x**2)`. Adding `x` last leaves the other rounding errors on a small correction."""
    square = x * x
    return fma(x * square, polynomial(square, coefficients(name, x)), x)


def nearest_whole(x: PrimExpr, scale: float, offset: int = 0) -> tuple[PrimExpr, PrimExpr]:
    """`n = round(x * scale)` as a float, and an integer whose low bits are `n + offset`.

    Floats near 1.5 * 2**fraction_bits are one apart, so adding that number does the rounding.
    """
    magic = 1.5 * 2.0 ** fraction_bits(x) + offset
    total = fma(x, scale, magic)
    return total - magic, bits_of(total)


def minus_multiple(x: PrimExpr, n: PrimExpr, pieces: Sequence[float]) -> PrimExpr:
    """`x - n * sum(pieces)`. The leading pieces are short, so that the digits that cancel are exact."""
    for piece in pieces:
        x = fma(n, -piece, x)
    return x


def power_of_two(biased_exponent: PrimExpr) -> PrimExpr:
    """The float whose exponent field is the low bits of this integer."""
    return from_bits(biased_exponent << fraction_bits(biased_exponent))
