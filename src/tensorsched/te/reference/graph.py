"""Running a whole graph: binding its arguments, then evaluating each operation after those that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.error import TVMError, located
from tensorsched.te.dependencies import producers_first
from tensorsched.te.operation import ComputeOp, ExternOp, Operation, PlaceholderOp, ScanOp
from tensorsched.te.reference.compute import evaluate_compute
from tensorsched.te.reference.elements import Array, converted, from_stored, stored_as, to_stored
from tensorsched.te.reference.expressions import Evaluator, Memory, Value, scalar
from tensorsched.te.reference.extern import evaluate_extern
from tensorsched.te.tensor import Tensor
from tensorsched.tir.expr import ProducerLoad, Var
from tensorsched.tir.traverse import post_order, touches_memory


class Result(NamedTuple):
    data: Array  # As a kernel would store it.
    slack: Array | None  # How far each element may be from that, if asked for and if it may differ at all.


def array_shape(tensor: Tensor, sizes: Mapping[Var, Any]) -> tuple[int, ...]:
    """The shape of the NumPy array for `tensor`, which has one more axis for a vector dtype."""
    evaluator = Evaluator({variable: scalar(size, variable.dtype) for variable, size in sizes.items()})
    shape = tuple(map(evaluator.number, tensor.shape))
    if min(shape, default=0) < 0:
        raise TVMError(f"The shape {tensor.shape} of {tensor.name} comes to {shape}, which is negative.")
    return (*shape, tensor.dtype.lanes) if tensor.dtype.lanes > 1 else shape


def bind_sizes(arrays: Mapping[Tensor, Array], known: Mapping[Var, Any]) -> dict[Var, Any]:
    """`known`, and the values that the shapes of `arrays` give to other variables."""
    sizes = dict(known)
    pairs = [
        pair for tensor, array in arrays.items() for pair in zip(tensor.shape, array.shape, strict=False)
    ]
    for extent, size in sorted(pairs, key=lambda pair: (bool(pair[0].operands), len(pair[0].variables))):
        unknown = [variable for variable in extent.variables if variable not in sizes]
        if len(unknown) == 1:
            # Solved as if the extent were linear. The check of each shape finds out if it is not.
            scope = {variable: scalar(value, variable.dtype) for variable, value in sizes.items()}
            at_0, at_1 = (
                Evaluator({**scope, unknown[0]: scalar(n, extent.dtype)}).number(extent) for n in (0, 1)
            )
            if at_0 != at_1:
                sizes[unknown[0]] = (size - at_0) // (at_1 - at_0)
    return sizes


def evaluate(
    outputs: Sequence[Tensor],
    arrays: Mapping[Tensor, Array],
    scalars: Mapping[Var, Any],
    tracks_slack: bool = False,
) -> list[Result]:
    """The values of `outputs`, given an array for each placeholder and the variables that no shape gives."""
    with np.errstate(all="ignore"):
        graph = _Graph(outputs, bind_sizes(arrays, scalars), tracks_slack)
        for tensor, array in arrays.items():
            graph.give(tensor, array)
        graph.run([op for op in graph.ops if not graph.states[op]])
        return [graph.result(tensor) for tensor in outputs]


class _Graph:
    def __init__(self, outputs: Sequence[Tensor], sizes: Mapping[Var, Any], tracks_slack: bool) -> None:
        self.sizes, self.tracks_slack = sizes, tracks_slack
        self.scope: dict[Any, Any] = {
            variable: Value(converted(np.full((1, 1, 1), value), variable.dtype))
            for variable, value in sizes.items()
        }
        self.ops = producers_first(tensor.op for tensor in outputs)
        # For each operation, the states of the scans around it that it reads, however indirectly.
        self.states: dict[Operation, set[Tensor]] = {}
        every_state = {state for op in self.ops if isinstance(op, ScanOp) for state in op.state_placeholder}
        for op in self.ops:
            states = every_state.intersection(op.outputs).union(
                *(self.states[t.op] for t in op.input_tensors)
            )
            self.states[op] = states.difference(op.state_placeholder if isinstance(op, ScanOp) else ())
        self.running: set[Tensor] = set()

    def _memory(self, tensor: Tensor) -> Memory:
        if tensor not in self.scope:
            self.scope[tensor] = Memory(array_shape(tensor, self.sizes)[: tensor.ndim], tensor.dtype)
        return self.scope[tensor]

    def give(self, tensor: Tensor, array: Array) -> None:
        wanted = (stored_as(tensor.dtype), array_shape(tensor, self.sizes))
        if (array.dtype, array.shape) != wanted:
            raise TVMError(
                f"{tensor.name} needs an array of {wanted[0]} with the shape {wanted[1]}, but is given "
                f"one of {array.dtype} with the shape {array.shape}."
            )
        self._memory(tensor).data[...] = from_stored(array, tensor.dtype).reshape(-1, tensor.dtype.lanes)

    def result(self, tensor: Tensor) -> Result:
        memory, shape = self.scope[tensor], array_shape(tensor, self.sizes)
        slack = None if memory.slack is None else memory.slack.reshape(shape)
        return Result(to_stored(memory.data, tensor.dtype).reshape(shape), slack)

    def run(self, ops: Iterable[Operation], row: int | None = None, checks: bool = True) -> None:
        for op in ops:
            if isinstance(op, PlaceholderOp):
                if op.output(0) not in self.scope:
                    raise TVMError(f"The placeholder {op.name} is read, but is not among the arguments.")
            elif isinstance(op, ScanOp):
                self._scan(op)
            else:
                try:
                    self._stage(op, row, checks)
                except TVMError as error:
                    raise type(error)(located(f"In {op.name}: {error}", op.span)) from None

    def _stage(self, op: Operation, row: int | None, checks: bool) -> None:
        for tensor in op.outputs:
            self._memory(tensor)
        if isinstance(op, ComputeOp):
            evaluate_compute(op, self.scope, self.tracks_slack, row, checks)
        elif isinstance(op, ExternOp):
            evaluate_extern(op, self.scope, self.tracks_slack)

    def _scan(self, op: ScanOp) -> None:
        states = set(op.state_placeholder)
        self.running |= states
        stages = producers_first(tensor.op for tensor in op.update)
        cell = [each for each in stages if self.states[each] & states and self.states[each] <= self.running]
        by_row = _stages_by_row(cell, {tensor.op for tensor in op.update})
        for state, output in zip(op.state_placeholder, op.outputs, strict=True):
            self.scope[state] = self._memory(output)

        def copy_row(sources: Sequence[Tensor], row: int) -> None:
            for source, output in zip(sources, op.outputs, strict=True):
                memory = self.scope[output]
                width = memory.data.size // memory.shape[0]
                offsets = np.arange(row * width, (row + 1) * width)
                memory.write(offsets, self.scope[source].read(offsets))

        for row in range(self.scope[op.output(0)].shape[0]):
            if row < self.scope[op.init[0]].shape[0]:
                copy_row(op.init, row)
                continue
            for stage in cell:
                # The rows of a whole stage that are not due yet may read anywhere.
                self.run([stage], row if stage in by_row else None, checks=stage in by_row)
            copy_row(op.update, row)
        self.running -= states


def _stages_by_row(cell: list[Operation], updates: set[Operation]) -> set[Operation]:
    """The stages of a scan of which each step needs one row: those that are only ever read at that row."""
    whole: set[Operation] = set()
    for op in reversed(cell):
        if not isinstance(op, ComputeOp) or not op.axis or op in whole - updates:
            whole.update([op], (tensor.op for tensor in op.input_tensors))
            continue
        for node in post_order(*op.expressions, enter=touches_memory):
            if type(node) is ProducerLoad and not (node.indices and node.indices[0] is op.axis[0].var):
                whole.add(node.producer.op)
    return set(cell) - whole | updates
