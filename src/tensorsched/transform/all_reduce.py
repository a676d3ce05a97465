"""Combine values across threads: by shuffles within a warp, and through shared memory beyond one.

Neighbours are combined first, the lower thread's value on the left, so the result is the same in every run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorsched.analysis.banks import WARP
from tensorsched.error import TVMError, located
from tensorsched.target import Target
from tensorsched.tir.assign import assign, named
from tensorsched.tir.axis import THREAD_TAGS, CommReducer
from tensorsched.tir.buffer import decl_buffer
from tensorsched.tir.expr import TRUE, Add, Call, IntImm, Max, Min, Mul, PrimExpr, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import all_of, const, minimum
from tensorsched.tir.stmt import (
    NOTHING,
    AllReduce,
    AttrStmt,
    Stmt,
    allocated,
    guarded,
    is_thread_scope,
    sequence,
)
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import map_children, statements
from tensorsched.transform.barriers import unhindered
from tensorsched.transform.simplify import simplified_if_changed


def _distances(count: int) -> Iterator[int]:
    return (1 << step for step in range((count - 1).bit_length()))


def is_symmetric(combiner: CommReducer) -> bool:
    """Whether both partners of an exchange work out the same bits."""
    (result, *others), pair = combiner.result, {*combiner.lhs, *combiner.rhs}
    kind = result.op.name if type(result) is Call else type(result)
    return (
        not others and kind in (Add, Mul, Min, Max, "tir.fmin", "tir.fmax") and set(result.operands) == pair
    )


class _Reduction:
    def __init__(self, stmt: AllReduce, scopes: Mapping[str, AttrStmt]) -> None:
        self.combiner, self.values = stmt.combiner, stmt.values
        threads = [scopes[tag] for tag in THREAD_TAGS if tag in scopes]
        if not all(type(scope.value) is IntImm for scope in threads):
            message = (
                "A reduction across threads needs a constant number of them. Bind a loop of constant extent."
            )
            raise TVMError(located(message, stmt.span))
        threads = [scope for scope in threads if int(scope.value) > 1]  # type: ignore[call-overload]
        members = [scope for scope in threads if scope.node.thread_tag in stmt.threads]
        self.thread, self.total = _numbered(threads)
        self.rank, self.count = _numbered(members)
        self.group = _numbered([scope for scope in threads if scope not in members])[0]
        self.is_contiguous = threads[: len(members)] == members

    def _shuffled(self, mask: PrimExpr, lane: PrimExpr) -> list[PrimExpr]:
        return [Call(value.dtype, "tir.warp_shuffle", [mask, value, lane]) for value in self.values]

    def _within_warp(self, mask: PrimExpr, rank: PrimExpr, count: int) -> Stmt:
        """Combine the `count` lanes whose ranks are below it."""
        first, is_even = self.thread % WARP - rank, count.bit_count() == 1
        steps = []
        for distance in _distances(count):
            partner = rank ^ distance

            def combine(others: Sequence[PrimExpr], partner: PrimExpr = partner) -> Stmt:
                return guarded(
                    TRUE if is_even else partner < count,
                    assign(self.values, self.combiner(self.values, others)),
                )

            steps.append(
                named(
                    self._shuffled(mask, first + (partner if is_even else minimum(partner, count - 1))),
                    combine,
                )
            )
        if not (is_even and is_symmetric(self.combiner)):
            steps.append(assign(self.values, self._shuffled(mask, first)))
        return sequence(steps)

    def _with_shared(self, size: int, steps: Any) -> Stmt:
        buffers = [decl_buffer(size, value.dtype, "partials", scope="shared") for value in self.values]
        body = sequence(steps(lambda index: [buffer[index] for buffer in buffers]))
        for buffer in buffers:
            body = allocated(buffer, body)
        return body

    def _across_warps(self, slot: Any) -> Iterator[Stmt]:
        lane, warps, everyone = self.thread % WARP, self.count // WARP, const(2**WARP - 1, "uint32")
        yield self._within_warp(everyone, lane, WARP)
        yield guarded(lane.equal(0), assign(slot(self.thread // WARP), self.values))
        rank = lane % (1 << (warps - 1).bit_length())
        yield assign(self.values, slot(self.group * warps + minimum(rank, warps - 1)))
        yield self._within_warp(everyone, rank, warps)

    def _as_tree(self, slot: Any) -> Iterator[Stmt]:
        own = self.group * self.count + self.rank
        yield assign(slot(own), self.values)
        for distance in _distances(self.count):
            takes_part = all_of((self.rank % (2 * distance)).equal(0), self.rank + distance < self.count)
            yield unhindered(
                guarded(takes_part, assign(slot(own), self.combiner(slot(own), slot(own + distance))))
            )
        yield assign(self.values, slot(self.group * self.count))

    def statement(self, has_shuffles: bool) -> Stmt:
        if self.count == 1:
            return NOTHING
        if has_shuffles and self.is_contiguous and all(value.dtype.lanes == 1 for value in self.values):
            if WARP % self.count == 0 or self.total <= WARP:
                first = (
                    0
                    if self.count in (WARP, self.total)
                    else (self.thread % WARP - self.rank).astype("uint32")
                )
                return self._within_warp(const(2**self.count - 1, "uint32") << first, self.rank, self.count)
            if self.count % WARP == 0:
                return self._with_shared(self.total // WARP, self._across_warps)
        return self._with_shared(self.total, self._as_tree)


def _numbered(scopes: Sequence[AttrStmt]) -> tuple[PrimExpr, int]:
    """A thread's number along these tags, the first of them fastest, and how many numbers there are."""
    extents = [int(scope.value) for scope in scopes]  # type: ignore[call-overload]
    parts: list[Var] = [
        scope.node.var * math.prod(extents[:position]) for position, scope in enumerate(scopes)
    ]
    return sum(parts, start=const(0)), math.prod(extents)


def lower_all_reduce(func: PrimFunc, target: Target) -> PrimFunc:
    def visit(stmt: Any, scopes: Mapping[str, AttrStmt]) -> Task[Stmt]:
        if type(stmt) is AllReduce:
            return _Reduction(stmt, scopes).statement(target.kind.name == "cuda")
        inner = {**scopes, stmt.node.thread_tag: stmt} if is_thread_scope(stmt) else scopes
        return (yield from map_children(stmt, lambda child: visit(child, inner)))

    if not any(type(stmt) is AllReduce for stmt in statements(func.body)):
        return func
    return simplified_if_changed(func, run(visit(func.body, {})))
