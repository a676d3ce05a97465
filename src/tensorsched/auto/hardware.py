"""What a schedule needs to know of the processor that a target stands for."""

from __future__ import annotations

import functools
import os
import pathlib
from typing import Any, NamedTuple

from tensorsched import runtime
from tensorsched.driver import chip_of
from tensorsched.runtime.processor import find_processor, this_processor, vector_registers
from tensorsched.target import Target
from tensorsched.transform.tensor_cores import Chip


class Cpu(NamedTuple):
    vector_bytes: int
    registers: int  # Vector registers.
    cores: int
    first_cache: int  # Bytes of data that one core has in its first and its second level.
    second_cache: int

    def lanes(self, element_bytes: int) -> int:
        """How many elements one vector takes. Narrow ones are worked on as 32 bits as often as not."""
        return max(self.vector_bytes // max(element_bytes, 4), 1)

    def repays_threads(self, cycles: float) -> bool:
        return self.cores > 1 and cycles > 20_000


class Gpu(NamedTuple):
    multiprocessors: int
    threads: int  # The most in one block.
    shared_bytes: int  # The most for one block.
    unrolled: int = 2400  # Instructions in a loop, before they overflow the instruction cache.
    chip: Chip | None = None  # Of NVIDIA's.


def _cache_bytes(level: int, default: int) -> int:
    for folder in pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        kind, at, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
        if kind != "Instruction" and int(at) == level:
            return int(size.removesuffix("K")) * 1024
    return default


@functools.cache
def _cpu(triple: str, name: str, features: str, cores: int) -> Cpu:
    processor = find_processor(triple, name, features)
    caches = 32 * 1024, 512 * 1024
    if processor == this_processor():
        caches = _cache_bytes(1, caches[0]), _cache_bytes(2, caches[1])
    return Cpu(*vector_registers(processor), cores, *caches)


def cpu_of(target: Any = "llvm") -> Cpu:
    """The CPU of a target. Its `-num-cores` defaults to the number that this process may use."""
    target = Target(target)
    return _cpu(
        *target.processor_names, int(target.attrs.get("num-cores", 0)) or len(os.sched_getaffinity(0))
    )


def gpu_of(target: Any = "cuda") -> Gpu:
    """This machine's GPU of a target's kind, or a typical one if it has none."""
    target = Target(target)
    device = runtime.device(target.kind.name)
    is_cuda = target.kind.name == "cuda"
    if not device.exist:
        gpu = Gpu(128, target.max_num_threads, 96 * 1024 if is_cuda else 32 * 1024)
    else:
        threads = min(target.max_num_threads, device.max_threads_per_block)
        gpu = Gpu(device.multi_processor_count, threads, min(device.max_shared_memory_per_block, 227 * 1024))
    return (
        gpu._replace(chip=chip_of(target)) if is_cuda else gpu._replace(unrolled=400)
    )  # Some OpenCL compilers take minutes over more.


def hardware_of(target: Target) -> Cpu | Gpu:
    return gpu_of(target) if target.is_gpu else cpu_of(target)


def device_name(target: Target) -> str:
    """The target and what runs it here, under which its timings are stored. Empty if nothing does."""
    device = runtime.device(target.kind.name)
    if not device.exist:
        return ""
    return f"{target} on {device.device_name} x {device.multi_processor_count}"
