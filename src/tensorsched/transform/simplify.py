"""Simplify every expression by what holds around it, and drop the statements that then do nothing."""

from __future__ import annotations

from typing import Any

from tensorsched.arith import Facts
from tensorsched.tir.expr import TRUE, IntImm
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import is_const, logical_not
from tensorsched.tir.stmt import (
    NOTHING,
    Allocate,
    AssertStmt,
    AttrStmt,
    BufferStore,
    For,
    IfThenElse,
    LetStmt,
    Stmt,
    is_nothing,
    is_thread_scope,
)
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import substitute_stmt


def _own_expressions(stmt: Any, facts: Facts) -> Any:
    kind = type(stmt)
    if kind is BufferStore:
        mask = None if stmt.predicate is None else facts.simplify(stmt.predicate)
        stmt = stmt.replace(predicate=None if is_const(mask, True) else mask)
        masks = [] if stmt.predicate is None else [stmt.predicate]
        return stmt.with_expressions([facts.simplify(stmt.value), *map(facts.index, stmt.indices), *masks])
    if kind is For:
        return stmt.with_expressions([facts.index(bound, stmt.loop_var.dtype) for bound in stmt.expressions])
    simplify = facts.index if kind is Allocate or is_thread_scope(stmt) else facts.simplify
    return stmt.with_expressions(list(map(simplify, stmt.expressions))) if stmt.expressions else stmt


def _unless_idle(stmt: Any) -> Stmt:
    if type(stmt) is IfThenElse:
        if is_nothing(stmt.then_case) and stmt.else_case is not None and not is_nothing(stmt.else_case):
            return IfThenElse(logical_not(stmt.condition), stmt.else_case, span=stmt.span)
        if is_nothing(stmt.else_case):
            return NOTHING if is_nothing(stmt.then_case) else stmt.replace(else_case=None)
    elif type(stmt) in (For, Allocate, AttrStmt) or (type(stmt) is LetStmt and not stmt.value.reads):
        return NOTHING if is_nothing(stmt.body) else stmt
    return stmt


def simplify_stmt(root: Stmt, facts: Facts) -> Stmt:
    def visit(stmt: Any, facts: Facts) -> Task[Stmt]:
        stmt = _own_expressions(stmt, facts)
        kind = type(stmt)
        if kind is IfThenElse and type(stmt.condition) is IntImm:
            return (
                yield visit(stmt.then_case if stmt.condition is TRUE else stmt.else_case or NOTHING, facts)
            )
        if kind is AssertStmt and stmt.condition is TRUE:
            return (yield visit(stmt.body, facts))
        if kind is For and is_const(stmt.extent, 1) and not stmt.min.reads:
            return (yield visit(substitute_stmt(stmt.body, {stmt.loop_var: stmt.min}), facts))
        if kind is For and facts.bounds(stmt.extent)[1] <= 0:
            return NOTHING
        return _unless_idle((yield from facts.map_children(stmt, visit))) if stmt.children else stmt

    return run(visit(root, facts))


def simplify(func: PrimFunc) -> PrimFunc:
    return func.with_body(simplify_stmt(func.body, Facts.of(func)))


def simplified_if_changed(func: PrimFunc, body: Stmt) -> PrimFunc:
    """For a pass that leaves its arithmetic raw, and often has nothing to do."""
    return func if body is func.body else simplify(func.with_body(body))
