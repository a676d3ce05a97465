"""The steps from a tile program with products to its kernel."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tensorsched.analysis.banks import WARP
from tensorsched.arith import Facts
from tensorsched.tir.axis import IterVar
from tensorsched.tir.blocks import ANY_AXIS, AXES, DEPTH, Bind, Block, Map, axes_of, size_of
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.calls import storage_sync
from tensorsched.tir.expr import Call, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import (
    NOTHING,
    AttrStmt,
    Evaluate,
    LetStmt,
    Stmt,
    allocated,
    guarded,
    sequence,
    stmt_list,
)
from tensorsched.tir.walk import bound_variable, rewrite, statements
from tensorsched.transform.barriers import SWIZZLED, teams
from tensorsched.transform.machine.unit import CLUSTER_BLOCKS, RESIDENT_BLOCKS
from tensorsched.transform.tensor_cores import instructions, roles
from tensorsched.transform.tensor_cores.boxes import Host
from tensorsched.transform.tensor_cores.budget import Budget, registers_of
from tensorsched.transform.tensor_cores.consumers import Consumers, ProductPlan
from tensorsched.transform.tensor_cores.epilogue import CHUNK_BYTES, Chunks, last_stores_read
from tensorsched.transform.tensor_cores.grid import Grid
from tensorsched.transform.tensor_cores.instructions import PAIR
from tensorsched.transform.tensor_cores.overlap import Waits, rotate_loops
from tensorsched.transform.tensor_cores.rings import Fetch, Rings
from tensorsched.transform.tensor_cores.selection import Selection, axis_of
from tensorsched.transform.tensor_cores.transfers import Transfer, fill_slot
from tensorsched.transform.tiles.fusion import defined, steps, used
from tensorsched.transform.tiles.gpu import Lowering
from tensorsched.transform.tiles.ordering import order_accesses
from tensorsched.transform.tiles.planning import Plan
from tensorsched.transform.tiles.vectors import contiguous_axis, memory_accesses

_MOST_PRODUCERS, _MOST_CONSUMERS = 128, 512  # Threads.
_WORTH_SHARING = 16 * 1024  # Bytes of a tile.


def _facts_at(body: Stmt, facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    part: Any
    for part in stmt_list(body):
        if type(part) is Bind:
            facts = facts.inside(LetStmt(part.var, part.value, NOTHING))[0]
        elif isinstance(part, Block):
            yield part, facts
        else:
            for child, inner in zip(part.children, facts.inside(part), strict=True):
                yield from _facts_at(child, inner)


def _known_on_host(scopes: Sequence[Any], body: Stmt) -> tuple[list[Bind], Stmt]:
    """The integers that `body` works out from its parameters alone, and the rest of it."""
    inner, known, rest = {scope.node.var for scope in scopes}, [], []
    for part in stmt_list(body):
        is_plain = type(part) is Bind and part.var.dtype.is_integer and not part.value.reads
        if is_plain and inner.isdisjoint(used(part)):
            known.append(part)
        else:
            rest.append(part)
            inner |= roles.all_defined(part)
    return known, sequence(rest)  # type: ignore[return-value]


class Kernel:
    """`launch` is the result. `host.relied_on` has the arrays that it needs to be aligned."""

    def __init__(
        self,
        scopes: Sequence[Any],
        body: Stmt,
        selection: Selection,
        stages: int,
        facts: Facts,
        aligned: Collection[Var],
    ) -> None:
        self.selection, self.chip, self.threads = selection, selection.chip, 1 << selection.thread_bits
        self.thread, self.warp = IterVar(None, "thread", IterVar.ThreadIndex, "threadIdx.x"), Var("warp")
        known, body = _known_on_host(scopes, selection.normalized(body))
        for each in known:
            facts = facts.inside(LetStmt(each.var, each.value, NOTHING))[0]
        self.is_alone, staged = not roles.talks_to_others(body), set[Buffer]()
        if self.is_alone and self.threads <= _MOST_CONSUMERS:
            body, staged = roles.divide(body, selection)
        body = rotate_loops(body, selection, staged)
        self.grid, self.rings = Grid(scopes, body, bool(staged)), Rings(staged)
        whole = self.grid.in_turns(body, stages)
        inner = {*ANY_AXIS, *(scope.node.var for scope in scopes), *map(bound_variable, statements(body))}
        inner |= roles.all_defined(body) - {access.buffer.data for access in memory_accesses(body)}
        self.host = Host(facts, roles.all_used(body) - inner, aligned)
        self.facts = dict(_facts_at(whole, self.grid.outside(facts).within({self.warp: WARP})))
        loads = [step for step in steps(body) if roles.is_staged(step, staged)]
        self.transfers = {load: self._transfer(load, body) for load in loads}
        self.launch = self.host.before(self._launch(self.rings.with_fetches(whole, stages, 1)))
        for each in reversed(known):
            self.launch = LetStmt(each.var, each.value, self.launch)

    def _transfer(self, load: Map, body: Stmt) -> Transfer:
        tile, facts, along = roles.tile_of(load), self.facts[load], contiguous_axis(load, 2)[0]
        axis = len(load.shape) - 1 if along is None else axes_of(load.shape).index(along)
        for gemm in self.selection.among(body):
            for operand, own in ((gemm.a, AXES[1]), (gemm.b, AXES[0])):
                # Only elements of 16 bits can be transposed on their way to the tensor cores.
                if operand.buffer is tile and (tile.dtype.bits != 16 or operand.indices[axis] is not own):
                    axis = axis_of(operand, DEPTH)
        is_large = size_of(tile) * tile.dtype.bytes >= _WORTH_SHARING
        in_pairs = self.chip.is_hopper and is_large and self.grid.is_same_in_pairs(body, load, facts)
        return Transfer(load, axis, facts, self.host, self.chip, in_pairs)

    def _chunked_stores(self, body: Stmt, plan: ProductPlan) -> dict[Block, Chunks]:
        """A store may finish late only if the program does nothing else with its array."""
        found: dict[Block, Chunks] = {}
        for block in plan.led if self.is_alone else ():
            if type(block) is Map and (chunks := Chunks(block, plan.layouts[block])).count:
                users = [x for x in steps(body) if isinstance(x, Block) and x is not block]
                if defined(block).isdisjoint(set().union(*map(used, users))):
                    found[block] = chunks
        return found

    def _producer(self, body: Stmt, threads: int) -> Stmt:
        def filled(fetch: Fetch) -> Stmt:
            transfers = [self.transfers[load] for load in fetch.loads]
            moves = fill_slot(fetch, transfers, self.thread.var, self.warp, threads, self.grid.block.var)
            return sequence([*fetch.ring.take(fetch.slot, True, self.chip.is_hopper), moves])

        needs = set().union(*map(used, self.transfers))
        body = rewrite(roles.producer_part(body, lambda x: type(x) is Fetch, needs), {Fetch: filled})
        body = Lowering(Plan(body, 0, ()), self.thread.var, True).lowered(body)
        if not threads:
            body = guarded(self.warp.equal(self.threads // WARP), guarded(instructions.is_elected(), body))
        return self.rings.with_states(body)

    def _consumer(self, body: Stmt, consumers: Consumers) -> Stmt:
        def take(fetch: Fetch) -> Stmt:
            is_async = any(self.transfers[load].is_async for load in fetch.loads) and self.chip.is_hopper
            fence = instructions.fence_shared() if is_async else NOTHING
            return sequence([*fetch.ring.take(fetch.slot, False, self.chip.is_hopper), fence])

        consumers.places_of = lambda fetch: {
            roles.tile_of(load): self.transfers[load].place(buffer, fetch.slot)
            for load, buffer in zip(fetch.loads, fetch.ring.buffers, strict=True)
        }
        waits = Waits(self.selection, take, self.thread.var % WARP)
        body = waits.with_cells(consumers.lowered(waits.placed(body)[0]))
        end = last_stores_read() if consumers.stores and self.chip.is_hopper else NOTHING
        return self.rings.with_states(sequence([body, end]))

    def _launch(self, body: Stmt) -> Stmt:
        body, thread, transfers = order_accesses(body), self.thread.var, self.transfers.values()
        plan = ProductPlan(body, self.selection, self.host.aligned)
        consumers, stores = (
            Consumers(plan, self.selection, thread, self.warp),
            self._chunked_stores(body, plan),
        )
        for fetch in [step for step in steps(body) if type(step) is Fetch]:
            fetch.ring.is_shared |= any(self.transfers[load].is_shared for load in fetch.loads)
            # compute-sanitizer does not see that one lane's arrival stands for its warp's loads.
            fetch.ring.lanes = 1 if self.chip.is_hopper else WARP
            fetch.ring.awaits_copies |= any(self.transfers[load].may_be_async for load in fetch.loads)
        producers = min(self.threads, _MOST_PRODUCERS) if transfers else 0
        working = producers if any(each.needs_threads for each in transfers) else 0
        budget = Budget(self.chip, self.threads, producers, transfers, registers_of(body, consumers))
        chunks = self.threads // WARP * CHUNK_BYTES * bool(stores)
        fixed = consumers.shared_bytes(body) + sum(
            size_of(x) * x.dtype.bytes for x in consumers.shared_copies
        )
        self.rings.fit(self.chip.shared_bytes - fixed - chunks)
        resident, spare = budget.resident(fixed + self.rings.bytes + chunks)
        copies = 2 if spare >= chunks and all(each.count > 1 for each in stores.values()) else 1
        memory = decl_buffer(chunks * copies, "uint8", "chunks", scope=SWIZZLED)
        for block, each in stores.items():
            dtype = each.element.dtype
            consumers.stores[block] = functools.partial(
                each.lowered,
                functools.partial(consumers.value, block=block),
                Buffer(memory.data, dtype, (memory.shape[0] // dtype.bytes,), memory.name),
                *(copies, thread, self.warp, self.facts[block], self.host, self.chip.is_hopper),
            )
        is_paired = any(each.is_shared for each in transfers)
        if producers:
            fewer, more = budget.reallocation(resident)
            producer = sequence([fewer, self._producer(body, working)])
            consumer = sequence([more, self._consumer(body, consumers)])
            start = self.rings.started(max(working // WARP, 1), self.threads // WARP)
            ahead = map(instructions.prefetch_tensor_map, self.host.tensor_maps)
            start = sequence(
                [*ahead, start, instructions.publish_barriers() if self.chip.is_hopper else NOTHING]
            )
            # No block of a cluster may leave while the other can still signal it.
            join = instructions.join_cluster() if is_paired else Evaluate(storage_sync())
            both = teams(self.warp < self.threads // WARP, self.threads, consumer, producer)
            body = sequence([guarded(thread.equal(0), start), join, both, join if is_paired else NOTHING])
        else:
            body = self._consumer(body, consumers)
        for buffer in (*[memory] * bool(stores), *consumers.shared_copies, *self.rings.buffers[::-1]):
            body = allocated(buffer, body)
        # After a shuffle the compiler knows it to be the same in all lanes, and keeps it in a uniform
        # register.
        number = Call(thread.dtype, "tir.warp_shuffle", [const(2**32 - 1, "uint32"), thread // WARP, 0])
        body = LetStmt(self.warp, number & WARP - 1, body)
        for key, value in ((RESIDENT_BLOCKS, resident), (CLUSTER_BLOCKS, PAIR if is_paired else 1)):
            body = AttrStmt("kernel", key, const(value), body)
        body = AttrStmt(self.thread, "thread_extent", const(self.threads + producers), body)
        blocks = resident * self.chip.multiprocessors
        return self.grid.around(body, blocks // PAIR * PAIR if is_paired else blocks)
