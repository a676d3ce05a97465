"""`Facts`: what holds at one point of a program, and the questions that passes ask of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from tensorsched.arith import rules
from tensorsched.arith.form import ONE, ZERO, Compound, Form, factors_of
from tensorsched.arith.simplify import Simplifier, differences
from tensorsched.limits import MAX_ELEMENTS
from tensorsched.tir.expr import EQ, FALSE, NE, TRUE, And, Comparison, Not, Or, PrimExpr, Var, is_call
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import AssertStmt, For, IfThenElse, LetStmt, Stmt
from tensorsched.tir.traverse import Task, run, substitute_expr
from tensorsched.tir.walk import bound_variable


class Facts(Simplifier):
    @classmethod
    def of_sizes(cls, extents: Iterable[PrimExpr]) -> Self:
        """What follows from each of `extents` being the length of an axis."""
        facts = cls()
        for extent in sorted(extents, key=lambda extent: len(extent.operands)):
            if extent.variables and not extent.reads:
                form = facts.unbounded(extent)
                facts._learn(form)
                if form.atom is extent:
                    facts._learn(-form + MAX_ELEMENTS)
        return facts._extended()

    @classmethod
    def of(cls, func: PrimFunc) -> Self:
        """What holds on entry to `func`."""
        return cls.of_sizes(
            dict.fromkeys(extent for buffer in func.buffer_map.values() for extent in buffer.shape)
        )

    def inside(self, stmt: Stmt) -> Sequence[Self]:
        """The facts for each child of `stmt`. Nothing is kept about memory, which the child may change."""
        if type(stmt) is IfThenElse:
            return [
                self.assuming(stmt.condition, holds, False) for holds in (True, False)[: len(stmt.children)]
            ]
        if type(stmt) is AssertStmt:
            return [self.assuming(stmt.condition, True, False)]
        variable = bound_variable(stmt)
        if variable is None or not variable.dtype.is_integer or variable.dtype.lanes > 1:
            return [self] * len(stmt.children)
        if type(stmt) is LetStmt:
            return [self._ranging(variable, self.exact(stmt.value), ONE)]
        if type(stmt) is For:
            return [self._ranging(variable, self.form(stmt.min), self.form(stmt.extent))]
        return [self._ranging(variable, ZERO, self.form(stmt.expressions[0]))]

    def within(self, extents: Mapping[Var, int]) -> Self:
        """The facts inside loops that count from 0."""
        facts = self
        for variable, extent in extents.items():
            facts = facts.with_variable(variable, ZERO, Form.of(extent))
        return facts

    def map_children(self, stmt: Stmt, visit: Callable[[Stmt, Self], Task[Stmt]]) -> Task[Stmt]:
        """`walk.map_children`, where `visit` is also told what holds at the child."""
        children = []
        for child, inner in zip(stmt.children, self.inside(stmt), strict=True):
            children.append((yield visit(child, inner)))
        return stmt.with_children(children) if children else stmt

    def rewrite(self, root: Stmt, rule: Callable[[Any, Self], Stmt]) -> Stmt:
        """Apply `rule(statement, what holds at it)` to every statement, children first."""

        def visit(stmt: Stmt, facts: Self) -> Task[Stmt]:
            return rule((yield from facts.map_children(stmt, visit)), facts)

        return run(visit(root, self))

    def _ranging(self, variable: Var, first: Form, extent: Form) -> Self:
        if any(leaf.reads for form in (first, extent) for leaf in form.leaves()):
            low, high = self.bounds_of(first)[0], self.bounds_of(first + extent)[1]
            first, extent = Form.of(low), Form.of(high - low)
        return self.with_variable(variable, first, extent)

    def assuming(self, condition: PrimExpr, holds: bool = True, trust_memory: bool = True) -> Self:
        """These facts, and that `condition` came out as `holds`."""
        forms: list[Form] = []
        pending: list[tuple[Any, bool]] = [(condition, holds)]
        while pending:
            part, holds = pending.pop()
            if type(part) is Not or is_call(part, "tir.likely"):
                pending.append((part.operands[0], holds != (type(part) is Not)))
            elif type(part) is (And if holds else Or):
                pending += [(part.b, holds), (part.a, holds)]
            elif is_call(part, "tir.if_then_else") and part.args[1 + holds] is (FALSE if holds else TRUE):
                pending += [(part.args[2 - holds], holds), (part.args[0], holds)]  # A lazy `and` or `or`.
            elif isinstance(part, Comparison) and (trust_memory or not part.reads):
                forms += self._implied(part, holds)
        return self.with_nonnegative(*forms) if forms else self

    def _implied(self, comparison: Comparison, holds: bool) -> list[Form]:
        forms = differences(self, comparison)
        if type(comparison) not in (EQ, NE):
            return forms if holds else [-form - 1 for form in forms]
        if holds == (type(comparison) is EQ):
            return forms
        return [form - 1 for form in forms if self.nonnegative(form)]  # Unequal, and not below.

    def proves(self, condition: PrimExpr) -> bool:
        return self.simplify(condition) is TRUE

    def substitute(self, form: Form, values: Mapping[Var, Form]) -> Form:
        """`form` with variables replaced, and simplified for what they have become."""
        if form.variables.isdisjoint(values):
            return form
        result = Form.of(form.constant)
        for atom, coefficient in form.terms.items():
            term = None
            for factor in factors_of(atom):
                value = self._substitute_atom(factor, values)
                term = value if term is None else term * value
            result = result.plus(term or ZERO, coefficient)
        return result

    def _substitute_atom(self, atom: Any, values: Mapping[Var, Form]) -> Form:
        if atom in values:
            return values[atom]
        if atom.variables.isdisjoint(values):
            return Form.of(atom)
        if type(atom) is Compound:
            return rules.RULES[atom.kind](
                self, self.substitute(atom.a, values), self.substitute(atom.b, values)
            )
        replacements = {
            variable: self.expr(values[variable]) for variable in atom.variables if variable in values
        }
        return self.exact(self.simplify(substitute_expr(atom, replacements)))

    def floordiv(self, a: Form, b: Form | int) -> Form:
        return rules.floordiv(self, a, Form.of(b) if isinstance(b, int) else b)

    def floormod(self, a: Form, b: Form | int) -> Form:
        return rules.floormod(self, a, Form.of(b) if isinstance(b, int) else b)

    def ceildiv(self, a: Form, b: Form | int) -> Form:
        return self.floordiv(a + b - 1, b)

    def minimum(self, a: Form, b: Form) -> Form:
        return rules.minimum(self, a, b)

    def maximum(self, a: Form, b: Form) -> Form:
        return rules.maximum(self, a, b)

    def recombined(self, form: Form) -> Form:
        return rules.recombine(self, form)
