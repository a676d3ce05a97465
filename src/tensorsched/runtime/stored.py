"""What a stored function says about itself, and loading it back.

Each function of a library has one record among the library's constants: `MARK`, a JSON object, and a zero
byte. Records are found by reading the file, so nothing is loaded from a library that cannot be used.
`FORMAT` covers the record and the contract in `abi` that the code follows. A release reads every older one.
"""

from __future__ import annotations

import base64
import json
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import llvm, system
from tensorsched.runtime.function import Function, kernels_of
from tensorsched.runtime.processor import Needs, find_processor, needs_of, why_unmet
from tensorsched.tir.dtype import DataType

FORMAT = 2  # The second has tensor maps among the parameters of kernels.
MARK = b"\xfftensorsched function\xff"  # No text can hold it, as it is not UTF-8.
_ELF_HEADER, _ELF_OBJECT = struct.Struct("4s12xH22xQ10xHH"), 1


class Stored(NamedTuple):
    program: abi.Program  # Without its host source.
    needs: Needs
    binaries: dict[str, bytes]


def _plain(value: Any) -> Any:
    """Named tuples as objects, and other tuples as lists."""
    if not isinstance(value, tuple):
        return value
    items = [_plain(item) for item in value]
    return dict(zip(value._fields, items, strict=True)) if hasattr(value, "_fields") else items


def record_of(function: Function) -> bytes:
    program, binaries = function.program, function.kernels.binaries if function.kernels else {}
    with llvm.lock:
        needs = needs_of(find_processor(program.host.triple, program.host.cpu, program.host.features))
    record = {
        "format": FORMAT,
        "name": program.name,
        "device_type": program.device_type,
        "signature": _plain(program.signature),
        "host": {"language": program.host.language, "symbol": program.host.symbol, **_plain(needs)},
        "device": _plain(program.device),
        "binaries": {name: base64.b64encode(binary).decode() for name, binary in binaries.items()},
        "messages": program.messages,
        "packed_calls": _plain(program.packed_calls),
    }
    return json.dumps(record).encode()


def _signature(record: dict[str, Any]) -> abi.Signature:
    slots = int(record["slots"])

    def size(each: Any) -> int | abi.Symbol:
        if not isinstance(each, dict):
            return int(each)
        return abi.Symbol(each["name"], range(slots).index(each["slot"]), DataType(each["dtype"]))

    def parameter(each: dict[str, Any]) -> abi.ArrayParameter | abi.ScalarParameter:
        name, dtype = each["name"], DataType(each["dtype"])
        if "shape" not in each:
            return abi.ScalarParameter(name, dtype)
        shape, strides = tuple(map(size, each["shape"])), tuple(map(size, each["strides"] or ())) or None
        if strides and len(strides) != len(shape):
            raise ValueError(f"{name} has the wrong number of strides")
        rules = bool(each["written"]), int(each["alignment"]), tuple(map(int, each["in_place"]))
        return abi.ArrayParameter(name, dtype, shape, strides, *rules, bool(each["broadcast"]))

    if slots < len(record["parameters"]):
        raise ValueError("it has too few slots")
    return abi.Signature(tuple(map(parameter, record["parameters"])), slots)


def _device(record: dict[str, Any]) -> abi.DeviceCode:
    kernels = [
        abi.Kernel(each["symbol"], tuple(each["parameters"]), each["dynamic_shared_bytes"])
        for each in record["kernels"]
    ]
    return abi.DeviceCode(record["language"], record["source"], tuple(kernels), record["arch"])


def _packed_call(record: dict[str, Any]) -> abi.PackedCall:
    arguments = [
        abi.PackedArgument(each["dtype"], each["rank"], each["text"]) for each in record["arguments"]
    ]
    return abi.PackedCall(record["name"], tuple(arguments))


def read_record(text: bytes, path: Path) -> Stored:
    try:
        record = json.loads(text)
        version = record["format"]
        if version in range(1, FORMAT + 1):
            host = record["host"]
            program = abi.Program(
                record["name"],
                record["device_type"],
                _signature(record["signature"]),
                abi.HostCode(host["language"], "", host["symbol"]),
                record["device"] and _device(record["device"]),
                tuple(record["messages"]),
                tuple(map(_packed_call, record["packed_calls"])),
            )
            binaries = {name: base64.b64decode(binary) for name, binary in record["binaries"].items()}
            return Stored(program, Needs(host["triple"], tuple(host["features"])), binaries)
    except (ValueError, KeyError, TypeError, AttributeError, TVMError) as error:
        raise TVMError(f"{path} is damaged: a function's description cannot be read ({error!r}).") from None
    raise TVMError(
        f"{path} has format {version}, but this release of tensorsched reads formats up to {FORMAT}. "
        "Upgrade tensorsched, or export the library again with this release."
    )


def _as_library(contents: bytes, path: Path) -> bytes:
    magic, kind, table, entry_bytes, entries = _ELF_HEADER.unpack_from(contents.ljust(_ELF_HEADER.size))
    # The section table comes last. The loader would map the missing pages, and crash on reading them.
    if magic != b"\x7fELF" or table + entry_bytes * entries > len(contents):
        raise TVMError(f"{path} is not a whole shared library or object file.")
    return system.link([contents], system.LIBRARY_OPTIONS) if kind == _ELF_OBJECT else contents


def load_functions(path: Path) -> list[Function]:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise TVMError(f"Cannot read {path}: {error.strerror}.") from None
    records = [read_record(text, path) for text in re.findall(MARK + b"([^\0]*)", contents)]
    if not records:
        raise TVMError(
            f"{path} was not written by tensorsched. load_module reads what export_library and save write."
        )
    for record in records:
        if reason := why_unmet(record.needs):
            raise TVMError(f"Cannot load {path}. Its code {reason}. Build it again for this machine.")
    library, functions = system.Library(_as_library(contents, path), str(path)), []
    for program, _, binaries in records:
        if kernels := kernels_of(program):
            kernels.binaries = binaries
        functions.append(Function(program, kernels, library.address(program.host.symbol), library, ""))
    return functions
