"""The new operations behind `cache_read`, `cache_write` and `rfactor`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tensorsched.arith import ZERO, Facts, Form
from tensorsched.te import laws
from tensorsched.te.operation import ComputeOp, ExternOp
from tensorsched.te.relations import extents_of, leaf_positions, positions_of, relations_of
from tensorsched.te.stage import Stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar, Range
from tensorsched.tir.expr import TRUE, PrimExpr, ProducerLoad, Reduce, Var
from tensorsched.tir.operators import all_of
from tensorsched.tir.traverse import (
    Task,
    fold_expr,
    post_order,
    rebuilt,
    run,
    substitute_expr,
    touches_memory,
)


class Parts(NamedTuple):
    """A stage's work divided in two, each part computed only where its domain's conditions hold."""

    worker: ComputeOp
    worker_domain: list[PrimExpr]
    finisher: ComputeOp
    finisher_domain: list[PrimExpr]


def derived(op: ComputeOp, name: str, axis: Sequence[IterVar], body: Sequence[PrimExpr]) -> ComputeOp:
    derived = ComputeOp(name, op.tag, op.attrs, axis, body)
    derived.span = op.span
    return derived


def copy_of(tensor: Tensor, name: str) -> Tensor:
    axis = [IterVar(Range(extent), f"ax{n}", IterVar.DataPar) for n, extent in enumerate(tensor.shape)]
    return ComputeOp(name, "", None, axis, [tensor(*axis)]).output(0)


def is_elementwise(stage: Stage) -> bool:
    return isinstance(stage.op, ComputeOp) and stage.op.reduction is None and not stage.domain


def expanded(schedule: Any, value: PrimExpr, is_wanted: Callable[[Stage], Any]) -> PrimExpr:
    """`value` with the bodies of the elementwise stages that `is_wanted` picks in place of their loads."""
    done: dict[int, tuple[PrimExpr, PrimExpr]] = {}

    def visit(root: PrimExpr) -> Task[PrimExpr]:
        node: Any
        for node in post_order(root, enter=lambda each: each.reads and id(each) not in done):
            new = rebuilt(node, [done.get(id(each), (each, each))[1] for each in node.operands])
            stage = schedule[node.producer] if type(node) is ProducerLoad else None
            if stage is not None and is_elementwise(stage) and is_wanted(stage):
                values = {axis.var: index for axis, index in zip(stage.op.axis, new.operands, strict=True)}
                new = yield visit(substitute_expr(stage.op.body[node.producer.value_index], values))
            done[id(node)] = (node, new)
        return done.get(id(root), (root, root))[1]

    return run(visit(value))


def loads_of(op: Any, tensors: Collection[Tensor]) -> list[ProducerLoad]:
    nodes = post_order(*op.body, enter=touches_memory) if isinstance(op, ComputeOp) else ()
    return [node for node in nodes if type(node) is ProducerLoad and node.producer in tensors]


def redirected(op: Any, tensors: Collection[Tensor], loads: Collection[ProducerLoad], cache: Tensor) -> Any:
    """`op` with the same axes, where `loads`, or an extern operation's `tensors`, read `cache` instead."""
    if isinstance(op, ExternOp):
        inputs = [cache if tensor in tensors else tensor for tensor in op.inputs]
        return ExternOp(
            op.name, op.tag, op.attrs, inputs, op.input_placeholders, op.output_placeholders, op.body
        )
    chosen = set(map(id, loads))

    def redirect(node: PrimExpr, operands: list[PrimExpr]) -> PrimExpr:
        return ProducerLoad(cache, operands) if id(node) in chosen else rebuilt(node, operands)

    return derived(op, op.name, op.axis, [fold_expr(value, redirect, touches_memory) for value in op.body])


def _with_axes(facts: Facts, axes: Sequence[IterVar]) -> Facts:
    for axis in axes:
        facts = facts.with_variable(axis.var, facts.unbounded(axis.dom.min), facts.unbounded(axis.dom.extent))
    return facts


class _Leaves:
    """A stage's loops of one role, as the axes of a new operation."""

    def __init__(self, stage: Stage, roots: Sequence[IterVar], iter_type: int, suffix: str) -> None:
        self.relations = relations_of(stage.relations, iter_type)
        self.outside = facts = Facts.of_sizes(stage.op.output(0).shape)
        self.extents = extents_of(
            facts, self.relations, {axis: facts.unbounded(axis.dom.extent) for axis in roots}
        )
        self.axes: dict[IterVar, IterVar] = {}
        for leaf in stage.leaf_iter_vars:
            if leaf.iter_type == iter_type:
                extent = facts.expr(self.extents[leaf])
                # With the same variable, the old axis still names the new one.
                variable = (
                    leaf.var
                    if not suffix and leaf.dtype is extent.dtype
                    else Var(f"{leaf}{suffix}", extent.dtype)
                )
                self.axes[leaf] = IterVar(Range(extent), variable, iter_type)
        facts = _with_axes(facts, list(self.axes.values()))
        leaves = {leaf: Form.of(axis.var) for leaf, axis in self.axes.items()}
        positions, tails = positions_of(facts, self.relations, self.extents, leaves)
        self.values = {
            axis.var: facts.expr(positions[axis] + facts.unbounded(axis.dom.min)) for axis in roots
        }
        self.guards = [facts.is_nonnegative(margin) for tail in tails for margin in tail.margins]


