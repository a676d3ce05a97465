"""What each operation does to NumPy arrays. The last axis of an array is its lanes, even if there is one.

A bfloat16 or a float8 is held as the float32 of the same value.
"""

from __future__ import annotations

__lazy_modules__ = ["ml_dtypes"]  # It takes longer to load than most programs take to build.

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tensorsched.error import TVMError
from tensorsched.tir import expr as nodes
from tensorsched.tir.dtype import FLOAT_FORMATS, NOT_IN_NUMPY, DataType
from tensorsched.tir.expr import Call, PrimExpr

Array = np.ndarray


def _narrow_float(dtype: DataType) -> Any:
    return getattr(ml_dtypes, dtype.scalar)


def held_as(dtype: DataType) -> np.dtype:
    return np.dtype("float32" if dtype.scalar in NOT_IN_NUMPY else dtype.scalar)


def stored_as(dtype: DataType) -> np.dtype:
    """The NumPy dtype of the arrays that a kernel takes."""
    return np.dtype(f"uint{dtype.bits}" if dtype.scalar in NOT_IN_NUMPY else dtype.scalar)


def to_stored(x: Array, dtype: DataType) -> Array:
    if dtype.kind == "bfloat":  # Shifting keeps the bits of a NaN.
        return (x.view("uint32") >> np.uint32(16)).astype("uint16")
    return x.astype(_narrow_float(dtype)).view("uint8") if dtype.scalar in NOT_IN_NUMPY else x


def from_stored(x: Array, dtype: DataType) -> Array:
    if dtype.kind == "bfloat":
        return (x.astype("uint32") << np.uint32(16)).view("float32")
    return x.view(_narrow_float(dtype)).astype("float32") if dtype.scalar in NOT_IN_NUMPY else x


def _truncated(x: Array, dtype: DataType) -> Array:
    """NumPy leaves what does not fit to the machine, so its answer on x86 is spelled out."""
    through = "int32" if dtype.limits[1] < 2**31 else "int64"
    limit = -float(np.iinfo(through).min)
    result = np.where(np.abs(x) < limit, x, -limit).astype(through).astype(dtype.scalar)
    if dtype.scalar != "uint64":
        return result
    is_large = (x >= limit) & (x < 2 * limit)
    return np.where(is_large, np.where(is_large, x, 0).astype("uint64"), result)


def converted(x: Array, dtype: DataType) -> Array:
    """Floats round to nearest and integers wrap. A float truncates to an integer."""
    if dtype.scalar in NOT_IN_NUMPY:
        x, (precision, least_exponent, largest, overflow) = x.astype("float64"), FLOAT_FORMATS[dtype.scalar]
        unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1], least_exponent + 1) - precision)
        x = np.rint(x / unit) * unit
        return np.where(np.abs(x) > largest, np.copysign(overflow, x), x).astype("float32")
    if dtype.is_integer and x.dtype.kind == "f":
        return _truncated(x.astype("float64"), dtype)
    return x.astype(dtype.scalar, copy=False)


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _round(x: Array) -> Array:
    fraction, whole = np.modf(np.abs(x))
    return np.copysign(whole + (fraction >= 0.5), x)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _popcount(x: Array) -> Array:
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view("uint8"), axis=-1).sum(axis=-1)


def _clz(x: Array) -> Array:
    width = 8 * x.itemsize
    for step in range(width.bit_length() - 1):
        x = x | (x >> x.dtype.type(1 << step))  # Sets every bit below the leading one.
    return width - _popcount(x)


