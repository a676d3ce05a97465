"""`autoschedule`: the steps from a graph to its schedule."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from tensorsched.auto import cpu_model, cpu_search, gpu_search, plain, product_model, products, rows
from tensorsched.auto.cpu_tiles import tile_on_cpu
from tensorsched.auto.flow import Flow, Node
from tensorsched.auto.gpu_tiles import tile_on_gpu
from tensorsched.auto.groups import Economy, Group, form_groups
from tensorsched.auto.hardware import Cpu, Gpu, cpu_of, gpu_of
from tensorsched.auto.inlining import choose_inlining
from tensorsched.auto.product_tiles import tile_product
from tensorsched.auto.splitting import split_long_reductions
from tensorsched.auto.versions import Sizes, special_cases, usual_sizes
from tensorsched.error import TVMError, user_facing
from tensorsched.target import Target
from tensorsched.te.lowering.graph import Graph
from tensorsched.te.lowering.placement import Planner
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.schedule import Schedule, create_schedule
from tensorsched.te.stage import Stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.reducer import as_tuple

_ON_CPU = Economy(tiles=((32, 256), (8, 16, 128)), round_trip=8, launch=2e4, most_held=2**15, most_blur=2)
_ON_GPU = Economy(
    tiles=((8, 4), (2, 4, 4)), round_trip=20, launch=5e7, most_held=160, most_blur=1, has_only_registers=True
)


def _schedule_on_cpu(group: Group | Node, cpu: Cpu) -> None:
    if isinstance(group, Node):
        plain.spread_on_cpu(group, cpu)
    elif group.kept is not None:
        rows.rows_on_cpu(group, cpu)
    else:
        layout = cpu_model.Layout(group, cpu)
        tile_on_cpu(layout, cpu_search.ranked(layout)[0][1])


def _schedule_on_gpu(group: Group | Node, gpu: Gpu) -> None:
    if isinstance(group, Node):
        plain.spread_on_gpu(group, gpu)
    elif group.kept is not None:
        rows.rows_on_gpu(group, gpu)
    else:
        tile_on_gpu(group, gpu_search.ranked(group, gpu)[0][1], gpu)


def _analysed(schedule: Schedule, sizes: Sizes, taken: Collection[Stage] = ()) -> Flow:
    flow = Flow(schedule, sizes, taken)
    choose_inlining(flow)
    return flow


def _roll_attention(flow: Flow, hardware: Cpu | Gpu) -> bool:
    """Roll each softmax that then fits a kernel of gemm blocks. That is tried on a schedule of its own."""
    chosen: list[Tensor] = []
    for stage in products.rollable(flow) if isinstance(hardware, Cpu) or hardware.chip else ():
        trial = create_schedule(flow.schedule.outputs)
        for tensor in (*chosen, stage.op.output(0)):
            trial.roll(tensor)
        if products.find_products(_analysed(trial, flow.sizes), hardware) is not None:
            chosen.append(stage.op.output(0))
    for tensor in chosen:
        flow.schedule.roll(tensor)
    return bool(chosen)


def _fill_in(schedule: Schedule, hardware: Cpu | Gpu, sizes: Sizes, economy: Economy) -> list[Group]:
    flow, taken = _analysed(schedule, sizes), set[Stage]()
    if _roll_attention(flow, hardware):
        flow = _analysed(schedule, sizes)
    for product in products.find_products(flow, hardware) or ():
        taken |= tile_product(product, product_model.ranked(product, hardware)[0], hardware)
    if taken:
        flow = _analysed(schedule, sizes, taken)
    if split_long_reductions(flow, hardware):
        flow = _analysed(schedule, sizes, taken)
    groups = list(form_groups(flow, economy))
    for found in groups:
        group = found.root if isinstance(found, Group) and plain.is_stream(found) else found
        _schedule_on_cpu(group, hardware) if isinstance(hardware, Cpu) else _schedule_on_gpu(group, hardware)
    for node in flow.nodes.values():
        if node.is_inlined or node.is_operand:
            node.stage.compute_inline()
    return [group for group in groups if isinstance(group, Group)]


def _overflows_registers(schedule: Schedule, groups: list[Group], economy: Economy) -> bool:
    """Whether bound inference makes far more of a clamped tile than the plan has counted on."""
    if not any(pattern.blur for group in groups for pattern in group.members.values()):
        return False
    plans = Planner(Graph(schedule, [], [])).plans.values()
    boxes = [plan.region.box for plan in plans if plan.scope == "local"]
    return any(math.prod(x.extent.value or math.inf for x in box) > 2 * economy.most_held for box in boxes)


def _planned(
    outputs: list[Tensor], hardware: Cpu | Gpu, sizes: Sizes
) -> tuple[Schedule, list[Group], Economy]:
    economy = _ON_CPU if isinstance(hardware, Cpu) else _ON_GPU
    groups = _fill_in(schedule := create_schedule(outputs), hardware, sizes, economy)
    if economy.has_only_registers and _overflows_registers(schedule, groups, economy):
        economy = economy._replace(most_blur=0)
        groups = _fill_in(schedule := create_schedule(outputs), hardware, sizes, economy)
    return schedule, groups, economy


@user_facing
def autoschedule(args: Any, target: Any = None) -> Schedule:
    """A fast schedule for the tensors that `args` computes. Nothing is run.

    `args` is what `build` will be given, or just the outputs. The target defaults as it does there.
    """
    outputs = [
        each for each in as_tuple(args) if isinstance(each, Tensor) and not isinstance(each.op, PlaceholderOp)
    ]
    if not outputs:
        raise TVMError(f"autoschedule needs the tensors to compute, as in [A, B, C], and {args!r} has none.")
    target = Target(target or Target.current() or "llvm")
    hardware, volume = (gpu_of(target), 2**24) if target.is_gpu else (cpu_of(target), 2**20)
    shapes = [op.output(0).shape for op in create_schedule(outputs).user_ops]
    schedule, groups, _ = _planned(outputs, hardware, usual_sizes(shapes, volume))
    # Versions of a contraction take long to compile, and its tiles lose little to a narrow side.
    has_blocks = any(marks.intrinsic for stage in schedule.stages for marks in stage.marks.values())
    cases = list(special_cases(shapes, volume, not has_blocks and not any(group.anchor for group in groups)))
    usual = schedule.as_python() if cases else ""
    for condition, sizes in cases:
        trial, _, economy = _planned(outputs, hardware, sizes)
        if trial.as_python() != usual:
            _fill_in(schedule.specialize(condition), hardware, sizes, economy)
    return schedule
