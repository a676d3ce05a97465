"""Timing a built function."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.error import TVMError
from tensorsched.runtime.devices import Device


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
