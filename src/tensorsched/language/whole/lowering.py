"""From a recorded kernel to one function. Each write is a TE graph, which `autoschedule` schedules.

A loop whose iterations touch different parts of what they write is *lifted*: it becomes a leading axis of
each graph inside it, and so runs in parallel. Any other stays a loop around them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tensorsched import te, topi
from tensorsched.arith import ZERO
from tensorsched.auto import autoschedule
from tensorsched.language.whole.recording import Access, Loop, Region
from tensorsched.language.whole.values import Storage
from tensorsched.target import Target
from tensorsched.te.dependencies import producers_first
from tensorsched.te.lowering import lower_schedule
from tensorsched.te.operation import ComputeOp, PlaceholderOp
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import TRUE, PrimExpr, ProducerLoad, Var
from tensorsched.tir.stmt import Allocate, BufferStore, For, ForKind, Stmt, guarded, same_items, sequence
from tensorsched.tir.traverse import rewrite_expr, substitute_expr, touches_memory
from tensorsched.tir.walk import rewrite


def _inner_loops(loop: Loop) -> Iterator[Loop]:
    for event in loop.events:
        if isinstance(event, Loop):
            yield event
            yield from _inner_loops(event)


def _are_apart(loop: Loop, accesses: Sequence[tuple[Access, Loop]], axis: int) -> bool:
    """Whether each iteration stays in a slab of its own along `axis`."""
    parts = [
        inner.facts.unbounded(access.region.offsets[axis]).slope(loop.variable) for access, inner in accesses
    ]
    width = parts[0][0] if loop.facts.nonnegative(parts[0][0]) else -parts[0][0]
    inside = {each.variable: ZERO for each in (loop, *_inner_loops(loop))}
    if (
        any(slope != parts[0][0] or loop.variable in rest.variables for slope, rest in parts)
        or width.variables & inside.keys()
    ):
        return False
    low = min((loop.facts.substitute(rest, inside) for _, rest in parts), key=lambda form: form.constant)
    return all(
        inner.facts.nonnegative(rest - low)
        and inner.facts.nonnegative(low + width - rest - inner.facts.unbounded(access.tensor.shape[axis]))
        for (access, inner), (_, rest) in zip(accesses, parts, strict=True)
    )


def is_independent(loop: Loop) -> bool:
    shared = defaultdict(list)
    for access, inner in loop.accesses():
        if loop not in access.region.storage.loops:
            shared[access.region.storage].append((access, inner))
    for accesses in shared.values():
        whole = accesses[0][0].region.whole
        if any(access.is_write for access, _ in accesses) and not (
            all(same_items(access.region.whole, whole) for access, _ in accesses)
            and any(_are_apart(loop, accesses, axis) for axis in range(len(whole)))
        ):
            return False
    return not any(loop.variable in inner.count.variables for inner in _inner_loops(loop))


class Lowering:
    def __init__(self, kernel: Loop, buffers: dict[Storage, Buffer], target: Target) -> None:
        self.buffers, self.target = buffers, target
        self.lifted: list[Loop] = []
        self.meanings: dict[
            Any, tuple[Any, list[Loop]]
        ] = {}  # Of recorded tensors: with a leading axis for each loop.
        self.inputs: dict[Any, Buffer] = {}
        self.costly = self._costly(kernel)

    def _costly(self, kernel: Loop) -> set[Storage]:
        """The reductions that would otherwise be worked out again, for another write or in a loop."""
        sources = {
            access.tensor: access.region.storage for access, _ in kernel.accesses() if not access.is_write
        }

        def reached(tensor: Any, found: set[Storage]) -> set[Storage]:
            for op in producers_first([tensor.op]):
                storage = sources.get(op.output(0))
                if (
                    storage
                    and storage not in found
                    and storage.definition is not None
                    and not storage.is_written
                ):
                    found.add(storage)
                    reached(storage.definition, found)
            return found

        uses: Counter[Storage] = Counter()
        for access, loop in kernel.accesses():
            for storage in reached(access.tensor, set()) if access.is_write else ():
                uses[storage] += 1 if storage.loops[-1] is loop else 2
        graphs = {x: producers_first([x.definition.op]) for x in uses}
        return {
            x
            for x, ops in graphs.items()
            if uses[x] > 1 and any(getattr(op, "reduce_axis", ()) for op in ops)
        }

    def _stage(self, name: str, loops: Sequence[Loop], shape: Sequence[Any], element: Any) -> Any:
        """A stage with a leading axis for each loop. `element(*indices)` may use the loops' variables."""

        def body(*indices: Var) -> Any:
            values = {loop.variable: index for loop, index in zip(loops, indices, strict=False)}
            return [substitute_expr(each, values) for each in element(*indices[len(loops) :])]

        made = te.compute([*(loop.count for loop in loops), *shape], body, name)
        return list(made) if isinstance(made, tuple | list) else [made]

    def _load(self, recorded: Any, indices: Sequence[PrimExpr]) -> PrimExpr:
        tensor, loops = self.meanings[recorded]
        return tensor(*(loop.variable for loop in loops), *indices).asobject()

    def _rebuild(self, recorded: Any) -> None:
        def load(node: Any) -> PrimExpr:
            return self._load(node.producer, node.indices) if type(node) is ProducerLoad else node

        for op in producers_first([recorded.op]):
            if isinstance(op, ComputeOp) and op.output(0) not in self.meanings:
                values = [rewrite_expr(each, load, touches_memory) for each in op.body]
                loops = [loop for loop in self.lifted if any(loop.variable in x.variables for x in values)]

                def element(*indices: Var, op: Any = op, values: Any = values) -> Any:
                    axes = {axis.var: index for axis, index in zip(op.axis, indices, strict=True)}
                    return [substitute_expr(each, axes) for each in values]

                stages = self._stage(op.name, loops, op.output(0).shape, element)
                self.meanings.update({old: (new, loops) for old, new in zip(op.outputs, stages, strict=True)})

    def _memory(self, region: Region) -> tuple[Buffer, list[Loop]]:
        """A view of a stored tensor, which has a leading axis for each lifted loop around its definition."""
        stored, loops = self.buffers[region.storage], [x for x in region.storage.loops if x in self.lifted]
        return Buffer(
            stored.data, stored.dtype, (*(x.count for x in loops), *region.whole), stored.name
        ), loops

    def _read(self, region: Region, recorded: Any) -> None:
        if region.storage in self.buffers:
            buffer, loops = self._memory(region)
            source = te.placeholder(buffer.shape, buffer.dtype, buffer.name)
            source = next(
                (
                    x
                    for x, y in self.inputs.items()
                    if y.data is buffer.data and same_items(y.shape, buffer.shape)
                ),
                source,
            )
            self.inputs[source] = self.inputs.get(source, buffer)
        else:
            source, loops = self.meanings[region.storage.definition]
            if not same_items(region.whole, region.storage.shape):
                source = topi.reshape(source, [*source.shape[: len(loops)], *region.whole])
        is_whole = same_items(region.whole, recorded.shape) and same_items(region.valid, recorded.shape)
        if is_whole and all(te.const(0) is start for start in region.offsets):
            self.meanings[recorded] = source, loops
            return

        def element(*indices: Var) -> list[PrimExpr]:
            exists, places = region.locate(indices)
            value = source(*(loop.variable for loop in loops), *places)
            return [te.if_then_else(exists, value, te.const(0, source.dtype))]

        moving = {x for part in region[2:] for expr in part for x in expr.variables}
        own = [loop for loop in self.lifted if loop in loops or loop.variable in moving]
        self.meanings[recorded] = self._stage(recorded.name, own, recorded.shape, element)[0], own

    def _write(self, region: Region, recorded: Any) -> Stmt:
        self._rebuild(recorded)
        (target, loops), lifted = self._memory(region), self.lifted.copy()
        (result,) = self._stage(target.name, lifted, recorded.shape, lambda *at: [self._load(recorded, at)])
        schedule = autoschedule([result], self.target)
        inputs = [stage.op.output(0) for stage in schedule.stages if isinstance(stage.op, PlaceholderOp)]
        output = decl_buffer(result.shape, result.dtype, target.name)
        binds = {result: output, **{each: self.inputs[each] for each in inputs}}

        def store(stmt: BufferStore) -> Stmt:
            if stmt.buffer.data is not output.data:
                return stmt
            exists, places = region.locate(stmt.indices[len(lifted) :])
            values = {loop.variable: index for loop, index in zip(lifted, stmt.indices, strict=False)}
            exists, *places = (
                substitute_expr(x, values) for x in (exists, *(x.variable for x in loops), *places)
            )
            return guarded(exists, BufferStore(target, stmt.value, places, span=stmt.span))

        return rewrite(lower_schedule(schedule, [*inputs, result], binds).body, {BufferStore: store})

    def _stored(self, storage: Storage, recorded: Any, later: Iterator[Any]) -> Stmt:
        """Put a recorded tensor in memory of its own, for the `later` events."""
        counts = [loop.count for loop in self.lifted]
        buffer = self.buffers[storage] = decl_buffer([*counts, *storage.shape], storage.dtype, storage.name)
        filled = self._write(_all_of(storage), recorded)
        if storage.definition is None:
            self._read(_all_of(storage), recorded)
        body = sequence([filled, self.events(later)])
        return Allocate(buffer.data, buffer.dtype, [x.astype("int64") for x in buffer.shape], TRUE, body)

    def events(self, events: Iterator[Any]) -> Stmt:
        parts = []
        for event in events:
            if isinstance(event, Loop):
                is_lifted = is_independent(event)
                self.lifted += [event] * is_lifted
                body = self.events(iter(event.events))
                del self.lifted[len(self.lifted) - is_lifted :]
                parts.append(
                    body if is_lifted else For(event.variable, te.const(0), event.count, ForKind.SERIAL, body)
                )
            elif isinstance(event, Storage):
                self._rebuild(event.definition)
                if event.is_written or event in self.costly:
                    parts.append(self._stored(event, event.definition, events))
            elif event.is_write:
                parts.append(self._write(event.region, event.tensor))
            else:
                self._read(event.region, event.tensor)
                if event.region.storage.is_written:  # It must be read now, before that changes.
                    copy = Storage(event.tensor.name, event.tensor.shape, event.tensor.dtype)
                    copy.loops = tuple(self.lifted)
                    parts.append(self._stored(copy, event.tensor, events))
        return sequence(parts)


def _all_of(storage: Storage) -> Region:
    return Region(storage, storage.shape, [te.const(0)] * len(storage.shape), storage.shape)
