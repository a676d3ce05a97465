"""A schedule: the stages of a tensor graph, and the primitives that add stages to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import networkx

from tensorsched import paths
from tensorsched.error import refusal, refusing
from tensorsched.te import dataflow
from tensorsched.te.operation import ComputeOp, ExternOp, Operation, ScanOp
from tensorsched.te.rolling import Softmax
from tensorsched.te.script import Script, Step, primitive
from tensorsched.te.stage import Stage
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar
from tensorsched.tir.buffer import Buffer as Buffer
from tensorsched.tir.expr import PrimExpr, as_condition
from tensorsched.tir.reducer import as_tuple


class Schedule:
    """How to compute `outputs`. `s[T]` is the stage of a tensor or an operation."""

    name = "version"  # What a replay calls any but the first.

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        needs: networkx.DiGraph[Any] = networkx.DiGraph((self, op) for op in self.outputs)
        pending = list(self.outputs)
        while pending:
            op = pending.pop()
            for tensor in (*op.input_tensors, *getattr(op, "state_placeholder", ())):
                if tensor.op not in needs:
                    pending.append(tensor.op)
                needs.add_edge(op, tensor.op)
        self.user_ops: list[Operation] = list(networkx.dfs_postorder_nodes(needs, self))[:-1]
        self.stages = [Stage(self, op) for op in self.user_ops]  # Producers come before their consumers.
        self.stage_map = {stage.op: stage for stage in self.stages}  # Holds every operation a stage has had.
        self.groups: list[Stage] = []
        self.versions: list[tuple[PrimExpr, Schedule]] = []  # Tried in order, before this one.
        self.steps: list[Step] = []
        self.in_step = False
        for op in self.outputs:
            self.stage_map[op].is_output = True

    def find(self, key: Any) -> Stage | None:
        """The stage that a tensor, an operation or a stage refers to, if any."""
        if isinstance(key, Stage):
            return key if key.schedule is self else None
        op = key.op if isinstance(key, Tensor) else key
        return self.stage_map.get(op) if isinstance(op, Operation) else None

    def stage_of(self, key: Any) -> Stage:
        stage = self.find(key)
        if stage is None:
            outputs = ", ".join(op.name for op in self.outputs)
            raise refusal(
                f"{getattr(key, 'name', repr(key))} is not a tensor that this schedule of {outputs} uses."
            )
        return stage

    __getitem__ = refusing(stage_of)

    @refusing
    def tensor(self, name: str, number: int = 0) -> Tensor:
        """The first output of the operation called `name`; `number` counts namesakes, producers first."""
        found = [op for op in self.user_ops if op.name == name]
        if number >= len(found):
            raise refusal(f"This schedule has {len(found)} operations called {name!r}.")
        return found[number].output(0)

    def versions_read(self, reader: Stage, tensor: Tensor) -> list[Tensor]:
        """The inputs of `reader` that are `tensor`, as it was before or after some primitive."""
        inputs = reader.op.input_tensors
        return [
            each for each in inputs if self[each] is self[tensor] and each.value_index == tensor.value_index
        ]

    def graph(self) -> networkx.DiGraph[Stage]:
        """The stages, with an edge from each producer to each of its consumers."""
        graph: networkx.DiGraph[Stage] = networkx.DiGraph()
        graph.add_nodes_from(self.stages)
        graph.add_edges_from(
            (self[tensor], stage) for stage in self.stages for tensor in stage.op.input_tensors
        )
        return graph

    def draw(self, axes: Any = None) -> Any:
        """Draw `graph()` with each stage's place, on Matplotlib's `axes` or new ones, and return them."""
        return paths.load("report.pictures").draw_stages(self, axes)

    def steps_of(self, scan: Stage) -> set[Stage]:
        """The stages that run once in each step of a scan."""
        graph = self.graph()
        later = set().union(*(networkx.descendants(graph, self[each]) for each in scan.op.state_placeholder))
        return (later & networkx.ancestors(graph, scan)).union(map(self.stage_of, scan.op.update))

    def as_python(self) -> str:
        """Code that makes this schedule again, as `s`, where the outputs are variables of their own names."""
        return str(Script(self))

    def normalize(self) -> Schedule:
        """The schedule itself, since lowering never needs it changed."""
        return self

    def _insert(self, op: ComputeOp, beside: Stage, after: bool, scope: str) -> Stage:
        stage = self.stage_map[op] = Stage(self, op)
        stage.scope, stage.group = scope, beside.group
        stage.derived_from = None if after else beside.derived_from
        self.stages.insert(self.stages.index(beside) + after, stage)
        return stage

    def _divide(self, stage: Stage, parts: dataflow.Parts, scope: str) -> None:
        """Hand the work of `stage` to a new one before it."""
        self._insert(parts.worker, stage, False, scope).domain = parts.worker_domain
        stage.restart(parts.finisher, parts.finisher_domain)
        stage.derived_from = stage.derived_from if parts.finisher.reduce_axis else None
        self.stage_map[stage.op] = stage

    @primitive
    def cache_read(
        self, tensor: Tensor, scope: str, readers: Any, loads: Sequence[Sequence[int]] | None = None
    ) -> Tensor:
        """A copy of `tensor` in `scope`, which `readers` use instead.

        `loads` lists for each reader which of its loads of `tensor` do so, numbered as they first appear in
        its body. In `X[i, k] * X[j, k]`, `[[0]]` and `[[1]]` choose the two operands.
        """
        source = self[tensor]
        tensor = source.origin_op.output(tensor.value_index if isinstance(tensor, Tensor) else 0)
        cache = dataflow.copy_of(tensor, f"{tensor.name}.{source.checked_scope(scope)}")
        if loads is not None and len(loads) != len(as_tuple(readers)):
            raise source.refusal("`loads` needs one list of numbers for each reader.")
        redirected = {}
        for position, reader in enumerate(map(self.stage_of, as_tuple(readers))):
            read = self.versions_read(reader, tensor)
            if not read or isinstance(reader.op, ScanOp):
                inputs = ", ".join(each.name for each in reader.op.input_tensors) or "nothing"
                raise reader.refusal(f"cannot read {tensor.name} from a cache: what it reads is {inputs}.")
            chosen = found = dataflow.loads_of(reader.op, read)
            if loads is not None:
                numbers = as_tuple(loads[position])
                if not numbers or not set(numbers) <= set(range(len(found))):
                    raise reader.refusal(
                        f"it has the loads {found}, which {loads[position]} does not number."
                    )
                chosen = [found[number] for number in numbers]
            redirected[reader] = dataflow.redirected(reader.op, read, chosen, cache)
        self._insert(cache.op, source, True, scope)
        for reader, op in redirected.items():
            reader.op, self.stage_map[op] = op, reader
        return cache

    @primitive
    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """Move the computation into a new stage in `scope`, and make the old stage a copy of it.

        The cache has one axis for each spatial loop that the stage has now.
        """
        stage = self[as_tuple(tensor)[0] if as_tuple(tensor) else tensor]
        if not isinstance(stage.op, ComputeOp) or any(self[each] is not stage for each in as_tuple(tensor)):
            raise stage.refusal(
                "cache_write needs the outputs of one te.compute. For an input, use cache_read."
            )
        parts = dataflow.cached(stage, f"{stage.name}.{stage.checked_scope(scope)}")
        self._divide(stage, parts, scope)
        if isinstance(tensor, list | tuple):
            return [parts.worker.output(each.value_index) for each in tensor]
        return parts.worker.output(getattr(tensor, "value_index", 0))

    @primitive
    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """Compute one partial result for each value of the reduction loop `axis`, in a new stage.

        That stage has `axis` as its spatial axis number `factor_axis`. The old one combines its results.
        """
        stage = self[tensor]
        parts = dataflow.factored(stage, stage.leaf(axis, "factor"), factor_axis)
        self._divide(stage, parts, "")
        return parts.worker.outputs if parts.worker.num_outputs > 1 else parts.worker.output(0)

    @primitive
    def roll(self, tensor: Tensor) -> Tensor:
        """Compute a sum with softmax weights in one pass over its scores, in a new stage.

        `tensor` sums `exp(score - peak) * value`, where `peak` is the `te.max` of those scores. The new
        stage carries the peak, this sum and the sum of the weights along that axis. The old one finishes.
        """
        stage = self[tensor]
        softmax = Softmax(stage)
        if softmax.term is None or stage.relations:
            raise stage.refusal(
                "roll needs an unscheduled te.sum over one fixed range, with no `where`, whose terms have a "
                "factor `te.exp(score - peak)`. `peak` must be the te.max of the same scores over that range."
            )
        worker, readers = softmax.rolled()
        self._insert(worker, stage, False, "").derived_from = worker
        stage.restart(readers[stage])
        for reader, op in readers.items():
            reader.op = reader.derived_from = op
            self.stage_map[op] = reader
        return worker.output(0)

    @primitive
    def specialize(self, condition: Any) -> Schedule:
        """A new plain schedule of the same outputs, which a call uses if its sizes meet `condition`."""
        condition = as_condition(condition, "specialize")
        axes = {axis.var for stage in self.stages for axis in stage.all_iter_vars}
        if condition.reads or condition.variables & axes:
            raise refusal(f"cannot specialize on `{condition}`, which a call's sizes do not decide.")
        self.versions.append((condition, Schedule(self.outputs)))
        return self.versions[-1][1]

    @primitive
    def create_group(self, outputs: Any, inputs: Any, include_inputs: bool = False) -> Stage:
        """One handle on the stages between `inputs` and `outputs`, to attach them all with `compute_at`."""
        graph = self.graph()
        first, last = ({self[tensor] for tensor in as_tuple(each)} for each in (inputs, outputs))
        after = set().union(*(networkx.descendants(graph, stage) for stage in first))
        before = last.union(*(networkx.ancestors(graph, stage) for stage in last))
        members = before & (after | first if include_inputs else after - first)
        group = Stage(self, None)
        inner = {each for stage in members for each in _groups_around(stage)}
        inner -= {each for stage in self.stages if stage not in members for each in _groups_around(stage)}
        tops = [stage for stage in members | inner if stage.group not in inner]
        if len({stage.group for stage in tops}) > 1:
            raise refusal("Groups must nest: this one would take only a part of another.")
        for stage in tops:
            group.group, stage.group = stage.group, group
        self.groups.append(group)
        return group


def _groups_around(stage: Stage) -> list[Stage]:
    return [stage.group, *_groups_around(stage.group)] if stage.group else []


@refusing
def create_schedule(ops: Any) -> Schedule:
    """The plain schedule of one operation or several: a nest of serial loops for each stage."""
    outputs = [each.op if isinstance(each, Tensor) else each for each in as_tuple(ops)]
    if not outputs or not all(isinstance(op, Operation) for op in outputs):
        raise refusal(f"create_schedule needs operations, such as C.op, but is given {ops!r}.")
    return Schedule(outputs)


def AutoInlineInjective(schedule: Schedule) -> None:
    """Inline every unscheduled stage that is neither a reduction nor an output."""
    graph = schedule.graph()
    for stage in schedule.stages:
        scheduled = stage.is_output or stage.relations or stage.marks or stage.attach_stage
        stored = any(isinstance(reader.op, ExternOp | ScanOp) for reader in graph.successors(stage))
        if isinstance(stage.op, ComputeOp) and stage.op.reduction is None and not scheduled and not stored:
            stage.compute_inline()
