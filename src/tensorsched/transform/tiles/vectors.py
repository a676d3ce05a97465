"""Which neighbours of a tile lie side by side in memory, and when one mask serves them all."""

from __future__ import annotations

import math
from typing import Any

from tensorsched.arith import Facts, Form
from tensorsched.arith.widen import as_offset
from tensorsched.tir.blocks import AXES, Block, Shape, extents_of, reads, writes
from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import GE, GT, LE, LT, TRUE, BufferLoad, Div, Mod, PrimExpr, Var, is_call
from tensorsched.tir.operators import all_of, conjuncts, const
from tensorsched.tir.stmt import BufferStore, For, ForKind, IfThenElse, Stmt
from tensorsched.tir.traverse import post_order, rebuilt, substitute_expr
from tensorsched.tir.walk import (
    bound_variable,
    expressions,
    map_expressions,
    redirect,
    statements,
    substitute_stmt,
)


def _is_memory(access: Any) -> bool:
    return type(access) in (BufferLoad, BufferStore) and access.buffer.data.scope == "global"


def memory_accesses(root: Stmt) -> list[Any]:
    return list(filter(_is_memory, (*reads(root), *writes(root))))


def masks_in(root: Stmt) -> list[PrimExpr]:
    choices = [node.operands[0] for node in expressions(root) if is_call(node, "tir.if_then_else")]
    return choices + [stmt.condition for stmt in statements(root) if type(stmt) is IfThenElse]


def margin_of(facts: Facts, mask: Any) -> Form | None:
    """What is not negative just where an ordering of two indices holds."""
    if type(mask) not in (LT, LE, GT, GE) or mask.a.dtype not in (INT32, INT64):
        return None
    gap = facts.unbounded(mask.b) - facts.unbounded(mask.a)
    return (gap if type(mask) in (LT, LE) else -gap) - (type(mask) in (LT, GT))


class Interior:
    """`body` for a vector of `width` lanes that is away from every edge, and the `conditions` for that.

    There its masks hold, and no `%` or `//` of an offset moves on to the next quotient.
    """

    def __init__(self, body: Stmt, lane: Var, width: int) -> None:
        self.lane, self.width, self.facts = lane, width, Facts().within({lane: width})
        self.conditions: list[PrimExpr] = []
        self.inner = {bound_variable(stmt) for stmt in statements(body)}
        indices = [access.indices[0] for access in memory_accesses(body)]
        self.wanted = {id(part) for mask in masks_in(body) for part in conjuncts(mask)}
        self.wanted |= {id(node) for node in post_order(*indices) if type(node) in (Div, Mod)}
        self.results: dict[int, PrimExpr] = {}
        self.body = map_expressions(body, self._rewritten)
        if self.conditions:
            self.body = redirect(
                self.body,
                lambda x: BufferLoad(x.buffer, [as_offset(x.indices[0])]) if _is_memory(x) else None,
            )

    def _rewritten(self, root: PrimExpr) -> PrimExpr:
        done = self.results
        for node in post_order(root, enter=lambda node: self.lane in node.variables and id(node) not in done):
            new = rebuilt(node, [done.get(id(operand), operand) for operand in node.operands])
            done[id(node)] = self._simpler(new) if id(node) in self.wanted else new
        return done.get(id(root), root)

    def _ends(self, value: PrimExpr) -> tuple[PrimExpr, PrimExpr] | None:
        """Its least and greatest value among the lanes, if it is linear in them."""
        slope, rest = self.facts.congruent(as_offset(value)).slope(self.lane)
        if slope.value is None or self.lane in rest.variables:
            return None
        least, greatest = (
            self.facts.expr(rest + end, INT64) for end in sorted((0, slope.value * (self.width - 1)))
        )
        return least, greatest

    def _simpler(self, node: Any) -> PrimExpr:
        kind = type(node)
        if (
            kind not in (LT, LE, GT, GE, Div, Mod)
            or node.a.dtype not in (INT32, INT64)
            or node.variables & self.inner
        ):
            return node
        if self.lane not in node.variables or any(map(_is_memory, post_order(node))):
            return node
        a, b = (node.b, node.a) if kind in (GT, GE) else node.operands
        is_strict = kind in (LT, GT)
        gap = margin_of(self.facts, node)
        if gap and self.lane not in self.facts.floordiv(gap, self.width).variables:
            return substitute_expr(node, {self.lane: const(0)})  # The edge falls between two vectors.
        left, right, (least, greatest) = self._ends(a), self._ends(b), a.dtype.limits
        if left is None or right is None or (kind in (Div, Mod) and self.lane in b.variables):
            return node
        # The ends are worked out in 64 bits, so they say nothing of a value that has wrapped.
        self.conditions += [left[0] >= least, left[1] <= greatest, right[1] <= greatest] * (a.dtype is INT32)
        if kind not in (Div, Mod):
            self.conditions.append(left[1] < right[0] if is_strict else left[1] <= right[0])
            return TRUE
        quotient = Div(substitute_expr(a, {self.lane: const(0)}), b)
        whole = as_offset(quotient * b)
        self.conditions += [whole >= 0, left[0] >= whole, left[1] < whole + right[0]]
        return quotient if kind is Div else a - quotient * b


def as_vector(body: Stmt, lane: Var, width: int, edge_kind: ForKind = ForKind.VECTORIZED) -> Stmt:
    """The loop of `body` over `lane`, with a version for the edges if it needs one."""
    interior = Interior(body, lane, width)
    full = For(lane, const(0), const(width), ForKind.VECTORIZED, interior.body)
    if not interior.conditions:
        return full
    return IfThenElse(all_of(*interior.conditions), full, full.replace(kind=edge_kind, body=body))


def contiguous_axis(block: Block, most_lanes: int) -> tuple[Var | None, int]:
    """The axis along which `block` runs through memory, and how many elements can move as one."""
    for axis, extent in reversed(extents_of(block.shape).items()) if memory_accesses(block) else ():
        width, lane = min(extent, most_lanes), Var("lane")
        if width > 1:
            body = Interior(substitute_stmt(block, {axis: axis * width + lane}), lane, width).body
            form: Form = (
                Facts().within({lane: width, axis: extent // width}).form(memory_accesses(body)[0].indices[0])
            )
            slope, rest = form.slope(lane)
            if slope.value == 1 and lane not in rest.variables:
                is_whole = not any(lane in mask.variables for mask in masks_in(body))
                return axis, math.gcd(width, rest.divisor) if is_whole else 1
    return None, 1


def innermost_axis(shape: Shape) -> Var:
    """The last axis that can fill a short vector, or else the longest."""
    extents = extents_of(shape)
    return max(reversed(extents), key=lambda axis: min(extents[axis], 4), default=AXES[0])


def vector_axis(block: Block) -> Var:
    """The axis for a CPU to make vectors along."""
    axis = contiguous_axis(block, 4)[0] if sum(extent > 1 for extent in block.shape) > 1 else None
    return axis if axis is not None and extents_of(block.shape)[axis] > 2 else innermost_axis(block.shape)
