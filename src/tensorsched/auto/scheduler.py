"""The steps from a graph to its schedule."""

from __future__ import annotations

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tensorsched.auto import cpu_model, cpu_search, gpu_search, plain, product_model, products, rows, store
from tensorsched.auto.choices import Answers, Choices, listed
from tensorsched.auto.cpu_tiles import tile_on_cpu
from tensorsched.auto.flow import Flow, Node
from tensorsched.auto.gpu_tiles import tile_on_gpu
from tensorsched.auto.graph_data import fingerprint
from tensorsched.auto.groups import Economy, Group, form_groups
from tensorsched.auto.hardware import Cpu, Gpu, device_name, hardware_of
from tensorsched.auto.inlining import choose_inlining
from tensorsched.auto.product_tiles import tile_product
from tensorsched.auto.products import Product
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
from tensorsched.tir.expr import PrimExpr
from tensorsched.tir.reducer import as_tuple

_ON_CPU = Economy(
    tiles=((32, 256), (8, 16, 128)), round_trip=8, launch=2e4, most_held=2**15, most_blur=2, shortest_row=16
)
_ON_GPU = Economy(
    tiles=((8, 4), (2, 4, 4)),
    round_trip=20,
    launch=5e7,
    most_held=160,
    most_blur=1,
    shortest_row=10,
    has_only_registers=True,
)


def _schedule_on_cpu(group: Group | Node, cpu: Cpu, choices: Choices) -> None:
    if isinstance(group, Node):
        plain.spread_on_cpu(group, cpu, choices)
    elif group.kept is not None:
        rows.rows_on_cpu(group, cpu, choices)
    else:
        layout = cpu_model.Layout(group, cpu)
        setting = choices.tiling(group.extents, cpu_search.space(layout))
        tile_on_cpu(layout, cpu_search.tiling_of(group, setting))


def _schedule_on_gpu(group: Group | Node, gpu: Gpu, choices: Choices) -> None:
    if isinstance(group, Node):
        plain.spread_on_gpu(group, gpu, choices)
    elif group.kept is not None:
        rows.rows_on_gpu(group, gpu, choices)
    else:
        setting = choices.tiling(group.extents, gpu_search.space(group, gpu))
        tile_on_gpu(group, gpu_search.tiling_of(group, setting), gpu)


def _product_tiling(product: Product, hardware: Cpu | Gpu, choices: Choices) -> product_model.ProductTiling:
    tilings = {tuple(map(int, each)): each for each in product_model.ranked(product, hardware)}
    # The model gives only an order, so the cost is a guess from the place in it.
    space = listed([(1 + place**0.5 / 20, setting) for place, setting in enumerate(tilings)])
    return tilings[choices.about(product.node).setting("blocks", space)]


