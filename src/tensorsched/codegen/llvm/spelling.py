"""How LLVM spells types and constants."""

from __future__ import annotations

import functools
import struct

from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import Immediate

_NAMED = {"float32": "float", "float64": "double", "float16": "half", "handle": "ptr", "void": "void"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.cache
def type_of(dtype: DataType) -> str:
    return vector_of(_NAMED.get(dtype.scalar, f"i{dtype.bits}"), dtype.lanes)


def suffix_of(dtype: DataType) -> str:
    """The dtype as it appears in the names of intrinsics."""
    return (f"v{dtype.lanes}" if dtype.lanes > 1 else "") + ("f" if dtype.is_float else "i") + str(dtype.bits)


def number(constant: Immediate) -> str:
    if constant.dtype.is_float:
        return "0x" + struct.pack(">d", constant.value).hex().upper()
    return str(constant.value)


def listed(element: str, values: list[str] | range | tuple[int, ...]) -> str:
    """A constant vector."""
    return "<" + ", ".join([f"{element} {value}" for value in values]) + ">"


def quoted(data: bytes) -> str:
    plain = range(ord(" "), ord("~") + 1)
    return '"' + "".join(chr(b) if b in plain and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'
