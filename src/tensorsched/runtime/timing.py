"""Timing a built function."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime.accelerator import OPEN
from tensorsched.runtime.devices import Device

_FLUSH_BYTES = 256 * 2**20  # More than any L2 cache holds.


def uses_cuda() -> bool:
    """Whether this process has begun to work on a CUDA device."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized()) or any(kind == abi.CUDA for kind, _ in OPEN)


def _on_clock(call: Callable[[], Any], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        for gpu in OPEN.values():
            gpu.wait()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _on_cuda(call: Callable[[], Any], count: int) -> list[float]:
    import cupy
    from cupy.cuda import runtime

    torch = sys.modules.get("torch")
    stream = torch.cuda.current_stream().cuda_stream if torch and torch.cuda.is_available() else 0
    stream, flush = stream or cupy.cuda.get_current_stream().ptr, cupy.cuda.Memory(_FLUSH_BYTES)
    pairs = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(count)]
    for start, end in pairs:
        # The flush also keeps the GPU busy as the call is queued.
        runtime.memsetAsync(flush.ptr, 0, _FLUSH_BYTES, stream)
        runtime.eventRecord(start.ptr, stream)
        call()
        runtime.eventRecord(end.ptr, stream)
    runtime.deviceSynchronize()
    return [cupy.cuda.get_elapsed_time(*pair) for pair in pairs]


def call_times(call: Callable[[], Any], warmup: float, duration: float, is_cuda: bool) -> list[float]:
    """The times of calls that take about `duration` in all, in milliseconds.

    On CUDA each has a cold cache.
    """
    measure = _on_cuda if is_cuda else _on_clock
    estimate = max(min(measure(call, 3)), 0.1 if is_cuda else 1e-3)  # A flush takes that long.
    skipped = int(warmup / estimate)
    return measure(call, skipped + max(int(duration / estimate), 1))[skipped:]


class BenchmarkResult:
    """Seconds for one call: `results` has the average of each repeat, and the rest summarise those."""

    def __init__(self, results: Sequence[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = float(np.mean(results)), float(np.median(results))
        self.min, self.max, self.std = min(results), max(results), float(np.std(results))

    def __repr__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return f"BenchmarkResult({', '.join(f'{name}={getattr(self, name) * 1e3:.4g} ms' for name in names)})"


def time_evaluator(
    function: Callable[..., None], place: Device, number: int, repeat: int, min_repeat_ms: float
) -> Callable[..., BenchmarkResult]:
    if number < 1 or repeat < 1:
        raise TVMError(f"time_evaluator needs number and repeat of 1 or more, not {number} and {repeat}.")

    def seconds_for(calls: int, arguments: Sequence[Any]) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        place.sync()
        return time.perf_counter() - start

    def evaluate(*arguments: Any) -> BenchmarkResult:
        seconds_for(1, arguments)
        calls = number
        results: list[float] = []
        while len(results) < repeat:
            seconds = seconds_for(calls, arguments)
            if seconds * 1e3 >= min_repeat_ms:
                results.append(seconds / calls)
            else:  # Aim past the minimum, so that noise does not make the next repeat fall short too.
                calls = math.ceil(1.2 * calls * min_repeat_ms / (seconds * 1e3))
        return BenchmarkResult(results)

    return evaluate
