"""Random inputs for a graph at its full size."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorsched.te.reference import converted, to_stored
from tensorsched.tir.dtype import DataType

_PERIOD = 1_000_003  # Drawing more would take long. It is prime, so that no row or tile repeats another.


class Variety(NamedTuple):
    is_signed: bool  # Of floats.
    integers: int  # They are less than this.


# A logarithm needs a positive number, and an index must be in range. The first that suits the graph is used.
VARIETIES = [Variety(is_signed, integers) for integers in (100, 2, 1) for is_signed in (True, False)]


def sample(shape: tuple[int, ...], dtype: DataType, variety: Variety, seed: int) -> np.ndarray:
    random, count = np.random.default_rng(seed), min(math.prod(shape), _PERIOD)
    if dtype.is_float:  # None is near zero, so that every term of a sum shows in it.
        values = random.uniform(0.25, 1, count) * random.choice([-1 if variety.is_signed else 1, 1], count)
    else:
        values = random.integers(0, 2 if dtype.is_bool else variety.integers, count)
    return np.resize(to_stored(converted(values, dtype.scalar), dtype.scalar), shape)
