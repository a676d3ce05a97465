"""A rolling reduction as block statements."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tensorsched.analysis.region import Sweep
from tensorsched.arith import ZERO, Facts, Form
from tensorsched.te import rolling
from tensorsched.te.contraction import in_one_dtype, unwidened
from tensorsched.te.lowering.tiles import FEWEST, Member, gemm_block_of
from tensorsched.tir.axis import CommReducer
from tensorsched.tir.blocks import (
    AXES,
    DEPTH,
    Gemm,
    Reduction,
    extents_of,
    fill,
    is_tile,
    new_tile,
    shape_of,
)
from tensorsched.tir.expr import BufferLoad, Mul, PrimExpr, ProducerLoad, Select, Var
from tensorsched.tir.operators import all_of, cast, conjuncts, const, if_then_else, logical_not, maximum
from tensorsched.tir.stmt import For, Stmt, guarded, sequence
from tensorsched.tir.traverse import post_order, substitute_expr, touches_memory
from tensorsched.tir.walk import rewrite
from tensorsched.transform.tiles.vectors import margin_of

if TYPE_CHECKING:
    from tensorsched.te.lowering.blocks import BlockKernel

_COARSE = 2.0**26  # An exponent from which one rounding changes a weight by more than 16.


def _in_rows(value: PrimExpr, rank: int) -> PrimExpr:
    """An element of a tile that lacks the last axis, in a statement that has it."""
    return substitute_expr(value, {AXES[n]: AXES[n + 1] for n in range(rank)})


class Softmax:
    """A rolling reduction, a tile of scores at a time."""

    def __init__(self, kernel: BlockKernel, member: Member) -> None:
        self.kernel, self.member, self.plan = kernel, member, member.plan
        self.reducer: Any = self.plan.stage.op.reduction.combiner
        self.score, *factors = self.plan.values
        inner = {loop.variable for loop in member.inner if not loop.is_reduction}
        own = inner - self.score.variables - self.plan.condition.variables
        self.factors = [self._sides(factor, own) for factor in factors]
        left = [self.score, self.plan.condition, *(a for a, _ in self.factors if a is not None)]
        self.depth = kernel.divided(member, left, [b for _, b in self.factors if b is not None], FEWEST)
        *self.batch, self.rows, self.columns = member.axes
        self.axes, self.dtype = [*self.batch, self.rows, self.depth], self.score.dtype
        self.shape, self.rank = member.shape(self.axes), len(self.axes)
        self.steps: list[Stmt] = []

    @staticmethod
    def _sides(factor: Any, columns: set[Var]) -> tuple[PrimExpr | None, PrimExpr | None]:
        """The parts of a factor that go with the weights, and with the columns of the result."""
        if columns.isdisjoint(factor.variables):
            return factor, None
        apart = [x for x in factor.operands if columns.isdisjoint(x.variables)] if type(factor) is Mul else []
        return (apart[0], factor.operands[factor.a is apart[0]]) if apart else (None, factor)

    def _kept(self, value: PrimExpr, shape: tuple[int, ...], name: str) -> Any:
        tile = new_tile(shape, value.dtype, name)
        self.steps.append(fill(tile, value))
        return tile

    def _reduced(self, value: PrimExpr, combine: Any, start: float, name: str) -> PrimExpr:
        x, y, tile = Var("x", self.dtype), Var("y", self.dtype), new_tile(self.shape[:-1], self.dtype, name)
        if self.shape[-1] == 1:
            return self._kept(
                substitute_expr(value, {AXES[n + 1]: AXES[n] for n in range(self.rank)}),
                self.shape[:-1],
                name,
            )
        reducer = CommReducer([x], [y], [combine(x, y)], [const(start, self.dtype)], name)
        self.steps.append(Reduction(self.shape, [tile], [value], self.rank - 1, reducer))
        return tile

    def _is_in_tiles(self, value: PrimExpr) -> bool:
        facts = Facts().within(extents_of(self.shape))
        loads = [node for node in post_order(value, enter=touches_memory) if type(node) is BufferLoad]
        return all(
            is_tile(load) and facts.fits(facts.form(index), (0, extent - 1))
            for load in loads
            for index, extent in zip(
                load.indices, shape_of(load.buffer) if is_tile(load) else [0], strict=True
            )
        )

    def _margins(self) -> list[Form | None]:
        plan = self.plan
        return [*plan.reduction_guards, *(margin_of(plan.facts, each) for each in conjuncts(plan.condition))]

    def _sweep(self) -> Sweep:
        return Sweep(self.plan.facts, self.plan.loop_extents, [loop.variable for loop in self.member.inner])

    def _scores(self) -> Any:
        """Only a tile that an edge of the mask cuts pays for the mask."""
        kernel, member, plan, least = self.kernel, self.member, self.plan, const(-math.inf, self.dtype)
        value, margins = kernel.at(member, self.score, self.axes), self._margins()
        if not self._is_in_tiles(value) or None in margins or self.depth.padding:
            forms = [*plan.guards, *plan.edges, *plan.reduction_guards]
            mask = kernel.masks(member, forms, self.axes, plan.condition)
            return self._kept(if_then_else(mask, value, least), self.shape, "scores")
        scores = self._kept(value, self.shape, "scores")
        is_whole = all_of(*(plan.facts.is_nonnegative(self._sweep().span(x).base) for x in margins if x))
        mask = kernel.at(member, all_of(*(plan.facts.is_nonnegative(x) for x in margins if x)), self.axes)
        self.steps.append(guarded(logical_not(is_whole), fill(scores, Select(mask, scores, least))))
        return scores

    def _weights(self, scores: PrimExpr, peak: PrimExpr) -> PrimExpr:
        rate = const(self.reducer.rate, self.dtype)
        sources = [x for x in post_order(self.score, enter=touches_memory) if type(x) is ProducerLoad]
        members = [self.kernel.members.get(self.plan.graph.schedule[x.producer]) for x in sources]
        if not any(member and gemm_block_of(member.plan) for member in members):
            return rolling.weight_of((scores - _in_rows(peak, self.rank)) * rate)
        # A sum is uncertain by a rounding anyway, so one instruction may scale it and take off the peak.
        # Where a rounding would be enough to overflow a weight, a power of two leaves none.
        exact = const(2.0 ** round(math.log2(self.reducer.rate)), self.dtype)
        is_fine = maximum(peak, -peak) * rate < const(_COARSE, self.dtype)
        slope = self._kept(Select(is_fine, rate, exact), self.shape[:-1], "slope")
        start = self._kept(-(peak * slope), self.shape[:-1], "start")
        return rolling.weight_of(scores * _in_rows(slope, self.rank) + _in_rows(start, self.rank))

    def _add(self, total: Any, weights: PrimExpr, shrink: PrimExpr, number: int) -> None:
        kernel, member, plan, (a, b) = self.kernel, self.member, self.plan, self.factors[number]
        if a is not None and a is not const(1, a.dtype):
            mask = kernel.masks(
                member, [*plan.guards, *plan.edges, *plan.reduction_guards], self.axes, plan.condition
            )
            weights *= if_then_else(mask, kernel.at(member, a, self.axes), const(0, a.dtype))
        if b is None:
            part = self._reduced(weights, lambda x, y: x + y, 0, "sum")
            self.steps.append(fill(total, total * shrink + part))
            return
        rounded = cast(weights, self.reducer.weights[number]) if a is None else weights
        left, right = in_one_dtype(rounded, b, self.dtype)
        is_mixed = a is None and left.dtype is self.dtype and unwidened(b).dtype.bits == 16
        held: Any = substitute_expr(self._kept(left, self.shape, "weights"), {AXES[0]: DEPTH})
        axes = [*self.batch, self.depth, self.columns]
        right, load = kernel.operand(member, unwidened(b) if is_mixed else right, axes, AXES[1])
        start = total * _in_rows(shrink, self.rank)
        gemm = Gemm(shape_of(total.buffer), total, start, held, right, self.depth.size, is_weighting=is_mixed)
        self.steps += [load, gemm.replace(is_rough=gemm_block_of(plan).tf32)]  # type: ignore[union-attr]

    def _trimmed(self, loop: For) -> Stmt:
        """The loop over tiles, without those at either end that the mask leaves nothing of."""
        facts, outer = self.plan.element_facts, [each for each in self.member.outer if each.is_reduction]
        if not outer or loop.loop_var is not outer[-1].variable:
            return loop
        first, end = ZERO, outer[-1].extent
        for margin in filter(None, self._margins()[len(self.plan.reduction_guards) :]):
            slope, rest = self._sweep().span(margin).last.slope(loop.loop_var)
            if slope.value and loop.loop_var not in rest.variables:
                if slope.value > 0:
                    first = facts.maximum(first, facts.ceildiv(-rest, slope.value))
                else:
                    end = facts.minimum(end, facts.floordiv(rest, -slope.value) + 1)
        dtype = loop.loop_var.dtype
        first = facts.minimum(first, outer[-1].extent)
        return loop.replace(
            min=facts.expr(first, dtype), extent=facts.expr(facts.maximum(end - first, ZERO), dtype)
        )

    def statement(self) -> Stmt:
        member, rows, name = self.member, self.shape[:-1], self.plan.stage.name
        shapes = [rows, *(rows if b is None else member.shape(member.axes) for _, b in self.factors)]
        member.tiles = [new_tile(shape, self.dtype, f"{name}.v{n}") for n, shape in enumerate(shapes)]
        peak, *totals = member.tiles
        scores = self._scores()
        higher = self._kept(maximum(peak, self._reduced(scores, maximum, -math.inf, "max")), rows, "higher")
        base = self._kept(rolling.finite(higher), rows, "base")
        shrink = self._kept(
            rolling.weight_of((peak - base) * const(self.reducer.rate, self.dtype)), rows, "shrink"
        )
        self.steps.append(fill(peak, higher))
        weights = self._kept(self._weights(scores, base), self.shape, "powers")
        for number in sorted(range(len(totals)), key=lambda n: self.factors[n][1] is not None):
            self._add(totals[number], weights, shrink, number)
        start = map(fill, member.tiles, self.reducer.identity_element)
        loops = self.kernel.reducing(member, sequence(self.steps))
        return sequence([*start, rewrite(loops, {For: self._trimmed})])
