"""Schedules for row groups: reductions that stream through memory, and what is broadcast back from them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorsched.analysis.banks import WARP, WIDEST_LOAD
from tensorsched.auto.choices import Choices
from tensorsched.auto.flow import Node, mergeable_run, slope_of
from tensorsched.auto.groups import Group
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.loops import arrange, cut, fused, stage_of, unroll
from tensorsched.auto.plain import element_bytes
from tensorsched.te.define import thread_axis
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import Var

_MOST_UNROLLED = 8
_MOST_HELD = 64  # Elements of a row in one thread.


def runs_along_reduction(node: Node) -> bool:
    """Whether neighbouring terms are nearer in memory than neighbouring results' terms are."""

    def nearest(axes: Sequence[IterVar], extents: Sequence[int]) -> float:
        strides = [
            abs(node.main_read_stride(axis)) for axis, extent in zip(axes, extents, strict=True) if extent > 3
        ]
        return min(filter(None, strides), default=math.inf)

    return nearest(node.reduce_axes, node.reduce_shape) <= nearest(node.axes, node.shape)


class _Sweep(NamedTuple):
    """The loops with which one member goes through a row, in the order of memory."""

    axes: list[IterVar]
    extents: list[int]
    run: int  # How many of the last can be one even loop.

    @property
    def length(self) -> int:
        return math.prod(self.extents)

    @property
    def run_length(self) -> int:
        return math.prod(self.extents[len(self.axes) - self.run :])


_NO_SWEEP = _Sweep([], [], 0)


def _kept_loops(group: Group, node: Node, stage: Stage | None = None) -> dict[int, IterVar]:
    """A member's axis for each axis that the group keeps."""
    pairs = zip(group.members[node].dims, (stage or node.stage).op.axis, strict=True)
    return {dim.axis: axis for dim, axis in pairs if dim.axis is not None and dim.axis in (group.kept or ())}


def _sweep(group: Group, node: Node) -> _Sweep:
    if node.is_reduction:
        loops = list(zip(node.reduce_axes, node.reduce_shape, strict=True))
        loops.sort(key=lambda loop: -abs(node.main_read_stride(loop[0])) if loop[1] > 1 else -math.inf)
    else:
        kept = set(_kept_loops(group, node).values())
        loops = [(axis, size) for axis, size in zip(node.axes, node.shape, strict=True) if axis not in kept]
    axes, extents = [axis for axis, _ in loops], [extent for _, extent in loops]
    return _Sweep(axes, extents, mergeable_run(axes, extents, node.reads))


def _main_reduction(group: Group) -> Node:
    return max((node for node in group.members if node.is_reduction), key=lambda node: node.steps)


def _lane_axis(group: Group) -> int | None:
    """The kept axis that runs along memory, if the reductions do not."""
    main = _main_reduction(group)
    loops = {number: axis for number, axis in _kept_loops(group, main).items() if main.main_read_stride(axis)}
    if runs_along_reduction(main) or not loops:
        return None
    return min(loops, key=lambda number: abs(main.main_read_stride(loops[number])))


def _work(group: Group) -> float:
    return sum(node.volume * node.steps * (node.operations + len(node.reads)) for node in group.members)


def _in_lanes(stage: Stage, sweep: _Sweep, lanes: int, vectors: int) -> list[Stage]:
    """Reduce in vectors: several at once through the row, then one, and last its lanes."""
    arrange(stage, sweep.axes)
    axis, partials = fused(stage, sweep.axes[-sweep.run :]), []
    is_long = vectors > 1 and sweep.run_length >= 2 * vectors * lanes
    for width in (vectors * lanes, lanes) if is_long else (min(lanes, sweep.run_length),):
        _, lane = stage.split(axis, width)
        partial = stage_of(stage, stage.schedule.rfactor(stage.op.output(0), lane, -1))
        arrange(partial, partial.op.reduce_axis, partial.op.axis[-1:])
        partial.vectorize(partial.op.axis[-1])
        partials.append(partial)
        (axis,) = stage.op.reduce_axis
    return partials


