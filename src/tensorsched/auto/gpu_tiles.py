"""Carrying out a tiling on a GPU: blocks share panels of the operands, and each thread keeps a tile in registers."""

from __future__ import annotations

import math
from typing import Any

from tensorsched.auto.flow import SHORT_REDUCTION
from tensorsched.auto.gpu_model import MOST_UNROLLED, Model, Route, Tiling
from tensorsched.auto.loops import arrange, cut, fused, moved_last, present, stage_of, store_in_order, unroll
from tensorsched.te.define import thread_axis
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar

_MOST_FETCHES = 16  # That one thread has in flight.


def _fetch_together(stage: Stage, route: Route, source: int | None, thread: IterVar, threads: int) -> None:
    """Fill shared memory with all threads, which read neighbouring elements of the source."""
    axes = stage.op.axis
    order = moved_last(len(axes), route.along)
    if len(axes) > 1 and route.padding[0] > 1:
        stage.storage_align(axes[order[-2]], *route.padding)
    store_in_order(stage, order)
    in_memory = [axes[axis] for axis in moved_last(len(axes), source)]
    arrange(stage, in_memory)
    rest, lane = cut(stage, fused(stage, in_memory), route.fetch_width)
    rest, fetcher = stage.split(rest, threads)
    stage.bind(fetcher, thread)
    count = math.ceil(route.fetched / route.fetch_width)
    unroll(
        stage,
        [rest if count <= _MOST_FETCHES else stage.split(rest, _MOST_FETCHES // 2)[1], lane],
        lanes=lane,
    )


def _anchor_loops(stage: Stage, model: Model, tiling: Tiling) -> tuple[IterVar, IterVar]:
    """The loop over panels of shared memory, and the one over the steps within a panel."""
    rank = model.group.rank
    counts = tiling.threads[rank:], tiling.registers[rank:]
    parts = [cut(stage, *each) for each in zip(stage.op.reduce_axis, *counts, strict=True)]
    panels, steps, terms = ([part[level] for part in parts] for level in range(3))
    arrange(stage, panels, steps, terms, stage.op.axis)
    unroll(stage, terms, stage.op.axis)
    # One loop, so that fetching ahead never has to start again.
    panel = fused(stage, panels) if any(tiling.shared) else panels[-1]
    # Unrolled steps load the next operands while they work on these.
    room, unrolled = min(MOST_UNROLLED / (model.step_instructions(tiling) * 1.1 + 1), SHORT_REDUCTION), []
    for loop, count in reversed(list(zip(steps, counts[0], strict=True))):
        copies = max(each for each in range(1, max(int(room), 1) + 1) if count % each == 0)
        if copies > 1:
            unrolled.append(loop if copies == count else stage.split(loop, copies)[1])
        if copies < count:
            break
        room /= count
    unroll(stage, unrolled)
    return panel, [*unrolled, *reversed(present([panel], steps))][0]


def tile_on_gpu(model: Model, tiling: Tiling) -> None:
    group, root = model.group, model.group.root.stage
    schedule, rank = root.schedule, group.rank
    caches: list[tuple[Any, Any, Route, bool, int | None]] = []
    for (operand, is_inner, _, source), (route, _, size) in zip(
        model.operands, list(model.routes(tiling)), strict=True
    ):
        shared = operand.cache("shared") if size else None
        held = operand.cache("local", shared) if route.is_held else None
        caches.append((shared and schedule[shared], held and schedule[held], route, is_inner, source))
    stages = {node: node.stage for node in group.members}
    if group.root.is_reduction:
        stages[group.root] = stage_of(root, schedule.cache_write(root.op.outputs, "local"))

    levels: list[list[Any]] = [[], [], [], []]
    for number, axis in enumerate(root.op.axis):
        repeats = tiling.repeats if number == model.last else 1
        sizes = repeats, tiling.threads[number], tiling.registers[number]
        is_shifted = model.may_shift(number) and group.extents[number] % math.prod(sizes) != 0
        for level, loop in zip(levels, cut(root, axis, *sizes, shift_last=is_shifted), strict=True):
            level.append(loop)
    blocks, repeats_loops, threads, registers = levels
    arrange(root, *levels)
    block, thread, count = fused(root, blocks), thread_axis("threadIdx.x"), math.prod(tiling.threads[:rank])
    root.bind(block, thread_axis("blockIdx.x"))
    if tiling.resident:
        root.pragma(block, "resident_blocks", tiling.resident)
    site = block
    for site in present(repeats_loops):
        root.bind(site, thread_axis("vthread"))
    if count > 1:
        site = fused(root, threads)
        root.bind(site, thread)
    unroll(root, registers, lanes=None if model.last is None else registers[model.last])

    outer_sites = inner_sites = ((root, block), (root, site))
    if group.anchor is not None:
        anchor = stages[group.anchor]
        panel, step = _anchor_loops(anchor, model, tiling)
        inner_sites = ((anchor, panel), (anchor, step))
    for node, stage in stages.items():
        if stage is not root:
            stage.compute_at(*(inner_sites if group.is_inner(group.members[node]) else outer_sites)[1])
            stage.set_scope("local")
        if stage is not root and node is not group.anchor:
            if node.is_long:
                arrange(stage, stage.op.reduce_axis, stage.op.axis)
            unroll(stage, stage.op.axis, [] if node.is_long else stage.op.reduce_axis)
    for shared, held, route, is_inner, source in caches:
        sites = inner_sites if is_inner else outer_sites
        if shared:
            shared.compute_at(*sites[0])
            _fetch_together(shared, route, source, thread, count)
            if is_inner and model.is_pipelined(tiling):
                shared.double_buffer()
        if held:
            held.compute_at(*sites[1])
            axes = [held.op.axis[axis] for axis in moved_last(len(held.op.axis), route.along)]
            arrange(held, axes)
            unroll(held, axes, lanes=axes[-1] if route.width > 1 else None)
