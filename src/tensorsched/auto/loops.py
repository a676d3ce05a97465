"""Steps that several kinds of schedule share, each made of public primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar
from tensorsched.tir.reducer import as_tuple

Site = tuple[Stage, IterVar]  # Where a stage can be attached.


def cut(stage: Stage, axis: IterVar, *factors: int, shift_last: bool = False) -> list[Any]:
    """Split an axis into an outer loop and one for each factor, outermost first. A factor of 1 gives None."""
    parts: list[Any] = [axis, *[None] * len(factors)]
    latest, options = 0, {"shift_last": True} if shift_last else {}
    for position, factor in enumerate(factors):
        if factor > 1:
            size = math.prod(factors[position:])
            parts[latest], parts[position + 1] = stage.split(parts[latest], size, **options)
            latest, options = position + 1, {}
    return parts


def by_level(parts: Sequence[Sequence[Any]], count: int) -> list[list[Any]]:
    """From the loops that several axes were cut in, the outermost of each, then the next, and so on."""
    return [[part[level] for part in parts] for level in range(count)]


def present(*levels: Sequence[Any]) -> list[IterVar]:
    return [axis for level in levels for axis in level if axis is not None]


def arrange(stage: Stage, *levels: Sequence[Any]) -> None:
    order = present(*levels)
    if sorted(order, key=stage.position) != order:
        stage.reorder(*order)


def fused(stage: Stage, axes: Sequence[Any]) -> IterVar:
    """One loop for `axes`. For none it is a new outermost loop that runs once."""
    order = present(axes)
    if order:  # Loops of one iteration may have been left among them.
        among = stage.leaf_iter_vars[stage.position(order[0]) : stage.position(order[-1])]
        arrange(stage, [axis for axis in among if axis not in set(order)], order)
    return order[0] if len(order) == 1 else stage.fuse(*order)


def unroll(stage: Stage, *levels: Sequence[Any], lanes: IterVar | None = None) -> None:
    for axis in present(*levels):
        stage.vectorize(axis) if axis is lanes else stage.unroll(axis)


def stage_of(stage: Stage, tensors: Any) -> Stage:
    """The stage of what `cache_write` or `rfactor` has returned."""
    return stage.schedule[as_tuple(tensors)[0]]


def store_in_order(stage: Stage, order: Sequence[int]) -> None:
    """Store the axes of a stage in this order."""
    if list(order) != sorted(order):
        stage.transform_layout(lambda *index: [index[axis] for axis in order])


def moved_last(count: int, axis: int | None) -> list[int]:
    return [each for each in range(count) if each != axis] + ([] if axis is None else [axis])
