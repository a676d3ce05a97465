"""Reductions over one axis, several, or with `axis=None` all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched import te, tir
from tensorsched.te.tensor import Tensor
from tensorsched.tir import operators
from tensorsched.tir.reducer import extreme
from tensorsched.topi import tag
from tensorsched.topi.utils import axis_numbers, define, misfit, ravel_index

_product = te.comm_reducer(tir.multiply, lambda dtype: tir.const(1, dtype), "prod")
_all = te.comm_reducer(tir.all, lambda dtype: tir.const(True, dtype), "all")
_any = te.comm_reducer(tir.any, lambda dtype: tir.const(False, dtype), "any")


def reduce(data: Tensor, axis: Any, keepdims: bool, reducer: Callable[..., Any], name: str, kind: str) -> Any:
    """The tensor of `reducer(element, reduction axes)`."""
    reduced = (
        range(data.ndim) if axis is None else axis_numbers(axis, data.ndim, f"The reduction of {data.name}")
    )
    axes = {n: te.reduce_axis((0, data.shape[n]), f"k{n}") for n in sorted(reduced)}
    kept = [n for n in range(data.ndim) if keepdims or n not in axes]

    def element(*i: Any) -> Any:
        indices = {**dict(zip(kept, i, strict=True)), **axes}
        # With no axis to reduce, the one element is still reduced, as argmax needs.
        over = list(axes.values()) or [te.reduce_axis((0, 1), "k")]
        return reducer(data(*(indices[n] for n in range(data.ndim))), over)

    return define([1 if n in axes else data.shape[n] for n in kept], element, name, kind)


def _reduction(name: str, on_numbers: Any, on_bools: Any) -> Callable[..., Tensor]:
    def operator(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        reducer = on_bools if data.dtype.is_bool else on_numbers
        return reduce(data, axis, keepdims, reducer, f"{data.name}_red", tag.COMM_REDUCE)

    operator.__name__ = operator.__qualname__ = name
    return operator


sum, prod = _reduction("sum", te.sum, _any), _reduction("prod", _product, _all)
max, min = _reduction("max", te.max, _any), _reduction("min", te.min, _all)
all = _reduction("all", lambda value, axes: _all(value.astype("bool"), axes), _all)
any = _reduction("any", lambda value, axes: _any(value.astype("bool"), axes), _any)


def _position_of_extreme(name: str, beats: Callable[[Any, Any], Any], worst: int) -> Callable[..., Tensor]:
    def operator(
        data: Tensor, axis: Any = None, keepdims: bool = False, select_last_index: bool = False
    ) -> Tensor:
        """The position of the first extreme, or of the first NaN. Several axes count as one, row-major."""

        def combine(a: Any, b: Any) -> tuple[Any, Any]:
            # Ties go by position and not by the order of meeting, so that any schedule gives one answer.
            is_preferred = a[0] > b[0] if select_last_index else a[0] < b[0]
            holds_tie = tir.any(tir.isnan(a[1]), a[1] == b[1])
            wins = tir.any(beats(a[1], b[1]), tir.all(tir.isnan(a[1]), ~tir.isnan(b[1])))
            keeps = tir.any(wins, tir.all(holds_tie, is_preferred))
            return tir.Select(keeps, a[0], b[0]), tir.Select(keeps, a[1], b[1])

        def identity(index: Any, value: Any) -> tuple[Any, Any]:
            return tir.const(index.limits[not select_last_index], index), extreme(worst)(value)

        def reducer(value: Any, axes: list[Any]) -> Any:
            extents = [each.dom.extent for each in axes]
            if [extent for extent in extents if operators.is_const(extent, 0)]:
                raise misfit(name, "at least one element", data)
            return te.comm_reducer(combine, identity, name)((ravel_index(axes, extents), value), axes)

        index, _ = reduce(data, axis, keepdims, reducer, f"{data.name}_red_temp", tag.COMM_REDUCE_IDX)
        return define(index.shape, lambda *i: index(*i), f"{data.name}_red", tag.COMM_REDUCE_IDX)

    operator.__name__ = operator.__qualname__ = name
    return operator


argmax = _position_of_extreme("argmax", operators.greater, 0)
argmin = _position_of_extreme("argmin", operators.less, 1)
