"""Spell out the number rules in operations that mean the same in LLVM and in C.

Afterwards signed arithmetic never overflows, no divisor is zero, no shift count is out of range, a float
fits the integer that it is cast to, and only And, Or, Not and comparisons work on bools.
"""

from __future__ import annotations

import math
from typing import Any

from tensorsched.arith import Facts
from tensorsched.error import TVMError
from tensorsched.tir import maths, operators
from tensorsched.tir.dtype import FLOAT32, INT64, DataType
from tensorsched.tir.expr import (
    NE,
    Add,
    And,
    Broadcast,
    BufferLoad,
    Call,
    Cast,
    Div,
    FloatImm,
    FloorDiv,
    FloorMod,
    IntImm,
    Max,
    Min,
    Mod,
    Mul,
    Not,
    Or,
    PrimExpr,
    Ramp,
    Select,
    Sub,
    Var,
    is_call,
)
from tensorsched.tir.operators import DIVISIONS, all_of, any_of, cast, const
from tensorsched.tir.stmt import BufferStore, Stmt
from tensorsched.tir.traverse import post_order, rebuilt, touches_memory
from tensorsched.transform.machine.reciprocals import divided
from tensorsched.transform.machine.rewriting import Rewriter, integer_like, recast, scalar_of
from tensorsched.transform.machine.unit import Function, Unit

_RING = (Add, Sub, Mul)
_SHIFTS = ("tir.shift_left", "tir.shift_right")
_ON_BOOLS: dict[Any, Any] = {
    Add: Or,
    Sub: NE,
    Mul: And,
    Min: And,
    Max: Or,
    "tir.bitwise_and": And,
    "tir.bitwise_or": Or,
    "tir.bitwise_xor": NE,
    "tir.bitwise_not": Not,
}


def _wrapping(kind: type, a: PrimExpr, b: PrimExpr) -> PrimExpr:
    """Unsigned arithmetic wraps, but C would multiply two uint16 values as signed ints."""
    dtype = a.dtype
    unsigned = integer_like(dtype, bits=32 if kind is Mul and dtype.bits == 16 else 0)
    return cast(kind(recast(a, unsigned), recast(b, unsigned)), dtype)


def _shift(name: str, value: PrimExpr, count: PrimExpr) -> PrimExpr:
    dtype, unsigned = value.dtype, integer_like(value.dtype)
    keeps_sign = name == "tir.shift_right" and dtype.is_signed
    worked = dtype if keeps_sign else unsigned

    def shifted(safe_count: PrimExpr) -> PrimExpr:
        return cast(Call(worked, name, [recast(value, worked), cast(safe_count, worked)]), dtype)

    if type(scalar_of(count)) is IntImm and 0 <= scalar_of(count).value < dtype.bits:
        return shifted(count)
    count, last = recast(count, unsigned), const(dtype.bits - 1, unsigned)
    if keeps_sign:
        return shifted(Select(count < last, count, last))
    return Select(count <= last, shifted(count & last), const(0, dtype))


def _divide(
    kind: type, a: PrimExpr, b: PrimExpr, least_a: int, least_b: int, reciprocal: Var | None = None
) -> PrimExpr:
    dtype = a.dtype
    quotient, floors = kind in (Div, FloorDiv), kind in (FloorDiv, FloorMod)
    zero, one = const(0, dtype), const(1, dtype)
    if type(scalar_of(b)) is IntImm and least_b > 0 and least_b.bit_count() == 1 and (floors or least_a >= 0):
        return a >> (least_b.bit_length() - 1) if quotient else a & (least_b - 1)

    # The least value over -1 overflows, so -1 is set aside along with 0.
    is_special = any_of(*(b.equal(const(value, dtype)) for value in (0, -1) if least_b <= value))
    divisor = b if least_b > 0 else Select(is_special, one, b)
    whole, remainder = (
        (Div(a, divisor), Mod(a, divisor))
        if reciprocal is None
        else divided(a, divisor, reciprocal, least_a, least_b)
    )
    result: PrimExpr = whole if quotient else remainder
    if floors and min(least_a, least_b) < 0:
        rounded_up = remainder < zero
        if least_b < 0:
            rounded_up = all_of(remainder != zero, rounded_up != (divisor < zero))
        result = result - cast(rounded_up, dtype) if quotient else result + Select(rounded_up, divisor, zero)
    if quotient and least_b <= 0:  # A choice would become a branch, and part it from its remainder.
        return _wrapping(Mul, result, Select(is_special, b, one))
    return result


def _float_extreme(kind: type, a: PrimExpr, b: PrimExpr, is_native: bool) -> PrimExpr:
    """The choice is one x86 instruction, and keeps a NaN in `a`. That is a reduction's accumulator."""
    if type(scalar_of(a)) is FloatImm:
        a, b = b, a
    chosen = Select(b < a if kind is Min else b > a, b, a)
    if type(scalar_of(b)) is FloatImm and not math.isnan(scalar_of(b).value):
        return chosen
    return kind(a, b) if is_native else Select(maths.isnan(b), const(math.nan, a.dtype), chosen)


