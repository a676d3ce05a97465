"""Fill a buffer one iteration ahead of its use, in two slots that take turns.

Shared memory is filled in two steps: the loads are issued before the iteration's work and wait in registers,
and the stores follow it. So the loads' latency is hidden, and an iteration needs one barrier.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import BufferLoad, IntImm, PrimExpr
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import (
    NOTHING,
    Allocate,
    AttrStmt,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    allocated,
    guarded,
    sequence,
)
from tensorsched.tir.walk import (
    escaping_memory,
    expressions,
    free_variables,
    redirect,
    rewrite,
    statements,
    substitute_stmt,
    written_memory,
)
from tensorsched.transform.barriers import unhindered
from tensorsched.transform.flatten import flat_index
from tensorsched.transform.simplify import simplified_if_changed

_MOST_STAGED = 128  # Elements that wait in the registers of one thread.


def _is_producer(stmt: Any) -> bool:
    return type(stmt) is AttrStmt and stmt.attr_key == "double_buffer_scope"


def _staged(stmt: Any, loops: Sequence[For] = ()) -> tuple[Buffer, Stmt, Stmt] | None:
    """A plain nest around one store, as registers, a nest that fills them and one that empties them."""
    if type(stmt) is BufferStore and stmt.value.dtype is stmt.buffer.dtype:
        shape = [loop.extent for loop in loops]
        if not all(type(extent) is IntImm for extent in shape) or math.prod(map(int, shape)) > _MOST_STAGED:  # type: ignore[arg-type]
            return None
        registers = decl_buffer(
            math.prod(shape), stmt.buffer.dtype, f"{stmt.buffer.name}.next", scope="local"
        )
        place = [flat_index(decl_buffer(shape), [loop.loop_var - loop.min for loop in loops])]
        return registers, BufferStore(registers, stmt.value, place), stmt.replace(value=registers[place])
    if type(stmt) is For:
        stmt, loops = stmt.replace(kind=stmt.kind or ForKind.UNROLLED), [*loops, stmt]
    elif type(stmt) is not IfThenElse or stmt.else_case is not None:
        return None
    parts = _staged(stmt.children[0], loops)
    return parts and (parts[0], stmt.with_children([parts[1]]), stmt.with_children([parts[2]]))


def _can_run_ahead(producer: AttrStmt, allocation: Allocate | None, loop: For) -> bool:
    if allocation is None or allocation.constant_bytes is None or producer.node in escaping_memory(loop):
        return False
    # An inner loop that was pipelined has left copies of its producers, which fill the buffer differently.
    if sum(_is_producer(stmt) and stmt.node is producer.node for stmt in statements(loop)) > 1:  # type: ignore[attr-defined]
        return False
    used = set(free_variables(producer.body))
    return used & written_memory(loop) == {producer.node}


def _pipelined(loop: For) -> Stmt:
    level = list(statements(loop.body, lambda stmt: type(stmt) in (SeqStmt, Allocate)))
    producers: list[Any] = list(filter(_is_producer, level))
    if not producers or loop.kind not in (ForKind.SERIAL, ForKind.UNROLLED):
        return loop
    allocations = {stmt.buffer_var: stmt for stmt in level if type(stmt) is Allocate}
    # Where it cannot, the request is only a hint.
    chosen = {
        each.node: each.body for each in producers if _can_run_ahead(each, allocations.get(each.node), loop)
    }
    sizes = {data: math.prod(map(int, allocations[data].extents)) for data in chosen}  # type: ignore[arg-type]

    def in_slot(stmt: Stmt, step: PrimExpr) -> Stmt:
        def move(access: Any) -> BufferLoad | None:
            size = sizes.get(access.buffer.data)
            if size is None:
                return None
            return BufferLoad(access.buffer, [flat_index(access.buffer, access.indices, step % 2 * size)])

        return redirect(stmt, move)

    def at(stmt: Stmt, step: PrimExpr) -> Stmt:
        return in_slot(substitute_stmt(stmt, {loop.loop_var: loop.min + step}), step)

    step = loop.loop_var - loop.min
    registers, fetches, commits = [], [], []
    for data, producer in chosen.items():
        is_copy = not any(
            type(node) is BufferLoad and node.buffer.data is data for node in expressions(producer)
        )
        parts = _staged(producer) if is_copy and data.scope.startswith("shared") else None
        if parts:
            registers.append(parts[0])
            fetches.append(parts[1])
        commits.append(unhindered(parts[2]) if parts else producer)

    def without(stmt: Any) -> Stmt:
        if type(stmt) is Allocate:
            return stmt.body if stmt.buffer_var in chosen else stmt
        return stmt if not _is_producer(stmt) else NOTHING if stmt.node in chosen else stmt.body

    def ahead(parts: Sequence[Stmt]) -> Stmt:
        return guarded(step + 1 < loop.extent, at(sequence(parts), step + 1)) if parts else NOTHING

    work = in_slot(rewrite(loop.body, {Allocate: without, AttrStmt: without}), step)
    body = sequence([ahead(fetches), work, ahead(commits)])
    for buffer in registers:
        body = allocated(buffer, body)
    first = guarded(loop.extent > 0, at(sequence(chosen.values()), const(0, loop.loop_var.dtype)))
    result = sequence([first, loop.replace(body=body)])
    for data, size in sizes.items():
        result = allocations[data].replace(extents=(const(2 * size),), body=result)
    return result


def double_buffer(func: PrimFunc) -> PrimFunc:
    if not any(map(_is_producer, statements(func.body))):
        return func
    return simplified_if_changed(func, rewrite(func.body, {For: _pipelined}))
