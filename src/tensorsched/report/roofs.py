"""What a device can do at best. Each rate is measured once in a process, with a generated kernel."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorsched import abi, te
from tensorsched.auto import autoschedule, cpu_of, gpu_of
from tensorsched.driver import build
from tensorsched.error import TVMError, user_facing
from tensorsched.runtime import devices, ndarray
from tensorsched.runtime.devices import Device
from tensorsched.runtime.timing import call_times
from tensorsched.target import Target
from tensorsched.te.reference import array_shape
from tensorsched.te.schedule import Schedule
from tensorsched.te.tensor import Tensor

_STEPS, _CHAINS = 4096, 12  # Multiply-adds in a chain, and chains enough to hide their latency.
_PRODUCT_SIDE = 4096
_WARM_UP, _DURATION = 10, 200  # Milliseconds: enough to find a quiet moment on a shared machine.


class Roofline(NamedTuple):
    """Rates a second. A multiply-add is one operation."""

    device: str
    bandwidth: float
    operations: float
    tensor_operations: float | None = None


def seconds_of(call: Callable[[], Any], device: Device) -> float:
    """The best time on a CPU, where all else only adds to it, and the median on CUDA, with a cold cache."""
    if device.device_type != abi.CUDA:
        return min(call_times(call, _WARM_UP, _DURATION, False)) / 1e3
    import cupy

    with cupy.cuda.Device(device.device_id):
        return statistics.median(call_times(call, _WARM_UP, _DURATION, True)) / 1e3


def _timed(schedule: Schedule, args: list[Tensor], device: Device, arrays: list[Any]) -> float:
    function = build(schedule, args, _target_of(device))
    return seconds_of(lambda: function(*arrays), device)


def _target_of(device: Device) -> str:
    return {abi.CUDA: "cuda", abi.OPENCL: "opencl"}.get(device.device_type, "llvm")


def _filled(tensor: Tensor, device: Device) -> Any:
    return ndarray.array(np.full(array_shape(tensor, {}), 0.5, str(tensor.dtype)), device)


@functools.cache
def _bandwidth(device: Device) -> float:
    """The better of reading an array that no cache holds, and of adding to it in place."""
    shape, target = (2**16 if device.device_type == abi.CUDA else 2**14, 2**12), _target_of(device)
    X, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), "k")
    sums = te.compute(shape[:1], lambda i: te.sum(X[i, k], k), "sums")
    updated = te.compute(shape, lambda i, j: X[i, j] + 1, "updated")
    x = _filled(X, device)
    read = _timed(autoschedule(sums, target), [X, sums], device, [x, _filled(sums, device)])
    update = _timed(autoschedule(updated, target), [X, updated], device, [x, x])
    return math.prod(shape) * X.dtype.bytes * max(1 / read, 2 / update)


@functools.cache
def _operations(device: Device, dtype: str) -> float:
    """Independent multiply-adds on registers."""
    X, k = te.placeholder((2,), dtype, "X"), te.reduce_axis((0, _STEPS), "k")
    if is_cpu := device.device_type == abi.CPU:
        shape = (64 * cpu_of().cores, _CHAINS, cpu_of().lanes(X.dtype.bytes))
    else:
        shape = (32 * gpu_of(_target_of(device)).multiprocessors, _CHAINS, 256)
    horner = te.comm_reducer(lambda state, x: state * x + x, lambda dtype: te.const(0, dtype))
    Y = te.compute(shape, lambda t, r, l: horner(X[0], k, init=(t + r + l).astype(dtype)), "Y")
    s = te.create_schedule(Y.op)
    held = s[s.cache_write(Y, "local")]
    task, chain, lane = Y.op.axis
    outer, inner = held.split(k, 8)
    held.reorder(outer, inner, *held.op.axis)
    for stage, axis in ((s[Y], chain), (held, inner), (held, held.op.axis[1])):
        stage.unroll(axis)
    if is_cpu:
        s[Y].parallel(task)
        s[Y].vectorize(lane)
        held.vectorize(held.op.axis[2])
    else:
        s[Y].reorder(lane, chain)
        s[Y].bind(task, te.thread_axis("blockIdx.x"))
        s[Y].bind(lane, te.thread_axis("threadIdx.x"))
    held.compute_at(s[Y], task if is_cpu else lane)
    return math.prod(shape) * _STEPS / _timed(s, [X, Y], device, [_filled(X, device), _filled(Y, device)])


@functools.cache
def _tensor_operations(device: Device) -> float:
    """A large float16 product."""
    shape, k = (_PRODUCT_SIDE, _PRODUCT_SIDE), te.reduce_axis((0, _PRODUCT_SIDE), "k")
    A, B = (te.placeholder(shape, "float16", name) for name in "AB")
    C = te.compute(shape, lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), k), "C")
    args = [A, B, C.astype("float16")]
    arrays = [_filled(each, device) for each in args]
    return _PRODUCT_SIDE**3 / _timed(autoschedule(args, "cuda"), args, device, arrays)


@user_facing
def roofline(
    device: str | Target | Device = "cpu", dtype: str = "float32", factor_bytes: int = 0
) -> Roofline:
    """The rates of a device, with arithmetic in float32 or float64.

    With `factor_bytes` it has that of tensor cores too, which halves each time that the factors double.
    """
    place = devices.device(device)
    if dtype not in ("float32", "float64"):
        raise TVMError(f"A roofline is measured in float32 or float64, not in {dtype}.")
    if not place.exist:
        raise TVMError(f"This machine has no {place} to measure.")
    if factor_bytes and place.device_type != abi.CUDA:
        raise TVMError(f"{place} has no tensor cores.")
    products = _tensor_operations(place) * 2 / factor_bytes if factor_bytes else None
    return Roofline(place.device_name, _bandwidth(place), _operations(place, dtype), products)
