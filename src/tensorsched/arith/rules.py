"""Division, remainder, minimum and maximum of forms, by the identities that keep them simple."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from tensorsched.arith.form import ZERO, Compound, Form, factors_of, product
from tensorsched.arith.knowledge import Knowledge
from tensorsched.tir.expr import FloorDiv, FloorMod, Max, Min


def _compound(kind: type, a: Form, b: Form) -> Form:
    return Form({Compound(kind, a, b): 1})


def _by_constant(atom: object, kind: type) -> int:
    """The constant divisor of `atom` if it is of this kind, and else 0."""
    return (atom.b.value or 0) if type(atom) is Compound and atom.kind is kind else 0


def _split_multiples(x: Form, divisor: int) -> tuple[Form, Form]:
    """`(q, r)` with `x = q * divisor + r`, where `r` keeps the terms that `divisor` does not divide."""
    multiples, rest = x.partition(lambda _, coefficient: coefficient % divisor == 0)
    return multiples.divided(divisor) + x.constant // divisor, Form(rest.terms, x.constant % divisor)


def _exact_quotient(known: Knowledge, x: Form, divisor: int) -> tuple[Form, Form] | None:
    """`(q, r)` with `x = q * divisor + r` and `0 <= r < divisor`, if that needs no new atom."""
    quotient, rest = _split_multiples(x, divisor)
    low, high = known.bounds_of(rest)
    carry = low // divisor
    return (quotient + carry, rest - carry * divisor) if carry == high // divisor else None


def low_digit(known: Knowledge, x: Form, multiple: int = 0) -> tuple[int, Form, Form] | None:
    """`(g, q, r)` with `x = q * g + r` and `0 <= r < g`, for the greatest `g > 1` that divides `multiple`."""
    divisor, candidates = multiple, []
    for coefficient in sorted(map(abs, x.terms.values()), reverse=True):
        divisor = math.gcd(divisor, coefficient)
        candidates.append(divisor)
    for divisor in dict.fromkeys(candidates):
        if divisor > 1 and (split := _exact_quotient(known, x, divisor)):
            return divisor, *split
    return None


def _symbolic_quotient(known: Knowledge, x: Form, divisor: Form) -> tuple[Form, Form, bool]:
    """`(q, r, done)` with `x = q * divisor + r`, where `done` says that `0 <= r < divisor`."""
    if known.bounds_of(divisor)[0] <= 0:
        return ZERO, x, x == ZERO
    quotient = ZERO
    if len(divisor.terms) == 1 and not divisor.constant:
        ((atom, scale),) = divisor.terms.items()
        needed = Counter(factors_of(atom))
        for term, coefficient in x.terms.items():
            factors = Counter(factors_of(term))
            if coefficient % scale == 0 and needed <= factors:
                quotient = quotient.plus(product((factors - needed).elements()), coefficient // scale)
    rest = x - quotient * divisor
    return quotient, rest, known.nonnegative(rest) and known.nonnegative(divisor - rest - 1)


def floordiv(known: Knowledge, x: Form, by: Form) -> Form:
    divisor, x = by.value, recombine(known, x)
    if divisor is None:
        quotient, rest, done = _symbolic_quotient(known, x, by)
        return quotient if done else quotient + _compound(FloorDiv, rest, by)
    if divisor <= 0:
        return floordiv(known, -x, -by) if divisor else ZERO
    if split := _exact_quotient(known, x, divisor):
        return split[0]
    quotient, rest = _split_multiples(x, divisor)
    if digit := low_digit(known, rest, divisor):
        # (q * g + r) // (g * d) is q // d
        return quotient + floordiv(known, digit[1], Form.of(divisor // digit[0]))
    atom = Form(rest.terms).atom
    if inner := _by_constant(atom, FloorDiv):
        # (y // a + c) // d is (y + c * a) // (a * d)
        return quotient + floordiv(known, atom.a + rest.constant * inner, by * inner)
    if (inner := _by_constant(rest.atom, FloorMod)) and inner % divisor == 0:
        # (y % (d * m)) // d is (y // d) % m
        return quotient + floormod(known, floordiv(known, atom.a, by), Form.of(inner // divisor))
    return quotient + _compound(FloorDiv, rest, by)


def floormod(known: Knowledge, x: Form, by: Form) -> Form:
    divisor, x = by.value, recombine(known, x)
    if divisor is None:
        _, rest, done = _symbolic_quotient(known, x, by)
        return rest if done else _compound(FloorMod, rest, by)
    if divisor <= 0:
        return -floormod(known, -x, -by) if divisor else ZERO
    if split := _exact_quotient(known, x, divisor):
        return split[1]
    rest = _split_multiples(x, divisor)[1]
    if digit := low_digit(known, rest, divisor):
        # (q * g + r) % (g * d) is (q % d) * g + r
        return floormod(known, digit[1], Form.of(divisor // digit[0])) * digit[0] + digit[2]
    for atom, coefficient in rest.terms.items():
        if (inner := _by_constant(atom, FloorMod)) and inner * coefficient % divisor == 0:
            # c * (y % m) and c * y differ by a multiple of c * m
            return floormod(known, rest.plus(atom.a - Form.of(atom), coefficient), by)
    return _compound(FloorMod, rest, by)


def recombine(known: Knowledge, x: Form) -> Form:
    """`(y // d) * d + y % d` is `y`."""
    for term in x.terms if len(x.terms) > 1 else ():
        for atom in factors_of(term):
            if type(atom) is Compound and atom.kind is FloorMod and known.bounds_of(atom.b)[0] > 0:
                slope, rest = x.slope(atom)
                quotients = slope * floordiv(known, atom.a, atom.b) * atom.b
                if quotients.terms and all(rest.terms.get(key) == n for key, n in quotients.terms.items()):
                    return recombine(known, rest - quotients + slope * atom.a)
    return x


def minimum(known: Knowledge, a: Form, b: Form) -> Form:
    return a if known.nonnegative(b - a) else b if known.nonnegative(a - b) else _compound(Min, a, b)


def maximum(known: Knowledge, a: Form, b: Form) -> Form:
    return a if known.nonnegative(a - b) else b if known.nonnegative(b - a) else _compound(Max, a, b)


RULES: dict[type, Callable[[Knowledge, Form, Form], Form]] = {
    FloorDiv: floordiv,
    FloorMod: floormod,
    Min: minimum,
    Max: maximum,
}
