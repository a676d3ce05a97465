"""A kernel in which a stage is tensorized with `gemm_block`: all its stages become block statements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorsched.arith import ONE, Facts, Form
from tensorsched.te import rolling
from tensorsched.te.contraction import factors_of, is_sum, total_dtype, unwidened
from tensorsched.te.lowering.plan import ComputePlan, Plan
from tensorsched.te.lowering.softmax import Softmax
from tensorsched.te.lowering.tiles import FEWEST, Digits, Member, gemm_block_of
from tensorsched.te.stage import Stage
from tensorsched.tir.assign import assign
from tensorsched.tir.blocks import (
    AXES,
    DEPTH,
    Gemm,
    Map,
    Program,
    axes_of,
    fill,
    new_tile,
    shape_of,
)
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import LT, BufferLoad, PrimExpr, ProducerLoad, Var, is_call
from tensorsched.tir.operators import all_of, cast, conjuncts, const, if_then_else
from tensorsched.tir.stmt import For, ForKind, Stmt, guarded, sequence, stmt_list
from tensorsched.tir.traverse import post_order, rewrite_expr, substitute_expr, touches_memory
from tensorsched.tir.walk import rewrite
from tensorsched.transform.flatten import flat_index, flat_view
from tensorsched.transform.tiles.fusion import defined, steps, used

if TYPE_CHECKING:
    from tensorsched.te.lowering.nest import Builder

_DEPTH_BYTES = 32  # The least that tensor cores take.
_STAGES = 3


def kernels_of(plans: Sequence[Plan]) -> dict[Plan, list[Plan]]:
    """The stages that are computed in blocks: those of each kernel, by its root."""
    by_stage, members = {plan.stage: plan for plan in plans}, dict[Plan, list[Plan]]()
    for plan in plans:
        root = plan
        while root.site and isinstance(parent := by_stage[root.site.stage], ComputePlan):
            if parent.opening and root.site.kernel is None:
                break  # It is attached outside the launch.
            root = parent
        members.setdefault(root, []).append(plan)
    return {root: found for root, found in members.items() if any(map(gemm_block_of, found))}


class BlockKernel:
    def __init__(self, builder: Builder, root: Plan, plans: Sequence[Any]) -> None:
        self.builder, self.memory, self.root = builder, builder.memory, root
        self.members = {plan.stage: Member(plan, plan is root, builder.attached) for plan in plans}
        self._view = functools.cache(flat_view)
        self.copies: set[Var] = set()  # Tiles that are filled just once.
        self.warps = 4

    def _load(self, facts: Facts, node: Any) -> PrimExpr:
        if type(node) is not ProducerLoad:
            return node
        indices, member = list(map(facts.form, node.indices)), self.members.get(self._stage_of(node))
        if member is None:
            return self._flat(facts, self.memory[node.producer].element(facts, indices))
        number = node.producer.value_index
        place = BufferLoad(
            member.tiles[number].buffer, list(map(facts.expr, member.element(number, indices)))
        )
        return cast(place, node.dtype)

    def _stage_of(self, load: Any) -> Stage:
        return self.root.graph.schedule[load.producer]

    def _flat(self, facts: Facts, place: BufferLoad) -> BufferLoad:
        offset = facts.form(flat_index(place.buffer, place.indices))
        return BufferLoad(self._view(place.buffer), [facts.expr(offset, INT64)])

    def at(self, member: Member, value: PrimExpr, axes: Sequence[Digits]) -> Any:
        """A part of a stage's definition, in a statement over `axes`."""
        value = rewrite_expr(value, functools.partial(self._load, member.plan.facts), touches_memory)
        pairs = zip(axes, axes_of(axes), strict=True)
        return substitute_expr(
            value, {x: y for digits, axis in pairs for x, y in digits.values(axis).items()}
        )

    def masks(
        self, member: Member, forms: Sequence[Form], axes: Sequence[Digits], *more: PrimExpr
    ) -> PrimExpr:
        """Those conditions that vary along no other axis of the block than `axes`."""
        others = {loop.variable for loop in member.inner}.difference(*(axis.variables for axis in axes))
        conditions = [
            *(x for axis in axes for x in axis.padding),
            *map(member.plan.facts.is_nonnegative, forms),
        ]
        conditions += [part for each in more for part in conjuncts(each)]
        return self.at(member, all_of(*(x for x in conditions if others.isdisjoint(x.variables))), axes)

    def filled(self, member: Member, value: PrimExpr, axes: Sequence[Digits], name: str) -> tuple[Any, Stmt]:
        tile = new_tile(member.shape(axes), value.dtype, name)
        self.copies.add(tile.buffer.data)
        return tile, fill(tile, value)

    def edges(self, member: Member, value: PrimExpr) -> list[Form]:
        """The guards of a stage's elements, but for those that `value` is as safe without."""
        plan, edges = member.plan, [*member.plan.guards, *member.plan.edges]
        facts = plan.facts.with_nonnegative(*plan.reduction_guards)
        while is_call(value, "tir.if_then_else") and not value.operands[2].reads:
            facts, value = facts.assuming(value.operands[0]), value.operands[1]
        if type(value) is not ProducerLoad or self._stage_of(value) in self.members:
            return edges
        indices, storage = list(map(facts.form, value.indices)), self.memory[value.producer]
        for edge in edges.copy():
            rest = [each for each in edges if each is not edge]
            edges = rest if storage.holds(facts.with_nonnegative(*rest), indices) else edges
        return edges

    def _uncached(self, member: Member, value: Any) -> PrimExpr:
        """An operand is a tile already, so a stage that would only be copied into it is worked out there."""
        source = self.members.get(self._stage_of(value)) if type(value) is ProducerLoad else None
        if source is None or source.plan.stage.op.reduction is not None or source.plan.stage.domain:
            return value
        plan = source.plan
        values = dict(zip(plan.definition.variables.values(), value.indices, strict=True))
        inner = member.plan.expand_element(plan.definition.values[value.producer.value_index], values)
        return self._uncached(member, unwidened(inner) if unwidened(inner).dtype is value.dtype else inner)

    def _bounds(self, member: Member, load: Any, columns: Digits) -> PrimExpr | None:
        """A mask for a plain operand's padded columns that only keeps them in its tensor, as a box can."""
        facts, loops = member.plan.facts, columns.loops
        if type(load) is not ProducerLoad or self._stage_of(load) in self.members or len(loops) != 1:
            return None
        storage = self.memory[load.producer]
        pairs = zip(storage.offsets(list(map(facts.form, load.indices))), storage.extents, strict=True)
        moving = [(index, extent) for index, extent in pairs if loops[0].variable in index.variables]
        if len(moving) != 1 or not columns.padding or storage.layout:
            return None
        (index, extent), (slope, rest) = moving[0], moving[0][0].slope(loops[0].variable)
        is_plain = slope == ONE and loops[0].variable not in rest.variables and facts.nonnegative(rest)
        return facts.compare(LT, index, extent) if is_plain else None

    def operand(
        self, member: Member, value: PrimExpr, axes: Sequence[Digits], summed: Var
    ) -> tuple[Any, Stmt]:
        """The tile of one factor, with zeros wherever there is no term."""
        plan, value = member.plan, self._uncached(member, value)
        mask = self.masks(member, [*self.edges(member, value), *plan.reduction_guards], axes, plan.condition)
        if summed is AXES[1] and (bounds := self._bounds(member, value, axes[-1])) is not None:
            unpadded = [x for x in conjuncts(mask) if AXES[0] not in x.variables]
            mask = all_of(*unpadded, self.at(member, bounds, axes))
        loads = [node for node in post_order(value, enter=touches_memory) if type(node) is ProducerLoad]
        name = f"{loads[0].producer.name}.tile" if loads else "operand"
        masked = if_then_else(mask, self.at(member, value, axes), const(0, value.dtype))
        tile, load = self.filled(member, masked, axes, name)
        return substitute_expr(tile, {summed: DEPTH}), load

    def divided(
        self, member: Member, left: Sequence[PrimExpr], right: Sequence[PrimExpr], depth: int
    ) -> Digits:
        """Sort the block's loops by the sides that vary with them, and give those of the reduction."""
        sides = [
            {loop for loop in member.inner if any(loop.variable in x.variables for x in side)}
            for side in (left, right)
        ]
        spatial = [loop for loop in member.inner if not loop.is_reduction]
        batch = [Digits([loop]) for loop in spatial if loop in sides[0] and loop in sides[1]]
        rows = Digits([loop for loop in spatial if loop not in sides[1]], FEWEST)
        member.axes = [*batch, rows, Digits([x for x in spatial if x in sides[1] - sides[0]], FEWEST)]
        self.warps = gemm_block_of(member.plan).warps or max(self.warps, 8 if rows.size >= 128 else 4)  # type: ignore[union-attr]
        return Digits([loop for loop in member.inner if loop.is_reduction], depth)

    def reducing(self, member: Member, body: Stmt) -> Stmt:
        return self.builder.nest(member.plan, member.outer[len(self._around(member)) :], body)

    def _around(self, member: Member) -> list[Any]:
        return [loop for loop in member.outer if loop in member.plan.outer_loops]

    def _product(self, member: Member) -> Stmt:
        plan, op = member.plan, member.plan.stage.op
        factors = factors_of(plan.values[0]) if is_sum(op.reduction) else None
        if factors is None:
            raise member.refusal("it must be a te.sum of products, or what Schedule.roll has made")
        a, b = factors
        first = next(
            (x.variable for x in member.inner if (x.variable in a.variables) != (x.variable in b.variables)),
            None,
        )
        a, b = (b, a) if first in b.variables else (a, b)
        depth = self.divided(member, [a], [b], _DEPTH_BYTES // a.dtype.bytes)
        *batch, rows, columns = member.axes
        conditions: list[Any] = [*plan.reduction_guards, plan.condition]
        if any(each.variables & (rows.variables | columns.variables) for each in conditions):
            raise member.refusal("every row and column must have the same terms. Multiply by a mask instead")
        total = new_tile(member.shape(member.axes), total_dtype(op.reduction.dtype), op.name)
        member.tiles, start = [total], const(0, total.dtype)
        if plan.init:
            mask = self.masks(member, [*plan.guards, *plan.edges], member.axes, plan.domain)
            start = if_then_else(mask, cast(self.at(member, plan.init[0], member.axes), total.dtype), start)
        left, load_left = self.operand(member, a, [*batch, rows, depth], AXES[0])
        right, load_right = self.operand(member, b, [*batch, depth, columns], AXES[1])
        is_rough = gemm_block_of(plan).tf32 and a.dtype == "float32"  # type: ignore[union-attr]
        used = columns.loops[0].extent.constant if len(columns.loops) == 1 else 0
        gemm = Gemm(shape_of(total.buffer), total, total, left, right, depth.size, is_rough, used)
        if all(loop.extent.value == 1 for loop in member.outer if loop.is_reduction):
            return self.reducing(member, sequence([load_left, load_right, gemm.replace(initial=start)]))
        return sequence([fill(total, start), self.reducing(member, sequence([load_left, load_right, gemm]))])

    def _mapped(self, member: Member) -> Stmt:
        plan = member.plan
        axes = member.axes = [Digits([loop]) for loop in member.inner]
        mask = self.masks(member, [*plan.guards, *plan.edges], axes, plan.domain)
        values = [if_then_else(mask, self.at(member, x, axes), const(0, x.dtype)) for x in plan.values]
        member.tiles, fills = zip(
            *(self.filled(member, x, axes, plan.stage.name) for x in values), strict=True
        )
        return sequence(fills)

    def _stored(self, member: Member, values: Sequence[PrimExpr]) -> Stmt:
        plan, axes = member.plan, member.axes
        places = [self.memory[tensor].element(plan.facts, plan.indices) for tensor in plan.stage.op.outputs]
        places = [self.at(member, self._flat(plan.element_facts, place), axes) for place in places]
        stores = assign(
            places,
            [cast(x, place.dtype) for x, place in zip(values, places, strict=True)],
            plan.stage.op.span,
        )
        mask = self.masks(member, [*plan.guards, *plan.edges], axes, plan.domain)
        return Map(member.shape(axes), guarded(mask, stores))

    def _hoisted(self, loop: For) -> Stmt:
        """Fill before a loop the tiles that it does not change."""
        changing = {loop.loop_var}.union(*map(defined, steps(loop.body)))
        parts = stmt_list(loop.body)
        fixed = [
            x for x in parts if type(x) is Map and defined(x) <= self.copies and changing.isdisjoint(used(x))
        ]
        if loop.kind is ForKind.PARALLEL or not fixed:
            return loop
        return sequence([*fixed, loop.replace(body=sequence(part for part in parts if part not in fixed))])

    def statement(self, plan: Any) -> Stmt:
        member, reduction, nest = self.members[plan.stage], plan.stage.op.reduction, self.builder.nest
        if reduction is not None:
            is_rolling = isinstance(reduction.combiner, rolling.Rolling)
            body = Softmax(self, member).statement() if is_rolling else self._product(member)
            if plan is self.root:
                moved = {AXES[n]: AXES[n + 1] for n in range(len(member.axes))}
                values = [
                    x if len(x.indices) == len(member.axes) else substitute_expr(x, moved)
                    for x in member.tiles
                ]
                body = sequence([body, self._stored(member, values)])
        elif member is self.members[self.root.stage]:
            member.axes = [Digits([loop]) for loop in member.inner]
            body = self._stored(member, [self.at(member, value, member.axes) for value in plan.values])
        else:
            body = self._mapped(member)
        loops = self._around(member)
        if plan is not self.root:
            return nest(plan, loops, body)
        start = loops.index(plan.opening) if plan.opening else 0
        program = Program(rewrite(nest(plan, loops[start:], body), {For: self._hoisted}), self.warps, _STAGES)
        return nest(plan, loops[:start], program)
