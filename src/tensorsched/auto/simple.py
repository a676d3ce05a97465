"""A plain schedule for any graph: inline what is cheap to repeat, and spread each other stage by itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import networkx

from tensorsched.error import TVMError
from tensorsched.target import Target
from tensorsched.te import laws
from tensorsched.te.define import thread_axis
from tensorsched.te.operation import ComputeOp, ScanOp
from tensorsched.te.schedule import Schedule, create_schedule
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import Add, And, IntImm, Max, Min, Mul, Or, ProducerLoad
from tensorsched.tir.traverse import post_order, touches_memory

_MAX_COPIES = 32  # Of one inlined body. Chained stencils multiply them.
_LANES = 16
_THREADS = 256
_PARALLEL_WORK = 2**15  # Iterations that repay waking the CPU's threads.
_ENOUGH_TASKS = 64
_LONG_REDUCTION = 64
_FEW_OUTPUTS = 1024  # Too few threads to fill a GPU.


def default_schedule(outs: Any, target: Any = None) -> Schedule:
    """A schedule of a tensor or a list of them, for `target`, the current target, or the CPU."""
    target = Target(target or Target.current() or "llvm")
    schedule = create_schedule(outs)
    graph = schedule.graph()
    _inline(schedule, graph)
    steps = _scan_steps(schedule, graph)
    for stage in list(schedule.stages):
        if isinstance(stage.op, ComputeOp) and not stage.is_inlined:
            axes = stage.op.axis[1:] if stage in steps else stage.op.axis
            if target.is_gpu:
                _bind(stage, axes, min(_THREADS, target.max_num_threads), stage not in steps)
            else:
                _vectorize(stage, axes, stage not in steps)
    return schedule


def _count(axes: Iterable[IterVar]) -> float:
    """The iterations of a nest. A size that is known only at the call is taken to be large."""
    return math.prod(axis.dom.extent.value if type(axis.dom.extent) is IntImm else 2.0**15 for axis in axes)


def _loads(op: ComputeOp) -> list[ProducerLoad]:
    return [node for node in post_order(*op.expressions, enter=touches_memory) if type(node) is ProducerLoad]


def _is_repeated(load: ProducerLoad, op: ComputeOp) -> bool:
    """Whether some loop of `op` reads the same element each time round."""
    return _count(axis for axis in (*op.axis, *op.reduce_axis) if axis.var not in load.variables) > 1


def _runs_along(op: ComputeOp, axis: IterVar) -> bool:
    """Whether `axis` moves every load that it moves along that tensor's last axis."""
    earlier = (index for load in _loads(op) for index in load.indices[:-1])
    return _count([axis]) > 1 and all(axis.var not in index.variables for index in earlier)


def _is_box(op: ComputeOp) -> bool:
    """Whether the reduction has the same bounds for every element."""
    own = {axis.var for axis in (*op.axis, *op.reduce_axis)}
    return not any(bound.reads or bound.variables & own for bound in op.expressions[len(op.body) :])


def _may_interleave(stage: Stage) -> bool:
    """Whether the terms are many, and can be dealt out in turn with no change beyond rounding."""
    op = stage.op
    if _count(op.reduce_axis) < _LONG_REDUCTION or not op.reduce_axis or not _is_box(op):
        return False
    combiner = op.reduction.combiner
    if not {laws.operator_of(combiner, n) for n in range(len(combiner.result))} <= {
        Add,
        Mul,
        Min,
        Max,
        And,
        Or,
    }:
        return False
    try:
        laws.require_regrouping(stage, "interleave")
    except TVMError:
        return False
    return True


def _inline(schedule: Schedule, graph: networkx.DiGraph[Stage]) -> None:
    copies: dict[Stage, int] = {}
    uses: dict[Stage, list[tuple[Stage, ProducerLoad]]] = {stage: [] for stage in schedule.stages}
    for stage in reversed(schedule.stages):
        op = stage.op
        if not isinstance(op, ComputeOp):
            continue
        count = sum(copies.get(reader, 1) for reader, _ in uses[stage])
        is_stored = stage.is_output or not all(isinstance(each.op, ComputeOp) for each in graph[stage])
        # A product or a convolution would work each element out many times over.
        is_reused = any(
            reader.op.reduce_axis and _is_repeated(load, reader.op) for reader, load in uses[stage]
        )
        if op.reduction is None and not is_stored and not is_reused and count <= _MAX_COPIES:
            stage.compute_inline()
            copies[stage] = count
        for load in _loads(op):
            uses[schedule[load.producer]].append((stage, load))


