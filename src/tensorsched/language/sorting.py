"""Sorting along an axis, with a bitonic network."""

from __future__ import annotations

import operator
from typing import Any

from tensorsched.language.arithmetic import where
from tensorsched.language.core import checked_axis, kept, method, positions
from tensorsched.language.shapes import along


def _merged(x: Any, axis: int, length: int, descending: bool) -> Any:
    """Sort each bitonic run of `length`. Runs go up and down in turn, so that each pair is bitonic again."""
    index = positions(x.shape, axis)
    for distance in (length >> step for step in range(1, length.bit_length())):
        x = kept(x)
        other = along(x, axis, x.shape[axis], lambda at, distance=distance: at ^ distance)
        takes_greater = ((index & distance) != 0) ^ ((index & length) != 0) ^ bool(descending)
        low, high = where(takes_greater, x, other), where(takes_greater, other, x)
        x = where((low < high) | ((high != high) & (low == low)), other, x)  # A NaN is the greatest.
    return x


@method
def bitonic_merge(x: Any, dim: Any = None, descending: bool = False) -> Any:
    axis = checked_axis(-1 if dim is None else dim, len(x.shape))
    return _merged(x, axis, x.shape[axis], descending)


@method
def sort(x: Any, dim: Any = None, descending: bool = False) -> Any:
    axis = checked_axis(-1 if dim is None else dim, len(x.shape))
    for step in range(1, x.shape[axis].bit_length()):
        x = _merged(x, axis, 1 << step, descending)
    return x


@method
def topk(x: Any, k: Any, dim: Any = None, descending: bool = True) -> Any:
    """The `k` greatest, from the greatest down."""
    axis = checked_axis(-1 if dim is None else dim, len(x.shape))
    if operator.index(k) > x.shape[axis]:
        raise ValueError(f"topk cannot take {k} of {x.shape[axis]} elements.")
    return along(sort(x, axis, descending), axis, operator.index(k), lambda index: index)
