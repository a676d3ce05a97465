"""Traversals of statements. An unchanged statement comes back as itself, and depth costs no Python stack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorsched.tir.expr import BufferLoad, Call, PrimExpr, Var
from tensorsched.tir.intrinsic import Op
from tensorsched.tir.stmt import Allocate, AllReduce, AttrStmt, BufferRealize, BufferStore, For, LetStmt, Stmt
from tensorsched.tir.traverse import Task, post_order, rewrite_expr, run, substitute_expr, touches_memory


def statements(root: Stmt, enter: Callable[[Stmt], Any] | None = None) -> Iterator[Stmt]:
    """Every statement in program order, parents first, without the children of one that `enter` rejects."""
    stack = [root]
    while stack:
        stmt = stack.pop()
        yield stmt
        if enter is None or enter(stmt):
            stack.extend(reversed(stmt.children))


def expressions(root: Stmt, enter: Callable[[PrimExpr], Any] | None = None) -> Iterator[PrimExpr]:
    """Every distinct expression node in `root`."""
    return post_order(*(expr for stmt in statements(root) for expr in stmt.expressions), enter=enter)


def map_children(stmt: Stmt, visit: Callable[[Stmt], Task[Stmt]]) -> Task[Stmt]:
    """For recursive generators: `stmt` with each child replaced by what `visit` makes of it."""
    children = []
    for child in stmt.children:
        children.append((yield visit(child)))
    return stmt.with_children(children) if children else stmt


def rewrite(root: Stmt, rules: Mapping[type, Callable[[Any], Stmt]]) -> Stmt:
    """Apply to each statement the rule for its class, or else the one for `Stmt`, children first."""
    default = rules.get(Stmt)

    def visit(stmt: Stmt) -> Task[Stmt]:
        stmt = yield from map_children(stmt, visit)
        rule = rules.get(type(stmt), default)
        return stmt if rule is None else rule(stmt)

    return run(visit(root))


def map_expressions(root: Stmt, function: Callable[[PrimExpr], PrimExpr]) -> Stmt:
    """Replace each whole expression of each statement."""
    return rewrite(root, {Stmt: lambda stmt: stmt.with_expressions([function(e) for e in stmt.expressions])})


def substitute_stmt(root: Stmt, values: Mapping[Var, PrimExpr]) -> Stmt:
    return map_expressions(root, lambda expr: substitute_expr(expr, values))


def redirect(root: Stmt, move: Callable[[Any], BufferLoad | None]) -> Stmt:
    """Send loads and stores elsewhere. `move` takes either and gives the new place as a load, or None."""

    def load(node: PrimExpr) -> PrimExpr:
        place = move(node) if type(node) is BufferLoad else None
        return (
            node
            if place is None
            else BufferLoad(place.buffer, place.indices, getattr(node, "predicate", None))
        )

    def visit(stmt: Stmt) -> Stmt:
        stmt = stmt.with_expressions([rewrite_expr(expr, load, touches_memory) for expr in stmt.expressions])
        place = move(stmt) if type(stmt) is BufferStore else None
        return stmt if place is None else stmt.replace(buffer=place.buffer, indices=place.indices)

    return rewrite(root, {Stmt: visit})


def bound_variable(stmt: Stmt) -> Var | None:
    """The variable that `stmt` defines for its body."""
    if type(stmt) is For:
        return stmt.loop_var
    if type(stmt) is LetStmt:
        return stmt.var
    if type(stmt) is Allocate:
        return stmt.buffer_var
    if type(stmt) is BufferRealize:
        return stmt.buffer.data
    if type(stmt) is AttrStmt and stmt.attr_key in ("thread_extent", "virtual_thread"):
        return stmt.node.var
    return None


def own_variables(stmt: Stmt) -> set[Var]:
    """The variables that `stmt` itself mentions, leaving its children aside."""
    found = {stmt.buffer.data} if type(stmt) is BufferStore else set()
    return found.union(*(expr.variables for expr in stmt.expressions))


def free_variables(root: Stmt) -> list[Var]:
    """The variables that `root` uses without defining them, in order of first use."""
    used: dict[Var, None] = {}
    defined = set()
    for stmt in statements(root):
        defined.add(bound_variable(stmt))
        if type(stmt) is BufferStore:
            used[stmt.buffer.data] = None
        for node in post_order(*stmt.expressions, enter=lambda node: not node.variables <= used.keys()):
            variable = node.buffer.data if type(node) is BufferLoad else node
            if isinstance(variable, Var) and any(variable in expr.variables for expr in stmt.expressions):
                used[variable] = None
    return [variable for variable in used if variable not in defined]


def written_memory(root: Stmt) -> set[Var]:
    """The data variables that `root` may write through: by a store, or by handing out an address."""
    written = set()
    for stmt in statements(root):
        if type(stmt) is BufferStore:
            written.add(stmt.buffer.data)
        elif type(stmt) is AllReduce:
            written.update(value.buffer.data for value in stmt.values if type(value) is BufferLoad)
    return written | escaping_memory(root)


def escaping_memory(root: Stmt) -> set[Var]:
    """The data variables whose address `root` hands to a call, other than a prefetch."""
    escaping = set()
    for node in expressions(root, lambda node: node.reads and getattr(node, "op", None) is not _PREFETCH):
        if type(node) is Call:
            for argument in node.args:
                if isinstance(argument, Var) and argument.dtype.kind == "handle":
                    escaping.add(argument)
                elif type(argument) is BufferLoad and node.op.name == "tir.address_of":
                    escaping.add(argument.buffer.data)
    return escaping


_PREFETCH = Op.get("tir.prefetch")
