"""The simplifier. Indices go through the normal form; data only has its constants folded."""

from __future__ import annotations

from typing import Any

from tensorsched.arith.form import Form
from tensorsched.arith.read import Reader, is_arithmetic
from tensorsched.arith.write import Writer
from tensorsched.tir import operators
from tensorsched.tir.dtype import INT64, DataType
from tensorsched.tir.expr import (
    EQ,
    FALSE,
    GT,
    LE,
    LT,
    NE,
    TRUE,
    And,
    Binary,
    Broadcast,
    BufferLoad,
    Call,
    Cast,
    Comparison,
    IntImm,
    Not,
    Or,
    PrimExpr,
    ProducerLoad,
    Ramp,
    Select,
    Var,
)
from tensorsched.tir.traverse import post_order, rebuilt


def differences(reader: Reader, comparison: Comparison) -> list[Form]:
    """Forms that are all non-negative just when a comparison of integers holds (or, for `!=`, fails)."""
    dtype = comparison.a.dtype
    if not dtype.is_integer or dtype.lanes > 1:
        return []
    gap = reader.exact(comparison.b) - reader.exact(comparison.a)
    kind = type(comparison)
    return [gap, -gap] if kind in (EQ, NE) else [(gap if kind in (LT, LE) else -gap) - (kind in (LT, GT))]


class Simplifier(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._simplified: dict[int, tuple[PrimExpr, PrimExpr]] = {}

    def simplify(self, expr: PrimExpr) -> PrimExpr:
        """An expression with the same value and dtype."""
        return self._as_data(self._below_arithmetic(expr))

    def index(self, expr: PrimExpr, dtype: DataType | None = None) -> PrimExpr:
        """An expression with the same value as an index, in the narrowest dtype unless one is given."""
        return self._as_index(self._below_arithmetic(expr), dtype)

    def _below_arithmetic(self, root: PrimExpr) -> PrimExpr:
        """Simplify everything but the index arithmetic at the top, whose form depends on its use."""
        done = self._simplified
        for node in post_order(root, enter=lambda node: node.operands and id(node) not in done):
            operands = [done[id(each)][1] if each.operands else each for each in node.operands]
            done[id(node)] = (node, self._node(node, operands))
        return done[id(root)][1] if root.operands else root

    def _as_data(self, expr: PrimExpr) -> PrimExpr:
        if expr.reads or not (is_arithmetic(expr) or (isinstance(expr, Var) and expr in self.intervals)):
            return expr
        form = self.congruent(expr)
        if form.atom is expr or not all(isinstance(leaf, Var) for leaf in form.leaves()):
            return expr
        return (
            self.expr(form, expr.dtype) if expr.dtype is INT64 or self.fits(form, expr.dtype.limits) else expr
        )

    def _as_index(self, expr: PrimExpr, dtype: DataType | None = None) -> PrimExpr:
        lanes = expr.dtype.lanes
        if lanes == 1:
            return self.expr(self.form(expr), dtype)
        if type(expr) is Ramp:
            base, stride = self.form(expr.base), self.form(expr.stride)
            last = base + stride * (lanes - 1)
            if expr.base.dtype is INT64 or self.fits(last, expr.base.dtype.limits):
                dtype = dtype or self.dtype_for(base, stride, last)
                return Ramp(self.expr(base, dtype.scalar), self.expr(stride, dtype.scalar), lanes)
        return expr if dtype is None else operators.cast(expr, dtype.with_lanes(lanes))

    def _node(self, node: Any, operands: list[Any]) -> PrimExpr:
        kind = type(node)
        if is_arithmetic(node):
            constant = all(type(operand) is IntImm for operand in operands)
            if not constant:
                return rebuilt(node, operands)
        elif kind is BufferLoad or kind is ProducerLoad:
            count = len(node.indices)
            mask = [each for each in operands[count:] if not operators.is_const(each, True)]
            indices = [self._as_index(index) for index in operands[:count]]
            return BufferLoad(node.buffer, indices, *mask) if kind is BufferLoad else rebuilt(node, indices)
        elif isinstance(node, Comparison) and not node.reads:
            decided = self._comparison(rebuilt(node, operands))
            if decided is not None:
                return decided
        return _folded(node, [self._as_data(operand) for operand in operands])

    def _comparison(self, node: Any) -> PrimExpr | None:
        forms = differences(self, node)
        if not forms:
            return None
        if len(forms) == 2:
            equal = all(map(self.nonnegative, forms))
            if equal or any(self.nonnegative(form - 1) for form in forms):
                return TRUE if equal == (type(node) is EQ) else FALSE
            return None
        condition = self.is_nonnegative(forms[0])
        if type(condition) is IntImm:
            return condition
        # Moving terms across must not take either side past 64 bits.
        room = sum(max(map(abs, self.bounds_of(Form({atom: n})))) for atom, n in forms[0].terms.items())
        plain = all(isinstance(leaf, Var) for leaf in forms[0].leaves())
        return condition if plain and room + abs(forms[0].constant) < 2**63 else None


def _folded(node: Any, operands: list[Any]) -> PrimExpr:
    kind = type(node)
    if kind is And or kind is Or:
        a, b = operands
        return a if a is b else (operators.all_of if kind is And else operators.any_of)(a, b)
    if isinstance(node, Binary):
        a, b = operands
        if type(a) is Broadcast and type(b) is Broadcast:
            return Broadcast(operators.fold(kind, a.value, b.value), a.lanes)
        return operators.fold(kind, a, b)
    if kind is Cast:
        return operators.cast(operands[0], node.dtype)
    if kind is Not:
        return operators.logical_not(operands[0])
    name = node.op.name if kind is Call else ""
    if kind is Select or name == "tir.if_then_else":
        condition, if_true, if_false = operands
        if operators.is_const(condition, True) or if_true is if_false:
            return if_true
        if operators.is_const(condition, False):
            return if_false
    return operands[0] if name == "tir.likely" else rebuilt(node, operands)
