"""Turning a scatter into a gather: which points of a stage read a given element?

The answer is the solution of `index(axes) == element`. Each step below trades an unknown for a formula and
keeps the solutions one to one. The unknowns left over are summed over, and the equations left over mask the
sum, so giving up early costs time but is never wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.arith.form import Compound, factors_of
from tensorsched.tir.axis import IterVar, Range
from tensorsched.tir.expr import EQ, TRUE, FloorDiv, FloorMod, PrimExpr, Var
from tensorsched.tir.operators import all_of, conjuncts, const, if_then_else
from tensorsched.tir.traverse import substitute_expr


class Readers(NamedTuple):
    """For each point of `free` at which `condition` holds, `values` gives the axes of one reader."""

    free: list[IterVar]
    condition: PrimExpr
    values: dict[Var, PrimExpr]


def readers(
    axes: Sequence[IterVar],
    indices: Sequence[PrimExpr],
    guards: Sequence[PrimExpr],
    element: Sequence[IterVar],
) -> Readers:
    """The points of `axes` at which `guards` hold and `indices` equal the axes `element`."""
    outside = Facts()
    for axis in element:
        outside = outside.with_variable(axis.var, ZERO, outside.unbounded(axis.dom.extent))
    system = _System(outside, axes)
    masks = []
    for index, axis in zip(indices, element, strict=True):
        # A load may be safe only under the guards, which cannot be tested until the axes are known.
        if index.reads:
            masks.append(index.equal(axis.var))
        else:
            system.equate(system.form(index) - Form.of(axis.var))
    system.solve()
    return system.solution([*guards, *masks])


class _Linear(NamedTuple):
    """`sum(slope * unknown) + rest`, where the sign of each slope is known."""

    slopes: dict[Var, Form]
    rest: Form


class _System:
    """Equations `form == 0`. Most unknowns run from 0 to an extent; the ragged ones have ranges that vary."""

    def __init__(self, outside: Facts, axes: Sequence[IterVar]) -> None:
        self.outside = self.facts = outside
        self.extents: dict[Var, Form] = {}
        self.ragged: dict[Var, Range] = {}
        self.solved: dict[Var, Form] = {}
        self.equations: list[Form] = []
        self.digits: dict[tuple[Form, Form], tuple[Form, Form]] = {}
        self.axes: dict[Var, Form] = {}
        for axis in axes:
            bounds = (axis.dom.min, axis.dom.extent)
            if any(bound.reads or not bound.variables.isdisjoint(self.axes) for bound in bounds):
                unknown = Var(axis.var.name, axis.dtype)
                self.ragged[unknown] = axis.dom
                self.axes[axis.var] = Form.of(unknown)
            else:
                first, extent = map(outside.unbounded, bounds)
                self.axes[axis.var] = first + self._unknown(axis.var.name, extent)

    def _unknown(self, name: str, extent: Form) -> Form:
        if extent == ONE:
            return ZERO
        unknown = Var(name, self.facts.dtype_for(extent))
        self.extents[unknown] = extent
        self.facts = self.facts.with_variable(unknown, ZERO, extent)
        return Form.of(unknown)

    def form(self, index: PrimExpr) -> Form:
        return self.facts.substitute(self.facts.unbounded(index), self.axes)

    def _unknowns_in(self, form: Form) -> list[Var]:
        return [unknown for unknown in (*self.extents, *self.ragged) if unknown in form.variables]

    def _linear(self, form: Form) -> _Linear | None:
        slopes = {}
        for unknown in self._unknowns_in(form):
            slope, form = form.slope(unknown)
            if self._unknowns_in(slope) or not (self._is_positive(slope) or self._is_positive(-slope)):
                return None
            slopes[unknown] = slope
        return None if self._unknowns_in(form) else _Linear(slopes, form)

    def _is_positive(self, form: Form) -> bool:
        return self.facts.nonnegative(form - 1)

    def _span(self, slopes: dict[Var, Form]) -> tuple[Form, Form]:
        """The least and the greatest value of a sum of unknowns, none of them ragged."""
        ends = [ZERO, ZERO]
        for unknown, slope in slopes.items():
            ends[self._is_positive(slope)] += slope * (self.extents[unknown] - 1)
        return ends[0], ends[1]

    def equate(self, form: Form) -> None:
        self.equations.append(self._without_divisions(form))

    def _without_divisions(self, form: Form) -> Form:
        """`a // b` and `a % b` become unknowns `q` and `r`, with `a == q * b + r` and `0 <= r < b`."""
        result = Form.of(form.constant)
        for term, coefficient in form.terms.items():
            product = ONE
            for atom in factors_of(term):
                digits = None
                if type(atom) is Compound and atom.kind in (FloorDiv, FloorMod) and self._unknowns_in(atom.a):
                    digits = self._digits(self._without_divisions(atom.a), atom.b)
                product *= Form.of(atom) if digits is None else digits[atom.kind is FloorMod]  # type: ignore[union-attr]
            result = result.plus(product, coefficient)
        return result

    def _digits(self, a: Form, b: Form) -> tuple[Form, Form] | None:
        if (a, b) not in self.digits:
            linear = self._linear(a)
            if linear is None or self.ragged.keys() & a.variables:
                return None
            if self._unknowns_in(b) or not self._is_positive(b):
                return None
            low, high = (self.facts.floordiv(end + linear.rest, b) for end in self._span(linear.slopes))
            quotient, remainder = low + self._unknown("q", high - low + 1), self._unknown("r", b)
            self.equations.append(a - quotient * b - remainder)
            self.digits[a, b] = (quotient, remainder)
        return self.digits[a, b]

    def _eliminate(self, unknown: Var, value: Form) -> None:
        value_of = {unknown: value}
        self.solved = {
            each: self.facts.substitute(old, value_of) for each, old in self.solved.items()
        } | value_of
        self.equations = [self.facts.substitute(equation, value_of) for equation in self.equations]

    def _pivots(self) -> Iterator[tuple[int, Var, Form, _Linear]]:
        """Each way to write an equation as `slope * unknown + others == 0`, with a positive slope."""
        for position, equation in enumerate(self.equations):
            linear = self._linear(equation)
            if linear is None:
                continue
            # No axis may come to depend on a later ragged one, whose range might depend on it in turn.
            ragged = [unknown for unknown in linear.slopes if unknown in self.ragged]
            for unknown in ragged[-1:] or linear.slopes:
                sign = 1 if self._is_positive(linear.slopes[unknown]) else -1
                others = {each: slope * sign for each, slope in linear.slopes.items() if each is not unknown}
                yield position, unknown, linear.slopes[unknown] * sign, _Linear(others, linear.rest * sign)

    def solve(self) -> None:
        while pivots := list(self._pivots()):
            if not any(self._take_leading_digit(*pivot) for pivot in pivots):
                self._divide_out(*max(pivots, key=lambda pivot: self._gain(*pivot[1:3])))

    def _gain(self, unknown: Var, slope: Form) -> tuple[float, bool]:
        """Solving for the longest axis leaves the shortest sum."""
        extent = self.extents[unknown].value if unknown in self.extents else None
        return math.inf if extent is None else extent, slope == ONE

    def _take_leading_digit(self, position: int, unknown: Var, slope: Form, others: _Linear) -> bool:
        """If the other unknowns together vary by less than `slope`, division tells `unknown` from them."""
        if self.ragged.keys() & others.slopes.keys():
            return False
        low, high = self._span(others.slopes)
        if not self._is_positive(slope - (high - low)):
            return False
        target = -others.rest - low
        self.equations[position] = _total(others.slopes) - low - self.facts.floormod(target, slope)
        self._eliminate(unknown, self.facts.floordiv(target, slope))
        return True

    def _divide_out(self, position: int, unknown: Var, slope: Form, others: _Linear) -> None:
        target = -others.rest - _total(others.slopes)
        if slope != ONE and list(others.slopes.values()) in ([ONE], [-ONE]):
            ((window, sign),) = others.slopes.items()
            if window in self.extents:
                # A strided window: only every slope-th of its places can fall on this element.
                step = self._unknown(window.name, self.facts.ceildiv(self.extents[window], slope))
                self._eliminate(window, self.facts.floormod(-others.rest * sign, slope) + step * slope)
                target = self.facts.substitute(target, self.solved)
        self.equations[position] = self.facts.floormod(target, slope)
        self._eliminate(unknown, self.facts.floordiv(target, slope))

    def solution(self, guards: Sequence[PrimExpr]) -> Readers:
        # Only now is nothing assumed of the solved unknowns: their ranges are what must be tested.
        facts, free, conditions = self.outside, [], []

        def require(condition: PrimExpr) -> None:
            nonlocal facts
            for part in conjuncts(condition):
                if (part := facts.simplify(part)) is not TRUE:
                    conditions.append(part)
                    facts = facts.assuming(part)

        for unknown, extent in self.extents.items():
            if unknown not in self.solved:
                free.append(IterVar(Range(self.outside.expr(extent)), unknown, IterVar.CommReduce))
                facts = facts.with_variable(unknown, ZERO, extent)
        for unknown, extent in self.extents.items():
            if unknown in self.solved:
                require(facts.is_nonnegative(self.solved[unknown]))
                require(facts.is_nonnegative(extent - self.solved[unknown] - 1))
        forms = {axis: self.facts.substitute(form, self.solved) for axis, form in self.axes.items()}
        values = {axis: facts.expr(form, axis.dtype) for axis, form in forms.items()}
        for unknown, dom in self.ragged.items():
            first, count = (substitute_expr(bound, values) for bound in (dom.min, dom.extent))
            if unknown in self.solved:
                value = facts.expr(self.solved[unknown])
                require(all_of(first <= value, value < first + count))
            else:
                bounds = (
                    if_then_else(all_of(*conditions), each, const(0, each.dtype)) for each in (first, count)
                )
                free.append(IterVar(Range.from_min_extent(*bounds), unknown, IterVar.CommReduce))
        for guard in guards:
            require(substitute_expr(guard, values))
        for equation in self.equations:
            require(facts.compare(EQ, equation, ZERO))
        return Readers(free, all_of(*conditions), values)


def _total(slopes: dict[Var, Form]) -> Form:
    return sum((slope * Form.of(unknown) for unknown, slope in slopes.items()), ZERO)
