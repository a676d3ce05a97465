"""One built function: its code, and the callable that runs it."""

from __future__ import annotations

__lazy_modules__ = ["concurrent.futures"]  # Slow to import, and a CPU has no use for it.

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import llvm
from tensorsched.runtime.accelerator import OPEN, Kernels
from tensorsched.runtime.caller import Caller
from tensorsched.runtime.processor import find_processor, why_not_runnable

if TYPE_CHECKING:
    from tensorsched.target import Target
    from tensorsched.te.operation import Operation
    from tensorsched.tir.function import PrimFunc


class Origin(NamedTuple):
    """What a function was built from, kept for `report`. None of it can change."""

    func: PrimFunc
    target: Target
    outputs: tuple[Operation, ...] = ()  # Of its schedule, if it had one.


def _refusing(reason: str) -> Callable[..., None]:
    def refuse(*arguments: Any) -> NoReturn:
        raise TVMError(reason)

    return refuse


def kernels_of(program: abi.Program) -> Kernels | None:
    if program.device_type == abi.CPU:
        return None
    language = "cuda" if program.device_type == abi.CUDA else "opencl"
    program = program._replace(device=program.device or abi.DeviceCode(language, "", ()))
    if language == "opencl":
        return Kernels(program)
    from tensorsched.runtime.nvrtc import CudaKernels

    return CudaKernels(program)


class Function:
    origin: Origin | None = None

    def __init__(
        self, program: abi.Program, kernels: Kernels | None, address: int, code: object, refusal: str
    ) -> None:
        """`code` keeps the entry at `address` loaded. With a `refusal` there need be neither."""
        self.program, self.kernels, self.refusal = program, kernels, refusal
        self.call = _refusing(refusal) if refusal else Caller(program, address, code, kernels).builtin()

    def require_source(self) -> None:
        if not self.program.host.source:
            raise TVMError(f"{self.program.name} was loaded from a library, which keeps no host source.")

    def get_source(self, fmt: str = "") -> str:
        self.require_source()
        host = self.program.host
        forms = ("c",) if host.language == "c" else ("ll", "asm", "s")
        if fmt and fmt not in forms:
            raise TVMError(f"This {host.language} code has no {fmt!r} form. It has: {', '.join(forms)}.")
        if host.language == "c":
            return host.source
        compiled = llvm.Compiled(host.source, host.triple, host.cpu, host.features)
        return compiled.assembly() if fmt in ("asm", "s") else compiled.optimised_source()


def compile_function(program: abi.Program) -> Function:
    """Compile as much as this machine can. Whatever keeps it from running is raised at the call."""
    host, kernels = program.host, kernels_of(program)
    with llvm.lock:
        refusal = why_not_runnable(find_processor(host.triple, host.cpu, host.features))
    if program.refusal:
        return Function(program, kernels, 0, None, program.refusal)
    if kernels is None:
        return _with_host_code(program, None, refusal)
    for (device_type, _), gpu in list(OPEN.items()):
        if device_type == program.device_type:
            gpu.tidy()
    with ThreadPoolExecutor(1) as helper:  # Neither compiler holds the GIL.
        device_code = helper.submit(kernels.compile_ahead)
        function = _with_host_code(program, kernels, refusal)
        device_code.result()
    return function


def _with_host_code(program: abi.Program, kernels: Kernels | None, refusal: str) -> Function:
    host = program.host
    if host.language == "c":
        from tensorsched.runtime import system

        if not (refusal := refusal or system.why_no_compiler()):
            library = system.build_c(host)
            return Function(program, kernels, library.address(host.symbol), library, "")
    elif not refusal:
        loaded = llvm.Compiled(host.source, host.triple, host.cpu, host.features).load(host.symbol)
        return Function(program, kernels, loaded.addresses[host.symbol], loaded, "")
    return Function(program, kernels, 0, None, refusal)
