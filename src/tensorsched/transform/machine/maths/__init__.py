"""Maths functions as inline IR, because LLVM brings no vector maths library.

Each one reduces its argument to a short interval, evaluates a polynomial there, and undoes the reduction.
docs/numbers.md lists their accuracy.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorsched.tir import maths
from tensorsched.tir.expr import Call, PrimExpr
from tensorsched.transform.machine.maths import exponential, logarithm, trigonometry
from tensorsched.transform.machine.maths.floats import bits_of, divide, fma, fraction_bits, from_bits, rarely


def _rsqrt(x: PrimExpr) -> PrimExpr:
    """A root and a division take as long as thirty multiplications, so float32 refines a guess instead."""
    exact = divide(1.0, maths.sqrt(x))
    if x.dtype.bits != 32:
        return exact
    # Halving the bits halves the exponent. Both constants make the error after Newton's step least: 0.09%.
    guess = from_bits(0x5F0B3800 - (bits_of(x) >> 1))
    near = guess * fma(x * guess, -guess, 1.891)
    error = fma(x * near, -near, 1.0)
    refined = fma(near * error, fma(error, 0.375, 0.5), near)  # The series of (1 - error) ** -0.5.
    # Only the bits of a positive normal number lie in this range, which wraps around to begin at the least.
    is_special = bits_of(x) + 0x7F800000 >= -0x01000000
    return rarely(is_special, exact, refined)


def _round(x: PrimExpr) -> PrimExpr:
    """Halves go away from zero. Adding 0.5 itself would also carry the float just below 0.5 up to 1."""
    almost_half = 0.5 - 2.0 ** -(fraction_bits(x) + 2)
    return maths.copysign(maths.trunc(maths.abs(x) + almost_half), x)


_EITHER_WIDTH: dict[str, Callable[..., PrimExpr]] = {
    "tir.exp": exponential.exp,
    "tir.exp2": exponential.exp2,
    "tir.sigmoid": exponential.sigmoid,
    "tir.erf": exponential.erf,
    "tir.sinh": exponential.sinh,
    "tir.cosh": exponential.cosh,
    "tir.tanh": exponential.tanh,
    "tir.log": logarithm.log,
    "tir.log2": logarithm.log2,
    "tir.log1p": logarithm.log1p,
    "tir.asinh": logarithm.asinh,
    "tir.acosh": logarithm.acosh,
    "tir.atanh": logarithm.atanh,
    "tir.sin": trigonometry.sin,
    "tir.cos": trigonometry.cos,
    "tir.tan": trigonometry.tan,
    "tir.asin": trigonometry.asin,
    "tir.acos": trigonometry.acos,
    "tir.atan": trigonometry.atan,
    "tir.atan2": trigonometry.atan2,
    "tir.rsqrt": _rsqrt,
    "tir.round": _round,
}
# These need a wider type to work in.
_FLOAT32_ONLY: dict[str, Callable[..., PrimExpr]] = {
    "tir.exp10": exponential.exp10,
    "tir.ldexp": exponential.ldexp,
    "tir.log10": logarithm.log10,
    "tir.pow": logarithm.power,
    "tir.hypot": trigonometry.hypot,
}
_EXPANSIONS = {"float32": _EITHER_WIDTH | _FLOAT32_ONLY, "float64": _EITHER_WIDTH}


def expand_maths(call: Call) -> PrimExpr:
    """Inline code for a float32 or float64 maths call, or else the call: an instruction, or one for libm.

    The code for sin, cos and tan keeps the call for huge angles, so a result must not be expanded again.
    """
    expansions = _EXPANSIONS.get(call.dtype.scalar)
    if expansions is None:
        return call
    if call.op.name == "tir.pow" and (product := logarithm.small_power(*call.args)) is not None:
        return product
    expansion = expansions.get(call.op.name)
    return call if expansion is None else expansion(*call.args)
