"""The layouts and the code of the warps that multiply. All but their products are as in any tile kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from tensorsched.tir.blocks import DEPTH, Block, Gemm, Map, Scan, indices_of, shape_of, store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.calls import storage_sync
from tensorsched.tir.expr import BufferLoad, Var
from tensorsched.tir.operators import bitwise_or, is_const, reinterpret
from tensorsched.tir.stmt import NOTHING, Evaluate, Stmt, allocated, guarded, sequence
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.instructions import UINT32
from tensorsched.transform.tensor_cores.overlap import Await
from tensorsched.transform.tensor_cores.products import Product, await_products, pinned
from tensorsched.transform.tensor_cores.rings import Fetch
from tensorsched.transform.tensor_cores.selection import Selection, accumulates, axis_of
from tensorsched.transform.tensor_cores.swizzle import Swizzled, swizzled_memory
from tensorsched.transform.tiles.gpu import Lowering
from tensorsched.transform.tiles.layouts import Cursor, Layout, bits_of, register_bits
from tensorsched.transform.tiles.planning import Plan, Touch


class ProductPlan(Plan):
    """The layout of a product spreads to all that it touches, and its left operand may stay in registers."""

    def __init__(self, body: Stmt, selection: Selection, aligned: Collection[Var]) -> None:
        self.products = {gemm: Product(gemm, selection.layout(gemm)) for gemm in selection.among(body)}
        self._seed: Block | None = None
        self.led: set[Block] = set()  # The statements that have a product's layout.
        super().__init__(body, selection.thread_bits, aligned)

    def _priority(self, block: Block) -> tuple[Any, ...]:
        return block in self.products, *super()._priority(block)

    def _preferred(self, block: Any) -> Layout:
        return self.products[block].layout if block in self.products else super()._preferred(block)

    def _spread(self, seed: Block, layout: Layout) -> None:
        self._seed, before = seed, set(self.layouts)
        super()._spread(seed, layout)
        self.led.update(self.layouts.keys() - before if seed in self.products else ())

    def _accepts(self, block: Block, layout: Layout) -> bool:
        is_free = self._seed in self.products and type(block) not in (Gemm, Scan)
        return is_free or super()._accepts(block, layout)

    def _is_left(self, touch: Touch) -> bool:
        return touch.block in self.products and touch.access is touch.block.a

    def _is_operand(self, touch: Touch) -> bool:
        return super()._is_operand(touch) and not self._is_left(touch)

    def _layout_for(self, touch: Touch) -> Any:
        if touch.course and self._is_left(touch):
            return touch.course.followed(self.products[touch.block].left_layout)
        return super()._layout_for(touch)

    def is_multiplied(self, touch: Touch) -> bool:
        return touch.block in self.products and super()._is_operand(touch)

    def _far_readers(self, tile: Buffer) -> list[Touch]:
        return [touch for touch in super()._far_readers(tile) if not self.is_multiplied(touch)]


class Consumers(Lowering):
    plan: ProductPlan

    def __init__(self, plan: ProductPlan, selection: Selection, thread: Var, warp: Var) -> None:
        super().__init__(plan, thread, has_shuffles=True)
        self.selection, self.warp = selection, warp
        self.rules |= {Fetch: self.fetch, Await: self.wait}
        self.places_of: Callable[[Fetch], dict[Buffer, Swizzled]] = lambda _: {}
        self.staged: dict[Buffer, Swizzled] = {}  # Where each of the producer's tiles now is.
        self.stores: dict[Block, Callable[[], Stmt]] = {}
        # The copies that products read of other tiles: in registers by their order of bits, or by their axis.
        self.copies: dict[Buffer, dict[Any, Any]] = defaultdict(dict)
        self.operands: dict[tuple[Gemm, int], Buffer | Swizzled] = {}
        for tile in plan.tiles:
            for touch in filter(plan.is_multiplied, plan.readers[tile]):
                self.operands[touch.block, id(touch.access)] = self._copy_for(tile, touch)

    def _copy_for(self, tile: Buffer, touch: Any) -> Buffer | Swizzled:
        shape, copies = shape_of(tile), self.copies[tile]
        if self.plan.is_in_registers(touch):
            order = tuple(touch.course.moves[bit] for bit in self.plan.products[touch.block].left_order)
            words = decl_buffer(
                (tile.dtype.bytes << len(order)) // 4, UINT32, f"{tile.name}.packed", scope="local"
            )
            return copies.setdefault(order, words)
        axis = axis_of(touch.access, DEPTH)
        if tile.dtype.bits == 16:  # Either axis will do, so take that of a thread's own neighbours.
            first = register_bits(shape, self.plan.tiles[tile])[:1]
            starts = [list(bits[:1]) for bits in bits_of(shape).values()][::-1]
            axis = next((n for n in (len(shape) - 2, len(shape) - 1) if first and starts[n] == first), axis)
            axis = axis if shape[axis] >= 8 else axis_of(touch.access, DEPTH)
        memory = swizzled_memory(shape, tile.dtype, f"{tile.name}.shared")
        return copies.setdefault(axis, Swizzled(memory, shape, axis))

    @property
    def shared_copies(self) -> list[Buffer]:
        return [x.buffer for each in self.copies.values() for x in each.values() if isinstance(x, Swizzled)]

    def in_shared(self, access: Any) -> BufferLoad:
        place = self.staged.get(access.buffer)
        return place.element(access.indices) if place else super().in_shared(access)

    def allocate(self, data: Var, body: Stmt) -> Stmt:
        if data not in self.tiles:
            return body
        for copy in self.copies[self.tiles[data]].values():
            body = allocated(copy, body) if isinstance(copy, Buffer) else body
        return super().allocate(data, body)

    def _packed(self, tile: Buffer, order: tuple[int, ...], words: Buffer) -> Stmt:
        count, bits = 4 // tile.dtype.bytes, register_bits(shape_of(tile), self.plan.tiles[tile])
        within = count.bit_length() - 1
        at, parts = Cursor(self.thread, (), order[within:]), []
        for number in range(count):
            offset = sum((number >> n & 1) << bits.index(bit) for n, bit in enumerate(order[:within]))
            parts.append(
                reinterpret(f"uint{tile.dtype.bits}", self.registers[tile][at.number(bits) + offset])
            )
        if count == 2:
            word = instructions.pack(*parts)
        else:
            word = functools.reduce(bitwise_or, (x.astype(UINT32) << 8 * n for n, x in enumerate(parts)))
        return sequence([at.loops(store_to(BufferLoad(words, at.variables), word)), pinned(words)])

    def _shared(self, tile: Buffer, place: Swizzled) -> Stmt:
        shape, layout = shape_of(tile), self.plan.tiles[tile]
        bits = register_bits(shape, layout)
        along = list(bits_of(shape).values())[::-1][place.axis][: (16 // tile.dtype.bytes).bit_length() - 1]
        run = along[: next((n for n, bit in enumerate(along) if bit in layout), len(along))]
        at = Cursor(self.thread, layout, run, [bit for bit in bits if bit not in run])
        store = store_to(place.element(indices_of(shape)), self.registers[tile][at.number(bits)])
        stores = at.loop(1, at.vector(0, self.at_element(store, bits_of(shape), at)))
        barrier = Evaluate(storage_sync())
        fence = instructions.fence_shared() if self.selection.chip.is_hopper else NOTHING
        return sequence([barrier, guarded(at.is_owner, stores), fence, barrier])

    def published(self, tile: Buffer) -> Stmt:
        copies = [
            self._packed(tile, key, copy) if isinstance(copy, Buffer) else self._shared(tile, copy)
            for key, copy in self.copies[tile].items()
        ]
        return sequence([super().published(tile), *copies])

    def map(self, block: Map) -> Stmt:
        return self.stores[block]() if block in self.stores else super().map(block)

    def fetch(self, fetch: Fetch) -> Stmt:
        self.staged.update(self.places_of(fetch))
        return NOTHING

    def wait(self, stmt: Await) -> Stmt:
        targets = dict.fromkeys(gemm.target.buffer for gemm in stmt.finished)
        pins = [pinned(self.registers[tile]) for tile in targets]
        return sequence([await_products(stmt.pending), *pins, *map(self.published, targets)])

    def written(self, block: Block) -> list[Buffer]:
        return [] if self.selection.is_wide(block) else super().written(block)

    def gemm(self, block: Gemm) -> Stmt:
        if block not in self.plan.products:
            return super().gemm(block)
        product, total = self.plan.products[block], self.registers[block.target.buffer]
        a, b = (self.staged.get(x.buffer) or self.operands[block, id(x)] for x in (block.a, block.b))
        assert isinstance(b, Swizzled)
        is_wide = self.selection.is_wide(block)
        is_new = is_wide and is_const(block.initial, 0)
        at = Cursor(self.thread, product.layout, product.registers)
        start = store_to(self.value(block.target, block, at), self.value(block.initial, block, at))
        parts = [NOTHING if is_new or accumulates(block) else at.loops(start)]
        if not is_wide:
            return sequence([*parts, product.by_warps(total, a, b, self.thread)])
        if not is_new and not accumulates(block):
            parts.append(pinned(total))
        return sequence([*parts, product.by_groups(total, a, b, self.warp, is_new)])
