"""From a schedule to a function.

`graph` readies each definition and checks its loads. `placement` goes from consumers to producers, giving
each stage a site and a region, and `plan` the loops that cover it. `storage` lays out buffers, and `nest`
writes the statements.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorsched.arith import Facts
from tensorsched.error import TVMError, located
from tensorsched.te.lowering.checks import Requirement, lower_checks
from tensorsched.te.lowering.graph import Graph
from tensorsched.te.lowering.nest import Builder
from tensorsched.te.lowering.placement import Planner
from tensorsched.te.lowering.plan import ComputePlan
from tensorsched.te.lowering.storage import Memory, argument_buffer
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.schedule import Schedule
from tensorsched.te.tensor import Tensor
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import EQ, TRUE, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import AssertStmt, IfThenElse


def _arguments(schedule: Schedule, args: Sequence[Any], binds: Mapping[Tensor, Buffer]) -> list[Any]:
    """The arguments, with each tensor as the user first made it."""
    arguments: list[Any] = []
    for argument in args:
        argument = next((tensor for tensor, buffer in binds.items() if buffer is argument), argument)
        if not isinstance(argument, Tensor | Buffer | Var):
            raise TVMError(f"An argument must be a tensor, a buffer or a te.var, not {argument!r}.")
        if isinstance(argument, Tensor) and (stage := schedule.find(argument)):
            argument = stage.origin_op.output(argument.value_index)
        elif isinstance(argument, Tensor) and not isinstance(argument.op, PlaceholderOp):
            raise TVMError(f"The argument {argument.name} is never computed. Add its op to create_schedule.")
        if any(argument is earlier for earlier in arguments):
            raise TVMError(f"{argument.name} appears twice among the arguments.")
        arguments.append(argument)
    return arguments


def _size_requirements(graph: Graph, buffers: Mapping[Tensor, Buffer]) -> Iterator[Requirement]:
    """What lowering has taken for granted about sizes, and a call's arrays do not show."""
    given = Facts.of_sizes(extent for buffer in buffers.values() for extent in buffer.shape)
    for extent in graph.sizes.extents:
        yield Requirement(
            given.is_nonnegative(given.unbounded(extent)), f"The extent `{extent}` is negative."
        )
    for tensor, buffer in buffers.items():
        shape = argument_buffer(graph, tensor).shape
        if buffer.dtype is not tensor.dtype or len(buffer.shape) != len(shape):
            raise TVMError(
                f"{tensor.name} is {tensor.dtype}{list(shape)}, so it cannot be bound to `{buffer}`."
            )
        for ours, theirs in zip(shape, buffer.shape, strict=True):
            if ours is not theirs and not buffer.buffer_type:
                is_same = given.simplify(given.compare(EQ, given.unbounded(ours), given.unbounded(theirs)))
                yield Requirement(is_same, f"{tensor.name} has the shape {list(shape)}, unlike `{buffer}`.")


def _in_place(planner: Planner, buffers: Mapping[Tensor, Buffer]) -> dict[Var, list[Var]]:
    """For each output, the inputs that may be the very same array: each element is read only by its own."""
    sharing: dict[Var, list[Var]] = {}
    for tensor, buffer in buffers.items():
        stage = planner.graph.schedule.find(tensor)
        accesses = planner.accesses[stage] if stage and isinstance(stage.op, PlaceholderOp) else []
        plan = planner.plans[accesses[0].consumer] if accesses else None
        if not isinstance(plan, ComputePlan) or plan.site or plan.stage.op.reduction is not None:
            continue
        if any(loop.marks.intrinsic for loop in plan.loops):
            continue  # Hand-written code may write an element before it has read it.
        output, *others = plan.stage.origin_op.outputs
        is_own = all(each.consumer is plan.stage and each.indices == plan.indices for each in accesses)
        is_plain = not (others or plan.stage.layout or stage.layout or buffer.strides)  # type: ignore[union-attr]
        if is_own and is_plain and output in buffers and output.dtype is tensor.dtype:
            sharing.setdefault(buffers[output].data, []).append(buffer.data)
    return sharing


def lower_schedule(schedule: Schedule, args: Sequence[Any], binds: Mapping[Tensor, Buffer]) -> PrimFunc:
    """The loops of `schedule` as a function of `args`, with indices still multi-dimensional."""
    arguments = _arguments(schedule, args, binds)
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    graph = Graph(schedule, tensors, [tensor for tensor, buffer in binds.items() if buffer.buffer_type])
    buffers = {tensor: binds.get(tensor) or argument_buffer(graph, tensor) for tensor in tensors}
    requirements = list(_size_requirements(graph, buffers))
    planner = Planner(graph)
    for stage in schedule.stages:
        is_input = isinstance(stage.op, PlaceholderOp) and not graph.is_state(stage)
        if is_input and planner.accesses[stage] and stage.op.output(0) not in buffers:
            reader = planner.accesses[stage][0].consumer
            message = f"{reader.name} reads {stage.name}, which is not among the arguments."
            raise TVMError(located(message, stage.op.span))
    builder = Builder(Memory(graph, planner.plans, buffers), planner.attached_at())
    body = builder.program(list(reversed(planner.plans.values())))
    if graph.has_checks:
        body = lower_checks(body, graph.sizes.facts)
    for condition, message in reversed(dict.fromkeys([*requirements, *graph.requirements])):
        if condition is not TRUE:
            body = AssertStmt(condition, message, body)  # type: ignore[arg-type]
    in_place = _in_place(planner, buffers)
    for condition, version in reversed(schedule.versions):
        other = lower_schedule(version, args, {**binds, **buffers})
        body = IfThenElse(condition, other.body, body)
        shared = other.attrs["in_place"]
        in_place = {
            key: [x for x in inputs if x in set(shared.get(key, ()))] for key, inputs in in_place.items()
        }
    parameters = [buffers[each] if isinstance(each, Tensor) else each for each in arguments]
    return PrimFunc(parameters, body, attrs={"in_place": in_place})
