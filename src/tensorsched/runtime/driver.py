"""`driver.active`, through which Triton programs ask about the device: the CUDA one if there is one."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from tensorsched.runtime import devices

_REGISTERS = 65536  # Of a multiprocessor, on every GPU that CUDA supports.


class GPUTarget(NamedTuple):
    backend: str
    arch: Any
    warp_size: int


class _Driver:
    @property
    def utils(self) -> _Driver:
        return self

    def get_current_device(self) -> int:
        torch = sys.modules.get("torch")
        return torch.cuda.current_device() if torch and torch.cuda.is_available() else 0

    def _device(self, number: int | None = None) -> devices.Device:
        return (
            devices.cuda(self.get_current_device() if number is None else number)
            if devices.cuda().exist
            else devices.cpu()
        )

    def get_active_torch_device(self) -> Any:
        import torch

        return (
            torch.device("cuda", self.get_current_device()) if devices.cuda().exist else torch.device("cpu")
        )

    def get_current_target(self) -> GPUTarget:
        device = self._device()
        if not devices.cuda().exist:
            return GPUTarget("cpu", device.device_name, 1)
        return GPUTarget("cuda", int(device.compute_version.replace(".", "")), device.warp_size)

    def get_device_properties(self, number: int | None = None) -> dict[str, int]:
        device = self._device(number)
        return {
            "multiprocessor_count": device.multi_processor_count,
            "max_shared_mem": max(device.max_shared_memory_per_block, 1),
            "max_num_regs": _REGISTERS,
            "warpSize": device.warp_size,
        }


active = _Driver()
