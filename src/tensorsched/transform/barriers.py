"""Put a barrier wherever one thread's access to shared memory must finish before another's begins."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorsched.error import Span, TVMError, located
from tensorsched.tir.axis import THREAD_TAGS
from tensorsched.tir.blocks import atomic_place
from tensorsched.tir.calls import storage_sync
from tensorsched.tir.expr import EQ, BufferLoad, IntImm, PrimExpr, Var, is_call
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import conjuncts, const, if_then_else, logical_not
from tensorsched.tir.stmt import (
    AllReduce,
    AttrStmt,
    BufferStore,
    Evaluate,
    For,
    IfThenElse,
    LetStmt,
    SeqStmt,
    Stmt,
    While,
    guarded,
    is_thread_scope,
    sequence,
)
from tensorsched.tir.traverse import Task, post_order, run, touches_memory
from tensorsched.tir.walk import bound_variable, escaping_memory, map_children, rewrite, statements

UNIFORM = "local.uniform"  # The scope of a value that all threads of a block hold alike.
# Shared memory that tensor cores and the copy engine work on. Whoever allocates it orders its accesses.
SWIZZLED = "shared.swizzled"
_UNHINDERED, _TEAM = "unhindered_writes", "team"


def unhindered(body: Stmt) -> Stmt:
    """Promise that `body` writes no element that another thread has touched since the last barrier."""
    return AttrStmt("shared", _UNHINDERED, const(1), body)


def teams(is_member: PrimExpr, count: int, body: Stmt, others: Stmt) -> Stmt:
    """Whole warps of `count` threads run `body` and wait only for each other. `others` has no barrier."""
    return AttrStmt("threads", _TEAM, const(count), IfThenElse(is_member, body, others))


def is_barrier(stmt: Stmt) -> bool:
    return type(stmt) is Evaluate and is_call(stmt.value, "tir.tvm_storage_sync")


def _of_team(stmt: Any, count: PrimExpr) -> Stmt:
    return Evaluate(stmt.value.with_operands(["team", count])) if is_barrier(stmt) else stmt


def _is_shared(data: Var) -> bool:
    return data.scope.startswith("shared") and data.scope != SWIZZLED


def _shared_loads(stmt: Stmt) -> list[BufferLoad]:
    nodes = post_order(*stmt.expressions, enter=touches_memory)
    return [node for node in nodes if type(node) is BufferLoad and _is_shared(node.buffer.data)]


def may_need_barrier(root: Stmt) -> bool:
    """Whether threads may wait for each other in `root`, so that all must take the same way through it."""
    written: set[Var] = set()
    read: set[Var] = set()
    for stmt in statements(root):
        if is_barrier(stmt) or type(stmt) is AllReduce:
            return True
        if type(stmt) is BufferStore:
            written.add(stmt.buffer.data)
        read.update(load.buffer.data for load in _shared_loads(stmt))
    return bool(read) and not read.isdisjoint(written | escaping_memory(root))


class Access(NamedTuple):
    data: Var
    # Accesses at one place, the same index under the same choice of threads, are taken to be one thread's.
    place: object
    writes: bool
    waits: bool = True
    line: Span | None = None  # Stores from one line are copies or versions of one store.


class Flow(NamedTuple):
    first: frozenset[Access] = frozenset()  # Accesses that no barrier is sure to precede.
    last: frozenset[Access] = frozenset()  # Accesses that no barrier is sure to follow.
    is_sealed: bool = False  # Whether a barrier is sure to be passed.

    def then(self, later: Flow) -> Flow:
        first = self.first if self.is_sealed else self.first | later.first
        return Flow(
            first,
            later.last if later.is_sealed else self.last | later.last,
            self.is_sealed or later.is_sealed,
        )


_BARRIER = Flow(is_sealed=True)


def _clash(earlier: Iterable[Access], later: Iterable[Access]) -> bool:
    return any(
        a.data is b.data
        and a.place != b.place
        and (a.writes or b.writes)
        and (a.line is None or a.line != b.line)
        for b in later
        if b.waits
        for a in earlier
    )


def _barrier() -> Stmt:
    return Evaluate(storage_sync())


def _has_barrier(stmt: Stmt) -> bool:
    return any(map(is_barrier, statements(stmt)))


def _around_barriers(condition: PrimExpr, stmt: Any) -> Task[Stmt]:
    """`stmt` under `condition`, but for its barriers, which every thread must reach."""
    if is_barrier(stmt) or not _has_barrier(stmt):
        return stmt if is_barrier(stmt) else guarded(condition, stmt)
    stmt = yield from map_children(stmt, lambda child: _around_barriers(condition, child))
    if type(stmt) in (LetStmt, IfThenElse) and stmt.expressions[0].reads:
        return stmt.with_expressions(
            [if_then_else(condition, x, const(0, x.dtype)) for x in stmt.expressions]
        )
    return stmt


class Barriers:
    def __init__(self) -> None:
        self.varying: set[Var] = set()  # Variables whose values differ from thread to thread.

    def diverges(self, stmt: Stmt) -> bool:
        variables = [variable for expr in stmt.expressions for variable in expr.variables]
        return any(
            x in self.varying or (x.scope.startswith("local") and x.scope != UNIFORM) for x in variables
        )

    def own_flow(self, stmt: Any, guards: tuple[PrimExpr, ...], waits: bool) -> Flow:
        def place(access: Any) -> object:
            # A bound on the variables of the index leaves it the same thread. Any other guard may pick
            # another.
            index = access.indices[0]
            picks = [
                x
                for x in guards
                if x.variables & self.varying - (set() if type(x) is EQ else index.variables)
            ]
            return id(index), tuple(map(id, picks))

        accesses = [Access(load.buffer.data, place(load), False) for load in _shared_loads(stmt)]
        if type(stmt) is BufferStore and _is_shared(stmt.buffer.data):
            accesses.append(Access(stmt.buffer.data, place(stmt), True, waits, stmt.span))
        elif type(stmt) is Evaluate and not is_call(stmt.value, "tir.tvm_load_matrix_sync"):
            # Nothing is known of what a call does with an address.
            escaping = filter(_is_shared, escaping_memory(stmt))
            accesses += [Access(data, stmt, True) for data in escaping]
        elif (atomic := atomic_place(stmt)) and _is_shared(atomic[0].buffer.data):
            accesses = [each for each in accesses if each.data is not atomic[0].buffer.data]
            accesses.append(Access(atomic[0].buffer.data, stmt, True))
        return Flow(frozenset(accesses), frozenset(accesses))

    def visit(self, stmt: Any, guards: tuple[PrimExpr, ...], waits: bool) -> Task[tuple[Stmt, Flow]]:
        if is_barrier(stmt):
            return stmt, _BARRIER
        if type(stmt) is AttrStmt and stmt.attr_key == _TEAM:
            body, flow = yield self.visit(stmt.body.children[0], guards, waits)
            body = rewrite(body, {Evaluate: lambda each: _of_team(each, stmt.value)})
            return stmt.body.with_children([body, stmt.body.children[1]]), flow
        if type(stmt) is SeqStmt:
            parts, flow = [], Flow()
            for child in stmt.seq:
                child, inner = yield self.visit(child, guards, waits)
                child, flow = _following(flow, child, inner)
                parts.append(child)
            return sequence(parts), flow
        own, diverges, variable = (
            self.own_flow(stmt, guards, waits),
            self.diverges(stmt),
            bound_variable(stmt),
        )
        if variable is not None and (
            diverges or (is_thread_scope(stmt) and stmt.node.thread_tag in THREAD_TAGS)
        ):
            self.varying.add(variable)
        elif variable is not None:  # A reduction's start has the same variables, in loops that may diverge.
            self.varying.discard(variable)
        waits = waits and not (type(stmt) is AttrStmt and stmt.attr_key == _UNHINDERED)
        children, flows = [], []
        for position, child in enumerate(stmt.children):
            chosen = (
                [] if type(stmt) is not IfThenElse else conjuncts(_branch_condition(stmt.condition, position))
            )
            child, flow = yield self.visit(child, (*guards, *chosen), waits)
            if type(stmt) in (For, While) and _clash(flow.last, flow.first | own.first):
                child, flow = sequence([_barrier(), child]), _BARRIER.then(flow)
            child, flow = _following(own, child, flow)
            children.append(child)
            flows.append(flow)
        if not children:
            return stmt, own
        result = stmt.with_children(children)
        may_skip = type(stmt) is While or (type(stmt) is IfThenElse and stmt.else_case is None)
        if may_skip or (type(stmt) is For and not (type(stmt.extent) is IntImm and stmt.extent.value > 0)):
            flows.append(own)
        first, last, is_sealed = zip(*flows, strict=True)
        flow = Flow(frozenset().union(*first), frozenset().union(*last), all(is_sealed))
        if diverges and type(stmt) is IfThenElse and _has_barrier(result):
            result = yield from _converged(result)
        elif diverges and type(stmt) is For and _has_barrier(result):
            message = (
                f"The threads of a block must wait for each other inside the loop {stmt.loop_var}, but it "
                "runs a different number of times in each. Attach the shared stage outside it."
            )
            raise TVMError(located(message, stmt.span))
        return result, flow


def _branch_condition(condition: PrimExpr, position: int) -> PrimExpr:
    return logical_not(condition) if position else condition


def _following(before: Flow, stmt: Stmt, flow: Flow) -> tuple[Stmt, Flow]:
    if _clash(before.last, flow.first):
        return sequence([_barrier(), stmt]), before.then(_BARRIER).then(flow)
    return stmt, before.then(flow)


def _converged(choice: Any) -> Task[Stmt]:
    taken, parts = Var("taken", choice.condition.dtype), []
    for position, branch in enumerate(choice.children):
        parts.append((yield _around_barriers(_branch_condition(taken, position), branch)))
    return LetStmt(taken, choice.condition, sequence(parts))


def insert_barriers(func: PrimFunc) -> PrimFunc:
    def visit(stmt: Stmt) -> Task[Stmt]:
        if not is_thread_scope(stmt):
            return (yield from map_children(stmt, visit))
        return (yield Barriers().visit(stmt, (), True))[0] if may_need_barrier(stmt) else stmt

    return func.with_body(run(visit(func.body)))
