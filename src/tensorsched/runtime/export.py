"""Writes functions as object files and shared libraries."""

from __future__ import annotations

import collections
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import llvm, stored, system, unpacked
from tensorsched.runtime.function import Function
from tensorsched.runtime.native import standalone
from tensorsched.runtime.native.translate import string_constant, translate

_STAY_LOADED = "-Wl,-z,nodelete"  # Pool threads outlive the call that started them.


def write(path: Path, contents: bytes) -> None:
    """Replace the file whole: a process that has the old one mapped would crash if that changed."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "new").write_bytes(contents)
            Path(folder, "new").replace(path)
    except OSError as error:
        raise TVMError(f"Cannot write {path}: {error.strerror}.") from None


def _check(functions: Sequence[Function]) -> None:
    for function in functions:
        if function.program.refusal:
            raise TVMError(function.program.refusal)
        function.require_source()
        if function.kernels:
            function.kernels.compile_ahead(required=True)
    programs = [function.program for function in functions]
    names = [(each.host.symbol, unpacked.c_name(each), f"{unpacked.c_name(each)}_error") for each in programs]
    for name, count in collections.Counter(name for each in names for name in set(each)).items():
        if count > 1:
            raise TVMError(f"Two functions would both be exported as {name}. Build one with another name.")


def _llvm_object(functions: Sequence[Function], options: tuple[str, str, str]) -> bytes:
    """The functions' records and C interfaces, and the code of those that are written in LLVM IR."""
    texts = {each.program.host.symbol: stored.MARK + stored.record_of(each) for each in functions}
    records = [f"@{symbol}.record = constant {string_constant(text)}" for symbol, text in texts.items()]
    compiled = llvm.Compiled("\n".join(records), *options)
    programs = [function.program for function in functions]
    parts = [program.host.source for program in programs if program.host.language == "llvm"]
    on_cpu = [program for program in programs if program.device_type == abi.CPU]
    if on_cpu and compiled.processor.has_runtime:
        # Of objects that are linked together, one's runtime is kept, so they share a thread pool.
        parts += map(unpacked.wrapper, on_cpu)
        parts.append(translate([standalone.run], compiled.processor.architecture, "linkonce_odr hidden"))
    return compiled.object_code(*parts)


def _objects(functions: Sequence[Function]) -> list[bytes]:
    _check(functions)
    by_processor = collections.defaultdict(list)
    for function in functions:
        host = function.program.host
        by_processor[host.triple, host.cpu, host.features].append(function)
    hosts = [function.program.host for function in functions]
    from_c = [system.compile_c(host, "-c") for host in hosts if host.language == "c"]
    return [_llvm_object(group, options) for options, group in by_processor.items()] + from_c


def object_code(functions: Sequence[Function]) -> bytes:
    objects = _objects(functions)
    return objects[0] if len(objects) == 1 else system.link(objects, ["-r", "-nostdlib"])


def write_library(functions: Sequence[Function], path: Path, cc: str | None, options: Sequence[str]) -> None:
    if path.suffix in (".h", ".o", ".a", ".tar"):
        raise TVMError(f"export_library writes a shared library, so name one such as {path.stem}.so.")
    for function in functions:
        host = function.program.host
        processor = llvm.Compiled("", host.triple, host.cpu, host.features).processor
        if not processor.has_runtime:
            raise TVMError(
                f"Libraries are for 64-bit Linux, not {processor.triple}. save() writes an object."
            )
    write(path, system.link(_objects(functions), [*options, *system.LIBRARY_OPTIONS, _STAY_LOADED], cc))
    write(path.with_suffix(".h"), unpacked.header([function.program for function in functions]).encode())
