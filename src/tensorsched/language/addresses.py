"""Pointers as sums in 64 bits, from which an array and an index can be read back."""

from __future__ import annotations

import math
from typing import Any

from tensorsched.arith import Facts, Form
from tensorsched.arith.widen import as_offset
from tensorsched.tir.dtype import HANDLE, INT64
from tensorsched.tir.expr import PrimExpr, Var, is_call
from tensorsched.tir.operators import reinterpret


def start_of(array: Var) -> PrimExpr:
    return reinterpret(INT64, array)


def array_at(atom: Any) -> Any:
    """The array whose start this term of an address is, or None."""
    return atom.args[0] if is_call(atom, "tir.reinterpret") and atom.args[0].dtype is HANDLE else None


def terms_of(value: PrimExpr) -> Form:
    return Facts().congruent(as_offset(value))


def from_terms(form: Form) -> PrimExpr:
    return Facts().expr(form, INT64)


def common_factor(*forms: Form) -> int:
    return math.gcd(*(number for form in forms for number in (form.constant, *form.terms.values()))) or 1


def factored(a: PrimExpr, b: PrimExpr) -> tuple[PrimExpr, int, PrimExpr, PrimExpr]:
    """`(shared, unit, x, y)` such that the two addresses are `shared + unit * x` and `shared + unit * y`.

    Choosing between `x` and `y` then leaves the array, the strides and the alignment in sight.
    """
    first, second = terms_of(a), terms_of(b)
    shared = first.partition(lambda atom, coefficient: second.terms.get(atom) == coefficient)[0]
    unit = common_factor(first - shared, second - shared)
    x, y = (from_terms((each - shared).divided(unit)) for each in (first, second))
    return from_terms(shared), unit, x, y
