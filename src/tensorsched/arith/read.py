"""From expressions to forms.

Sums and products are right modulo the dtype's width whether or not they wrap. Division, comparison and
widening need the true value, so an operand of theirs that may have wrapped becomes an opaque atom.
"""

from __future__ import annotations

from typing import Any

from tensorsched.arith import rules
from tensorsched.arith.form import Form
from tensorsched.arith.knowledge import Interval, Knowledge, combine_intervals
from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import (
    Add,
    Call,
    Cast,
    Div,
    FloorDiv,
    FloorMod,
    IntImm,
    Max,
    Min,
    Mod,
    Mul,
    PrimExpr,
    Select,
    Sub,
    Var,
    is_call,
)
from tensorsched.tir.traverse import post_order

_ARITHMETIC = frozenset([Add, Sub, Mul, Div, Mod, FloorDiv, FloorMod, Min, Max])
_LARGEST_FORM = 48  # Atoms. Anything larger is no index, and stays opaque so that it stays cheap.


def is_arithmetic(node: PrimExpr) -> bool:
    """Whether `node` is an operation that forms describe."""
    if node.dtype is not INT32 and node.dtype is not INT64:
        return False
    return type(node) in _ARITHMETIC or (type(node) is Cast and node.value.dtype.is_integer)


class Reader(Knowledge):
    def __init__(self) -> None:
        super().__init__()
        # By identity, with the node to keep that identity taken.
        self._forms: dict[int, tuple[PrimExpr, Form]] = {}

    def form(self, expr: PrimExpr) -> Form:
        """The value of an index or an extent. One of 64 bits is taken not to overflow."""
        return self.congruent(expr) if expr.dtype is INT64 else self.exact(expr)

    def exact(self, expr: PrimExpr) -> Form:
        """The value of any scalar integer expression."""
        form = self.congruent(expr)
        if not expr.operands or self.fits(form, expr.dtype.limits):
            return form
        # A guard may have settled the `min` that kept it small, and so keep it small itself.
        least, greatest = expr.dtype.limits
        is_held = self.constraints and not expr.reads and self.bounds_of(form)[0] >= least
        return form if is_held and self.nonnegative(-form + greatest) else Form.of(expr)

    def unbounded(self, expr: PrimExpr) -> Form:
        """What `expr` would be if its arithmetic never wrapped: the meaning of an index as users write it."""
        return self._read(expr, {}, wraps=False)

    def congruent(self, expr: PrimExpr) -> Form:
        """A form that `expr` equals modulo the width of its dtype."""
        known = self._forms.get(id(expr))
        return self._read(expr, self._forms, wraps=True) if known is None else known[1]

    def fits(self, form: Form, limits: Interval) -> bool:
        low, high = self.bounds_of(form)
        return limits[0] <= low and high <= limits[1]

    def cannot_wrap(self, expr: PrimExpr) -> bool:
        """Whether `expr` is index arithmetic whose true value is proved to fit its dtype."""
        form = self.congruent(expr)
        return (not expr.operands or form.atom is not expr) and self.fits(form, expr.dtype.limits)

    def bounds(self, value: Form | PrimExpr) -> Interval:
        """The least and greatest values that are not ruled out."""
        return self.bounds_of(value if isinstance(value, Form) else self.exact(value))

    def _read(self, root: PrimExpr, forms: dict[int, tuple[PrimExpr, Form]], wraps: bool) -> Form:
        def needed(node: PrimExpr) -> bool:
            if id(node) in forms or not node.dtype.is_integer or node.dtype.lanes > 1:
                return False
            if type(node) is IntImm or not node.operands or not (is_arithmetic(node) or _has_interval(node)):
                forms[id(node)] = (node, self._leaf(node))
                return False
            return True

        for node in post_order(root, enter=needed):
            if is_arithmetic(node):
                form = self._arithmetic(node, [forms[id(operand)][1] for operand in node.operands], wraps)
            else:
                form = self._opaque(node)
            forms[id(node)] = (node, form)
        return forms[id(root)][1] if id(root) in forms else self._leaf(root)

    def _leaf(self, node: PrimExpr) -> Form:
        if type(node) is IntImm:
            return Form({}, node.value)
        if isinstance(node, Var):
            low, high = self.interval(node)
            if low == high:
                return Form({}, low)
        return Form({node: 1})

    def _arithmetic(self, node: Any, operands: list[Form], wraps: bool) -> Form:
        kind = type(node)
        if kind is Cast:
            if node.value.dtype.bits < node.dtype.bits:
                return self.exact(node.value) if wraps else operands[0]
            return (
                operands[0] if wraps or (node.value.dtype is INT64 and not node.reads) else self.exact(node)
            )
        a, b = operands
        if len(a.terms) + len(b.terms) > _LARGEST_FORM:
            return self._opaque(node)
        if kind is Add or kind is Sub:
            return a.plus(b, 1 if kind is Add else -1)
        if kind is Mul:
            if not a.terms or not b.terms:
                scaled = a * b.constant if a.terms else b * a.constant
                return scaled if self.bounds_of(scaled)[1] < 2**200 else self._opaque(node)
            return a * b if a.size * b.size <= _LARGEST_FORM // 2 else self._opaque(node)
        if a.size + b.size > _LARGEST_FORM:
            return self._opaque(node)
        if wraps or node.reads:  # What is worked out from loaded values is data, as in a hash.
            a, b = self.exact(node.a), self.exact(node.b)
        if kind is Div or kind is Mod:
            if not (self.nonnegative(a) and self.nonnegative(b)):
                return self._opaque(node)
            kind = FloorDiv if kind is Div else FloorMod
        result = rules.RULES[kind](self, a, b)
        # The one quotient that wraps is the least value over -1.
        return result if not wraps or self.fits(result, node.dtype.limits) else Form.of(node)

    def _opaque(self, node: Any) -> Form:
        """`node` as an atom, with what its operands say about its range."""
        ranges = [self.bounds(operand) for operand in node.operands if operand.dtype.is_integer]
        least, greatest = low, high = node.dtype.limits
        if type(node) in rules.RULES:
            low, high = combine_intervals(type(node), *ranges)
        elif type(node) is Mod:
            reach = max(-ranges[1][0], ranges[1][1], 1) - 1
            low, high = max(min(ranges[0][0], 0), -reach), min(max(ranges[0][1], 0), reach)
        elif type(node) is Div and ranges[1][0] > 0:
            low, high = min(-(-ranges[0][0] // ranges[1][0]), 0), max(ranges[0][1] // ranges[1][0], 0)
        elif type(node) is Select or is_call(node, "tir.if_then_else"):
            low, high = min(ranges[0][0], ranges[1][0]), max(ranges[0][1], ranges[1][1])
        elif type(node) is Cast:
            low, high = ranges[0] if ranges else (0, 1)
        elif is_call(node, "tir.bitwise_and") and max(ranges)[0] >= 0:
            low, high = 0, min(top for bottom, top in ranges if bottom >= 0)
        elif is_call(node, "tir.shift_right") and ranges[1][0] >= 0 and ranges[0][0] >= 0:
            low, high = 0, ranges[0][1] >> ranges[1][0]
        elif (
            type(node) is Call
            and node.op.name in ("tir.bitwise_or", "tir.bitwise_xor")
            and min(ranges)[0] >= 0
        ):
            low, high = 0, (1 << max(top for _, top in ranges).bit_length()) - 1
        if least <= low and high <= greatest:
            stated = self.intervals.get(node, (low, high))
            self._intervals[node] = (max(low, stated[0]), min(high, stated[1]))
        return Form({node: 1})


_BOUNDED_CALLS = (
    "tir.if_then_else",
    "tir.bitwise_and",
    "tir.bitwise_or",
    "tir.bitwise_xor",
    "tir.shift_right",
)


def _has_interval(node: Any) -> bool:
    if type(node) is Cast:
        return not node.value.dtype.is_float
    return type(node) in (Select, FloorMod, Min, Max) or (
        type(node) is Call and node.op.name in _BOUNDED_CALLS
    )
