"""A tensor graph as the scheduler sees it: how large each stage is, what it costs, and what it reads how."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensorsched.arith import Facts, Form
from tensorsched.arith.form import Compound
from tensorsched.error import TVMError
from tensorsched.te import laws
from tensorsched.te.operation import ComputeOp, ScanOp
from tensorsched.te.schedule import Schedule
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import TRUE, Add, Call, Div, FloorDiv, Mul, PrimExpr, ProducerLoad, Reduce, Sub, Var
from tensorsched.tir.operators import DIVISIONS
from tensorsched.tir.traverse import post_order, touches_memory

SHORT_REDUCTION = 32  # Steps that are worth unrolling whole.
LONGEST_NESTED = 128  # Steps of a reduction that may run inside another's loop.
_CHEAP_CALLS = (
    "if_then_else",
    "fabs",
    "floor",
    "ceil",
    "trunc",
    "nearbyint",
    "reinterpret",
    "bitwise",
    "shift",
)
_UNKNOWN = 127  # What a size or a distance is taken to be if nothing tells.


class Read(NamedTuple):
    """A load of `producer` in `reader`, at `indices` in the axes of the stage that performs it."""

    reader: Node
    load: ProducerLoad
    producer: Node
    indices: tuple[Form, ...]


def operations_of(roots: Sequence[PrimExpr]) -> float:
    """Roughly how many instructions the values take, leaving out loads and their indices."""
    count, products = 0.0, set()
    for node in post_order(*roots, enter=lambda node: type(node) is not ProducerLoad):
        if type(node) is Call and not node.op.name.removeprefix("tir.").startswith(_CHEAP_CALLS):
            count += 8 if node.op.name.endswith("sqrt") else 16
        elif type(node) in DIVISIONS:
            count += 8 if type(node) is Div else 4
        elif node.operands and (node.reads or not node.dtype.is_bool) and type(node) is not Reduce:
            count += node.reads or node.dtype.is_float
        if type(node) in (Add, Sub):
            products.update([id(each) for each in node.operands if type(each) is Mul and each.reads][:1])
    return count - len(products)  # Each of those fuses with its sum.


class Node:
    def __init__(self, flow: Flow, stage: Stage) -> None:
        self.flow, self.stage, self.op = flow, stage, stage.op
        self.is_compute = isinstance(self.op, ComputeOp) and stage not in flow.taken
        self.axes: list[IterVar] = self.op.axis if self.is_compute else []
        self.reduce_axes: list[IterVar] = self.op.reduce_axis if self.is_compute else []
        self.sizes = [flow.facts.unbounded(extent) for extent in self.op.output(0).shape]
        self.shape = [flow.estimate(size) for size in self.sizes]
        self.reduce_shape = [
            flow.estimate(flow.facts.unbounded(axis.dom.extent)) for axis in self.reduce_axes
        ]
        self.volume, self.steps = math.prod(self.shape), math.prod(self.reduce_shape)
        self.bytes = max(tensor.dtype.bytes for tensor in self.op.outputs)
        self.is_reduction = self.is_compute and self.op.reduction is not None
        # Inlined stages add to the next three. One that is `is_operand` keeps its own: it is inlined only at
        # the last moment, so that it can be cached like a stored tensor.
        self.reads: list[Read] = []
        self.operations = self.own_operations()
        self.consumers: dict[Node, None] = {}  # The stages among whose `reads` it is.
        self.is_inlined = self.is_operand = False

    def __repr__(self) -> str:
        return self.stage.name

    @property
    def label(self) -> str:
        return self.flow.labels[self.stage]

    @property
    def work(self) -> float:
        """Roughly its instructions, with loads and stores."""
        return self.volume * self.steps * (self.operations + len(self.reads) + 1)

    def own_operations(self) -> float:
        if not self.is_reduction:
            return operations_of(self.op.body) if self.is_compute else 0
        reduction = self.op.reduction
        state = [ProducerLoad(tensor, [0] * tensor.ndim) for tensor in self.op.outputs]
        state = state if len(state) == len(reduction.source) else reduction.source
        return operations_of([*reduction.combiner(state, reduction.source), reduction.condition])

    @functools.cached_property
    def own_reads(self) -> list[Read]:
        facts, nodes = self.flow.facts, self.flow.nodes
        for axis in self.axes:
            facts = facts.with_variable(axis.var, Form.of(0), facts.unbounded(axis.dom.extent))

        def form(index: PrimExpr) -> Form:
            # `i % n` is `i` only within the axis, and a tile may reach past it.
            divides = any(type(x) in DIVISIONS and x.operands[1].variables for x in post_order(index))
            return (self.flow.facts if divides else facts).unbounded(index)

        found = post_order(*self.op.expressions, enter=touches_memory) if self.is_compute else ()
        return [
            Read(
                self,
                load,
                nodes[self.flow.schedule[load.producer]],
                tuple(map(form, load.indices)),
            )
            for load in found
            if type(load) is ProducerLoad
        ]

    @functools.cached_property
    def is_box(self) -> bool:
        """Whether its reduction has the same bounds for every element."""
        own = {axis.var for axis in (*self.axes, *self.reduce_axes)}
        bounds = [bound for axis in self.reduce_axes for bound in (axis.dom.min, axis.dom.extent)]
        return not any(bound.reads or bound.variables & own for bound in bounds)

    @functools.cached_property
    def is_regular(self) -> bool:
        """Whether it can be tiled, vectorized and attached."""
        if not self.is_compute or self.stage in self.flow.in_scans or not self.volume or not self.steps:
            return False
        if not all(read.producer.volume for read in self.own_reads):
            return False
        bounds = self.op.expressions[len(self.op.body) :]
        nodes = list(post_order(*self.op.body))
        is_foreign = any(
            (type(node) is Call and "extern" in node.op.name) or node.dtype.lanes > 1 for node in nodes
        )
        return not is_foreign and not any(bound.reads for bound in bounds)

    @property
    def has_condition(self) -> bool:
        return self.is_reduction and self.op.reduction.condition is not TRUE

    @functools.cached_property
    def is_long(self) -> bool:
        """Whether it is a reduction that needs a loop."""
        is_known = all(not axis.dom.extent.variables for axis in self.reduce_axes)
        return self.steps > SHORT_REDUCTION or not is_known

    @functools.cached_property
    def may_regroup(self) -> bool:
        try:
            laws.require_regrouping(self.stage, "regroup")
        except TVMError:
            return False
        return self.is_box

    @functools.cached_property
    def may_reorder(self) -> bool:
        """Whether the terms can come in any order, with no change but in rounding."""
        return self.may_regroup and laws.order_is_free(self.op.reduction.combiner)

    @functools.cached_property
    def sources(self) -> int:
        """How many elements must come from memory for it, if what only it reads is never stored."""
        producers = dict.fromkeys(read.producer for read in self.reads)
        return sum(min(each.volume, each.sources) if each.may_vanish else each.volume for each in producers)

    @property
    def may_vanish(self) -> bool:
        is_alone = len(self.consumers) == 1 and not self.stage.is_output and not self.is_operand
        return is_alone and self.is_regular and self.steps <= LONGEST_NESTED

    @functools.cached_property
    def strides(self) -> list[float]:
        """How many elements of memory lie between neighbours along each axis."""
        if not self.is_operand or not self.reads:
            return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return [self.main_read_stride(axis) for axis in self.axes]

    @property
    def main_read(self) -> Read:
        return max(self.reads, key=lambda read: read.producer.volume)

    def main_read_stride(self, axis: IterVar) -> float:
        return stride_of(self.main_read, axis.var) if self.reads else 0


def slope_of(index: Form, variable: Var) -> float:
    """How far an index moves for one step of `variable`, as a rule. An unknown distance is far."""
    total = 0.0
    for atom, coefficient in index.terms.items():
        if atom is variable:
            total += coefficient
        elif type(atom) is Compound and atom.kind is FloorDiv:
            total += coefficient * slope_of(atom.a, variable) / (atom.b.value or _UNKNOWN)
        elif type(atom) is Compound:
            total += coefficient * (slope_of(atom.a, variable) or slope_of(atom.b, variable))
        elif variable in atom.variables:
            total += coefficient * _UNKNOWN
    return total


def stride_of(read: Read, variable: Var) -> float:
    pairs = zip(read.indices, read.producer.strides, strict=True)
    return sum(slope_of(index, variable) * stride for index, stride in pairs)


def _labels(schedule: Schedule) -> dict[Stage, str]:
    """Numbers for the user's stages, which stay as they are when others are put before them."""
    numbers = {schedule.stage_map[op]: number for number, op in enumerate(schedule.user_ops)}
    labels, label = {}, "end"
    for stage in reversed(schedule.stages):
        label = labels[stage] = str(numbers[stage]) if stage in numbers else f"{label}'"
    return labels


