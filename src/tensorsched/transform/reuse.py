"""Move allocations to the top of their function, parallel task or kernel, and let them share memory.

Two buffers share if one is finished with before the other is first touched.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import BufferLoad, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import (
    Allocate,
    AssertStmt,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    While,
    is_thread_scope,
    sequence,
)
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import (
    bound_variable,
    map_children,
    own_variables,
    redirect,
    statements,
    substitute_stmt,
)
from tensorsched.transform.barriers import SWIZZLED

# Below these sizes a buffer is left alone: on a CPU it may live in registers, and in shared memory the
# barrier that sharing needs costs more than the bytes.
_SMALL_ON_HOST, _SMALL_IN_KERNEL = 4096, 256
_LARGEST_IN_VAIN = 2**26  # More bytes than this are not asked for ahead of a branch that may not be taken.


@dataclass
class _Period:
    start: int
    end: int = 0


@dataclass
class _Lifetime:
    allocation: Allocate
    depth: int  # How many loops are around it.
    uses: list[_Period] = field(default_factory=list)

    @property
    def start(self) -> int:
        return min(use.start for use in self.uses)

    @property
    def end(self) -> int:
        return max(use.end for use in self.uses)


def _is_owner(stmt: Any) -> bool:
    """Whether several threads run the body of `stmt`, each with its own buffers."""
    return is_thread_scope(stmt) or (type(stmt) is For and stmt.kind is ForKind.PARALLEL)


def _lifetimes(root: Stmt, in_kernel: bool) -> tuple[Stmt, list[_Lifetime]]:
    """`root` without the allocations that can move to its top, and when each of those is in use."""
    lifetimes: dict[Var, _Lifetime] = {}
    clock, defined = itertools.count(), set[Var | None]()

    def can_move(stmt: Allocate, is_certain: bool) -> bool:
        if stmt.constant_bytes is not None and stmt.constant_bytes <= _LARGEST_IN_VAIN:
            # Each version of a register tile keeps its own array: one index that varies puts it in memory.
            is_shared = in_kernel and not stmt.buffer_var.scope.startswith("local")
            return is_shared or stmt.constant_bytes > _SMALL_ON_HOST
        return is_certain and not any(each.reads or each.variables & defined for each in stmt.extents)

    def visit(block: Stmt, loops: tuple[_Period, ...], is_ours: bool, is_certain: bool) -> Task[Stmt]:
        # Allocations nest as deep as there are stages. What is left of them is joined just once.
        parts, pending = [], [block]
        while pending:
            stmt = pending.pop()
            if type(stmt) is Allocate and is_ours and can_move(stmt, is_certain):
                lifetimes.setdefault(stmt.buffer_var, _Lifetime(stmt, 0)).depth = len(loops)
                pending.append(stmt.body)
            elif type(stmt) is SeqStmt:
                pending += reversed(stmt.seq)
            else:
                parts.append((yield enter(stmt, loops, is_ours, is_certain)))
        return sequence(parts)

    def enter(stmt: Any, loops: tuple[_Period, ...], is_ours: bool, is_certain: bool) -> Task[Stmt]:
        period = _Period(next(clock))
        if type(stmt) in (For, While) or is_thread_scope(stmt):
            loops = (*loops, period)
        for data in own_variables(stmt) & lifetimes.keys():
            # What is touched in a loop may be wanted again in its next iteration.
            lifetimes[data].uses.append((*loops[lifetimes[data].depth :], period)[0])
        defined.add(bound_variable(stmt))
        is_ours = is_ours and (in_kernel or not _is_owner(stmt))
        is_certain = is_certain and not loops and type(stmt) not in (IfThenElse, AssertStmt)
        stmt = yield from map_children(stmt, lambda child: visit(child, loops, is_ours, is_certain))
        period.end = next(clock)
        return stmt

    body = run(visit(root, (), True, True))
    return body, sorted((each for each in lifetimes.values() if each.uses), key=lambda each: each.start)


def _pool(allocation: Allocate) -> object:
    """A key that is equal for allocations that can share memory."""
    size, scope = allocation.constant_bytes, allocation.buffer_var.scope
    if scope.startswith(("local", "wmma", SWIZZLED)) or (size is not None and size <= _SMALL_IN_KERNEL):
        return allocation.buffer_var
    return allocation.dtype, scope, tuple(map(id, allocation.extents)) if size is None else ()


def _hoisted(root: Stmt, in_kernel: bool) -> Stmt:
    body, lifetimes = _lifetimes(root, in_kernel)
    blocks: list[_Lifetime] = []
    pools: dict[object, list[_Lifetime]] = {}
    renamed: dict[Var, Var] = {}
    for lifetime in lifetimes:
        wanted, start = lifetime.allocation, lifetime.start
        pool = pools.setdefault(_pool(wanted), [])
        free = [block for block in pool if block.uses[0].end < start]
        size = wanted.constant_bytes or 0
        block = min(
            free, key=lambda each: abs((each.allocation.constant_bytes or 0) - size), default=lifetime
        )
        if block is lifetime:
            blocks.append(lifetime)
            pool.append(lifetime)
        else:
            renamed[wanted.buffer_var] = block.allocation.buffer_var
            if size > (block.allocation.constant_bytes or 0):
                block.allocation = block.allocation.replace(extents=wanted.extents)
        block.uses = [_Period(start, lifetime.end)]
    if renamed:
        views: dict[Buffer, Buffer] = {}

        def move(access: Any) -> BufferLoad | None:
            old = access.buffer
            if old.data not in renamed:
                return None
            view = views.setdefault(old, Buffer(renamed[old.data], old.dtype, old.shape, old.name))
            return BufferLoad(view, access.indices)

        body = substitute_stmt(redirect(body, move), renamed)
    for block in reversed(blocks):
        body = block.allocation.replace(body=body)
    return body


def reuse_storage(func: PrimFunc) -> PrimFunc:
    def top(stmt: Any, in_kernel: bool) -> Task[Stmt]:
        # A size may make sense only once the checks on the arguments have passed.
        if is_thread_scope(stmt) if in_kernel else type(stmt) is AssertStmt:
            return stmt.replace(body=(yield top(stmt.body, in_kernel)))
        return _hoisted(stmt if in_kernel else (yield visit(stmt)), in_kernel)

    def visit(stmt: Any) -> Task[Stmt]:
        if _is_owner(stmt):
            return stmt.replace(body=(yield top(stmt.body, is_thread_scope(stmt))))
        return (yield from map_children(stmt, visit))

    has_any = any(type(stmt) is Allocate for stmt in statements(func.body))
    return func.with_body(run(top(func.body, False))) if has_any else func
