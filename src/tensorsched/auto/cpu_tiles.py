"""Carrying out a tiling on a CPU: parallel tasks fill their own buffers, then run through register tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.auto.cpu_model import LONGEST_UNROLLED, Demand, Layout, Tiling
from tensorsched.auto.flow import Node
from tensorsched.auto.groups import Operand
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
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar

_LONGEST_EPILOGUE = 160  # Vector operations. A longer one stays a loop, which compiles sooner.


def _pack(stage: Stage, operand: Operand, layout: Layout, tiling: Tiling) -> None:
    """Lay a task's part of an operand out in the order in which its tiles read it, and copy it in its own."""
    pattern, axes, lane_axis = operand.pattern, stage.op.axis, tiling.lane_axis
    along, width = pattern.dim_along(lane_axis), tiling.registers[lane_axis]
    extents = pattern.extents(layout.task_tile(tiling))
    order = moved_last(len(axes), along)
    in_memory = sorted(
        range(len(axes)), key=lambda dim: -abs(operand.node.strides[dim]) if extents[dim] > 1 else -math.inf
    )
    loops: list[Any] = [axes[dim] for dim in in_memory]
    across = axes[along or 0]
    if (
        along is not None
        and pattern.dims[along].axis == lane_axis
        and extents[along] > width
        and len(axes) > 1
    ):
        in_panels = lambda *i: [i[along] // width, *(i[dim] for dim in order[:-1]), i[along] % width]
        panel, *rest = stage.transform_layout(in_panels) or []
        by_dim = dict(zip(order, rest, strict=True))
        loops = [loop for dim in in_memory for loop in ([panel] if dim == along else []) + [by_dim[dim]]]
        extents[along], across = width, by_dim[along]
    else:
        store_in_order(stage, order)
    run, (rows, columns) = extents[in_memory[-1]], layout.transposed_block(operand, tiling)
    if rows > 1:
        loops.remove(across)
        band, row = cut(stage, across, rows)
        piece, lane = cut(stage, loops.pop(), columns, shift_last=True)
        arrange(stage, loops, [band, piece, row, lane])
        unroll(stage, [row, lane], lanes=lane)
        return
    arrange(stage, loops)
    if run > 1:
        stage.vectorize(stage.split(loops[-1], run if run <= 4 * layout.lanes else 2 * layout.lanes)[1])


def _in_registers(stage: Stage, along: int | None, *outer: Any) -> None:
    """Unroll a stage's tile, with vectors along its axis `along`, inside the loops `outer`."""
    order = moved_last(len(stage.op.axis), along)
    axes = [stage.op.axis[axis] for axis in order]
    arrange(stage, *outer, axes)
    unroll(stage, axes, lanes=None if along is None else axes[-1])


def _tile_loops(
    stage: Stage, axes: dict[int, IterVar], tiling: Tiling, tasks: Sequence[int], may_shift: bool = True
) -> list[list[Any]]:
    """Split the loops of the group's spatial axes: over tasks, over a task's tiles, and within a tile."""
    parts = []
    for number in sorted(axes, key=lambda number: number == tiling.lane_axis):
        # Panels begin at whole multiples of a tile. Elsewhere the last tile can end at the edge.
        is_shifted = may_shift and (number != tiling.lane_axis or not any(tiling.packed))
        tile, register = cut(stage, axes[number], tiling.registers[number], shift_last=is_shifted)
        parts.append([*cut(stage, tile, tasks[number]), register])
    return by_level(parts, 3)


def _for_whole_task(node: Node, layout: Layout, tiling: Tiling) -> None:
    """Compute a member in vectors, a few rows at once, which share the loads that they have in common."""
    stage, lanes = node.stage, layout.lanes
    extents = layout.group.members[node].extents(layout.task_tile(tiling))
    sizes = [tiling.rows, lanes * (2 if tiling.rows < 4 else 1)][2 - len(extents[-2:]) :]
    parts = [
        cut(stage, *each) for each in zip(stage.op.axis[-2:], map(min, sizes, extents[-2:]), strict=True)
    ]
    outer, inner = by_level(parts, 2)
    arrange(stage, outer, stage.op.reduce_axis, inner)
    unroll(stage, stage.op.reduce_axis, inner, lanes=inner[-1] if inner else None)
    if len(extents) > 1 and extents[-1] > lanes:
        stage.storage_align(stage.op.axis[-2], lanes, 0)


def _anchor_loops(stage: Stage, along: int | None, sizes: Sequence[int]) -> Site:
    """The loop whose steps each add a few terms to a tile of registers."""
    steps, terms = by_level([cut(stage, *each) for each in zip(stage.op.reduce_axis, sizes, strict=True)], 2)
    _in_registers(stage, along, steps, terms)
    unroll(stage, terms)
    return stage, steps[-1]


def _sum_of_pieces(anchor: Node, layout: Layout, tiling: Tiling) -> Site:
    """Let the pieces of a reduction build up in a buffer of the task's. Returns the loop over its tiles."""
    stage, dims = anchor.stage, layout.group.members[anchor].dims
    axes = {dim.axis: axis for dim, axis in zip(dims, stage.op.axis, strict=True) if dim.axis is not None}
    tiles, _, registers = _tile_loops(stage, axes, tiling, [1] * layout.group.rank)
    arrange(stage, stage.op.reduce_axis, tiles, registers)
    unroll(stage, registers, lanes=registers[-1] if tiling.lane_axis in axes else None)
    return stage, present(stage.op.reduce_axis, tiles)[-1]


def tile_on_cpu(layout: Layout, tiling: Tiling) -> None:
    group, root = layout.group, layout.group.root.stage
    schedule, rank, anchor = root.schedule, group.rank, group.anchor
    chosen = [each for each, is_packed in zip(group.operands, tiling.packed, strict=True) if is_packed]
    packs = {each: schedule[each.cache("global")] for each in chosen}
    stages = {node: node.stage for node in group.members}
    lanes = {node: pattern.dim_along(tiling.lane_axis) for node, pattern in group.members.items()}
    is_cut = math.prod(tiling.tasks[rank:]) > 1
    epilogue = (
        layout.vectors(group.members[group.root], tiling.registers, tiling.lane_axis) * group.root.operations
    )
    is_rolled = anchor not in (None, group.root) and len(stages) == 2 and epilogue > _LONGEST_EPILOGUE
    if anchor is not None and is_cut:
        length = math.ceil(layout.task_tile(tiling)[rank] / tiling.registers[rank]) * tiling.registers[rank]
        piece, _ = anchor.stage.split(anchor.reduce_axes[0], length)
        stages[anchor] = stage_of(root, schedule.rfactor(anchor.op.output(0), piece))
        lanes[anchor] = None if (along := lanes[anchor]) is None else along + 1
    elif (cached := anchor if is_rolled else group.root) is not None and cached.is_reduction:
        stages[cached] = stage_of(root, schedule.cache_write(cached.stage.op.outputs, "local"))

    # A tile that reads only the task's own buffers may run past the edge, which is cheaper than shifting it.
    tasks, tiles, registers = _tile_loops(
        root, dict(enumerate(root.op.axis)), tiling, tiling.tasks, not layout.stored
    )
    arrange(root, tasks, root.op.reduce_axis, tiles, registers)
    unroll(root, registers[-1:] if is_rolled else registers, lanes=registers[-1])
    task = fused(root, tasks)
    if layout.cpu.repays_threads(Demand(layout, tiling).cycles() * layout.cpu.cores):
        root.parallel(task)
    pack_site = task_site = (root, task)
    tile_site = anchor_site = step_site = (root, present([task], root.op.reduce_axis, tiles)[-1])
    if anchor is not None and is_cut:
        if anchor is not group.root:
            anchor_site = _sum_of_pieces(anchor, layout, tiling)
            anchor.stage.compute_at(*task_site)
        pack_site = (anchor.stage, anchor.stage.op.reduce_axis[0])
    elif anchor is not None and is_rolled:
        _in_registers(anchor.stage, lanes[anchor])  # The loop reads a copy, so the sums stay in registers.
        anchor.stage.compute_at(*tile_site)

    for node, stage in stages.items():
        if stage is root:
            continue
        if node in layout.stored:
            stage.compute_at(*task_site)
            _for_whole_task(node, layout, tiling)
            continue
        store_in_order(stage, moved_last(len(stage.op.axis), lanes[node]))
        if node is anchor:
            step_site = _anchor_loops(stage, lanes[node], tiling.registers[rank:])
            stage.compute_at(*anchor_site)
        else:
            _in_registers(stage, lanes[node], stage.op.reduce_axis)
            unroll(stage, stage.op.reduce_axis if node.steps <= LONGEST_UNROLLED and not node.is_long else [])
            stage.compute_at(*(step_site if group.is_inner(group.members[node]) else tile_site))
    for operand, stage in packs.items():
        stage.compute_at(*(pack_site if operand.is_inner else task_site))
        _pack(stage, operand, layout, tiling)
