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
from collections.abc import Sequence
from pathlib import Path

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import llvm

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


def run_compiler(arguments: Sequence[str], source: str = "", compiler: str | None = None) -> None:
    if not compiler and (reason := why_no_compiler()):
        raise TVMError(reason)
    command = [*(shlex.split(compiler) if compiler else _compiler()), *arguments]
    try:
        run = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    except OSError as error:
        raise TVMError(f"Cannot run the C compiler {command[0]!r}: {error.strerror}.") from None
    if run.returncode:
        raise TVMError(f"The C compiler failed: {shlex.join(command)}\n{run.stderr.decode(errors='replace')}")


def compile_c(host: abi.HostCode, output: Path, *options: str) -> None:
    processor = f"-march={host.cpu or 'native'}"
    run_compiler([*_C_FLAGS, processor, "-x", "c", "-", "-o", str(output), *options], host.source)


class Library:
    """A shared library, unloaded when this object is dropped."""

    def __init__(self, contents: bytes) -> None:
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
                raise TVMError(f"The library cannot be loaded on this machine: {reason}.") from None
        handle = ctypes.c_void_p(self._library._handle)
        weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False  # type: ignore[misc]

    def address(self, symbol: str) -> int:
        try:
            return ctypes.c_void_p.from_buffer(self._library[symbol]).value or 0
        except AttributeError:
            raise TVMError(f"The library does not export {symbol}. Link it without hiding symbols.") from None


def build_c(host: abi.HostCode) -> Library:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.so")
        compile_c(host, path, "-shared", "-lm")
        return Library(path.read_bytes())
