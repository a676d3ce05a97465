"""How long a tiling of a group takes on a GPU, in cycles of one multiprocessor.

A multiprocessor issues four instructions of a warp in a cycle, and serves one wavefront of shared memory or
L1 cache: 128 bytes in distinct banks. What its warps wait for is hidden only by other warps. The weights are
fitted to the times of a few thousand tilings on an H100.
"""

from __future__ import annotations

import math

from tensorsched.analysis.banks import LINE, SECTOR, WARP
from tensorsched.auto.flow import SHORT_REDUCTION
from tensorsched.auto.gpu_routes import Block, Route
from tensorsched.auto.groups import Operand
from tensorsched.auto.hardware import Gpu
from tensorsched.auto.patterns import run_length
from tensorsched.auto.search import IMPOSSIBLE

_REGISTERS, _MOST_REGISTERS, _MOST_WARPS, _MOST_BLOCKS = 65536, 255, 64, 32
_SQUEEZE = 0.97  # The share of its registers that a thread can be held to without spilling.
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 110, 14
_MEMORY_LATENCY, _L2_LATENCY, _L1_LATENCY, _BLOCK_START = 1100, 300, 48, 51
_LONG_RUN = 256  # Bytes. Memory serves shorter runs below its speed.


class Demand:
    """What one block asks of its multiprocessor. Instructions, registers and waits are one thread's."""

    def __init__(self, block: Block) -> None:
        self.block, self.group = block, block.group
        group, tiling, rank = block.group, block.tiling, block.group.rank
        pairs = list(zip(group.extents[rank:], tiling.registers[rank:], strict=True))
        self.steps = math.prod(math.ceil(extent / terms) for extent, terms in pairs)
        self.is_guarded = math.prod(tiling.registers[rank:]) > 1 and (
            any(extent % terms for extent, terms in pairs)
            or bool(group.anchor and group.anchor.has_condition)
        )
        self.once, self.step, self.filling = 20.0, 0.0, 0.0  # Instructions, by where they stand.
        self.wavefronts, self.traffic, self.shared_bytes = 0.0, 0.0, 0
        self.wasted = 0.0  # Bytes that memory could have moved in the time that short runs cost.
        self.registers, self.waits = 26.0, float(_MEMORY_LATENCY)
        self._compute()
        self.arithmetic = self.step
        self._store()
        loaded = sorted(map(self._load, block.routes))
        self.registers += 0.2 * sum(loaded[-2:])
        self._wait()

    def _compute(self) -> None:
        group, passing = self.group, []
        for node, pattern in group.members.items():
            held = self.block.held(pattern) * len(node.op.outputs) * max(node.bytes // 4, 1)
            if node is group.anchor:
                self.registers += 1.25 * held
                terms = math.prod(self.block.tiling.registers[group.rank :])
                self.step += self.block.held(pattern) * node.operations * terms
                continue
            passing += [held] * (node is not group.root)
            work = self.block.held(pattern) * node.operations * node.steps
            if group.is_inner(pattern):
                self.step += work
            else:
                self.once += work
        self.registers += (0.25 if group.anchor else 0.43) * sum(sorted(passing)[-2:])

    def _store(self) -> None:
        group, block, root = self.group, self.block, self.group.root
        pattern, alignment = group.members[root], group.extents[group.rank - 1] if group.rank > 1 else 0
        width = block.width(pattern, group.last, block.tiling.registers, alignment, root.bytes)
        wavefronts, sectors = block.access(pattern, root.strides, root.bytes, width)
        stores = block.held(pattern) / width * len(root.op.outputs)
        self.once += stores
        self.wavefronts += 0.57 * stores * wavefronts
        self.traffic += 0.72 * stores * block.warps * sectors * SECTOR
        # The second cache takes about two cycles for each line that a store touches.
        lines = block.held(pattern) * root.bytes * len(root.op.outputs) * WARP / LINE
        self.traffic += 1.9 * _L2_BYTES_PER_CYCLE * block.warps * max(stores * wavefronts - lines, 0)
        run = run_length(pattern.extents(block.tile), root)
        # A sector that is written in part must be read first.
        is_partial = run * root.bytes % SECTOR or alignment * root.bytes % SECTOR
        self.wasted += pattern.count(block.tile) / run * (61 if is_partial else 21)

    def _load(self, route: Route) -> int:
        """Count an operand's way to the arithmetic. Returns the registers that it takes in passing."""
        block, operand, rank = self.block, route.operand, self.group.rank
        pattern, held = operand.pattern, block.held(operand.pattern)
        run = 1 if route.along is None else pattern.extents(block.tiling.registers)[route.along]
        loads = held / run * (run // route.width + (run % route.width).bit_count())
        work = loads + (0 if route.shared_bytes else held * operand.operations)
        is_repeated = operand.is_inner or (operand.is_invariant and not route.is_held)
        wavefronts = loads * route.wavefronts * (self.steps if is_repeated else 1)
        self.wavefronts += wavefronts * (1 if route.shared_bytes else 0.69)
        if is_repeated:
            self.step += work * (1 if route.shared_bytes else 4.5)
        else:
            self.once += work
        times = block.panels if route.shared_bytes and operand.is_inner else 1
        extents = pattern.extents(
            [*block.tile[:rank], *(block.tile if times > 1 else self.group.extents)[rank:]]
        )
        if route.shared_bytes:
            self._fetch(route, extents, times)
        row = run_length(extents, operand.node) * operand.bytes
        rows = times * math.prod(extents) * operand.bytes / row
        is_astride = row % SECTOR or pattern.has_halo or operand.alignment * operand.bytes % SECTOR
        self.traffic += rows * (row + SECTOR * bool(is_astride) + 0.14 * max(_LONG_RUN - row, 0))
        self.wasted += 0.059 * rows * max(_LONG_RUN - row, 0)
        self.registers += held * (operand.is_invariant and route.is_held)
        return 0 if operand.is_invariant else held

    def _fetch(self, route: Route, extents: list[int], times: int) -> None:
        block, operand = self.block, route.operand
        elements, is_straight = route.fetches * route.fetch_width, route.along == operand.run_dim
        # A thread's fetches lie a constant apart only if the threads cover whole rows. Else each divides.
        moving = [extent for extent in extents if extent > 1]
        row = max(extents[operand.run_dim or 0] // route.fetch_width, 1)
        divides = (len(moving) > 1 and block.threads % row) or (
            len(moving) > 2 and route.fetches > 1 and any(extent.bit_count() > 1 for extent in moving)
        )
        stores = route.fetches if is_straight else elements
        loads = math.ceil(route.fetches) * (18 if divides else 1.4)
        self.filling += times * (loads + stores + elements * operand.operations)
        self.wavefronts += times * elements * operand.bytes / 4 * (0.83 if is_straight else 2)
        is_ahead = operand.is_inner and block.is_pipelined
        self.shared_bytes += route.shared_bytes * (2 if is_ahead else 1)
        self.registers += 1.25 * elements * is_ahead

    def _wait(self) -> None:
        block, inner = self.block, [route for route in self.block.routes if route.operand.is_inner]
        if shared := [route for route in inner if route.shared_bytes]:
            # A fetch that some threads skip stands in a branch, and is waited for at its end.
            is_hidden = block.is_pipelined and all(route.fetches % 1 == 0 for route in shared)
            work = 3.1 * self.step * self.steps / block.panels if is_hidden else 0
            self.waits += block.panels * (48 + max(_MEMORY_LATENCY - work, 0))
            self.filling += block.panels * (9 if block.is_pipelined else 20)
        if direct := [route.operand for route in inner if not route.shared_bytes]:
            self.waits += self.steps * (_L1_LATENCY + 3.8 * _L2_LATENCY * max(map(self._misses, direct)))

    def _misses(self, operand: Operand) -> float:
        """The share of the steps that find an operand's elements in no sector that was loaded before."""
        block, rank, pattern = self.block, self.group.rank, operand.pattern
        step = [*block.tile[:rank], *block.tiling.registers[rank:]]
        share = pattern.count([*block.tile[:rank], *self.group.extents[rank:]]) / pattern.count(step)
        if operand.run_dim is not None and all(x >= rank for x, _ in pattern.dims[operand.run_dim].slopes):
            share *= min(pattern.extents(step)[operand.run_dim] * operand.bytes / SECTOR, 1)
        return min(share / self.steps, 1)

    def copies(self, gpu: Gpu) -> list[int]:
        """For each reduction axis, how many of a panel's steps to unroll, so that loads can run ahead."""
        room, copies = min(gpu.unrolled / (self.arithmetic * 1.1 + 1), SHORT_REDUCTION), []
        for count in reversed(self.block.tiling.threads[self.group.rank :]):
            copies.append(max(each for each in range(1, max(int(room), 1) + 1) if count % each == 0))
            room = room / count if copies[-1] == count else 0
        return copies[::-1]

    def resident(self, gpu: Gpu) -> int:
        """How many such blocks run on a multiprocessor at once."""
        registers = self.registers * (_SQUEEZE if self.group.anchor else 1)
        by_registers = _REGISTERS // (min(registers, _MOST_REGISTERS) * self.block.warps * WARP)
        by_memory = (gpu.shared_bytes + 1024) // (self.shared_bytes + 1024)
        return max(int(min(by_registers, by_memory, _MOST_WARPS // self.block.warps, _MOST_BLOCKS)), 1)

    def cycles(self, gpu: Gpu) -> float:
        block, warps = self.block, self.block.warps
        excess = max(
            self.registers / min(_MOST_REGISTERS, _REGISTERS / (warps * WARP)),
            block.threads / min(gpu.threads, 256 if self.group.anchor else 512),
            self.step / gpu.unrolled,
            self.once / (2 * gpu.unrolled),
            self.shared_bytes / gpu.shared_bytes,
        )
        if excess > 1:
            return IMPOSSIBLE * excess
        copies, resident = math.prod(self.copies(gpu)), self.resident(gpu)
        instructions = self.once + self.steps * (self.step + 4 / copies) + self.filling
        instructions *= 1 + 0.12 * self.is_guarded + 0.014 * max(self.step * copies, self.once) / gpu.unrolled
        if self.group.anchor and not any(each.pattern.has_halo for each in self.group.operands):
            # A large tile has no registers to spare for several terms at once.
            instructions *= 1 + 0.038 * (
                math.prod(block.tiling.registers[self.group.rank :]) > 1 and self.registers > 100
            )
        queued = math.ceil(block.count / gpu.multiprocessors)
        rounds = max(queued / resident, 1)
        memory = (self.group.bytes / gpu.multiprocessors + queued * self.wasted) / _MEMORY_BYTES_PER_CYCLE
        return math.hypot(
            queued * warps * (instructions / 4 + 0.11 * self.wavefronts),
            queued * warps * self.wavefronts,
            queued * self.traffic / _L2_BYTES_PER_CYCLE,
            queued * _BLOCK_START,
            (0.7 * rounds + 0.3 * math.ceil(rounds)) * (0.97 * instructions + self.waits),
            memory * (1.4 - 0.81 * resident * warps / _MOST_WARPS),  # Few warps keep few loads in flight.
        )
