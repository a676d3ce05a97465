"""The system's C compiler and dynamic loader."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import llvm, native

LIBRARY_OPTIONS = ("-shared", "-Wl,-Bsymbolic", "-pthread", "-lm")
_C_FLAGS = ("-O3", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=fast", "-fno-math-errno")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


def why_no_compiler() -> str:
    """Nothing if there is one."""
    command = _compiler()[0]
    if shutil.which(command):
        return ""
    return (
        f"The C compiler {command!r} was not found. Install one, such as gcc, or name one in the CC variable."
    )


def _run(arguments: Sequence[str], inputs: Mapping[str, bytes], compiler: str | None = None) -> bytes:
    """What the compiler makes of some files, which are given by name."""
    if not compiler and (reason := why_no_compiler()):
        raise TVMError(reason)
    with tempfile.TemporaryDirectory() as folder:
        paths, output = [Path(folder, name) for name in inputs], Path(folder, "output")
        for path, contents in zip(paths, inputs.values(), strict=True):
            path.write_bytes(contents)
        program = shlex.split(compiler) if compiler else _compiler()
        command = [*program, *map(str, paths), "-o", str(output), *arguments]
        try:
            run = subprocess.run(command, capture_output=True, check=False)
        except OSError as error:
            raise TVMError(f"Cannot run the C compiler {command[0]!r}: {error.strerror}.") from None
        if run.returncode:
            raise TVMError(
                f"The C compiler failed: {shlex.join(command)}\n{run.stderr.decode(errors='replace')}"
            )
        return output.read_bytes()


def compile_c(host: abi.HostCode, *options: str) -> bytes:
    return _run([*_C_FLAGS, f"-march={host.cpu or 'native'}", *options], {"code.c": host.source.encode()})


def link(objects: Sequence[bytes], options: Sequence[str], compiler: str | None = None) -> bytes:
    return _run(options, {f"part{number}.o": code for number, code in enumerate(objects)}, compiler)


class Library:
    """A shared library, unloaded when this object is dropped."""

    def __init__(self, contents: bytes, name: str) -> None:
        # The loader would hand back the old code for a path that it has seen, so each gets a new path.
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(contents)
            file.flush()
            try:
                self._library = ctypes.CDLL(file.name)
            except OSError as error:
                reason = str(error).removeprefix(f"{file.name}: ")
                if undefined := re.match(r"undefined symbol: (\S+)", reason):
                    raise llvm.unresolved(undefined[1]) from None
                raise TVMError(f"Cannot load {name} as a shared library: {reason}.") from None
        handle = ctypes.c_void_p(self._library._handle)
        weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False

    def address(self, symbol: str) -> int:
        try:
            return native.address_in(self._library, symbol)
        except AttributeError:
            raise TVMError(f"The library does not export {symbol}. Link it without hiding symbols.") from None


def build_c(host: abi.HostCode) -> Library:
    return Library(compile_c(host, *LIBRARY_OPTIONS), "the compiled C code")
