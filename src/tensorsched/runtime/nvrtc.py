"""Compiles CUDA source with NVRTC, which needs no GPU."""

from __future__ import annotations

import functools
from typing import Any

from tensorsched import abi
from tensorsched.analysis.cubin import Resources, resources_of
from tensorsched.error import TVMError
from tensorsched.runtime import cache
from tensorsched.runtime.accelerator import PLATFORMS, Kernels
from tensorsched.runtime.devices import cuda
from tensorsched.target import capability_of

_ARCH_WITHOUT_GPU = "sm_90"
_OPTIONS = ("-std=c++17", "--ftz=false")


@functools.cache
def _compiler() -> Any:
    """CuPy's bare binding, or None. Its higher layers force flush-to-zero and need a driver."""
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError):
        return None
    return nvrtc


def resolved_arch(written: str) -> str:
    """What a target's `-arch` stands for. Without one it is this machine's GPU."""
    if written:
        return written
    return f"sm_{cuda().compute_version.replace('.', '')}" if cuda().exist else _ARCH_WITHOUT_GPU


def _compile(code: abi.DeviceCode, arch: str) -> dict[str, bytes]:
    nvrtc = _compiler()
    if nvrtc is None:
        raise PLATFORMS[abi.CUDA].missing("CuPy and NVRTC, which compile it")
    # Programs name architectures that NVRTC has since dropped. Their source suits any later one.
    oldest = min(nvrtc.getSupportedArchs())
    arch = arch if capability_of(arch) >= oldest else f"sm_{oldest}"
    options = [f"-arch={arch}", *_OPTIONS]

    def compile() -> bytes:
        program = nvrtc.createProgram(code.source, "kernels.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
            # CuPy drops the last byte of each, which is a zero.
            return b"%b\0%b\0" % (nvrtc.getPTX(program), nvrtc.getCUBIN(program))
        except nvrtc.NVRTCError:
            log = nvrtc.getProgramLog(program).strip()
            raise TVMError(f"NVRTC cannot compile this function's kernels for {arch}:\n{log}") from None
        finally:
            nvrtc.destroyProgram(program)

    text, end, cubin = cache.cached(compile, f"NVRTC {nvrtc.getVersion()}", *options, code.source).partition(
        b"\0"
    )
    return {arch: cubin, "ptx": text + end}


class CudaKernels(Kernels):
    """Its binaries are machine code under names such as "sm_90", and "ptx"."""

    def compile_ahead(self, required: bool = False) -> None:
        if self.code.kernels and not self.binaries and (required or _compiler() is not None):
            self.binaries = _compile(self.code, resolved_arch(self.code.arch))

    def image_for(self, capability: int) -> bytes:
        """What a device of this compute capability should load."""
        if not self.code.kernels:
            return b""
        needed = capability_of(self.code.arch) if self.code.arch else 0
        # A name such as sm_90a allows instructions that no other generation has.
        if needed > capability or (self.code.arch.endswith("a") and needed != capability):
            raise TVMError(
                f"{self.program.name} is built for {self.code.arch}, but this GPU is sm_{capability}. Build "
                "it for plain 'cuda' to run it here."
            )
        for arch, binary in list(self.binaries.items()):
            if arch != "ptx" and capability_of(arch) == capability:
                return binary
        if "ptx" in self.binaries and _compiler() is None:
            return self.binaries["ptx"]  # The driver compiles it for any later GPU.
        arch = self.code.arch if needed == capability else f"sm_{capability}"
        return next(iter(_compile(self.code, arch).values()))

    def resources(self) -> list[Resources]:
        """What each kernel needs, in order. It is empty if nothing is compiled."""
        cubin = next((binary for arch, binary in self.binaries.items() if arch != "ptx"), None)
        if cubin is None:
            return []
        found = resources_of(cubin, self.get_source("ptx"))
        pairs = [(found[kernel.symbol], kernel.dynamic_shared_bytes) for kernel in self.code.kernels]
        return [each._replace(shared_bytes=each.shared_bytes + dynamic) for each, dynamic in pairs]

    def get_source(self, fmt: str = "") -> str:
        if fmt != "ptx":
            return super().get_source(fmt)
        self.compile_ahead(required=True)
        return self.binaries.get("ptx", b"").rstrip(b"\0").decode()
