"""Operators, casts and choices, with Triton's types."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from tensorsched.arith.widen import as_offset
from tensorsched.language import addresses, dtypes
from tensorsched.language.constants import cdiv
from tensorsched.language.core import (
    builtin,
    constant,
    current,
    described,
    elementwise,
    is_number,
    method,
    tensor,
    to_tensor,
)
from tensorsched.language.dtypes import float32, int1, uint8, uint64
from tensorsched.tir import maths, operators
from tensorsched.tir.expr import Call, Div, IntImm, Mod, PrimExpr, Select


def _towards_zero(nearest: PrimExpr, exact: PrimExpr) -> PrimExpr:
    bits = operators.reinterpret(f"uint{nearest.dtype.bits}", nearest)
    is_past = maths.abs(nearest.astype(exact.dtype)) > maths.abs(exact)
    return operators.reinterpret(nearest.dtype, bits - is_past.astype(bits.dtype))


def _converted(value: PrimExpr, dtype: dtypes.dtype, rounding: str | None) -> PrimExpr:
    if dtype.is_fp8():  # What is too large becomes the largest.
        value = value if value.dtype.is_float and value.dtype.bits >= 32 else value.astype(float32.ir)
        least, greatest = (operators.const(end, value.dtype) for end in dtype.ir.limits)
        value = operators.minimum(operators.maximum(value, least), greatest)
    result = operators.cast(value, dtype.ir)
    return _towards_zero(result, value) if rounding == "rtz" else result


@method
def cast(input: Any, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> Any:
    x, dtype = to_tensor(input), dtypes.as_dtype(getattr(dtype, "scalar", dtype))
    if x.dtype == dtype:
        return x
    if fp_downcast_rounding not in (None, "rtne", "rtz"):
        raise ValueError(f"fp_downcast_rounding is 'rtne' or 'rtz', not {fp_downcast_rounding!r}.")
    if fp_downcast_rounding and not (x.dtype.is_floating() and dtype.is_floating()):
        raise ValueError(f"fp_downcast_rounding is for narrowing floats, not for {x.dtype} to {dtype}.")
    if (x.dtype.is_ptr() or dtype.is_ptr()) and (x.dtype.is_floating() or dtype.is_floating()):
        raise TypeError(f"Cannot cast {x.dtype} to {dtype}.")
    if not bitcast:
        return elementwise(lambda value: _converted(value, dtype, fp_downcast_rounding), dtype, x)
    if x.dtype.primitive_bitwidth != dtype.primitive_bitwidth:
        raise ValueError(f"Cannot bitcast {x.dtype} to {dtype}: their widths differ.")
    is_numeric = x.dtype.is_floating() or dtype.is_floating()
    return elementwise(
        lambda value: operators.reinterpret(dtype.ir, value) if is_numeric else value.astype(dtype.ir),
        dtype,
        x,
    )


tensor.to, tensor.cdiv = cast, cdiv  # type: ignore[attr-defined]


def converted(value: Any, dtype: dtypes.dtype) -> Any:
    """A tensor as `dtype`, or a Python number without passing through float32 on the way."""
    is_exact = is_number(value) and dtype.is_standard_floating()
    return constant(value, dtype) if is_exact else cast(value, dtype)


def promoted(a: Any, b: Any, divides: bool = False) -> tuple[Any, Any]:
    """Both operands in their common dtype."""
    x, y = to_tensor(a), to_tensor(b)
    if x.dtype.is_ptr() or y.dtype.is_ptr():
        raise TypeError(f"This operation takes numbers, but got {described(a)} and {described(b)}.")
    dtype = dtypes.common_dtype(x.dtype, y.dtype, (is_number(a), is_number(b)))
    if divides and dtype.is_floating() and dtype.primitive_bitwidth < 32:
        dtype = float32
    for number in filter(is_number, (a, b)) if dtype.is_int() else ():
        if not dtype.ir.limits[0] <= number <= dtype.ir.limits[1]:
            raise ValueError(
                f"{number} is out of range for the other operand, which is {dtype}. Cast one of them."
            )
    return converted(a, dtype), converted(b, dtype)


def _integers(symbol: str, a: Any, b: Any) -> tuple[Any, Any]:
    x, y = promoted(a, b)
    if not x.dtype.is_int():
        raise TypeError(f"`{symbol}` takes integers, but got {described(a)} and {described(b)}.")
    return x, y


def _on_numbers(formula: Callable[..., PrimExpr], x: Any, y: Any) -> Any:
    if x.dtype.is_bool():  # Arithmetic wraps at one bit.
        return cast(elementwise(formula, uint8, cast(x, uint8), cast(y, uint8)) & 1, int1)
    return elementwise(formula, x.dtype, x, y)


def _is_pointer(value: Any) -> bool:
    return isinstance(value, tensor) and value.dtype.is_ptr()


def _advanced(pointer: Any, offset: Any, direction: int) -> Any:
    if not to_tensor(offset).dtype.is_int():
        raise TypeError(f"A pointer moves by integers, but this is {described(offset)}.")
    step = pointer.dtype.element_ty.itemsize * direction
    return elementwise(lambda at, by: at + as_offset(by) * step, pointer.dtype, pointer, to_tensor(offset))


@builtin
def add(x: Any, y: Any, sanitize_overflow: bool = True) -> Any:
    if _is_pointer(x) or _is_pointer(y):
        return _advanced(x, y, 1) if _is_pointer(x) else _advanced(y, x, 1)
    return _on_numbers(operators.add, *promoted(x, y))


@builtin
def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> Any:
    return _advanced(x, y, -1) if _is_pointer(x) else _on_numbers(operators.subtract, *promoted(x, y))


@builtin
def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> Any:
    return _on_numbers(operators.multiply, *promoted(x, y))


def _true_divide(a: Any, b: Any) -> Any:
    x, y = (
        each if each.dtype.is_floating() else cast(each, float32) for each in promoted(a, b, divides=True)
    )
    return elementwise(lambda *both: Call(x.dtype.ir, "tir.quick_divide", both), x.dtype, x, y)


def _divide(kind: Any, symbol: str, a: Any, b: Any) -> Any:
    x, y = promoted(a, b, divides=True)
    if kind is Mod and x.dtype.is_floating():
        return elementwise(maths.fmod, x.dtype, x, y)
    if (
        isinstance(a, tensor)
        and isinstance(b, tensor)
        and x.dtype.is_int()
        and a.dtype.is_int_signed() != b.dtype.is_int_signed()
    ):
        raise TypeError(
            f"`{symbol}` cannot mix {a.dtype} and {b.dtype}, which differ in sign. Cast one of them."
        )
    return _on_numbers(functools.partial(operators.fold, kind), *_integers(symbol, a, b))


def _bitwise(formula: Callable[..., PrimExpr], symbol: str, a: Any, b: Any) -> Any:
    x, y = _integers(symbol, a, b)
    logical: Any = {"&": operators.all_of, "|": operators.any_of, "^": operators.not_equal}
    return elementwise(logical[symbol] if x.dtype.is_bool() else formula, x.dtype, x, y)


def _shift(name: str, symbol: str, a: Any, b: Any) -> Any:
    x, y = _integers(symbol, a, b)

    def formula(value: PrimExpr, count: PrimExpr) -> PrimExpr:
        # Whether the sign is copied goes by the left operand as it was written.
        dtype = dtypes.get_int_dtype(value.dtype.bits, to_tensor(a).dtype.is_int_signed()).ir
        return Call(dtype, name, [value.astype(dtype), count.astype(dtype)]).astype(value.dtype)

    return _on_numbers(formula, x, y)


def _compare(formula: Callable[..., PrimExpr], a: Any, b: Any) -> Any:
    if b is None:
        return NotImplemented  # So that `pointer != None` means `pointer is not None`.
    x, y = (cast(each, uint64) if each.dtype.is_ptr() else each for each in map(to_tensor, (a, b)))
    return elementwise(formula, int1, *promoted(x, y))


def _negative(x: Any) -> Any:
    return (
        sub(constant(0, x.dtype), x)
        if not x.dtype.is_floating()
        else elementwise(operators.negative, x.dtype, x)
    )


def _invert(x: Any) -> Any:
    if not x.dtype.is_int():
        raise TypeError(f"`~` takes integers, but got {described(x)}.")
    return elementwise(operators.bitwise_not, x.dtype, x)


def _refuse(symbol: str, advice: str, *operands: Any) -> None:
    raise TypeError(f"`{symbol}` works only on constants. {advice}")


def _define(name: str, function: Callable[..., Any], reflected: bool = True) -> None:
    setattr(tensor, f"__{name}__", builtin(lambda *operands: function(*operands)))
    if reflected:
        setattr(tensor, f"__r{name}__", builtin(lambda b, a: function(a, b)))


for _name, _function in {
    **{"add": add, "sub": sub, "mul": mul, "truediv": _true_divide},
    "floordiv": functools.partial(_divide, Div, "//"),
    "mod": functools.partial(_divide, Mod, "%"),
    "and": functools.partial(_bitwise, operators.bitwise_and, "&"),
    "or": functools.partial(_bitwise, operators.bitwise_or, "|"),
    "xor": functools.partial(_bitwise, operators.bitwise_xor, "^"),
    "lshift": functools.partial(_shift, "tir.shift_left", "<<"),
    "rshift": functools.partial(_shift, "tir.shift_right", ">>"),
    "pow": functools.partial(_refuse, "**", "Multiply, or use libdevice.pow."),
}.items():
    _define(_name, _function)
for _name, _function in {
    **{"lt": operators.less, "le": operators.less_equal, "eq": operators.equal},
    **{"gt": operators.greater, "ge": operators.greater_equal, "ne": operators.not_equal},
}.items():
    _define(_name, functools.partial(_compare, _function), reflected=False)
for _name, _function in {"neg": _negative, "invert": _invert, "pos": to_tensor}.items():
    _define(_name, _function, reflected=False)


@method
def logical_and(x: Any, y: Any) -> Any:
    return cast(x, int1) & cast(y, int1)


@method
def logical_or(x: Any, y: Any) -> Any:
    return cast(x, int1) | cast(y, int1)


def _select(condition: PrimExpr, a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return (a if condition.value else b) if type(condition) is IntImm else Select(condition, a, b)


def _choose_pointer(condition: PrimExpr, a: PrimExpr, b: PrimExpr) -> PrimExpr:
    shared, unit, x, y = addresses.factored(a, b)
    return shared + Select(condition, x, y) * unit


@builtin
def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds and `y` elsewhere. Both are worked out everywhere."""
    if not to_tensor(condition).dtype.is_bool():
        message, span = (
            f"The condition of tl.where is {described(condition)}. Compare it with 0.",
            current().span,
        )
        warnings.warn_explicit(message, UserWarning, *(span or (__file__, 0)))
    if _is_pointer(x) and _is_pointer(y) and x.dtype == y.dtype:
        return elementwise(_choose_pointer, x.dtype, cast(condition, int1), x, y)
    x, y = promoted(x, y)
    return elementwise(_select, x.dtype, cast(condition, int1), x, y)


@builtin
def umulhi(x: Any, y: Any) -> Any:
    """The upper half of the product of two unsigned integers of 32 or 64 bits."""
    x, y = _integers("umulhi", x, y)
    if x.dtype.primitive_bitwidth < 64:
        bits = x.dtype.primitive_bitwidth
        wide_x, wide_y = (cast(cast(each, dtypes.get_int_dtype(bits, False)), uint64) for each in (x, y))
        return cast(wide_x * wide_y >> bits, x.dtype)
    (x_high, x_low), (y_high, y_low) = ((cast(v, uint64) >> 32, cast(v, uint64) & 2**32 - 1) for v in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 32)
    return cast(x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 2**32 - 1) >> 32), x.dtype)