# NumPy already gives 0 for an integer divided by zero, and shifts every bit out for a count out of range.
OPERATORS: dict[type, Any] = {
    nodes.Add: np.add,
    nodes.Sub: np.subtract,
    nodes.Mul: np.multiply,
    nodes.Div: _divide,
    nodes.Mod: np.fmod,
    nodes.FloorDiv: np.floor_divide,
    nodes.FloorMod: np.mod,
    nodes.Min: np.minimum,
    nodes.Max: np.maximum,
    nodes.And: np.logical_and,
    nodes.Or: np.logical_or,
    nodes.Not: np.logical_not,
    nodes.EQ: np.equal,
    nodes.NE: np.not_equal,
    nodes.LT: np.less,
    nodes.LE: np.less_equal,
    nodes.GT: np.greater,
    nodes.GE: np.greater_equal,
}
# These have one right answer.
_EXACT: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("fabs", "floor", "ceil", "trunc", "fmod", "copysign")},
    "fmin": np.fmin,
    "fmax": np.fmax,
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "nearbyint": np.rint,
    "round": _round,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "popcount": _popcount,
    "clz": _clz,
    "ldexp": np.ldexp,
    "if_then_else": np.where,
    "likely": lambda condition: condition,
    "any_lane": lambda condition: condition.any(axis=-1, keepdims=True),
}
# These are worked out in float64 and then rounded. A kernel may be a few ulp away.
APPROXIMATE: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "hypot")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "atan2": np.arctan2,
    "quick_exp": np.exp,
    "quick_exp2": np.exp2,
    "quick_divide": np.divide,
    "exp10": lambda x: 10.0**x,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _sigmoid,
    "erf": np.vectorize(math.erf, otypes=["float64"]),
}


def intrinsic_name(node: PrimExpr) -> str:
    return node.op.name.removeprefix("tir.") if type(node) is Call else ""


def _nextafter(a: Array, b: Array, dtype: DataType) -> Array:
    if dtype.bits == 8:
        return np.nextafter(*(x.astype(_narrow_float(dtype)) for x in (a, b))).astype("float32")
    if dtype.kind != "bfloat":
        return np.nextafter(a, b)
    # The next float32 tells the direction. Away from zero, its spare bits round up instead of down.
    step = np.nextafter(a, b)
    bits = step.view("uint32") + np.where(np.abs(step) > np.abs(a), 0xFFFF, 0).astype("uint32")
    return from_stored(to_stored(bits, dtype), dtype)


def _call(node: Call, operands: list[Array]) -> Array:
    name = intrinsic_name(node)
    if name in _EXACT:
        return _EXACT[name](*operands)
    if name in APPROXIMATE:
        return APPROXIMATE[name](*(operand.astype("float64") for operand in operands))
    if name == "fma":
        return converted(operands[0] * operands[1], node.dtype) + operands[2]
    if name == "nextafter":
        return _nextafter(operands[0], operands[1], node.dtype)
    if name == "reinterpret":
        bits = np.ascontiguousarray(to_stored(operands[0], node.args[0].dtype))
        return from_stored(bits.view(stored_as(node.dtype)), node.dtype)
    raise TVMError(f"The reference evaluator cannot run `{node}`: it knows only the built-in intrinsics.")


def _apply(node: Any, operands: list[Array]) -> Array:
    kind = type(node)
    if kind in OPERATORS:
        if kind is nodes.Sub and node.dtype.is_bool:
            return np.not_equal(*operands)
        return OPERATORS[kind](*operands)
    if kind is Call:
        return _call(node, operands)
    if kind is nodes.Select:
        return np.where(*operands)
    if kind is nodes.Ramp:
        return operands[0] + operands[1] * np.arange(node.lanes).astype(operands[1].dtype)
    if kind is nodes.Broadcast:
        return np.repeat(operands[0], node.lanes, axis=-1)
    if kind is nodes.Shuffle:
        lanes = [vector[..., lane] for vector in operands for lane in range(vector.shape[-1])]
        return np.stack(np.broadcast_arrays(*(lanes[lane] for lane in node.indices)), axis=-1)
    assert kind is nodes.Cast
    return operands[0]


def apply(node: PrimExpr, operands: list[Array], dtype: DataType) -> Array:
    """The operation of `node` on these operands, as `dtype`."""
    result = _apply(node, operands)
    # Moving a bfloat16 about needs no rounding, which would disturb the bits of a NaN.
    return result if intrinsic_name(node) == "reinterpret" else converted(result, dtype)
