"""The tilings that a group may have on a GPU, ranked by `gpu_model`."""

from __future__ import annotations

import math

from tensorsched.auto.choices import Ranking, Space
from tensorsched.auto.gpu_model import Demand
from tensorsched.auto.gpu_routes import Block, Tiling
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.hardware import Gpu
from tensorsched.auto.search import IMPOSSIBLE, Search, Setting, factors

# Where the search starts: whether operands are shared, registers and threads along the last two long axes,
# virtual threads, and whether one thread covers the short axes.
_STARTS = (
    (0, (1, 1), (32, 4), 1, False),
    (0, (4, 4), (32, 4), 1, True),
    (1, (4, 8), (8, 16), 4, False),
    (1, (1, 4), (32, 8), 2, True),
)


def _sharing(group: Group, operand: Operand) -> list[int]:
    if not (operand.is_cacheable and operand.pattern.dims):
        return [0]
    # A loop cannot afford to wait for memory in each step, unless it goes over the same elements again.
    is_renewed = operand.node.is_operand or (group.anchor is not None and max(group.anchor.reduce_shape) > 16)
    return [1] if operand.is_inner and is_renewed else [0, 1]


def options(group: Group) -> list[list[int]]:
    """The values that each number of a tiling may take."""
    extents = group.tileable_extents
    registers = [factors(extent, 16) for extent in extents]
    for axis, extent in enumerate(extents[: group.rank]):
        if group.anchor and extent > 256:  # The last block is shifted, so a tile need not divide the axis.
            registers[axis] = [1, 2, 4, 8, 16]
        if axis == group.last and extent > 9:  # A longer run would spread a warp's stores over many lines.
            registers[axis] = [size for size in registers[axis] if size <= 4]
    patterns = [*group.members.values(), *(operand.pattern for operand in group.operands)]
    has_halo = any(pattern.has_halo and group.last in pattern.axes for pattern in patterns)
    return [
        *registers,
        *(factors(extent, 256) for extent in extents),
        [1, 2, 4] if group.anchor and group.last is not None and not has_halo else [1],
        *(_sharing(group, operand) for operand in group.operands),
    ]


def tiling_of(group: Group, setting: Setting) -> Tiling:
    count = len(group.extents)
    return Tiling(setting[:count], setting[count : 2 * count], setting[2 * count], setting[2 * count + 1 :])


def _search(group: Group, gpu: Gpu) -> Search:
    count = len(group.extents)
    trades = [[*range(count), 2 * count], range(count, 2 * count)]
    trades += [[axis, count + axis] for axis in range(count)]
    return Search(options(group), trades, lambda x: Demand(Block(group, tiling_of(group, x))).cycles(gpu))


def ranked(group: Group, gpu: Gpu) -> Ranking:
    """Settings for `tiling_of` with their cycles, the best first."""
    count, extents, search = len(group.extents), group.tileable_extents, _search(group, gpu)
    large = sorted((axis for axis in range(group.rank) if extents[axis] > 9), reverse=True)[:2]
    for is_shared, registers, threads, repeats, holds_short_axes in _STARTS:
        short = [extent if extent <= 9 else 1 for extent in extents]
        tile, lanes = (short, [1] * count) if holds_short_axes else ([1] * count, short)
        room = max(128 // math.prod(lanes[: group.rank]), 1)
        for axis, size, number in zip(large, registers, threads, strict=False):
            tile[axis], lanes[axis] = size, min(number, room) if len(large) > 1 else room
        if count > group.rank:
            lanes[-1] = 16 if is_shared else 1
        search.climb([*tile, *lanes, repeats, *[is_shared] * len(group.operands)])
    return search.ranked()


def space(group: Group, gpu: Gpu) -> Space:
    search = _search(group, gpu)
    return Space(
        lambda: ranked(group, gpu),
        lambda setting: search.cost_of(setting) if search.allows(setting) else IMPOSSIBLE,
        search.around,
    )
