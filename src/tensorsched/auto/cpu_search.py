"""The tilings that a group may have on a CPU, ranked by `cpu_model`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorsched.auto.choices import Ranking, Space
from tensorsched.auto.cpu_model import Demand, Layout, Tiling
from tensorsched.auto.flow import SHORT_REDUCTION
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.search import IMPOSSIBLE, Search, Setting, factors


def _may_cut_reduction(layout: Layout) -> bool:
    """Whether a long reduction can be done piece by piece, so that a piece of each operand stays cached."""
    group, anchor, cpu = layout.group, layout.group.anchor, layout.cpu
    if anchor is None or anchor.steps * 4 * cpu.vector_bytes < cpu.second_cache / 4:
        return False
    return anchor.may_regroup and len(group.members) - (anchor is not group.root) == 1


def _packing(layout: Layout, lane_axis: int, operand: Operand) -> list[int]:
    if not (operand.is_cacheable and operand.pattern.dims and set(operand.users).isdisjoint(layout.stored)):
        return [0]
    # Lanes that each follow their own row are more streams than a core can prefetch.
    return (
        [1]
        if abs(operand.pattern.stride(lane_axis, operand.node.strides)) * operand.bytes >= 1024
        else [0, 1]
    )


def options(layout: Layout, lane_axis: int) -> list[list[int]]:
    """The values that each number of a tiling may take."""
    group, rank, extents = layout.group, layout.group.rank, layout.group.tileable_extents
    registers = [
        sorted({*factors(extent, 14), *(min(extent, size) for size in (3, 6, 12))})
        for extent in extents[:rank]
    ]
    registers[lane_axis] = sorted({min(layout.lanes * n, extents[lane_axis]) for n in (1, 2, 3, 4, 6, 8)})
    is_nested = any(map(group.is_inner, group.members.values()))
    for extent in extents[rank:]:
        registers.append(
            factors(extent, 8) if is_nested else sorted({1, extent if extent <= SHORT_REDUCTION else 1})
        )
    tasks = [[2**power for power in range(extent.bit_length() + 1)] for extent in extents[:rank]]
    tasks += [[1] for _ in extents[rank:]]
    if _may_cut_reduction(layout):
        tasks[rank] = factors(group.extents[rank], 4096)
    packs = [_packing(layout, lane_axis, operand) for operand in group.operands]
    return [*registers, *tasks, [1, 2, 4] if layout.stored else [1], *packs]


def tiling_of(group: Group, whole: Setting) -> Tiling:
    """From the axis of the lanes, followed by one of each of its `options`."""
    count, lane_axis, setting = len(group.extents), whole[0], whole[1:]
    # A task is no larger than the tensor.
    sizes = zip(setting[count:], group.extents, setting, strict=False)
    tasks = tuple(min(number, math.ceil(extent / size)) for number, extent, size in sizes)
    return Tiling(lane_axis, setting[:count], tasks, setting[2 * count], setting[2 * count + 1 :])


def _register_tiles(layout: Layout, lane_axis: int, choices: Sequence[Sequence[int]]) -> list[Setting]:
    """The largest tiles that fit the registers. They span only the last few axes."""
    rank = layout.group.rank
    tiles: list[tuple[Setting, int]] = [((), 1)]
    spanned = [axis for axis in range(rank) if len(choices[axis]) > 1][-4:]
    for axis, sizes in enumerate(choices[:rank]):
        unit = layout.lanes if axis == lane_axis else 1
        sizes = sizes if axis in spanned or axis == lane_axis else sizes[:1]
        grown = [((*tile, size), count * math.ceil(size / unit)) for tile, count in tiles for size in sizes]
        tiles = [each for each in grown if each[1] < layout.cpu.registers]
    if layout.group.anchor is None or any(map(layout.group.is_inner, layout.group.members.values())):
        tiles = [each for each in tiles if each[1] <= 8]
    tiles.sort(key=lambda each: -each[1])
    return [
        (*tile, *terms)
        for tile, _ in tiles[:60]
        for terms in itertools.islice(itertools.product(*(each[:2] for each in choices[rank:])), 4)
    ]


def _search(layout: Layout, lane_axis: int) -> Search:
    count = len(layout.group.extents)
    return Search(
        options(layout, lane_axis),
        [range(count), range(count, 2 * count)],
        lambda setting: Demand(layout, tiling_of(layout.group, (lane_axis, *setting))).cycles(),
    )


def _ranked_along(layout: Layout, lane_axis: int) -> Ranking:
    group, rank, count = layout.group, layout.group.rank, len(layout.group.extents)
    search = _search(layout, lane_axis)
    packs = [
        int(lane_axis in each.pattern.axes and (each.is_inner or each.is_invariant))
        for each in group.operands
    ]

    def start(tile: Setting) -> Setting:
        sides = [max((256 if axis == lane_axis else 32) // size, 1) for axis, size in enumerate(tile[:rank])]
        return search.nearest([*tile, *sides, *[1] * (count - rank), 4, *packs])

    # No path of small moves leads from one good register tile to another, so each that fits is tried.
    for tile in sorted(
        _register_tiles(layout, lane_axis, search.options[:count]), key=lambda x: search.cost_of(start(x))
    )[:3]:
        search.climb(start(tile))
    return [(cost, (lane_axis, *setting)) for cost, setting in search.ranked()]


def _lane_axes(layout: Layout) -> list[int]:
    group, extents = layout.group, layout.group.tileable_extents
    *others, last = [axis for axis in range(group.rank) if extents[axis] > 1] or [0]
    is_settled = extents[last] >= 4 * layout.lanes and all(
        abs(each.pattern.stride(last, each.node.strides)) <= 1 for each in group.operands
    )
    return [last, *sorted(others, key=lambda axis: -extents[axis])[: not is_settled]]


def ranked(layout: Layout) -> Ranking:
    """Settings for `tiling_of` with their cycles, the best first."""
    found = (each for axis in _lane_axes(layout) for each in _ranked_along(layout, axis))
    return sorted(found, key=lambda each: each[0])


def space(layout: Layout) -> Space:
    searches = {axis: _search(layout, axis) for axis in _lane_axes(layout)}

    def cost(whole: Setting) -> float:
        search = searches.get(whole[0]) if whole else None
        return search.cost_of(whole[1:]) if search and search.allows(whole[1:]) else IMPOSSIBLE

    def least(whole: Setting) -> Setting:
        """The one setting that stands for all whose tasks reach past the tensor's edge."""
        tasks, start = tiling_of(layout.group, whole).tasks, len(layout.group.extents)
        pairs = zip(tasks, searches[whole[0]].options[start:], strict=False)
        enough = [next(option for option in offered if option >= number) for number, offered in pairs]
        return (*whole[: 1 + start], *enough, *whole[1 + 2 * start :])

    def distinct() -> Ranking:
        return [(cycles, whole) for whole, cycles in {least(x): n for n, x in ranked(layout)}.items()]

    def around(whole: Setting) -> list[Setting]:
        return [least((whole[0], *setting)) for setting in searches[whole[0]].around(whole[1:])]

    return Space(distinct, cost, around)
