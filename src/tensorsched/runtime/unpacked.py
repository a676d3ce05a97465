"""A function's C interface: its declaration, and the LLVM IR that turns a C call into one of its entry."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorsched import abi
from tensorsched.runtime.arguments import symbols_of
from tensorsched.runtime.messages import sizes_text
from tensorsched.runtime.native import standalone
from tensorsched.runtime.native.records import Failure
from tensorsched.runtime.native.translate import string_constant, symbol_of
from tensorsched.tir.dtype import DataType

_C_TYPES = {"bool": "bool", "handle": "void *", "float32": "float", "float64": "double"}
_FAILURES = {
    0: "",
    Failure.HOST_MEMORY: "Cannot allocate scratch memory.",
    Failure.PYTHON: "The function calls Python, so it runs only through load_module.",
}
_PREAMBLE = """\
/* Written by tensorsched. Each function returns 0, or a status that its _error function puts into words.
 * Nothing checks the arguments: arrays must be as described, and those written must overlap no other. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
"""


class _Parameter(NamedTuple):
    name: str
    dtype: DataType  # Of the value that C passes.
    slot: int
    array: abi.ArrayParameter | None = None


def _parameters(signature: abi.Signature) -> list[_Parameter]:
    """The arguments, and then the symbolic sizes that are not among them."""
    found = []
    for slot, each in enumerate(signature.parameters):
        if isinstance(each, abi.ArrayParameter):
            found.append(_Parameter(each.name, DataType("handle"), slot, each))
        else:
            is_half = DataType(each.dtype).is_float and DataType(each.dtype).bits < 32
            found.append(_Parameter(each.name, DataType("float32" if is_half else each.dtype), slot))
    sizes = [symbol for symbol in symbols_of(signature) if symbol.slot >= len(found)]
    return found + [_Parameter(symbol.name, DataType(symbol.dtype), symbol.slot) for symbol in sizes]


def c_name(program: abi.Program) -> str:
    """The prefix keeps it apart from C's keywords, from `main` and from the C library's functions."""
    return "ts_" + re.sub(r"\W", "_", program.name, flags=re.ASCII)


def _c_type(dtype: DataType) -> str:
    return _C_TYPES.get(dtype) or ("uint16_t" if dtype.is_float else f"{dtype}_t")


def _comment(text: str) -> str:
    return "/* " + re.sub(r"\*(?=/)|/(?=\*)", r"\g<0> ", " ".join(text.split())) + " */"


def _declared(parameter: _Parameter) -> tuple[str, str]:
    """Its type, and the comment that names it, as a user's name need not be one in C."""
    if not (array := parameter.array):
        return _c_type(parameter.dtype), _comment(parameter.name)
    layout = f"strides {sizes_text(array.strides)}" if array.strides else "row-major"
    text = f"{array.name}: {array.dtype} {sizes_text(array.shape)}, {layout}, aligned to {array.alignment}"
    return f"{'const ' * (not array.written)}{_c_type(DataType(array.dtype).scalar)} *", _comment(text)


def _declaration(program: abi.Program) -> str:
    if program.device_type != abi.CPU:
        return _comment(f"{program.name} launches GPU kernels, so it runs only through load_module.")
    parameters = ",\n".join(f"    {' '.join(_declared(each))}" for each in _parameters(program.signature))
    name = c_name(program)
    return f"int32_t {name}(\n{parameters or '    void'}\n);\nconst char *{name}_error(int32_t status);"


def header(programs: Sequence[abi.Program]) -> str:
    return "\n".join(
        [_PREAMBLE, *(f"{_declaration(each)}\n" for each in programs), "#ifdef __cplusplus\n}\n#endif\n"]
    )


def _llvm_type(dtype: DataType) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, f"i{8 * dtype.bytes}")


def _to_word(dtype: DataType, value: str) -> tuple[str, str]:
    """The instruction that widens `value` to 64 bits, and the type that it gives."""
    wide = "double" if dtype.is_float else "i64"
    widen = (
        "bitcast"
        if dtype.bits == 64
        else "fpext"
        if dtype.is_float
        else "sext"
        if dtype.is_signed
        else "zext"
    )
    return f"{widen} {_llvm_type(dtype)} {value} to {wide}", wide


def wrapper(program: abi.Program) -> str:
    """The two functions that `header` declares."""
    parameters, name, run = _parameters(program.signature), c_name(program), symbol_of(standalone.run)
    inputs = ", ".join(f"{_llvm_type(each.dtype)} %in{each.slot}" for each in parameters)
    lines = [
        f"declare void @{program.host.symbol}(ptr, ptr)",
        f"declare i64 @{run}(i64, i64)",
        f"define i32 @{name}({inputs}) {{",
        f"%slots = alloca i64, i64 {program.signature.slots}",
    ]
    for _, dtype, slot, _ in parameters:
        instruction, wide = _to_word(dtype, f"%in{slot}")
        lines += [
            f"%word{slot} = {instruction}",
            f"%slot{slot} = getelementptr i64, ptr %slots, i64 {slot}",
            f"store {wide} %word{slot}, ptr %slot{slot}",
        ]
    lines += [
        f"%entry = ptrtoint ptr @{program.host.symbol} to i64",
        "%address = ptrtoint ptr %slots to i64",
        f"%status = call i64 @{run}(i64 %entry, i64 %address)",
        "%result = trunc i64 %status to i32\nret i32 %result\n}",
    ]
    texts = {**_FAILURES, **dict(enumerate(program.messages, 1))}
    cases = " ".join(f"i32 {status:d}, label %is{status:d}" for status in texts)
    lines.append(f"define ptr @{name}_error(i32 %status) {{\nswitch i32 %status, label %is0 [{cases}]")
    lines += [*(f"is{status:d}: ret ptr @.text{status:d}" for status in texts), "}"]
    for status, text in texts.items():
        lines.append(f"@.text{status:d} = private constant {string_constant(text.encode())}")
    return "\n".join(lines)
