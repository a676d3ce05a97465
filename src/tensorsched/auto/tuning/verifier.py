"""Comparing an output with its right values on the device, where that takes no longer than most kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorsched import te, tir
from tensorsched.auto.hardware import hardware_of
from tensorsched.auto.scheduler import write_schedule
from tensorsched.driver import build
from tensorsched.error import TVMError
from tensorsched.runtime import Module, ndarray
from tensorsched.runtime.ndarray import NDArray
from tensorsched.target import Target
from tensorsched.te.reference import from_stored

_NEAR_TIES = 1e-4  # The share of integers that rounding may change, if floats lead to them as in an argmin.
_SAMPLED = 2**16


def _flat(array: NDArray) -> NDArray:
    count = math.prod(array.shape) * array.dtype.lanes
    return NDArray(array.address, (count,), array.dtype.scalar, array.device, array)


def usual_size(array: NDArray) -> tuple[float, bool]:
    """The mean magnitude of a sample of its finite elements, and whether any of the sample is NaN."""
    stored = array.numpy().reshape(-1)
    values = from_stored(stored[:: stored.size // _SAMPLED | 1], array.dtype.scalar).astype("float64")
    finite = np.abs(values[np.isfinite(values)])
    return float(np.sum(finite / max(finite.size, 1))), bool(np.isnan(values).any())


def _built(args: list[Any], target: Target) -> Module:
    return build(write_schedule(args[-1:], hardware_of(target), {}), args, target)


class Verifier:
    def __init__(
        self, name: str, output: NDArray, wanted: NDArray, size: float, tolerance: float, target: Target
    ) -> None:
        """A float may differ by `tolerance` times the sum of its own magnitude and `size`."""
        self.name, self.output, self.wanted = name, _flat(output), _flat(wanted)
        (count,), dtype = self.wanted.shape, self.wanted.dtype
        got, right = (te.placeholder((count,), dtype) for _ in range(2))
        wide = "float64" if dtype.bits == 64 else "float32"

        def is_right(i: Any) -> Any:
            if not dtype.is_float:
                return got[i] == right[i]
            a, b = got[i].astype(wide), right[i].astype(wide)
            share, floor = tir.const(tolerance, wide), tir.const(tolerance * size, wide)
            return tir.any(
                a == b, tir.all(te.isnan(a), te.isnan(b)), te.abs(a - b) - share * te.abs(b) <= floor
            )

        def junk(i: Any) -> Any:
            if not dtype.is_float:
                return tir.Not(right[i]) if dtype.is_bool else ~right[i]
            return tir.Select(te.isnan(right[i].astype(wide)), 1.0, math.nan).astype(dtype)

        k = te.reduce_axis((0, count))
        errors = te.compute((1,), lambda _: te.sum(tir.Not(is_right(k)).astype("int64"), axis=k))
        self._count = _built([got, right, errors], target)
        self._spoil = _built([right, te.compute((count,), junk)], target)
        self._errors = ndarray.empty((1,), "int64", output.device)
        self._allowed = int(count * _NEAR_TIES) if tolerance and not dtype.is_float else 0

    def spoil(self) -> None:
        """Make every element wrong, so that one which is never written shows."""
        self._spoil(self.wanted, self.output)

    def verify(self) -> None:
        self._count(self.output, self.wanted, self._errors)
        if (errors := int(self._errors.numpy()[0])) > self._allowed:
            count = self.wanted.shape[0]
            raise TVMError(f"{errors} of the {count} elements of {self.name} differ from the untuned values.")
