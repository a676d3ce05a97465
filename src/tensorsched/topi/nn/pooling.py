"""The maximum or the average of each window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorsched import te, tir
from tensorsched.te.tensor import Tensor
from tensorsched.topi import tag
from tensorsched.topi.nn.spacing import pad
from tensorsched.topi.nn.utils import axes_in, get_pad_tuple, per_axis, window_counts
from tensorsched.topi.utils import define, one_of, prod, simplify, updated


def _pool(
    data: Tensor,
    axes: Sequence[int],
    extents: Sequence[Any],
    window: Callable[[int, Any], tuple[Any, Any, Any]],
    counted: Callable[[int, Any], Any],
    pool_type: str,
    name: str,
) -> Tensor:
    """On pooled axis `n`, output `i` reads the (first, step, count) of `window(n, i)`.

    An average divides by the product of `counted(n, i)`.
    """
    one_of(pool_type, ("max", "avg"), "The pool_type")
    shape = updated(data.shape, axes, extents)

    def element(*i: Any) -> Any:
        windows = [window(n, i[axis]) for n, axis in enumerate(axes)]
        taps = [te.reduce_axis((0, count), f"rv{n}") for n, (_, _, count) in enumerate(windows)]
        indices = [first + tap * step for tap, (first, step, _) in zip(taps, windows, strict=True)]
        return (te.max if pool_type == "max" else te.sum)(data(*updated(i, axes, indices)), taps)

    if pool_type == "max":
        return define(shape, element, f"{name}_max", f"{name}_max")
    total = define(shape, element, f"{name}_sum", f"{name}_sum")

    def average(*i: Any) -> Any:
        count = te.max(prod(counted(n, i[axis]) for n, axis in enumerate(axes)), 1)
        # The count may not fit in a narrow dtype.
        wide = data.dtype if data.dtype.bits >= 32 else "float32" if data.dtype.is_float else "int32"
        return te.div(total(*i).astype(wide), count.astype(wide)).astype(data.dtype)

    return define(shape, average, f"{name}_avg", tag.ELEMWISE)


def _sliding_pool(letters: str) -> Callable[..., Tensor]:
    rank = len(letters)

    def pool(
        data: Tensor,
        kernel: Any,
        stride: Any,
        dilation: Any,
        padding: Any,
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = f"NC{letters}",
        count_include_pad: bool = True,
    ) -> Tensor:
        """`padding` lists the widths before the axes, then after. `ceil_mode` keeps a partial window."""
        axes = axes_in(layout, letters, data, pool.__name__)
        sizes, strides = per_axis(kernel, rank, "kernel"), per_axis(stride, rank, "stride")
        steps = per_axis(dilation, rank, "dilation")
        spans = [(size - 1) * step + 1 for size, step in zip(sizes, steps, strict=True)]
        widths, zeros = get_pad_tuple(padding, spans), [0] * data.ndim
        before, after = widths[:rank], widths[rank:]
        reach = [width + (each - 1) * bool(ceil_mode) for width, each in zip(after, strides, strict=True)]
        filler = tir.min_value(data.dtype) if pool_type == "max" else 0
        padded = data
        if not all(isinstance(width, int) and width == 0 for width in (*before, *reach)):
            padded = pad(data, updated(zeros, axes, before), updated(zeros, axes, reach), filler, "pad_temp")

        def counted(n: int, i: Any) -> Any:
            """How many taps fall on the data, or on it and its stated padding."""
            end = before[n] + data.shape[axes[n]]
            low, high = (0, end + after[n]) if count_include_pad else (before[n], end)
            first, last = (tir.ceildiv(edge - i * strides[n], steps[n]) for edge in (low, high))
            return te.max(te.min(last, sizes[n]) - te.max(first, 0), 0)

        extents = window_counts(padded, axes, spans, strides)
        window = lambda n, i: (i * strides[n], steps[n], sizes[n])
        return _pool(padded, axes, extents, window, counted, pool_type, "pool")

    pool.__name__ = pool.__qualname__ = f"pool{rank}d"
    return pool


pool1d, pool2d, pool3d = map(_sliding_pool, ("W", "HW", "DHW"))


def adaptive_pool(data: Tensor, output_size: Any, pool_type: str, layout: str = "NCHW") -> Tensor:
    """Pool an image down to `output_size`, with windows that cover it as evenly as they can."""
    axes, extents = axes_in(layout, "HW", data, "adaptive_pool"), per_axis(output_size, 2, "output_size")

    def window(n: int, i: Any) -> tuple[Any, Any, Any]:
        length = data.shape[axes[n]]
        if isinstance(rest := simplify(length % extents[n]), int) and rest == 0:
            return i * (length // extents[n]), 1, length // extents[n]
        first = i * length // extents[n]
        return first, 1, tir.ceildiv((i + 1) * length, extents[n]) - first

    return _pool(data, axes, extents, window, lambda n, i: window(n, i)[2], pool_type, "adaptive_pool")


def global_pool(data: Tensor, pool_type: str, layout: str = "NCHW") -> Tensor:
    return adaptive_pool(data, (1, 1), pool_type, layout)
