"""Where each stage runs, in which memory, and over which region: from the outputs back to the inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensorsched.analysis.region import Span
from tensorsched.arith import ONE
from tensorsched.error import located
from tensorsched.te.lowering.checks import Requirement
from tensorsched.te.lowering.graph import Graph
from tensorsched.te.lowering.loops import Loop, is_launched, private_tags, within_kernel
from tensorsched.te.lowering.plan import ComputePlan, Plan, ScanPlan
from tensorsched.te.lowering.regions import Access, Region, infer_region
from tensorsched.te.operation import ComputeOp, PlaceholderOp, ScanOp
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import THREAD_TAGS, IterVar
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import FALSE, PrimExpr, Var
from tensorsched.tir.operators import all_of, cast


class Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.plans: dict[Stage, Plan] = {}  # Consumers first. A stage that nothing reads has none.
        self.accesses: dict[Stage, list[Access]] = defaultdict(list)
        self._times: dict[Var, PrimExpr] = {}
        for stage in reversed(graph.schedule.stages):
            if graph.is_state(stage) or graph.is_update(stage):
                self._require_reads_within(stage, graph.scan_parts[stage][0])
            if isinstance(stage.op, PlaceholderOp):
                continue
            is_wanted = graph.is_kept(stage) or (graph.is_update(stage) and graph.cells[stage] in self.plans)
            if stage.is_inlined:
                self._require_not_stored(stage, is_wanted)
            elif is_wanted or self.accesses[stage]:
                plan = self.plans[stage] = self._plan(stage)
                for tensor, access in plan.accesses():
                    self.accesses[graph.schedule[tensor]].append(access)

    def _require_not_stored(self, stage: Stage, is_wanted: bool) -> None:
        if is_wanted or self.accesses[stage]:
            user = (
                "it is an argument"
                if is_wanted
                else f"{self.accesses[stage][0].consumer.name} needs its buffer"
            )
            raise stage.refusal(
                f"cannot inline it: {user}. Use compute_root.", stage.spans.get("compute_inline")
            )

    def _require_reads_within(self, part: Stage, scan: Stage) -> None:
        for access in self.accesses[part]:
            if scan not in self.plans or self.plans[scan].loops[-1] not in access.nest:
                raise access.consumer.refusal(
                    f"it reads {part.name} outside the steps of {scan.name}. Read the scan's result instead, "
                    "or attach it inside the scan's update.",
                    access.consumer.op.span,
                )

    def _site(self, stage: Stage) -> Loop | None:
        """The loop that a stage is attached at: by itself, through a group, or as a part of a scan."""
        graph = self.graph
        if stage in graph.scan_parts:
            scan = self.plans[graph.scan_parts[stage][0]]
            return scan.loops[-1] if graph.is_update(stage) else scan.site
        placed: Stage | None = stage
        while placed is not None and placed.attach_stage is None:
            placed = placed.group
        if placed is None or placed.attach_stage is None:
            return self.plans[graph.cells[stage]].loops[-1] if graph.cells.get(stage) in self.plans else None
        parent, axis, span = placed.attach_stage, placed.attach_ivar, placed.spans.get("compute_at")
        loops = (
            [loop for loop in self.plans[parent].loops if loop.axis is axis] if parent in self.plans else []
        )
        outside = [each.consumer for each in self.accesses[stage] if not loops or loops[0] not in each.nest]
        if parent.is_inlined:
            problem = f"{parent.name} is inlined. Attach it at the stage that reads {parent.name}"
        elif axis not in parent.leaf_iter_vars:
            problem = f"that loop has since been replaced by {parent.leaf_iter_vars}. Call compute_at last"
        elif not loops:
            problem = f"{parent.name} does not read it. Attach it at a consumer"
        elif outside:
            problem = (
                f"{outside[0].name} reads it outside that loop. Attach it further out, or use compute_root"
            )
        else:
            return loops[0]
        raise stage.refusal(f"cannot compute it at {axis} of {parent.name}: {problem}.", span)

    def _scope(self, stage: Stage, site: Loop | None) -> str:
        if site is None or site.kernel is None:
            return "global"
        if stage.scope and not stage.scope.startswith("global"):
            return stage.scope
        is_divided = any(
            is_launched(marks) and axis.iter_type == IterVar.DataPar for axis, marks in stage.marks.items()
        )
        is_per_thread = any(loop.tag in THREAD_TAGS or loop.is_virtual for loop in site.nest)
        return "local" if is_per_thread and not is_divided else "shared"

    def _region(self, stage: Stage, site: Loop | None, scope: str) -> Region:
        graph = self.graph
        shape = [graph.sizes.facts.unbounded(extent) for extent in stage.op.output(0).shape]
        region = Region.whole(shape)
        if graph.is_update(stage):
            scan = self.plans[graph.cells[stage]]
            assert isinstance(scan, ScanPlan)
            region.box[0] = Span(scan.time, ONE)
        if (
            stage in graph.scan_parts
            or not isinstance(stage.op, ComputeOp)
            or (site is None and graph.is_kept(stage))
        ):
            return region
        if site is None:
            return infer_region(graph.sizes.facts, shape, self.accesses[stage], ())
        if graph.is_kept(stage):
            self._require_coverage(stage)
        # Threads that share a buffer need all of their parts of it at once.
        is_shared = scope.startswith("shared")
        still = {loop.variable for loop in site.nest if not loop.tag or (loop.is_virtual and not is_shared)}
        if site.kernel:
            still.update(
                site.kernel.variable(tag) for tag in private_tags(scope) if tag in site.kernel.launches
            )
        return infer_region(within_kernel(site.facts, site.kernel), shape, self.accesses[stage], still)

    def _require_coverage(self, stage: Stage) -> None:
        """An attached stage computes only what is read, and an output must be written whole."""
        graph, span = self.graph, stage.spans.get("compute_at")
        extents = graph.read_in_full.get(stage.origin_op)
        condition = all_of(*(graph.sizes.facts.is_nonnegative(extent - 1) for extent in extents or ()))
        message = (
            "it is an output or an argument, but where it is attached only the elements that are read get "
            "computed, and those may not be all. Use compute_root, or attach a cache of it."
        )
        if extents is None or condition is FALSE or not self.accesses[stage]:
            raise stage.refusal(message, span)
        graph.requirements.append(Requirement(condition, located(f"Stage {stage.name}: {message}", span)))

    def _plan(self, stage: Stage) -> Plan:
        site = self._site(stage)
        scope = self._scope(stage, site)
        place = (self.graph, stage, site, scope, self._region(stage, site, scope))
        if isinstance(stage.op, ComputeOp):
            return ComputePlan(*place, self._times)
        if not isinstance(stage.op, ScanOp):
            return Plan(*place)
        scan = ScanPlan(*place)
        self._times[self.graph.times[stage]] = cast(scan.facts.expr(scan.time), INT64)
        return scan

    def attached_at(self) -> dict[Loop | None, Sequence[Plan]]:
        """The stages of each loop and of the root, producers first."""
        attached = defaultdict(list)
        for plan in reversed(self.plans.values()):
            attached[plan.site].append(plan)
        return dict(attached)
