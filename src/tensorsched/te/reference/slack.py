"""How far a right kernel may be from the reference: a running bound on the effect of rounding.

A schedule may fuse a product with a sum and regroup a reduction, and maths functions are only good to a few
ulp. Each value's slack covers that, for its own operation and all before it. None stands for no slack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.te.reference.elements import APPROXIMATE, Array, apply, converted, intrinsic_name
from tensorsched.tir.dtype import FLOAT_FORMATS, DataType
from tensorsched.tir.expr import Add, Cast, Div, Mul, PrimExpr, Sub

_MATHS_ULPS = 8  # OpenCL allows more for a few functions, but devices do better.
_FLOAT8_SUM_ERROR = 2.0**-12
_ERF_ERROR = 2.0**-22


def _ulp(x: Array, dtype: DataType) -> Array:
    """The gap between floats near `x`, or up to twice that."""
    form = FLOAT_FORMATS[dtype.scalar]
    return (np.abs(x, dtype="float64") + 2.0**form.least_exponent) * 2.0 ** (1 - form.precision)


def distance(a: Array, b: Array) -> Array:
    """|a - b|, and 0 where that is NaN."""
    return np.fmax(np.abs(np.subtract(a, b, dtype="float64")), 0)


def _own_slack(node: PrimExpr, operands: list[Array], result: Array, is_unsure: Any) -> Array | None:
    """`is_unsure` says where a kernel may have other operands, and so may round the result another way."""
    if not node.dtype.is_float:
        return None
    name = intrinsic_name(node)
    if name in APPROXIMATE:
        # Beside a constant, CUDA code keeps only the absolute error of erf small.
        absolute = _ERF_ERROR if name == "erf" and node.dtype == "float32" else 0
        return _ulp(result, node.dtype) * (_MATHS_ULPS if node.dtype.bits > 16 else 1) + absolute
    if name == "fma":
        return _ulp(result, node.dtype) + _ulp(operands[0] * operands[1], node.dtype)
    rounds_twice = type(node) is Cast and node.dtype.bits == 16 and node.value.dtype.bits == 64
    if rounds_twice or type(node) is Mul:  # A product that is fused into a sum is not rounded.
        return _ulp(result, node.dtype)
    # A rolling reduction narrows its weights before their last rescaling, and so rounds them another way.
    narrows = type(node) is Cast and node.dtype.bits < min(node.value.dtype.bits, 32)
    if (narrows or type(node) in (Add, Sub, Div)) and np.any(is_unsure):
        return np.where(is_unsure, _ulp(result, node.dtype), 0)
    return None


def operation_slack(
    node: PrimExpr, operands: list[Array], slacks: Sequence[Array | None], result: Array, regroups: bool
) -> Array | None:
    """The rounding of `node` itself, plus the change from moving each operand to either end of its slack."""
    is_unsure = regroups or sum(each for each in slacks if each is not None) > 0
    total = _own_slack(node, operands, result, is_unsure)
    for position, slack in enumerate(slacks):
        if slack is None:
            continue
        x, changes = operands[position], []
        for end in (x - slack, x + slack):
            moved = np.where(slack > 0, converted(end, node.operands[position].dtype), x)
            changed = apply(node, [*operands[:position], moved, *operands[position + 1 :]], node.dtype)
            changes.append(distance(changed, result))
        change = np.maximum(*changes)
        if change.any():
            total = change if total is None else total + change
    return total


class SumSlack:
    """The slack of a float sum whose terms may be added in any order, gathered a block of terms at a time."""

    def __init__(self, start: Array) -> None:
        self.exact = start.astype(np.longdouble)  # Wider than any term, so that it shows their drift.
        self.magnitude = np.abs(start, dtype="float64")
        self.squares = self.magnitude**2
        self.count = np.zeros(start.shape)

    def add(self, terms: Array) -> None:
        terms = terms.astype("float64")
        self.exact = self.exact + terms.sum(axis=0, dtype=np.longdouble)
        self.magnitude = self.magnitude + np.abs(terms).sum(axis=0)
        self.squares = self.squares + (terms * terms).sum(axis=0)
        self.count = self.count + np.count_nonzero(terms, axis=0)

    def total(self, result: Array, dtype: DataType, is_rough: bool) -> Array:
        """Tensor cores may add up a sum that `is_rough` with fewer bits than its dtype has."""
        # The worst case, an ulp of the magnitude for each term, would hide a dropped term. Rounding errors
        # add up like a random walk, and so do terms of mixed sign; both limits are some six deviations out.
        exact = self.exact.astype("float64")
        largest_partial = np.minimum(self.magnitude, np.abs(exact) + 6 * np.sqrt(self.squares))
        drift = distance(result, exact)  # Large where errors do not cancel, as in adding a constant.
        rough = largest_partial * _FLOAT8_SUM_ERROR if is_rough else 0
        return np.sqrt(self.count) * _ulp(largest_partial, dtype) + 2 * drift + rough


def opaque_slack(inputs: Sequence[tuple[Array, Array | None]], output: Array) -> Array | None:
    """A guess for the output of an unknown function: somewhat less sure than the least sure input."""
    shares = [slack.max() / np.abs(data).max() for data, slack in inputs if slack is not None and data.any()]
    return np.full(output.shape, 8 * max(shares) * np.abs(output).max()) if shares else None
