"""Python values as the IR holds them."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tensorsched.tir import expr


def convert(value: Any) -> Any:
    """Numbers become immediates, also inside lists, tuples and dictionaries. Anything else stays itself."""
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return expr.convert(value) if isinstance(value, numbers.Number | np.bool_) else value
