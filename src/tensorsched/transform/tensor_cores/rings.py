"""Ring buffers in shared memory, through which the producer hands tiles to the consumers.

Each slot has two barriers. The producer acquires a slot at `empty` and commits it at `full`. Consumers wait
for it at `full` and release it at `empty`. Both go round the slots in the order of the program.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tensorsched.analysis.banks import SWIZZLE_PATTERN, WARP
from tensorsched.tir.blocks import STAGES, Bind, Block, Map, store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import TRUE, PrimExpr, Select, Var
from tensorsched.tir.operators import all_of, const
from tensorsched.tir.stmt import For, ForKind, Stmt, allocated, sequence, statement, stmt_list
from tensorsched.transform.barriers import SWIZZLED, UNIFORM
from tensorsched.transform.machine.unit import ROLLED_COPIES
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.instructions import PAIR
from tensorsched.transform.tensor_cores.roles import all_used, is_staged, tile_of
from tensorsched.transform.tensor_cores.swizzle import room_for, swizzled_memory

_MOST_SLOTS = 16


class Ring:
    def __init__(self, loads: Sequence[Map]) -> None:
        self.loads, self.kind = loads, _kind(loads)
        self.slot_bytes = sum(room * dtype.bytes for room, dtype in self.kind)
        self.least = 1  # The most slots that one iteration takes.
        self.slots = 1
        self.is_busy = False  # While `Rings` is between a fetch and the last use of its tiles.
        self.is_shared = False  # Whether the other block of a cluster writes into it too.
        self.lanes = 1  # How many of a consumer warp arrive, for each block that writes into it.
        self.awaits_copies = False  # Whether each producer thread also arrives, once its copies are done.
        self.state = decl_buffer(2, "int32", "ring", scope=UNIFORM)  # The next slot, and its phase.
        self.buffers: list[Buffer] = []
        self.full: Any = None
        self.empty: Any = None

    def take(self, slot: Var, is_producer: bool, can_suspend: bool) -> list[Stmt]:
        """Name the next slot, and wait for the other side to be done with it."""
        position, phase = self.state[0], self.state[1]
        barrier, parity = (self.empty(slot), phase ^ 1) if is_producer else (self.full(slot), phase)
        is_last = slot.equal(self.slots - 1)
        return [
            Bind(slot, position & _MOST_SLOTS - 1),  # The mask only tells `arith` that it is small.
            instructions.wait(barrier, parity, can_suspend),
            store_to(phase, Select(is_last, phase ^ 1, phase)),  # type: ignore[arg-type]
            store_to(position, Select(is_last, const(0), slot + 1)),  # type: ignore[arg-type]
        ]

    def release(self, slot: PrimExpr, lane: PrimExpr, condition: PrimExpr = TRUE) -> Stmt:
        """Each warp tells each block that writes into the slot."""
        is_telling = all_of(condition, lane < (PAIR if self.is_shared else self.lanes))
        arrival = instructions.arrive(self.empty(slot), is_telling, lane if self.is_shared else None)
        return sequence([instructions.join_warp(), arrival])


def _kind(loads: Sequence[Map]) -> list[tuple[int, Any]]:
    return [(room_for(load.shape, tile_of(load).dtype), tile_of(load).dtype) for load in loads]


@statement
class Fetch(Stmt):
    """Loads that share a slot, as their tiles are used together."""

    loads: Sequence[Map]
    ring: Ring
    slot: Var

    @property
    def tiles(self) -> set[Var]:
        return {tile_of(load).data for load in self.loads}


def last_use(parts: Sequence[Stmt], tiles: Collection[Var]) -> int:
    return max(n for n, part in enumerate(parts) if not all_used(part).isdisjoint(tiles))


class Rings:
    """Fetches whose tiles are never in use at once share a ring."""

    def __init__(self, staged: Collection[Buffer]) -> None:
        self.staged = staged
        self.rings: list[Ring] = []  # The one last used comes first.
        self.barriers = decl_buffer(SWIZZLE_PATTERN // 8, "uint64", "barriers", scope=SWIZZLED)

    def _fetch(self, loads: Sequence[Map]) -> Fetch:
        free = [ring for ring in self.rings if ring.kind == _kind(loads) and not ring.is_busy]
        ring = free[0] if free else Ring(loads)
        self.rings = [ring, *(other for other in self.rings if other is not ring)]
        ring.is_busy = True
        return Fetch(loads, ring, Var("slot"))

    def with_fetches(self, body: Stmt, stages: int, depth: int) -> Stmt:
        """`body` with fetches for its staged loads. It runs `depth` deep, and its loops `stages` deep."""
        parts: list[Any] = stmt_list(body)
        result: list[Any] = []
        ends: dict[Fetch, int] = {}
        waiting: dict[int, list[Map]] = {}
        for position, part in enumerate(parts):
            if is_staged(part, self.staged):
                waiting.setdefault(last_use(parts, {tile_of(part).data}), []).append(part)
                continue
            for end, loads in waiting.items():
                result.append(self._fetch(loads))
                ends[result[-1]] = end
            waiting = {}
            if part.children and not isinstance(part, Block):
                inner = part.annotations.get(STAGES, stages) if type(part) is For else depth
                part = part.with_children(
                    [self.with_fetches(child, stages, inner) for child in part.children]
                )
                if type(part) is For and part.kind is ForKind.SERIAL:  # Copies would only take registers.
                    part = part.replace(annotations={ROLLED_COPIES: 1})
            result.append(part)
            for fetch in [fetch for fetch, end in ends.items() if end == position]:
                fetch.ring.is_busy = False
        for ring in self.rings:
            count = sum(fetch.ring is ring for fetch in ends)
            ring.least = max(ring.least, count)
            ring.slots = max(ring.slots, min(count * depth, _MOST_SLOTS))
        return sequence(result)

    @property
    def bytes(self) -> int:
        return sum(ring.slots * ring.slot_bytes for ring in self.rings) + SWIZZLE_PATTERN * bool(self.rings)

    def fit(self, room: int) -> None:
        """Give up slots until the rest fit, if they can, and then lay them out."""
        while self.bytes > room or 2 * sum(ring.slots for ring in self.rings) > SWIZZLE_PATTERN // 8:
            if not (spare := [ring for ring in self.rings if ring.slots > ring.least]):
                break
            max(spare, key=lambda ring: (math.ceil(ring.slots / ring.least), -ring.least)).slots -= 1
        start = 0
        for ring in self.rings:
            tiles = [tile_of(load) for load in ring.loads]
            ring.buffers = [
                swizzled_memory(x.shape, y.dtype, y.name, ring.slots)
                for x, y in zip(ring.loads, tiles, strict=True)
            ]
            ring.full = lambda slot, start=start: self.barriers[start + slot]
            ring.empty = lambda slot, start=start + ring.slots: self.barriers[start + slot]
            start += 2 * ring.slots

    def started(self, producers: int, consumers: int) -> Stmt:
        """For one thread to run. The counts are of the warps that work on each side of one block."""
        parts, slot = [], Var("slot")
        for ring in self.rings:
            full = instructions.start_barrier(ring.full(slot), producers * (1 + WARP * ring.awaits_copies))
            empty = instructions.start_barrier(
                ring.empty(slot), consumers * (PAIR if ring.is_shared else ring.lanes)
            )
            parts.append(For(slot, const(0), const(ring.slots), ForKind.UNROLLED, sequence([full, empty])))
        return sequence(parts)

    def with_states(self, role: Stmt) -> Stmt:
        for ring in self.rings:
            zeros = [store_to(ring.state[n], const(0)) for n in range(2)]  # type: ignore[arg-type]
            role = allocated(ring.state, sequence([*zeros, role]))
        return role

    @property
    def buffers(self) -> list[Buffer]:
        return [
            *(buffer for ring in self.rings for buffer in ring.buffers),
            *[self.barriers] * bool(self.rings),
        ]
