"""Choose the layout of every statement and tile, and which tiles also need a copy in shared memory.

Products choose first, and then loads and stores. Each choice spreads to the neighbours that can live with it.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tensorsched.analysis.banks import SECTOR, WIDEST_LOAD, warp_cost
from tensorsched.tir.blocks import (
    Block,
    Gemm,
    Map,
    Reduction,
    Scan,
    atomic_place,
    axes_of,
    is_tile,
    reads,
    shape_of,
    writes,
)
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import Var
from tensorsched.tir.stmt import Stmt
from tensorsched.tir.walk import statements
from tensorsched.transform.tiles.fusion import steps
from tensorsched.transform.tiles.layouts import (
    LANE_BITS,
    Course,
    Layout,
    bits_of,
    coalesced,
    course_of,
    for_product,
    log2,
)
from tensorsched.transform.tiles.vectors import contiguous_axis, memory_accesses

_LARGE_BYTES = 32 * 1024


class Touch(NamedTuple):
    block: Any
    access: Any
    course: Course | None


class Stream(NamedTuple):
    """How a statement runs through memory."""

    axis: Var | None
    width: int  # Elements that one instruction can move.
    bytes: int  # Of an element.


def stream_of(block: Block, aligned: Collection[Var]) -> Stream:
    accesses = memory_accesses(block)
    if not accesses:
        return Stream(None, 1, 0)
    buffer = accesses[0].buffer
    axis, width = contiguous_axis(block, WIDEST_LOAD // buffer.dtype.bytes)
    is_wide = buffer.data in aligned and type(block) is Map and not block.order
    return Stream(axis, width if is_wide else 1, buffer.dtype.bytes)


class Plan:
    def __init__(self, body: Stmt, thread_bits: int, aligned: Collection[Var]) -> None:
        self.thread_bits = thread_bits
        blocks = [step for step in steps(body) if isinstance(step, Block)]
        self.streams = {block: stream_of(block, aligned) for block in blocks}
        self.writers: dict[Buffer, list[Touch]] = defaultdict(list)
        self.readers: dict[Buffer, list[Touch]] = defaultdict(list)
        self.touches: dict[Block, list[Touch]] = defaultdict(list)
        self.counted: set[Buffer] = set()  # Tiles that are updated atomically.
        for block in blocks:
            self._note(block)
        self.layouts: dict[Block, Layout] = {}
        for block in sorted(blocks, key=self._priority, reverse=True):
            if block not in self.layouts:
                self._spread(block, self._preferred(block))
        self.tiles = {tile: self._layout_for(touches[0]) for tile, touches in self.writers.items()}
        self.shared = {
            tile: self._storage(tile, self._far_readers(tile)) for tile in self.tiles if self._is_shared(tile)
        }

    def _note(self, block: Any) -> None:
        updated = [
            place.buffer for stmt in statements(block) for place in atomic_place(stmt) if is_tile(place)
        ]
        self.counted.update(updated)
        written = (
            block.places
            if type(block) is Reduction
            else [x for x in writes(block) if x.buffer not in updated]
        )
        for table, accesses in ((self.writers, written), (self.readers, reads(block))):
            for access in filter(is_tile, accesses):
                touch = Touch(block, access, course_of(access, block))
                table[access.buffer].append(touch)
                self.touches[block].append(touch)

    def _priority(self, block: Block) -> tuple[Any, ...]:
        """Narrow runs go first: they cost a wide access little, while wide ones scatter a narrow one."""
        stream = self.streams[block]
        return type(block) is Gemm, math.prod(block.shape), stream.axis is not None, -stream.width

    def _preferred(self, block: Block) -> Layout:
        if type(block) is Gemm:
            return for_product(block.shape, self.thread_bits)
        if type(block) is Scan:
            return coalesced(block.shape, axes_of(block.shape)[block.axis], 4, self.thread_bits)
        return coalesced(block.shape, *self.streams[block][:2], self.thread_bits)

    def _layout_for(self, touch: Touch) -> Any:
        return touch.course and touch.course.followed(self.layouts[touch.block])

    def _is_operand(self, touch: Touch) -> bool:
        return type(touch.block) is Gemm and (touch.access is touch.block.a or touch.access is touch.block.b)

    def _accepts(self, block: Block, layout: Layout) -> bool:
        """Whether each warp would still use whole sectors of memory, or a scan need few shuffles."""
        (axis, width, size), volume = self.streams[block], math.prod(block.shape)
        if type(block) is Scan:
            bits = bits_of(block.shape)[axes_of(block.shape)[block.axis]]
            return bits[0] not in layout or sum(bit not in layout for bit in bits) < 3
        if type(block) is Gemm or axis is None or volume <= 1 << self.thread_bits:
            return type(block) is not Gemm
        # The cache joins up a thread's own neighbours, which for a large tile beats giving it shared memory.
        is_large = volume * size > _LARGE_BYTES
        run, bits = (
            log2(8 if is_large else width),
            bits_of(block.shape)[axis][: log2(SECTOR // size) + is_large],
        )
        return all(bit in layout[:LANE_BITS] or (bit not in layout and n < run) for n, bit in enumerate(bits))

    def _spread(self, seed: Block, layout: Layout) -> None:
        waiting: deque[Block] = deque()

        def settle(block: Block, layout: Layout) -> None:
            """All that write one tile have its shape, and must have one layout."""
            if block not in self.layouts:
                self.layouts[block] = layout
                waiting.append(block)
                for place in filter(is_tile, writes(block)):
                    for other in self.writers[place.buffer] if place.buffer not in self.counted else ():
                        settle(other.block, layout)

        settle(seed, layout)
        while waiting:
            for touch in self.touches[waiting.popleft()]:
                tile, wanted = touch.access.buffer, self._layout_for(touch)
                if wanted is None or self._is_operand(touch) or tile not in self.writers:
                    continue
                size, writers = math.prod(shape_of(tile)), [each.block for each in self.writers[tile]]
                is_broadcast = size < math.prod(touch.block.shape)
                if all(type(x) is Map and (is_broadcast or self._accepts(x, wanted)) for x in writers):
                    for writer in writers:
                        settle(writer, wanted)
                if writers[0] in self.layouts and self._layout_for(self.writers[tile][0]) == wanted:
                    for block, _, course in self.readers[tile]:
                        is_whole = course is not None and len(course.moves) == log2(math.prod(block.shape))
                        if course is not None and is_whole and self._accepts(block, course.led(wanted)):
                            settle(block, course.led(wanted))

    def is_in_registers(self, touch: Touch) -> bool:
        """Whether each thread that reads an element this way holds it."""
        tile = touch.access.buffer
        if tile not in self.tiles:  # Other warps have put it in shared memory.
            return False
        is_usual = tile not in self.counted and not self._is_operand(touch) and not self._is_one_threads(tile)
        return is_usual and self._layout_for(touch) == self.tiles[tile]

    def _is_one_threads(self, tile: Buffer) -> bool:
        """Of the threads that hold copies, only one does an atomic operation and so learns its result."""
        return None in self.tiles[tile] and any(
            getattr(each.block, "order", "") for each in self.writers[tile]
        )

    def _far_readers(self, tile: Buffer) -> list[Touch]:
        return [touch for touch in self.readers[tile] if not self.is_in_registers(touch)]

    def _is_shared(self, tile: Buffer) -> bool:
        return self._is_one_threads(tile) or bool(self._far_readers(tile))

    def _storage(self, tile: Buffer, readers: Sequence[Touch]) -> Buffer:
        """The order of axes and the padding of rows that give the fewest wavefronts."""
        shape, size = shape_of(tile), tile.dtype.bytes
        axes = list(bits_of(shape).values())[::-1]

        def strides(inner: int, padding: int) -> list[int]:
            steps, step = [1] * len(shape), shape[inner] + padding
            for axis in reversed(range(len(shape))):
                if axis != inner:
                    steps[axis], step = step, step * shape[axis]
            return steps

        def cost(choice: tuple[int, int]) -> float:
            steps = {
                bit: step << n
                for bits, step in zip(axes, strides(*choice), strict=True)
                for n, bit in enumerate(bits)
            }
            total = 0.0
            for touch in (self.writers[tile][0], *readers):
                if touch.course is not None:
                    layout = self._layout_for(touch)
                    own = set(touch.course.moves.values()) - set(layout)
                    run = next(
                        (n for n, bit in enumerate(axes[choice[0]]) if bit not in own), len(axes[choice[0]])
                    )
                    width = math.gcd(1 << run, WIDEST_LOAD // size, choice[1])
                    lanes = tuple((2, steps.get(bit, 0) * size) for bit in layout[:LANE_BITS])
                    total += 2 ** len(own) / width * (1 + warp_cost(lanes, width * size, True)[0])
            return total

        long_axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
        paddings = [0, *(n // size for n in (16, 8, 4, 32) if n >= size)]
        choices = [
            (axis, padding) for axis in long_axes for padding in paddings if 2 * padding <= shape[axis]
        ]
        chosen = strides(*min(choices, key=cost)) if len(long_axes) > 1 else None
        return decl_buffer(shape, tile.dtype, f"{tile.name}.shared", strides=chosen, scope="shared")
