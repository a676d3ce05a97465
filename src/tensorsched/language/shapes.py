"""Making tiles, and rearranging their elements."""

from __future__ import annotations

import math
import operator
from typing import Any

from tensorsched.arith import Facts
from tensorsched.language import dtypes
from tensorsched.language.arithmetic import cast, converted, promoted, where
from tensorsched.language.core import (
    builtin,
    checked_axis,
    checked_shape,
    common_shape,
    current,
    described,
    kept_if_costly,
    made,
    method,
    positions,
    rearranged,
    spread,
    tensor,
    to_tensor,
)
from tensorsched.language.debugging import device_assert
from tensorsched.language.math import minimum
from tensorsched.tir.blocks import Shape, extents_of


def _grid_axis(axis: Any) -> int:
    if operator.index(axis) not in range(3):
        raise ValueError(f"The axis of a grid is 0, 1 or 2, not {axis}.")
    return operator.index(axis)


@builtin
def program_id(axis: Any) -> Any:
    return tensor(current().program_ids[_grid_axis(axis)], (), dtypes.int32)


@builtin
def num_programs(axis: Any) -> Any:
    return tensor(current().grid[_grid_axis(axis)], (), dtypes.int32)


@builtin
def arange(start: Any, end: Any) -> Any:
    start, end = operator.index(start), operator.index(end)
    if end <= start:
        raise ValueError(f"arange's end, {end}, must be greater than its start, {start}")
    if (end - start).bit_count() != 1:
        raise ValueError("arange's range must be a power of 2")
    if start < -(2**31) or end > 2**31:
        raise ValueError("arange's values must fit in int32")
    return positions(checked_shape([end - start]), 0) + start


@builtin
def full(shape: Any, value: Any, dtype: Any) -> Any:
    shape, element = checked_shape(shape), converted(value, dtypes.as_dtype(dtype))
    if element.numel != 1:
        raise TypeError(f"full takes one value, but got {described(value)}.")
    return made(element.expr, shape, dtype)


@builtin
def zeros(shape: Any, dtype: Any) -> Any:
    return full(shape, 0, dtype)


@builtin
def zeros_like(input: Any) -> Any:
    return zeros(to_tensor(input).shape, to_tensor(input).dtype)


