"""How the producer fills a slot: with the copy engine, with `cp.async`, or with loads and stores.

Each is the fallback of the one before, and the choice is left to the kernel only where it cannot be proved.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tensorsched.analysis.banks import WARP, WIDEST_LOAD
from tensorsched.arith import ONE, Facts
from tensorsched.tir.blocks import Map, Shape, axes_of, store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import TRUE, BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import all_of, const, if_then_else
from tensorsched.tir.stmt import NOTHING, ForKind, IfThenElse, Stmt, allocated, guarded, sequence
from tensorsched.tir.traverse import substitute_expr
from tensorsched.tir.walk import redirect, substitute_stmt
from tensorsched.transform.machine.unit import ROLLED_COPIES
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.boxes import Box, Copy, Host, find_box, load_in
from tensorsched.transform.tensor_cores.instructions import PAIR
from tensorsched.transform.tensor_cores.rings import Fetch
from tensorsched.transform.tensor_cores.roles import tile_of
from tensorsched.transform.tensor_cores.selection import Chip
from tensorsched.transform.tensor_cores.swizzle import Swizzled, room_for
from tensorsched.transform.tiles.fusion import as_one_store
from tensorsched.transform.tiles.layouts import (
    LANE_BITS,
    Cursor,
    Layout,
    bits_of,
    coalesced,
    log2,
    padded,
    register_bits,
)
from tensorsched.transform.tiles.planning import stream_of

_IN_FLIGHT, _IN_FALLBACK = 32, 8  # Accesses of one thread. A fallback has few registers.


def _cursor(shape: Shape, thread: Var, layout: Layout, run: Sequence[int], unrolled: int) -> Cursor:
    rest, count = [bit for bit in register_bits(shape, layout) if bit not in run], log2(unrolled)
    return Cursor(thread, layout, run, rest[:count], rest[count:])


def _around(at: Cursor, body: Stmt) -> Stmt:
    rolled = at.loop(2, at.loop(1, body), ForKind.SERIAL)
    return guarded(at.is_owner, rolled.replace(annotations={ROLLED_COPIES: 1}))


def by_threads(block: Map, thread: Var, layout: Layout, run: Sequence[int], unrolled: int) -> Stmt:
    """A map that names no tile of registers, with vectors along the bits `run`."""
    at = _cursor(block.shape, thread, layout, run, unrolled)
    body = substitute_stmt(block.body, {axis: at.number(bits) for axis, bits in bits_of(block.shape).items()})
    return _around(at, at.vector(0, body))


def coalescing(block: Map, aligned: Collection[Var], thread_bits: int) -> tuple[Layout, list[int]]:
    """The layout in which threads best run through memory, and the bits of their vectors."""
    axis, width, _ = stream_of(block, aligned)
    layout = coalesced(block.shape, axis, width, thread_bits)
    run = [] if axis is None else bits_of(block.shape)[axis][: log2(width)]
    return layout, [bit for bit in run if bit not in layout]


class Transfer:
    """One load, at one place in the program."""

    def __init__(self, load: Map, axis: int, facts: Facts, host: Host, chip: Chip, in_pairs: bool) -> None:
        self.load, self.axis, self.facts, self.host, self.chip = load, axis, facts, host, chip
        self.copy, self.tile = load_in(load), tile_of(load)
        self.box: Box | None = None
        self.is_shared = self.is_async = False
        if self.copy and chip.is_hopper:
            place = Swizzled(self.tile, load.shape, axis)
            self.box = find_box(self.copy, place, facts, host)
            # Only such rows load the cache so much that sharing them repays a cluster.
            if in_pairs and self.box and self.box.straddles:
                halves = find_box(self.copy, place, facts, host, in_halves=True)
                if halves and halves.condition is TRUE:
                    self.box, self.is_shared = halves, True

    @property
    def needs_threads(self) -> bool:
        return self.box is None or self.box.condition is not TRUE

    @property
    def may_be_async(self) -> bool:
        return self.box is None and self.copy is not None

    @property
    def bytes(self) -> int:
        return self.box.size * self.tile.dtype.bytes << len(self.box.order) if self.box else 0

    def place(self, buffer: Buffer, slot: Var) -> Swizzled:
        return Swizzled(buffer, self.load.shape, self.axis, slot * room_for(self.load.shape, buffer.dtype))

    def by_engine(self, place: Swizzled, barrier: PrimExpr, rank: PrimExpr) -> Stmt:
        assert self.box is not None
        return self.box.each_piece(
            place,
            lambda *piece: instructions.load_box(*piece, barrier, self.is_shared),  # type: ignore[call-arg]
            rank if self.is_shared else None,
        )

    def _plainly(self, place: Swizzled, thread: Var, layout: Layout, run: Sequence[int]) -> Stmt:
        block = redirect(
            self.load.replace(body=as_one_store(self.load.body)),
            lambda access: place.element(access.indices) if access.buffer is self.tile else None,
        )
        unrolled = max((_IN_FALLBACK if self.box else _IN_FLIGHT) >> len(run) // 2, 1)
        stores = by_threads(block, thread, layout, run, unrolled)  # type: ignore[arg-type]
        return sequence([stores, instructions.fence_shared() if self.chip.is_hopper else NOTHING])

    def _vectors(self, at: Cursor, width: int) -> tuple[Copy, PrimExpr] | None:
        """The copy of the first element of a thread's vector, and when the rest follow it."""
        assert self.copy is not None
        lane, facts = at.variables[0], self.facts.within({at.variables[0]: width})
        values = {axis: facts.index(at.number(bits)) for axis, bits in bits_of(self.load.shape).items()}
        element: Any
        element, *masks = (substitute_expr(each, values) for each in (self.copy.element, *self.copy.masks))
        copy, conditions = self.copy._replace(element=element, masks=masks).inside(lane, width)
        slope, rest = facts.form(copy.element.indices[0]).slope(lane)
        masks = [facts.simplify(mask) for mask in copy.masks]
        if slope != ONE or lane in rest.variables.union(*(mask.variables for mask in masks)):
            return None
        first = BufferLoad(copy.element.buffer, [facts.expr(rest)])
        conditions.append(self.host.is_aligned(first, facts, width * first.dtype.bytes))
        if any(each.reads for each in conditions):  # Their loads may rely on the masks.
            conditions = [if_then_else(all_of(*masks), all_of(*conditions), TRUE)]
        is_whole = facts.simplify(all_of(*conditions, *(masks if copy.is_padded else ())))
        return copy._replace(element=first, masks=masks), is_whole

    def by_threads(self, place: Swizzled, thread: Var, thread_bits: int) -> Stmt:
        shape, size = self.load.shape, self.tile.dtype.bytes
        axis, width = axes_of(shape)[self.axis], min(WIDEST_LOAD // size, place.row)
        bits = bits_of(shape)
        run = list(bits.pop(axis))
        order, run = [*run, *(bit for each in bits.values() for bit in each)], run[: log2(width)]
        layout = padded(order[len(run) :], thread_bits)
        at = _cursor(shape, thread, layout, run, 1 if self.box else _IN_FLIGHT)
        if not self.copy or width * size < 4 or not (found := self._vectors(at, width)):
            return self._plainly(place, thread, *coalescing(self.load, self.host.aligned, thread_bits))
        copy, is_whole = found
        first = [
            at.number([None if bit in run else bit for bit in bits_of(shape)[x]]) for x in axes_of(shape)
        ]
        is_inside = all_of(*copy.masks)
        source = instructions.source_address(copy.element)
        source = if_then_else(is_inside, source, const(0, source.dtype)) if source.reads else source
        start = instructions.copy_async(place.element(first), source, width * size, is_inside)
        # Copies must be fenced once they are done. A fallback waits for that, to spare the usual way.
        self.is_async = not self.box
        waited = sequence([instructions.await_copies(), instructions.fence_shared()])
        quick = sequence([_around(at, start), waited if self.box else NOTHING])
        if is_whole is TRUE:
            return quick
        # A warp agrees on one way, so that in the slow one its lanes can take neighbouring elements.
        flag: Any = decl_buffer(1, "int32", "is_whole", scope="local")[0]
        test = _around(at, store_to(flag, flag & is_whole.astype("int32")))
        slow = self._plainly(place, thread, padded(order[:LANE_BITS], LANE_BITS) + layout[LANE_BITS:], [])
        choice = IfThenElse(instructions.in_all_lanes(flag), quick, slow)
        return allocated(flag.buffer, sequence([store_to(flag, const(1)), test, choice]))


def fill_slot(
    fetch: Fetch, transfers: Sequence[Transfer], thread: Var, warp: Var, threads: int, rank: PrimExpr
) -> Stmt:
    """Start the loads of an acquired slot, and commit it. With no `threads`, one lane does it all."""
    barrier = fetch.ring.full(fetch.slot)
    places = [
        each.place(buffer, fetch.slot) for each, buffer in zip(transfers, fetch.ring.buffers, strict=True)
    ]
    if not threads:
        moves = [x.by_engine(place, barrier, rank % PAIR) for x, place in zip(transfers, places, strict=True)]
        return sequence([instructions.expect(barrier, sum(each.bytes for each in transfers), True), *moves])
    parts = []
    for each, place in zip(transfers, places, strict=True):
        part = each.by_threads(place, thread, log2(threads)) if each.needs_threads else NOTHING
        if each.box:
            moves = [
                instructions.expect(barrier, each.bytes, False),
                each.by_engine(place, barrier, rank % PAIR),
            ]
            led = guarded(
                (warp % (threads // WARP)).equal(0), guarded(instructions.is_elected(), sequence(moves))
            )
            part = IfThenElse(each.box.condition, led, part)
        parts.append(part)
    commit = instructions.arrive(barrier, (thread % WARP).equal(0))
    copied = instructions.arrive_after_copies(barrier) if fetch.ring.awaits_copies else NOTHING
    return sequence([*parts, copied, instructions.join_warp(), commit])
