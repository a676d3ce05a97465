"""Carrying out a tiling on a GPU: blocks share panels of operands, and threads keep tiles in registers."""

from __future__ import annotations

from tensorsched.auto.gpu_model import Demand
from tensorsched.auto.gpu_routes import Block, Route, Tiling
from tensorsched.auto.groups import Group
from tensorsched.auto.hardware import Gpu
from tensorsched.auto.loops import (
    Site,
    arrange,
    by_level,
    cut,
    fused,
    moved_last,
    present,
    stage_of,
    store_in_order,
    unroll,
)
from tensorsched.te.define import thread_axis
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar

_MOST_FETCHES = 16  # That one thread has in flight.
_FEW_WARPS = 16  # On a multiprocessor. With so few, one block fewer is a great loss.


def _fetch_together(stage: Stage, route: Route, thread: IterVar, threads: int) -> None:
    """Fill shared memory with all threads, which read neighbouring elements of the source."""
    axes = stage.op.axis
    order = moved_last(len(axes), route.along)
    if len(axes) > 1 and route.padding[0] > 1:
        stage.storage_align(axes[order[-2]], *route.padding)
    store_in_order(stage, order)
    in_memory = [axes[axis] for axis in moved_last(len(axes), route.operand.run_dim)]
    arrange(stage, in_memory)
    rest, lane = cut(stage, fused(stage, in_memory), route.fetch_width)
    rest, fetcher = stage.split(rest, threads)
    stage.bind(fetcher, thread)
    if route.fetches > _MOST_FETCHES:
        rest = stage.split(rest, _MOST_FETCHES // 2)[1]
    unroll(stage, [rest, lane], lanes=lane)


def _root_loops(root: Stage, block: Block, thread: IterVar) -> tuple[Site, Site]:
    """The loops of a block and of a thread."""
    group, tiling, parts = block.group, block.tiling, []
    for number, axis in enumerate(root.op.axis):
        sizes = (
            tiling.repeats if number == group.last else 1,
            tiling.threads[number],
            tiling.registers[number],
        )
        is_ragged = group.extents[number] % block.tile[number] != 0
        parts.append(cut(root, axis, *sizes, shift_last=is_ragged and block.may_shift(number)))
    blocks, repeats, threads, registers = by_level(parts, 4)
    arrange(root, blocks, repeats, threads, registers)
    outer = inner = fused(root, blocks)
    root.bind(outer, thread_axis("blockIdx.x"))
    for inner in present(repeats):
        root.bind(inner, thread_axis("vthread"))
    if block.threads > 1:
        inner = fused(root, threads)
        root.bind(inner, thread)
    unroll(root, registers, lanes=None if group.last is None else registers[group.last])
    return (root, outer), (root, inner)


def _anchor_loops(stage: Stage, demand: Demand, gpu: Gpu) -> tuple[Site, Site]:
    """The loop over panels of shared memory, and the one over the steps within a panel."""
    rank, tiling = demand.group.rank, demand.block.tiling
    sizes = zip(
        stage.op.reduce_axis, tiling.threads[rank:], demand.copies(gpu), tiling.registers[rank:], strict=True
    )
    parts = [cut(stage, axis, count // copies, copies, terms) for axis, count, copies, terms in sizes]
    panels, rolled, unrolled, terms = by_level(parts, 4)
    arrange(stage, panels, rolled, unrolled, terms, stage.op.axis)
    unroll(stage, unrolled, terms, stage.op.axis)
    # One loop, so that fetching ahead never has to start again.
    panel = fused(stage, panels) if any(tiling.shared) else panels[-1]
    return (stage, panel), (stage, present([panel], rolled, unrolled)[-1])


def tile_on_gpu(group: Group, tiling: Tiling, gpu: Gpu) -> None:
    block, root, thread = Block(group, tiling), group.root.stage, thread_axis("threadIdx.x")
    schedule, demand, caches = root.schedule, Demand(block), []
    for route in block.routes:
        shared = route.operand.cache("shared") if route.shared_bytes else None
        caches.append((route, shared, route.operand.cache("local", shared) if route.is_held else None))
    stages = {node: node.stage for node in group.members}
    if group.root.is_reduction:
        stages[group.root] = stage_of(root, schedule.cache_write(root.op.outputs, "local"))

    outer_sites = inner_sites = _root_loops(root, block, thread)
    if group.anchor is not None:
        inner_sites = _anchor_loops(stages[group.anchor], demand, gpu)
        if 1 < (resident := demand.resident(gpu)) <= _FEW_WARPS // block.warps:
            root.pragma(outer_sites[0][1], "resident_blocks", resident)
    for node, stage in stages.items():
        if stage is not root:
            stage.compute_at(*(inner_sites if group.is_inner(group.members[node]) else outer_sites)[1])
            stage.set_scope("local")
        if stage is not root and node is not group.anchor:
            if node.is_long:
                arrange(stage, stage.op.reduce_axis, stage.op.axis)
            unroll(stage, stage.op.axis, [] if node.is_long else stage.op.reduce_axis)
    for route, shared, held in caches:
        sites = inner_sites if route.operand.is_inner else outer_sites
        if shared is not None:
            schedule[shared].compute_at(*sites[0])
            _fetch_together(schedule[shared], route, thread, block.threads)
            if route.operand.is_inner and block.is_pipelined:
                schedule[shared].double_buffer()
        if held is not None:
            stage = schedule[held]
            stage.compute_at(*sites[1])
            axes = [stage.op.axis[axis] for axis in moved_last(len(stage.op.axis), route.along)]
            arrange(stage, axes)
            unroll(stage, axes, lanes=axes[-1] if route.width > 1 else None)
