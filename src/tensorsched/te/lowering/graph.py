"""What lowering knows of a schedule as a whole: definitions, scans, and what must be computed in full."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from tensorsched.arith import Facts, Form
from tensorsched.limits import MAX_ELEMENTS
from tensorsched.te.lowering import checks
from tensorsched.te.lowering.checks import Requirement, shape_of
from tensorsched.te.lowering.definition import Definition, Sizes
from tensorsched.te.operation import ComputeOp, Operation, ScanOp
from tensorsched.te.schedule import Schedule
from tensorsched.te.stage import Stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import TRUE, PrimExpr, ProducerLoad, Var
from tensorsched.tir.guards import Placement, written_outcomes
from tensorsched.tir.operators import if_then_else
from tensorsched.tir.traverse import touches_memory


class Graph:
    def __init__(
        self, schedule: Schedule, arguments: Collection[Tensor], broadcast: Collection[Tensor]
    ) -> None:
        self.schedule = schedule
        # Arguments whose axes of extent 1 take any index. A cache of one would hold just the one element.
        self.broadcast = set(broadcast).difference(
            tensor
            for stage in schedule.stages
            if stage.derived_from is None
            for tensor in stage.op.input_tensors
        )
        self.arguments = set(arguments)
        shapes = [tensor.shape for op in schedule.user_ops for tensor in op.outputs]
        self.sizes = Sizes([*shapes, *(tensor.shape for tensor in arguments)])
        self.requirements: list[Requirement] = []
        self.has_checks = False
        self.times: dict[Stage, Var] = {}  # The step that each scan is making.
        self.cells: dict[Stage, Stage] = {}  # The scan in whose every step a stage runs.
        self.scan_parts: dict[Stage, tuple[Stage, int]] = {}  # Stages that are stored in an output of a scan.
        self._definitions: dict[Stage, Definition] = {}
        self._is_proved: dict[Operation | None, bool] = {None: True}
        for stage in schedule.stages:
            if isinstance(stage.op, ScanOp):
                self._add_scan(stage)

    def _add_scan(self, scan: Stage) -> None:
        op = scan.op
        self.times[scan] = Var(op.scan_axis.var.name, INT64)
        for number, tensors in enumerate(zip(op.state_placeholder, op.init, op.update, strict=True)):
            for part in map(self.schedule.stage_of, tensors):
                if (
                    part in self.scan_parts
                    or self.is_kept(part)
                    or part.is_inlined
                    or part.op.num_outputs > 1
                ):
                    raise part.refusal(
                        f"it is stored in the result of {scan.name}, so it must be one tensor that is not "
                        "inlined, is not an output or an argument, and serves no other scan. Give the scan a "
                        "te.compute that copies it.",
                        op.span,
                    )
                self.scan_parts[part] = (scan, number)
        for stage in self.schedule.steps_of(scan):
            self.cells.setdefault(stage, scan)

    def is_update(self, stage: Stage) -> bool:
        return (
            stage in self.scan_parts
            and stage in self.cells
            and self.cells[stage] is self.scan_parts[stage][0]
        )

    def is_state(self, stage: Stage) -> bool:
        return stage in self.scan_parts and not isinstance(stage.op, ComputeOp)

    def is_kept(self, stage: Stage) -> bool:
        """Whether all of a stage is wanted, whatever reads it."""
        return stage.is_output or not self.arguments.isdisjoint(stage.origin_op.outputs)

    def _limits(self, tensor: Tensor) -> Sequence[PrimExpr]:
        """The indices of `tensor` that may be read. A scan's later rows do not exist yet."""
        stage, limits = self.schedule[tensor], shape_of(tensor)
        if self.is_state(stage) or self.is_update(stage):
            limits[0] = self.times[self.scan_parts[stage][0]] + self.is_update(stage) * 1
        if tensor in self.broadcast:
            return [if_then_else(extent.equal(1), MAX_ELEMENTS, extent) for extent in limits]
        return limits

    def definition(self, stage: Stage) -> Definition:
        if stage not in self._definitions:
            definition = self._definitions[stage] = Definition(stage.op, stage.domain, self.sizes)
            # The user's own indices are simpler than what scheduling has made of them, and read the same.
            origin = stage.derived_from
            if origin not in self._is_proved and stage not in self.cells:
                written = definition if origin is stage.op else Definition(origin, [], self.sizes)
                requirements, self._is_proved[origin] = checks.audit(
                    written,
                    self._limits,
                    lambda: self.is_kept(self.schedule[origin]) or origin in self.read_in_full,
                )
                self.requirements += requirements
            needs_checks = stage in self.cells or not self._is_proved[origin]
            self.has_checks |= needs_checks
            checks.protect(definition, self._limits if needs_checks else None)
        return self._definitions[stage]

    @functools.cached_property
    def read_in_full(self) -> dict[Operation, list[Form]]:
        """The operations that a consumer needs in full, with the extents that must not be zero for it."""
        found: dict[Operation, list[Form]] = {}
        for op in reversed(self.schedule.user_ops):
            needed = [] if self.is_kept(self.schedule[op]) else found.get(op)
            if needed is not None and isinstance(op, ComputeOp):
                for producer, others in _whole_reads(op, self.sizes.facts):
                    found.setdefault(producer, needed + others)
        return found


def _whole_reads(op: ComputeOp, facts: Facts) -> list[tuple[Operation, list[Form]]]:
    """The producers that `op` reads as `P[i, j]`, each with the extents of the axes that it does not use."""
    extents = {
        axis.var: facts.unbounded(axis.dom.extent)
        for axis in (*op.axis, *op.reduce_axis)
        if facts.unbounded(axis.dom.min).value == 0
    }
    if len(extents) < len(op.axis) + len(op.reduce_axis):
        return []
    placement, found = Placement(op.body, written_outcomes, touches_memory), []
    for load in placement.nodes:
        if type(load) is ProducerLoad and all(c is TRUE for c in placement.guards(load)[0].conditions()):
            unused = dict(extents)
            pairs = zip(load.indices, map(facts.unbounded, load.producer.shape), strict=True)
            if all(unused.pop(index, Form.of(1)) == size for index, size in pairs):  # type: ignore[call-overload]
                others = list(unused.values())
                if all(other.variables.isdisjoint(extents) for other in others):
                    found.append((load.producer.op, others))
    return found
