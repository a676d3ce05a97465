"""Matrix products as layers use them. `out_dtype` is also the dtype that the sum is made in."""

from __future__ import annotations

from typing import Any

from tensorsched.te.tensor import Tensor
from tensorsched.topi.broadcast import apply
from tensorsched.topi.contraction import contract
from tensorsched.topi.utils import differ, misfit


def _product(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, dtype: Any, owner: str) -> Tensor:
    """Any axes before the last two broadcast."""
    batch = range(2 - max(a.ndim, b.ndim), 0)
    left = [*range(2 - a.ndim, 0), *("ki" if transpose_a else "ik")]
    right = [*range(2 - b.ndim, 0), *("jk" if transpose_b else "kj")]
    return contract([a, b], [left, right], [*batch, *"ij"], owner, dtype or a.dtype, batch)


def _biased(product: Tensor, bias: Tensor | None, owner: str) -> Tensor:
    if bias is None:
        return product
    if differ(bias.shape, product.shape[-1:]):
        raise misfit(owner, "one bias for each column", product, bias)
    return apply(lambda value, offset: value + offset.astype(value.dtype), "bias", product, bias)


def matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    return _biased(
        _product(tensor_a, tensor_b, transpose_a, transpose_b, out_dtype, "matmul"), bias, "matmul"
    )


def dense(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: Any = None) -> Tensor:
    """`data @ weight.T + bias`."""
    return _biased(_product(data, weight, False, True, out_dtype, "dense"), bias, "dense")


def batch_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    oshape: Any = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    product = _product(tensor_a, tensor_b, transpose_a, transpose_b, out_dtype, "batch_matmul")
    if oshape is not None and differ(oshape, product.shape):
        raise misfit("batch_matmul", f"to give the shape {oshape}", product)
    return product
