"""Storing a tile from the registers of tensor cores, in which no lane holds more than two neighbours.

Each warp puts a chunk of its part in shared memory of its own, and the chunk leaves from there in whole rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched.analysis.banks import LINE, SECTOR, WARP
from tensorsched.arith import Facts
from tensorsched.tir.blocks import AXES, Map, is_tile
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import TRUE, BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import all_of, conjuncts, const, if_then_else
from tensorsched.tir.stmt import NOTHING, BufferStore, Evaluate, IfThenElse, Stmt, guarded, sequence
from tensorsched.tir.traverse import substitute_expr
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.boxes import Copy, Host, find_box
from tensorsched.transform.tensor_cores.swizzle import Swizzled
from tensorsched.transform.tensor_cores.transfers import by_threads, coalescing
from tensorsched.transform.tiles.layouts import LANE_BITS, Cursor, Layout, bits_of, log2, register_bits
from tensorsched.transform.tiles.vectors import contiguous_axis, memory_accesses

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
        bits = list(bits_of(block.shape)[axis][: log2(LINE // size)])
        self.inner = bits[: next((n for n, bit in enumerate(bits) if bit in layout[LANE_BITS:]), len(bits))]
        self.outer = [bit for bit in layout[:LANE_BITS] if bit not in self.inner]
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
        value: Callable[[PrimExpr, Cursor], PrimExpr],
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
        put = BufferStore(memory, value(stored, at), target.indices)
        put_all = at.loop(1, at.vector(0, put))

        # The chunk as a tile of its own, which lies where the warp's number and the loop put it.
        origin = Cursor(warp * WARP, (*[None] * LANE_BITS, *layout[LANE_BITS:]))
        origin.sources.update({bit: at.sources[bit] for bit in self.looped})
        for axis, bits in zip(AXES, (self.inner, self.outer), strict=False):
            origin.sources.update({bit: (axis, n) for n, bit in enumerate(bits)})
        facts = facts.within({chunk: self.count})
        inside = facts.within({AXES[1]: shape[0], AXES[0]: shape[1]})
        moved = {axis: inside.index(origin.number(bits)) for axis, bits in bits_of(block.shape).items()}
        element, *masks = (substitute_expr(each, moved) for each in (self.element, *self.masks))
        copy = Copy(shape, element, masks)  # type: ignore[arg-type]
        box = find_box(copy, place, facts, host, is_store=True) if has_engine else None
        drain: Stmt = NOTHING
        if box is None or box.condition is not TRUE:
            store = BufferStore(copy.element.buffer, place.element(AXES[1::-1]), copy.element.indices)
            whole = Map(shape, guarded(all_of(*masks), store))
            drain = by_threads(whole, thread, *coalescing(whole, host.aligned, LANE_BITS), 4)
        join = instructions.join_warp()
        parts = [
            _in_one_lane(instructions.await_stores(copies - 1)) if has_engine else NOTHING,
            join,
            put_all,
        ]
        if box:
            sent = _in_one_lane(guarded(box.is_needed, box.each_piece(place, instructions.store_box)))
            parts += [instructions.fence_shared(), join, IfThenElse(box.condition, sent, drain)]
        else:
            parts += [join, drain]
        parts.append(_in_one_lane(instructions.commit_stores()) if has_engine else NOTHING)
        return guarded(at.is_owner, at.loop(2, sequence(parts)))


def _in_one_lane(body: Stmt) -> Stmt:
    return guarded(instructions.is_elected(), body)


def last_stores_read() -> Stmt:
    """Shared memory must outlive the stores that read it."""
    return _in_one_lane(instructions.await_stores(0))
