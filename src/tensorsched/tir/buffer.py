"""Buffers: typed, shaped views of memory. The memory itself is named by the `data` variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.tir.dtype import HANDLE, INT32, DataType
from tensorsched.tir.expr import BufferLoad, Call, PointerType, PrimExpr, Ramp, Var, convert
from tensorsched.tir.reducer import as_tuple


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Buffer:
    """Element `indices` lies `elem_offset + sum(indices * strides)` elements past `data`."""

    data: Var
    dtype: DataType
    shape: tuple[PrimExpr, ...]
    name: str
    strides: tuple[PrimExpr, ...] = ()  # In elements. Empty is compact and row-major.
    elem_offset: PrimExpr = convert(0)  # noqa: RUF009
    data_alignment: int = 0
    offset_factor: int = 0
    buffer_type: str = ""

    READ, WRITE = 1, 2

    def scope(self) -> str:
        return self.data.scope

    def element_strides(self) -> tuple[PrimExpr, ...]:
        """The strides, worked out from the shape if none were declared."""
        if self.strides or not self.shape:
            return self.strides
        strides = [convert(1)]
        for extent in self.shape[:0:-1]:
            strides.append(strides[-1] * extent)
        return tuple(reversed(strides))

    def check_indices(self, indices: Sequence[Any]) -> tuple[PrimExpr, ...]:
        checked = tuple(map(convert, indices))
        if len(checked) != len(self.shape):
            raise TVMError(
                f"Buffer {self.name} has {len(self.shape)} axes but is given {len(checked)} indices."
            )
        for index in checked:
            if not index.dtype.is_integer:
                raise TVMError(f"Buffer {self.name} is indexed by `{index}`, which is {index.dtype}.")
        return checked

    def dtype_at(self, indices: Sequence[PrimExpr]) -> DataType:
        """The dtype of an access, which is wider than an element if the last index is a vector."""
        return self.dtype.with_lanes(self.dtype.lanes * indices[-1].dtype.lanes) if indices else self.dtype

    def _spanning(self, begin: Any, dtype: DataType) -> list[Any]:
        indices, count = list(as_tuple(begin)), dtype.lanes // self.dtype.lanes
        if dtype.scalar is not self.dtype.scalar or dtype.lanes % self.dtype.lanes:
            raise TVMError(f"Cannot access buffer {self.name}, which holds {self.dtype}, as {dtype}.")
        if count > 1 and convert(indices[-1]).dtype.lanes == 1:
            indices[-1] = Ramp(indices[-1], 1, count)
        return indices

    def vload(self, begin: Any, dtype: Any = None) -> PrimExpr:
        """The `dtype` value that starts at the indices `begin`."""
        return BufferLoad(self, self._spanning(begin, DataType(dtype or self.dtype)))

    def vstore(self, begin: Any, value: Any) -> tir.BufferStore:
        """A store of `value`, starting at the indices `begin`."""
        value = convert(value)
        return tir.BufferStore(self, value, self._spanning(begin, value.dtype))

    def __getitem__(self, indices: Any) -> PrimExpr:
        return BufferLoad(self, as_tuple(indices))

    def access_ptr(
        self,
        access_mask: Any,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
        extent: Any = None,
    ) -> PrimExpr:
        """The address `offset` elements past the first. Whatever the mask, it may be read and written."""
        flat = Buffer(self.data, self.dtype, (convert(1),), self.name, elem_offset=self.elem_offset)
        return Call(HANDLE, "tir.address_of", [BufferLoad(flat, [offset])])

    def same_as(self, other: Any) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def decl_buffer(
    shape: Any,
    dtype: Any = None,
    name: str = "buffer",
    data: Var | None = None,
    strides: Sequence[Any] | None = None,
    elem_offset: Any = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
) -> Buffer:
    """Declare a buffer.

    A non-zero `offset_factor` makes the offset a variable, as a tensor intrinsic needs. With `buffer_type`
    "auto_broadcast", an axis whose extent is 1 at the call gets stride 0.
    """
    extents, dtype = tuple(map(convert, as_tuple(shape))), DataType(dtype or "float32")
    if buffer_type not in ("", "auto_broadcast"):
        raise TVMError(f"Unknown buffer_type {buffer_type!r} for buffer {name}; use '' or 'auto_broadcast'.")
    if buffer_type and not strides:
        strides = [Var(f"{name}.stride{axis}", INT32) for axis in range(len(extents))]
    if strides and len(strides) != len(extents):
        raise TVMError(f"Buffer {name} has {len(extents)} axes but {len(strides)} strides.")
    if elem_offset is None:
        elem_offset = Var(f"{name}.elem_offset", INT32) if offset_factor else 0
    if data is None:
        data = Var(name, PointerType(dtype, scope or "global"))
    steps = tuple(map(convert, strides or ()))
    alignment = max(data_alignment, 0)
    return Buffer(
        data, dtype, extents, name, steps, convert(elem_offset), alignment, offset_factor, buffer_type
    )
