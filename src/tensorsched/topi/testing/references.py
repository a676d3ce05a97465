"""Operators in NumPy. Images are NCHW unless a layout is given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorsched.topi.nn.utils import get_pad_tuple, per_axis
from tensorsched.topi.utils import one_of

Array = np.ndarray


def _taps(
    image: Array, kernel: Sequence[int], strides: Sequence[int], steps: Sequence[int]
) -> Iterator[Array]:
    """For each place in a window over the last axes, in row-major order, its element of every window."""
    for tap in np.ndindex(*kernel):
        ends = [
            n - (size - 1 - t) * step
            for n, size, t, step in zip(image.shape[-len(tap) :], kernel, tap, steps, strict=True)
        ]
        slices: list[Any] = [..., *map(slice, np.multiply(tap, steps), ends, strides)]
        yield image[*slices]


def conv2d_nchw_python(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Array:
    top, left, bottom, right = get_pad_tuple(padding, w_np.shape[2:])
    wide = np.result_type(a_np, w_np, np.int64)
    padded = np.pad(a_np.astype(wide), [(0, 0), (0, 0), (top, bottom), (left, right)])
    padded = padded.reshape(len(a_np), groups, -1, *padded.shape[2:])
    weights = np.moveaxis(w_np.astype(wide).reshape(groups, len(w_np) // groups, w_np.shape[1], -1), -1, 0)
    taps = _taps(padded, w_np.shape[2:], per_axis(stride, 2, "stride"), (1, 1))
    total: Any = sum(
        np.einsum("ngchw,goc->ngohw", *pair, optimize=True) for pair in zip(taps, weights, strict=True)
    )
    return total.reshape(len(a_np), -1, *total.shape[3:]).astype(a_np.dtype)


def poolnd_python(
    np_data: Array,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding_before: Sequence[int],
    padding_after: Sequence[int],
    pool_type: str,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
    dtype: str = "float32",
    layout: str | None = None,
) -> Array:
    one_of(pool_type, ("max", "avg"), "The pool_type")
    last = list(range(-len(kernel), 0))
    letters = [letter for letter in layout or "" if letter.isalpha()]
    axes = [letters.index(letter) for letter in "DHW"[last[0] :]] if layout else last
    image = np.moveaxis(np_data.astype(dtype), axes, last)
    whole = [(0, 0)] * (image.ndim - len(kernel))

    def taps(values: Array, border: Any, beyond: Any) -> Array:
        padded = np.pad(
            values, [*whole, *zip(padding_before, padding_after, strict=True)], constant_values=border
        )
        padded = np.pad(
            padded, whole + [(0, (step - 1) * ceil_mode) for step in strides], constant_values=beyond
        )
        return np.stack(list(_taps(padded, kernel, strides, dilation)))

    is_float = image.dtype.kind == "f"
    if pool_type == "max":
        least = np.finfo(dtype).min if is_float else np.iinfo(dtype).min
        result = taps(image, least, least).max(axis=0)
    else:
        counts = taps(np.ones(image.shape, bool), count_include_pad, False).sum(axis=0)
        result = taps(image, 0, 0).sum(axis=0, dtype="float64" if is_float else dtype) / np.maximum(counts, 1)
    return np.moveaxis(result.astype(dtype), last, axes)


def log_softmax_python(a_np: Array, axis: int = 1) -> Array:
    shifted = a_np - a_np.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_python(a_np: Array, axis: int = 1) -> Array:
    powers = np.exp(a_np - a_np.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def dilate_python(
    input_np: Array, strides: Sequence[int], dilation_value: float = 0.0, out_dtype: Any = None
) -> Array:
    shape = [(extent - 1) * step + 1 for extent, step in zip(input_np.shape, strides, strict=True)]
    result = np.full(shape, dilation_value, out_dtype or input_np.dtype)
    result[*(slice(None, None, step) for step in strides)] = input_np
    return result


def strided_slice_python(
    data: Array, begin: Any, end: Any, strides: Any, slice_mode: str = "end", axes: Any = None
) -> Array:
    slices = [slice(None)] * data.ndim
    chosen = range(data.ndim) if axes is None else axes
    for axis, start, stop, step in itertools.zip_longest(
        chosen, begin, end, () if strides is None else strides
    ):
        if slice_mode == "size":
            start = slice(start, None).indices(data.shape[axis])[0]
            stop, step = None if stop is None or stop < 0 else start + stop, None
        slices[axis] = slice(start, stop, step)
    return data[*slices]


def gather_python(data: Array, axis: int, indices: Array) -> Array:
    places: list[Any] = list(np.indices(indices.shape))
    places[axis] = indices
    return data[*places]


def depth_to_space_python(data: Array, block_size: int, mode: str = "DCR") -> Array:
    batch, _, height, width = data.shape
    if mode == "DCR":
        blocks = data.reshape(batch, block_size, block_size, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = data.reshape(batch, -1, block_size, block_size, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, -1, height * block_size, width * block_size)


def space_to_depth_python(data: Array, block_size: int) -> Array:
    corners = np.ndindex(block_size, block_size)
    return np.concatenate([data[..., y::block_size, x::block_size] for y, x in corners], axis=1)


def one_hot(indices: Array, on_value: Any, off_value: Any, depth: int, axis: int, dtype: Any) -> Array:
    is_on = np.moveaxis(np.equal.outer(indices, np.arange(depth)), -1, axis)
    return np.where(is_on, on_value, off_value).astype(dtype)
