"""NumPy's broadcasting, for whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.te import define
from tensorsched.te.tensor import Tensor
from tensorsched.tir.expr import IntImm, PrimExpr
from tensorsched.tir.operators import is_const


def broadcast_shape(tensors: Sequence[Tensor]) -> list[PrimExpr]:
    """The common shape. A symbolic extent is taken to equal the others on its axis, and not to be 1."""
    shape = []
    for axis in range(-max((tensor.ndim for tensor in tensors), default=0), 0):
        extents = [tensor.shape[axis] for tensor in tensors if tensor.ndim >= -axis]
        wide = [extent for extent in extents if not is_const(extent, 1)] or extents
        constants = [extent for extent in wide if type(extent) is IntImm]
        if len(set(constants)) > 1:
            listed = " and ".join(f"{tensor.name} {tensor.shape}" for tensor in tensors)
            raise define.refusal(f"Cannot broadcast {listed}: each axis must be equal or 1.")
        shape.append((constants or wide)[0])
    return shape


def broadcast_load(tensor: Tensor, indices: Sequence[Any]) -> PrimExpr:
    """The element of `tensor` that broadcasting puts at `indices`."""
    own = indices[len(indices) - tensor.ndim :]
    return tensor(
        *(0 if is_const(extent, 1) else index for extent, index in zip(tensor.shape, own, strict=True))
    )


def broadcast(function: Callable[..., Any], *operands: Any, name: str, tag: str = "broadcast") -> Tensor:
    """The tensor of `function` applied to matching elements of tensors and scalars."""

    def element(*indices: Any) -> Any:
        return function(
            *(broadcast_load(each, indices) if isinstance(each, Tensor) else each for each in operands)
        )

    shape = broadcast_shape([each for each in operands if isinstance(each, Tensor)])
    result = define.compute(shape, element, name)
    result.op.tag = result.op.tag or tag
    return result