def cached(stage: Stage, name: str) -> Parts:
    op = stage.op
    if relations_of(stage.relations, IterVar.CommReduce):
        raise stage.refusal(
            "cache_write must come before any split or fuse of a reduction axis. Do it first."
        )
    leaves = _Leaves(stage, op.axis, IterVar.DataPar, ".c")
    values = dict(leaves.values)
    reduce_axis = []
    for axis in op.reduce_axis:
        bounds = [substitute_expr(bound, values) for bound in (axis.dom.min, axis.dom.extent)]
        unchanged = bounds[0] is axis.dom.min and bounds[1] is axis.dom.extent
        reduce_axis.append(
            axis if unchanged else IterVar(Range.from_min_extent(*bounds), axis.var, axis.iter_type)
        )
    body = [substitute_expr(value, values) for value in op.body]
    body = [
        Reduce(value.combiner, value.source, reduce_axis, value.condition, value.value_index, value.init)
        if type(value) is Reduce
        else value
        for value in body
    ]
    worker = derived(op, name, list(leaves.axes.values()), body)
    facts = _with_axes(leaves.outside, op.axis)
    positions = leaf_positions(
        facts, leaves.relations, leaves.extents, {axis: Form.of(axis.var) for axis in op.axis}
    )
    indices = [facts.expr(positions.get(leaf, ZERO)) for leaf in leaves.axes]
    finisher = derived(op, op.name, op.axis, [tensor(*indices) for tensor in worker.outputs])
    domain = leaves.guards + [substitute_expr(condition, values) for condition in stage.domain]
    return Parts(worker, domain, finisher, stage.domain)


def factored(stage: Stage, loop: IterVar, factor_axis: int) -> Parts:
    op = stage.op
    if loop.iter_type != IterVar.CommReduce:
        raise stage.refusal(f"cannot factor {loop}, which is not a reduction axis.")
    if factor_axis not in range(-len(op.axis) - 1, len(op.axis) + 1):
        raise stage.refusal(
            f"factor_axis is {factor_axis}, but the partial results have {len(op.axis) + 1} axes."
        )
    laws.require_regrouping(stage, f"factor {loop}")
    leaves = _Leaves(stage, op.reduce_axis, IterVar.CommReduce, "")
    partial = leaves.axes.pop(loop)
    extent = partial.dom.extent
    if extent.reads or any(axis.var in extent.variables for axis in (*op.axis, *op.reduce_axis)):
        raise stage.refusal(
            f"cannot factor {loop}, whose extent `{extent}` varies from element to element. Split it, and "
            "factor the part that has a constant extent."
        )
    extent = leaves.outside.expr(leaves.outside.maximum(leaves.extents[loop], ZERO))
    place = int(factor_axis) % (len(op.axis) + 1)

    def inserted(axes: Sequence[IterVar], extra: IterVar) -> list[IterVar]:
        return [*axes[:place], extra, *axes[place:]]

    reduction = op.reduction
    source = [substitute_expr(value, leaves.values) for value in reduction.source]
    condition = all_of(*leaves.guards, substitute_expr(reduction.condition, leaves.values))
    others = [
        IterVar(Range(substitute_expr(axis.dom.extent, leaves.values)), axis.var, IterVar.CommReduce)
        for axis in leaves.axes.values()
    ]
    everything = [Reduce(reduction.combiner, source, others, condition, n) for n in range(len(source))]
    axis = inserted(op.axis, IterVar(Range(extent), partial.var, IterVar.DataPar))
    worker = derived(op, f"{op.name}.rf", axis, everything)

    fresh = [IterVar(each.dom, Var(f"{each}.v", each.dtype), IterVar.DataPar) for each in op.axis]
    renamed = {old.var: new.var for old, new in zip(op.axis, fresh, strict=True)}
    across = IterVar(Range(extent), f"{loop}.v", IterVar.CommReduce)
    partials = [tensor(*inserted(fresh, across)) for tensor in worker.outputs]
    init = [substitute_expr(value, renamed) for value in reduction.init]
    combiner = laws.combiner_of_partials(reduction.combiner)
    body = [Reduce(combiner, partials, [across], TRUE, value.value_index, init) for value in op.body]
    domain = [substitute_expr(each, renamed) for each in stage.domain]
    return Parts(worker, stage.domain, derived(op, op.name, fresh, body), domain)
