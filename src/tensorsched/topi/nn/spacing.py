"""Operators that spread or regroup the pixels of an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched import te
from tensorsched.te.tensor import Tensor
from tensorsched.tir.operators import cast
from tensorsched.topi import tag
from tensorsched.topi.nn.utils import axes_in, per_axis
from tensorsched.topi.transform import reshape, view
from tensorsched.topi.utils import (
    define,
    differ,
    equal_const_int,
    misfit,
    one_of,
    prod,
    ravel_index,
    simplify,
    unravel_index,
    updated,
)


def pad(
    data: Tensor,
    pad_before: Sequence[Any],
    pad_after: Sequence[Any] | None = None,
    pad_value: Any = 0.0,
    name: str = "PadInput",
    attrs: Mapping[str, Any] | None = None,
) -> Tensor:
    """`data` with a border of `pad_value`, the same on both sides unless `pad_after` is given."""
    after = pad_after or pad_before
    if not len(pad_before) == len(after) == data.ndim:
        raise misfit("pad", f"an axis for each of the widths {pad_before} and {after}", data)

    def element(*i: Any) -> Any:
        inner = [index - width for index, width in zip(i, pad_before, strict=True)]
        inside = [inner[n] >= 0 for n in range(data.ndim) if not equal_const_int(pad_before[n], 0)]
        inside += [inner[n] < data.shape[n] for n in range(data.ndim) if not equal_const_int(after[n], 0)]
        return te.if_then_else(te.all(*inside), data(*inner), cast(pad_value, data.dtype))

    shape = [simplify(sum(parts)) for parts in zip(data.shape, pad_before, after, strict=True)]
    padded = define(shape, element, name, f"{tag.INJECTIVE},pad")
    padded.op.attrs.update(attrs or {})
    return padded


def dilate(
    data: Tensor, strides: Sequence[Any], dilation_value: Any = 0.0, name: str = "DilatedInput"
) -> Tensor:
    """`data` with its elements `strides` apart, and `dilation_value` between them."""
    steps = per_axis(strides, data.ndim, "strides of dilate")

    def element(*i: Any) -> Any:
        is_hit = te.all(*(index % step == 0 for index, step in zip(i, steps, strict=True)))
        value = data(*(index // step for index, step in zip(i, steps, strict=True)))
        return te.if_then_else(is_hit, value, cast(dilation_value, data.dtype))

    shape = [simplify((extent - 1) * step + 1) for extent, step in zip(data.shape, steps, strict=True)]
    return define(shape, element, name, f"{tag.INJECTIVE},dilate")


def flatten(data: Tensor) -> Tensor:
    """All axes but the first as one."""
    return reshape(data, [data.shape[0], prod(data.shape[1:])])


def depth_to_space(data: Tensor, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Tensor:
    """Spread channels over square blocks. They count (row, column, depth) in DCR, and depth first in CRD."""
    one_of(mode, ("DCR", "CRD"), "The mode of depth_to_space")
    axes = axes_in(layout, "CHW", data, "depth_to_space")
    (block,), (channels, height, width) = per_axis(block_size, 1, "block_size"), (data.shape[n] for n in axes)
    if differ([channels % block**2], [0]):
        raise misfit("depth_to_space", f"a multiple of {block**2} channels", data)
    depth = channels // block**2

    def source(i: Any) -> list[Any]:
        c, y, x = (i[n] for n in axes)
        cell = y % block * block + x % block
        channel = ravel_index([cell, c], [block**2, depth]) if mode == "DCR" else c * block**2 + cell
        return updated(i, axes, [channel, y // block, x // block])

    return view(
        data, updated(data.shape, axes, [depth, height * block, width * block]), source, "depth_to_space"
    )


def space_to_depth(data: Tensor, block_size: int, layout: str = "NCHW") -> Tensor:
    """The inverse of `depth_to_space`."""
    axes = axes_in(layout, "CHW", data, "space_to_depth")
    (block,), (depth, height, width) = per_axis(block_size, 1, "block_size"), (data.shape[n] for n in axes)
    if differ([height % block, width % block], [0, 0]):
        raise misfit("space_to_depth", f"a height and a width that are multiples of {block}", data)

    def source(i: Any) -> list[Any]:
        c, y, x = (i[n] for n in axes)
        row, column, channel = unravel_index(c, [block, block, depth])
        return updated(i, axes, [channel, y * block + row, x * block + column])

    shape = updated(data.shape, axes, [depth * block**2, height // block, width // block])
    return view(data, shape, source, "space_to_depth")
