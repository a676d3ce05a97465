"""Maths functions of tiles."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any

from tensorsched.language.arithmetic import cast, promoted
from tensorsched.language.arithmetic import umulhi as umulhi
from tensorsched.language.core import builtin, described, elementwise, method, to_tensor
from tensorsched.language.dtypes import bfloat16, float32
from tensorsched.tir import maths, operators
from tensorsched.tir.expr import Call, Div, PrimExpr


class PropagateNan(enum.Enum):
    NONE = 0
    ALL = 1


def on_floats(name: str, formula: str | Callable[..., PrimExpr]) -> Callable[..., Any]:
    """The function of tiles for an intrinsic or a formula. Its operands take their common dtype."""

    def function(x: Any, *others: Any) -> Any:
        first = x
        for other in others:
            first = promoted(first, other)[0]
        if not (dtype := to_tensor(first).dtype).is_floating():
            raise TypeError(f"{name} takes floats, but got {described(x)}. Cast it with .to(tl.float32).")
        operands = [cast(promoted(first, each)[1] if others else each, dtype) for each in (x, *others)]
        apply = formula if callable(formula) else lambda *values: Call(dtype.ir, f"tir.{formula}", values)
        return elementwise(apply, dtype, *operands)

    function.__name__ = name
    return function


exp, exp2 = method(on_floats("exp", "quick_exp")), method(on_floats("exp2", "quick_exp2"))
log, log2, cos, sin, erf, floor, ceil, sqrt, rsqrt, fma = (
    method(on_floats(name, name))
    for name in ("log", "log2", "cos", "sin", "erf", "floor", "ceil", "sqrt", "rsqrt", "fma")
)
sqrt_rn, div_rn = method(on_floats("sqrt_rn", "sqrt")), builtin(on_floats("div_rn", Div))


@builtin
def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> Any:
    return div_rn(x, y) if ieee_rounding else to_tensor(x) / y


@method
def abs(x: Any) -> Any:
    return elementwise(maths.abs, to_tensor(x).dtype, to_tensor(x))


@method
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-x))


def _extreme(name: str, keeping_nan: Callable[..., PrimExpr], a: Any, b: Any, propagate_nan: Any) -> Any:
    x, y = promoted(
        *(cast(each, float32) if each.dtype is bfloat16 else each for each in map(to_tensor, (a, b)))
    )
    if x.dtype.is_floating() and PropagateNan(propagate_nan) is PropagateNan.NONE:
        return on_floats(name, name)(x, y)
    return elementwise(keeping_nan, x.dtype, x, y)


@builtin
def minimum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Any:
    """By default a NaN is dropped in favour of the other operand."""
    return _extreme("fmin", operators.minimum, x, y, propagate_nan)


@builtin
def maximum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Any:
    """By default a NaN is dropped in favour of the other operand."""
    return _extreme("fmax", operators.maximum, x, y, propagate_nan)


@builtin
def clamp(x: Any, min: Any, max: Any, propagate_nan: Any = PropagateNan.NONE) -> Any:
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def __getattr__(name: str) -> Any:
    """Kernels from before Triton 3 find the whole of libdevice here."""
    libdevice = sys.modules.get("tensorsched.language.extra.libdevice")  # It imports this module.
    if not getattr(found := getattr(libdevice, name, None), "is_for_kernels", False):
        raise AttributeError(f"Neither tl.math nor libdevice has a function {name}.")
    return found


__all__ = [
    *("abs", "ceil", "clamp", "cos", "div_rn", "erf", "exp", "exp2", "fdiv", "floor", "fma", "log", "log2"),
    *("maximum", "minimum", "rsqrt", "sigmoid", "sin", "sqrt", "sqrt_rn", "umulhi"),
]
