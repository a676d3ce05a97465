"""Division by what is fixed for a whole launch, as a product with a reciprocal that the host works out.

A GPU divides in some thirty dependent instructions. With `r = ceil(2**63 / b)`, `a // b` is `a * r >> 63`
as long as `a * b <= 2**63`, which holds for the magnitudes of any two int32 values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tensorsched.tir.dtype import INT32, INT64, DataType
from tensorsched.tir.expr import FALSE, Call, PrimExpr, Select, Var
from tensorsched.tir.operators import DIVISIONS, cast, const, maximum
from tensorsched.tir.stmt import LetStmt, Stmt
from tensorsched.tir.traverse import post_order, substitute_expr
from tensorsched.tir.walk import bound_variable, expressions, statements
from tensorsched.transform.machine.rewriting import scalar_of
from tensorsched.transform.machine.unit import Reciprocal

_UINT32, _UINT64 = DataType("uint32"), DataType("uint64")
_MOST = 16  # For one kernel, as each is a parameter.


def _reciprocal_of(divisor: PrimExpr) -> PrimExpr:
    wide = cast(divisor, INT64)
    # For a divisor of 1 the sum wraps, to the right bits.
    return const(2**63 - 1, INT64) // maximum(maximum(wide, -wide), 1) + 1


def _suits_host(node: Any) -> bool:
    is_operator = type(node) is not Call or node.op.name.startswith(("tir.bitwise_", "tir.shift_"))
    return is_operator and not node.reads and (node.dtype.is_integer or node.dtype.is_bool)


def find_reciprocals(kernel: Stmt, parameters: Iterable[Var]) -> list[Reciprocal]:
    known: dict[Var, PrimExpr] = {each: each for each in parameters if each.dtype.is_integer}
    if not known:
        return []

    def is_known(value: PrimExpr) -> bool:
        return value.variables <= known.keys() and all(map(_suits_host, post_order(value)))

    # The versions of a loop may give one name different values.
    bindings = defaultdict(list)
    for stmt in statements(kernel):
        bindings[bound_variable(stmt)].append(stmt.value if type(stmt) is LetStmt else None)
    for variable, (first, *others) in bindings.items():
        if variable is not None and first is not None and all(x is first for x in others) and is_known(first):
            known[variable] = substitute_expr(first, known)
    nodes: Any = expressions(kernel)
    operands = (node.b for node in nodes if type(node) in DIVISIONS and node.dtype.scalar is INT32)
    divisors = {id(each): each for each in map(scalar_of, operands) if each.variables and is_known(each)}
    return [
        Reciprocal(each, Var("reciprocal", INT64), _reciprocal_of(substitute_expr(each, known)))
        for each in list(divisors.values())[:_MOST]
    ]


def _negated_if(condition: PrimExpr, value: PrimExpr) -> PrimExpr:
    return value if condition is FALSE else Select(condition, const(0, _UINT32) - value, value)


def divided(a: PrimExpr, b: PrimExpr, reciprocal: Var, least_a: int, least_b: int) -> tuple[Any, Any]:
    """The quotient towards zero, and the remainder. Nothing in them can overflow."""
    top, bottom, factor = cast(a, _UINT32), cast(b, _UINT32), cast(reciprocal, _UINT64)
    is_a_negative, is_b_negative = (
        x < 0 if least < 0 else FALSE for x, least in ((a, least_a), (b, least_b))
    )
    size = cast(_negated_if(is_a_negative, top), _UINT64)
    quotient = cast((factor >> 32) * size + ((factor & 2**32 - 1) * size >> 32) >> 31, _UINT32)
    quotient = _negated_if(is_b_negative, _negated_if(is_a_negative, quotient))
    return cast(quotient, INT32), cast(top - quotient * bottom, INT32)
