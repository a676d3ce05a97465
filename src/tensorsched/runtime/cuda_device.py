"""A CUDA device: its memory, and loading kernels onto it. Launches are native, in `native.launch`."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime.accelerator import PLATFORMS, Gpu, Properties
from tensorsched.runtime.cuda_driver import Driver, find_driver
from tensorsched.runtime.native.launch import CudaKernel, CudaSite
from tensorsched.runtime.native.records import Site
from tensorsched.runtime.native.words import Words, words_of
from tensorsched.runtime.nvrtc import CudaKernels

# The driver's numbers for attributes of devices,
_MAX_THREADS, _MAX_BLOCK, _MAX_GRID, _WARP_SIZE = 1, (2, 3, 4), (5, 6, 7), 10
_MULTIPROCESSORS, _MAJOR, _MINOR, _MAX_SHARED_BYTES = 16, 75, 76, 97
# of kernels,
_KERNEL_MAX_THREADS, _KERNEL_SHARED_BYTES, _KERNEL_DYNAMIC_BYTES = 0, 1, 8
# and of memory and streams.
_RELEASE_THRESHOLD, _PORTABLE_AND_MAPPED, _RELAXED_CAPTURE, _PINNED, _ON_DEVICE = 4, 3, 2, 1, 1
_KEPT_FRACTION = 8  # The scratch pool keeps up to an eighth of the device's memory between calls.


def device_count() -> int:
    driver = find_driver()
    return 0 if isinstance(driver, str) else driver.get("cuDeviceGetCount")


def open_device(device_id: int) -> CudaGpu:
    driver = find_driver()
    if isinstance(driver, str):
        raise PLATFORMS[abi.CUDA].missing(f"an NVIDIA GPU and its driver, but {driver}")
    if not 0 <= device_id < device_count():
        raise TVMError(f"There is no cuda({device_id}): this machine has {device_count()} CUDA devices.")
    return CudaGpu(driver, device_id)


def explain(code: int) -> str:
    driver = find_driver()
    return driver if isinstance(driver, str) else driver.explain(code)


class CudaGpu(Gpu):
    """It uses the device's primary context, as PyTorch and CuPy do."""

    def __init__(self, driver: Driver, device_id: int) -> None:
        super().__init__()
        self._driver, self._id = driver, device_id
        handle = driver.get("cuDeviceGet", device_id)
        self._context = driver.get("cuDevicePrimaryCtxRetain", handle)

        def attribute(number: int) -> int:
            return driver.get("cuDeviceGetAttribute", number, handle)

        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        self._capability = attribute(_MAJOR) * 10 + attribute(_MINOR)
        self._limits = words_of([attribute(number) for number in (*_MAX_GRID, *_MAX_BLOCK)])
        self.properties = Properties(
            name.value.decode(),
            f"{attribute(_MAJOR)}.{attribute(_MINOR)}",
            attribute(_MAX_THREADS),
            tuple(map(attribute, _MAX_BLOCK)),
            *map(attribute, (_MAX_SHARED_BYTES, _WARP_SIZE, _MULTIPROCESSORS)),
        )
        self._pool = ctypes.c_int64()
        with self._current():
            # A device without pools still runs every function that needs no scratch memory.
            pool_properties = struct.pack("4i72x", _PINNED, 0, _ON_DEVICE, device_id)
            if not driver.attempt("cuMemPoolCreate", ctypes.byref(self._pool), pool_properties):
                kept = words_of([driver.get("cuDeviceTotalMem_v2", handle) // _KEPT_FRACTION])
                driver.call("cuMemPoolSetAttribute", self._pool, _RELEASE_THRESHOLD, kept)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Use this device on this thread, without disturbing a graph capture that may be under way."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._driver.call("cuCtxPushCurrent_v2", self._context)
        self._driver.attempt("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self._driver.attempt("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            self._driver.attempt("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_int64()))

    def _free(self, function: str, handle: int) -> None:
        # After a kernel has crashed, or in a forked child, nothing can be freed and nobody can be told.
        with contextlib.suppress(TVMError), self._current():
            self._driver.call(function, handle)

    def allocate(self, size: int) -> tuple[int, object]:
        address = ctypes.c_int64()
        with self._current():
            if code := self._driver.attempt("cuMemAlloc_v2", ctypes.byref(address), size):
                raise TVMError(f"Cannot allocate {size} bytes on cuda({self._id}): {explain(code)}.")
        weakref.finalize(address, self._free, "cuMemFree_v2", address.value).atexit = False
        return address.value, address

    def upload(self, address: int, source: np.ndarray) -> None:
        with self._current():
            self._driver.call("cuMemcpyHtoD_v2", address, source.ctypes.data, source.nbytes)
        self.wait()  # The copy may only have been staged, and other streams would not wait for it.

    def download(self, address: int, destination: np.ndarray) -> None:
        with self._current():
            self._driver.call("cuMemcpyDtoH_v2", destination.ctypes.data, address, destination.nbytes)

    def wait(self) -> None:
        with self._current():
            self._driver.call("cuCtxSynchronize")

    def _load(self, kernels: CudaKernels) -> tuple[Site, Callable[[], object]]:
        driver, image = self._driver, kernels.image_for(self._capability)
        with self._current(), contextlib.ExitStack() as undo:
            module = driver.get("cuModuleLoadData", image) if image else 0
            if module:
                undo.callback(self._free, "cuModuleUnload", module)
            table = CudaKernel.of([self._kernel(module, kernel) for kernel in kernels.code.kernels])
            status, device_status = Words.allocate(), 0
            if kernels.program.messages:  # In host memory, a call can look at it without waiting.
                status = Words(driver.get("cuMemHostAlloc", Words.SIZE, _PORTABLE_AND_MAPPED))
                undo.callback(self._free, "cuMemFreeHost", status)
                status[0] = 0
                device_status = driver.get("cuMemHostGetDevicePointer_v2", status, 0)
            site = CudaSite.new(
                device_id=self._id,
                status=status,
                device_status=device_status,
                context=self._context,
                memory_pool=self._pool.value,
                kernels=table,
                limits=self._limits,
                **driver.services,
            )
            return site, undo.pop_all().close

    def _kernel(self, module: int, kernel: abi.Kernel) -> dict[str, int]:
        driver = self._driver
        function = driver.get("cuModuleGetFunction", module, kernel.symbol.encode())
        if kernel.dynamic_shared_bytes:
            shared = kernel.dynamic_shared_bytes + driver.get(
                "cuFuncGetAttribute", _KERNEL_SHARED_BYTES, function
            )
            self.check_shared_memory(kernel, shared)
            driver.call("cuFuncSetAttribute", function, _KERNEL_DYNAMIC_BYTES, kernel.dynamic_shared_bytes)
        return {
            "function": function,
            "shared_bytes": kernel.dynamic_shared_bytes,
            "max_threads": driver.get("cuFuncGetAttribute", _KERNEL_MAX_THREADS, function),
            "parameter_count": len(kernel.parameters),
            "is_float32": words_of([dtype == "float32" for dtype in kernel.parameters]),
            "is_tensor_map": words_of([dtype == abi.TENSOR_MAP for dtype in kernel.parameters]),
        }
