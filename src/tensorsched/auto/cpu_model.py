"""How long a tiling of a group takes on a CPU, in cycles.

A core starts two vector operations and two loads in a cycle, and an operation's result takes four. A task's
working set should stay in the core's second cache; what comes from further away comes slowly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsched.auto.flow import SHORT_REDUCTION, Node
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.hardware import Cpu
from tensorsched.auto.patterns import Pattern, run_length
from tensorsched.auto.search import Search, Setting, blend, factors

_LATENCY = 4
_LINE, _PAGE, _WAYS = 64, 4096, 6
LONGEST_UNROLLED = 9  # Steps of a nested reduction.
_MOST_UNROLLED = 400  # Vector operations in a loop.
W = dict(shifted=0.9, gather=1, far=1.5, near=32, mem=10, run=256, spill=1.6, tile=15, task=60, fill=1.5, trans=1.0, crowd=8, at=0.65, overlap=0.1, tail=0.25, loop=0.4, row=3, big=0.15, alias=1.0, store=1.5, l1=1.2,sl=1.4,ways=0.3,lat=3,scatter=3,near2=100)


class Tiling(NamedTuple):
    """`registers` and `tasks` have an entry for each axis of the group."""

    lane_axis: int
    registers: Sequence[int]
    tasks: Sequence[int]  # The register tiles of a task. Along a reduction, the pieces that it is cut in.
    rows: int  # How many rows of a stored member are computed together.
    packed: Sequence[int]  # For each operand, whether a task first copies its part to a buffer of its own.


class Layout:
    """What all tilings of a group on one CPU have in common."""

    def __init__(self, group: Group, cpu: Cpu) -> None:
        self.group, self.cpu = group, cpu
        self.lanes = cpu.lanes(max(node.bytes for node in group.members))
        # These are computed for a whole task at once, because neighbouring register tiles share them.
        self.stored: list[Node] = []
        large = {axis for axis in range(group.rank) if group.extents[axis] > 8}
        for node, pattern in group.members.items():
            is_wide = pattern.count([1] * len(group.extents)) > 8
            is_shared = pattern.has_halo or pattern.blur or not large <= pattern.axes or is_wide
            is_early = is_shared or not node.consumers.keys().isdisjoint(self.stored)
            if is_early and node is not group.root and not group.in_loop(node):
                self.stored.append(node)

    def task_tile(self, tiling: Tiling) -> list[int]:
        rank, extents = self.group.rank, self.group.extents
        spatial = [a * b for a, b in zip(tiling.registers[:rank], tiling.tasks, strict=False)]
        return spatial + [math.ceil(a / b) for a, b in zip(extents[rank:], tiling.tasks[rank:], strict=True)]

    def vectors(self, pattern: Pattern, tile: Sequence[int], lane_axis: int) -> int:
        """The registers that hold what a tile touches: a vector for each shifted run, or else scalars."""
        if lane_axis not in pattern.axes:
            return pattern.count(tile)
        across = [1 if axis == lane_axis else size for axis, size in enumerate(tile)]
        return pattern.count(across) * math.ceil(tile[lane_axis] / self.lanes)


class Demand:
    """What a tiling asks of a core. Arithmetic and loads are in cycles."""

    def __init__(self, layout: Layout, tiling: Tiling) -> None:
        self.layout, self.tiling, self.group, self.cpu = layout, tiling, layout.group, layout.cpu
        self.task, rank = layout.task_tile(tiling), layout.group.rank
        self.terms = math.prod(tiling.registers[rank:])
        pairs = zip(self.task[rank:], tiling.registers[rank:], strict=True)
        self.steps = math.prod(math.ceil(extent / terms) for extent, terms in pairs)
        # For the rest of a tile, and for one step of the anchor's loop.
        self.arithmetic, self.loads = [4.0, 0.0], [0.0, 0.0]
        self.filling, self.working, self.far = 0.0, 0.0, 0.0  # Of a task: cycles, and bytes twice.
        self.code = 0.0  # Vector operations in the text of the innermost loop.
        self.streamed = 0.0  # Bytes that a tile reads from the second cache.
        self.registers = 1 + self._compute()
        self.registers += self._operand_registers()
        for operand, is_packed in zip(self.group.operands, tiling.packed, strict=True):
            self._load(operand, is_packed)
        self._store()

    def _vectors(self, pattern: Pattern) -> int:
        return self.layout.vectors(pattern, self.tiling.registers, self.tiling.lane_axis)

    def _compute(self) -> int:
        """Count the members. Returns the registers that they take."""
        group, kept, passing = self.group, 0, 0
        for node, pattern in group.members.items():
            vectors = self._vectors(pattern)
            if node in self.layout.stored:
                self._fill(node, pattern)
                if readers := node.consumers.keys() - self.layout.stored:
                    self.loads[any(map(group.in_loop, readers))] += vectors * W["sl"]
                continue
            repeats = self.terms if node is group.anchor else node.steps
            work = vectors * node.operations / 2
            is_rolled = node is not group.anchor and node.steps > LONGEST_UNROLLED
            self.arithmetic[group.in_loop(node)] += repeats * (blend(work, _LATENCY) if is_rolled else work)
            if group.in_loop(node) or group.anchor is None:
                self.code += 2 * work * (1 if is_rolled else repeats)
            if node is group.anchor:
                kept = vectors * len(node.op.outputs)
            elif node.is_reduction:
                passing = max(passing, vectors * len(node.op.outputs))
        return kept + passing

    def _fill(self, node: Node, pattern: Pattern) -> None:
        extents, rows = pattern.extents(self.task) or [1], self.tiling.rows
        vectors = math.prod(extents[:-1]) * (math.ceil(extents[-1] / self.layout.lanes) + W["row"] / rows)
        loads = len(node.reads) * node.steps * W["sl"] * (1 + 1 / rows) / 2  # Rows share some.
        self.filling += vectors * blend(node.operations * node.steps / 2, loads, W["store"])
        self.working += math.prod(extents) * node.bytes

    def _load_cycles(self, operand: Operand, is_packed: bool) -> float:
        pattern, axis, lanes = operand.pattern, self.tiling.lane_axis, self.layout.lanes
        stride = abs(pattern.stride(axis, operand.node.strides))
        is_shifted = stride and (pattern.has_halo or (not is_packed and operand.alignment % lanes))
        cycles = W["shifted"] if is_shifted else 0.5
        if is_packed:
            return cycles
        if stride not in (0, 1):
            cycles = lanes * W["gather"] if stride > 4 or stride < 1 else stride
        inner = range(self.group.rank, len(self.group.extents))
        step = min(filter(None, (abs(pattern.stride(each, operand.node.strides)) for each in inner)), default=0)
        # Each step of the loop lands on a new page, and in the same few sets of the cache.
        is_far = step * operand.bytes >= _PAGE / 8
        return cycles * (1 + W["far"] * is_far) + operand.operations * 0.7

    def _load(self, operand: Operand, is_packed: int) -> None:
        pattern, tiling, rank = operand.pattern, self.tiling, self.group.rank
        extents, in_loop = pattern.extents(self.task), operand.is_inner or operand.is_invariant
        size, run = math.prod(extents) * operand.bytes, run_length(extents, operand.node)
        self.far += size * (1 + W["run"] / (run * operand.bytes))
        if not set(operand.users).issubset(self.layout.stored):
            self.loads[in_loop] += self._vectors(pattern) * self._load_cycles(operand, bool(is_packed))
        stride = pattern.stride(tiling.lane_axis, operand.node.strides)
        if is_packed:
            each = (W["fill"] + operand.operations) / min(self.layout.lanes, run)
            if stride not in (0, 1):  # Each element goes to a line of its own, and those must stay cached.
                each = W["trans"] * max(run * tiling.registers[tiling.lane_axis] * operand.bytes / self.cpu.first_cache, 1) ** 0.5
            self.filling += math.prod(extents) * each
        elif self._clashes(pattern, operand.node):
            self.loads[in_loop] += W["ways"] * pattern.count(self.tiling.registers) * (1 if stride == 0 else W["alias"])
        reused = size if is_packed else self._reused(pattern) * operand.bytes
        self.working += reused
        if operand.is_inner and reused > W["l1"] * self.cpu.first_cache:
            strip = pattern.extents([*tiling.registers[:rank], *self.task[rank:]])
            is_astride = pattern.has_halo and stride
            row = math.ceil(strip[-1] * operand.bytes / _LINE + bool(is_astride)) * _LINE
            self.streamed += math.prod(strip[:-1]) * row if is_astride else math.prod(strip) * operand.bytes

    def _operand_registers(self) -> int:
        """The largest operand of a step passes through one register, while the others are held."""
        tile, rank = self.tiling.registers, self.group.rank
        patterns = [operand.pattern for operand in self.group.operands if operand.is_inner]
        term = [*tile[:rank], *[1] * len(tile[rank:])]
        each = [self.layout.vectors(pattern, term, self.tiling.lane_axis) for pattern in patterns]
        # What neighbouring terms share is held from one to the next.
        pairs = zip(patterns, each, strict=True)
        shared = sum(alone for pattern, alone in pairs if alone < self._vectors(pattern) < alone * self.terms)
        return shared or sum(sorted(each)[:-1])

    def _clashes(self, pattern: Pattern, node: Node) -> bool:
        """Whether a tile has more rows in one set of the first cache than the set has ways."""
        pairs = zip(pattern.extents(self.tiling.registers), node.strides, strict=True)
        periods = [(extent, math.gcd(int(stride) * node.bytes, _PAGE)) for extent, stride in pairs if stride > 1]
        return math.prod(max(extent * period / _PAGE, 1) for extent, period in periods) > _WAYS

    def _reused(self, pattern: Pattern) -> int:
        """How many elements of an operand must stay cached for the task's tiles to reuse them."""
        tiling, tile = self.tiling, list(self.task)
        for axis in sorted(range(self.group.rank), key=lambda axis: axis == tiling.lane_axis):
            if tiling.tasks[axis] > 1 and axis not in pattern.axes:
                return pattern.count(tile)
            tile[axis] = tiling.registers[axis]
        return 0

    def _store(self) -> None:
        root, pattern = self.group.root, self.group.members[self.group.root]
        stride = pattern.stride(self.tiling.lane_axis, root.strides)
        stores = self._vectors(pattern) * len(root.op.outputs)
        each_lane = W["scatter"] if stride * root.bytes >= _LINE else 1.2
        self.loads[0] += stores * (W["store"] if stride == 1 else self.layout.lanes * each_lane)
        run = run_length(pattern.extents(self.task), root) * root.bytes
        self.far += pattern.count(self.task) * root.bytes * (1 + W["run"] / run)

    def cycles(self) -> float:
        group, cpu, tiling, rank = self.group, self.cpu, self.tiling, self.group.rank
        arithmetic, loads, has_loop = self.arithmetic, self.loads.copy(), group.anchor is not None
        loads[has_loop] += W["spill"] * max(self.registers - cpu.registers, 0)
        tile = blend(arithmetic[0], loads[0])
        if has_loop:
            # A step waits for the one before, unless other accumulators keep the core busy.
            step = blend(arithmetic[1] + W["loop"], loads[1], W["lat"] * self.terms)
            tile += W["tile"] + blend(self.steps * step, self.streamed / W["near"])
        size = self.code / (_MOST_UNROLLED if has_loop else 2 * _MOST_UNROLLED)
        tiles = math.prod(math.ceil(a / b) for a, b in zip(group.extents[:rank], tiling.registers, strict=False))
        tasks = math.prod(math.ceil(a / b) for a, b in zip(group.extents[:rank], self.task, strict=False))
        crowding = max(self.working / cpu.second_cache - W["at"], 0) * (1 + math.prod(tiling.tasks[:rank]) / 16)
        waiting = tasks * self.far * (1 + W["crowd"] * crowding) / W["mem"]
        near = self.working * (self.working > cpu.first_cache) / W["near2"]
        busy = tiles * tile + tasks * (self.filling + near + W["task"])
        total = math.prod(tiling.tasks[rank:]) * (blend(busy, waiting) + W["overlap"] * waiting)
        if cpu.repays_threads(total):
            total *= (math.ceil(tasks / cpu.cores) + W["tail"]) / tasks
        return total * (1 + W["big"] * size) * max(size, 1) ** 2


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
    return [1] if abs(operand.pattern.stride(lane_axis, operand.node.strides)) * operand.bytes >= 1024 else [0, 1]


