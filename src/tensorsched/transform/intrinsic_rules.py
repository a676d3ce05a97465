"""Users' own rules for what an intrinsic becomes on a target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorsched.error import TVMError, call_user
from tensorsched.target import Target
from tensorsched.tir.expr import Call, PrimExpr, convert
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.intrinsic import register_op_attr
from tensorsched.tir.traverse import rewrite_expr
from tensorsched.tir.walk import map_expressions

type Rule = Callable[[Call], Any]

_rules: dict[str, dict[str, tuple[int, Rule]]] = {}  # With their levels, by target and then by intrinsic.


def register_intrin_lowering(op_name: str, target: str, *, f: Rule | None = None, level: int = 10) -> Any:
    """Have `build` replace each call of the intrinsic by `f(call)`. Without `f` this is a decorator.

    `target` is a kind such as "cuda", a key such as "gpu", or "default". The rule of the highest level holds,
    and the latest among equals. A rule that returns the call itself leaves it to the back end.
    """
    if f is None:
        return lambda rule: register_intrin_lowering(op_name, target, f=rule, level=level)
    rules = _rules.setdefault(target, {})
    if op_name not in rules or rules[op_name][0] <= level:
        rules[op_name] = level, f
        register_op_attr(op_name, f"{target}.FLowerIntrinsic", f)
    return f


def apply_intrinsic_rules(func: PrimFunc, target: Target) -> PrimFunc:
    rules: dict[str, tuple[int, Rule]] = {}
    for key in ("default", *reversed(target.keys), target.kind.name):  # The most specific comes last.
        rules.update(_rules.get(key, {}))
    if not rules:
        return func

    def lower(node: PrimExpr, in_use: frozenset[str]) -> PrimExpr:
        if type(node) is not Call or node.op.name not in rules or node.op.name in in_use:
            return node
        name, finished = node.op.name, set(map(id, node.operands))
        answer = call_user(rules[name][1], node)
        result = node if answer is None else convert(answer)
        if result.dtype is not node.dtype:
            raise TVMError(f"The rule for {name} turns `{node}`, which is {node.dtype}, into {result.dtype}.")
        # The result may call other intrinsics that have rules, but a rule is not applied to its own result.
        further = functools.partial(lower, in_use=in_use | {name})
        return rewrite_expr(result, further, lambda part: id(part) not in finished)

    first = functools.partial(lower, in_use=frozenset())
    return func.with_body(map_expressions(func.body, lambda expr: rewrite_expr(expr, first)))
