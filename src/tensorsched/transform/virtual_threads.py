"""Run virtual threads in step: each statement that differs between them gets a loop over them.

What they have in common, such as filling shared memory, is done once. A buffer that they fill differently
gets a part for each.
"""

from __future__ import annotations

import math
from typing import Any

from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import BufferLoad, IntImm, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import Allocate, AttrStmt, For, ForKind, LetStmt, Stmt, While, guarded
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import (
    map_children,
    own_variables,
    redirect,
    rewrite,
    statements,
    substitute_stmt,
    written_memory,
)
from tensorsched.transform.flatten import flat_index
from tensorsched.transform.simplify import simplified_if_changed

_MOST_UNROLLED = 16


def _allocations(root: Stmt) -> dict[Var, Allocate]:
    return {stmt.buffer_var: stmt for stmt in statements(root) if type(stmt) is Allocate}


def _without_name(stmt: LetStmt) -> Stmt:
    """A name would hold all that follows it, barriers too, inside one loop over the virtual threads."""
    return stmt if stmt.value.reads else substitute_stmt(stmt.body, {stmt.var: stmt.value})


def _interleave(scope: AttrStmt) -> Stmt:
    if scope.attr_key != "virtual_thread":
        return scope
    thread, count = Var(f"{scope.node.var.name}.s", scope.node.var.dtype), scope.value
    body = rewrite(substitute_stmt(scope.body, {scope.node.var: thread}), {LetStmt: _without_name})
    allocations, varying = _allocations(body), {thread}

    def differs(stmt: Any) -> bool:
        is_one_step = type(stmt) is While or (type(stmt) is For and stmt.kind is ForKind.VECTORIZED)
        return any(
            not own_variables(part).isdisjoint(varying)
            for part in (statements(stmt) if is_one_step else [stmt])
        )

    known = 0
    while known < len(varying):
        known = len(varying)
        for stmt in filter(differs, statements(body, lambda stmt: not differs(stmt))):
            varying |= (written_memory(stmt) & allocations.keys()) - _allocations(stmt).keys()

    def own_part(access: Any) -> BufferLoad | None:
        if access.buffer.data not in varying:
            return None
        size = math.prod(allocations[access.buffer.data].extents, start=const(1, INT64))
        return BufferLoad(access.buffer, [flat_index(access.buffer, access.indices, size * thread)])

    is_short = type(count) is IntImm and count.value <= _MOST_UNROLLED
    kind = ForKind.UNROLLED if is_short else ForKind.SERIAL

    def visit(stmt: Any) -> Task[Stmt]:
        if differs(stmt):
            inner = redirect(stmt, own_part)
            return For(thread, const(0), count, kind, inner, None, {"virtual_thread": True}, span=scope.span)
        stmt = yield from map_children(stmt, visit)
        if type(stmt) is Allocate and stmt.buffer_var in varying:
            return stmt.replace(extents=(math.prod(stmt.extents, start=count.astype(INT64)),))
        return stmt

    return guarded(count > 0, run(visit(body)))  # What is the same in all of them runs once, if any exist.


def interleave_virtual_threads(func: PrimFunc) -> PrimFunc:
    return simplified_if_changed(func, rewrite(func.body, {AttrStmt: _interleave}))
