"""Keep NVRTC from looking into a remainder of a loop's counter.

Where it knows that `x` is small, it works out `(x + 5) % 6 * 7` in 8 bits. It may then move the constant
part out of those, so that the rest wraps.
"""

from __future__ import annotations

from typing import Any

from tensorsched.tir.dtype import INT32
from tensorsched.tir.expr import Call, IntImm, Mod, PrimExpr, Var
from tensorsched.tir.stmt import For, ForKind, LetStmt
from tensorsched.tir.traverse import rebuilt
from tensorsched.tir.walk import statements
from tensorsched.transform.machine.rewriting import recast, rewrite_nodes
from tensorsched.transform.machine.unit import Function, Unit


def conceal_remainders(function: Function, unit: Unit) -> Function:
    counters = set[Var]()  # Those of rolled loops, and the names for what is worked out from them.
    for stmt in statements(function.body):
        if type(stmt) is For and stmt.kind is not ForKind.UNROLLED:
            counters.add(stmt.loop_var)
        elif type(stmt) is LetStmt and stmt.value.variables & counters:
            counters.add(stmt.var)

    def conceal(node: Any, operands: list[PrimExpr]) -> PrimExpr:
        result = rebuilt(node, operands)
        is_narrow = type(node) is Mod and type(node.b) is IntImm and 0 < node.b.value < 2**16
        if is_narrow and node.variables & counters:
            return recast(Call(INT32, "tir.concealed", [recast(result, INT32)]), node.dtype)
        return result

    return rewrite_nodes(function, conceal)