def _economy(hardware: Cpu | Gpu, choices: Choices) -> Economy:
    usual = _ON_CPU if isinstance(hardware, Cpu) else _ON_GPU
    worth = choices.number("worth of fusion, in percent", 100, (0, 10, 30, 300, 1000)) / 100
    return usual._replace(
        round_trip=usual.round_trip * worth,
        launch=usual.launch * worth,
        most_held=choices.number("most held", usual.most_held, (usual.most_held // 2, 2 * usual.most_held)),
        most_blur=choices.number("most blur", usual.most_blur, range(usual.most_blur)),
    )


def _analysed(schedule: Schedule, sizes: Sizes, taken: Collection[Stage] = ()) -> Flow:
    flow = Flow(schedule, sizes, taken)
    choose_inlining(flow)
    return flow


def _roll_attention(flow: Flow, hardware: Cpu | Gpu, choices: Choices) -> bool:
    """Roll each softmax that then fits a kernel of gemm blocks. That is tried on a schedule of its own."""
    chosen: list[Tensor] = []
    for stage in products.rollable(flow) if isinstance(hardware, Cpu) or hardware.chip else ():
        trial = create_schedule(flow.schedule.outputs)
        for tensor in (*chosen, stage.op.output(0)):
            trial.roll(tensor)
        if products.find_products(_analysed(trial, flow.sizes), hardware) is None:
            continue
        if choices.about(flow.nodes[stage]).flag("rolled", True):
            chosen.append(stage.op.output(0))
    for tensor in chosen:
        flow.schedule.roll(tensor)
    return bool(chosen)


def _fill_in(
    schedule: Schedule, hardware: Cpu | Gpu, sizes: Sizes, economy: Economy, choices: Choices
) -> list[Group]:
    flow, taken = _analysed(schedule, sizes), set[Stage]()
    if _roll_attention(flow, hardware, choices):
        flow = _analysed(schedule, sizes)
    for product in products.find_products(flow, hardware) or ():
        taken |= tile_product(product, _product_tiling(product, hardware, choices), hardware)
    if taken:
        flow = _analysed(schedule, sizes, taken)
    if split_long_reductions(flow, hardware, choices):
        flow = _analysed(schedule, sizes, taken)
    groups = list(form_groups(flow, economy))
    for found in groups:
        own = choices.about(*found.members) if isinstance(found, Group) else choices.about(found)
        is_stream = isinstance(found, Group) and plain.is_stream(found) and own.flag("stream", True)
        group = found.root if isinstance(found, Group) and is_stream else found
        if isinstance(hardware, Cpu):
            _schedule_on_cpu(group, hardware, own)
        else:
            _schedule_on_gpu(group, hardware, own)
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


class Plan(NamedTuple):
    """A schedule for one choice of sizes, and what it was made from."""

    schedule: Schedule
    groups: list[Group]
    economy: Economy


def plan(outputs: list[Tensor], hardware: Cpu | Gpu, sizes: Sizes, choices: Choices) -> Plan:
    economy = _economy(hardware, choices)
    groups = _fill_in(schedule := create_schedule(outputs), hardware, sizes, economy, choices)
    if economy.has_only_registers and _overflows_registers(schedule, groups, economy):
        economy = economy._replace(most_blur=0)
        groups = _fill_in(schedule := create_schedule(outputs), hardware, sizes, economy, choices)
    return Plan(schedule, groups, economy)


def usual_plan(
    outputs: list[Tensor], hardware: Cpu | Gpu, choices: Choices
) -> tuple[Plan, Sizes, list[tuple[PrimExpr, Sizes]]]:
    """The plan for usual sizes, those sizes, and the special cases that may deserve plans of their own."""
    shapes = [op.output(0).shape for op in create_schedule(outputs).user_ops]
    volume = 2**20 if isinstance(hardware, Cpu) else 2**24
    usual = plan(outputs, hardware, sizes := usual_sizes(shapes, volume), choices)
    # Versions of a contraction take long to compile, and its tiles lose little to a narrow side.
    has_blocks = any(marks.intrinsic for stage in usual.schedule.stages for marks in stage.marks.values())
    with_narrow = not has_blocks and not any(group.anchor for group in usual.groups)
    return usual, sizes, list(special_cases(shapes, volume, with_narrow))


def write_schedule(outputs: list[Tensor], hardware: Cpu | Gpu, answers: Mapping[int, Answers]) -> Schedule:
    """`answers` are by version: 0 is for usual sizes, and the special cases follow. All must apply."""
    choices = defaultdict(Choices, {version: Choices(given) for version, given in answers.items()})
    (schedule, _, _), _, cases = usual_plan(outputs, hardware, choices[0])
    usual = schedule.as_python() if cases else ""
    for version, (condition, sizes) in enumerate(cases, 1):
        trial = plan(outputs, hardware, sizes, choices[version])
        if trial.schedule.as_python() != usual:
            _fill_in(schedule.specialize(condition), hardware, sizes, trial.economy, choices[version])
    if any(each.used != each.given for each in choices.values()):
        raise TVMError(f"The choices {dict(answers)} do not apply to this graph.")
    return schedule


def first_that_applies(
    outputs: list[Tensor], hardware: Cpu | Gpu, *stored: Mapping[int, Answers]
) -> Schedule:
    """Else the schedule by rule. Another release may have stored choices that this one does not offer."""
    for answers in filter(None, stored):
        with contextlib.suppress(TVMError):
            return write_schedule(outputs, hardware, answers)
    return write_schedule(outputs, hardware, {})


def outputs_among(args: Any, user: str) -> list[Tensor]:
    outputs = [
        each for each in as_tuple(args) if isinstance(each, Tensor) and not isinstance(each.op, PlaceholderOp)
    ]
    if not outputs:
        raise TVMError(f"{user} needs the tensors to compute, as in [A, B, C], and {args!r} has none.")
    return outputs


@user_facing
def autoschedule(args: Any, target: Any = None) -> Schedule:
    """A fast schedule for the tensors that `args` computes. Nothing is run.

    `args` is what `build` will be given, or just the outputs. The target defaults as it does there.
    If `tune` has stored a result for this graph and device, it is that schedule.
    """
    outputs, target = outputs_among(args, "autoschedule"), Target(target or Target.current() or "llvm")
    has_store = os.path.exists(store.path())
    stored = store.best_answers(fingerprint(outputs), device_name(target)) if has_store else {}
    return first_that_applies(outputs, hardware_of(target), stored)
