"""The services that calls share, and the bridge from native code back to Python."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from tensorsched.runtime import llvm, native
from tensorsched.runtime.native import pool, scratch
from tensorsched.runtime.native.records import Call, Failure, Services
from tensorsched.runtime.native.words import Words
from tensorsched.runtime.registry import call_packed

# What Python has raised within each call under way, by the address of the call.
RAISED: dict[int, BaseException] = {}
_callbacks: list[Any] = []


def _prototype(words: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * words)


def service(function: Callable[..., int | None], words: int) -> int:
    """An address at which native code can call `function` with the call's context and some `words`."""

    def guarded(address: int, *arguments: int) -> int:
        call = Call(address)
        try:
            return function(call, *arguments) or 0
        except BaseException as error:
            RAISED.setdefault(address, error)
            call.status = Failure.PYTHON
            return 0

    _callbacks.append(_prototype(1 + words)(guarded))
    return ctypes.cast(_callbacks[-1], ctypes.c_void_p).value or 0


def caller_of(call: Call) -> Any:
    return ctypes.cast(call.caller, ctypes.py_object).value


def _call_packed(call: Call, number: int, words: int) -> int:
    if call.status:
        return 0
    program = caller_of(call).program
    return call_packed(program.packed_calls[number], Words(words), program.device_type, call.device_id)


@functools.cache
def _load_scratch() -> None:
    SERVICES.allocate_scratch, SERVICES.release_scratch = native.load(scratch.allocate, scratch.release)


@functools.cache
def _load_pool() -> None:
    _load_scratch()  # A pool thread must not need Python, as its caller may be holding the GIL.
    parallel, forget_threads = native.load(pool.parallel, pool.forget_threads)
    os.register_at_fork(after_in_child=_prototype(0)(forget_threads))
    SERVICES.parallel = parallel


def _on_first_use(name: str, load: Callable[[], None], words: int) -> int:
    """A stand-in for a native service, which compiles it, steps aside, and passes this one request on."""

    def stand_in(call: Call, *arguments: int) -> int:
        with llvm.lock:
            load()
        call.allocate_scratch, call.release_scratch = SERVICES.allocate_scratch, SERVICES.release_scratch
        call.parallel = SERVICES.parallel
        return int(_prototype(1 + words)(getattr(SERVICES, name))(call, *arguments))

    return service(stand_in, words)


SERVICES = Services.new(
    allocate_scratch=_on_first_use("allocate_scratch", _load_scratch, 2),
    release_scratch=_on_first_use("release_scratch", _load_scratch, 2),
    parallel=_on_first_use("parallel", _load_pool, 3),
    call_packed=service(_call_packed, 2),
)
