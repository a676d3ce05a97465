"""Run the iterations of a vectorized loop as vector lanes. Guards that differ by lane become masks."""

from __future__ import annotations

import math
from typing import Any

from tensorsched.tir.dtype import BOOL, INT64
from tensorsched.tir.expr import (
    LE,
    LT,
    TRUE,
    Add,
    BufferLoad,
    Call,
    Cast,
    IntImm,
    Let,
    Mul,
    PrimExpr,
    Ramp,
    Select,
    Sub,
    Var,
    is_call,
)
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.guards import Guard, Placement
from tensorsched.tir.operators import (
    all_of,
    broadcast,
    cast,
    conjuncts,
    const,
    if_then_else,
    is_const,
    logical_not,
    minimum,
)
from tensorsched.tir.stmt import (
    Allocate,
    AssertStmt,
    AttrStmt,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    SeqStmt,
    Stmt,
    guarded,
    is_thread_scope,
    sequence,
)
from tensorsched.tir.traverse import Task, rebuilt, run
from tensorsched.tir.walk import expressions, map_children, rewrite
from tensorsched.transform.context import PassContext


class _NoVectorForm(Exception):
    """The loop does something that lanes cannot do together."""


def _is_vector(expr: PrimExpr) -> bool:
    return expr.dtype.lanes > 1


def any_lane(mask: PrimExpr) -> PrimExpr:
    if type(mask) in (LT, LE) and type(mask.operands[0]) is Ramp and type(mask.operands[1]) is not Ramp:
        ramp, limit = mask.operands
        base, stride = ramp.operands
        if (
            type(stride) is IntImm
            and stride.value > 0
            and len(limit.operands) == 1
            and not _is_vector(limit.operands[0])
        ):
            return mask.with_operands([base, limit.operands[0]])  # The first lane is the last to go.
    return Call(BOOL, "tir.any_lane", [mask])


def _stays_within(ramp: Any) -> bool:
    least, greatest = ramp.dtype.limits
    return bool(least <= ramp.base.value + ramp.stride.value * (ramp.lanes - 1) <= greatest)


def _as_ramp(node: PrimExpr, operands: list[Any], lanes: int) -> PrimExpr | None:
    """Keep an index that steps evenly a Ramp, so that its access is one of adjacent or strided elements."""
    if not node.dtype.is_integer or not all(type(each) is Ramp or not _is_vector(each) for each in operands):
        return None
    parts = [each.operands if type(each) is Ramp else (each, const(0, each.dtype)) for each in operands]
    if type(node) is Cast and all(type(each) is IntImm for each in parts[0]) and _stays_within(operands[0]):
        return Ramp(cast(parts[0][0], node.dtype), cast(parts[0][1], node.dtype), lanes)
    if type(node) is Add or type(node) is Sub:
        (a, a_step), (b, b_step) = parts
        return (
            Ramp(a + b, a_step + b_step, lanes) if type(node) is Add else Ramp(a - b, a_step - b_step, lanes)
        )
    if type(node) is Mul and not all(map(_is_vector, operands)):
        (a, a_step), (b, b_step) = parts
        return Ramp(a * b, a_step * b + a * b_step, lanes)
    return None