def _scan_steps(schedule: Schedule, graph: networkx.DiGraph[Stage]) -> set[Stage]:
    """The stages that run once for each step of a scan, whose first axis is time."""
    steps: set[Stage] = set()
    for scan in (stage for stage in schedule.stages if isinstance(stage.op, ScanOp)):
        steps.update(schedule[update] for update in scan.op.update)
        for state in scan.op.state_placeholder:
            steps |= networkx.descendants(graph, schedule[state]) & networkx.ancestors(graph, scan)
    return steps


def _partials(stage: Stage, count: int, factor_axis: int) -> Stage:
    """Deal the terms of a reduction out to `count` partial results, and return the stage of those."""
    _, inner = stage.split(stage.fuse(*stage.op.reduce_axis), factor=count)
    partial = stage.schedule.rfactor(stage.op.output(0), inner, factor_axis)
    return stage.schedule[partial[0] if isinstance(partial, list) else partial]


def _bind(stage: Stage, axes: Sequence[IterVar], threads: int, may_factor: bool) -> None:
    op, block, thread = stage.op, thread_axis("blockIdx.x"), thread_axis("threadIdx.x")
    if may_factor and _may_interleave(stage):
        is_streamed = _runs_along(op, op.reduce_axis[-1]) and not any(_is_repeated(x, op) for x in _loads(op))
        if is_streamed or _count(axes) < _FEW_OUTPUTS:
            # A block for each element, whose threads read neighbouring terms.
            partial = _partials(stage, min(threads, 2 ** int(math.log2(_count(op.reduce_axis)) - 1)), 0)
            stage.bind(stage.fuse(*stage.op.axis), block)
            stage.bind(stage.op.reduce_axis[0], thread)
            partial.compute_at(stage, stage.op.reduce_axis[0])
            stage.set_store_predicate(thread.var.equal(0))
            return
    outer, inner = stage.split(stage.fuse(*axes), factor=max(int(min(threads, _count(axes))), 1))
    stage.bind(outer, block)
    stage.bind(inner, thread)


def _vectorize(stage: Stage, axes: Sequence[IterVar], may_factor: bool) -> None:
    op, outer = stage.op, list(axes)
    is_large = _count([*axes, *op.reduce_axis]) >= _PARALLEL_WORK
    is_scalar = all(node.dtype.lanes == 1 for node in (*op.body, *_loads(op)))
    by_columns = bool(axes) and _is_box(op) and (not op.reduce_axis or _runs_along(op, axes[-1]))
    if is_scalar and by_columns and _count(axes[-1:]) > 1:
        # Several vectors of sums at once hide each one's latency.
        lanes = 4 * _LANES if op.reduce_axis and _count(axes[-1:]) >= 16 * _LANES else _LANES
        outer[-1], lane = stage.split(axes[-1], factor=int(min(lanes, _count(axes[-1:]))))
        stage.reorder(*op.reduce_axis, lane)
        stage.vectorize(lane)
    elif is_scalar and may_factor and _may_interleave(stage) and _runs_along(op, op.reduce_axis[-1]):
        partial = _partials(stage, _LANES, -1)
        partial.reorder(*partial.op.reduce_axis, partial.op.axis[-1])
        partial.vectorize(partial.op.axis[-1])
        if axes:
            outer = [stage.fuse(*stage.op.axis)]
            partial.compute_at(stage, outer[0])
    if is_large and outer:
        # Each axis that is fused costs a division, so take no more than give enough tasks.
        needed = next((n for n in range(1, len(outer)) if _count(axes[:n]) >= _ENOUGH_TASKS), len(outer))
        stage.parallel(stage.fuse(*outer[:needed]))
