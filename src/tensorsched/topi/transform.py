"""Operators that move elements and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched import tir
from tensorsched.error import refusal
from tensorsched.te.tensor import Tensor
from tensorsched.tir.reducer import as_tuple
from tensorsched.topi import tag
from tensorsched.topi.broadcast import where as where
from tensorsched.topi.creation import arange as arange
from tensorsched.topi.creation import one_hot as one_hot
from tensorsched.topi.utils import (
    axis_number,
    axis_numbers,
    define,
    differ,
    equal_const_int,
    get_const_int,
    misfit,
    one_of,
    ravel_index,
    replaced,
    simplify,
    unravel_index,
    updated,
)


def view(a: Tensor, shape: Sequence[Any], source: Callable[[Any], Sequence[Any]], name: str) -> Tensor:
    """The tensor whose element at `index` is that of `a` at `source(index)`."""
    return define(shape, lambda *i: a(*source(i)), f"T_{name}", tag.INJECTIVE)


def reshape(a: Tensor, newshape: Any) -> Tensor:
    """The same elements in row-major order. One extent may be -1, to be worked out."""
    shape, size = list(as_tuple(newshape)), _size(a.shape)
    open_axes = [n for n, extent in enumerate(shape) if equal_const_int(extent, -1)]
    if len(open_axes) == 1:
        shape[open_axes[0]] = simplify(size // _size(replaced(shape, open_axes[0])))
    if differ([_size(shape)], [size]):
        raise misfit("reshape", f"as many elements as the shape {newshape} has", a)
    return view(a, shape, lambda i: unravel_index(ravel_index(_wide(i, size), shape), a.shape), "reshape")


def _size(shape: Sequence[Any]) -> Any:
    return math.prod(simplify(extent) for extent in shape)


def _wide(indices: Sequence[Any], size: Any) -> list[Any]:
    """Indices in a dtype that can count `size` elements."""
    return [index if isinstance(size, int) and size < 2**31 else index.astype("int64") for index in indices]


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = axis_numbers(axes, a.ndim, "transpose") if axes else range(a.ndim)[::-1]
    if len(order) != a.ndim:
        raise misfit("transpose", f"one axis for each of {axes}", a)
    return view(a, [a.shape[n] for n in order], lambda i: updated(i, order, i), "transpose")


def expand_dims(a: Tensor, axis: int, num_newaxis: int = 1) -> Tensor:
    axis = axis_number(axis, a.ndim + 1, "expand_dims")
    if num_newaxis < 0:
        raise refusal(f"expand_dims cannot add {num_newaxis} axes.")
    shape = [*a.shape[:axis], *[1] * num_newaxis, *a.shape[axis:]]
    return view(a, shape, lambda i: i[:axis] + i[axis + num_newaxis :], "expand_dims")


def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    units = [n for n, extent in enumerate(a.shape) if equal_const_int(extent, 1)]
    dropped = units if axis is None else axis_numbers(axis, a.ndim, "squeeze")
    if any(differ([a.shape[n]], [1]) for n in dropped):
        raise misfit("squeeze", f"an extent of 1 on axis {axis}", a)
    kept = [n for n in range(a.ndim) if n not in dropped]
    return view(a, [a.shape[n] for n in kept], lambda i: updated([0] * a.ndim, kept, i), "squeeze")


def flip(a: Tensor, axis: int = 0) -> Tensor:
    axis = axis_number(axis, a.ndim, "flip")
    return view(a, a.shape, lambda i: replaced(i, axis, a.shape[axis] - 1 - i[axis]), "flip")


def repeat(a: Tensor, repeats: Any, axis: int) -> Tensor:
    """Each element `repeats` times in a row."""
    axis = axis_number(axis, a.ndim, "repeat")
    shape = replaced(a.shape, axis, a.shape[axis] * repeats)
    return view(a, shape, lambda i: replaced(i, axis, unravel_index(i[axis], [1, repeats])[0]), "repeat")


def tile(a: Tensor, reps: Any) -> Tensor:
    """The whole tensor `reps[n]` times along each axis, the last axes matching."""
    counts = [*[1] * (a.ndim - len(as_tuple(reps))), *as_tuple(reps)]
    added = len(counts) - a.ndim
    shape = counts[:added] + [count * extent for count, extent in zip(counts[added:], a.shape, strict=True)]

    def source(i: Any) -> list[Any]:
        return [
            unravel_index(index, [1, extent])[1] for index, extent in zip(i[added:], a.shape, strict=True)
        ]

    return view(a, shape, source, "tile")


def concatenate(a_tuple: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not a_tuple:
        raise misfit("concatenate", "tensors")
    first = a_tuple[0]
    axis = axis_number(axis, first.ndim, "concatenate")
    if any(
        a.ndim != first.ndim or differ(replaced(a.shape, axis), replaced(first.shape, axis)) for a in a_tuple
    ):
        raise misfit("concatenate", f"shapes that differ only on axis {axis}", *a_tuple)
    starts = list(itertools.accumulate((a.shape[axis] for a in a_tuple), initial=0))

    def element(i: Any, begin: int, end: int) -> Any:
        """Halving the candidates keeps the conditions few."""
        if end - begin == 1:
            return a_tuple[begin](*replaced(i, axis, i[axis] - starts[begin]))
        middle = (begin + end) // 2
        return tir.if_then_else(i[axis] < starts[middle], element(i, begin, middle), element(i, middle, end))

    shape = replaced(first.shape, axis, simplify(starts[-1]))
    return define(shape, lambda *i: element(i, 0, len(a_tuple)), "T_concat", tag.INJECTIVE)


def stack(a: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not a or any(differ(each.shape, a[0].shape) for each in a):
        raise misfit("stack", "tensors of one shape", *a)
    axis = axis_number(axis, a[0].ndim + 1, "stack")
    return concatenate([expand_dims(each, axis) for each in a], axis)


def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut an axis into a number of equal parts, or at each of a list of indices."""
    axis = axis_number(axis, ary.ndim, "split")
    extent, cuts = ary.shape[axis], indices_or_sections
    if not hasattr(cuts, "__len__"):
        parts = get_const_int(cuts)
        if parts < 1 or differ([extent % parts], [0]):
            raise misfit("split", f"an axis {axis} that divides into {parts} parts", ary)
        cuts = [extent // parts * n for n in range(1, parts)]

    def part(begin: Any, end: Any) -> Tensor:
        length = simplify(end - begin)
        if isinstance(length, int) and length < 0:
            raise misfit("split", f"the indices {cuts} to rise within axis {axis}", ary)
        return view(
            ary, replaced(ary.shape, axis, length), lambda i: replaced(i, axis, i[axis] + begin), "split"
        )

    return list(itertools.starmap(part, itertools.pairwise([0, *map(simplify, cuts), extent])))


def _slice(extent: Any, begin: Any, end: Any, step: int, slice_mode: str) -> tuple[Any, Any]:
    """The first index and the length of a slice, by Python's rules."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(index: Any, default: Any) -> Any:
        if index is None:
            return default
        index = simplify(index)
        if isinstance(index, int):  # It is often the greatest int64, which must not overflow.
            index = max(min(index, 2**62), -(2**62))
        index = tir.convert(index)
        return tir.min(tir.max(tir.if_then_else(index < 0, index + extent, index), low), high)

    first = clamped(begin, low if step > 0 else high)
    if slice_mode == "size" and end is not None:
        end = None if get_const_int(end) < 0 else first + end
    distance = clamped(end, high if step > 0 else low) - first
    return simplify(first), simplify(tir.max(-(-distance // step), 0))


def strided_slice(
    a: Tensor, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end"
) -> Tensor:
    """`a[begin:end:stride]` on each of `axes`. In the mode "size", `end` holds lengths, or -1 for all."""
    one_of(slice_mode, ("end", "size"), "The slice_mode of strided_slice")
    if any(isinstance(each, Tensor) for each in (begin, end, strides)):
        raise refusal(
            "strided_slice needs lists of numbers or of te.vars: a shape cannot depend on a tensor."
        )
    chosen = range(a.ndim) if axes is None else axis_numbers(axes, a.ndim, "strided_slice")
    strides = () if strides is None or slice_mode == "size" else strides
    if max(len(begin), len(end), len(strides)) > len(chosen):
        raise misfit("strided_slice", "an axis for each begin, end and stride", a)
    shape, firsts, steps = list(a.shape), [0] * a.ndim, [1] * a.ndim
    for axis, start, stop, step in itertools.zip_longest(chosen, begin, end, strides):
        steps[axis] = 1 if step is None else get_const_int(step)
        if steps[axis] == 0:
            raise refusal(f"strided_slice is given a stride of 0 for axis {axis} of {a.name}.")
        firsts[axis], shape[axis] = _slice(a.shape[axis], start, stop, steps[axis], slice_mode)
    return view(a, shape, lambda i: [firsts[n] + i[n] * steps[n] for n in range(a.ndim)], "strided_slice")


def take(
    a: Tensor, indices: Tensor, axis: int | None = None, batch_dims: int = 0, mode: str = "clip"
) -> Tensor:
    """The slices of `a` at `indices`. One out of range is clipped, wrapped, or in the mode "fast" an error.

    The first `batch_dims` axes of the two are matched. With no axis, `a` counts as flat.
    """
    one_of(mode, ("clip", "wrap", "fast"), "The mode of take")
    if axis is None:
        a, axis, batch_dims = reshape(a, [_size(a.shape)]), 0, 0
    place = axis_number(axis, a.ndim, "take")
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not 0 <= batch <= place or differ(a.shape[:batch], indices.shape[:batch]):
        raise misfit("take", f"{batch_dims} matching batch axes ahead of axis {axis}", a, indices)
    extent, after = a.shape[place], place + indices.ndim - batch

    def source(i: Any) -> list[Any]:
        index = indices(*i[:batch], *i[place:after])
        index = index if index.dtype.is_signed else index.astype("int64")
        if mode != "fast":
            index = index % extent if mode == "wrap" else tir.min(tir.max(index, 0), extent - 1)
        return [*i[:place], index, *i[after:]]

    return view(a, replaced(a.shape, place, *indices.shape[batch:]), source, "take")


def gather(data: Tensor, axis: int, indices: Tensor) -> Tensor:
    """For axis 0, `out[i, j] = data[indices[i, j], j]`."""
    axis = axis_number(axis, data.ndim, "gather")
    if indices.ndim != data.ndim:
        raise misfit("gather", "indices of the data's rank", data, indices)
    return view(data, indices.shape, lambda i: replaced(i, axis, indices(*i)), "gather")
