"""Matrix products by NumPy's BLAS, as extern operations on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsched import te, tir
from tensorsched.runtime.registry import register_func
from tensorsched.te.tensor import Tensor
from tensorsched.topi import contraction

_MATMUL = "tvm.contrib.cblas.matmul"


@register_func(_MATMUL, override=True)
def _multiply(lhs: Any, rhs: Any, out: Any, transa: Any = False, transb: Any = False) -> None:
    a, b, c = (np.asarray(array, copy=False) for array in (lhs, rhs, out))
    np.matmul(a.T if transa else a, b.T if transb else b, out=c, dtype=c.dtype)


def matmul(lhs: Tensor, rhs: Tensor, transa: bool = False, transb: bool = False, **kwargs: Any) -> Tensor:
    """`lhs @ rhs`. Other keywords, such as `dtype`, go to `te.extern`."""
    shape = contraction.matmul(lhs, rhs, transa, transb).shape

    def call(ins: Any, outs: Any) -> Any:
        return tir.call_packed(_MATMUL, *ins, *outs, bool(transa), bool(transb))

    product = te.extern(shape, [lhs, rhs], call, **{"name": "C", **kwargs})
    if any(each.dtype == "bfloat16" or each.dtype.lanes > 1 for each in (lhs, rhs, product)):
        raise te.define.refusal("cblas.matmul needs dtypes that NumPy has. Use topi.matmul for the others.")
    return product
