"""Leave rolled the outer loops of a nest whose unrolling would take a compiler minutes."""

from __future__ import annotations

from tensorsched.tir.expr import IntImm
from tensorsched.tir.stmt import For, ForKind, Stmt
from tensorsched.tir.traverse import Task, run
from tensorsched.transform.machine.unit import Function, Unit

# Copies of statements. A GPU's are of one lane each, and its register tiles are larger.
_MOST_COPIES = {"llvm": 1024, "c": 1024, "cuda": 4096, "opencl": 4096}


def limit_unrolling(function: Function, unit: Unit) -> Function:
    def visit(stmt: Stmt) -> Task[tuple[Stmt, int]]:
        children, copies = [], 0
        for child in stmt.children:
            limited, count = yield visit(child)
            children.append(limited)
            copies += count
        if not children:
            return stmt, 1
        stmt = stmt.with_children(children)
        if type(stmt) is not For or stmt.kind is not ForKind.UNROLLED:
            return stmt, copies
        if type(stmt.extent) is IntImm and 1 < stmt.extent.value <= _MOST_COPIES[function.language] // copies:
            return stmt, copies * stmt.extent.value
        return stmt.replace(kind=ForKind.SERIAL), copies

    return function._replace(body=run(visit(function.body))[0])
