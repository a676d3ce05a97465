"""What the CUDA and OpenCL runtimes have in common."""

from __future__ import annotations

import importlib
import importlib.util
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime.native.records import Site

_MAX_ABANDONED = 32


class Platform(NamedTuple):
    name: str
    title: str
    package: str
    remedy: str

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    @property
    def module(self) -> Any:
        """It has `device_count()` and `open_device(device_id)`."""
        return importlib.import_module(f"tensorsched.runtime.{self.name}_device")

    def missing(self, what: str) -> TVMError:
        return TVMError(f"Running {self.title} code needs {what}. {self.remedy}")


PLATFORMS = {
    abi.CUDA: Platform(
        "cuda",
        "CUDA",
        "cupy",
        'Install the driver from NVIDIA, and the rest from the tensorsched checkout: pip install ".[cuda13]" '
        '(or ".[cuda12]").',
    ),
    abi.OPENCL: Platform(
        "opencl", "OpenCL", "pyopencl", 'Install it from the tensorsched checkout: pip install ".[opencl]".'
    ),
}


class Properties(NamedTuple):
    device_name: str
    compute_version: str
    max_threads_per_block: int
    max_thread_dimensions: tuple[int, ...]
    max_shared_memory_per_block: int
    warp_size: int
    multi_processor_count: int


class Kernels:
    """The device code of one function. It can be shown with no device, and is loaded when first called."""

    def __init__(self, program: abi.Program) -> None:
        assert program.device is not None
        self.program, self.code = program, program.device
        self.type_key = self.code.language
        self.binaries: dict[str, bytes] = {}  # By architecture.

    def compile_ahead(self, required: bool = False) -> None:
        """Do whatever compiling needs no device, if the compiler is installed. OpenCL has none to do."""

    def get_source(self, fmt: str = "") -> str:
        if fmt not in ("", "cl", "cu", self.type_key):
            raise TVMError(
                f"This {self.type_key} code has no {fmt!r} form. Call get_source() for its source."
            )
        return self.code.source


class Resident(NamedTuple):
    """A function that is loaded on a device. It outlives its module until the device has finished with it."""

    site: Site
    program: abi.Program
    owner: weakref.ref[Any]
    unload: Callable[[], object]


class Gpu(ABC):
    """An open device."""

    properties: Properties

    def __init__(self) -> None:
        self._residents: list[Resident] = []
        self._lock = threading.RLock()

    @abstractmethod
    def allocate(self, size: int) -> tuple[int, object]:
        """An address, and the object whose lifetime the memory shares."""

    @abstractmethod
    def upload(self, address: int, source: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, address: int, destination: np.ndarray) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Return once all the device's work is done."""

    @abstractmethod
    def _load(self, kernels: Any) -> tuple[Site, Callable[[], object]]: ...

    def check_shared_memory(self, kernel: abi.Kernel, size: int) -> None:
        if size > (limit := self.properties.max_shared_memory_per_block):
            raise TVMError(
                f"The kernel {kernel.symbol} needs {size} bytes of shared memory, but "
                f"{self.properties.device_name} gives a block {limit}. Use smaller tiles."
            )

    def load(self, kernels: Kernels) -> Resident:
        site, unload = self._load(kernels)
        resident = Resident(site, kernels.program, weakref.ref(kernels), unload)
        with self._lock:
            self._residents.append(resident)
        return resident

    def synchronize(self) -> None:
        """Wait for the device, and raise the first error that a kernel has reported."""
        with self._lock:  # Or another thread might unload a status that is being read.
            self._settle()
            for resident in self._residents:
                self.raise_reported(resident)

    def raise_reported(self, resident: Resident) -> None:
        if status := resident.site.status[0]:
            self.wait()  # Or a kernel that is still running would report it again.
            resident.site.status[0] = 0
            message = resident.program.messages[status - 1]
            raise TVMError(f"An earlier call of {resident.program.name} failed on the device: {message}")

    def tidy(self) -> None:
        """Unload dropped functions once there are many, for programs that never synchronize."""
        if sum(resident.owner() is None for resident in self._residents) >= _MAX_ABANDONED:
            self._settle()

    def _settle(self) -> None:
        with self._lock:
            abandoned = [resident for resident in self._residents if resident.owner() is None]
            self.wait()
            for resident in abandoned:
                if not resident.site.status[0]:
                    self._residents = [each for each in self._residents if each is not resident]
                    resident.unload()


_opening = threading.RLock()
OPEN: dict[tuple[int, int], Gpu] = {}


def open_gpu(device_type: int, device_id: int) -> Gpu:
    """The device, or an error that says what is missing."""
    with _opening:
        if (device_type, device_id) not in OPEN:
            OPEN[device_type, device_id] = PLATFORMS[device_type].module.open_device(device_id)
        return OPEN[device_type, device_id]
