"""Python's operators for everything that can stand in an expression."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorsched import tir

if TYPE_CHECKING:
    from tensorsched.tir.expr import PrimExpr


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], PrimExpr]:
    def method(self: Operand, other: Any) -> Any:
        # Declining lets a whole tensor on the other side broadcast.
        if not isinstance(other, Operand | int | float | np.generic) or getattr(other, "is_whole", False):
            return NotImplemented
        function = getattr(tir.operators, name)
        return function(other, self) if reflected else function(self, other)

    return method


class Operand:
    """An expression, or something that stands for one, such as an axis or `T[i]`."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `np.float32(2) * x` come here with its dtype.
    __hash__ = object.__hash__

    def asobject(self) -> PrimExpr:
        """The expression that this stands for."""
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("true_divide"), _operator("true_divide", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")

    def __neg__(self) -> PrimExpr:
        return tir.operators.negative(self)

    def __invert__(self) -> PrimExpr:
        return tir.operators.bitwise_not(self)

    def __bool__(self) -> bool:
        raise ValueError(
            f"`{self}` has no truth value until the kernel runs. Use te.all, te.any and te.if_then_else "
            "instead of Python's and, or and if, and te.min and te.max instead of min and max."
        )

    def equal(self, other: Any) -> PrimExpr:
        return tir.operators.equal(self, other)

    def astype(self, dtype: Any) -> Any:
        return tir.operators.cast(self, dtype)

    def same_as(self, other: Any) -> bool:
        return self is other
