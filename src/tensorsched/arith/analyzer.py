"""TVM's `arith.Analyzer`, for users' passes: `Facts` that change in place."""

from __future__ import annotations

from typing import Any

from tensorsched.arith.facts import Facts
from tensorsched.arith.form import ONE
from tensorsched.tir.axis import Range
from tensorsched.tir.expr import PrimExpr, Var, convert


class Analyzer:
    """Answers that hold for every value of the variables, with integers that wrap."""

    def __init__(self) -> None:
        self._facts = Facts()

    def bind(self, var: Var, expr: Any) -> None:
        """Say that `var` has a value, or lies in a Range."""
        facts = self._facts
        if isinstance(expr, Range):
            self._facts = facts.with_variable(var, facts.exact(expr.min), facts.exact(expr.extent))
        else:
            self._facts = facts.with_variable(var, facts.exact(convert(expr)), ONE)

    def simplify(self, expr: Any) -> PrimExpr:
        return self._facts.simplify(convert(expr))

    rewrite_simplify = canonical_simplify = simplify

    def can_prove(self, expr: Any) -> bool:
        return self._facts.proves(convert(expr))

    def can_prove_equal(self, lhs: Any, rhs: Any) -> bool:
        return self.can_prove(convert(lhs).equal(rhs))
