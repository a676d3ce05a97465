"""Leave rolled the outer loops of a nest whose unrolling would take a compiler minutes."""

from __future__ import annotations

from tensorsched.tir.expr import IntImm
from tensorsched.tir.stmt import For, ForKind, Stmt
from tensorsched.tir.traverse import Task, run
from tensorsched.transform.machine.unit import Function, Unit

# Copies of statements. A GPU's are of one lane each, and its register tiles are larger.
_MOST_COPIES = {"llvm": 1024, "c": 1024, "cuda": 4096, "opencl": 4096}
# LLVM vectorizes each loop of unknown length, and takes time in proportion to the function for each.
_MOST_LOOPS = 32
_SHORT_LOOP = 32  # Steps that a compiler may unroll unasked.


def limit_unrolling(function: Function, unit: Unit) -> Function:
    def visit(stmt: Stmt) -> Task[tuple[Stmt, int, int]]:
        """It, and its copies of statements and of loops of unknown length."""
        children, copies, loops = [], 0, 0
        for child in stmt.children:
            limited, count, inner = yield visit(child)
            children.append(limited)
            copies, loops = copies + count, loops + inner
        if not children:
            return stmt, 1, 0
        stmt = stmt.with_children(children)
        if type(stmt) is not For:
            return stmt, copies, loops
        steps = stmt.extent.value if type(stmt.extent) is IntImm else None
        if stmt.kind is ForKind.UNROLLED:
            has_room = steps and (function.language != "llvm" or steps * loops <= _MOST_LOOPS)
            if steps and has_room and 1 < steps <= _MOST_COPIES[function.language] // copies:
                return stmt, copies * steps, loops * steps
            stmt = stmt.replace(kind=ForKind.SERIAL)
        return stmt, copies, loops + 1 if steps is None else loops * (steps if steps <= _SHORT_LOOP else 1)

    return function._replace(body=run(visit(function.body))[0])
