"""Turn each assertion into a choice between its body and a store of its message's number."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.dtype import INT64
from tensorsched.tir.operators import const, logical_not
from tensorsched.tir.stmt import AssertStmt, BufferStore, IfThenElse, Stmt, is_nothing
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.unit import Function, Unit


def lower_assertions(function: Function, unit: Unit) -> Function:
    status = function.status
    if status is None:
        return function

    def lower(stmt: Any) -> Stmt:
        number = unit.messages.setdefault(str(stmt.message.value), len(unit.messages) + 1)
        failure = BufferStore(status.buffer, const(number, INT64), status.indices)
        return IfThenElse(logical_not(stmt.condition), failure, None if is_nothing(stmt.body) else stmt.body)

    return function._replace(body=rewrite(function.body, {AssertStmt: lower}))
