"""Running built functions: arrays, devices, argument binding, launches, threads and stored libraries."""

from tensorsched.paths import lazy_names
from tensorsched.runtime import ndarray
from tensorsched.runtime.conversion import convert
from tensorsched.runtime.devices import Device, cl, context, cpu, cuda, device, enabled, gpu, opencl
from tensorsched.runtime.module import Module, load_module
from tensorsched.runtime.ndarray import NDArray
from tensorsched.runtime.registry import get_global_func, register_func
from tensorsched.tir.dtype import DataType

__getattr__, __dir__ = lazy_names(__name__)
