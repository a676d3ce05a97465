"""The parts of the runtime that run as machine code. They are written in Python and compiled on first use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from tensorsched.runtime import llvm
from tensorsched.runtime.native.translate import symbol_of, translate
from tensorsched.runtime.processor import this_processor

_loaded: list[llvm.Loaded] = []  # Never unloaded: pool threads run this code until the process ends.


def address_in(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_void_p.from_buffer(library[name]).value or 0


def load(*functions: Callable[..., Any], imports: Mapping[str, int] = {}, hot: bool = False) -> list[int]:
    """Compile `functions` and give their addresses. `imports` says where functions outside libc are.

    Code that is `hot` runs about twice as fast, and takes about three times as long to compile.
    """
    with llvm.lock:
        processor = this_processor()
        source = translate(functions, processor.architecture)
        with processor.machine(1 if hot else 0) as machine, llvm.parsed(machine, source) as module:
            llvm.optimise(module, machine, thorough=False)
            code = machine.emit_object(module)
        _loaded.append(llvm.Loaded(code, [symbol_of(function) for function in functions], imports))
        return list(_loaded[-1].addresses.values())
