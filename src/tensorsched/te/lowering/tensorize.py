"""`tensorize`: recognising an intrinsic's computation in a stage's inner loops, and calling it there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.analysis.region import Span, Sweep, union
from tensorsched.arith import ONE, ZERO, Form
from tensorsched.error import TVMError
from tensorsched.te.lowering.definition import Definition
from tensorsched.te.lowering.inline import Inliner
from tensorsched.te.lowering.loops import Loop
from tensorsched.te.lowering.plan import ComputePlan
from tensorsched.te.lowering.storage import Memory
from tensorsched.te.lowering.views import Views
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import all_of, cast
from tensorsched.tir.stmt import Stmt
from tensorsched.tir.traverse import post_order, rebuilt, rewrite_expr, substitute_expr, touches_memory


class Tile:
    """The loops of a stage from `first` inwards, proved to compute what its intrinsic declares."""

    def __init__(self, plan: ComputePlan, first: Loop, memory: Memory) -> None:
        assert first.marks.intrinsic is not None
        self.plan, self.first, self.intrinsic = plan, first, first.marks.intrinsic
        self.loops = plan.loops[plan.loops.index(first) :]
        self.sweep = Sweep(plan.facts, plan.loop_extents, [loop.variable for loop in self.loops])
        self.declared = Definition(self.intrinsic.op, [], plan.graph.sizes)
        self.facts, self.extents = plan.facts, dict[Var, Form]()
        self.scalars: dict[Var, PrimExpr] = {}
        op, declared = plan.stage.op, self.intrinsic.op
        boxes = [self._box(op.axis, declared.axis), self._box(op.reduce_axis, declared.reduce_axis)]
        volume = math.prod((span.extent for box in boxes for span in box.values()), start=ONE)
        if volume != math.prod((loop.extent for loop in self.loops), start=ONE) or any(
            x.tag for x in self.loops
        ):
            raise self.refusal("the loops from there inwards must be unbound, and cover one box of its axes.")
        inputs = self._match(boxes[0] | boxes[1])
        self.views = Views(plan.facts, self.refusal, self.scalars)
        outputs = [(tensor, list(boxes[0].values())) for tensor in op.outputs]
        for buffer, (tensor, box) in zip(self.intrinsic.buffers, inputs + outputs, strict=True):
            self.views.bind(
                buffer, memory[tensor], [span.base for span in box], [span.extent for span in box]
            )

    def refusal(self, problem: str) -> TVMError:
        message = f"cannot tensorize {self.first.axis} with {self.intrinsic.name}: {problem}"
        return self.plan.stage.refusal(message, self.first.marks.span)

    def _box(self, axes: Sequence[IterVar], declared: Sequence[IterVar]) -> dict[IterVar, Span]:
        """What the tile covers of `axes`. The last of them are the intrinsic's, and the rest stand still."""
        plan, spare = self.plan, len(axes) - len(declared)
        positions = [plan.facts.form(plan.values_of_axes[plan.definition.variables[axis]]) for axis in axes]
        spans = list(map(self.sweep.span, positions))
        found = [plan.facts.expr(span.extent) for span in spans]
        fits = spare >= 0 and all(span.extent == ONE for span in spans[:spare])
        for axis, span in zip(declared, spans[spare:] if fits else (), strict=fits):
            wanted = axis.dom.extent
            if isinstance(wanted, Var):
                wanted = self.scalars.setdefault(wanted, cast(plan.facts.expr(span.extent), wanted.dtype))
            fits &= plan.facts.unbounded(substitute_expr(wanted, self.scalars)) == span.extent
            self.extents[self.declared.variables[axis]] = span.extent
            self.facts = self.facts.with_variable(self.declared.variables[axis], ZERO, span.extent)
        if not fits:
            wanted_extents = [axis.dom.extent for axis in declared]
            raise self.refusal(
                f"the loops cover {found} of the axes {list(axes)}, but it covers {wanted_extents}."
            )
        return dict(zip(axes, spans, strict=True))

    def _match(self, box: dict[IterVar, Span]) -> list[tuple[Tensor, list[Span]]]:
        """Compare the two computations, and give the part of a tensor that stands for each input."""
        plan, facts, op, intrinsic = self.plan, self.facts, self.plan.stage.op, self.intrinsic
        positions = {axis: span.base for axis, span in box.items()}
        for ours, theirs in ((op.axis, intrinsic.op.axis), (op.reduce_axis, intrinsic.op.reduce_axis)):
            for axis, declared in zip(reversed(ours), reversed(theirs), strict=False):
                positions[axis] += Form.of(self.declared.variables[declared])
        values = {
            plan.definition.variables[axis]: cast(facts.expr(at), INT64) for axis, at in positions.items()
        }
        expand = Inliner(plan.graph, facts, plan.times)
        ours = [expand(part, values) for part in (plan.definition.condition, *plan.definition.values)]
        theirs = [
            substitute_expr(part, self.scalars) for part in (self.declared.condition, *self.declared.values)
        ]
        loads: dict[Tensor, list[ProducerLoad]] = {}
        for node in post_order(*ours, enter=touches_memory):
            if type(node) is ProducerLoad:
                loads.setdefault(node.producer, []).append(node)
        sweep = Sweep(facts, plan.loop_extents | self.extents, self.extents)

        def spans(reads: Sequence[ProducerLoad]) -> list[Span]:
            by_axis = zip(*(load.indices for load in reads), strict=True)
            return [
                union(facts, [sweep.span(facts.form(x)) for x in axis], plan.loop_extents) for axis in by_axis
            ]

        boxes = {tensor: spans(reads) for tensor, reads in loads.items()}
        inputs = dict(zip(boxes, intrinsic.inputs, strict=False))

        def as_declared(node: Any) -> PrimExpr:
            if type(node) is not ProducerLoad or node.producer not in inputs:
                return node
            offsets = [
                facts.form(x) - span.base for x, span in zip(node.indices, boxes[node.producer], strict=True)
            ]
            while len(offsets) > inputs[node.producer].ndim and offsets[0] == ZERO:
                del offsets[0]
            return ProducerLoad(inputs[node.producer], list(map(facts.expr, offsets)))

        ours = [facts.simplify(rewrite_expr(part, as_declared, touches_memory)) for part in ours]
        theirs = list(map(facts.simplify, theirs))
        is_same = len(boxes) == len(intrinsic.inputs) and len(ours) == len(theirs) and self._reduces_alike()
        if not (is_same and all(map(self._unify, theirs, ours))):
            shown = [", ".join(map(str, parts[1:])) for parts in (ours, theirs)]
            raise self.refusal(
                f"the stage computes `{shown[0]}`, but it declares `{shown[1]}`, or reduces otherwise."
            )
        return list(boxes.items())

    def _reduces_alike(self) -> bool:
        ours, theirs = self.plan.stage.op.reduction, self.intrinsic.op.reduction
        if ours is None or theirs is None:
            return ours is theirs
        a, b = ours.combiner, theirs.combiner
        pairs = zip((*a.result, *a.identity_element), (*b(a.lhs, a.rhs), *b.identity_element), strict=True)
        return not theirs.init and all(x is y for x, y in pairs)

    def _unify(self, declared: PrimExpr, actual: PrimExpr) -> bool:
        """Whether the two are the same, given values for the scalar parameters."""
        if declared is actual:
            return True
        if any(declared is parameter for parameter in self.intrinsic.scalar_params):
            assert isinstance(declared, Var)
            is_fixed = not actual.reads and actual.variables.isdisjoint(self.extents)
            return (
                is_fixed
                and actual.dtype is declared.dtype
                and self.scalars.setdefault(declared, actual) is actual
            )
        if type(declared) is not type(actual) or len(declared.operands) != len(actual.operands):
            return False
        return (
            all(map(self._unify, declared.operands, actual.operands))
            and rebuilt(declared, actual.operands) is actual
        )

    def is_full(self, guards: Sequence[Form]) -> PrimExpr:
        """Whether all of `guards` hold throughout the tile."""
        return all_of(
            *(self.plan.element_facts.is_nonnegative(self.sweep.span(guard).base) for guard in guards)
        )

    def call(self, part: Stmt) -> Stmt:
        return self.views.applied_to(part)
