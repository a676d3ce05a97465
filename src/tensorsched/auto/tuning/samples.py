"""The inputs of a call that is made up in order to be timed."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorsched.runtime import ndarray
from tensorsched.te.reference.sampling import draw
from tensorsched.tir.dtype import DataType

_PERIOD = 1_000_003  # Drawing more would take long. It is prime, so that no row or tile repeats another.


class Variety(NamedTuple):
    signs: tuple[int, ...]  # Of floats.
    integers: int  # They are less than this.


# A logarithm needs a positive number, and an index must be in range. The first that suits the graph is used.
VARIETIES = [Variety(signs, integers) for integers in (100, 2, 1) for signs in ((-1, 1), (1,))]


def view_of(array: Any) -> ndarray.NDArray:
    """PyTorch shares a tensor that requires a gradient only once it is detached."""
    return ndarray.from_dlpack(array.detach() if hasattr(array, "detach") else array)


def sample(shape: tuple[int, ...], dtype: DataType, variety: Variety, seed: int) -> np.ndarray:
    random, count = np.random.default_rng(seed), min(math.prod(shape), _PERIOD)
    integers = range(2 if dtype.is_bool else variety.integers)
    return np.resize(draw([count], dtype.scalar, random, variety.signs, integers), shape)
