"""Convolutions. The first input of each is its padded data, which schedules often inline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched import te
from tensorsched.te.tensor import Tensor
from tensorsched.topi.nn.spacing import pad
from tensorsched.topi.nn.utils import axes_in, get_pad_tuple, per_axis, window_counts
from tensorsched.topi.utils import define, differ, misfit, updated

_KERNEL_LAYOUTS = {"NCHW": "OIHW", "NHWC": "HWIO", "HWCN": "HWIO"}


def _convolve(
    data: Tensor,
    weights: Tensor,
    window: tuple[Any, Any, Any],
    layouts: tuple[str, str],
    dtype: Any,
    name: str,
) -> Tensor:
    """`window` is (strides, padding, dilation). A depthwise kernel has O filters for each channel."""
    is_depthwise = name.startswith("depthwise")
    channel, *image = axes_in(layouts[0], "CHW", data, name)
    kernel_axes = axes_in(layouts[1], "OIHW", weights, name)
    filters, depth, *kernel = (weights.shape[n] for n in kernel_axes)
    if differ([depth], [data.shape[channel]]):
        raise misfit(name, "a kernel for as many channels as the data has", data, weights)
    strides, dilation = per_axis(window[0], 2, "strides"), per_axis(window[2], 2, "dilation")
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    widths, zeros = get_pad_tuple(window[1], spans), [0] * data.ndim
    padded = pad(data, updated(zeros, image, widths[:2]), updated(zeros, image, widths[2:]), name="pad_temp")
    rc, ry, rx = (
        te.reduce_axis((0, n), each) for n, each in zip((depth, *kernel), ("rc", "ry", "rx"), strict=True)
    )

    def element(*i: Any) -> Any:
        source, chosen = (i[channel] // filters, i[channel] % filters) if is_depthwise else (rc, i[channel])
        y, x = (i[image[n]] * strides[n] + tap * dilation[n] for n, tap in enumerate((ry, rx)))
        pixel = padded(*updated(i, [channel, *image], [source, y, x]))
        weight = weights(*updated([0] * weights.ndim, kernel_axes, [chosen, source, ry, rx]))
        product = pixel.astype(dtype or data.dtype) * weight.astype(dtype or data.dtype)
        return te.sum(product, [ry, rx] if is_depthwise else [rc, ry, rx])

    extents = [filters * depth if is_depthwise else filters, *window_counts(padded, image, spans, strides)]
    return define(updated(data.shape, [channel, *image], extents), element, name, name)


def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Any,
    padding: Any,
    dilation: Any,
    data_layout: str = "NCHW",
    kernel_layout: str = "",
    out_dtype: Any = None,
) -> Tensor:
    """Cross-correlation. The kernel is OIHW for NCHW data and HWIO for NHWC and HWCN, unless it is named."""
    layouts = data_layout, kernel_layout or _KERNEL_LAYOUTS.get(data_layout, "OIHW")
    return _convolve(
        input, filter, (strides, padding, dilation), layouts, out_dtype, f"conv2d_{data_layout.lower()}"
    )


def _in_layouts(name: str, *layouts: Any) -> Callable[..., Tensor]:
    def operator(
        Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any, out_dtype: Any = None
    ) -> Tensor:
        return _convolve(Input, Filter, (stride, padding, dilation), layouts, out_dtype, name)

    operator.__name__ = operator.__qualname__ = name
    return operator


conv2d_nchw = _in_layouts("conv2d_nchw", "NCHW", "OIHW")
conv2d_nhwc = _in_layouts("conv2d_nhwc", "NHWC", "HWIO")
conv2d_hwcn = _in_layouts("conv2d_hwcn", "HWCN", "HWIO")
depthwise_conv2d_nchw = _in_layouts("depthwise_conv2d_nchw", "NCHW", "IOHW")