def _parts_on_cpu(
    group: Group, sweeps: Mapping[Node, _Sweep], lane_axis: int | None
) -> Iterator[tuple[Node, Stage, _Sweep]]:
    """The stages that do each member's work, the root's first."""
    for node, sweep in sweeps.items():
        if node is group.root and node.is_reduction and lane_axis is not None:
            # Sums that grew in the result would contend with the next task's for the cache line between them.
            sums = stage_of(node.stage, node.stage.schedule.cache_write(node.op.outputs, "global"))
            moved = dict(zip(node.reduce_axes, sums.op.reduce_axis, strict=True))
            yield node, node.stage, _NO_SWEEP
            yield node, sums, sweep._replace(axes=[moved[axis] for axis in sweep.axes])
        else:
            yield node, node.stage, sweep


def rows_on_cpu(group: Group, cpu: Cpu, choices: Choices) -> None:
    root, lane_axis, stages = group.root.stage, _lane_axis(group), []
    sweeps = {node: _sweep(group, node) for node in group.members}
    rows = math.prod(group.extents[axis] for axis in group.kept or ())
    for node, stage, sweep in _parts_on_cpu(group, sweeps, lane_axis):
        lanes = cpu.lanes(element_bytes(node))
        stages.append(stage)
        if lane_axis is None and node.is_reduction:
            stages += _in_lanes(stage, sweep, lanes, choices.number("partials", 4, (1, 2, 4, 8, 16)))
            sweep = _NO_SWEEP
        kept = _kept_loops(group, node, stage)
        lane = kept.pop(lane_axis, None) if lane_axis is not None else None
        outer = list(kept.values())
        if lane is not None and lane_axis is not None and stage is root:
            # Wide strips stream best, as long as there are enough, and a reread strip stays in the cache.
            longest = max(each.length for each in sweeps.values())
            widest = 4096 if len(sweeps) == 1 else cpu.second_cache // (8 * longest)
            strips = math.ceil(group.extents[lane_axis] / max(min(widest, rows // (2 * cpu.cores)), 1))
            width = math.ceil(group.extents[lane_axis] / (strips * 2 * lanes)) * 2 * lanes
            width = choices.number("strip", width, [2 * lanes << n for n in range(9)])
            strip, lane = stage.split(lane, min(width, group.extents[lane_axis]))
            outer.append(strip)
        arrange(stage, outer, sweep.axes, [lane])
        if lane is None and sweep.length > 1:
            lane = fused(stage, sweep.axes[-sweep.run :])
        if lane is not None:
            extent = sweep.run_length if lane_axis is None else group.extents[lane_axis]
            vectors = choices.number("vectors", 2, (1, 2, 4, 8))
            stage.vectorize(stage.split(lane, min(vectors * lanes, extent))[1])
        if stage is root:
            row = fused(root, outer)
    if rows > 1 and choices.flag("parallel", cpu.repays_threads(_work(group) / cpu.lanes(4))):
        root.parallel(row)
    for stage in stages[1:]:
        stage.compute_at(root, row)


def _width(group: Group, node: Node, sweep: _Sweep) -> int:
    """How many neighbours along the row a thread can load at once."""
    stored = [group.root.bytes] * (not group.root.is_reduction) + [
        operand.bytes for operand in group.operands if operand.node.volume >= sweep.length
    ]
    width = min(max(WIDEST_LOAD // max(stored, default=4), 1), 8)
    return width if sweep.run_length == node.volume * node.steps else math.gcd(width, sweep.run_length)


def _across_threads(node: Node, sweep: _Sweep, thread: IterVar, count: int, width: int) -> None:
    stage = node.stage
    repeats = math.ceil(sweep.length / (count * width))
    is_known = not any(axis.dom.extent.variables for axis in sweep.axes)
    # Unrolled whole, a row stays in registers. Its ragged end then costs a second version in the last warp.
    most = _MOST_HELD // width if count > WARP else _MOST_UNROLLED
    repeats = repeats if is_known and repeats <= most else max(4, _MOST_UNROLLED // width)
    rest, lane = cut(stage, fused(stage, sweep.axes), width)
    rest, member = stage.split(rest, count)
    outer, repeat = cut(stage, rest, repeats)
    arrange(stage, [member, outer, repeat, lane])
    stage.bind(member, thread)
    unroll(stage, [repeat, lane], lanes=None if node.is_reduction else lane)
    if lane is None or not node.is_reduction:
        return
    # A reduction's own loop cannot be vectorized, so its terms arrive through a vector of registers.
    variable, tensors = sweep.axes[-1].var, dict.fromkeys(read.load.producer for read in node.own_reads)
    for tensor in tensors if sweep.extents[-1] % width == 0 or len(sweep.axes) == 1 else ():
        reads = [read for read in node.own_reads if read.load.producer is tensor]
        slopes = [slope_of(index, variable) for index in reads[0].indices]
        is_linear = all(isinstance(atom, Var) for index in reads[0].indices for atom in index.terms)
        if (
            len(reads) == 1
            and is_linear
            and slopes[-1:] == [1]
            and not any(slopes[:-1])
            and not node.op.reduction.init
        ):
            cache = stage.schedule[stage.schedule.cache_read(tensor, "local", [stage.op.output(0)])]
            cache.compute_at(stage, outer if repeat is None else repeat)
            cache.vectorize(cache.op.axis[-1])


def _powers(least: int, most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length()) if 1 << power >= least]


def rows_on_gpu(group: Group, gpu: Gpu, choices: Choices) -> None:
    root, lane_axis = group.root.stage, _lane_axis(group)
    sweeps = {node: _sweep(group, node) for node in group.members}
    main = _main_reduction(group)
    rows = math.prod(group.extents[axis] for axis in group.kept or ())
    if lane_axis is None:
        width = min((_width(group, *each) for each in sweeps.items() if each[1].length > 1), default=1)
        width = choices.number("width", width, [each for each in (1, 2, 4, 8) if width % each == 0])
        # Several loads for each thread, unless there are too few rows to fill the GPU.
        loads = min(4 * max(4 // width, 1), 16 if main.steps > 16 * WARP else _MOST_UNROLLED)
        loads = loads if rows >= 4 * gpu.multiprocessors else 1
        count = min(
            1 << math.ceil(math.log2(max(main.steps / (width * loads), 8))), 256 if loads > 1 else 1024
        )
        count = choices.number("threads", min(count, gpu.threads), _powers(4, min(gpu.threads, main.steps)))
        together, tags = max(min(128 // count, rows), 1), ("threadIdx.x", "threadIdx.y")
        together = choices.number("rows", together, _powers(1, min(gpu.threads // count, rows)))
        together = math.gcd(together, rows) if count > WARP else together
    else:
        width, together, tags = 1, min(WARP, rows), ("threadIdx.y", "threadIdx.x")
        together = choices.number("rows", together, _powers(8, min(gpu.threads, rows, 256)))
        count = min(8 if rows >= 128 * gpu.multiprocessors else 32, gpu.threads // together)
        count = choices.number("threads", count, _powers(2, min(gpu.threads // together, main.steps)))
    along, across = map(thread_axis, tags)
    kept = _kept_loops(group, group.root)
    outer = [kept[number] for number in sorted(kept, key=lambda number: number == lane_axis)]
    arrange(root, outer, sweeps[group.root].axes)
    block, row = cut(root, fused(root, outer), together)
    root.bind(block, thread_axis("blockIdx.x"))
    if row is not None:
        root.bind(row, across)
    for node, sweep in sweeps.items():
        stage = node.stage
        if stage is not root and not node.is_reduction and sweep.length > 1:
            # Each thread meets the same elements every time, so the native compiler keeps them in registers.
            stage.compute_inline()
            continue
        if sweep.length > 1 or node.is_reduction:
            arrange(stage, sweep.axes)
            _across_threads(node, sweep, along, count, width)
        if stage is not root:
            stage.compute_at(root, block if row is None else row)
            stage.set_scope("local")
