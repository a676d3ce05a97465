"""An OpenCL device, through PyOpenCL.

OpenCL's memory is buffers, which have no addresses, while host code and argument checks deal in addresses. So
each buffer is given a made-up range of them, and a launch turns its pointers back into buffers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import services
from tensorsched.runtime.accelerator import PLATFORMS, Gpu, Kernels, Properties
from tensorsched.runtime.native.records import SIZES, THREADS, Call, Failure, Site
from tensorsched.runtime.native.words import Words
from tensorsched.runtime.registry import scalar_of
from tensorsched.tir.dtype import DataType

try:
    import pyopencl as cl
except ImportError:
    raise PLATFORMS[abi.OPENCL].missing("PyOpenCL") from None

_RANGE = 1 << 40  # The addresses of one buffer.
_RANGES = 1 << 22


def _is_pocl(device: Any) -> bool:
    return device.platform.name == "Portable Computing Language"


def _can_compile(device: Any) -> bool:
    """PoCL calls a CPU that is newer than its LLVM "generic", which its own compiler then rejects."""
    return not (_is_pocl(device) and device.version.endswith("-generic"))


def _options_for(device: Any) -> list[str]:
    """PoCL optimises some branches on a thread's number wrongly, and some loops around barriers."""
    if not _is_pocl(device):
        return []
    # Its other way to run threads, continuation-based synchronization, is chosen only through the
    # environment.
    if int(device.driver_version.partition(".")[0]) >= 7:
        os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")
    return ["-cl-opt-disable"]


@functools.cache
def _all_devices() -> list[Any]:
    """Those of all platforms, GPUs first."""
    found = []
    with contextlib.suppress(cl.Error):  # It is an error to ask when there are none.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


@functools.cache
def _devices() -> list[Any]:
    return list(filter(_can_compile, _all_devices()))


def device_count() -> int:
    return len(_devices())


def open_device(device_id: int) -> OpenClGpu:
    if not _all_devices():
        raise PLATFORMS[abi.OPENCL].missing("an OpenCL driver, such as PoCL for the CPU")
    if not _devices():
        raise TVMError(
            f"The only OpenCL driver here, PoCL {_all_devices()[0].driver_version}, is older than this CPU "
            "and cannot compile for it. Get a newer one with: pip install --upgrade pocl-binary-distribution"
        )
    if not 0 <= device_id < device_count():
        raise TVMError(f"There is no opencl({device_id}): this machine has {device_count()} OpenCL devices.")
    return OpenClGpu(device_id)


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise TVMError(f"{what}: {error}") from None


class _Memory:
    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer


class OpenClGpu(Gpu):
    """All its work goes to one queue, which runs in order."""

    def __init__(self, device_id: int) -> None:
        super().__init__()
        self.id, self.device = device_id, _devices()[device_id]
        self.options = _options_for(self.device)
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context)
        self._memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._scratch: dict[int, object] = {}
        self.properties = Properties(
            self.device.name,
            self.device.version.split()[1],
            self.device.max_work_group_size,
            tuple(self.device.max_work_item_sizes),
            self.device.local_mem_size,
            1,
            self.device.max_compute_units,
        )

    def allocate(self, size: int) -> tuple[int, object]:
        with _failing_as(f"Cannot allocate {size} bytes on opencl({self.id})"):
            memory = _Memory(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size))
        number = next(free for each in self._numbers if (free := each % _RANGES + 1) not in self._memories)
        self._memories[number] = memory
        return number * _RANGE, memory

    def buffer_at(self, address: int) -> Any:
        number, offset = divmod(address, _RANGE)
        if number not in self._memories:
            raise TVMError(f"The pointer {address:#x} is not in the memory of opencl({self.id}).")
        buffer = self._memories[number].buffer
        return buffer.get_sub_region(offset, buffer.size - offset) if offset else buffer

    def _copy(self, address: int, host: np.ndarray, upwards: bool) -> None:
        offset = address % _RANGE
        buffer = self.buffer_at(address - offset)
        with _failing_as(f"Cannot copy {host.nbytes} bytes between the CPU and opencl({self.id})"):
            if upwards:
                cl.enqueue_copy(self.queue, buffer, host, dst_offset=offset)
            else:
                cl.enqueue_copy(self.queue, host, buffer, src_offset=offset)

    def upload(self, address: int, source: np.ndarray) -> None:
        self._copy(address, source, upwards=True)

    def download(self, address: int, destination: np.ndarray) -> None:
        self._copy(address, destination, upwards=False)

    def wait(self) -> None:
        with _failing_as(f"The work on opencl({self.id}) failed"):
            self.queue.finish()

    def _allocate_scratch(self, call: Call, size: int) -> int:
        address, memory = self.allocate(size)
        self._scratch[address] = memory
        return address

    def _release_scratch(self, call: Call, address: int) -> None:
        del self._scratch[address]  # OpenCL keeps the buffer for the kernels that are already queued.

    @functools.cached_property
    def _services(self) -> dict[str, int]:
        return {
            "launch": services.service(lambda call, *words: _LAUNCHERS[call.site].launch(call, *words), 2),
            "allocate_memory": services.service(self._allocate_scratch, 1),
            "release_memory": services.service(self._release_scratch, 1),
        }

    def _load(self, kernels: Kernels) -> tuple[Site, Callable[[], object]]:
        launcher = _Launcher(self, kernels.code)
        site = Site.new(
            device_id=self.id, status=Words.allocate(), device_status=launcher.status, **self._services
        )
        _LAUNCHERS[site] = launcher
        return site, functools.partial(_LAUNCHERS.pop, site)


