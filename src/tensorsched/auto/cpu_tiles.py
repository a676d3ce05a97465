"""Carrying out a tiling on a CPU: parallel tasks fill their own buffers, then run through tiles of registers."""

from __future__ import annotations

import math
from typing import Any

from tensorsched.auto.cpu_model import Model, Tiling
from tensorsched.auto.groups import Operand
from tensorsched.auto.loops import arrange, cut, fused, moved_last, present, stage_of, store_in_order, unroll
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar


def _pack(stage: Stage, operand: Operand, model: Model, tiling: Tiling) -> None:
    """Lay a task's part of an operand out in the order in which its tiles read it, and copy it in its own."""
    pattern, axes, lane_axis = operand.pattern, stage.op.axis, tiling.lane_axis
    along, width = pattern.dim_along(lane_axis), tiling.registers[lane_axis]
    extents = pattern.extents(model.task_tile(tiling))
    order = moved_last(len(axes), along)
    in_memory = sorted(
        range(len(axes)), key=lambda dim: -abs(operand.node.strides[dim]) if extents[dim] > 1 else -math.inf
    )
    loops: list[Any] = [axes[dim] for dim in in_memory]
    if (
        along is not None
        and pattern.dims[along].axis == lane_axis
        and extents[along] > width
        and len(axes) > 1
    ):
        panel, *rest = (
            stage.transform_layout(
                lambda *i: [i[along] // width, *(i[dim] for dim in order[:-1]), i[along] % width]
            )
            or ()
        )
        by_dim = dict(zip(order, rest, strict=True))
        loops = [loop for dim in in_memory for loop in ([panel] if dim == along else []) + [by_dim[dim]]]
        extents[along] = width
    else:
        store_in_order(stage, order)
    arrange(stage, loops)
    run = extents[in_memory[-1]]
    if run > 1:
        stage.vectorize(stage.split(loops[-1], run if run <= 4 * model.lanes else 2 * model.lanes)[1])


def _in_registers(stage: Stage, along: int | None, *outer: Any) -> None:
    """Unroll a stage's tile, with vectors along its axis `along`, inside the loops `outer`."""
    order = moved_last(len(stage.op.axis), along)
    axes = [stage.op.axis[axis] for axis in order]
    arrange(stage, *outer, axes)
    unroll(stage, axes, lanes=None if along is None else axes[-1])


def _tile_loops(
    stage: Stage, axes: dict[int, IterVar], tiling: Tiling, has_tasks: bool
) -> tuple[list[Any], ...]:
    """Split the loops of the group's spatial axes: over tasks, over a task's tiles, and within a tile."""
    numbers = sorted(axes, key=lambda number: number == tiling.lane_axis)
    parts = [cut(stage, axes[n], tiling.tasks[n] if has_tasks else 1, tiling.registers[n]) for n in numbers]
    tasks, tiles, registers = ([part[level] for part in parts] for level in range(3))
    unroll(stage, registers, lanes=registers[-1] if tiling.lane_axis in axes else None)
    return (tasks, tiles, registers) if has_tasks else ([], tasks, registers)


def tile_on_cpu(model: Model, tiling: Tiling) -> None:
    group, root = model.group, model.group.root.stage
    schedule, rank, anchor = root.schedule, group.rank, group.anchor
    packs = {
        each: schedule[each.cache("global")]
        for each, is_packed in zip(group.operands, tiling.packed, strict=True)
        if is_packed
    }
    stages = {node: node.stage for node in group.members}
    lanes = {node: pattern.dim_along(tiling.lane_axis) for node, pattern in group.members.items()}
    is_cut = anchor is not None and math.prod(tiling.tasks[rank:]) > 1
    if anchor is not None and is_cut:
        length = math.ceil(model.task_tile(tiling)[rank] / tiling.registers[rank]) * tiling.registers[rank]
        piece, _ = anchor.stage.split(anchor.reduce_axes[0], length)
        stages[anchor] = stage_of(root, schedule.rfactor(anchor.op.output(0), piece))
        lanes[anchor] = None if lanes[anchor] is None else (lanes[anchor] or 0) + 1
    elif group.root.is_reduction:
        stages[group.root] = stage_of(root, schedule.cache_write(root.op.outputs, "local"))

    tasks, tiles, registers = _tile_loops(root, dict(enumerate(root.op.axis)), tiling, True)
    arrange(root, tasks, root.op.reduce_axis, tiles, registers)
    task = fused(root, tasks)
    if model.cpu.repays_threads(model.cost(tiling) * model.cpu.cores):
        root.parallel(task)
    pack_site = (root, task)
    tile_site = anchor_site = (root, present([task], root.op.reduce_axis, tiles)[-1])
    if anchor is not None and is_cut:
        total = anchor.stage
        if total is not root:
            # The sum of the pieces builds up in a buffer of the task's.
            dims = group.members[anchor].dims
            axes = {
                dim.axis: axis for dim, axis in zip(dims, total.op.axis, strict=True) if dim.axis is not None
            }
            _, tiles, registers = _tile_loops(total, axes, tiling, False)
            arrange(total, total.op.reduce_axis, tiles, registers)
            total.compute_at(root, task)
            anchor_site = (total, present(total.op.reduce_axis, tiles)[-1])
        pack_site = (total, total.op.reduce_axis[0])

    step_site = tile_site
    for node, stage in stages.items():
        if stage is root:
            continue
        if node in model.stored:
            stage.compute_at(root, task)
            run = group.members[node].extents(model.task_tile(tiling))[-1:]
            if run and run[0] > 1:
                pieces, lane = stage.split(stage.op.axis[-1], min(2 * model.lanes, run[0]))
                arrange(stage, [pieces], stage.op.reduce_axis, [lane])
                stage.vectorize(lane)
            unroll(stage, stage.op.reduce_axis)
            continue
        store_in_order(stage, moved_last(len(stage.op.axis), lanes[node]))
        if node is anchor:
            parts = [
                cut(stage, axis, size)
                for axis, size in zip(stage.op.reduce_axis, tiling.registers[rank:], strict=True)
            ]
            steps, terms = ([part[level] for part in parts] for level in range(2))
            _in_registers(stage, lanes[node], steps, terms)
            unroll(stage, terms)
            stage.compute_at(*anchor_site)
            step_site = (stage, steps[-1])
        else:
            _in_registers(stage, lanes[node], stage.op.reduce_axis)
            unroll(stage, stage.op.reduce_axis if node.steps <= 9 else [])
            stage.compute_at(*(step_site if group.is_inner(group.members[node]) else tile_site))
    for operand, stage in packs.items():
        stage.compute_at(*(pack_site if group.is_inner(operand.pattern) else (root, task)))
        _pack(stage, operand, model, tiling)
