"""Reverse-mode differentiation of tensor expressions.

Stages are visited from the output back. `reductions` and `derivatives` carry a stage's adjoint down to
its loads, and `solve` gathers, for each element of the loaded tensor, what its readers owe it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorsched.arith import ZERO, Facts
from tensorsched.error import TVMError, located, user_facing
from tensorsched.te.define import compute, refusal
from tensorsched.te.dependencies import producers_first
from tensorsched.te.gradient.derivatives import backpropagate, only_if
from tensorsched.te.gradient.reductions import Flow, reduction_flows
from tensorsched.te.gradient.solve import readers
from tensorsched.te.operation import ComputeOp, Operation
from tensorsched.te.tensor import Tensor
from tensorsched.tir import reducer
from tensorsched.tir.axis import IterVar, Range
from tensorsched.tir.expr import Let, PrimExpr, ProducerLoad, Reduce, Var
from tensorsched.tir.operators import add, all_of, cast, const
from tensorsched.tir.traverse import post_order, rewrite_expr, substitute_expr


@user_facing
def gradient(output: Tensor, inputs: Tensor | Sequence[Tensor], head: Tensor | None = None) -> list[Tensor]:
    """The adjoint of each of `inputs`: `head` times the Jacobian of `output` with respect to that input.

    `head` has the shape `prefix + output.shape`, and each result `prefix + input.shape`. Without a `head`,
    the prefix is `output.shape` and the results are the Jacobians themselves.

        dA, dB = te.gradient(C, [A, B], head=dC)
    """
    inputs = reducer.as_tuple(inputs)
    for tensor in (output, *inputs, *([] if head is None else [head])):
        if not isinstance(tensor, Tensor):
            raise refusal(f"te.gradient works on whole tensors, but is given {tensor!r}.")
        if not tensor.dtype.is_float and tensor is not head:
            raise refusal(f"te.gradient needs float tensors, but {tensor.name} is {tensor.dtype}.")
    head = _identity(output) if head is None else head
    sweep = _Sweep(_prefix(head, output), set(inputs))
    ops = producers_first([output.op])
    for op in ops:
        if not sweep.varying.isdisjoint(op.input_tensors):
            sweep.varying.update(op.outputs)
    sweep.adjoints[output] = head if head.dtype is output.dtype else head.astype(output.dtype)
    for op in reversed(ops):
        if not sweep.varying.isdisjoint(op.input_tensors):
            try:
                sweep.pull_back(op)
            except TVMError as error:
                raise TVMError(located(f"Cannot differentiate {op.name}. {error}", op.span)) from None
    return [sweep.adjoint(tensor) for tensor in inputs]


def _identity(output: Tensor) -> Tensor:
    def element(*index: Var) -> PrimExpr:
        pairs = zip(index[: output.ndim], index[output.ndim :], strict=True)
        return cast(all_of(*(a == b for a, b in pairs)), output.dtype)

    return compute(output.shape * 2, element, name=f"{output.name}.identity")


def _prefix(head: Tensor, output: Tensor) -> list[PrimExpr]:
    rank, facts = head.ndim - output.ndim, Facts()
    pairs = zip(head.shape[rank:], output.shape, strict=False)
    if rank < 0 or any(facts.unbounded(a) - facts.unbounded(b) != ZERO for a, b in pairs):
        raise refusal(
            f"The shape {head.shape} of the head {head.name} must end with the shape {output.shape} of "
            f"{output.name}."
        )
    return head.shape[:rank]


def _without_let(node: PrimExpr) -> PrimExpr:
    return substitute_expr(node.body, {node.var: node.value}) if type(node) is Let else node


class _Sweep:
    def __init__(self, prefix: list[PrimExpr], varying: set[Tensor]) -> None:
        self.prefix, self.varying = prefix, varying
        self.batch = [Var("b", extent.dtype) for extent in prefix]  # Stand for the prefix's axes.
        self.adjoints: dict[Tensor, Tensor] = {}
        # What each tensor is owed so far: expressions, some of them sums, each over its own axes.
        self.parts: dict[Tensor, list[tuple[list[IterVar], PrimExpr]]] = {}

    def _is_wanted(self, node: PrimExpr) -> bool:
        return type(node) is ProducerLoad and node.producer in self.varying

    def _varies(self, expr: PrimExpr) -> bool:
        return any(map(self._is_wanted, post_order(expr)))

    def pull_back(self, op: Operation) -> None:
        """Pass the adjoints of the outputs of `op`, which are complete, on to the tensors that it reads."""
        owed = [tensor for tensor in op.outputs if tensor in self.parts or tensor in self.adjoints]
        for tensor in owed:
            if not isinstance(op, ComputeOp):
                raise TVMError("Only te.compute has a derivative; te.scan and te.extern do not.")
            body = rewrite_expr(op.body[tensor.value_index], _without_let)
            adjoint = self.adjoint(tensor)(*self.batch, *op.axis)
            if type(body) is Reduce:
                flows = reduction_flows(op, body, adjoint, self._varies)
            else:
                flows = [Flow(body, adjoint, op.axis)]
            for flow in flows:
                for load, value, guards in backpropagate([(flow.expr, flow.adjoint)], self._is_wanted):
                    self._gather(load, value, flow.axes, [*flow.conditions, *guards])

    def _gather(self, load: Any, value: PrimExpr, axes: Sequence[IterVar], guards: list[PrimExpr]) -> None:
        shape = self.prefix + load.producer.shape
        own = [IterVar(Range(extent), f"i{n}", IterVar.DataPar) for n, extent in enumerate(shape)]
        free, condition, values = readers(axes, load.indices, guards, own[len(self.prefix) :])
        values.update(zip(self.batch, (axis.var for axis in own), strict=False))
        term = only_if(condition, substitute_expr(value, values))
        self.parts.setdefault(load.producer, []).append((own, reducer.sum(term, free) if free else term))

    def adjoint(self, tensor: Tensor) -> Tensor:
        if tensor not in self.adjoints:
            self.adjoints[tensor] = self._total(tensor, self.parts.get(tensor, []))
        return self.adjoints[tensor]

    def _total(self, tensor: Tensor, parts: list[tuple[list[IterVar], PrimExpr]]) -> Tensor:
        name = f"{tensor.name}.grad"
        if len(parts) == 1:
            return ComputeOp(name, "", None, parts[0][0], [parts[0][1]]).output(0)

        def element(*index: Var) -> PrimExpr:
            terms = []
            for number, (axes, part) in enumerate(parts):
                if type(part) is Reduce:
                    terms.append(ComputeOp(f"{name}{number}", "", None, axes, [part]).output(0)(*index))
                else:
                    terms.append(substitute_expr(part, {a.var: i for a, i in zip(axes, index, strict=True)}))
            return functools.reduce(add, terms, const(0, tensor.dtype))

        return compute(self.prefix + tensor.shape, element, name=name)
