"""Keep a program's accesses to memory in order on a GPU, where different threads make them."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.blocks import Map, atomic_place, is_tile, reads, writes
from tensorsched.tir.calls import storage_sync
from tensorsched.tir.dtype import VOID
from tensorsched.tir.expr import Call, PrimExpr
from tensorsched.tir.stmt import Evaluate, Stmt, sequence
from tensorsched.tir.traverse import run
from tensorsched.tir.walk import rewrite, statements
from tensorsched.transform.barriers import Access, Barriers, Flow


class _Arrays(Barriers):
    """Puts a barrier between two statements that touch one array, if either writes it."""

    def diverges(self, stmt: Stmt) -> bool:
        return False

    def own_flow(self, stmt: Any, guards: tuple[PrimExpr, ...], waits: bool) -> Flow:
        sides = ((reads(stmt), False), (writes(stmt), True)) if type(stmt) is Map else ()
        accesses = frozenset(
            Access(each.buffer.data, stmt, is_write)
            for side, is_write in sides
            for each in side
            if not is_tile(each)
        )
        return Flow(accesses, accesses)


def order_accesses(body: Stmt) -> Stmt:
    write_count = sum(not is_tile(place) for place in writes(body))

    def fenced(block: Map) -> Stmt:
        if block.order in ("", "relaxed"):
            return block
        scope = next(stmt.value.args[1] for stmt in statements(block) if atomic_place(stmt))  # type: ignore[attr-defined]
        fence, barrier = Evaluate(Call(VOID, "tir.fence", [scope])), Evaluate(storage_sync())
        # An operation whose result is dropped learns nothing, and a tile that is the only output tells
        # nothing.
        is_read = any(map(is_tile, writes(block)))
        releases = block.order != "acquire" and (is_read or write_count > 1 or not block.shape)
        acquires = block.order != "release" and is_read
        before, after = [barrier, fence] * releases, [fence, barrier] * acquires
        if not block.shape:  # Only the thread that does it needs the fences.
            before, after = before[:1], after[1:]
            block = block.replace(
                body=rewrite(block.body, {Stmt: lambda stmt: _around(stmt, fence, releases, acquires)})
            )
        return sequence([*before, block, *after])

    return run(_Arrays().visit(rewrite(body, {Map: fenced}), (), True))[0]


def _around(stmt: Any, fence: Stmt, releases: bool, acquires: bool) -> Stmt:
    if not atomic_place(stmt):
        return stmt
    return sequence([*[fence] * releases, stmt.replace(body=sequence([*[fence] * acquires, stmt.body]))])