class Flow:
    """Stages that are `taken` have their schedules already, and count as if they were extern."""

    def __init__(self, schedule: Schedule, sizes: dict[Var, int], taken: Collection[Stage] = ()) -> None:
        self.schedule, self.taken, self.graph = schedule, taken, schedule.graph()
        # Rolling leaves stages that nothing reads, but for the state of a scan.
        for stage in reversed(schedule.stages):
            if isinstance(stage.op, ComputeOp) and not stage.is_output and not self.graph.out_degree(stage):
                self.graph.remove_node(stage)
        stages = [stage for stage in schedule.stages if stage in self.graph]
        shapes = [stage.op.output(0).shape for stage in schedule.stages]
        self.facts = Facts.of_sizes(dict.fromkeys(extent for shape in shapes for extent in shape))
        self.sizes, self.labels = sizes, _labels(schedule)
        self.nodes = {stage: Node(self, stage) for stage in stages}  # Producers first.
        self.order = {node: position for position, node in enumerate(self.nodes.values())}
        # What an extern operation or a scan reads must be in memory.
        others = [stage for stage, node in self.nodes.items() if not node.is_compute]
        self.stored = {self.nodes[schedule[tensor]] for stage in others for tensor in stage.op.input_tensors}
        scans = [stage for stage in others if isinstance(stage.op, ScanOp)]
        self.steps = {stage for scan in scans for stage in schedule.steps_of(scan)}
        self.in_scans = self.steps | {schedule[tensor] for scan in scans for tensor in scan.op.init}

    def estimate(self, form: Form) -> int:
        values = {variable: Form.of(self.sizes.get(variable, _UNKNOWN)) for variable in form.variables}
        value = self.facts.substitute(form, values).value
        return max(value, 0) if value is not None else _UNKNOWN


def mergeable_run(axes: Sequence[IterVar], extents: Sequence[int], reads: Iterable[Read]) -> int:
    """How many of the last of `axes` can be one loop that steps evenly through all of `reads`."""
    reads = list(reads)

    def follows(position: int) -> bool:
        outer, inner = axes[position].var, axes[position + 1].var
        is_linear = all(
            isinstance(atom, Var) or atom.variables.isdisjoint((outer, inner))
            for read in reads
            for index in read.indices
            for atom in index.terms
        )
        return is_linear and all(
            stride_of(x, outer) == stride_of(x, inner) * extents[position + 1] for x in reads
        )

    count = min(len(axes), 1)
    while count < len(axes) and follows(len(axes) - count - 1):
        count += 1
    return count
