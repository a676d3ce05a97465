"""Loops that become copies of their bodies: the limits on them, and the options that choose them.

An unrolled loop stays a loop with a mark, which the native compiler expands, unless `explicit_unroll` is set.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsched.error import TVMError, located
from tensorsched.limits import MAX_LANES, MAX_UNROLLED
from tensorsched.tir.expr import IntImm
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import AttrStmt, BufferStore, For, ForKind, Stmt, sequence
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import statements, substitute_stmt
from tensorsched.transform.context import PassContext
from tensorsched.transform.simplify import simplified_if_changed

_VERBS = {ForKind.UNROLLED: "unroll", ForKind.VECTORIZED: "vectorize"}
_PRAGMAS = {"pragma_auto_unroll_max_step": "auto_max_step", "pragma_unroll_explicit": "explicit_unroll"}


def _refusal(loop: For, problem: str) -> TVMError:
    stores = [stmt for stmt in statements(loop) if type(stmt) is BufferStore]
    stage = f"Stage {stores[-1].buffer.name}: " if stores else ""
    advice = "Split it by a small constant factor, and do this to the inner loop."
    return TVMError(
        located(f"{stage}cannot {_VERBS[loop.kind]} {loop.loop_var}: {problem}. {advice}", loop.span)
    )


def check_copies(func: PrimFunc) -> PrimFunc:
    """Refuse unrolled and vectorized loops of unknown extent, or past the limits."""
    pending = [(func.body, 1)]
    while pending:
        stmt, copies = pending.pop()
        if type(stmt) is For and stmt.kind in _VERBS:
            if type(stmt.extent) is not IntImm:
                raise _refusal(stmt, f"its extent `{stmt.extent}` is not a constant")
            copies *= stmt.extent.value
            if stmt.kind is ForKind.VECTORIZED and stmt.extent.value > MAX_LANES:
                raise _refusal(stmt, f"it has {stmt.extent} iterations, and the limit is {MAX_LANES} lanes")
            if copies > MAX_UNROLLED:
                raise _refusal(
                    stmt, f"that makes {copies} copies of its body, and the limit is {MAX_UNROLLED}"
                )
        pending += [(child, copies) for child in stmt.children]
    return func


def unroll(func: PrimFunc) -> PrimFunc:
    def visit(stmt: Any, options: Mapping[str, int]) -> Task[tuple[Stmt, float]]:
        """The statement, and how many steps it makes when unrolled; infinitely many if it holds a loop."""
        if type(stmt) is AttrStmt and stmt.attr_key in _PRAGMAS:
            return (yield visit(stmt.body, {**options, _PRAGMAS[stmt.attr_key]: int(stmt.value)}))  # type: ignore[call-overload]
        results = []
        for child in stmt.children:
            results.append((yield visit(child, options)))
        if not results:
            return stmt, 1
        stmt, steps = stmt.with_children([child for child, _ in results]), sum(count for _, count in results)
        if type(stmt) is not For:
            return stmt, steps
        steps *= stmt.extent.value if type(stmt.extent) is IntImm else float("inf")
        if stmt.kind is ForKind.SERIAL and steps <= min(options.get("auto_max_step", 0), MAX_UNROLLED):
            stmt = stmt.replace(kind=ForKind.UNROLLED)
        if stmt.kind is not ForKind.UNROLLED:
            return stmt, float("inf")
        if options.get("explicit_unroll"):
            values = [stmt.min + step for step in range(stmt.extent.value)]
            stmt = sequence(substitute_stmt(stmt.body, {stmt.loop_var: value}) for value in values)
        return stmt, steps

    return simplified_if_changed(
        func, run(visit(func.body, PassContext.current().config.get("tir.UnrollLoop", {})))[0]
    )
