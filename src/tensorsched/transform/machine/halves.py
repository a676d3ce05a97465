"""Hold floats of 16 and 8 bits as their bits, compute in float32, and round after every operation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorsched.arith import Facts
from tensorsched.target import capability_of
from tensorsched.tir import maths
from tensorsched.tir.dtype import FLOAT32, FLOAT64, FLOAT_FORMATS, DataType
from tensorsched.tir.expr import (
    Binary,
    Broadcast,
    Call,
    Cast,
    FloatImm,
    IntImm,
    PrimExpr,
    Select,
    Var,
    is_call,
)
from tensorsched.tir.operators import any_of, cast, const, minimum, reinterpret
from tensorsched.tir.stmt import LetStmt, Stmt
from tensorsched.tir.traverse import rebuilt
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.rewriting import Rewriter, integer_like
from tensorsched.transform.machine.unit import Function, Unit


def _is_half(dtype: DataType) -> bool:
    return dtype.bits <= 16 and dtype.is_float


def _unsigned(value: PrimExpr, bits: int) -> PrimExpr:
    return cast(value, integer_like(value.dtype, bits=bits))


def _bits(value: PrimExpr) -> PrimExpr:
    return reinterpret(integer_like(value.dtype), value)


def _single(bits: PrimExpr) -> PrimExpr:
    return reinterpret(FLOAT32.with_lanes(bits.dtype.lanes), bits)


def _round_to_odd(value: PrimExpr) -> PrimExpr:
    """A float64 as a float32 whose last bit says whether any were lost, so that it can be rounded again."""
    nearest = cast(value, FLOAT32.with_lanes(value.dtype.lanes))
    back = cast(nearest, value.dtype)
    truncated = _bits(nearest) - _unsigned(maths.abs(back) > maths.abs(value), 32)
    return _single(truncated | _unsigned(back != value, 32))


def _from_float8(bits: PrimExpr, dtype: DataType) -> PrimExpr:
    """Its fields are moved to where a float16 has them, and a product corrects the exponent's bias."""
    form, wide = FLOAT_FORMATS[dtype.scalar], _unsigned(bits, 16)
    half = (wide & 0x80) << 8 | (wide & 0x7F) << 11 - form.precision
    if math.isnan(form.overflow):
        half = Select((wide & 0x7F).equal(0x7F), const(0x7E00, half.dtype), half)
    single = Call(FLOAT32.with_lanes(bits.dtype.lanes), "tir.half_to_float", [half])
    return single * 2.0 ** (14 + form.least_exponent)


def _to_float8(value: PrimExpr, dtype: DataType) -> PrimExpr:
    form, size = FLOAT_FORMATS[dtype.scalar], maths.abs(value)
    lost, bits = 24 - form.precision, _bits(size)
    rebiased = bits - ((126 + form.least_exponent) << 23)
    normal = (rebiased + ((1 << lost - 1) - 1) + (bits >> lost & 1)) >> lost
    # Floats just above this are as far apart as the subnormals, so adding it does the rounding.
    subnormal = _bits(size + 2.0 ** (form.least_exponent + lost)) & 0x7F
    past_largest = const(0x7F if math.isnan(form.overflow) else 0x7C, bits.dtype)
    code = Select(size < 2.0**form.least_exponent, subnormal, minimum(normal, past_largest))
    return _unsigned(Select(maths.isnan(value), const(0x7F, bits.dtype), code) | _bits(value) >> 24 & 0x80, 8)


def _small_integer(node: Cast, value: PrimExpr) -> PrimExpr | None:
    """As a float32, a loaded integer that the cast keeps whole."""
    if not (node.reads and node.value.dtype.is_integer and node.dtype.lanes == 1):
        return None
    facts = Facts()
    if max(map(abs, facts.bounds(node.value))) > 2 ** FLOAT_FORMATS[node.dtype].precision:
        return None
    form = facts.exact(value)
    field = (form - form.constant).atom
    if not is_call(field, "tir.bitwise_and") or facts.bounds(field)[0] < 0:
        return cast(value, FLOAT32)
    # From 2**23 on, a float's last bits are those of an integer. One instruction masks and puts them there.
    operands = (cast(each, "uint32") for each in (*field.args, const(0x4B000000)))
    return _single(Call("uint32", "tir.mask_and_set", list(operands))) - (2.0**23 - form.constant)


def _constant_bits(constant: FloatImm) -> PrimExpr:
    if constant.dtype.bits == 8:
        return _to_float8(FloatImm(FLOAT32, constant.value), constant.dtype)
    if constant.dtype.kind == "bfloat":
        return IntImm("uint16", np.float32(constant.value).view(np.uint32) >> 16)
    return IntImm("uint16", np.float16(constant.value).view(np.uint16))


