"""The buffer that holds each tensor, and the place of an element in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.te.layout import Layout
from tensorsched.te.lowering.graph import Graph
from tensorsched.te.lowering.loops import Launch
from tensorsched.te.lowering.plan import Plan
from tensorsched.te.lowering.regions import Region
from tensorsched.te.operation import ComputeOp
from tensorsched.te.stage import Stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import THREAD_TAGS
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import BufferLoad, PrimExpr, ProducerLoad
from tensorsched.tir.traverse import rewrite_expr, touches_memory


class Storage(NamedTuple):
    """A buffer for the elements of a tensor from `origin` on, over `extents`."""

    buffer: Buffer
    origin: Sequence[Form]
    extents: Sequence[Form]
    layout: Layout | None = None
    owners: Sequence[Launch] = ()  # Each value of these threads has a copy, along the buffer's first axes.

    def offsets(self, indices: Sequence[Form]) -> list[Form]:
        return [index - start for index, start in zip(indices, self.origin, strict=True)]

    def element(self, facts: Facts, indices: Sequence[Form]) -> BufferLoad:
        offsets = self.offsets(indices)
        stored = self.layout.indices(facts, self.extents, offsets) if self.layout else offsets
        return BufferLoad(
            self.buffer, [*(owner.thread.var for owner in self.owners), *map(facts.expr, stored)]
        )

    def holds(self, facts: Facts, indices: Sequence[Form]) -> bool:
        pairs = zip(self.offsets(indices), self.extents, strict=True)
        return all(
            facts.nonnegative(offset) and facts.nonnegative(extent - offset - 1) for offset, extent in pairs
        )


def argument_buffer(graph: Graph, tensor: Tensor) -> Buffer:
    stage, sizes, shape = graph.schedule.find(tensor), graph.sizes.facts, tensor.shape
    if stage is not None and stage.layout:
        shape = list(
            map(sizes.expr, stage.layout.shape(sizes, [sizes.unbounded(extent) for extent in shape]))
        )
    return decl_buffer(shape, tensor.dtype, tensor.name)


def _padded_strides(
    facts: Facts, shape: Sequence[Form], alignments: Mapping[int, tuple[int, int]]
) -> list[PrimExpr]:
    strides, stride = [], ONE
    for axis in reversed(range(len(shape))):
        if axis in alignments:
            factor, offset = alignments[axis]
            stride += facts.floormod(-stride + offset, factor)
        strides.append(facts.expr(stride))
        stride *= shape[axis]
    return strides[::-1]


def _scratch(plan: Plan, tensor: Tensor) -> Storage:
    stage, sizes, scope = plan.stage, plan.graph.sizes.facts, plan.scope
    owners = []
    if scope == "warp" and plan.kernel:
        scope, owners = (
            "shared",
            [plan.kernel.launches[tag] for tag in THREAD_TAGS[:0:-1] if tag in plan.kernel.launches],
        )
    box = plan.region.box
    if not isinstance(stage.op, ComputeOp):  # The outputs of a scan or an extern may differ in shape.
        box = Region.whole([sizes.unbounded(extent) for extent in tensor.shape]).box
    extents = [span.extent for span in box]
    shape = [
        *(owner.extent for owner in owners),
        *(stage.layout.shape(sizes, extents) if stage.layout else extents),
    ]
    stored_axis = stage.layout.stored_axis if stage.layout else int
    alignments = {stored_axis(axis) + len(owners): each for axis, each in stage.alignments.items()}
    strides = _padded_strides(sizes, shape, alignments) if alignments else None
    buffer = decl_buffer(
        list(map(sizes.expr, shape)), tensor.dtype, tensor.name, strides=strides, scope=scope
    )
    return Storage(buffer, [span.base for span in box], extents, stage.layout, owners)


class Memory:
    def __init__(self, graph: Graph, plans: Mapping[Stage, Plan], buffers: Mapping[Tensor, Buffer]) -> None:
        self.graph = graph
        self.arguments: dict[Tensor, Storage] = {}
        for tensor, buffer in buffers.items():
            extents = [graph.sizes.facts.unbounded(extent) for extent in tensor.shape]
            layout = getattr(graph.schedule.find(tensor), "layout", None)
            self.arguments[tensor] = Storage(buffer, [ZERO] * tensor.ndim, extents, layout)
        # An attached argument is scratch too, and is copied out: iterations may overlap, and run at once.
        self.scratch = {
            tensor: _scratch(plan, tensor)
            for stage, plan in plans.items()
            for tensor in stage.origin_op.outputs
            if stage not in graph.scan_parts and (plan.site or tensor not in self.arguments)
        }

    def origin(self, tensor: Tensor) -> Tensor:
        """The tensor under whose name `tensor` is stored."""
        stage = self.graph.schedule[tensor]
        stage, number = self.graph.scan_parts.get(stage, (stage, tensor.value_index))
        return stage.origin_op.output(number)

    def __getitem__(self, tensor: Tensor) -> Storage:
        tensor = self.origin(tensor)
        return self.scratch.get(tensor) or self.arguments[tensor]

    def resolve(self, facts: Facts, expr: PrimExpr) -> PrimExpr:
        """`expr`, reading buffers instead of tensors."""

        def load(node: Any) -> PrimExpr:
            if type(node) is not ProducerLoad:
                return node
            return self[node.producer].element(facts, [facts.form(index) for index in node.indices])

        return rewrite_expr(expr, load, touches_memory)
