"""An index means the integer that it spells, so its arithmetic is redone in 64 bits, where it cannot wrap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched.arith.read import is_arithmetic
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import Add, Cast, Mul, PrimExpr, Ramp, Sub
from tensorsched.tir.operators import cast
from tensorsched.tir.traverse import fold_expr


def _is_exact(node: Any) -> bool:
    if not is_arithmetic(node):
        return False
    if type(node) is Cast:
        return node.value.dtype.bits < node.dtype.bits or (node.value.dtype is INT64 and not node.reads)
    # What is divided or compared after being worked out from loaded values is data, as in a hash.
    return type(node) in (Add, Sub, Mul) or not node.reads


def _in_64_bits(node: PrimExpr, operands: list[PrimExpr]) -> PrimExpr:
    wide = [cast(operand, INT64) for operand in operands]
    return wide[0] if type(node) is Cast else node.with_operands(wide)


def _widened(index: PrimExpr, is_exact: Callable[[Any], bool]) -> PrimExpr:
    return cast(fold_expr(index, _in_64_bits, is_exact), INT64.with_lanes(index.dtype.lanes))


def widened(index: PrimExpr) -> PrimExpr:
    """The expression for what `Facts.unbounded` reads in `index`."""
    if type(index) is Ramp:
        return Ramp(widened(index.base), widened(index.stride), index.lanes)
    return _widened(index, _is_exact)


def as_offset(value: PrimExpr) -> PrimExpr:
    """A tile kernel's integers wrap, but for the outermost sums and products of what it adds to a pointer."""
    return _widened(value, lambda node: is_arithmetic(node) and type(node) in (Add, Sub, Mul, Cast))