def _listed(items: tuple[Any, ...]) -> Any:
    """For functions that take `(2, 4)` as well as `2, 4`."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items


@method
def broadcast_to(input: Any, *shape: Any) -> Any:
    x, extents = to_tensor(input), checked_shape(_listed(shape))
    if common_shape(x.shape, extents) != extents:
        raise ValueError(f"Cannot broadcast the shape {list(x.shape)} to {list(extents)}.")
    return made(spread(x, extents), extents, x.dtype)


@builtin
def broadcast(input: Any, other: Any) -> Any:
    shape = common_shape(to_tensor(input).shape, to_tensor(other).shape)
    return broadcast_to(input, shape), broadcast_to(other, shape)


@method
def reshape(input: Any, *shape: Any, can_reorder: bool = False) -> Any:
    x, extents = to_tensor(input), checked_shape(_listed(shape))
    if math.prod(extents) != x.numel:
        raise ValueError(
            f"Cannot reshape {list(x.shape)} to {list(extents)}: the numbers of elements differ."
        )

    def stride(shape: Shape, axis: int) -> int:
        return math.prod(shape[axis + 1 :])

    def source(*indices: Any) -> list[Any]:
        if [n for n in extents if n > 1] == [n for n in x.shape if n > 1]:
            moving = iter([index for index, extent in zip(indices, extents, strict=True) if extent > 1])
            return [next(moving) if extent > 1 else 0 for extent in x.shape]
        flat, facts = (
            sum(index * stride(extents, n) for n, index in enumerate(indices)),
            Facts().within(extents_of(extents)),
        )
        return [facts.simplify(flat // stride(x.shape, n) % extent) for n, extent in enumerate(x.shape)]

    return rearranged(x, extents, source)


@method
def view(input: Any, *shape: Any) -> Any:
    return reshape(input, *shape)


@method
def ravel(x: Any, can_reorder: bool = False) -> Any:
    return reshape(x, to_tensor(x).numel)


@method
def item(input: Any) -> Any:
    return reshape(input, ())


@method
def expand_dims(input: Any, axis: Any) -> Any:
    x, axes = to_tensor(input), axis if isinstance(axis, tuple | list) else [axis]
    rank = len(x.shape) + len(axes)
    added, extents = {checked_axis(each, rank) for each in axes}, iter(x.shape)
    if len(added) < len(axes):
        raise ValueError(f"expand_dims is given the same axis twice in {axis}.")
    return reshape(x, [1 if position in added else next(extents) for position in range(rank)])


@method
def unsqueeze(x: Any, dim: Any) -> Any:
    return expand_dims(x, dim)


@method
def squeeze(x: Any, dim: Any) -> Any:
    axis = checked_axis(dim, len(x.shape))
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


@method
def __getitem__(x: Any, slices: Any) -> Any:
    slices = slices if isinstance(slices, tuple) else (slices,)
    if not all(each is None or (isinstance(each, slice) and each == slice(None)) for each in slices):
        raise TypeError(
            "A tile takes only `None` and `:` as indices. Pick elements with tl.where or tl.gather."
        )
    return expand_dims(x, [position for position, each in enumerate(slices) if each is None])


@method
def permute(input: Any, *dims: Any) -> Any:
    x, order = to_tensor(input), list(map(operator.index, _listed(dims)))
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{order} is not an order of the {len(x.shape)} axes of this tile.")
    shape = tuple(x.shape[axis] for axis in order)
    return rearranged(x, shape, lambda *indices: [indices[order.index(axis)] for axis in range(len(order))])


@method
def trans(input: Any, *dims: Any) -> Any:
    """`permute`, which by default swaps the last two axes."""
    rank = len(to_tensor(input).shape)
    if rank < 2 and not dims:
        raise ValueError(f"Cannot transpose {described(input)}: it needs two axes.")
    return permute(input, _listed(dims) or (*range(rank - 2), rank - 1, rank - 2))


def along(x: Any, axis: int, extent: int, source: Any) -> Any:
    """The tile whose index `i` along `axis`, of this extent, is that of `x` at `source(i)`."""
    shape = checked_shape((*x.shape[:axis], extent, *x.shape[axis + 1 :]))
    return rearranged(x, shape, lambda *at: [*at[:axis], source(at[axis]), *at[axis + 1 :]])


@method
def flip(x: Any, dim: Any = None) -> Any:
    axis = checked_axis(-1 if dim is None else dim, len(x.shape))
    return along(x, axis, x.shape[axis], lambda index: x.shape[axis] - 1 - index)


@builtin
def join(a: Any, b: Any) -> Any:
    """Two tiles side by side, along a new last axis."""
    x, y = to_tensor(a), to_tensor(b)
    x, y = broadcast(*((x, y) if x.dtype == y.dtype else promoted(a, b)))
    return where(positions((2,), 0) == 0, expand_dims(x, -1), expand_dims(y, -1))


@method
def split(a: Any) -> Any:
    """The two halves of a last axis of extent 2."""
    if to_tensor(a).shape[-1:] != (2,):
        raise ValueError(f"split needs a last axis of extent 2, but got {described(a)}.")
    return tuple(
        rearranged(a, a.shape[:-1], lambda *indices, half=half: [*indices, half]) for half in range(2)
    )


@builtin
def interleave(a: Any, b: Any) -> Any:
    joined = join(a, b)
    return reshape(joined, *joined.shape[:-2], math.prod(joined.shape[-2:]))


@builtin
def cat(input: Any, other: Any, can_reorder: bool = False, dim: Any = 0) -> Any:
    if input.shape != other.shape:
        raise ValueError(
            f"cat needs tiles of one shape, but got {list(input.shape)} and {list(other.shape)}."
        )
    axis = checked_axis(dim, len(input.shape))
    extent = input.shape[axis]
    first, second = (
        along(kept_if_costly(x), axis, 2 * extent, lambda index: index % extent) for x in (input, other)
    )
    return where(positions(first.shape, axis) < extent, first, second)


@method
def gather(src: Any, index: Any, axis: Any) -> Any:
    """`src[..., index[..., i, ...], ...]` along `axis`."""
    axis = checked_axis(axis, len(src.shape))
    others = [x.shape[:axis] + x.shape[axis + 1 :] for x in (src, index)]
    if not index.dtype.is_int() or len(index.shape) != len(src.shape) or others[0] != others[1]:
        raise ValueError(
            f"gather along axis {axis} of {described(src)} cannot be indexed by {described(index)}."
        )
    extent = src.shape[axis]
    device_assert((index >= 0) & (index < extent), f"An index of tl.gather is outside 0 to {extent - 1}.")
    inside = cast(index, dtypes.int32) & extent - 1
    return along(kept_if_costly(src), axis, index.shape[axis], lambda _: inside.expr)


@builtin
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> Any:
    """From a row-major position to one that goes down the columns of each band of `size_g` rows."""
    position, band = to_tensor(i * size_j + j), size_g * size_j
    top = position // band * size_g
    height = minimum(size_i - top, size_g)
    return top + position % band % height, position % band // height
