"""`tensorize`: recognising an intrinsic's computation in a stage's inner loops, and calling it there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.analysis.region import Span, Sweep, union
from tensorsched.arith import ONE, ZERO, Form
from tensorsched.error import TVMError
from tensorsched.te.lowering.checks import as_written
from tensorsched.te.lowering.definition import Definition
from tensorsched.te.lowering.inline import Inliner
from tensorsched.te.lowering.loops import Loop
from tensorsched.te.lowering.plan import ComputePlan
from tensorsched.te.lowering.storage import Memory
from tensorsched.te.lowering.views import Views
from tensorsched.te.tensor import Tensor
from tensorsched.te.tensor_intrin import TensorIntrin
from tensorsched.tir.axis import IterVar
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import TRUE, PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import all_of, cast
from tensorsched.tir.stmt import Stmt
from tensorsched.tir.traverse import post_order, rebuilt, rewrite_expr, substitute_expr, touches_memory


def _shown(parts: Sequence[PrimExpr]) -> str:
    condition, *values = parts
    where = "" if condition is TRUE else f" where `{as_written(condition)}`"
    return f"`{', '.join(map(as_written, values))}`{where}"


def _is_same_operation(a: PrimExpr, b: PrimExpr) -> bool:
    """Whether the two differ in nothing but their operands."""
    dtypes = [[operand.dtype for operand in node.operands] for node in (a, b)]
    return type(a) is type(b) and dtypes[0] == dtypes[1] and rebuilt(a, b.operands) is b


class Tile:
    """The loops of a stage from `first` inwards, proved to compute what its intrinsic declares."""

    def __init__(self, plan: ComputePlan, first: Loop, memory: Memory) -> None:
        assert isinstance(first.marks.intrinsic, TensorIntrin)
        self.plan, self.first, self.intrinsic = plan, first, first.marks.intrinsic
        self.loops = plan.loops[plan.loops.index(first) :]
        self.sweep = Sweep(plan.facts, plan.loop_extents, [loop.variable for loop in self.loops])
        self.declared = Definition(self.intrinsic.op, [], plan.graph.sizes)
        self.facts = plan.facts
        self.extents: dict[Var, Form] = {}  # Of the intrinsic's axes.
        self.scalars: dict[Var, PrimExpr] = {}  # Its symbolic sizes and scalar parameters.
        op, declared = plan.stage.op, self.intrinsic.op
        boxes = [self._box(op.axis, declared.axis), self._box(op.reduce_axis, declared.reduce_axis)]
        volume = math.prod((span.extent for box in boxes for span in box.values()), start=ONE)
        iterations = math.prod((loop.extent for loop in self.loops), start=ONE)
        if volume != iterations or any(loop.tag for loop in self.loops):
            raise self.refusal("the loops from there inwards must be unbound, and cover one box of its axes.")
        inputs = self._match(self._computed(boxes[0] | boxes[1]))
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
                f"the loops cover {found} of the axes {list(axes)}, but it covers {wanted_extents}. "
                "Split the axes by those extents."
            )
        return dict(zip(axes, spans, strict=True))

    def _computed(self, box: dict[IterVar, Span]) -> list[PrimExpr]:
        """The stage's condition and values within the tile, in terms of the intrinsic's axes."""
        plan, op, declared = self.plan, self.plan.stage.op, self.intrinsic.op
        positions = {axis: span.base for axis, span in box.items()}
        for ours, theirs in ((op.axis, declared.axis), (op.reduce_axis, declared.reduce_axis)):
            for axis, counterpart in zip(reversed(ours), reversed(theirs), strict=False):
                positions[axis] += Form.of(self.declared.variables[counterpart])
        values = {
            plan.definition.variables[axis]: cast(self.facts.expr(at), INT64)
            for axis, at in positions.items()
        }
        expand = Inliner(plan.graph, self.facts, plan.times)
        return [expand(part, values) for part in (plan.definition.condition, *plan.definition.values)]

    def _read(self, parts: Sequence[PrimExpr]) -> dict[Tensor, list[Span]]:
        """The box that `parts` read of each tensor, in order of first use."""
        facts, around = self.facts, self.plan.loop_extents
        sweep = Sweep(facts, around | self.extents, self.extents)
        reads: dict[Tensor, list[list[Span]]] = {}
        for node in post_order(*parts, enter=touches_memory):
            if type(node) is ProducerLoad:
                reads.setdefault(node.producer, []).append([sweep.span(facts.form(x)) for x in node.indices])
        return {
            tensor: [union(facts, list(spans), around) for spans in zip(*boxes, strict=True)]
            for tensor, boxes in reads.items()
        }

    def _match(self, computed: Sequence[PrimExpr]) -> list[tuple[Tensor, list[Span]]]:
        """Compare the two computations, and give the part of a tensor that stands for each input."""
        facts, boxes = self.facts, self._read(computed)
        inputs = dict(zip(boxes, self.intrinsic.inputs, strict=False))

        def as_declared(node: Any) -> PrimExpr:
            if type(node) is not ProducerLoad or node.producer not in inputs:
                return node
            offsets = [
                facts.form(x) - span.base for x, span in zip(node.indices, boxes[node.producer], strict=True)
            ]
            while len(offsets) > inputs[node.producer].ndim and offsets[0] == ZERO:
                del offsets[0]
            return ProducerLoad(inputs[node.producer], list(map(facts.expr, offsets)))

        ours = [facts.simplify(rewrite_expr(part, as_declared, touches_memory)) for part in computed]
        declared = (self.declared.condition, *self.declared.values)
        theirs = [facts.simplify(substitute_expr(part, self.scalars)) for part in declared]
        if not self._reduces_alike():
            raise self.refusal(
                "the two do not reduce alike. Declare it with the stage's reducer, and no init."
            )
        if len(boxes) != len(self.intrinsic.inputs) or not self._unify(theirs, ours):
            raise self.refusal(
                f"the stage computes {_shown(ours)}, but it declares {_shown(theirs)}. Declare the same "
                "expression, with one placeholder for each tensor."
            )
        return list(boxes.items())

    def _reduces_alike(self) -> bool:
        ours, theirs = self.plan.stage.op.reduction, self.intrinsic.op.reduction
        if ours is None or theirs is None:
            return ours is theirs
        a, b = ours.combiner, theirs.combiner
        pairs = zip((*a.result, *a.identity_element), (*b(a.lhs, a.rhs), *b.identity_element), strict=True)
        return not theirs.init and all(x is y for x, y in pairs)

    def _unify(self, theirs: Sequence[PrimExpr], ours: Sequence[PrimExpr]) -> bool:
        """Whether the two are the same, given values for the scalar parameters."""
        parameters, seen = set(self.intrinsic.scalar_params), set()
        pending = list(zip(theirs, ours, strict=False))
        while pending:
            declared, actual = pending.pop()
            if declared is actual or (id(declared), id(actual)) in seen:
                continue
            seen.add((id(declared), id(actual)))
            if isinstance(declared, Var) and declared in parameters:
                if actual.dtype.is_integer and not actual.reads:
                    actual = cast(self.facts.expr(self.facts.form(actual)), actual.dtype)
                varies = actual.reads or not actual.variables.isdisjoint(self.extents)
                if varies or actual.dtype is not declared.dtype:
                    return False
                if self.scalars.setdefault(declared, actual) is not actual:
                    return False
            elif _is_same_operation(declared, actual):
                pending += zip(declared.operands, actual.operands, strict=True)
            else:
                return False
        return len(theirs) == len(ours)

    def is_full(self, guards: Sequence[Form]) -> PrimExpr:
        """Whether all of `guards` hold throughout the tile."""
        return all_of(
            *(self.plan.element_facts.is_nonnegative(self.sweep.span(guard).base) for guard in guards)
        )

    def call(self, part: Stmt) -> Stmt:
        return self.views.applied_to(part)
