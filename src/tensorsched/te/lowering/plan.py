"""A stage's loops, guards and expressions, once its place and its region are known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorsched.analysis.region import Sweep
from tensorsched.arith import ONE, Facts, Form
from tensorsched.limits import MAX_ELEMENTS
from tensorsched.te.lowering.graph import Graph
from tensorsched.te.lowering.inline import Inliner
from tensorsched.te.lowering.loops import Kernel, Launch, Loop, is_launched, private_tags, within_kernel
from tensorsched.te.lowering.regions import Access, Region, row_major
from tensorsched.te.relations import Tail, extents_of, positions_of, relations_of
from tensorsched.te.stage import Marks, Stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import BLOCK_TAGS, IterVar
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import TRUE, PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import all_of, cast, const, if_then_else
from tensorsched.tir.traverse import post_order, touches_memory


class Plan:
    """A stage inside the loop `site`, or at the root. This much serves a stage with no loops."""

    def __init__(self, graph: Graph, stage: Stage, site: Loop | None, scope: str, region: Region) -> None:
        self.graph, self.stage, self.site, self.scope, self.region = graph, stage, site, scope, region
        self.enclosing = site.nest if site else []
        self.kernel = site.kernel if site else None
        self.opening: Loop | None = None  # The loop around which a kernel of its own is launched.
        self.loops: list[Loop] = []
        self.guards: list[Form] = []  # Not negative in the iterations that are wanted.

    def accesses(self) -> Iterator[tuple[Tensor, Access]]:
        for tensor in self.stage.op.input_tensors:
            yield tensor, Access(self.stage, self.enclosing)

    def _make_loops(self, extents: Mapping[IterVar, Form], is_ragged: bool) -> None:
        stage, outer, sizes = self.stage, self.site, self.graph.sizes.facts
        leaves = [(axis, stage.marks.get(axis, Marks())) for axis in stage.leaf_iter_vars]
        # What threads are to combine stays in their registers, so the whole reduction is in one kernel.
        is_shared = any(axis.iter_type == IterVar.CommReduce and is_launched(marks) for axis, marks in leaves)
        for axis, marks in leaves:
            extent = extents.get(axis, ONE)
            if (extent.value or 0) > MAX_ELEMENTS:
                limit = f"2**{MAX_ELEMENTS.bit_length() - 1}"
                problem = f"{axis} has {extent.value} iterations; the limit is {limit}. Use a shorter loop."
                raise stage.refusal(problem, stage.spans.get("split", stage.op.span))
            name = marks.thread.var.name if marks.thread is not None else axis.var.name
            variable = Var(name, sizes.dtype_for(extent))
            ragged = is_ragged or (outer is not None and outer.is_ragged)
            loop = outer = Loop(stage, axis, marks, variable, extent, self.kernel, outer, sizes, ragged)
            if self.kernel is None and (loop.is_launched or (is_shared and loop.is_reduction)):
                self.kernel = loop.kernel = Kernel()
                self.opening = loop
            self.loops.append(loop)

    def _bind(self, loop: Loop, kernel: Kernel) -> list[Form]:
        """Give a loop its thread. The guard, if any, leaves idle the threads that it has no work for."""
        thread, tag, sizes = loop.marks.thread, loop.tag, self.graph.sizes.facts
        assert thread is not None
        is_root = self.opening is not None and not loop.is_reduction
        # Others must run even if this loop has nothing to do.
        wanted = Launch(thread, loop.extent if is_root else sizes.maximum(loop.extent, ONE))
        launch = kernel.launches.setdefault(tag, wanted)
        loop.variable = launch.thread.var
        twins = [other for other in self.loops if other.tag == tag and other.variable is loop.variable]
        problem = ""
        if any(leaf.reads for leaf in loop.extent.leaves()):
            problem = (
                "its extent is read from a tensor. Split it by a constant factor and bind the inner loop"
            )
        elif len(twins) > 1 and (
            launch.extent == wanted.extent or thread is launch.thread or tag in BLOCK_TAGS
        ):
            problem = (
                f"{twins[0].axis} is bound to it too, and only their diagonal would run. Use another tag"
            )
        elif self.opening is None and tag in BLOCK_TAGS:
            problem = "the stage is computed inside another's blocks. Bind only threads, or use compute_root"
        elif not loop.is_reduction and tag in private_tags(self.scope):
            problem = (
                f"each thread has its own {self.scope} copy to fill. Use set_scope('shared') to share one"
            )
        elif any(loop.variable in span.base.variables for span in self.region.box):
            problem = f"each {tag} needs other elements of the stage. Use set_scope('shared'), or another tag"
        elif launch.extent not in (wanted.extent, loop.extent):
            # A region that the tensor's edge cuts short is no mistake of the schedule's.
            is_cut = loop.is_ragged and len(twins) == 1 and sizes.nonnegative(launch.extent - loop.extent)
            if not is_cut:
                if thread is launch.thread:
                    problem = (
                        f"its extent is {sizes.expr(loop.extent)}, but the kernel has "
                        f"{sizes.expr(launch.extent)}. Split it with nparts={sizes.expr(launch.extent)}"
                    )
                kernel.conflicts.append(wanted)
        if problem:
            raise self.stage.refusal(f"cannot bind {loop.axis} to {tag}: {problem}.", loop.marks.span)
        return [] if launch.extent == loop.extent else [loop.extent - Form.of(loop.variable) - 1]

    def _enter(self, facts: Facts, loops: Sequence[Loop]) -> tuple[Facts, list[Form]]:
        """The facts inside `loops`, and the guards for their idle threads."""
        guards = [
            guard
            for loop in loops
            if loop.is_launched and loop.kernel
            for guard in self._bind(loop, loop.kernel)
        ]
        for loop in loops:
            facts = loop.entered(facts)
        return facts, guards

    @property
    def outside(self) -> Facts:
        return within_kernel(self.site.facts, self.site.kernel) if self.site else self.graph.sizes.facts


def _margins(tails: Sequence[Tail]) -> list[Form]:
    return [margin for tail in tails for margin in tail.margins]


def _wide(facts: Facts, form: Form) -> PrimExpr:
    return cast(facts.expr(form), INT64)


def _overshoots(stage: Stage, extents: Mapping[IterVar, Form]) -> bool:
    return any(relation.overshoots(extents) for relation in stage.relations)


class ScanPlan(Plan):
    def __init__(self, graph: Graph, stage: Stage, site: Loop | None, scope: str, region: Region) -> None:
        super().__init__(graph, stage, site, scope, region)
        sizes, axis = graph.sizes.facts, stage.op.scan_axis
        extents = extents_of(sizes, stage.relations, {axis: sizes.unbounded(axis.dom.extent)})
        self._make_loops(extents, False)
        self.facts = self.loops[-1].facts
        leaves = {loop.axis: loop.position for loop in self.loops}
        positions, tails = positions_of(self.facts, stage.relations, extents, leaves)
        self.time = positions[axis] + sizes.unbounded(axis.dom.min)
        self.guards = _margins(tails)

    def accesses(self) -> Iterator[tuple[Tensor, Access]]:
        for tensor in self.stage.op.init:
            yield tensor, Access(self.stage, self.enclosing)


class ComputePlan(Plan):
    def __init__(
        self,
        graph: Graph,
        stage: Stage,
        site: Loop | None,
        scope: str,
        region: Region,
        times: Mapping[Var, PrimExpr],
    ) -> None:
        super().__init__(graph, stage, site, scope, region)
        self.definition, self.times = graph.definition(stage), times
        op, sizes = stage.op, graph.sizes.facts
        roots = {axis: span.extent for axis, span in zip(op.axis, region.box, strict=True)}
        self._varying: dict[IterVar, Form] = {}
        roots.update((axis, self._longest(axis)) for axis in op.reduce_axis)
        self._extents = extents_of(sizes, stage.relations, roots)
        self._make_loops(self._extents, _overshoots(stage, self._extents))
        self.values_of_axes: dict[Var, PrimExpr] = {}
        self._place_elements()
        self._place_reduction(roots)

    def _longest(self, axis: IterVar) -> Form:
        """The extent of a reduction's loop. One that varies runs to its greatest value, under a guard."""
        definition, sizes = self.definition, self.graph.sizes.facts
        extent = sizes.unbounded(definition.extents[axis])
        loops = {
            variable: sizes.unbounded(definition.extents[each])
            for each, variable in definition.variables.items()
        }
        if definition.extents[axis].reads or extent.variables.isdisjoint(loops):
            return extent
        self._varying[axis] = extent
        return Sweep(definition.facts(list(definition.variables)), loops, loops).span(extent).last

    def _positions(self, facts: Facts, iter_type: int) -> tuple[dict[IterVar, Form], list[Tail]]:
        leaves = {loop.axis: loop.position for loop in self.loops}
        return positions_of(facts, relations_of(self.stage.relations, iter_type), self._extents, leaves)

    def _place_elements(self) -> None:
        """Work out which element each iteration of the spatial loops computes."""
        definition, op = self.definition, self.stage.op
        facts, self.guards = self._enter(self.outside, [loop for loop in self.loops if not loop.is_reduction])
        positions, self.tails = self._positions(facts, IterVar.DataPar)
        self.guards += _margins(self.tails)
        self.element_facts = facts
        self.indices = [
            span.base + positions[axis] for axis, span in zip(op.axis, self.region.box, strict=True)
        ]
        shape = [facts.form(definition.extents[axis]) for axis in op.axis]
        # These leave out elements that have a place in the region's storage, but that nothing reads.
        self.edges: list[Form] = []
        for index, span, size in zip(self.indices, self.region.box, shape, strict=True):
            ends = ((index, span.base), (size - index - 1, size - span.last - 1))
            self.edges += [margin for margin, least in ends if not facts.nonnegative(least)]
        if self.region.run:
            position = row_major(self.indices, shape)
            self.edges += [position - self.region.run.base, self.region.run.last - position]
        for axis, index in zip(op.axis, self.indices, strict=True):
            self.values_of_axes[definition.variables[axis]] = _wide(facts, index)
        self.expand_element = Inliner(self.graph, facts, self.times)
        self.domain = facts.simplify(self.expand_element(definition.domain, self.values_of_axes))
        self.init = [self.expand_element(value, self.values_of_axes) for value in definition.init]

    def _read_extents(self, roots: dict[IterVar, Form]) -> None:
        """Give their extents to the reduction loops that read them from tensors, as a sparse row's do."""
        definition, facts = self.definition, self.element_facts
        wanted = all_of(*map(facts.is_nonnegative, (*self.guards, *self.edges)), self.domain)
        for axis in self.stage.op.reduce_axis:
            if definition.extents[axis].reads:
                extent = self.expand_element(definition.extents[axis], self.values_of_axes)
                roots[axis] = facts.form(if_then_else(wanted, extent, const(0, INT64)))
        self._extents = extents_of(self.graph.sizes.facts, self.stage.relations, roots)
        for position, loop in enumerate(self.loops):
            loop.extent = self._extents[loop.axis]
            inner = {each.variable for each in self.loops[position:] if not each.is_launched}
            if not loop.extent.variables.isdisjoint(inner.union(definition.variables.values())):
                raise self.stage.refusal(
                    f"the extent of {loop.axis} is read from a tensor, so it may vary only with spatial "
                    "loops outside it. Reorder it inside them.",
                    self.stage.spans.get("reorder", self.stage.op.span),
                )
            if loop.is_reduction:
                loop.variable = Var(loop.variable.name, facts.dtype_for(loop.extent))

    def _place_reduction(self, roots: dict[IterVar, Form]) -> None:
        definition, op = self.definition, self.stage.op
        if any(extent.reads for extent in definition.extents.values()):
            self._read_extents(roots)
        reducing = [loop for loop in self.loops if loop.is_reduction]
        self.facts, self.reduction_guards = self._enter(self.element_facts, reducing)
        positions, tails = self._positions(self.facts, IterVar.CommReduce)
        self.tails += tails
        self.reduction_guards += _margins(tails)
        forms = dict(zip(definition.variables.values(), self.indices, strict=False))
        for axis in op.reduce_axis:
            forms[definition.variables[axis]] = positions[axis]
            self.values_of_axes[definition.variables[axis]] = _wide(self.facts, positions[axis])
        for axis, extent in self._varying.items():
            self.reduction_guards.append(self.facts.substitute(extent, forms) - positions[axis] - 1)
        expand = Inliner(self.graph, self.facts, self.times) if reducing else self.expand_element
        self.values = [expand(value, self.values_of_axes) for value in definition.values]
        self.condition = (
            TRUE if definition.condition is TRUE else expand(definition.condition, self.values_of_axes)
        )

    @property
    def outer_loops(self) -> list[Loop]:
        """The loops outside the whole reduction."""
        count = next((n for n, loop in enumerate(self.loops) if loop.is_reduction), len(self.loops))
        return self.loops[:count]

    @property
    def loop_extents(self) -> dict[Var, Form]:
        extents = {loop.variable: loop.extent for loop in (*self.enclosing, *self.loops)}
        return extents | (self.kernel.extents if self.kernel else {})

    def accesses(self) -> Iterator[tuple[Tensor, Access]]:
        loops, tails = self.loop_extents, [(tail.position, tail.extent) for tail in self.tails]
        extents = [leaf for loop in self.loops for leaf in loop.extent.leaves()]
        for expressions, own, facts in (
            ([*self.values, self.condition], self.loops, self.facts),
            ([*self.init, *extents], self.outer_loops, self.element_facts),
        ):
            nest = [*self.enclosing, *own]
            for load in post_order(*expressions, enter=touches_memory):
                if type(load) is ProducerLoad:
                    indices = [facts.form(index) for index in load.indices]
                    yield load.producer, Access(self.stage, nest, indices, facts, loops, tails)
