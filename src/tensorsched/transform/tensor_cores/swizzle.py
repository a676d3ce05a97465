"""A tile in shared memory, as tensor cores and the copy engine want it.

One axis is contiguous. It is cut in rows of up to 128 bytes, and all rows of one cut come before the next.
Within a row, pieces of 16 bytes change places by the row's number, so that eight rows use every bank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorsched.analysis.banks import LINE, SWIZZLE_PATTERN, WIDEST_LOAD
from tensorsched.tir.blocks import Shape
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import BufferLoad, PrimExpr
from tensorsched.tir.operators import const
from tensorsched.transform.barriers import SWIZZLED
from tensorsched.transform.tiles.layouts import bits_of, log2


def room_for(shape: Shape, dtype: DataType) -> int:
    """In elements. The pattern goes by addresses, so each tile starts where it does."""
    return max(math.prod(shape), SWIZZLE_PATTERN // dtype.bytes)


def swizzled_memory(shape: Shape, dtype: DataType, name: str, copies: int = 1) -> Buffer:
    return decl_buffer(copies * room_for(shape, dtype), dtype, name, scope=SWIZZLED)


class Swizzled(NamedTuple):
    buffer: Buffer
    shape: Shape
    axis: int  # The contiguous one.
    start: Any = 0

    @property
    def row(self) -> int:
        return min(self.shape[self.axis], LINE // self.buffer.dtype.bytes)

    @property
    def row_bytes(self) -> int:
        return self.row * self.buffer.dtype.bytes

    @property
    def order(self) -> list[int]:
        """The bits of an element's position in the tile, from the least in its address to the greatest."""
        axes = list(bits_of(self.shape).values())
        own, count = axes.pop(len(self.shape) - 1 - self.axis), log2(self.row)
        return [*own[:count], *(bit for bits in axes for bit in bits), *own[count:]]

    def _row_number(self, indices: Sequence[PrimExpr]) -> PrimExpr:
        number = indices[self.axis] // self.row
        for axis, (index, extent) in enumerate(zip(indices, self.shape, strict=True)):
            number = number if axis == self.axis else number * extent + index
        return number

    def offset(self, indices: Sequence[Any]) -> PrimExpr:
        """Where an element would be if nothing changed places. Hardware takes this, and does the rest."""
        indices = list(map(const, indices))
        return self._row_number(indices) * self.row + indices[self.axis] % self.row

    def element(self, indices: Sequence[PrimExpr]) -> BufferLoad:
        width, column = WIDEST_LOAD // self.buffer.dtype.bytes, indices[self.axis] % self.row
        number, pieces = self._row_number(indices), self.row // width
        if pieces > 1:
            column = (column // width ^ number // (LINE // self.row_bytes) % pieces) * width + column % width
        return BufferLoad(self.buffer, [self.start + number * self.row + column])
