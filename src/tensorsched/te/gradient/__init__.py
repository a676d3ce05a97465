"""Reverse-mode differentiation of tensor expressions.

Stages are visited from the output back. `reductions` and `derivatives` carry a stage's adjoint down to
its loads, and `solve` gathers, for each element of the loaded tensor, what its readers owe it.
`windows` and `recompute` put the result in a form that can be scheduled well.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorsched.arith import ZERO, Facts
from tensorsched.error import TVMError, located, refusal, user_facing
from tensorsched.te.define import compute
from tensorsched.te.dependencies import producers_first
from tensorsched.te.gradient.derivatives import backpropagate, only_if
from tensorsched.te.gradient.recompute import with_own_broadcasts
from tensorsched.te.gradient.reductions import Flow, reduction_flows
from tensorsched.te.gradient.solve import readers
from tensorsched.te.gradient.windows import cropped_sum, masked_term
from tensorsched.te.operation import ComputeOp, Operation
from tensorsched.te.tensor import Tensor
from tensorsched.tir import reducer
from tensorsched.tir.axis import IterVar, Range
from tensorsched.tir.dtype import FLOAT32
from tensorsched.tir.expr import Cast, Let, PrimExpr, ProducerLoad, Reduce, Var
from tensorsched.tir.operators import add, all_of, cast
from tensorsched.tir.traverse import post_order, rewrite_expr, substitute_expr

_Part = tuple[list[IterVar], PrimExpr]  # An expression, perhaps a sum, over axes of its own.


@user_facing
def gradient(
    output: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    head: Tensor | Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """The adjoint of each of `inputs`: `head` times the Jacobian of `output` with respect to that input.

    `head` has the shape `prefix + output.shape`, and each result `prefix + input.shape`. Without a `head`,
    the prefix is `output.shape` and the results are the Jacobians themselves. Several outputs take a head
    each, and their adjoints add up.

        dA, dB = te.gradient(C, [A, B], head=dC)
    """
    outputs, inputs = reducer.as_tuple(output), reducer.as_tuple(inputs)
    heads = () if head is None else reducer.as_tuple(head)
    for tensor in (*outputs, *inputs, *heads):
        if not isinstance(tensor, Tensor):
            raise refusal(f"te.gradient works on whole tensors, but is given {tensor!r}.")
    for tensor in (*outputs, *inputs):
        if not tensor.dtype.is_float:
            raise refusal(f"te.gradient needs float tensors, but {tensor.name} is {tensor.dtype}.")
    heads = heads or tuple(map(_identity, outputs[:1]))
    if not outputs or len(heads) != len(outputs):
        raise refusal(f"te.gradient needs one head for each output, and is given {len(outputs)} outputs.")
    sweep = _Sweep(heads[0].shape[: max(heads[0].ndim - outputs[0].ndim, 0)], set(inputs))
    for tensor, its_head in zip(outputs, heads, strict=True):
        sweep.seed(tensor, its_head)
    ops = producers_first(tensor.op for tensor in outputs)
    for op in ops:
        if not sweep.varying.isdisjoint(op.input_tensors):
            sweep.varying.update(op.outputs)
    for op in reversed(ops):
        if not sweep.varying.isdisjoint(op.input_tensors):
            try:
                sweep.pull_back(op)
            except TVMError as error:
                raise TVMError(located(f"Cannot differentiate {op.name}. {error}", op.span)) from None
    given = {*ops, *producers_first(tensor.op for tensor in heads)}
    return with_own_broadcasts([sweep.adjoint(tensor) for tensor in inputs], given)


def _identity(output: Tensor) -> Tensor:
    def element(*index: Var) -> PrimExpr:
        pairs = zip(index[: output.ndim], index[output.ndim :], strict=True)
        return cast(all_of(*(a == b for a, b in pairs)), output.dtype)

    return compute(output.shape * 2, element, name=f"{output.name}.identity")


def _same_shape(a: Sequence[PrimExpr], b: Sequence[PrimExpr]) -> bool:
    facts = Facts()
    gaps = (facts.unbounded(x) - facts.unbounded(y) for x, y in zip(a, b, strict=True))
    return len(a) == len(b) and all(gap == ZERO for gap in gaps)


def _without_let(node: PrimExpr) -> PrimExpr:
    return substitute_expr(node.body, {node.var: node.value}) if type(node) is Let else node


def _widened(term: Any) -> PrimExpr:
    """A term for a sum in float32 at least. In float16, a sum of ones would stop growing at 2048."""
    if term.dtype.bits >= FLOAT32.bits:
        return term
    return cast(term.value if type(term) is Cast else term, FLOAT32)


def _at(axes: Sequence[IterVar], part: PrimExpr, index: Sequence[PrimExpr]) -> PrimExpr:
    return substitute_expr(part, {axis.var: place for axis, place in zip(axes, index, strict=True)})


class _Sweep:
    def __init__(self, prefix: list[PrimExpr], varying: set[Tensor]) -> None:
        self.prefix, self.varying = prefix, varying
        self.batch = [Var("b", extent.dtype) for extent in prefix]  # Stand for the prefix's axes.
        self.adjoints: dict[Tensor, Tensor] = {}
        self.parts: dict[Tensor, list[_Part]] = {}  # What each tensor is owed so far.

    def _axes(self, tensor: Tensor) -> list[IterVar]:
        shape = self.prefix + tensor.shape
        return [IterVar(Range(extent), f"i{n}", IterVar.DataPar) for n, extent in enumerate(shape)]

    def seed(self, output: Tensor, head: Tensor) -> None:
        if not _same_shape(head.shape, self.prefix + output.shape):
            raise refusal(
                f"The shape {head.shape} of the head {head.name} must end with the shape {output.shape} of "
                f"{output.name}" + (f", and begin with {self.prefix}." if self.prefix else ".")
            )
        own = self._axes(output)
        self.parts.setdefault(output, []).append((own, cast(head(*own), output.dtype)))

    def _is_wanted(self, node: PrimExpr) -> bool:
        return type(node) is ProducerLoad and node.producer in self.varying

    def _varies(self, expr: PrimExpr) -> bool:
        return any(map(self._is_wanted, post_order(expr)))

    def pull_back(self, op: Operation) -> None:
        """Pass the adjoints of the outputs of `op`, which are complete, on to the tensors that it reads."""
        owed = [tensor for tensor in op.outputs if tensor in self.parts]
        for tensor in owed:
            if not isinstance(op, ComputeOp):
                raise TVMError("Only te.compute has a derivative; te.scan and te.extern do not.")
            body = rewrite_expr(op.body[tensor.value_index], _without_let)
            adjoint = self._element(tensor, [*self.batch, *(axis.var for axis in op.axis)])
            if type(body) is Reduce:
                flows = reduction_flows(op, body, adjoint, self._varies)
            else:
                flows = [Flow(body, adjoint, op.axis)]
            gathered = [
                (load.producer, *self._gather(load, value, flow.axes, [*flow.conditions, *guards]))
                for flow in flows
                for load, value, guards in backpropagate([(flow.expr, flow.adjoint)], self._is_wanted)
            ]
            for producer, axes, part in gathered:
                is_copy = type(part) is ProducerLoad and part.producer is self.adjoints.get(tensor)
                only = cropped_sum(part, axes) if is_copy and len(gathered) == 1 else part
                self.parts.setdefault(producer, []).append((axes, only))

    def _gather(self, load: Any, value: PrimExpr, axes: Sequence[IterVar], guards: list[PrimExpr]) -> _Part:
        own = self._axes(load.producer)
        free, condition, values = readers(axes, load.indices, guards, own[len(self.prefix) :])
        values.update(zip(self.batch, (axis.var for axis in own), strict=False))
        value = substitute_expr(value, values)
        if not free:
            return own, only_if(condition, value)
        return own, reducer.sum(masked_term(condition, _widened(value), [*own, *free]), free)

    def _element(self, tensor: Tensor, index: Sequence[Var]) -> PrimExpr:
        """An element of the adjoint. One that only copies a tensor, as a head's does, needs no stage."""
        (axes, part), *others = self.parts[tensor]
        if others or type(part) is not ProducerLoad:
            return self.adjoint(tensor)(*index)
        return _at(axes, part, index)

    def adjoint(self, tensor: Tensor) -> Tensor:
        if tensor not in self.adjoints:
            self.adjoints[tensor] = self._total(tensor, self.parts.get(tensor, []))
        return self.adjoints[tensor]

    def _total(self, tensor: Tensor, parts: list[_Part]) -> Tensor:
        name = f"{tensor.name}.grad"
        if len(parts) == 1 and parts[0][1].dtype is tensor.dtype:
            return ComputeOp(name, "", None, parts[0][0], [parts[0][1]]).output(0)

        def element(*index: Var) -> PrimExpr:
            terms = []
            for number, (axes, part) in enumerate(parts):
                if type(part) is Reduce:
                    terms.append(ComputeOp(f"{name}{number}", "", None, axes, [part]).output(0)(*index))
                else:
                    terms.append(_at(axes, part, index))
            return cast(functools.reduce(add, terms) if terms else 0, tensor.dtype)

        return compute(self.prefix + tensor.shape, element, name=name)
