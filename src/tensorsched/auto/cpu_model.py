"""How long a tiling of a group takes on a CPU, in cycles.

A core starts two vector operations and two loads in a cycle, and an operation's result takes four. A task's
working set should stay in the core's second cache; what comes from further away comes slowly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsched.auto.flow import SHORT_REDUCTION, Node
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.hardware import Cpu
from tensorsched.auto.patterns import Pattern, run_length
from tensorsched.auto.search import Search, Setting, blend, factors

_LATENCY = 4
_NEAR_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 24, 6
_RUN_BYTES = 192  # What it costs to start reading a new run of memory, before the prefetcher has caught on.
_MOST_UNROLLED = 400


class Tiling(NamedTuple):
    """Each list has an entry for each axis of the group."""

    lane_axis: int
    registers: Sequence[int]
    tasks: Sequence[
        int
    ]  # How many register tiles a task has. Along a reduction, how many pieces it is cut in.
    packed: Sequence[int]  # For each operand, whether a task first copies its part to a buffer of its own.


def stored_members(group: Group) -> set[Node]:
    """The members that are computed for a whole task at once, because neighbouring register tiles share them."""
    stored: set[Node] = set()
    large = {axis for axis in range(group.rank) if group.extents[axis] > 8}
    for node, pattern in group.members.items():
        is_shared = (
            pattern.has_halo
            or pattern.blur
            or not large <= pattern.axes
            or pattern.count([1] * len(group.extents)) > 8
        )
        if (
            node is not group.root
            and not group.in_loop(node)
            and (is_shared or stored & node.consumers.keys())
        ):
            stored.add(node)
    return stored


class Model:
    def __init__(self, group: Group, cpu: Cpu) -> None:
        self.group, self.cpu, self.stored = group, cpu, stored_members(group)
        self.lanes = cpu.lanes(max(node.bytes for node in group.members))
        self.held = [(node, pattern) for node, pattern in group.members.items() if node not in self.stored]
        self.operands = [(each, any(map(group.in_loop, each.users))) for each in group.operands]

    def _vectors(self, pattern: Pattern, tiling: Tiling) -> int:
        """The registers that hold what a tile touches: a vector for each shifted run, or else scalars."""
        axis, tile = tiling.lane_axis, list(tiling.registers)
        if axis not in pattern.axes:
            return pattern.count(tile)
        tile[axis] = 1
        return pattern.count(tile) * math.ceil(tiling.registers[axis] / self.lanes)

    def task_tile(self, tiling: Tiling) -> list[int]:
        rank, extents = self.group.rank, self.group.extents
        spatial = [a * b for a, b in zip(tiling.registers[:rank], tiling.tasks, strict=False)]
        return spatial + [math.ceil(a / b) for a, b in zip(extents[rank:], tiling.tasks[rank:], strict=True)]

    def _load_cycles(self, operand: Operand, tiling: Tiling, is_packed: bool) -> float:
        pattern, axis = operand.pattern, tiling.lane_axis
        stride = abs(pattern.stride(axis, operand.node.strides)) if axis in pattern.axes else 0
        is_shifted = stride and (pattern.has_halo or (not is_packed and operand.node.shape[-1] % self.lanes))
        cycles = 0.75 if is_shifted else 0.5
        if is_packed:
            return cycles
        if stride not in (0, 1):
            cycles = self.lanes * 0.8 if stride > 4 or stride < 1 else stride
        steps = [
            abs(pattern.stride(each, operand.node.strides))
            for each in range(self.group.rank, len(self.group.extents))
        ]
        # Each step of the loop lands on a new page, and in the same few sets of the cache.
        is_far = bool(steps) and min(filter(None, steps), default=0) * operand.bytes >= 512
        return cycles * (3 if is_far else 1) + operand.operations * 0.7

    def _working_bytes(self, pattern: Pattern, tiling: Tiling, task: Sequence[int], size: int) -> float:
        """What must stay cached of an operand for the task's tiles to reuse it."""
        order = [axis for axis in range(self.group.rank) if axis != tiling.lane_axis] + [tiling.lane_axis]
        tile = list(task)
        for axis in order:
            if tiling.tasks[axis] > 1 and axis not in pattern.axes:
                return pattern.count(tile) * size
            tile[axis] = tiling.registers[axis]
        return 0

    def cost(self, tiling: Tiling) -> float:
        group, cpu, rank = self.group, self.cpu, self.group.rank
        task, extents, anchor = self.task_tile(tiling), group.extents, group.anchor
        terms = math.prod(tiling.registers[rank:])
        steps = math.prod(math.ceil(a / b) for a, b in zip(task[rank:], tiling.registers[rank:], strict=True))
        # Arithmetic and loads: of one step of the anchor's loop, and of the rest of a tile.
        step, once, live, passing = [0.0, 0.0], [4.0, 0.0], 0, [0]
        for node, pattern in self.held:
            vectors = self._vectors(pattern, tiling)
            work = vectors * node.operations * (terms if node is anchor else node.steps)
            (step if group.in_loop(node) else once)[0] += work / 2
            if node is anchor:
                live += vectors * len(node.op.outputs)
            elif node.is_reduction:
                passing.append(vectors * len(node.op.outputs))
        working, far, filling, loaded = 0.0, 0.0, 0.0, []
        for node in self.stored:
            pattern = group.members[node]
            count, run = pattern.count(task), pattern.extents(task)[-1] if pattern.dims else 1
            vectors = count / run * (run / self.lanes + 2)
            filling += vectors * blend(
                node.operations * node.steps / 2, len(node.reads) * node.steps * 0.75, 1
            )
            working += count * node.bytes
            if node.consumers.keys() - self.stored:
                (step if any(map(group.in_loop, node.consumers)) else once)[1] += (
                    self._vectors(pattern, tiling) * 0.75
                )
        for (operand, in_loop), is_packed in zip(self.operands, tiling.packed, strict=True):
            pattern, count = operand.pattern, operand.pattern.count(task)
            vectors = self._vectors(pattern, tiling)
            if not set(operand.users) <= self.stored:
                (step if in_loop else once)[1] += vectors * self._load_cycles(
                    operand, tiling, bool(is_packed)
                )
            if in_loop and group.is_inner(pattern):
                loaded.append(
                    self._vectors(
                        pattern,
                        tiling._replace(registers=[*tiling.registers[:rank], *[1] * len(task[rank:])]),
                    )
                )
            run = run_length(pattern.extents(task), operand.node) * operand.bytes
            far += count * operand.bytes * (1 + _RUN_BYTES / run)
            if is_packed:
                is_transposed = (
                    tiling.lane_axis in pattern.axes
                    and pattern.stride(tiling.lane_axis, operand.node.strides) != 1
                )
                filling += count * (
                    1.0 if is_transposed else (1.5 + operand.operations) / min(self.lanes, run)
                )
                working += count * operand.bytes
            else:
                working += self._working_bytes(pattern, tiling, task, operand.bytes)
        root, pattern = self.held[0]
        stores = self._vectors(pattern, tiling) * len(root.op.outputs)
        once[1] += stores * (1 if pattern.stride(tiling.lane_axis, root.strides) == 1 else self.lanes * 1.2)
        far += (
            pattern.count(task)
            * root.bytes
            * (1 + _RUN_BYTES / (run_length(pattern.extents(task), root) * root.bytes))
        )
        live += max(passing) + sum(sorted(loaded)[:-1]) + 1
        (step if anchor else once)[1] += 2 * max(live - cpu.registers, 0)
        # A step waits for the one before, unless other accumulators keep the core busy.
        each_step = blend(step[0] + 0.25, step[1], _LATENCY * terms) if anchor else 0
        tile = blend(*once) + steps * each_step + (20 if anchor else 0)
        size = 2 * max(step[0], once[0] / 2) / _MOST_UNROLLED
        pieces = math.prod(tiling.tasks[rank:])
        counts = [math.ceil(a / b) for a, b in zip(extents[:rank], task, strict=False)]
        tiles = math.prod(math.ceil(a / b) for a, b in zip(extents[:rank], tiling.registers, strict=False))
        tasks = math.prod(counts)
        crowding = working / cpu.second_cache
        far *= 1 + 8 * max(crowding - 0.6, 0) * (1 + math.prod(tiling.tasks[:rank]) / 16)
        near = 2 * working * (working > cpu.first_cache) / _NEAR_BYTES_PER_CYCLE
        busy = tiles * tile + tasks * (filling + near + 60)
        total = pieces * (
            blend(busy, tasks * far / _FAR_BYTES_PER_CYCLE) + 0.1 * tasks * far / _FAR_BYTES_PER_CYCLE
        )
        if cpu.repays_threads(total):
            total *= (math.ceil(tasks / cpu.cores) + 0.25) / tasks
        return total * max(size, 1) ** 2

    def _may_cut_reduction(self) -> bool:
        """Whether a long reduction can be done piece by piece, so that a piece of each operand stays cached."""
        group, anchor = self.group, self.group.anchor
        if anchor is None or anchor.steps * 4 * self.cpu.vector_bytes < self.cpu.second_cache / 4:
            return False
        return anchor.may_regroup and not self.stored and len(group.members) - (anchor is not group.root) == 1

    def _ranked_along(self, lane_axis: int) -> list[tuple[float, Tiling]]:
        group, rank, count = self.group, self.group.rank, len(self.group.extents)
        extents, anchor = group.extents, group.anchor
        vectors = [min(self.lanes * n, extents[lane_axis]) for n in (1, 2, 3, 4, 6, 8)]
        registers = [
            sorted(set(vectors))
            if axis == lane_axis
            else sorted({*factors(extent, 12), min(extent, 6), min(extent, 3)})
            for axis, extent in enumerate(extents[:rank])
        ]
        for axis in range(rank, count):
            is_free = axis == count - 1 or (anchor is not None and anchor.may_reorder)
            is_nested = any(group.is_inner(pattern) for pattern in group.members.values())
            whole = [extents[axis]] if extents[axis] <= SHORT_REDUCTION else []
            registers.append(
                [1, *(factors(extents[axis], 8)[1:] if is_nested else whole)] if is_free else [1]
            )
        tasks = [[2**power for power in range(extent.bit_length() + 1)] for extent in extents[:rank]]
        tasks += [
            factors(extent, 4096) if axis == 0 and self._may_cut_reduction() else [1]
            for axis, extent in enumerate(extents[rank:])
        ]
        packs = [
            [0, 1] if each.is_cacheable and each.pattern.dims and not set(each.users) & self.stored else [0]
            for each in group.operands
        ]

        def tiling(setting: Setting) -> Tiling:
            # A task is no larger than the tensor.
            tiles = [
                min(n, math.ceil(extent / size))
                for n, extent, size in zip(setting[count:], extents, setting, strict=False)
            ]
            return Tiling(lane_axis, setting[:count], tiles, setting[2 * count :])

        search = Search(
            [*registers, *tasks, *packs],
            [range(count), range(count, 2 * count)],
            lambda x: self.cost(tiling(x)),
        )
        tile = [1] * count
        tile[lane_axis] = 2 * self.lanes
        for axis in [axis for axis in range(rank) if axis != lane_axis and extents[axis] > 1][-1:]:
            tile[axis] = 4
        reused = [int(in_loop and lane_axis in each.pattern.axes) for each, in_loop in self.operands]
        search.climb([*tile, *[8] * rank, *[1] * (count - rank), *reused])
        return [(cost, tiling(setting)) for cost, setting in search.ranked()]

    def ranked(self) -> list[tuple[float, Tiling]]:
        group = self.group
        axes = [axis for axis in range(group.rank) if group.extents[axis] > 1] or [0]
        others = sorted(axes[:-1], key=lambda axis: -group.extents[axis])[:1]
        is_settled = group.extents[axes[-1]] >= 4 * self.lanes and all(
            abs(each.pattern.stride(axes[-1], each.node.strides)) <= 1 for each in group.operands
        )
        found = [
            each for axis in (axes[-1], *([] if is_settled else others)) for each in self._ranked_along(axis)
        ]
        return sorted(found, key=lambda each: each[0])


