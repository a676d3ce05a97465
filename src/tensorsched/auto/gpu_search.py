"""The tilings that a group may have on a GPU, ranked by `gpu_model`."""

from __future__ import annotations

from tensorsched.auto.gpu_model import Demand
from tensorsched.auto.gpu_routes import Block, Tiling
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.hardware import Gpu
from tensorsched.auto.search import Search, Setting, factors


def _sharing(group: Group, operand: Operand) -> list[int]:
    if not (operand.is_cacheable and operand.pattern.dims):
        return [0]
    # A loop cannot afford to wait for memory in each step, unless it goes over the same elements again.
    is_renewed = operand.node.is_operand or (group.anchor is not None and max(group.anchor.reduce_shape) > 16)
    return [1] if operand.is_inner and is_renewed else [0, 1]


def options(group: Group) -> list[list[int]]:
    """The values that each number of a tiling may take."""
    extents = group.tileable_extents
    # A longer run for each thread would spread a warp's stores thinly over many lines.
    longest = [4 if axis == group.last and extent > 9 else 16 for axis, extent in enumerate(extents)]
    patterns = [*group.members.values(), *(operand.pattern for operand in group.operands)]
    has_halo = any(pattern.has_halo and group.last in pattern.axes for pattern in patterns)
    return [
        *map(factors, extents, longest),
        *(factors(extent, 256) for extent in extents),
        [1, 2, 4] if group.anchor and group.last is not None and not has_halo else [1],
        *(_sharing(group, operand) for operand in group.operands),
    ]


def ranked(group: Group, gpu: Gpu) -> list[tuple[float, Tiling]]:
    """Tilings with their cycles, the best first."""
    count, extents = len(group.extents), group.tileable_extents

    def tiling(setting: Setting) -> Tiling:
        return Tiling(
            setting[:count], setting[count : 2 * count], setting[2 * count], setting[2 * count + 1 :]
        )

    trades = [[*range(count), 2 * count], range(count, 2 * count)]
    trades += [[axis, count + axis] for axis in range(count)]
    search = Search(options(group), trades, lambda each: Demand(Block(group, tiling(each))).cycles(gpu))
    large = sorted((axis for axis in range(group.rank) if extents[axis] > 9), reverse=True)[:2]
    for is_shared, registers, threads in ((0, (4, 2), (32, 4)), (1, (4, 8), (8, 16)), (1, (1, 4), (32, 8))):
        tile = [extent if extent <= 9 and registers[0] == 1 else 1 for extent in extents]
        lanes = [1] * count
        for axis, size, number in zip(large, registers, threads, strict=False):
            tile[axis], lanes[axis] = size, number if len(large) > 1 else 128
        if count > group.rank:
            lanes[-1] = 16 if is_shared else 1
        search.climb([*tile, *lanes, registers[1] // 2, *[is_shared] * len(group.operands)])
    return [(cost, tiling(setting)) for cost, setting in search.ranked()]
