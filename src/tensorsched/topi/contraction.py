"""Sums of products. Each is an einsum."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

from tensorsched import te, tir
from tensorsched.error import refusal
from tensorsched.te.tensor import Tensor
from tensorsched.topi.utils import (
    axis_numbers,
    define,
    differ,
    equal_const_int,
    get_const_int,
    misfit,
    updated,
)

type Labels = Sequence[Hashable]


def contract(
    operands: Sequence[Tensor],
    labels: Sequence[Labels],
    result: Labels,
    owner: str,
    dtype: Any = None,
    may_broadcast: Labels = (),
) -> Tensor:
    """The product of `operands`, whose axes have `labels`, summed over the labels that `result` lacks."""
    extents: dict[Hashable, Any] = {}

    def is_stretched(label: Hashable, extent: Any) -> bool:
        return label in may_broadcast and equal_const_int(extent, 1)

    for operand, own in zip(operands, labels, strict=True):
        if operand.ndim != len(own):
            raise misfit(owner, f"{len(own)} axes", operand)
        for label, extent in zip(own, operand.shape, strict=True):
            if label not in extents or is_stretched(label, extents[label]):
                extents[label] = extent
            elif differ([extent], [extents[label]]) and not is_stretched(label, extent):
                raise misfit(owner, "equal extents on the axes that it matches", *operands)
    summed = [label for label in extents if label not in result]
    axes = [te.reduce_axis((0, extents[label]), f"k{n or ''}") for n, label in enumerate(summed)]

    def element(*i: Any) -> Any:
        indices = dict(zip((*result, *summed), (*i, *axes), strict=True))
        factors = []
        for operand, own in zip(operands, labels, strict=True):
            pairs = zip(own, operand.shape, strict=True)
            factor = operand(
                *(0 if is_stretched(label, extent) else indices[label] for label, extent in pairs)
            )
            factors.append(factor.astype(dtype) if dtype else factor)
        product = functools.reduce(tir.multiply, factors)
        return te.sum(product, axes) if axes else product

    return define([extents[label] for label in result], element, f"T_{owner}", owner)


def matmul(a: Tensor, b: Tensor, transp_a: bool = False, transp_b: bool = False) -> Tensor:
    return contract([a, b], ["ki" if transp_a else "ik", "jk" if transp_b else "kj"], "ij", "matmul")


def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    """Sum over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    if not isinstance(axes, list | tuple):
        axes = list(range(-get_const_int(axes), 0)), list(range(get_const_int(axes)))
    left, right = axis_numbers(axes[0], a.ndim, "tensordot"), axis_numbers(axes[1], b.ndim, "tensordot")
    if len(left) != len(right):
        raise refusal(f"tensordot needs as many axes of {a.name} as of {b.name}, but is given {axes}.")
    labels = [range(a.ndim), updated(range(a.ndim, a.ndim + b.ndim), right, left)]
    return contract([a, b], labels, [n for own in labels for n in own if n not in left], "tensordot")


def einsum(subscripts: str, *operand: Tensor) -> Tensor:
    """NumPy's `einsum`, as one loop nest."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    is_term = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*").fullmatch
    if len(terms) != len(operand) or not all(map(is_term, (*terms, output))):
        raise refusal(
            f"Cannot read {subscripts!r} as the subscripts of {len(operand)} tensors, like 'ij,jk->ik'."
        )

    def labels_of(term: str, unnamed: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(-unnamed if dots else 0, 0), *after]

    counts = [a.ndim - len(term) + 3 if "..." in term else 0 for a, term in zip(operand, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(
            sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1)
        )
    labels, result = list(map(labels_of, terms, counts)), labels_of(output, max(counts))
    everything = [label for own in labels for label in own]
    if len(set(result)) != len(result) or not set(result) <= set(everything):
        raise refusal(f"In {subscripts!r}, each letter of the output must come once, and from an input.")
    return contract(operand, labels, result, "einsum", may_broadcast=everything)
