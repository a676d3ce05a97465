"""Turn maths intrinsics into inline code, instructions, or calls of the language's own library."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.calls import call_pure_extern
from tensorsched.tir.dtype import FLOAT32, INT32
from tensorsched.tir.expr import Add, Call, Div, FloatImm, Mul, PrimExpr, Select, Sub
from tensorsched.tir.intrinsic import BINARY_MATHS, QUICK_MATHS, SINGLE_INSTRUCTIONS, UNARY_MATHS
from tensorsched.tir.operators import cast, const, minimum
from tensorsched.tir.traverse import rebuilt, rewrite_expr
from tensorsched.tir.walk import expressions
from tensorsched.transform.machine.rewriting import from_lanes, integer_like, lane_of, rewrite_nodes
from tensorsched.transform.machine.unit import Function, Unit

MATHS = frozenset([*UNARY_MATHS, *BINARY_MATHS, "fma"])
# LLVM has an intrinsic for each of these that is one instruction on most processors.
INSTRUCTIONS = frozenset(["fma", "sqrt", *SINGLE_INSTRUCTIONS])
# By language, for 32 and for 64 bits.
_BIT_COUNTS = {
    "c": {
        "popcount": ("__builtin_popcount", "__builtin_popcountll"),
        "clz": ("__builtin_clz", "__builtin_clzll"),
    },
    "cuda": {"popcount": ("__popc", "__popcll"), "clz": ("__clz", "__clzll")},
    "opencl": {"popcount": ("popcount", "popcount"), "clz": ("clz", "clz")},
}


def _name(node: PrimExpr) -> str:
    return node.op.name.removeprefix("tir.") if type(node) is Call else ""


def _library_call(name: str, arguments: Any, language: str) -> PrimExpr:
    dtype = arguments[0].dtype
    if language == "opencl":
        name = "rint" if name == "nearbyint" else name
    elif dtype.bits == 32:
        name += "f"
    lanes = [[lane_of(argument, lane) for argument in arguments] for lane in range(dtype.lanes)]
    return from_lanes([call_pure_extern(dtype.scalar, name, *scalars) for scalars in lanes])


def _inline(call: Any) -> PrimExpr:
    # Imported on first use, as most kernels have no maths function.
    from tensorsched.transform.machine.maths import expand_maths

    def leftover(node: Any) -> PrimExpr:
        name = _name(node)
        return _library_call(name, node.args, "llvm") if name in MATHS and name not in INSTRUCTIONS else node

    finished = set(map(id, call.args))
    return rewrite_expr(expand_maths(call), leftover, lambda node: id(node) not in finished)


def _from_library(name: str, arguments: list[PrimExpr], language: str) -> PrimExpr:
    x, one = arguments[0], const(1, arguments[0].dtype)
    if name == "sigmoid":
        # exp(-x) would overflow for very negative x, whose result is still a denormal.
        small = _library_call("exp", [-_library_call("fabs", [x], language)], language)
        return Div(Select(x < 0, small, one), one + small)
    if name == "rsqrt" and language == "c":
        return Div(one, _library_call("sqrt", [x], language))
    return _library_call(name, arguments, language)


def _count_bits(name: str, value: PrimExpr, language: str) -> PrimExpr:
    dtype = value.dtype
    wide = cast(cast(value, integer_like(dtype)), integer_like(dtype, bits=max(dtype.bits, 32)))
    count = call_pure_extern(INT32, _BIT_COUNTS[language][name][dtype.bits == 64], wide)
    if name == "clz":
        if language == "c":  # There the count is undefined for zero.
            count = Call(INT32, "tir.if_then_else", [wide.equal(0), wide.dtype.bits, count])
        count = count - (wide.dtype.bits - dtype.bits)
    return cast(count, dtype)


def _erf_beside_constant(node: Any) -> PrimExpr:
    """In `c + d * erf(x)` with `|c| >= |d|`, only erf's absolute error counts, and one polynomial will do."""
    from tensorsched.transform.machine.maths.coefficients import COEFFICIENTS
    from tensorsched.transform.machine.maths.floats import polynomial

    for offset, term in (node.operands, node.operands[::-1]) if type(node) in (Add, Sub) else ():
        scale, *rest = sorted(term.operands, key=_name) if type(term) is Mul else (const(1.0), term)
        is_beside = type(offset) is type(scale) is FloatImm and abs(offset.value) >= abs(scale.value)
        call: Any = rest[0]
        if is_beside and _name(call) == "erf" and node.dtype is FLOAT32:
            size = minimum(Call(FLOAT32, "tir.fabs", call.args), *COEFFICIENTS["float32"]["erf_limit"])
            exponent = size * polynomial(size, COEFFICIENTS["float32"]["erfc"])
            near = Call(
                FLOAT32, "tir.copysign", [1.0 - Call(FLOAT32, "tir.quick_exp2", [exponent]), *call.args]
            )
            return rebuilt(node, [each if each is offset else scale * near for each in node.operands])
    return node


def lower_maths(function: Function, unit: Unit) -> Function:
    language = function.language
    if language == "cuda" and any(_name(node) == "erf" for node in expressions(function.body)):
        function = rewrite_nodes(
            function, lambda node, operands: _erf_beside_constant(rebuilt(node, operands))
        )

    def lower(node: PrimExpr, operands: list[PrimExpr]) -> PrimExpr:
        name = _name(node)
        if name in QUICK_MATHS and not (language == "cuda" and node.dtype is FLOAT32):
            name = name.removeprefix("quick_")
            node = Div(*operands) if name == "divide" else Call(node.dtype, f"tir.{name}", operands)
        if language == "llvm":
            node = rebuilt(node, operands)
            return _inline(node) if name in MATHS and name not in INSTRUCTIONS else node
        if name in MATHS:
            return _from_library(name, operands, language)
        if name in _BIT_COUNTS[language]:
            return cast(_count_bits(name, operands[0], language), node.dtype)
        return rebuilt(node, operands)

    return rewrite_nodes(function, lower)
