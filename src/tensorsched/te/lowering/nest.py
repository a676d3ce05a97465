"""From plans to statements: loops, guards, the steps of a reduction, and the stages attached inside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched.arith import ONE, Facts, Form
from tensorsched.te import laws
from tensorsched.te.lowering.blocks import BlockKernel, kernels_of
from tensorsched.te.lowering.loops import Loop, private_tags
from tensorsched.te.lowering.plan import ComputePlan, Plan, ScanPlan
from tensorsched.te.lowering.prefetch import prefetches
from tensorsched.te.lowering.storage import Memory
from tensorsched.te.lowering.tensorize import Tile
from tensorsched.te.lowering.views import Views
from tensorsched.te.tensor import Tensor
from tensorsched.tir.assign import assign
from tensorsched.tir.axis import THREAD_TAGS, IterVar, Range
from tensorsched.tir.blocks import STAGES
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.calls import fragment_call
from tensorsched.tir.expr import TRUE, BufferLoad, Call, PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import DIVISIONS, all_of, conjuncts, const
from tensorsched.tir.stmt import (
    NOTHING,
    AllReduce,
    AttrStmt,
    BufferRealize,
    For,
    IfThenElse,
    Stmt,
    guarded,
    sequence,
)
from tensorsched.tir.traverse import post_order
from tensorsched.tir.walk import statements

_REGISTER_TILE = 1024  # Elements.


def _realized(buffers: Sequence[Buffer], body: Stmt) -> Stmt:
    for buffer in reversed(buffers):
        body = BufferRealize(buffer, [Range(extent) for extent in buffer.shape], TRUE, body)
    return body


class Builder:
    def __init__(self, memory: Memory, attached: Mapping[Loop | None, Sequence[Plan]]) -> None:
        self.memory, self.attached, self.sizes = memory, attached, memory.graph.sizes.facts
        self._realized: set[Tensor] = set()
        self._built: dict[Plan, tuple[list[Buffer], Stmt]] = {}

    def program(self, plans: Sequence[Plan]) -> Stmt:
        """All stages, given producers first: what is attached to a stage is then ready before it."""
        kernels = {}
        for root, members in kernels_of(plans).items():
            kernels.update(dict.fromkeys(members, BlockKernel(self, root, members)))
        for plan in plans:
            kernel = kernels.get(plan)
            buffers = self._new_buffers(plan) if kernel is None or plan is kernel.root else []
            self._built[plan] = (buffers, kernel.statement(plan) if kernel else self._stage(plan))
        return self.inside(None, NOTHING)

    def inside(self, site: Loop | None, body: Stmt) -> Stmt:
        """The stages attached at `site`, then `body`."""
        parts = [self._built[plan] for plan in self.attached.get(site, ())]
        following = [body]  # Last first.
        for buffers, stmt in reversed(parts):
            following.append(stmt)
            if buffers:
                following = [_realized(buffers, sequence(reversed(following)))]
        return sequence(reversed(following))

    def _new_buffers(self, plan: Plan) -> list[Buffer]:
        if plan.graph.is_update(plan.stage):
            return []  # A scan's buffer begins at its init.
        memory, tensors = self.memory, [self.memory.origin(tensor) for tensor in plan.stage.op.outputs]
        new = [tensor for tensor in tensors if tensor in memory.scratch and tensor not in self._realized]
        self._realized.update(new)
        return [memory.scratch[tensor].buffer for tensor in new]

    def _stage(self, plan: Plan) -> Stmt:
        if isinstance(plan, ComputePlan):
            body = _Computation(self, plan).statement()
        elif isinstance(plan, ScanPlan):
            step = guarded(
                all_of(*map(plan.facts.is_nonnegative, plan.guards)), self.inside(plan.loops[-1], NOTHING)
            )
            body = self.nest(plan, plan.loops[:-1], self.nest(plan, plan.loops[-1:], step, False))
        else:
            op = plan.stage.op
            views = Views(plan.outside, lambda problem: plan.stage.refusal(problem, op.span), {})
            declared = (*op.input_placeholders, *op.output_placeholders)
            for buffer, tensor in zip(declared, (*op.inputs, *op.outputs), strict=True):
                views.bind(
                    buffer, self.memory[tensor], self.memory[tensor].origin, self.memory[tensor].extents
                )
            body = views.applied_to(op.body)
        if plan.stage.is_double_buffered:
            data = self.memory[plan.stage.op.output(0)].buffer.data
            body = AttrStmt(data, "double_buffer_scope", const(1), body)
        return body

    def iteration(self, plan: Plan, loop: Loop, body: Stmt) -> Stmt:
        """All that one iteration of `loop` does: what is attached to it, its prefetches, and `body`."""
        return self.inside(loop, sequence([*prefetches(plan, loop, self.memory), body]))

    def nest(self, plan: Plan, loops: Sequence[Loop], body: Stmt, is_main: bool = True) -> Stmt:
        """`body` inside `loops`. Only a stage's main nest holds what is attached to it."""
        for loop in reversed(loops):
            span = loop.marks.span or plan.stage.op.span
            if is_main:
                body = self.iteration(plan, loop, body)
            extent = self.memory.resolve(plan.outside, self.sizes.expr(loop.extent))
            if loop.is_virtual and loop.extent != ONE:
                thread = IterVar(None, loop.variable, IterVar.ThreadIndex, loop.tag)
                body = AttrStmt(thread, "virtual_thread", extent, body, span=span)
            elif not loop.tag and loop.extent != ONE:
                depth = {STAGES: loop.marks.stages} if loop.marks.stages else {}
                body = For(loop.variable, const(0), extent, loop.marks.kind, body, None, depth, span=span)
            for name, value in reversed(loop.marks.pragmas):
                body = AttrStmt(loop.axis, f"pragma_{name}", value, body, span=span)
            if loop is plan.opening and plan.kernel and not loop.is_reduction:
                body = plan.kernel.around(body, self.sizes)
        return body