def options(layout: Layout, lane_axis: int) -> list[list[int]]:
    """The values that each number of a tiling may take."""
    group, rank, extents = layout.group, layout.group.rank, layout.group.tileable_extents
    registers = [sorted({*factors(extent, 14), *(min(extent, size) for size in (3, 6, 12))}) for extent in extents[:rank]]
    registers[lane_axis] = sorted({min(layout.lanes * n, extents[lane_axis]) for n in (1, 2, 3, 4, 6, 8)})
    is_nested = any(map(group.is_inner, group.members.values()))
    for extent in extents[rank:]:
        registers.append(factors(extent, 8) if is_nested else sorted({1, extent if extent <= SHORT_REDUCTION else 1}))
    tasks = [[2**power for power in range(extent.bit_length() + 1)] for extent in extents[:rank]]
    tasks += [[1] for _ in extents[rank:]]
    if _may_cut_reduction(layout):
        tasks[rank] = factors(group.extents[rank], 4096)
    packs = [_packing(layout, lane_axis, operand) for operand in group.operands]
    return [*registers, *tasks, [1, 2, 4] if layout.stored else [1], *packs]


def tiling_of(group: Group, lane_axis: int, setting: Setting) -> Tiling:
    count = len(group.extents)
    # A task is no larger than the tensor.
    sizes = zip(setting[count:], group.extents, setting, strict=False)
    tasks = tuple(min(number, math.ceil(extent / size)) for number, extent, size in sizes)
    return Tiling(lane_axis, setting[:count], tasks, setting[2 * count], setting[2 * count + 1 :])


