"""Element types."""

from __future__ import annotations

import functools
import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from tensorsched.error import TVMError

_PATTERN = re.compile(
    r"(bool|handle|void|u?int(?:8|16|32|64)|float(?:16|32|64|8_e4m3fn|8_e5m2)|bfloat16)(?:x([1-9]\d*))?"
)
_ALIASES = {"uint1": "bool", "int": "int32", "uint": "uint32", "float": "float32", "": "void"}


class FloatFormat(NamedTuple):
    precision: int  # Significant bits.
    least_exponent: int  # Of a normal number.
    largest: float
    overflow: float = math.inf  # What anything larger rounds to.


FLOAT_FORMATS = {
    "float8_e4m3fn": FloatFormat(4, -6, 448.0, math.nan),
    "float8_e5m2": FloatFormat(3, -14, 57344.0),
    "float16": FloatFormat(11, -14, 65504.0),
    "bfloat16": FloatFormat(8, -126, float.fromhex("0x1.fep127")),
    "float32": FloatFormat(24, -126, float.fromhex("0x1.fffffep127")),
    "float64": FloatFormat(53, -1022, sys.float_info.max),
}
NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # Its arrays hold their bits.


class DataType(str):
    """A dtype. It is its own name, so `dtype == "int8x4"` works, and there is one object for each name."""

    kind: str  # "bool", "int", "uint", "float", "bfloat", "handle" or "void"
    bits: int
    lanes: int
    bytes: int  # In memory, all lanes together. A bool takes a byte.
    scalar: DataType
    is_float: bool
    is_integer: bool  # Signed or unsigned, but not bool.
    is_signed: bool
    is_bool: bool

    def __new__(cls, name: Any) -> DataType:
        if type(name) is DataType:
            return name
        if not isinstance(name, str):
            try:
                name = np.dtype(name).name
            except TypeError:
                raise TVMError(f"{name!r} is not a dtype; write a name such as 'float32'.") from None
        return _KNOWN.get(name) or _parse(name)

    def with_lanes(self, lanes: int) -> DataType:
        if lanes == self.lanes:
            return self
        return DataType(f"{self.scalar}x{lanes}") if lanes > 1 else self.scalar

    @functools.cached_property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest finite value."""
        if self.is_float:
            largest = FLOAT_FORMATS[self.scalar].largest
            return -largest, largest
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def wrap(self, value: int) -> int:
        """`value` as this integer type holds it."""
        least = self.limits[0]
        return (value - least) % (1 << self.bits) + least

    def round(self, value: float) -> float:
        """The nearest value of this float type, ties to even."""
        precision, least_exponent, largest, overflow = FLOAT_FORMATS[self.scalar]
        if self.bits == 64 or value == 0 or math.isnan(value):
            return float(value)
        unit = math.ldexp(1, max(math.frexp(value)[1], least_exponent + 1) - precision)
        magnitude = round(abs(value) / unit) * unit if abs(value) < 2 * largest else math.inf
        return math.copysign(magnitude if magnitude <= largest else overflow, value)


_KNOWN: dict[str, DataType] = {}


def _parse(name: str) -> DataType:
    match = _PATTERN.fullmatch(_ALIASES.get(name, name).replace("uint1x", "boolx"))
    if match is None:
        raise TVMError(
            f"Unknown dtype {name!r}. Use bool, int8 to int64, uint8 to uint64, float16, bfloat16, float32, "
            "float64, float8_e4m3fn or float8_e5m2, or a vector such as int8x4."
        )
    scalar, lanes = match[1], int(match[2] or 1)
    dtype = str.__new__(DataType, scalar if lanes == 1 else f"{scalar}x{lanes}")
    family = scalar.partition("_")[0]
    dtype.kind = family.rstrip("0123456789")
    dtype.bits = {"bool": 1, "handle": 64, "void": 0}.get(scalar, 0) or int(family[len(dtype.kind) :] or 0)
    dtype.lanes = lanes
    dtype.bytes = (dtype.bits + 7) // 8 * lanes
    dtype.scalar = dtype if lanes == 1 else DataType(scalar)
    dtype.is_float = scalar in FLOAT_FORMATS
    dtype.is_integer = dtype.kind in ("int", "uint")
    dtype.is_signed = dtype.kind == "int"
    dtype.is_bool = scalar == "bool"
    return _KNOWN.setdefault(name, _KNOWN.setdefault(str(dtype), dtype))


BOOL, INT32, INT64 = DataType("bool"), DataType("int32"), DataType("int64")
FLOAT32, FLOAT64 = DataType("float32"), DataType("float64")
HANDLE, VOID = DataType("handle"), DataType("void")