class _Computation:
    """The statement of one `te.compute`. Guards stand innermost, so every thread reaches every barrier."""

    def __init__(self, builder: Builder, plan: ComputePlan) -> None:
        self.builder, self.plan, self.memory, self.op = builder, plan, builder.memory, plan.stage.op
        facts = plan.element_facts
        self.places = [self.memory[tensor].element(facts, plan.indices) for tensor in self.op.outputs]
        self.inner = plan.loops[len(plan.outer_loops) :]
        self.inner_spatial = [loop for loop in self.inner if not loop.is_reduction]
        self.tiles = [loop for loop in plan.loops if loop.marks.intrinsic][:1]
        self.is_element = all_of(*map(facts.is_nonnegative, (*plan.guards, *plan.edges)), plan.domain)
        self.is_computed = self.is_element
        if self.is_element is not TRUE and self._may_overrun():
            self.is_computed = all_of(*map(facts.is_nonnegative, plan.guards))
        self.is_writer = all_of(*(variable.equal(0) for variable in self._repeating_threads()))

    def _repeating_threads(self) -> list[Var]:
        """The threads that would all compute the same elements into the same memory."""
        plan = self.plan
        dividing = [
            loop for loop in plan.loops if loop.is_launched and not loop.is_reduction and loop.extent != ONE
        ]
        predicate = plan.stage.store_predicate
        if predicate is not None and not plan.facts.proves(predicate):
            threads = [loop.marks.thread for loop in dividing if loop.marks.thread is not None]
            own = {axis.var for axis in (*plan.stage.all_iter_vars, *threads)}
            if not predicate.variables or not predicate.variables.isdisjoint(own):
                raise plan.stage.refusal(
                    f"the store predicate `{predicate}` would leave elements unwritten. It may only choose "
                    "among threads that hold the same result, as `thread_x.equal(0)` does after a reduction.",
                    plan.stage.spans.get("set_store_predicate"),
                )
        distinct = {*private_tags(plan.scope), *(loop.tag for loop in dividing)}
        launches = plan.kernel.launches if plan.kernel else {}
        return [
            each.thread.var for tag, each in launches.items() if tag not in distinct and each.extent != ONE
        ]

    def _may_overrun(self) -> bool:
        """Whether a register tile can work on past the tensor's edge, on junk that nothing reads."""
        plan, volume = self.plan, ONE
        for span in plan.region.box:
            volume *= span.extent
        if plan.site is None or plan.stage in plan.graph.scan_parts or plan.region.run or self.tiles:
            return False
        if (volume.value or _REGISTER_TILE + 1) > _REGISTER_TILE or plan.condition is not TRUE or plan.init:
            return False
        facts = plan.facts.with_nonnegative(*plan.guards, *plan.reduction_guards)

        def is_harmless(node: Any) -> bool:
            if type(node) is ProducerLoad:
                indices = [facts.form(index) for index in node.indices]
                return not any(x.reads for x in node.indices) and self.memory[node.producer].holds(
                    facts, indices
                )
            if type(node) is Call:
                return node.op.is_lanewise
            return type(node) not in DIVISIONS or node.dtype.is_float or not node.reads

        combined = self.op.reduction.combiner.result if self.op.reduction is not None else ()
        is_plain = not any(
            type(node) in DIVISIONS and not node.dtype.is_float for node in post_order(*combined)
        )
        return is_plain and all(map(is_harmless, post_order(*plan.values)))

    def _assign(self, places: Sequence[BufferLoad], values: Sequence[PrimExpr], condition: PrimExpr) -> Stmt:
        body = assign(places, values, self.op.span)
        # A condition's own loads may rely on the guards.
        parts = conjuncts(condition)
        body = guarded(all_of(*(part for part in parts if part.reads)), body)
        return guarded(all_of(*(part for part in parts if not part.reads)), body)

    def _resolved(self, facts: Facts, values: Sequence[PrimExpr]) -> list[PrimExpr]:
        return [self.memory.resolve(facts, value) for value in values]

    def _update(self, places: Sequence[BufferLoad], condition: PrimExpr) -> Stmt:
        plan = self.plan
        guards = [*map(plan.facts.is_nonnegative, plan.reduction_guards), plan.condition]
        values = self.op.reduction.combiner(places, self._resolved(plan.facts, plan.values))
        return self._assign(places, values, all_of(condition, *self._resolved(plan.facts, guards)))

    def _copy_out(self) -> Stmt:
        """Write the elements of an attached stage to the arguments that it stands for."""
        plan, memory = self.plan, self.memory
        stores = []
        for tensor, place in zip(plan.stage.origin_op.outputs, self.places, strict=True):
            if tensor in memory.scratch and tensor in memory.arguments:
                target = memory.arguments[tensor].element(plan.element_facts, plan.indices)
                stores.append(self._assign([target], [place], all_of(self.is_element, self.is_writer)))
        return sequence(stores)

    def _spatial(self, body: Stmt, loops: Sequence[Loop] | None = None) -> Stmt:
        loops = self.inner_spatial if loops is None else loops
        return body if body is NOTHING else self.builder.nest(self.plan, loops, body, False)

    def statement(self) -> Stmt:
        plan, nest = self.plan, self.builder.nest
        reduction, condition = self.op.reduction, all_of(self.is_computed, self.is_writer)
        if any(loop.is_launched and loop.is_reduction for loop in self.inner):
            return nest(plan, plan.outer_loops, self._across_threads())
        update: Stmt = NOTHING
        if reduction is None:
            first = self._assign(self.places, self._resolved(plan.facts, plan.values), condition)
        else:
            start = self._resolved(plan.element_facts, plan.init) or reduction.combiner.identity_element
            first, update = self._assign(self.places, start, condition), self._update(self.places, condition)
        if self.tiles:
            return self._tensorized(first, update)
        steps = [self._spatial(first), nest(plan, self.inner, update), self._spatial(self._copy_out())]
        return nest(plan, plan.outer_loops, sequence(steps))

    def _across_threads(self) -> Stmt:
        """Each thread reduces its own share, and then the threads combine what they have."""
        plan, sizes = self.plan, self.builder.sizes
        combiner = laws.combiner_of_partials(self.op.reduction.combiner)
        if self.tiles:
            raise plan.stage.refusal("cannot tensorize a reduction across threads.", self.tiles[0].marks.span)
        # A thread has room for only a constant number of partial results, so other loops go around it all.
        lifted = [loop for loop in self.inner_spatial if not loop.is_launched and loop.extent.value is None]
        spatial = [loop for loop in self.inner_spatial if loop not in lifted]
        own = [loop for loop in spatial if not loop.is_launched and loop.extent != ONE]
        shape = [sizes.expr(loop.extent) for loop in own]
        buffers = [
            decl_buffer(shape, each.dtype, f"{each.name}.partial", scope="local") for each in self.op.outputs
        ]
        partials = [BufferLoad(buffer, [loop.variable for loop in own]) for buffer in buffers]
        tags = [loop.tag for loop in self.inner if loop.is_launched and loop.is_reduction]
        totals = combiner(self._resolved(plan.element_facts, plan.init), partials) if plan.init else partials
        finish = [
            AllReduce(combiner, partials, tags, span=self.op.span),
            self._assign(self.places, totals, all_of(self.is_computed, self.is_writer)),
            self._copy_out(),
        ]
        builder, update = self.builder, self._update(partials, self.is_computed)
        for loop in reversed(self.inner):
            update = (
                builder.iteration(plan, loop, update)
                if loop in lifted
                else builder.nest(plan, [loop], update)
            )
        steps = [
            self._spatial(self._assign(partials, combiner.identity_element, TRUE), spatial),
            update,
            self._spatial(sequence(finish), spatial),
        ]
        body = self._spatial(_realized(buffers, sequence(steps)), lifted)
        opens_here = plan.kernel is not None and plan.opening is not None and plan.opening.is_reduction
        return plan.kernel.around(body, sizes) if plan.kernel and opens_here else body

    def _tensorized(self, first: Stmt, update: Stmt) -> Stmt:
        """Call the intrinsic on full tiles. A tile that an edge cuts keeps its loops."""
        plan, nest = self.plan, self.builder.nest
        tile = Tile(plan, self.tiles[0], self.memory)
        intrinsic, around = tile.intrinsic, plan.loops[: -len(tile.loops)]
        if plan.domain is not TRUE or any(loop in self.builder.attached for loop in tile.loops):
            raise tile.refusal(
                "nothing may be attached inside it, and cache_write must come before uneven splits."
            )
        tile_spatial = [loop for loop in tile.loops if not loop.is_reduction]

        def either(part: Stmt | None, guards: Sequence[Form], plain: Stmt) -> Stmt:
            if part is None:
                return plain
            is_full, writers = tile.is_full([*plan.guards, *plan.edges, *guards]), conjuncts(self.is_writer)
            if any(fragment_call(stmt) is not None for stmt in statements(part)):  # A warp does it as one.
                if any(loop.is_virtual for loop in (*plan.enclosing, *plan.loops)):
                    raise tile.refusal("wmma fragments cannot be divided among virtual threads.")
                lanes = plan.kernel and plan.kernel.launches.get(THREAD_TAGS[0])
                writers = [each for each in writers if not lanes or lanes.thread.var not in each.variables]
            call = guarded(all_of(*writers), tile.call(part))
            return call if is_full is TRUE else IfThenElse(is_full, call, plain)

        first, update = self._spatial(first, tile_spatial), self._spatial(update, tile.loops)
        last = self._spatial(self._copy_out(), tile_spatial)
        outer = [loop for loop in around if loop in plan.outer_loops]
        between = around[len(outer) :]
        is_alone = all(loop.extent == ONE for loop in between if loop.is_reduction) and not plan.init
        if is_alone and intrinsic.body is not None:
            whole = either(intrinsic.body, plan.reduction_guards, sequence([first, update]))
            return nest(plan, around, sequence([whole, last]))
        if intrinsic.reduce_update is None:
            raise tile.refusal("the reduction goes on outside it, so it must return body, reset and update.")
        spatial = [loop for loop in between if not loop.is_reduction]
        steps = [
            self._spatial(either(None if plan.init else intrinsic.reduce_init, [], first), spatial),
            nest(plan, between, either(intrinsic.reduce_update, plan.reduction_guards, update)),
            self._spatial(last, spatial),
        ]
        return nest(plan, outer, sequence(steps))
