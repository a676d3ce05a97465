"""How long a tiling of a group takes on a GPU, in cycles of one multiprocessor.

A multiprocessor issues four instructions of a warp in a cycle, and serves one wavefront of shared memory or L1
cache: 128 bytes in distinct banks. What its warps wait for is hidden only by other warps.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.hardware import Gpu
from tensorsched.auto.patterns import Pattern
from tensorsched.auto.plain import WIDEST_LOAD
from tensorsched.auto.search import Search, Setting, blend, factors

_REGISTERS, _MOST_REGISTERS, _MOST_WARPS = 65536, 255, 64
_LINE, _SECTOR = 128, 32
_L2_BYTES_PER_CYCLE = 22
_MEMORY_LATENCY = 700
MOST_UNROLLED = 2400  # Instructions in a loop, before they overflow the instruction cache.
_MOST_HELD = 256


class Tiling(NamedTuple):
    """Each list has an entry for each axis of the group."""

    registers: Sequence[int]  # What a thread covers at once.
    threads: Sequence[int]  # Along a reduction axis, how many such steps one panel of shared memory holds.
    repeats: int  # Virtual threads along the last spatial axis.
    shared: Sequence[int]  # For each operand, whether it goes through shared memory.
    resident: int = 0  # How many blocks must fit a multiprocessor's registers together, if that is in doubt.


class Route(NamedTuple):
    """How an operand reaches a thread's registers."""

    along: int | None  # The axis of the tensor along which a thread reads runs,
    width: int  # and how many elements it loads at once.
    is_held: bool  # Whether it gets a stage in registers.
    padding: tuple[int, int] = (1, 0)  # In shared memory, the stride of rows is the second modulo the first.
    fetch_width: int = 1
    fetched: float = 0  # Elements that each thread puts in shared memory.


def _contiguous_dim(operand: Operand) -> int | None:
    strides = operand.node.strides
    return max(
        (n for n, stride in enumerate(strides) if stride == 1 and operand.node.shape[n] > 1), default=None
    )


