"""The normal form of an index: `constant + sum(coefficient * atom)`, over the integers with no overflow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tensorsched.tir.expr import Max, Min, Mul, PrimExpr, Var


class Compound(NamedTuple):
    """An atom that is the FloorDiv, FloorMod, Min or Max of two forms."""

    kind: type
    a: Form
    b: Form

    @property
    def variables(self) -> frozenset[Var]:
        return self.a.variables | self.b.variables

    def __repr__(self) -> str:
        return f"{self.kind.__name__}({self.a}, {self.b})"


class Product(NamedTuple):
    """An atom that is a product of other atoms, each with its power."""

    powers: frozenset[tuple[Atom, int]]
    kind: type = Mul

    @property
    def factors(self) -> list[Atom]:
        return [atom for atom, power in self.powers for _ in range(power)]

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom, _ in self.powers))


# Any other expression is an opaque atom, known only by an interval.
type Atom = PrimExpr | Compound | Product


def factors_of(atom: Atom) -> list[Atom]:
    return atom.factors if type(atom) is Product else [atom]


def product(factors: Iterable[Atom]) -> Form:
    powers = Counter(factors)
    if powers.total() < 2:
        return Form(dict(powers), 0 if powers else 1)
    return Form({Product(frozenset(powers.items())): 1})


class Form:
    """A sum of atoms. Treat it as immutable; equal sums are equal and hash alike."""

    __slots__ = ("_hash", "_variables", "constant", "terms")

    def __init__(self, terms: dict[Any, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: int | Atom) -> Form:
        return Form({}, value) if isinstance(value, int) else Form({value: 1})

    @property
    def value(self) -> int | None:
        """The number that this is, if it has no terms."""
        return None if self.terms else self.constant

    @property
    def atom(self) -> Any:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) != 1 or self.constant:
            return None
        ((atom, coefficient),) = self.terms.items()
        return atom if coefficient == 1 else None

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for atom in self.terms])
        return self._variables

    @property
    def divisor(self) -> int:
        """A number that divides every value of this. It is 0 for zero."""
        divisor = self.constant
        for atom, coefficient in self.terms.items():
            if type(atom) is Compound and atom.kind in (Min, Max):
                coefficient *= math.gcd(atom.a.divisor, atom.b.divisor)
            divisor = math.gcd(divisor, coefficient)
        return abs(divisor)

    @property
    def size(self) -> int:
        """How many atoms it has, counting those inside others."""
        atoms = [factor for atom in self.terms for factor in factors_of(atom)]
        return len(atoms) + sum(atom.a.size + atom.b.size for atom in atoms if type(atom) is Compound)

    def leaves(self) -> Iterator[PrimExpr]:
        """The variables and opaque expressions that it is made of."""
        for atom in self.terms:
            for factor in factors_of(atom):
                if isinstance(factor, PrimExpr):
                    yield factor
                elif type(factor) is Compound:
                    yield from factor.a.leaves()
                    yield from factor.b.leaves()

    def slope(self, atom: Atom) -> tuple[Form, Form]:
        """`(slope, rest)` such that this is `slope * atom + rest`."""
        slope, rest = ZERO, {}
        for term, coefficient in self.terms.items():
            powers = dict(term.powers) if type(term) is Product else {term: 1}
            if atom in powers:
                powers[atom] -= 1
                slope = slope.plus(product(Counter(powers).elements()), coefficient)
            else:
                rest[term] = coefficient
        return slope, Form(rest, self.constant)

    def plus(self, other: Form, scale: int = 1) -> Form:
        """`self + scale * other`"""
        terms = self.terms.copy() if other.terms else self.terms
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + scale * coefficient:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Form(terms, self.constant + scale * other.constant)

    def __add__(self, other: Form | int) -> Form:
        return Form(self.terms, self.constant + other) if isinstance(other, int) else self.plus(other)

    def __sub__(self, other: Form | int) -> Form:
        return Form(self.terms, self.constant - other) if isinstance(other, int) else self.plus(other, -1)

    def __neg__(self) -> Form:
        return self * -1

    def __mul__(self, other: Form | int) -> Form:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else ZERO
            return Form({atom: factor * other for atom, factor in self.terms.items()}, self.constant * other)
        result = self * other.constant
        for right, scale in other.terms.items():
            result = result.plus(Form({right: 1}), scale * self.constant)
            for left, coefficient in self.terms.items():
                result = result.plus(product(factors_of(left) + factors_of(right)), scale * coefficient)
        return result

    def divided(self, divisor: int) -> Form:
        """The quotient by a number that divides every coefficient. The constant rounds down."""
        return Form(
            {atom: factor // divisor for atom, factor in self.terms.items()}, self.constant // divisor
        )

    def partition(self, chosen: Callable[[Any, int], Any]) -> tuple[Form, Form]:
        """The terms for which `chosen(atom, coefficient)` holds, and the rest with the constant."""
        parts: tuple[dict[Any, int], dict[Any, int]] = ({}, {})
        for atom, coefficient in self.terms.items():
            parts[not chosen(atom, coefficient)][atom] = coefficient
        return Form(parts[0]), Form(parts[1], self.constant)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    def __repr__(self) -> str:
        terms = [f"{atom}*{coefficient}" for atom, coefficient in self.terms.items()]
        return " + ".join([*terms, str(self.constant)])


ZERO, ONE = Form({}, 0), Form({}, 1)
