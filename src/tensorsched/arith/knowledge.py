"""What is known about atoms at one point of a program, and the bounds and proofs that follow."""

from __future__ import annotations

import math
from typing import Any, Self

from tensorsched.arith.form import ZERO, Atom, Compound, Form, Product, factors_of
from tensorsched.limits import MAX_ELEMENTS
from tensorsched.tir.expr import FloorDiv, FloorMod, Max, Min, SizeVar, Var

type Interval = tuple[int, int]  # Both ends belong to it.
_PROOF_STEPS = 12


class Knowledge:
    """Immutable from outside: learning something gives a new object."""

    def __init__(self) -> None:
        self.intervals: dict[Any, Interval] = {}
        self.ends: dict[Var, tuple[Form, Form]] = {}  # A variable's first and last value, if not constants.
        self.depths: dict[Var, int] = {}  # Inner variables are deeper. Sizes and parameters have none.
        self.constraints: tuple[Form, ...] = ()  # Sums of several atoms that are not negative.
        self._intervals: dict[Any, Interval] = {}

    def _extended(self) -> Self:
        child = type(self)()
        child.intervals, child.ends, child.depths = self.intervals.copy(), self.ends, self.depths
        child.constraints = self.constraints
        return child

    def with_variable(self, variable: Var, first: Form, extent: Form) -> Self:
        """Inside a loop of `variable` over `extent` values. Being inside, the loop is not empty."""
        child, last = self._extended(), first + extent - 1
        child.depths = {**self.depths, variable: len(self.depths) + 1}
        (low, latest_start), (least, greatest) = self.bounds_of(first), variable.dtype.limits
        high = min(self.bounds_of(last)[1], greatest, latest_start + MAX_ELEMENTS)
        child.intervals[variable] = (max(low, least), max(low, high))
        if first.terms or extent.terms or variable in self.ends:
            child.ends = {**self.ends, variable: (first, last)}
            child._learn(extent - 1)
        return child

    def with_nonnegative(self, *forms: Form) -> Self:
        child = self._extended()
        for form in forms:
            child._learn(form)
        return child

    def _learn(self, form: Form) -> None:
        if not form.terms or self.bounds_of(form)[0] >= 0:
            return
        form = form.divided(math.gcd(*form.terms.values()))
        high = self._sum_of_intervals(form)[1]
        if len(form.terms) > 1:
            self.constraints += (form,)
        # No term can fall further below its greatest value than the whole sum has to spare.
        for atom, coefficient in form.terms.items() if high >= 0 else ():
            least, greatest = self.interval(atom)
            room = high // abs(coefficient)
            if room < greatest - least:
                self._narrow(
                    atom, *((greatest - room, greatest) if coefficient > 0 else (least, least + room))
                )

    def _narrow(self, atom: Atom, least: int, greatest: int) -> None:
        self.intervals[atom] = (least, greatest)
        self._intervals.clear()
        if type(atom) is Product and least > 0 and all(self.interval(each)[0] >= 0 for each in atom.factors):
            for factor in atom.factors:
                self._learn(Form.of(factor) - 1)
        elif type(atom) is Compound and atom.kind is FloorDiv and (divisor := atom.b.value):
            self._learn(atom.a - least * divisor)
            self._learn(-atom.a + (greatest * divisor + divisor - 1))
        elif type(atom) is Compound and atom.kind is Min:
            self._learn(atom.a - least)
            self._learn(atom.b - least)

    def depth(self, atom: Atom | Form) -> int:
        """The depth of the innermost variable that `atom` depends on."""
        return max([self.depths.get(variable, 0) for variable in atom.variables], default=0)

    def _sum_of_intervals(self, form: Form) -> Interval:
        low = high = form.constant
        for atom, coefficient in form.terms.items():
            least, greatest = self._intervals.get(atom) or self.interval(atom)
            low += coefficient * (least if coefficient > 0 else greatest)
            high += coefficient * (greatest if coefficient > 0 else least)
        return low, high

    def bounds_of(self, form: Form) -> Interval:
        low, high = self._sum_of_intervals(form)
        for constraint in self.constraints:
            if constraint.terms.keys() == form.terms.keys():
                if not (difference := form - constraint).terms:
                    low = max(low, difference.constant)
                elif not (total := form + constraint).terms:
                    high = min(high, total.constant)
        return low, high

    def interval(self, atom: Atom) -> Interval:
        if atom not in self._intervals:
            low, high = self._natural_interval(atom)
            least, greatest = self.intervals.get(atom, (low, high))
            self._intervals[atom] = (max(low, least), max(low, least, min(high, greatest)))
        return self._intervals[atom]

    def _natural_interval(self, atom: Atom) -> Interval:
        if isinstance(atom, Product):
            return self._product_interval(atom)
        if isinstance(atom, Compound):
            return combine_intervals(atom.kind, self.bounds_of(atom.a), self.bounds_of(atom.b))
        least, greatest = atom.dtype.limits
        return (0, min(greatest, MAX_ELEMENTS)) if type(atom) is SizeVar else (least, greatest)

    def _product_interval(self, atom: Product) -> Interval:
        low = high = 1
        for factor, power in atom.powers:
            least, greatest = self.interval(factor)
            ends = [least**power, greatest**power] + [0] * (least < 0 < greatest)
            corners = [a * b for a in (low, high) for b in ends]
            low, high = min(corners), max(corners)
        sizes = [each for each in atom.factors if not self.depth(each) and self.interval(each)[0] >= 0]
        if len(sizes) >= len(atom.factors) - 1 and all(power == 1 for _, power in atom.powers):
            # Sizes, with at most one index among them, multiply to an extent or an offset.
            return max(low, -MAX_ELEMENTS), min(high, max(low, MAX_ELEMENTS))
        return low, high

    def nonnegative(self, form: Form, steps: int = _PROOF_STEPS) -> bool:
        """Whether `form >= 0` can be proved, by putting atoms at their worst values, innermost first."""
        low, high = self.bounds_of(form)
        if low >= 0 or high < 0 or steps <= 0:
            return low >= 0
        if any(self._follows(form, constraint, steps) for constraint in self.constraints):
            return True
        if all(isinstance(atom, Var) and atom not in self.ends for atom in form.terms):
            return False  # The interval was exact.
        atoms = [factor for atom in form.terms for factor in factors_of(atom)]
        atom = max(atoms, key=lambda each: (self.depth(each), _nesting(each), _name(each)))
        slope, rest = form.slope(atom)
        if self.nonnegative(slope, steps // 3):
            return self._holds_at_worst(atom, True, slope, rest, steps - 1)
        return self.nonnegative(-slope, steps // 3) and self._holds_at_worst(
            atom, False, slope, rest, steps - 1
        )

    def _follows(self, form: Form, constraint: Form, steps: int) -> bool:
        """Whether `form` is a multiple of `constraint` plus something that is not negative."""
        shared = [atom for atom, factor in constraint.terms.items() if factor * form.terms.get(atom, 0) > 0]
        if not shared:
            return False
        atom = max(shared, key=self.depth)
        scale = abs(constraint.terms[atom])
        return self.nonnegative(
            (form * scale).plus(constraint, -abs(form.terms[atom])) + (scale - 1), steps // 4
        )

    def _holds_at_worst(self, atom: Any, rising: bool, slope: Form, rest: Form, steps: int) -> bool:
        def holds(value: Form) -> bool:
            return self.nonnegative(slope * value + rest, steps)

        if atom in self.ends:
            return holds(self.ends[atom][not rising])
        if type(atom) is Compound:
            kind, a, b = atom
            if kind in (Min, Max):
                return (all if rising == (kind is Min) else any)(map(holds, (a, b)))
            if kind is FloorMod and self.bounds_of(b)[0] > 0:
                return holds(ZERO if rising else b - 1)
            if kind is FloorDiv and self.bounds_of(b)[0] > 0:
                # a - b + 1 <= b * (a // b) <= a, and a whole number above -1 is not negative.
                scaled = slope * (a - b + 1 if rising else a) + rest * b + b - 1
                if self.nonnegative(scaled, steps):
                    return True
                steps //= 2
        return holds(Form.of(self.interval(atom)[not rising]))


def _nesting(atom: Atom) -> int:
    return atom.a.size + 1 if type(atom) is Compound else 0


def _name(atom: Atom) -> str:
    return atom.name if isinstance(atom, Var) else ""


def combine_intervals(kind: type, a: Interval, b: Interval) -> Interval:
    """The interval of a FloorDiv, FloorMod, Min or Max."""
    if kind in (Min, Max):
        choose = min if kind is Min else max
        return choose(a[0], b[0]), choose(a[1], b[1])
    if kind is FloorMod:
        high = max(b[1] - 1, 0)
        return min(b[0] + 1, 0), min(high, a[1]) if a[0] >= 0 else high
    # A quotient is extreme at an end of the divisor's range or next to zero, and is 0 for a zero divisor.
    divisors = [divisor for divisor in (*b, -1, 0, 1) if b[0] <= divisor <= b[1]] or [0]
    quotients = [value // divisor if divisor else 0 for value in a for divisor in divisors]
    return min(quotients), max(quotients)