@functools.lru_cache(maxsize=4096)
def _warp_cost(steps: tuple[tuple[int, int], ...], size: int, is_shared: bool) -> tuple[float, int]:
    """The wavefronts and sectors of one access of `size` bytes. Each pair is a count of lanes and their step."""
    addresses = [0]
    for count, step in steps:
        addresses = [address + lane * step for lane in range(min(count, 32)) for address in addresses][:32]
    if is_shared:
        words = {(address + byte) // 4 for address in addresses for byte in range(0, size, 4)}
        return max(*Counter(word % 32 for word in words).values(), size / 8), 0
    return max(len({each // _LINE for each in addresses}), size / 8), len(
        {each // _SECTOR for each in addresses}
    )


class Model:
    def __init__(self, group: Group, gpu: Gpu) -> None:
        self.group, self.gpu = group, gpu
        self.last = max((axis for axis in range(group.rank) if group.extents[axis] > 1), default=None)
        self.members = [(node, pattern, group.is_inner(pattern)) for node, pattern in group.members.items()]
        self.operands = [
            (each, group.is_inner(each.pattern), any(map(group.in_loop, each.users)), _contiguous_dim(each))
            for each in group.operands
        ]

    def _width(
        self, pattern: Pattern, dim: int | None, tile: Sequence[int], alignment: float, size: int
    ) -> int:
        """The widest aligned access along `dim` by one who takes `tile` at a time."""
        if dim is None or pattern.dims[dim].blur or pattern.dims[dim].shift.terms:
            return 1
        steps = [
            slope * tile[axis]
            for axis, slope in pattern.dims[dim].slopes
            if tile[axis] < self.group.extents[axis]
        ]
        width = math.gcd(max(WIDEST_LOAD // size, 1), int(alignment), *map(int, steps))
        return min(width, 1 << pattern.dims[dim].extent(tile).bit_length() - 1)

    def _alignment(self, operand: Operand, dim: int | None) -> int:
        if dim is None:
            return 1
        node = operand.node
        offset = (
            node.main_read.indices[-1].constant
            if node.is_operand and node.reads and node.main_read.indices
            else 0
        )
        others = [int(stride) for n, stride in enumerate(node.strides) if n != dim and node.shape[n] > 1]
        return math.gcd(int(operand.pattern.dims[dim].low) + offset, *others)

    def may_shift(self, axis: int) -> bool:
        """Whether the last block along an axis can end at the edge, and still load as widely as the others."""
        return all(
            self.group.extents[axis] % math.gcd(self._alignment(operand, source), WIDEST_LOAD // 4) == 0
            for operand, _, _, source in self.operands
            if source is not None and axis in dict(operand.pattern.dims[source].slopes)
        )

    def _lanes(
        self, pattern: Pattern, strides: Sequence[float], tiling: Tiling, size: int
    ) -> tuple[tuple[int, int], ...]:
        return tuple(
            (tiling.threads[axis], round(abs(pattern.stride(axis, strides)) * tiling.registers[axis] * size))
            for axis in reversed(range(self.group.rank))
            if tiling.threads[axis] > 1
        )

    def block_tile(self, tiling: Tiling) -> list[int]:
        tile = [a * b for a, b in zip(tiling.registers, tiling.threads, strict=True)]
        if self.last is not None:
            tile[self.last] *= tiling.repeats
        return tile

    def routes(self, tiling: Tiling) -> Iterator[tuple[Route, float, int]]:
        """Each operand's route, the wavefronts of one of its loads, and its bytes of shared memory."""
        block, threads = self.block_tile(tiling), math.prod(tiling.threads[: self.group.rank])
        for (operand, is_inner, in_loop, source), is_shared in zip(self.operands, tiling.shared, strict=True):
            pattern, size = operand.pattern, operand.bytes
            held = pattern.extents(tiling.registers)
            may_hold = operand.is_cacheable and math.prod(held) <= _MOST_HELD
            may_hold = may_hold and not any(
                user.is_long and user is not self.group.anchor for user in operand.users
            )
            alignment = self._alignment(operand, source)
            if not is_shared:
                width = self._width(pattern, source, tiling.registers, alignment, size) if may_hold else 1
                is_worth_holding = width > 1 or operand.node.is_operand or (in_loop and not is_inner)
                route = Route(source, width, may_hold and is_worth_holding)
                lanes = self._lanes(pattern, operand.node.strides, tiling, size)
                yield route, _warp_cost(lanes, width * size, False)[0], 0
                continue
            extents = pattern.extents(block)
            widths = [
                self._width(pattern, dim, tiling.registers, 0, size) if may_hold else 1
                for dim in range(len(held))
            ]
            along = max(range(len(held)), key=lambda dim: (widths[dim], dim == source, dim))
            fetch_width = math.gcd(self._width(pattern, source, block, alignment, size), extents[source or 0])
            width = widths[along]
            unit = max(width, fetch_width if along == source else 1)
            best = None
            # An odd number of accesses to a row puts neighbouring rows in different banks.
            for padding in ((unit, 0), (2 * unit, unit))[along != source :]:
                strides, stride = [1] * len(held), extents[along] + (padding[1] - extents[along]) % padding[0]
                for dim in reversed(range(len(held))):
                    if dim != along:
                        strides[dim], stride = stride, stride * extents[dim]
                waves = _warp_cost(self._lanes(pattern, strides, tiling, size), width * size, True)[0]
                if best is None or waves < best[1]:
                    is_held = may_hold and (width > 1 or (in_loop and not is_inner))
                    route = Route(along, width, is_held, padding, fetch_width, math.prod(extents) / threads)
                    best = route, waves, stride * size
            assert best is not None
            yield best

    def panels(self, tiling: Tiling) -> int:
        rank, block = self.group.rank, self.block_tile(tiling)
        return math.prod(
            math.ceil(a / b) for a, b in zip(self.group.extents[rank:], block[rank:], strict=True)
        )

    def is_pipelined(self, tiling: Tiling) -> bool:
        return self.panels(tiling) > 2

    def _held(self, pattern: Pattern, tiling: Tiling) -> int:
        return pattern.count(tiling.registers) * (tiling.repeats if self.last in pattern.axes else 1)

    def step_instructions(self, tiling: Tiling) -> float:
        """The arithmetic of one step of the anchor's loop."""
        anchor, terms = self.group.anchor, math.prod(tiling.registers[self.group.rank :])
        return sum(
            self._held(pattern, tiling) * node.operations * (terms if node is anchor else node.steps)
            for node, pattern, is_inner in self.members
            if is_inner or node is anchor
        )

    def cost(self, tiling: Tiling) -> float:
        group, rank, gpu = self.group, self.group.rank, self.gpu
        threads, block = math.prod(tiling.threads[:rank]), self.block_tile(tiling)
        warps, panels = math.ceil(threads / gpu.warp), self.panels(tiling)
        steps, is_pipelined = panels * math.prod(tiling.threads[rank:]), self.is_pipelined(tiling)
        whole = [*block[:rank], *group.extents[rank:]]
        step = self.step_instructions(tiling)
        once, waves, traffic, shared_bytes, waits = 40.0, 0.0, 0.0, 0, 1.0
        fixed, passing = (
            24.0,
            [0.0, 0.0],
        )  # Registers: those in use throughout, and those of each stage in turn.
        for node, pattern, is_inner in self.members:
            held = self._held(pattern, tiling) * len(node.op.outputs) * max(node.bytes // 4, 1)
            if node is group.anchor:
                fixed += held
            elif node is not group.root:
                passing.append(held)
            if node is not group.anchor and not is_inner:
                once += held * node.operations * node.steps
        step_loads, fills = 0.0, 0.0
        for (operand, is_inner, in_loop, source), (route, cost, size) in zip(
            self.operands, self.routes(tiling), strict=True
        ):
            pattern = operand.pattern
            held = self._held(pattern, tiling)
            run = 1 if route.along is None else pattern.extents(tiling.registers)[route.along]
            loads = held / run * (run // route.width + (run % route.width).bit_count())
            work = loads + (0 if size else held * operand.operations)
            is_repeated = is_inner or (in_loop and not route.is_held)
            waves += loads * cost * (steps if is_repeated else 1)
            step_loads, once = step_loads + work * is_repeated, once + work * (not is_repeated)
            if in_loop and not is_inner:
                fixed += held * route.is_held
            else:
                passing.append(min(held, _MOST_HELD) * (1 if in_loop else 0.6))
            if size:
                times = panels if is_inner else 1
                stores = route.fetched / (route.fetch_width if route.along == source else 1)
                fills += times * (
                    math.ceil(route.fetched / route.fetch_width) * 4
                    + stores
                    + route.fetched * operand.operations
                )
                waves += times * route.fetched * operand.bytes / 4 * (2 if route.along == source else 3)
                shared_bytes += size * (2 if is_inner and is_pipelined else 1)
                fixed += route.fetched if is_inner and is_pipelined else 0
                waits = max(waits, 1 + times * (0.15 if is_inner and is_pipelined else 1))
            elif is_inner:
                waits = max(waits, steps / 8)
            extents = pattern.extents(block if size else whole)
            row = extents[source] * operand.bytes if source is not None else operand.bytes
            rows = math.prod(extents) * operand.bytes / row * (panels if size and is_inner else 1)
            traffic += rows * (row + (_SECTOR if row % _SECTOR or pattern.has_halo else 0))
        root, pattern, _ = self.members[0]
        if self.last is not None:
            alignment = group.extents[self.last] if rank > 1 else 0
            width = self._width(pattern, self.last, tiling.registers, alignment, root.bytes)
            cost, sectors = _warp_cost(
                self._lanes(pattern, root.strides, tiling, root.bytes), width * root.bytes, False
            )
            stores = self._held(pattern, tiling) / width * len(root.op.outputs)
            once, waves, traffic = (
                once + stores,
                waves + stores * cost,
                traffic + stores * warps * sectors * _SECTOR,
            )
        registers = fixed + sum(sorted(passing)[-2:])
        instructions = once + steps * (step + step_loads + 1) + fills + 12 * panels * bool(shared_bytes)
        resident = min(
            _REGISTERS // (min(registers, _MOST_REGISTERS) * warps * gpu.warp),
            gpu.shared_bytes // max(shared_bytes, 1),
            _MOST_WARPS // warps,
            32,
        )
        excess = max(
            registers / _MOST_REGISTERS,
            threads / min(gpu.threads, 512),
            (step + step_loads) / MOST_UNROLLED,
            once / (2 * MOST_UNROLLED),
        )
        excess = max(excess, shared_bytes / gpu.shared_bytes, 0 if resident else 2)
        if excess > 1:
            return 1e30 * excess  # Still a slope, for a search that starts here.
        blocks = math.prod(math.ceil(a / b) for a, b in zip(group.extents[:rank], block, strict=False))
        queued = math.ceil(blocks / gpu.multiprocessors)
        alone = instructions * 1.3 + waits * _MEMORY_LATENCY
        return blend(
            queued * instructions * warps / 4,
            queued * waves * warps,
            queued * traffic / _L2_BYTES_PER_CYCLE,
            max(queued / resident, 1) * alone,
        )

    def _tiling(self, setting: Setting) -> Tiling:
        count = len(self.group.extents)
        return Tiling(
            setting[:count], setting[count : 2 * count], setting[2 * count], setting[2 * count + 1 :]
        )

    def ranked(self) -> list[tuple[float, Tiling]]:
        group, rank, count = self.group, self.group.rank, len(self.group.extents)
        # Tiling any but the last axis of a reduction changes the order of its terms.
        is_free = [
            axis < rank or axis == count - 1 or bool(group.anchor and group.anchor.may_reorder)
            for axis in range(count)
        ]
        extents = [extent if free else 1 for extent, free in zip(group.extents, is_free, strict=True)]
        patterns = [*group.members.values(), *(operand.pattern for operand in group.operands)]
        may_repeat = (
            group.anchor is not None
            and self.last is not None
            and not any(x.has_halo and self.last in x.axes for x in patterns)
        )
        options = [
            *(factors(extent, 16) for extent in extents),
            *(factors(extent, 256) for extent in extents),
            [1, 2, 4] if may_repeat else [1],
            *([0, 1] if each.is_cacheable and each.pattern.dims else [0] for each in group.operands),
        ]
        trades = [
            [*range(count), 2 * count],
            range(count, 2 * count),
            *([axis, count + axis] for axis in range(count)),
        ]
        self.options = options
        search = Search(options, trades, lambda setting: self.cost(self._tiling(setting)))
        large = sorted((axis for axis in range(rank) if extents[axis] > 8), reverse=True)[:2]
        for is_shared, registers, threads in ((0, (4, 2), (32, 4)), (1, (4, 8), (8, 16))):
            tile, lanes = [1] * count, [1] * count
            for axis, size, number in zip(large, registers, threads, strict=False):
                tile[axis], lanes[axis] = size, number if len(large) > 1 else 128
            if count > rank:
                lanes[-1] = 16 if is_shared else 1
            search.climb([*tile, *lanes, 1 + is_shared, *[is_shared] * len(group.operands)])
        return [(cost, self._tiling(setting)) for cost, setting in search.ranked()]
