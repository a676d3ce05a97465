"""Tensors made from scalars."""

from __future__ import annotations

import math
import numbers
from typing import Any

from tensorsched import tir
from tensorsched.error import refusal
from tensorsched.te.tensor import Tensor
from tensorsched.tir.expr import Immediate
from tensorsched.tir.operators import cast
from tensorsched.topi import tag
from tensorsched.topi.utils import axis_number, define, replaced


def full(shape: Any, dtype: Any, fill_value: Any) -> Tensor:
    return define(shape, lambda *_: cast(fill_value, dtype), "T_full", tag.ELEMWISE)


def full_like(x: Tensor, fill_value: Any) -> Tensor:
    return full(x.shape, x.dtype, fill_value)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = "float32") -> Tensor:
    """`start`, `start + step` and so on, short of `stop`. A lone number is the stop."""
    given = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (each.value if isinstance(each, Immediate) else each for each in given)
    if isinstance(step, numbers.Real) and step == 0:
        raise refusal("arange needs a step that is not zero.")
    distance = stop - start
    if isinstance(distance, numbers.Real) and isinstance(step, numbers.Real):
        count: Any = max(math.ceil(float(distance) / float(step)), 0)
    elif tir.convert(distance).dtype.is_float or tir.convert(step).dtype.is_float:
        count = tir.max(tir.ceil(cast(distance, "float64") / step).astype("int32"), 0)
    else:
        count = tir.max(-(-tir.convert(distance) // step), 0)
    wide = "float64" if tir.DataType(dtype).bits == 64 else "float32"
    is_whole = tir.convert(start).dtype.is_integer and tir.convert(step).dtype.is_integer

    def element(i: Any) -> Any:
        return cast(start + i.astype("int64" if is_whole else wide) * step, dtype)

    return define([count], element, "T_arange", tag.INJECTIVE)


def one_hot(indices: Tensor, on_value: Any, off_value: Any, depth: Any, axis: int, dtype: Any) -> Tensor:
    """A new axis of `depth` elements: `on_value` at each index, and `off_value` elsewhere."""
    axis = axis_number(axis, indices.ndim + 1, "one_hot")

    def element(*i: Any) -> Any:
        is_on = indices(*replaced(i, axis)) == i[axis]
        return tir.Select(is_on, cast(on_value, dtype), cast(off_value, dtype))

    return define([*indices.shape[:axis], depth, *indices.shape[axis:]], element, "T_one_hot", tag.INJECTIVE)
