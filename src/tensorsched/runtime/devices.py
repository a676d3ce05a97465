"""Devices. Naming one is always allowed; `exist` says whether it can be used."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime.accelerator import PLATFORMS, Gpu, Properties, open_gpu
from tensorsched.runtime.processor import this_processor
from tensorsched.target import KINDS, Target

# A device type is printed as the first of its names.
_TYPES = {
    **{"cpu": abi.CPU, "cuda": abi.CUDA, "opencl": abi.OPENCL, "gpu": abi.CUDA, "cl": abi.OPENCL},
    **{name: kind.device_type for name, kind in KINDS.items()},
    **{"vpi": 9, "ext_dev": 12, "hexagon": 16},
}


class Device(NamedTuple):
    device_type: int
    device_id: int = 0

    def __repr__(self) -> str:
        names = (name for name, number in _TYPES.items() if number == self.device_type)
        return f"{next(names, f'device type {self.device_type}')}({self.device_id})"

    @property
    def exist(self) -> bool:
        """Whether code can be built for this device and run on it."""
        if self.device_type not in PLATFORMS:
            return self.device_type == abi.CPU
        platform = PLATFORMS[self.device_type]
        return platform.installed and 0 <= self.device_id < platform.module.device_count()

    def open(self) -> Gpu:
        if self.device_type not in PLATFORMS:
            raise TVMError(f"tensorsched cannot use {self}. Its devices are cpu, cuda and opencl.")
        return open_gpu(*self)

    def sync(self) -> None:
        """Wait for all work on the device, and raise any error that a kernel has reported."""
        if self.device_type != abi.CPU:
            self.open().synchronize()

    @property
    def _properties(self) -> Properties:
        if self.device_type != abi.CPU:
            return self.open().properties
        return Properties(this_processor().cpu, "", 1, (1, 1, 1), 0, 1, len(os.sched_getaffinity(0)))

    @property
    def device_name(self) -> str:
        return self._properties.device_name

    @property
    def compute_version(self) -> str:
        """CUDA's compute capability or OpenCL's version, such as "9.0"."""
        return self._properties.compute_version

    @property
    def max_threads_per_block(self) -> int:
        return self._properties.max_threads_per_block

    @property
    def max_thread_dimensions(self) -> list[int]:
        return list(self._properties.max_thread_dimensions)

    @property
    def max_shared_memory_per_block(self) -> int:
        """In bytes. On CUDA, what lies beyond 48 KiB must be dynamic shared memory."""
        return self._properties.max_shared_memory_per_block

    @property
    def warp_size(self) -> int:
        return self._properties.warp_size

    @property
    def multi_processor_count(self) -> int:
        return self._properties.multi_processor_count


def _kind_of(target: Any) -> str:
    return target.kind.name if isinstance(target, Target) else str(target).strip().partition(" ")[0]


def device(dev_type: str | int | Target | Device, dev_id: int = 0) -> Device:
    """The device for a name such as "cuda" or "cuda:1", a target, or a DLPack device type."""
    if isinstance(dev_type, Device):
        return dev_type
    if isinstance(dev_type, int):
        return Device(dev_type, dev_id)
    name, colon, number = _kind_of(dev_type).partition(":")
    if name not in _TYPES or (colon and not number.isdecimal()):
        raise TVMError(f"Unknown device {dev_type!r}. Write 'cpu', 'cuda', 'cuda:1', 'opencl' or a target.")
    return Device(_TYPES[name], int(number) if colon else dev_id)


def cpu(dev_id: int = 0) -> Device:
    return Device(abi.CPU, dev_id)


def cuda(dev_id: int = 0) -> Device:
    return Device(abi.CUDA, dev_id)


def opencl(dev_id: int = 0) -> Device:
    return Device(abi.OPENCL, dev_id)


def enabled(target: str | Target) -> bool:
    """Whether the packages that this kind of target needs are installed. It may still have no device."""
    kind = _kind_of(target)
    if kind in ("cuda", "gpu", "opencl", "cl"):
        return PLATFORMS[_TYPES[kind]].installed
    return kind in ("cpu", "llvm", "c")


gpu, cl, context = cuda, opencl, device
