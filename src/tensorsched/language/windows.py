"""Block pointers and tensor descriptors: a strided tensor, and a tile-sized window on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorsched.language import dtypes, memory
from tensorsched.language.arithmetic import cast
from tensorsched.language.core import (
    builtin,
    checked_axis,
    checked_shape,
    described,
    positions,
    tensor,
    to_tensor,
)
from tensorsched.tir.reducer import as_tuple


@dataclass(frozen=True)
class Window:
    base: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    block_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.base, tensor) or not self.base.dtype.is_ptr() or self.base.shape:
            raise TypeError(f"The base must be one pointer, but it is {described(self.base)}.")
        self.checked("shape", self.shape)
        self.checked("strides", self.strides)

    def checked(self, name: str, values: Any) -> tuple[Any, ...]:
        values = tuple(map(to_tensor, as_tuple(values)))
        if len(values) != len(self.block_shape) or not all(x.dtype.is_int() and not x.shape for x in values):
            raise ValueError(
                f"{name} needs an integer for each of the {len(self.block_shape)} axes of the block."
            )
        return values

    def elements(
        self, offsets: Any, bounded: Sequence[int], padding: str, rows: Any = None
    ) -> tuple[Any, Any, Any]:
        """The pointers of the window at `offsets`, their mask along `bounded`, and the padding.

        `rows` is a tile of indices that stands in for those of the first axis.
        """
        if padding not in ("", "zero", "nan") or (
            padding == "nan" and not self.base.dtype.element_ty.is_floating()
        ):
            raise ValueError(f"The padding is 'zero', or 'nan' for floats, not {padding!r}.")
        pointer, mask = self.base, to_tensor(True)
        for axis, start in enumerate(self.checked("offsets", offsets)):
            index = start + positions(self.block_shape, axis) if axis or rows is None else rows
            pointer += cast(index, dtypes.int64) * self.strides[axis]
            if axis in bounded:
                mask &= (index >= 0) & (index < self.shape[axis])
        return pointer, mask, math.nan if padding == "nan" else 0


@dataclass(frozen=True)
class block_pointer(Window):
    offsets: tuple[Any, ...]

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    type = dtype

    def unpacked(self, mask: Any, other: Any, boundary_check: Any, padding: str = "") -> tuple[Any, Any, Any]:
        if mask is not None or other is not None:
            raise ValueError("A block pointer takes boundary_check and padding_option, not mask and other.")
        axes = as_tuple(boundary_check)
        bounded = [checked_axis(axis, len(self.shape)) for axis in axes if axis is not None]
        return self.elements(self.offsets, bounded, padding or "")

    def advance(self, offsets: Any) -> block_pointer:
        steps = zip(self.offsets, self.checked("offsets", offsets), strict=True)
        return replace(self, offsets=tuple(start + cast(step, start.dtype) for start, step in steps))

    load, store = memory.load, memory.store


@dataclass(frozen=True)
class tensor_descriptor(Window):
    """Every access is kept inside the tensor."""

    padding: str = "zero"

    @property
    def dtype(self) -> Any:
        return self.base.dtype.element_ty

    @property
    def block_type(self) -> dtypes.block_type:
        return dtypes.block_type(self.dtype, self.block_shape)

    def _rows(self, x_offsets: Any, y_offset: Any) -> tuple[Any, Any, Any]:
        if self.block_shape[:-1] != (1,):
            raise ValueError(f"Rows need a block_shape of [1, columns], not {list(self.block_shape)}.")
        if len(to_tensor(x_offsets).shape) != 1 or not x_offsets.dtype.is_int():
            raise TypeError(f"Rows are picked by integers along one axis, not by {described(x_offsets)}.")
        return self.elements((0, y_offset), (0, 1), self.padding, x_offsets[:, None])

    def gather(self, x_offsets: Any, y_offset: Any) -> Any:
        return memory.load(*self._rows(x_offsets, y_offset))

    def scatter(self, value: Any, x_offsets: Any, y_offset: Any) -> None:
        pointer, mask, _ = self._rows(x_offsets, y_offset)
        memory.store(pointer, value, mask)

    def load(self, offsets: Any, latency: Any = None) -> Any:
        return memory.load(*self.elements(offsets, range(len(self.shape)), self.padding))

    def _write(self, operation: Any, offsets: Any, value: Any) -> None:
        pointer, mask, _ = self.elements(offsets, range(len(self.shape)), "")
        operation(pointer, value, mask)

    store = functools.partialmethod(_write, memory.store)


for _name in ("add", "and", "or", "xor", "min", "max"):
    _relaxed = functools.partial(getattr(memory, f"atomic_{_name}"), sem="relaxed")
    setattr(tensor_descriptor, f"atomic_{_name}", functools.partialmethod(tensor_descriptor._write, _relaxed))


@builtin
def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> Any:
    """`order` is a hint: the strides tell how the tensor lies in memory."""
    extents, starts = checked_shape(as_tuple(block_shape)), tuple(map(to_tensor, as_tuple(offsets)))
    return block_pointer(base, as_tuple(shape), as_tuple(strides), extents, starts)


@builtin
def advance(base: Any, offsets: Any) -> Any:
    if not isinstance(base, block_pointer):
        raise TypeError(f"advance needs a block pointer, but got {described(base)}.")
    return base.advance(offsets)


for _function in (advance, block_pointer.advance):
    vars(_function)["unused_result"] = "It gives a new block pointer, and leaves the old one as it was."


@builtin
def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> Any:
    return tensor_descriptor(
        base, as_tuple(shape), as_tuple(strides), checked_shape(block_shape), padding_option
    )