class _Lanes:
    def __init__(self, loop: For) -> None:
        self.lanes = int(loop.extent)  # type: ignore[call-overload]
        self.values: dict[Var, PrimExpr] = {loop.loop_var: Ramp(loop.min, 1, self.lanes)}
        self.buffers: set[Var] = set()  # Allocated in the loop: each element becomes one for each lane.
        self.has_scalar_load = False  # Under the statement's mask, since it was last cleared.

    def wide(self, expr: PrimExpr) -> PrimExpr:
        return broadcast(expr, self.lanes)

    def index(self, data: Var, index: PrimExpr) -> PrimExpr:
        if data not in self.buffers:
            return index
        if _is_vector(index):
            return index * self.lanes + Ramp(0, 1, self.lanes)
        return Ramp(cast(index, INT64) * self.lanes, 1, self.lanes)

    def expr(self, root: PrimExpr, mask: PrimExpr) -> PrimExpr:
        placement = Placement(
            [root], enter=lambda node: node.reads or not node.variables.isdisjoint(self.values)
        )
        done: dict[tuple[int, Guard], PrimExpr] = {}
        masks = {placement.root: mask}

        def mask_at(guard: Guard) -> PrimExpr:
            for each in reversed([outer for outer in guard.outwards() if outer not in masks]):
                assert each.parent is not None
                masks[each] = masks[each.parent]
                if placement.guards(each.condition):
                    condition = done[id(each.condition), placement.home(each.condition, each.parent)]
                    if _is_vector(condition):
                        masks[each] = all_of(masks[each], condition if each.holds else logical_not(condition))
            return masks[guard]

        def rule(node: Any, operands: list[PrimExpr], guard: Guard) -> PrimExpr:
            if type(node) is BufferLoad:
                done[id(node), guard] = self.load(node, operands[0], mask_at(guard), mask)
            else:
                done[id(node), guard] = self.operation(node, operands)
            return done[id(node), guard]

        return placement.rewrite(root, rule)

    def load(self, load: BufferLoad, index: PrimExpr, mask: PrimExpr, outer_mask: PrimExpr) -> PrimExpr:
        index = self.index(load.buffer.data, index)
        if _is_vector(index):
            return BufferLoad(load.buffer, [index], None if mask is TRUE else mask)
        # An element that all lanes read may not exist if none of them is to read it.
        self.has_scalar_load = True
        value = BufferLoad(load.buffer, [index])
        return value if mask is outer_mask else if_then_else(any_lane(mask), value, const(0, value.dtype))

    def operation(self, node: Any, operands: list[PrimExpr]) -> PrimExpr:
        if isinstance(node, Var):
            return self.values[node]
        if type(node) is Let or (type(node) is Call and (not node.op.is_pure or node.dtype.kind == "handle")):
            raise _NoVectorForm
        if not any(map(_is_vector, operands)):
            return rebuilt(node, operands)
        if type(node) is Select or is_call(node, "tir.if_then_else"):
            condition, *branches = operands
            return (Select if type(node) is Select else if_then_else)(condition, *map(self.wide, branches))
        if type(node) is not Call:
            ramp = _as_ramp(node, operands, self.lanes)
            return node.with_operands(list(map(self.wide, operands))) if ramp is None else ramp
        if not node.op.get_attr("TVectorizable"):
            raise _NoVectorForm
        return Call(node.dtype.with_lanes(self.lanes), node.op, list(map(self.wide, operands)))

    def masked(self, stmt: Stmt, mask: PrimExpr, condition: PrimExpr) -> Task[Stmt]:
        """`stmt` in the lanes of `mask` where `condition` holds."""
        if not _is_vector(condition):
            return guarded(condition, (yield self.statement(stmt, mask)))
        mask, had_scalar_load, self.has_scalar_load = all_of(mask, condition), self.has_scalar_load, False
        result = yield self.statement(stmt, mask)
        if self.has_scalar_load:
            result = guarded(any_lane(mask), result)
        self.has_scalar_load = had_scalar_load
        return result

    def choice(self, stmt: IfThenElse, mask: PrimExpr) -> Task[Stmt]:
        if stmt.else_case is None and not stmt.condition.reads:
            parts = [self.expr(part, mask) for part in conjuncts(stmt.condition)]
            inner = yield self.masked(stmt.then_case, mask, all_of(*filter(_is_vector, parts)))
            return guarded(all_of(*(part for part in parts if not _is_vector(part))), inner)
        # The branches may change what the condition has read.
        condition = self.expr(stmt.condition, mask)
        taken, branches = Var("taken", condition.dtype), []
        for branch, chosen in zip(stmt.children, (taken, logical_not(taken)), strict=False):
            branches.append((yield self.masked(branch, mask, chosen)))
        return LetStmt(taken, condition, sequence(branches))

    def statement(self, stmt: Any, mask: PrimExpr) -> Task[Stmt]:
        kind = type(stmt)
        if kind is IfThenElse:
            return (yield from self.choice(stmt, mask))
        own = [self.expr(expr, mask) for expr in stmt.expressions]
        if kind is BufferStore:
            index = self.index(stmt.buffer.data, own[1])
            if not _is_vector(index):
                raise _NoVectorForm
            return BufferStore(
                stmt.buffer, self.wide(own[0]), [index], None if mask is TRUE else mask, span=stmt.span
            )
        if kind is LetStmt and _is_vector(own[0]):
            if type(own[0]) is Ramp and not own[0].reads:
                self.values[stmt.var] = own[0]
                return (yield self.statement(stmt.body, mask))
            name = self.values[stmt.var] = Var(stmt.var.name, own[0].dtype)
            stmt = stmt.replace(var=name)
        elif kind is AssertStmt:
            failed = all_of(mask, logical_not(own[0]))
            own[0] = logical_not(any_lane(failed)) if _is_vector(failed) else own[0]
        elif (
            kind not in (SeqStmt, LetStmt, For, Allocate, AttrStmt)
            or is_thread_scope(stmt)
            or any(map(_is_vector, own))
        ):
            raise _NoVectorForm
        elif kind is Allocate:
            self.buffers.add(stmt.buffer_var)
            own = [math.prod(own, start=const(self.lanes, INT64))]
        stmt = stmt.with_expressions(own) if own else stmt
        return (yield from map_children(stmt, lambda child: self.statement(child, mask)))


def _without_idle_lanes(loop: For) -> For:
    """A narrower vector is cheaper than a constant mask."""
    choice: Any = loop.body
    if type(choice) is IfThenElse and choice.else_case is None and is_const(loop.min, 0):
        parts = conjuncts(choice.condition)
        for part in parts:
            if type(part) is LT and part.a is loop.loop_var and type(part.b) is IntImm:
                body = guarded(all_of(*(each for each in parts if each is not part)), choice.then_case)
                return loop.replace(extent=minimum(loop.extent, part.b), body=body)
    return loop


def _vectorized(loop: For) -> Stmt:
    if loop.kind is not ForKind.VECTORIZED:
        return loop
    loop = _without_idle_lanes(loop)
    if PassContext.current().config.get("tir.disable_vectorize") or int(loop.extent) < 2:  # type: ignore[call-overload]
        return loop.replace(kind=ForKind.SERIAL)
    if any(map(_is_vector, expressions(loop.body))):
        return loop.replace(kind=ForKind.UNROLLED)  # Its values are vectors already.
    try:
        return run(_Lanes(loop).statement(loop.body, TRUE))
    except _NoVectorForm:
        return loop.replace(kind=ForKind.SERIAL)


def vectorize(func: PrimFunc) -> PrimFunc:
    return func.with_body(rewrite(func.body, {For: _vectorized}))
