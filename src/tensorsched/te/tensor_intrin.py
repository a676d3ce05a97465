"""Tensor intrinsics: hand-written code, with the small computation that it is declared to perform."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorsched.error import refusal, refusing
from tensorsched.te.operation import ComputeOp, PlaceholderOp
from tensorsched.te.tensor import Tensor
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import Var
from tensorsched.tir.reducer import as_tuple
from tensorsched.tir.stmt import Stmt, as_stmt


@dataclass(frozen=True, eq=False)
class TensorIntrin:
    name: str
    op: ComputeOp
    inputs: Sequence[Tensor]
    buffers: Sequence[Buffer]  # Those of the inputs, then those of the outputs.
    body: Stmt | None  # Computes the outputs afresh.
    reduce_init: Stmt | None  # Sets them to the reduction's identity.
    reduce_update: Stmt | None  # Adds to what they hold.
    scalar_params: Sequence[Var]


@refusing
def decl_tensor_intrin(
    op: Any,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, Buffer] | None = None,
    scalar_params: Sequence[Var] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> TensorIntrin:
    """Declare that `fcompute(input buffers, output buffers)` computes `op`, for `Stage.tensorize`.

    It returns one statement, or for a reduction three: the whole, the initialisation and the update. The
    initialisation and one of the others may be None. With `scalar_params` it takes them as a third argument,
    and each matches any value that does not change within the tensorized loops.
    """
    if not isinstance(op, ComputeOp) or not all(isinstance(t.op, PlaceholderOp) for t in op.input_tensors):
        raise refusal(
            f"{name} must be declared on the operation of a te.compute that reads only placeholders."
        )
    buffers = [
        (binds or {}).get(tensor)
        or decl_buffer(tensor.shape, tensor.dtype, tensor.name, **(default_buffer_params or {}))
        for tensor in (*op.input_tensors, *op.outputs)
    ]
    count, scalars = len(op.input_tensors), list(scalar_params or ())
    parts = as_tuple(fcompute(buffers[:count], buffers[count:], *([scalars] if scalars else [])))
    if len(parts) not in (1, 3) or (parts[0] is None and (parts[-1] is None or op.reduction is None)):
        raise refusal(
            f"The function of {name} must return a statement, or a reduction's body, reset and update."
        )
    body, reset, update = (None if part is None else as_stmt(part) for part in (*parts, None, None)[:3])
    return TensorIntrin(name, op, op.input_tensors, buffers, body, reset, update, scalars)