class _Launcher:
    """The kernels of one function, built for one device."""

    def __init__(self, gpu: OpenClGpu, code: abi.DeviceCode) -> None:
        self._gpu, self._code = gpu, code
        self._lock = threading.Lock()  # A kernel holds its arguments until it is queued.
        self.status, self._status_memory = gpu.allocate(Words.SIZE)
        gpu.upload(self.status, np.zeros(1, np.int64))
        options = ["-w", *gpu.options]
        if gpu.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with _failing_as(f"opencl({gpu.id}) cannot compile this function's kernels"):
            program = cl.Program(gpu.context, code.source).build(options) if code.kernels else None
            self._kernels = [cl.Kernel(program, kernel.symbol) for kernel in code.kernels]
        self._max_threads = []
        for kernel, built in zip(code.kernels, self._kernels, strict=True):
            static = built.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, gpu.device)
            gpu.check_shared_memory(kernel, static)
            self._max_threads.append(
                built.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, gpu.device)
            )

    def _argument(self, word: int, dtype: str) -> Any:
        if dtype == "handle":
            return self._gpu.buffer_at(word) if word else None
        with np.errstate(over="ignore"):
            return np.dtype(dtype).type(scalar_of(word, DataType(dtype)))

    def launch(self, call: Call, number: int, address: int) -> None:
        described, kernel = self._code.kernels[number], self._kernels[number]
        words = Words(address).read(SIZES + len(described.parameters))
        grid, block, values = words[:3], words[3:SIZES], words[SIZES:]
        if call.status or min(*grid, *block) <= 0:
            return
        limits = (*self._gpu.properties.max_thread_dimensions[:3], self._max_threads[number])
        for which, size, limit in zip(range(3, THREADS + 1), (*block, math.prod(block)), limits, strict=True):
            if size > limit:
                call.fill(status=Failure.LAUNCH_SHAPE, subject=which, value=size)
                return
        with self._lock, _failing_as(f"Cannot launch the kernel {described.symbol}"):
            arguments = list(map(self._argument, values, described.parameters))
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)
            items = [groups * size for groups, size in zip(grid, block, strict=True)]
            cl.enqueue_nd_range_kernel(self._gpu.queue, kernel, items, block)
            if self.status in values:
                self._collect_status(call.site)

    def _collect_status(self, site: Site) -> None:
        """The host cannot watch a buffer, so a kernel that may report an error is waited for."""
        word = np.zeros(1, np.int64)
        self._gpu.download(self.status, word)
        if word[0]:
            site.status[0] = site.status[0] or int(word[0])
            self._gpu.upload(self.status, np.zeros(1, np.int64))


_LAUNCHERS: dict[int, _Launcher] = {}  # By the address of their site.