def _raised_first(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    """`max(min(x, y), 0)` is `min(max(x, 0), max(y, 0))`. NVRTC before 13.4 can miscompile the first."""
    for inner, limit in ((a, b), (b, a)):
        if type(inner) is Min and operators.is_const(limit, 0):
            return Min(*(operators.maximum(each, limit) for each in inner.operands))
    return Max(a, b)


def _truncate(value: PrimExpr, dtype: DataType) -> PrimExpr:
    """As NumPy on x86: through int32 or int64, whose least value stands for all that does not fit."""
    bits = 32 if dtype.bits < 32 or (dtype.bits == 32 and dtype.is_signed) else 64
    limit = const(2.0 ** (bits - 1), value.dtype)
    fitting = Select(all_of(-limit < value, value < limit), value, -limit)
    result = cast(Cast(integer_like(dtype, "int", bits), fitting), dtype)
    if dtype.bits < 64 or dtype.is_signed:
        return result
    large = all_of(value >= limit, value < 2.0**64)
    return Select(large, Cast(dtype, Select(large, value, limit)), result)


def _address_arithmetic(stmt: Any) -> set[int]:
    """The sums and products that make up the statement's 64-bit indices, which do not overflow."""
    pending = [stmt.indices[0]] if type(stmt) is BufferStore else []
    for node in post_order(*stmt.expressions, enter=touches_memory):
        if type(node) is BufferLoad:
            pending.append(node.indices[0])
        elif type(node) is Call:
            pending += [each.operands[1] for each in node.args if is_call(each, "tir.element_address")]
    found = set()
    while pending:
        node = pending.pop()
        if id(node) not in found and (type(node) is Ramp or (type(node) in _RING and node.dtype is INT64)):
            found.add(id(node))
            pending += node.operands
    return found


class _Numbers:
    """The rules for the expressions of one statement."""

    def __init__(self, stmt: Stmt, facts: Facts, function: Function) -> None:
        self.facts, self.language, self.reciprocals = facts, function.language, function.reciprocals
        self.addresses = _address_arithmetic(stmt)

    def cannot_overflow(self, node: PrimExpr) -> bool:
        if node.reads or node.dtype.lanes > 1:
            return False
        if id(node) in self.addresses:
            return True
        if not self.facts.cannot_wrap(node):
            return False
        # `(x + y) - y` fits, but overflows twice on the way.
        return all(self.facts.fits(self.facts.congruent(each), node.dtype.limits) for each in node.operands)

    def least(self, value: PrimExpr) -> int:
        if value.dtype.lanes == 1:
            return value.dtype.limits[0] if value.reads else self.facts.bounds(value)[0]
        if type(value) is Broadcast:
            return self.least(value.value)
        if type(value) is Ramp:
            first, step = self.facts.exact(value.base), self.facts.exact(value.stride)
            last = first + step * (value.lanes - 1)
            if self.facts.fits(last, value.dtype.limits):
                return min(self.facts.bounds(first)[0], self.facts.bounds(last)[0])
        return value.dtype.limits[0]

    def lower(self, node: Any, operands: list[PrimExpr]) -> PrimExpr:
        if not operands:
            return node
        kind, dtype = node.op.name if type(node) is Call else type(node), node.dtype
        if kind is Cast:
            return self.cast(operands[0], dtype)
        if dtype.is_bool:
            return self.on_bools(node, kind, operands)
        if dtype.is_float:
            return self.on_floats(node, operands)
        if kind in _RING:
            exact = dtype.is_signed and self.cannot_overflow(node)
            return rebuilt(node, operands) if exact else _wrapping(kind, *operands)
        if kind in DIVISIONS:
            reciprocal = next((each.parameter for each in self.reciprocals if each.divisor is node.b), None)
            return _divide(kind, operands[0], operands[1], self.least(node.a), self.least(node.b), reciprocal)
        if kind in _SHIFTS:
            return _shift(kind, *operands)
        if kind is Max and self.language in ("cuda", "opencl"):
            return _raised_first(*operands)
        return rebuilt(node, operands)

    def cast(self, value: PrimExpr, dtype: DataType) -> PrimExpr:
        if dtype.is_bool and not value.dtype.is_bool:
            return operators.not_equal(value, const(0, value.dtype))
        return _truncate(value, dtype) if dtype.is_integer and value.dtype.is_float else recast(value, dtype)

    def on_bools(self, node: PrimExpr, kind: Any, operands: list[PrimExpr]) -> PrimExpr:
        if kind in _ON_BOOLS:
            return _ON_BOOLS[kind](*operands)
        if kind in DIVISIONS or kind in _SHIFTS:
            a, b = (cast(operand, integer_like(node.dtype, bits=8)) for operand in operands)
            return self.cast(_shift(kind, a, b) if kind in _SHIFTS else _divide(kind, a, b, 0, 0), node.dtype)
        return rebuilt(node, operands)

    def on_floats(self, node: PrimExpr, operands: list[PrimExpr]) -> PrimExpr:
        kind = type(node)
        if kind in (Min, Max) and not (self.language == "cuda" and node.dtype is FLOAT32):
            # LLVM's own operation keeps a NaN too, and it can make vectors of a reduction that uses it.
            return _float_extreme(kind, operands[0], operands[1], is_native=self.language == "llvm")
        if kind in (Mod, FloorDiv, FloorMod):
            raise TVMError(f"`{node}` needs integers. Use te.floor(a / b) or te.fmod(a, b) on floats.")
        return rebuilt(node, operands)


def lower_numbers(function: Function, unit: Unit) -> Function:
    def lower(stmt: Stmt, facts: Facts) -> Stmt:
        if not any(expr.operands for expr in stmt.expressions):
            return stmt
        return Rewriter(_Numbers(stmt, facts, function).lower).statement(stmt)

    return function._replace(body=function.facts.rewrite(function.body, lower))
