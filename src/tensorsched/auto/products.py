"""Finding the products that gemm blocks should do, with the stages to fuse before and after them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import networkx

from tensorsched.auto.flow import Flow, Node, operations_of
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.te import dataflow
from tensorsched.te.contraction import factors_of, is_sum
from tensorsched.te.rolling import Rolling, Softmax
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import Immediate, PrimExpr, ProducerLoad, Select, is_call
from tensorsched.tir.traverse import post_order, touches_memory

FEWEST = 16  # Rows, columns or terms that repay tensor cores. One side may have half as many.
_LIGHT, _FEW_USES = 8, 256  # A prologue is fused if it has so few instructions, or is used so few times.
_WIDEST_HEAD = 256


def loads_in(*values: PrimExpr) -> list[ProducerLoad]:
    return [node for node in post_order(*values, enter=touches_memory) if type(node) is ProducerLoad]


def copied_load(value: Any) -> ProducerLoad | None:
    """The load that `value` is, wherever it is not a constant."""
    while type(value) is Select or is_call(value, "tir.if_then_else"):
        taken = [each for each in value.operands[1:] if not isinstance(each, Immediate)]
        value = taken[0] if len(taken) == 1 and not value.operands[0].reads else None
    return value if type(value) is ProducerLoad else None


class Side:
    """One operand of a product. `stages` are those to inline into it, and `value` is it with them inlined."""

    def __init__(self, node: Node, written: PrimExpr, other: PrimExpr, taken: set[Stage]) -> None:
        self.node, self.written, schedule = node, written, node.flow.schedule
        self.axes = [x for x in node.axes if x.var in written.variables - other.variables]
        self.uses = math.prod(
            n for x, n in zip(node.axes, node.shape, strict=True) if x.var not in written.variables
        )
        self.extent = math.prod(map(self.size_of, self.axes))
        self.stages: set[Stage] = set()
        self.value = written

        def is_free(stage: Stage) -> bool:
            return stage not in taken and not stage.is_output and node.flow.nodes[stage].is_regular

        self._is_free, self._schedule = is_free, schedule
        self.open(lambda stage: copied_load(stage.op.body[0]) is not None and stage.op.num_outputs == 1)

    def size_of(self, axis: IterVar) -> int:
        axes, sizes = [*self.node.axes, *self.node.reduce_axes], [*self.node.shape, *self.node.reduce_shape]
        return next(size for each, size in zip(axes, sizes, strict=True) if each is axis)

    def opened(self, wanted: Any) -> tuple[PrimExpr, set[Stage]]:
        stages = set()

        def is_taken(stage: Stage) -> bool:
            if self._is_free(stage) and wanted(stage):
                stages.add(stage)
            return stage in stages

        return dataflow.expanded(self._schedule, self.written, is_taken), stages

    def open(self, wanted: Any) -> None:
        self.value, self.stages = self.opened(wanted)

    def fuse_prologue(self, graph: networkx.DiGraph[Stage]) -> None:
        """Work it out in registers if that is cheap, and nothing else wants the stages."""
        value, stages = self.opened(lambda _: True)
        is_private = all(set(graph.successors(x)) <= {*stages, self.node.stage} for x in stages - self.stages)
        if is_private and (self.uses <= _FEW_USES or operations_of([value]) <= _LIGHT):
            self.value, self.stages = value, stages

    @property
    def sources(self) -> list[Node]:
        return [self.node.flow.nodes[self._schedule[load.producer]] for load in loads_in(self.value)]

    @property
    def is_computed(self) -> bool:
        return copied_load(self.value) is None


class Product:
    """A contraction, and the `root` whose kernel does it.

    `places` has the root's axis for each of its own.
    """

    def __init__(self, node: Node, sides: Sequence[Side], taken: set[Stage]) -> None:
        self.node, self.sides, self.root, self.places = node, list(sides), node, list(range(len(node.axes)))
        self.inlined: set[Stage] = set()
        self.scores: Product | None = None  # Of a rolling reduction.
        consumers = [] if node.stage.is_output or node in node.flow.stored else list(node.consumers)
        if len(consumers) == 1 and not consumers[0].is_reduction and consumers[0].stage not in taken:
            self._fuse_epilogue(consumers[0])

    def _fuse_epilogue(self, root: Node) -> None:
        courses = {read.indices for read in root.reads if read.producer is self.node}
        if len(courses) > 1 or not root.is_regular or root.volume != self.node.volume:
            return
        numbers = {axis.var: n for n, axis in enumerate(root.axes)}
        places = [numbers.get(index.atom) for index in courses.pop()]
        for place, size in zip(places, self.node.sizes, strict=True):
            if size.value != 1 and (place is None or places.count(place) > 1 or root.sizes[place] != size):
                return
        self.root, self.places, pending = root, places, [root]  # type: ignore[assignment]
        while pending:
            found = {read.producer for read in pending.pop().own_reads if read.producer.is_inlined}
            pending += [each for each in found if each.stage not in self.inlined]
            self.inlined.update(each.stage for each in found)

    @property
    def batch(self) -> list[IterVar]:
        return [axis for axis in self.node.axes if not any(axis in set(side.axes) for side in self.sides)]

    @property
    def stages(self) -> set[Stage]:
        own = {self.node.stage, self.root.stage, *self.inlined}.union(*(side.stages for side in self.sides))
        return own | (self.scores.stages if self.scores else set())


def _sides(node: Node, taken: set[Stage]) -> list[Side]:
    """The two operands of a sum of products, if every element has the same terms."""
    if not (node.is_regular and node.is_box and is_sum(reduction := node.op.reduction)):
        return []
    if not (factors := factors_of(reduction.source[0])):
        return []
    sides = [Side(node, a, b, taken) for a, b in (factors, factors[::-1])]
    own = {axis.var for side in sides for axis in side.axes}
    return sides if all(side.axes for side in sides) and own.isdisjoint(reduction.condition.variables) else []


def _repays(sides: Sequence[Side], hardware: Cpu | Gpu) -> bool:
    if not sides or isinstance(hardware, Cpu) or hardware.chip is None:
        return False
    small, large = sorted(side.extent for side in sides)
    is_narrow = all(hardware.chip.multiplies(x.written.dtype) and x.written.dtype.bits < 32 for x in sides)
    is_wide = sides[0].node.op.reduction.dtype.bits <= 32
    return (
        is_narrow
        and is_wide
        and small >= 2
        and min(large, sides[0].node.steps) >= FEWEST
        and small * large >= FEWEST**2
    )


def _score_product(
    flow: Flow, score: PrimExpr, readers: set[Stage], taken: set[Stage]
) -> tuple[Any, set[Stage]]:
    """The one contraction that a score is made from, if nothing else needs it, and the stages between."""
    schedule, graph, between = flow.schedule, flow.graph, set[Stage]()

    def is_ours(stage: Stage) -> bool:
        return not stage.is_output and stage not in taken

    def is_between(stage: Stage) -> bool:
        between.update([stage] * is_ours(stage))
        return stage in between

    value = dataflow.expanded(schedule, score, is_between)
    loads = [load for load in loads_in(value) if _sides(flow.nodes[schedule[load.producer]], taken)]
    stage = schedule[loads[0].producer] if len(loads) == 1 else None
    if stage is None or not is_ours(stage) or not set(graph.successors(stage)) <= between | readers:
        return None, between
    is_private = all(set(graph.successors(each)) <= between | readers for each in between)
    return (loads[0] if is_private else None), between


def _attention(node: Node, taken: set[Stage]) -> Product | None:
    flow, (score, factor, *_) = node.flow, node.op.reduction.source
    load, between = _score_product(flow, score, {node.stage}, taken)
    key = PrimExpr.astype(node.op.reduction.condition, score.dtype) + score
    sides = [Side(node, key, factor, taken), Side(node, factor, key, taken)]
    if load is None or not all(side.axes for side in sides) or sides[1].extent > _WIDEST_HEAD:
        return None
    inner = flow.nodes[flow.schedule[load.producer]]
    scores = Product(inner, _sides(inner, taken), taken | {node.stage})
    keys = {
        x.var
        for x, index in zip(inner.axes, load.indices, strict=True)
        if node.reduce_axes[0].var in index.variables
    }
    scores.sides.sort(key=lambda side: any(axis.var in keys for axis in side.axes))
    own = [flow.facts.unbounded(index).atom for index in load.indices]
    is_plain = all(atom is not None or size == 1 for atom, size in zip(own, inner.shape, strict=True))
    if (
        not is_plain
        or len(keys) != 1
        or any(x.variables for axis in sides[1].axes for x in [axis.dom.extent])
    ):
        return None
    product = Product(node, sides, taken)
    product.scores, sides[0].stages = scores, between
    sides[0].value = dataflow.expanded(flow.schedule, score, between.__contains__)
    return product if product.root is not node else None


def rollable(flow: Flow) -> list[Stage]:
    """The sums with softmax weights whose scores come from a contraction."""
    found = []
    for stage, node in flow.nodes.items():
        is_candidate = node.is_regular and node.is_long and len(node.axes) > 1 and is_sum(node.op.reduction)
        term = Softmax(stage).term if is_candidate else None
        if (
            term
            and term.factor.reads
            and _score_product(flow, term.score, set(flow.nodes), set())[0] is not None
        ):
            found.append(stage)
    return found


def find_products(flow: Flow, hardware: Cpu | Gpu) -> list[Product] | None:
    """None if a rolling reduction fits no kernel, as it is then better not rolled."""
    products: list[Product] = []
    taken: set[Stage] = set()
    reductions = [node for node in flow.nodes.values() if node.is_reduction]
    for node in [node for node in reductions if isinstance(node.op.reduction.combiner, Rolling)]:
        if not node.is_regular or (product := _attention(node, taken)) is None:
            return None
        products.append(product)
        taken |= product.stages
    for node in reductions:
        if node.stage not in taken and _repays(sides := _sides(node, taken), hardware):
            if not any(side.is_computed for side in sides):  # Registers take only one operand.
                max(sides, key=lambda side: side.extent).fuse_prologue(flow.graph)
            if not any(side.is_computed for side in sides):
                min(sides, key=lambda side: side.extent).fuse_prologue(flow.graph)
            products.append(Product(node, sides, taken))
            taken |= products[-1].stages
    return products
