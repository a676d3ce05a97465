"""Give statements that users write by hand the guarantees that generated ones have."""

from __future__ import annotations

from typing import Any

from tensorsched.arith.widen import widened
from tensorsched.tir.expr import BufferLoad, PrimExpr, Select, is_call
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.guards import Placement
from tensorsched.tir.operators import all_of, conjuncts, if_then_else, logical_not
from tensorsched.tir.stmt import Allocate, AssertStmt, BufferStore, Stmt
from tensorsched.tir.traverse import rewrite_expr, touches_memory
from tensorsched.tir.walk import map_expressions, redirect, rewrite


def _lazy(node: PrimExpr) -> PrimExpr:
    is_unsafe = type(node) is Select and (node.true_value.reads or node.false_value.reads)
    return if_then_else(*node.operands) if is_unsafe else node


def adopt(body: Stmt) -> Stmt:
    """Indices and sizes cannot wrap, and a `Select` loads only in the branch that it takes."""
    body = redirect(body, lambda access: BufferLoad(access.buffer, list(map(widened, access.indices))))
    body = map_expressions(body, lambda expr: rewrite_expr(expr, _lazy, touches_memory))
    return rewrite(body, {Allocate: lambda stmt: stmt.with_expressions(list(map(widened, stmt.extents)))})


def check_accesses(func: PrimFunc) -> PrimFunc:
    """Make a call fail, rather than stray, when a flat scalar access is outside its buffer."""

    def checked(stmt: Any) -> Stmt:
        placement = Placement(
            stmt.expressions, enter=lambda node: node.reads and not is_call(node, "tir.address_of")
        )
        accesses: list[tuple[BufferLoad | BufferStore, list[PrimExpr]]] = [
            (node, guard.conditions())
            for node in placement.nodes
            if type(node) is BufferLoad
            for guard in placement.guards(node)
        ]
        if type(stmt) is BufferStore:
            accesses.append((stmt, []))
        result = stmt
        for access, guards in reversed(accesses):
            (index,), buffer = access.indices, access.buffer
            condition = all_of(index >= 0, index < buffer.shape[0])
            for needed in reversed([part for guard in guards for part in conjuncts(guard)]):
                condition = if_then_else(logical_not(needed), True, condition)
            if condition.dtype.lanes == 1:
                result = AssertStmt(condition, f"An access to {buffer.name} is out of bounds.", result)  # type: ignore[arg-type]
        return result

    return func.with_body(rewrite(func.body, {Stmt: checked}))