def _register_tiles(layout: Layout, lane_axis: int, choices: Sequence[Sequence[int]]) -> list[Setting]:
    """The largest tiles that fit the registers. They span only the last few axes."""
    rank, tiles = layout.group.rank, [((), 1)]
    spanned = [axis for axis in range(rank) if len(choices[axis]) > 1][-4:]
    for axis, sizes in enumerate(choices[:rank]):
        unit = layout.lanes if axis == lane_axis else 1
        sizes = sizes if axis in spanned or axis == lane_axis else sizes[:1]
        grown = [((*tile, size), count * math.ceil(size / unit)) for tile, count in tiles for size in sizes]
        tiles = [each for each in grown if each[1] < layout.cpu.registers]
    if layout.group.anchor is None or any(map(layout.group.is_inner, layout.group.members.values())):
        tiles = [each for each in tiles if each[1] <= 8]
    tiles.sort(key=lambda each: -each[1])
    return [(*tile, *terms) for tile, _ in tiles[:60] for terms in itertools.islice(itertools.product(*(each[:2] for each in choices[rank:])), 4)]


def _ranked_along(layout: Layout, lane_axis: int) -> list[tuple[float, Tiling]]:
    group, rank, count = layout.group, layout.group.rank, len(layout.group.extents)
    search = Search(
        options(layout, lane_axis),
        [range(count), range(count, 2 * count)],
        lambda setting: Demand(layout, tiling_of(group, lane_axis, setting)).cycles(),
    )
    packs = [int(lane_axis in each.pattern.axes and (each.is_inner or each.is_invariant)) for each in group.operands]

    def start(tile: Setting) -> Setting:
        sides = [max((256 if axis == lane_axis else 32) // size, 1) for axis, size in enumerate(tile[:rank])]
        return search.nearest([*tile, *sides, *[1] * (count - rank), 4, *packs])

    # No path of small moves leads from one good register tile to another, so each that fits is tried.
    for tile in sorted(_register_tiles(layout, lane_axis, search.options[:count]), key=lambda x: search.cost_of(start(x)))[:3]:
        search.climb(start(tile))
    return [(cost, tiling_of(group, lane_axis, setting)) for cost, setting in search.ranked()]


def ranked(layout: Layout) -> list[tuple[float, Tiling]]:
    """Tilings with their cycles, the best first."""
    group, extents = layout.group, layout.group.tileable_extents
    *others, last = [axis for axis in range(group.rank) if extents[axis] > 1] or [0]
    is_settled = extents[last] >= 4 * layout.lanes and all(
        abs(each.pattern.stride(last, each.node.strides)) <= 1 for each in group.operands
    )
    axes = [last, *sorted(others, key=lambda axis: -extents[axis])[: not is_settled]]
    return sorted((each for axis in axes for each in _ranked_along(layout, axis)), key=lambda each: each[0])
