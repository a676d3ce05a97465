"""Operators on matching elements, with NumPy's broadcasting. Given only scalars, they give an expression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorsched import tir
from tensorsched.te.broadcast import broadcast, broadcast_load
from tensorsched.te.tensor import Tensor
from tensorsched.tir import operators
from tensorsched.topi import tag as tags
from tensorsched.topi.utils import define, differ, equal_const_int, misfit


def apply(function: Callable[..., Any], name: str, *operands: Any) -> Any:
    if not any(isinstance(operand, Tensor) for operand in operands):
        return function(*operands)
    tag = tags.ELEMWISE if len(operands) == 1 else tags.BROADCAST
    return broadcast(function, *operands, name=f"T_{name}", tag=tag)


def unary(name: str, function: Callable[[Any], Any]) -> Callable[..., Any]:
    def operator(x: Any) -> Any:
        return apply(function, name, x)

    operator.__name__ = operator.__qualname__ = name
    return operator


def _binary(name: str, function: Callable[..., Any], on_floats: Any = None) -> Callable[..., Any]:
    def element(a: Any, b: Any) -> Any:
        if on_floats and operators.promote(a, b)[0].dtype.is_float:
            return on_floats(*operators.promote(a, b))
        return function(a, b)

    def operator(lhs: Any, rhs: Any) -> Any:
        return apply(element, name, lhs, rhs)

    operator.__name__ = operator.__qualname__ = name
    return operator


add, subtract = _binary("add", tir.add), _binary("subtract", tir.subtract)
multiply, divide = _binary("multiply", tir.multiply), _binary("divide", tir.div)
floor_divide = _binary("floor_divide", tir.floordiv, lambda a, b: tir.floor(a / b))
floor_mod = _binary("floor_mod", tir.floormod, lambda a, b: a - tir.floor(a / b) * b)
mod, power = _binary("mod", tir.truncmod, tir.fmod), _binary("power", tir.power)
maximum, minimum = _binary("maximum", operators.maximum), _binary("minimum", operators.minimum)
less, less_equal = _binary("less", operators.less), _binary("less_equal", operators.less_equal)
greater = _binary("greater", operators.greater)
greater_equal = _binary("greater_equal", operators.greater_equal)
equal, not_equal = _binary("equal", operators.equal), _binary("not_equal", operators.not_equal)
logical_and, logical_or = _binary("logical_and", tir.all), _binary("logical_or", tir.any)
logical_xor = _binary("logical_xor", lambda a, b: operators.not_equal(tir.all(a), tir.all(b)))
logical_not, bitwise_not = unary("logical_not", operators.logical_not), unary("bitwise_not", tir.bitwise_not)
bitwise_and, bitwise_or = _binary("bitwise_and", tir.bitwise_and), _binary("bitwise_or", tir.bitwise_or)
bitwise_xor = _binary("bitwise_xor", tir.bitwise_xor)
left_shift, right_shift = _binary("left_shift", tir.shift_left), _binary("right_shift", tir.shift_right)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` is not zero, and `y` elsewhere."""

    def element(chosen: Any, a: Any, b: Any) -> Any:
        return tir.Select(operators.cast(chosen, "bool"), *operators.promote(a, b))

    return apply(element, "where", condition, x, y)


def broadcast_to(data: Tensor, shape: Sequence[Any]) -> Tensor:
    pairs = zip(data.shape[::-1], shape[::-1], strict=False)
    if data.ndim > len(shape) or any(differ([a], [b]) and not equal_const_int(a, 1) for a, b in pairs):
        raise misfit("broadcast_to", f"a tensor that broadcasts to {shape}", data)
    return define(shape, lambda *i: broadcast_load(data, i), "T_broadcast_to", tags.BROADCAST)