class _Halves:
    def __init__(self, language: str, arch: str) -> None:
        self.is_cuda = language == "cuda"
        self.rounds_bfloat = self.is_cuda and bool(arch) and capability_of(arch) >= 80  # In one instruction.
        self.variables: dict[Var, Var] = {}
        self.exact: dict[int, PrimExpr] = {}  # The float32 of each cast that has nothing to round.

    def variable(self, variable: Var) -> Var:
        if not _is_half(variable.dtype):
            return variable
        return self.variables.setdefault(variable, Var(variable.name, integer_like(variable.dtype)))

    def widen(self, original: Any, bits: Any) -> PrimExpr:
        """The value of an operand, in float32 if it was a half."""
        if not _is_half(original.dtype):
            return bits
        single = FLOAT32.with_lanes(bits.dtype.lanes)
        if type(original) is FloatImm:
            return FloatImm(FLOAT32, original.value)
        if type(original) is Broadcast:
            return Broadcast(self.widen(original.value, bits.value), original.lanes)
        if id(original) in self.exact:
            return self.exact[id(original)]
        if original.dtype.bits == 8:
            return _from_float8(bits, original.dtype)
        if original.dtype.kind == "bfloat":
            return _single(_unsigned(bits, 32) << 16)
        return Call(single, "tir.half_to_float", [bits])

    def narrow(self, value: PrimExpr, dtype: DataType) -> PrimExpr:
        """`value` as `dtype`, or as its bits if that is a half."""
        if not _is_half(dtype):
            return cast(value, dtype)
        lanes = dtype.lanes
        # An integer that float32 would round is past the range of float16, but not of bfloat16.
        if value.dtype.scalar is FLOAT64 or (
            dtype.kind == "bfloat" and value.dtype.is_integer and value.dtype.bits > 16
        ):
            value = _round_to_odd(cast(value, FLOAT64.with_lanes(lanes)))
        value = cast(value, FLOAT32.with_lanes(lanes))
        if dtype.bits == 8:
            return _to_float8(value, dtype)
        if dtype.kind != "bfloat":
            return Call(integer_like(dtype), "tir.float_to_half", [value])
        if self.rounds_bfloat:
            return Call(integer_like(dtype), "tir.float_to_bfloat", [value])
        bits = _bits(value)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return _unsigned(Select(maths.isnan(value), bits >> 16 | 0x40, nearest_even), 16)

    def next_after(self, node: Call, operands: list[PrimExpr]) -> PrimExpr:
        """The next half is one step in the bits, where the next float32 would round back."""
        x, y = map(self.widen, node.args, operands)
        bits, goal = operands
        one = const(1, bits.dtype)
        step = Select((x < y).equal(x > 0), bits + one, bits - one)
        moved = Select(x.equal(0), goal & 1 << bits.dtype.bits - 1 | 1, step)
        return Select(maths.isnan(x), bits, Select(any_of(maths.isnan(y), x.equal(y)), goal, moved))

    def lower(self, node: Any, operands: list[PrimExpr]) -> PrimExpr:
        if not _is_half(node.dtype) and not any(_is_half(operand.dtype) for operand in node.operands):
            return rebuilt(node, operands)
        if isinstance(node, Var):
            return self.variable(node)
        if type(node) is FloatImm:
            return _constant_bits(node)
        if type(node) is Cast:
            if self.is_cuda and (exact := _small_integer(node, operands[0])) is not None:
                self.exact[id(node)] = exact
                return self.narrow(exact, node.dtype)
            return self.narrow(self.widen(node.value, operands[0]), node.dtype)
        if isinstance(node, Binary):
            return self.narrow(type(node)(*map(self.widen, node.operands, operands)), node.dtype)
        if type(node) is not Call:
            return node.with_operands(operands)
        dtype = integer_like(node.dtype) if _is_half(node.dtype) else node.dtype
        if node.op.name == "tir.reinterpret":
            return reinterpret(dtype, operands[0])
        if node.op.name == "tir.nextafter":
            return self.next_after(node, operands)
        if not node.op.get_attr("TVectorizable"):
            return Call(dtype, node.op, operands)
        widened = list(map(self.widen, node.args, operands))
        return self.narrow(Call(widened[0].dtype, node.op, widened), node.dtype)


def lower_halves(function: Function, unit: Unit) -> Function:
    halves = _Halves(function.language, unit.arch)
    rewriter = Rewriter(halves.lower)

    def let(stmt: LetStmt) -> Stmt:
        return stmt.replace(var=halves.variable(stmt.var), value=rewriter(stmt.value))

    return function._replace(
        parameters=tuple(map(halves.variable, function.parameters)),
        body=rewrite(function.body, {LetStmt: let, Stmt: rewriter.statement}),
    )
