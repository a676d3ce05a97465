"""Work out before a loop the integer divisions that it does not change, one for each register.

A GPU divides in some thirty instructions, and its compiler moves none out from under a mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.tir.blocks import store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import BufferLoad, Div, Mod, PrimExpr
from tensorsched.tir.stmt import For, ForKind, IfThenElse, Stmt, allocated, sequence
from tensorsched.tir.traverse import Task, rewrite_expr, run
from tensorsched.tir.walk import bound_variable, map_children, rewrite, statements

_MOST_REGISTERS = 16  # For one division.


def _hoisted(loop: For) -> Stmt:
    if loop.kind is not ForKind.SERIAL:
        return loop
    inner = set(map(bound_variable, statements(loop)))
    places: dict[int, BufferLoad] = {}
    fills: list[tuple[Buffer, Stmt]] = []

    def place(node: PrimExpr, unrolled: Sequence[For]) -> PrimExpr:
        if (
            type(node) not in (Div, Mod)
            or node.reads
            or not node.dtype.is_integer
            or not node.operands[1].variables
        ):
            return node
        own = [each for each in unrolled if each.loop_var in node.variables]
        buffer = decl_buffer([each.extent for each in own], node.dtype, "quotient", scope="local")
        is_fixed = (node.variables - {each.loop_var for each in own}).isdisjoint(inner)
        if not is_fixed or math.prod(map(int, buffer.shape)) > _MOST_REGISTERS:  # type: ignore[arg-type]
            return node
        if id(node) not in places:
            places[id(node)] = BufferLoad(buffer, [each.loop_var for each in own])
            fill: Stmt = store_to(places[id(node)], node)
            for each in own:
                fill = each.replace(body=fill)
            fills.append((buffer, fill))
        return places[id(node)]

    def visit(stmt: Any, unrolled: Sequence[For]) -> Task[Stmt]:
        if own := stmt.expressions:
            stmt = stmt.with_expressions([rewrite_expr(x, lambda node: place(node, unrolled)) for x in own])
        around = [*unrolled, stmt] if type(stmt) is For and stmt.kind is ForKind.UNROLLED else unrolled
        if type(stmt) is IfThenElse:  # The other branch is the rare way, which must not delay the usual one.
            return stmt.replace(then_case=(yield visit(stmt.then_case, around)))
        return (yield from map_children(stmt, lambda child: visit(child, around)))

    body = loop.replace(body=run(visit(loop.body, [])))
    result = sequence([*(fill for _, fill in fills), body])
    for buffer, _ in fills:
        result = allocated(buffer, result)
    return result


def hoist_divisions(body: Stmt) -> Stmt:
    return rewrite(body, {For: _hoisted})
