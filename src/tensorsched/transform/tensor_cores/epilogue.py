"""Storing a tile from the registers of tensor cores, in which no lane holds more than two neighbours.

Each warp puts a chunk of its part in shared memory of its own, and the chunk leaves from there in whole rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorsched.analysis.banks import LINE, SECTOR, WARP
from tensorsched.arith import Facts, Form
from tensorsched.tir.blocks import AXES, Map, is_tile, store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import TRUE, BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import all_of, conjuncts, const, if_then_else, reinterpret
from tensorsched.tir.stmt import (
    NOTHING,
    BufferStore,
    Evaluate,
    IfThenElse,
    Stmt,
    allocated,
    guarded,
    sequence,
)
from tensorsched.tir.traverse import substitute_expr
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.boxes import Copy, Host, find_box
from tensorsched.transform.tensor_cores.swizzle import Swizzled
from tensorsched.transform.tensor_cores.transfers import by_threads, coalescing
from tensorsched.transform.tiles.layouts import LANE_BITS, Cursor, Layout, bits_of, log2, register_bits
from tensorsched.transform.tiles.vectors import contiguous_axis, margin_of, memory_accesses

CHUNK_BYTES = 2048


class Chunks:
    """How a store is cut up. It has `count` chunks in each warp, or none if it is best left as it is."""

    def __init__(self, block: Map, layout: Layout) -> None:
        self.block, self.layout, self.count = block, layout, 0
        self.store: Any = block.body
        self.masks: list[PrimExpr] = []
        while type(self.store) is IfThenElse and self.store.else_case is None:
            self.store, self.masks = self.store.then_case, self.masks + conjuncts(self.store.condition)
        if type(self.store) is not BufferStore or is_tile(self.store) or None in layout[:LANE_BITS]:
            return
        self.element = BufferLoad(self.store.buffer, self.store.indices)
        axis = contiguous_axis(block.replace(body=Evaluate(self.element)), 2)[0]
        if axis is None or any(each.reads for each in (*self.store.indices, *self.masks)):
            return
        size, registers = self.element.dtype.bytes, register_bits(block.shape, layout)
        # A mask may leave out the end of every row, as for a tile whose width is no power of two.
        margins = (margin_of(Facts(), mask) for mask in self.masks)
        ends = [x.constant + 1 for x in margins if x and x.terms == {axis: -1} and x.constant >= 0]
        self.axis, self.end = axis, min(ends, default=0)
        bits = list(bits_of(block.shape)[axis][: log2(max(math.gcd(LINE // size, self.end), SECTOR // size))])
        self.inner = bits[: next((n for n, bit in enumerate(bits) if bit in layout[LANE_BITS:]), len(bits))]
        self.outer = [bit for bit in layout[:LANE_BITS] if bit is not None and bit not in self.inner]
        spare = [bit for bit in registers if bit not in self.inner]
        spare.sort(key=lambda bit: bit in bits_of(block.shape)[axis])
        taken = max(log2(CHUNK_BYTES // size) - len(self.inner) - len(self.outer), 0)
        others = [bit for bit in spare[:taken] if bit not in bits_of(block.shape)[axis]]
        self.outer = sorted([*self.outer, *others])
        self.looped = [bit for bit in spare if bit not in others]
        if size << len(self.inner) >= SECTOR and size << len(self.inner + self.outer) <= CHUNK_BYTES:
            self.count = 1 << len(self.looped)

    def lowered(
        self,
        value: Callable[..., PrimExpr],
        memory: Buffer,
        copies: int,
        thread: Var,
        warp: Var,
        facts: Facts,
        host: Host,
        has_engine: bool,
    ) -> Stmt:
        """Each warp has `copies` chunks of `memory`, which it uses in turn."""
        block, layout, shape = self.block, self.layout, (1 << len(self.outer), 1 << len(self.inner))
        run = self.inner[:1] if self.inner[0] not in layout else []
        own = [bit for bit in (*self.inner, *self.outer) if bit not in (*layout, *run)]
        at = Cursor(thread, layout, run, own, self.looped)
        chunk, warps = at.variables[2], 1 << len(layout) - LANE_BITS
        start = (warp % warps * copies + chunk % copies) * (CHUNK_BYTES // memory.dtype.bytes)
        place = Swizzled(memory, shape, 1, start)
        stored = self.store.value
        if memory_accesses(Evaluate(stored)):
            stored = if_then_else(all_of(*self.masks), stored, const(0, stored.dtype))
        target = place.element([at.number(self.outer), at.number(self.inner)])
        # All values come first, as a store to shared memory would make the compiler load their inputs again.
        held: Any = decl_buffer(1 << len(run + own), memory.dtype, "chunk", scope="local")[
            at.number(run + own)
        ]
        work = at.loop(1, at.loop(0, store_to(held, value(stored, at=at))))
        put = at.loop(1, at.vector(0, store_to(target, held)))
        if has_engine and run and memory.dtype.bits == 16 and list(layout[:2]) == self.inner[1:3] and own[1:]:
            # Four matrices of 8 by 8 at once, of which each lane names one row.
            rows = Cursor(thread, (*layout[2:LANE_BITS], *own[:2]), own[2:])
            halves = [reinterpret("uint16", held.buffer[rows.variables[0] * 8 + n]) for n in range(8)]
            first = place.element([rows.number(self.outer), rows.number(self.inner)])
            put = rows.loops(
                instructions.store_matrices(first, list(map(instructions.pack, halves[::2], halves[1::2])))
            )

        # The chunk as a tile of its own, which lies where the warp's number and the loop put it.
        origin = Cursor(warp * WARP, (*[None] * LANE_BITS, *layout[LANE_BITS:]))
        origin.sources.update({bit: at.sources[bit] for bit in self.looped})
        for axis, bits in zip(AXES, (self.inner, self.outer), strict=False):
            origin.sources.update({bit: (axis, n) for n, bit in enumerate(bits)})
        facts = facts.within({chunk: self.count})
        is_wanted: PrimExpr = TRUE
        inside = facts.within({AXES[1]: shape[0], AXES[0]: shape[1]})
        moved = {axis: inside.index(origin.number(bits)) for axis, bits in bits_of(block.shape).items()}
        masks = self.masks
        if self.end and self.end % shape[1] == 0 and self.axis in moved:
            is_wanted = substitute_expr(moved[self.axis], dict.fromkeys(AXES[:2], const(0))) < self.end
            masks = [x for x in masks if margin_of(Facts(), x) != Form({self.axis: -1}, self.end - 1)]
        element, *masks = (substitute_expr(each, moved) for each in (self.element, *masks))
        copy = Copy(shape, element, masks)  # type: ignore[arg-type]
        box = find_box(copy, place, facts, host, is_store=True) if has_engine else None
        drain: Stmt = NOTHING
        if box is None or box.condition is not TRUE:
            store = BufferStore(copy.element.buffer, place.element(AXES[1::-1]), copy.element.indices)
            whole = Map(shape, guarded(all_of(*masks), store))
            drain = by_threads(whole, thread, *coalescing(whole, host.aligned, LANE_BITS), 4)
        join = instructions.join_warp()
        parts = [
            work,
            _in_one_lane(instructions.await_stores(copies - 1)) if has_engine else NOTHING,
            join,
            put,
        ]
        if box:
            sent = _in_one_lane(guarded(box.is_needed, box.each_piece(place, instructions.store_box)))
            parts += [instructions.fence_shared(), join, IfThenElse(box.condition, sent, drain)]
        else:
            parts += [join, drain]
        commit = _in_one_lane(instructions.commit_stores()) if has_engine else NOTHING
        return guarded(
            at.is_owner,
            at.loop(2, sequence([guarded(is_wanted, allocated(held.buffer, sequence(parts))), commit])),
        )


def _in_one_lane(body: Stmt) -> Stmt:
    return guarded(instructions.is_elected(), body)


def last_stores_read() -> Stmt:
    """Shared memory must outlive the stores that read it."""
    return _in_one_lane(instructions.await_stores(0))
