"""Arithmetic as users write it: operands are promoted to one dtype, and constants fold."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.error import TVMError
from tensorsched.tir import expr as nodes
from tensorsched.tir.dtype import FLOAT32, FLOAT64, INT32, DataType
from tensorsched.tir.expr import (
    FALSE,
    TRUE,
    Binary,
    Broadcast,
    Call,
    Cast,
    Comparison,
    FloatImm,
    Immediate,
    IntImm,
    PrimExpr,
    as_condition,
    convert,
)


def const(value: Any, dtype: Any = None) -> PrimExpr:
    """A constant of `dtype`, in every lane if that is a vector."""
    if dtype is None:
        return convert(value)
    dtype = DataType(dtype)
    if dtype.lanes > 1:
        return Broadcast(const(value, dtype.scalar), dtype.lanes)
    if dtype.is_float:
        return FloatImm(dtype, value)
    if isinstance(value, float) and not math.isfinite(value):
        raise TVMError(f"The constant {value} does not fit in {dtype}.")
    return IntImm(dtype, bool(value) if dtype.is_bool else value)


def is_const(value: Any, number: float) -> bool:
    """Whether `value` is the constant `number`, in every lane."""
    value = value.value if type(value) is Broadcast else value
    return isinstance(value, Immediate) and value.value == number


def min_value(dtype: Any) -> PrimExpr:
    """The least finite value of `dtype`."""
    return const(DataType(dtype).limits[0], dtype)


def max_value(dtype: Any) -> PrimExpr:
    """The greatest finite value of `dtype`."""
    return const(DataType(dtype).limits[1], dtype)


def infinity(dtype: Any) -> PrimExpr:
    return const(math.inf, dtype)


def broadcast(value: PrimExpr, lanes: int) -> PrimExpr:
    """`value` with `lanes` lanes, which it has already unless it is a scalar."""
    return value if value.dtype.lanes == lanes else Broadcast(value, lanes)


def cast(value: Any, dtype: Any) -> PrimExpr:
    """`value` converted to `dtype`."""
    dtype = DataType(dtype)
    value = FloatImm(FLOAT64, value) if type(value) is float else convert(value)
    if value.dtype is dtype:
        return value
    if dtype.lanes > 1 and (value.dtype.lanes == 1 or type(value) is Broadcast):
        if value.dtype.lanes in (1, dtype.lanes):
            return Broadcast(
                cast(value.value if type(value) is Broadcast else value, dtype.scalar), dtype.lanes
            )
    elif type(value) is IntImm:
        return const(dtype.wrap(value.value) if dtype.is_integer else value.value, dtype)
    elif type(value) is FloatImm and (
        not dtype.is_integer or dtype.limits[0] <= value.value <= dtype.limits[1]
    ):
        return const(value.value, dtype)
    return Cast(dtype, value)


def common_dtype(a: DataType, b: DataType) -> DataType:
    """A float beats any integer; else the wider wins; at equal width, unsigned wins."""
    if a is b:
        return a
    if a.lanes != b.lanes and min(a.lanes, b.lanes) > 1:
        raise TVMError(f"Cannot combine {a} with {b}: the numbers of lanes differ.")
    if not {a.kind, b.kind}.isdisjoint(("handle", "void")):
        raise TVMError(f"Cannot combine {a} with {b}: only numbers take part in arithmetic.")
    winner = max(a, b, key=lambda dtype: (dtype.is_float, dtype.bits, not dtype.is_signed))
    if a.is_float and b.is_float and a.bits == b.bits and a.scalar is not b.scalar:
        winner = FLOAT32  # Neither holds the other.
    return winner.with_lanes(max(a.lanes, b.lanes))


def promote(a: Any, b: Any) -> tuple[PrimExpr, PrimExpr]:
    """Both operands in their common dtype."""
    x, y = convert(a), convert(b)
    if x.dtype is y.dtype:
        return x, y
    dtype = common_dtype(x.dtype, y.dtype)

    def promoted(written: Any, value: PrimExpr) -> PrimExpr:
        if type(written) is float:
            return const(written, dtype)  # Not through float32, which would lose digits.
        return const(value.value, dtype) if type(value) is IntImm else cast(value, dtype)

    return promoted(a, x), promoted(b, y)


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _keeping_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: b if b != b else choose(a, b)


_FOLDS: dict[type[Binary], Callable[[Any, Any], Any]] = {
    nodes.Add: operator.add,
    nodes.Sub: operator.sub,
    nodes.Mul: operator.mul,
    nodes.Div: lambda a, b: a / b if isinstance(a, float) else _truncated(a, b),
    nodes.Mod: lambda a, b: a - _truncated(a, b) * b,
    nodes.FloorDiv: operator.floordiv,
    nodes.FloorMod: operator.mod,
    nodes.Min: _keeping_nan(min),
    nodes.Max: _keeping_nan(max),
    nodes.And: operator.and_,
    nodes.Or: operator.or_,
    nodes.EQ: operator.eq,
    nodes.NE: operator.ne,
    nodes.LT: operator.lt,
    nodes.LE: operator.le,
    nodes.GT: operator.gt,
    nodes.GE: operator.ge,
}
DIVISIONS = (nodes.Div, nodes.Mod, nodes.FloorDiv, nodes.FloorMod)


def fold(kind: type[Binary], a: PrimExpr, b: PrimExpr) -> PrimExpr:
    """`kind(a, b)`, worked out as the kernel would if both are constants."""
    if not (isinstance(a, Immediate) and isinstance(b, Immediate)):
        return kind(a, b)
    if kind in DIVISIONS and b.value == 0:
        return kind(a, b) if a.dtype.is_float else const(0, a.dtype)
    value = _FOLDS[kind](a.value, b.value)
    if issubclass(kind, Comparison):
        return TRUE if value else FALSE
    return const(a.dtype.wrap(value) if a.dtype.is_integer else value, a.dtype)


def add(a: Any, b: Any) -> PrimExpr:
    a, b = promote(a, b)
    return a if is_const(b, 0) else b if is_const(a, 0) else fold(nodes.Add, a, b)


def subtract(a: Any, b: Any) -> PrimExpr:
    a, b = promote(a, b)
    return a if is_const(b, 0) else fold(nodes.Sub, a, b)


def multiply(a: Any, b: Any) -> PrimExpr:
    a, b = promote(a, b)
    for factor, other in ((a, b), (b, a)):
        if is_const(factor, 1):
            return other
        if is_const(factor, 0) and not a.dtype.is_float:
            return factor
    return fold(nodes.Mul, a, b)


def negative(a: Any) -> PrimExpr:
    a = convert(a)
    # Multiplying gives -0.0 for 0.0, which subtracting would not.
    return multiply(a, const(-1, a.dtype)) if a.dtype.is_float else subtract(const(0, a.dtype), a)


def _divide(kind: type[Binary], a: Any, b: Any) -> PrimExpr:
    a, b = promote(a, b)
    if a.dtype.is_float and kind is not nodes.Div:
        raise TVMError(
            f"`{kind.symbol}` needs integers, not {a.dtype}. Use te.floor(a / b) or te.fmod(a, b)."
        )
    if is_const(b, 0):
        raise TVMError(f"Divide by zero: `{a}` is divided by the constant 0.")
    if is_const(b, 1):
        return a if kind in (nodes.Div, nodes.FloorDiv) else const(0, a.dtype)
    if is_const(a, 0) and not a.dtype.is_float:
        return a
    return fold(kind, a, b)


div = truncdiv = functools.partial(_divide, nodes.Div)
truncmod = functools.partial(_divide, nodes.Mod)
floordiv = indexdiv = functools.partial(_divide, nodes.FloorDiv)
floormod = indexmod = functools.partial(_divide, nodes.FloorMod)


def ceildiv(a: Any, b: Any) -> PrimExpr:
    return floordiv(add(a, subtract(b, 1)), b)


def unravel(position: Any, shape: Sequence[Any]) -> tuple[PrimExpr, ...]:
    """The indices of the element that comes at `position` in row-major order."""
    indices = []
    for extent in shape[:0:-1]:
        extent = 1 if is_const(convert(extent), 0) else extent  # An empty array has no element to find.
        indices.append(floormod(position, extent))
        position = floordiv(position, extent)
    return (convert(position), *reversed(indices)) if shape else ()


def true_divide(a: Any, b: Any) -> PrimExpr:
    a, b = promote(a, b)
    if not a.dtype.is_float:
        raise TVMError(
            f"`{a} / {b}` divides two integers, which is ambiguous. Write // to round down or te.div to "
            "round towards zero, or cast one side to a float."
        )
    return div(a, b)


def _folding(kind: type[Binary]) -> Callable[[Any, Any], PrimExpr]:
    return lambda a, b: fold(kind, *promote(a, b))


minimum, maximum = _folding(nodes.Min), _folding(nodes.Max)
equal, not_equal = _folding(nodes.EQ), _folding(nodes.NE)
less, less_equal = _folding(nodes.LT), _folding(nodes.LE)
greater, greater_equal = _folding(nodes.GT), _folding(nodes.GE)


def _connect(kind: type[Binary], name: str, neutral: bool, conditions: tuple[Any, ...]) -> PrimExpr:
    result = convert(neutral)
    for condition in conditions:
        a, b = promote(result, as_condition(condition, name))
        if is_const(a, neutral) or is_const(b, not neutral):
            result = b
        else:
            result = a if is_const(b, neutral) or is_const(a, not neutral) else kind(a, b)
    return result


def all_of(*conditions: Any) -> PrimExpr:
    """Whether every condition holds."""
    return _connect(nodes.And, "all", True, conditions)


def any_of(*conditions: Any) -> PrimExpr:
    """Whether some condition holds."""
    return _connect(nodes.Or, "any", False, conditions)


def logical_not(condition: Any) -> PrimExpr:
    condition = as_condition(condition, "not")
    if type(condition) is IntImm:
        return convert(not condition.value)
    return condition.a if type(condition) is nodes.Not else nodes.Not(condition)


def negated(condition: Any) -> PrimExpr:
    """`logical_not`, taken through `or` and into comparisons of integers."""
    opposites = {nodes.LT: nodes.GE, nodes.GE: nodes.LT, nodes.LE: nodes.GT, nodes.GT: nodes.LE}
    if type(condition) is nodes.Or:
        return all_of(*map(negated, condition.operands))
    if type(condition) in opposites and condition.a.dtype.is_integer:
        return opposites[type(condition)](*condition.operands)
    return logical_not(condition)


def conjuncts(condition: PrimExpr) -> list[PrimExpr]:
    """The conditions that `all_of` would join into `condition`."""
    found, pending = [], [condition]
    while pending:
        part = pending.pop()
        if type(part) is nodes.And:
            pending += (part.b, part.a)
        elif part is not TRUE:
            found.append(part)
    return found


def if_then_else(cond: Any, t: Any, f: Any) -> PrimExpr:
    """`t` if `cond` holds and else `f`, evaluating only the one taken."""
    condition, (a, b) = as_condition(cond, "if_then_else"), promote(t, f)
    if type(condition) is IntImm:
        return a if condition.value else b
    if condition.dtype.lanes > 1:
        return nodes.Select(condition, *(broadcast(value, condition.dtype.lanes) for value in (a, b)))
    return Call(a.dtype, "tir.if_then_else", [condition, a, b])


def _bitwise(name: str, on_constants: Callable[[int, int], int], a: Any, b: Any) -> PrimExpr:
    def typed(value: Any, other: Any) -> PrimExpr:
        # A Python int takes the other operand's dtype.
        dtype = INT32 if type(other) is int else convert(other).dtype
        adopts = type(value) is int and type(other) is not int and dtype.is_integer
        return const(value, dtype) if adopts else convert(value)

    a, b = promote(typed(a, b), typed(b, a))
    if a.dtype.is_float:
        raise TVMError(f"{name} needs integers, not {a.dtype}.")
    if name.startswith("shift") and type(b) is IntImm:
        if not 0 <= b.value < a.dtype.bits:
            raise TVMError(f"Cannot shift {a.dtype} by {b.value}: the count must be in [0, {a.dtype.bits}).")
        if b.value == 0:
            return a
    if type(a) is IntImm and type(b) is IntImm:
        return const(a.dtype.wrap(on_constants(a.value, b.value)), a.dtype)
    return Call(a.dtype, f"tir.{name}", [a, b])


bitwise_and = functools.partial(_bitwise, "bitwise_and", operator.and_)
bitwise_or = functools.partial(_bitwise, "bitwise_or", operator.or_)
bitwise_xor = functools.partial(_bitwise, "bitwise_xor", operator.xor)
shift_left = functools.partial(_bitwise, "shift_left", operator.lshift)
shift_right = functools.partial(_bitwise, "shift_right", operator.rshift)


def bitwise_not(a: Any) -> PrimExpr:
    a = convert(a)
    if a.dtype.is_float:
        raise TVMError(f"bitwise_not needs an integer, not {a.dtype}.")
    if a.dtype.is_bool:
        return logical_not(a)
    return (
        const(a.dtype.wrap(~a.value), a.dtype) if type(a) is IntImm else Call(a.dtype, "tir.bitwise_not", [a])
    )


def reinterpret(dtype: Any, value: Any) -> PrimExpr:
    """The bits of `value` as `dtype`."""
    dtype, value = DataType(dtype), convert(value)
    if dtype.bits * dtype.lanes != value.dtype.bits * value.dtype.lanes:
        raise TVMError(f"Cannot reinterpret {value.dtype} as {dtype}: their sizes differ.")
    return value if value.dtype is dtype else Call(dtype, "tir.reinterpret", [value])
