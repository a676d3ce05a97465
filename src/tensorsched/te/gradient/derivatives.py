"""The chain rule inside one expression: from the adjoint of its value to those of its leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorsched.error import TVMError
from tensorsched.tir import maths
from tensorsched.tir.expr import Add, Call, Cast, Div, Max, Min, Mul, PrimExpr, ProducerLoad, Select, Sub, Var
from tensorsched.tir.guards import Guard, Placement, written_outcomes
from tensorsched.tir.operators import cast, const, if_then_else, logical_not
from tensorsched.tir.traverse import post_order


class Contribution(NamedTuple):
    """`value` adds to the adjoint of `leaf` where all of `conditions` hold. Each may guard the next."""

    leaf: Any
    value: PrimExpr
    conditions: list[PrimExpr]


def only_if(condition: PrimExpr, value: PrimExpr) -> PrimExpr:
    return if_then_else(condition, value, const(0, value.dtype))


def _times(value: PrimExpr, factor: float) -> PrimExpr:
    return value * const(factor, value.dtype)


def _signed_like(x: PrimExpr, value: PrimExpr) -> PrimExpr:
    minus, zero, plus = (const(sign, value.dtype) for sign in (-1, 0, 1))
    return value * Select(x < 0, minus, Select(x > 0, plus, zero))


def _split(condition: PrimExpr, g: PrimExpr) -> list[PrimExpr]:
    zero = const(0, g.dtype)  # `g` is safe to evaluate either way, and `only_if` would branch on a GPU.
    return [Select(condition, g, zero), Select(condition, zero, g)]


def _power(g: PrimExpr, y: PrimExpr, a: PrimExpr, b: PrimExpr) -> list[PrimExpr]:
    # The guards give the limits where the formulas would be 0 * inf.
    return [only_if(b != 0, g * b * maths.power(a, b - 1)), only_if(a != 0, g * y * maths.log(a))]


# Given the adjoint `g` of the value `y`, and the operands: the adjoint of each operand that has one.
_RULES: dict[Any, Callable[..., Sequence[PrimExpr | None]]] = {
    Add: lambda g, y, a, b: [g, g],
    Sub: lambda g, y, a, b: [g, -g],
    Mul: lambda g, y, a, b: [_times(g, 2) * a] if a is b else [g * b, g * a],
    Div: lambda g, y, a, b: [Div(g, b), Div(-g * y, b)],
    Min: lambda g, y, a, b: _split(a <= b, g),
    Max: lambda g, y, a, b: _split(a >= b, g),
    Cast: lambda g, y, x: [cast(g, x.dtype)],
    Select: lambda g, y, condition, a, b: [None, g, g],
    "tir.if_then_else": lambda g, y, condition, a, b: [None, g, g],
    "tir.fma": lambda g, y, a, b, c: [g * b, g * a, g],
    "tir.exp": lambda g, y, x: [g * y],
    "tir.exp2": lambda g, y, x: [_times(g * y, math.log(2))],
    "tir.exp10": lambda g, y, x: [_times(g * y, math.log(10))],
    "tir.log": lambda g, y, x: [g / x],
    "tir.log2": lambda g, y, x: [g / _times(x, math.log(2))],
    "tir.log10": lambda g, y, x: [g / _times(x, math.log(10))],
    "tir.log1p": lambda g, y, x: [g / (1 + x)],
    "tir.sqrt": lambda g, y, x: [g / (2 * y)],
    "tir.rsqrt": lambda g, y, x: [g * y / (-2 * x)],
    "tir.sigmoid": lambda g, y, x: [g * y * (1 - y)],
    "tir.erf": lambda g, y, x: [_times(g * maths.exp(-x * x), 2 / math.sqrt(math.pi))],
    "tir.sin": lambda g, y, x: [g * maths.cos(x)],
    "tir.cos": lambda g, y, x: [-g * maths.sin(x)],
    "tir.tan": lambda g, y, x: [g * (1 + y * y)],
    "tir.sinh": lambda g, y, x: [g * maths.cosh(x)],
    "tir.cosh": lambda g, y, x: [g * maths.sinh(x)],
    "tir.tanh": lambda g, y, x: [g * (1 - y * y)],
    "tir.asin": lambda g, y, x: [g / maths.sqrt((1 - x) * (1 + x))],
    "tir.acos": lambda g, y, x: [-g / maths.sqrt((1 - x) * (1 + x))],
    "tir.atan": lambda g, y, x: [g / (1 + x * x)],
    "tir.asinh": lambda g, y, x: [g / maths.hypot(x, 1)],
    "tir.acosh": lambda g, y, x: [g / (maths.sqrt(x - 1) * maths.sqrt(x + 1))],
    "tir.atanh": lambda g, y, x: [g / ((1 - x) * (1 + x))],
    "tir.fabs": lambda g, y, x: [_signed_like(x, g)],
    **{f"tir.{name}": lambda g, y, x: [] for name in ("floor", "ceil", "trunc", "round", "nearbyint")},
    "tir.pow": _power,
    "tir.fmod": lambda g, y, a, b: [g, -g * maths.trunc(Div(a, b))],
    "tir.atan2": lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)],
    "tir.hypot": lambda g, y, a, b: [g * a / y, g * b / y],
    "tir.copysign": lambda g, y, a, b: [_signed_like(a, g * maths.copysign(1, b))],
    "tir.nextafter": lambda g, y, a, b: [g],
    "tir.ldexp": lambda g, y, x, exponent: [maths.ldexp(g, exponent)],
}


def backpropagate(
    seeds: Iterable[tuple[PrimExpr, PrimExpr]], is_wanted: Callable[[PrimExpr], bool]
) -> list[Contribution]:
    """Given (expression, adjoint) pairs, what they add to each wanted load or variable in the expressions.

    An adjoint is only ever evaluated under the guards of its node, so it reads nothing that the expression
    would not, and a NaN in a branch not taken stays there.
    """
    seeds = list(seeds)
    placement = Placement([root for root, _ in seeds], written_outcomes)
    varying: set[int] = set()
    for node in post_order(*(root for root, _ in seeds)):
        if is_wanted(node) or any(id(operand) in varying for operand in node.operands):
            varying.add(id(node))
    adjoints: dict[tuple[int, Guard], PrimExpr] = {}

    def add(node: PrimExpr, guard: Guard, value: PrimExpr | None) -> None:
        if value is None or not node.dtype.is_float or id(node) not in varying:
            return
        home = placement.home(node, guard)
        for inner in guard.outwards():
            if inner is home:
                break
            value = only_if(inner.condition if inner.holds else logical_not(inner.condition), value)
        adjoints[id(node), home] = adjoints.get((id(node), home), 0) + value

    for root, adjoint in seeds:
        add(root, placement.root, adjoint)
    contributions = []
    for node in reversed(placement.nodes):
        for guard in placement.guards(node):
            if (id(node), guard) not in adjoints:
                continue
            adjoint = adjoints[id(node), guard]
            if not isinstance(node, ProducerLoad | Var):
                inner_guards = placement.operand_guards(node, guard)
                for step in zip(node.operands, inner_guards, _operand_adjoints(node, adjoint), strict=False):
                    add(*step)
            elif is_wanted(node):
                contributions.append(Contribution(node, adjoint, guard.conditions()))
    return contributions[::-1]


def _operand_adjoints(node: PrimExpr, adjoint: PrimExpr) -> Sequence[PrimExpr | None]:
    rule = _RULES.get(node.op.name if type(node) is Call else type(node))
    if rule is None:
        raise TVMError(
            f"`{node}` has no known derivative. Write it with arithmetic and te's maths functions."
        )
    return rule(adjoint, node, *node.operands)
