"""The geometry of sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsched.error import refusal
from tensorsched.te.tensor import Tensor
from tensorsched.tir.reducer import as_tuple
from tensorsched.topi.utils import get_const_tuple, misfit, simplify


def per_axis(value: Any, rank: int, what: str) -> tuple[Any, ...]:
    """A positive number for each of `rank` axes, from as many or from one."""
    values = get_const_tuple(as_tuple(value))
    if len(values) not in (1, rank) or any(isinstance(each, int) and each < 1 for each in values):
        raise refusal(f"The {what} must be a positive number or {rank} of them, not {value}.")
    return values * rank if len(values) == 1 else values


def get_pad_tuple(padding: Any, kernel: Sequence[Any]) -> tuple[Any, ...]:
    """The padding before each axis and then after each, such as (top, left, bottom, right).

    `padding` is already that, or one number, or one for each axis, or "VALID" or "SAME".
    """
    rank = len(kernel)
    if isinstance(padding, str):
        values = {"VALID": (0,), "SAME": (*(k // 2 for k in kernel), *((k - 1) // 2 for k in kernel))}.get(
            padding, ()
        )
    else:
        values = as_tuple(padding)
    if len(values) not in (1, rank, 2 * rank):
        raise refusal(
            f"The padding must be 1, {rank} or {2 * rank} numbers, 'VALID' or 'SAME', not {padding!r}."
        )
    return get_const_tuple(values) * (2 * rank // len(values))


def axes_in(layout: str, letters: str, data: Tensor, owner: str) -> list[int]:
    """Where each of `letters` stands in a layout such as "NCHW" or "NCHW16c". None of them may be split."""
    names = [letter for letter in layout if letter.isalpha()]
    if len(names) != data.ndim or any(names.count(each) != 1 or each.lower() in names for each in letters):
        raise misfit(
            owner, f"a layout with a letter for each axis and {letters} whole, unlike {layout!r}", data
        )
    return [names.index(letter) for letter in letters]


def window_counts(
    padded: Tensor, axes: Sequence[int], spans: Sequence[Any], strides: Sequence[Any]
) -> list[Any]:
    """How many windows fit along each of `axes`."""
    counts = [
        simplify((padded.shape[axis] - span) // stride + 1)
        for axis, span, stride in zip(axes, spans, strides, strict=True)
    ]
    if any(isinstance(count, int) and count < 1 for count in counts):
        raise misfit(f"A window of {list(spans)}", "room to fit", padded)
    return counts
