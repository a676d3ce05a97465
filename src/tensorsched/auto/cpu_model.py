"""How long a tiling of a group takes on a CPU, in cycles.

A core starts two vector operations and two loads in a cycle, and an operation's result takes four. A task's
working set should stay in the core's second cache; what comes from further away comes slowly. The
weights are fitted to the times of a few thousand tilings on AMD and Intel cores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsched.auto.flow import Node
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.hardware import Cpu
from tensorsched.auto.patterns import Pattern, run_length
from tensorsched.auto.search import blend
from tensorsched.transform.machine.transposes import SIDES

_LATENCY = 4
_LINE, _PAGE, _WAYS, _STREAMS = 64, 4096, 6, 7
LONGEST_UNROLLED = 9  # Steps of a nested reduction.
_MOST_UNROLLED = 400  # Vector operations in a loop.
_NEAR_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 48, 12
_RUN_BYTES = 224  # What it costs to start on a new run of memory, before the prefetcher has caught on.
# The cycles of a vector's load, aligned or across two lines; of one from a member's buffer; and of a store.
_LOAD, _SHIFTED_LOAD, _BUFFER_LOAD, _STORE = 0.5, 0.9, 2.5, 1.8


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

    def transposed_block(self, operand: Operand, tiling: Tiling) -> tuple[int, int]:
        """The rows and columns that packing can transpose at once in registers, if it has to transpose."""
        along, extents = (
            operand.pattern.dim_along(tiling.lane_axis),
            operand.pattern.extents(self.task_tile(tiling)),
        )
        if along is None or operand.run_dim in (None, along):
            return 1, 1
        sides = [side for side in SIDES if side <= self.lanes]
        rows = max((side for side in sides if tiling.registers[tiling.lane_axis] % side == 0), default=0)
        columns = max((side for side in sides if side <= extents[operand.run_dim or 0]), default=0)
        return (rows, columns) if rows and columns else (1, 1)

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
        self.registers = 2 + self._compute()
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
                    self.loads[any(map(group.in_loop, readers))] += vectors * _BUFFER_LOAD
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
        vectors = math.prod(extents[:-1]) * (math.ceil(extents[-1] / self.layout.lanes) + 2 / rows)
        loads = len(node.reads) * node.steps * _BUFFER_LOAD * (1 + 1 / rows) / 2  # Rows share some.
        self.filling += vectors * blend(node.operations * node.steps / 2, loads, _STORE)
        self.working += math.prod(extents) * node.bytes

    def _load_cycles(self, operand: Operand, is_packed: bool) -> float:
        pattern, axis, lanes = operand.pattern, self.tiling.lane_axis, self.layout.lanes
        stride = abs(pattern.stride(axis, operand.node.strides))
        is_shifted = stride and (pattern.has_halo or (not is_packed and operand.alignment % lanes))
        cycles = _SHIFTED_LOAD if is_shifted else _LOAD
        if is_packed:
            return cycles
        if stride not in (0, 1):
            cycles = lanes if stride > 4 or stride < 1 else stride
        inner = range(self.group.rank, len(self.group.extents))
        step = min(
            filter(None, (abs(pattern.stride(each, operand.node.strides)) for each in inner)), default=0
        )
        # Each step of the loop lands on a new page, and in the same few sets of the cache.
        is_far = step * operand.bytes >= _PAGE / 8
        return cycles * (2.3 if is_far else 1) + operand.operations * 0.7

    def _load(self, operand: Operand, is_packed: int) -> None:
        pattern, tiling, rank = operand.pattern, self.tiling, self.group.rank
        extents, in_loop = pattern.extents(self.task), operand.is_inner or operand.is_invariant
        size, run = math.prod(extents) * operand.bytes, run_length(extents, operand.node)
        tile = [1] * len(self.task)
        tile[max(rank - 2, 0)] = tiling.rows
        streams = self._crowding(pattern, tile) if set(operand.users).issubset(self.layout.stored) else 1
        self.far += size * (1 + _RUN_BYTES / (run * operand.bytes)) * streams
        if not set(operand.users).issubset(self.layout.stored):
            self.loads[in_loop] += self._vectors(pattern) * self._load_cycles(operand, bool(is_packed))
        stride = pattern.stride(tiling.lane_axis, operand.node.strides)
        if is_packed:
            each = (3 + operand.operations) / min(self.layout.lanes, run)
            if (side := min(self.layout.transposed_block(operand, tiling))) > 1:
                each = (5 + operand.operations) / side
            elif stride not in (0, 1):  # Each element goes to a line of its own, and those must stay cached.
                each = (
                    0.8
                    * max(run * tiling.registers[tiling.lane_axis] * operand.bytes / self.cpu.first_cache, 1)
                    ** 0.5
                )
            self.filling += math.prod(extents) * each
        elif self._clashes(pattern, operand.node):
            self.loads[in_loop] += 0.2 * pattern.count(self.tiling.registers)
        reused = size if is_packed else self._reused(pattern) * operand.bytes
        self.working += reused
        if operand.is_inner and reused > 1.3 * self.cpu.first_cache:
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

    def _crowding(self, pattern: Pattern, tile: Sequence[int]) -> float:
        """How much slower memory is when a tile sweeps more rows at once than the prefetcher follows."""
        return max(math.prod(pattern.extents(tile)[:-1]) / _STREAMS, 1)

    def _clashes(self, pattern: Pattern, node: Node) -> bool:
        """Whether a tile has more rows in one set of the first cache than the set has ways."""
        pairs = zip(pattern.extents(self.tiling.registers), node.strides, strict=True)
        periods = [
            (extent, math.gcd(int(stride) * node.bytes, _PAGE)) for extent, stride in pairs if stride > 1
        ]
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
        each_lane = 3 if stride * root.bytes >= _LINE else 1.2
        self.loads[0] += stores * (_STORE if stride == 1 else self.layout.lanes * each_lane)
        run = run_length(pattern.extents(self.task), root) * root.bytes
        streams = self._crowding(pattern, self.tiling.registers) if self.layout.stored else 1
        self.far += pattern.count(self.task) * root.bytes * (1 + _RUN_BYTES / run) * streams

    def cycles(self) -> float:
        group, cpu, tiling, rank = self.group, self.cpu, self.tiling, self.group.rank
        arithmetic, loads, has_loop = self.arithmetic, self.loads.copy(), group.anchor is not None
        loads[has_loop] += 4 * max(self.registers - cpu.registers, 0)
        tile = blend(arithmetic[0], loads[0])
        if has_loop:
            # A step waits for the one before, unless other accumulators keep the core busy.
            step = blend(arithmetic[1] + 0.3, loads[1], 0.7 * _LATENCY * self.terms) + 0.15 * loads[1]
            tile += 14 + blend(self.steps * step, self.streamed / _NEAR_BYTES_PER_CYCLE)
        size = self.code / (_MOST_UNROLLED if has_loop else 2 * _MOST_UNROLLED)
        tiles = math.prod(
            math.ceil(a / b) for a, b in zip(group.extents[:rank], tiling.registers, strict=False)
        )
        tasks = math.prod(math.ceil(a / b) for a, b in zip(group.extents[:rank], self.task, strict=False))
        crowding = max(self.working / cpu.second_cache - 0.5, 0) * (1 + math.prod(tiling.tasks[:rank]) / 16)
        waiting = tasks * self.far * (1 + 8 * crowding) / _FAR_BYTES_PER_CYCLE
        near = self.working * (self.working > cpu.first_cache) / _NEAR_BYTES_PER_CYCLE
        busy = tiles * tile + tasks * (self.filling + near + 60)
        total = math.prod(tiling.tasks[rank:]) * (blend(busy, waiting) + 0.1 * waiting)
        if cpu.repays_threads(total):
            total *= (math.ceil(tasks / cpu.cores) + 0.2) / tasks
        return total * (1 + 0.25 * size) * max(size, 1) ** 2
