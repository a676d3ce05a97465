"""From forms back to expressions, in the narrowest dtype that is proved enough."""

from __future__ import annotations

import functools
import math

from tensorsched.arith import rules
from tensorsched.arith.form import Atom, Compound, Form, Product
from tensorsched.arith.read import Reader
from tensorsched.tir.dtype import INT32, INT64, DataType
from tensorsched.tir.expr import FALSE, LE, LT, TRUE, Add, IntImm, Mul, PrimExpr, Sub
from tensorsched.tir.operators import cast


class Writer(Reader):
    def expr(self, form: Form, dtype: DataType | None = None) -> PrimExpr:
        """`form` with outer loops' terms first and the constant last, so that invariants are subtrees."""
        form = rules.recombine(self, form)
        needed = self.dtype_for(form)
        working = INT64 if dtype is INT64 else needed
        constant, total = form.constant, None
        for atom in sorted(form.terms, key=self._order) if len(form.terms) > 1 else form.terms:
            coefficient = form.terms[atom]
            if total is None and coefficient < 0 < constant:
                total, constant = _constant(constant, working), 0
            term = self._atom(atom, working)
            scale = coefficient if total is None else abs(coefficient)
            term = term if scale == 1 else Mul(term, _constant(scale, working))
            total = term if total is None else (Add if coefficient > 0 else Sub)(total, term)
        if total is None:
            total = _constant(constant, working)
        elif constant:
            total = (Add if constant > 0 else Sub)(total, _constant(abs(constant), working))
        return total if dtype is None else cast(total, dtype)

    def dtype_for(self, *forms: Form) -> DataType:
        """int32 if it holds every partial sum of every form, and else int64."""
        least, greatest = INT32.limits
        for form in forms:
            low, high = min(form.constant, 0), max(form.constant, 0)
            for atom, coefficient in form.terms.items():
                ends = self._working_interval(atom)
                a, b = ends[0] * coefficient, ends[1] * coefficient
                low, high = low + min(a, b, 0), high + max(a, b, 0)
                if abs(coefficient) > greatest or (coefficient != 1 and min(a, b) <= least):
                    return INT64
            if low < least or high > greatest or form.constant == least:
                return INT64
        return INT32

    def _working_interval(self, atom: Atom) -> tuple[int, int]:
        if type(atom) is not Product:
            return self.interval(atom)
        # Some of the factors may multiply to more than all of them do.
        reach = math.prod(max(1, -low, high) for low, high in map(self.interval, atom.factors))
        return (0 if self.interval(atom)[0] >= 0 else -reach), reach

    def _order(self, atom: Atom) -> tuple[int, str]:
        depth = self.depth(atom)
        return depth, "" if depth and isinstance(atom, PrimExpr) else str(self._atom(atom, INT64))

    def _atom(self, atom: Atom, dtype: DataType) -> PrimExpr:
        if isinstance(atom, Product):
            return functools.reduce(
                Mul, [self._atom(each, dtype) for each in sorted(atom.factors, key=self._order)]
            )
        if isinstance(atom, Compound):
            inner = self.dtype_for(atom.a, atom.b, Form.of(atom))
            return cast(atom.kind(self.expr(atom.a, inner), self.expr(atom.b, inner)), dtype)
        return atom if atom.dtype is dtype else cast(atom, dtype)

    def is_nonnegative(self, form: Form) -> PrimExpr:
        """The condition `form >= 0`, as a constant if it is decided."""
        form = rules.recombine(self, form)
        if self.nonnegative(form):
            return TRUE
        if self.nonnegative(-form - 1):
            return FALSE
        if digit := rules.low_digit(self, form):
            form = digit[1]  # A low digit cannot change the sign.
        falling, rising = form.partition(lambda _, coefficient: coefficient < 0)
        if falling.terms:
            return self.compare(LT, -falling, rising + 1)
        return self.compare(LE, Form.of(-rising.constant), Form(rising.terms))

    def compare(self, kind: type, a: Form, b: Form) -> PrimExpr:
        dtype = self.dtype_for(a, b)
        return kind(self.expr(a, dtype), self.expr(b, dtype))


def _constant(value: int, dtype: DataType) -> PrimExpr:
    return IntImm(dtype, value if -(2**31) <= value < 2**31 else dtype.wrap(value))
