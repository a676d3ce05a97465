"""The types of the tile language, and Triton's rules for combining them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tensorsched.tir.dtype import FLOAT_FORMATS, INT64, DataType

BY_NAME: dict[str, dtype] = {}  # By each of a type's names: "float16" and "fp16", or "int32" and "i32".


class dtype:
    """The type of a tile's elements."""

    def __init__(self, name: str, codegen_name: str, in_ir: str | None, bits: int = 0) -> None:
        self.name, self._codegen_name = name, codegen_name
        self._ir = None if in_ir is None else DataType(in_ir)
        self.primitive_bitwidth = bits or self.ir.bits
        self.itemsize = max(self.primitive_bitwidth // 8, 1)

    @property
    def ir(self) -> DataType:
        if self._ir is None:
            raise ValueError(
                f"{self!r} is not supported in this architecture. Use tl.float8e4nv or tl.float8e5."
            )
        return self._ir

    @property
    def scalar(self) -> dtype:
        return self

    @property
    def int_bitwidth(self) -> int:
        return self.primitive_bitwidth

    @property
    def fp_mantissa_width(self) -> int:
        return FLOAT_FORMATS[self.ir].precision - 1

    @property
    def exponent_bias(self) -> int:
        return 1 - FLOAT_FORMATS[self.ir].least_exponent

    def is_floating(self) -> bool:
        return self.name.startswith(("fp", "bf"))

    def is_standard_floating(self) -> bool:
        return self.is_floating() and not self.is_fp8()

    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    def is_int(self) -> bool:
        return self.name.startswith(("int", "uint"))

    def is_int_signed(self) -> bool:
        return self.is_int() and self.ir.is_signed

    def is_int_unsigned(self) -> bool:
        return self.is_int() and not self.ir.is_signed

    def is_bool(self) -> bool:
        return self.name == "int1"

    def is_ptr(self) -> bool:
        return isinstance(self, pointer_type)

    def is_block(self) -> bool:
        return False

    def get_int_min_value(self) -> int:
        return int(self.ir.limits[0])

    def get_int_max_value(self) -> int:
        return int(self.ir.limits[1])

    def __getattr__(self, attribute: str) -> Any:
        """`is_fp16()`, `is_int32()` and their kind."""
        if not attribute.startswith("is_") or attribute[3:] not in BY_NAME:
            raise AttributeError(f"A dtype has no attribute {attribute!r}.")
        return lambda: self == BY_NAME[attribute[3:]]

    def __eq__(self, other: object) -> bool:
        other = getattr(other, "value", other)  # It may be a constexpr.
        return isinstance(other, dtype) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"tl.{self._codegen_name}"


class pointer_type(dtype):
    """A pointer. Its value is an address in bytes."""

    def __init__(self, element_ty: Any, address_space: int = 1, const: bool = False) -> None:
        self.element_ty = as_dtype(getattr(element_ty, "value", element_ty))
        super().__init__(f"pointer<{self.element_ty}>", f"pointer_type({self.element_ty!r})", INT64)


class block_type(NamedTuple):
    """What `x.type` is for a tile."""

    element_ty: dtype
    shape: tuple[int, ...]

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def is_block(self) -> bool:
        return True

    def is_ptr(self) -> bool:
        return False


def _named(name: str, codegen_name: str, in_ir: str | None, bits: int = 0) -> dtype:
    made = dtype(name, codegen_name, in_ir, bits)
    short = name.replace("uint", "u").replace("int", "i")
    BY_NAME.update(dict.fromkeys((name, codegen_name, short, in_ir or name), made))
    return made


int1 = BY_NAME["u1"] = BY_NAME["uint1"] = _named("int1", "int1", "bool")
int8, int16, int32, int64, uint8, uint16, uint32, uint64 = (
    _named(name, name, name)
    for name in (f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
)
float16, float32, float64 = (_named(f"fp{bits}", f"float{bits}", f"float{bits}") for bits in (16, 32, 64))
bfloat16 = _named("bf16", "bfloat16", "bfloat16")
float8e4nv = _named("fp8e4nv", "float8e4nv", "float8_e4m3fn")
float8e5 = _named("fp8e5", "float8e5", "float8_e5m2")
float8e4b8, float8e4b15, float8e5b16 = (
    _named(f"fp8{form}", f"float8{form}", None, 8) for form in ("e4b8", "e4b15", "e5b16")
)


def as_dtype(value: Any) -> dtype:
    if not isinstance(value, dtype):
        raise TypeError(f"Expected a dtype such as tl.float32, but got {value!r}.")
    return value


def from_name(name: str) -> dtype:
    """The dtype for a name in a signature, such as "i32" or "*fp16"."""
    if name.startswith("*"):
        return pointer_type(from_name(name[1:].removeprefix("k")))
    if name not in BY_NAME:
        raise TypeError(f"{name!r} is not a type of the tile language. Write one such as 'i32' or '*fp16'.")
    return BY_NAME[name]


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    return from_name(f"{'i' if signed else 'u'}{bitwidth}")


def of_number(value: bool | int | float) -> dtype:
    """The first type of its kind that holds a Python number."""
    if isinstance(value, bool):
        return int1
    if isinstance(value, float):
        is_single = not math.isfinite(value) or value == 0 or 2.0**-126 <= abs(value) <= float32.ir.limits[1]
        return float32 if is_single else float64
    for candidate in (int32, uint32, int64, uint64):
        if candidate.ir.limits[0] <= value <= candidate.ir.limits[1]:
            return candidate
    raise ValueError(f"The integer {value} does not fit in 64 bits.")


def _kind(each: dtype) -> int:
    return 2 if each.is_floating() else not each.is_bool()


def common_dtype(a: dtype, b: dtype, is_number: tuple[bool, bool] = (False, False)) -> dtype:
    """A higher kind wins, then the wider, then unsigned or float16. A Python number has only a kind."""
    if is_number[0] != is_number[1]:
        number, other = (a, b) if is_number[0] else (b, a)
        if _kind(number) <= _kind(other):
            return other
    if a == b:
        return a
    if _kind(a) == _kind(b) == 2 and a.primitive_bitwidth == b.primitive_bitwidth:
        return float16
    winner = max(a, b, key=lambda each: (_kind(each), each.primitive_bitwidth, not each.ir.is_signed))
    return float32 if winner is bfloat16 else winner
