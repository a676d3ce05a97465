"""Random elements for testing a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsched.te.reference.elements import Array, converted, to_stored
from tensorsched.tir.dtype import DataType


def draw(
    shape: Sequence[int], dtype: DataType, random: np.random.Generator, signs: Sequence[int], integers: range
) -> Array:
    """Floats of the given signs, or else integers. No float is near zero, so every term of a sum shows."""
    values = (
        random.uniform(0.25, 1, shape) * random.choice(signs, shape)
        if dtype.is_float
        else random.integers(integers.start, integers.stop, shape)
    )
    return to_stored(converted(np.asarray(values), dtype), dtype)
