"""Take vectors apart for the C family: a vector becomes a small array, and its statement a loop over lanes.

Only copies stay wide, as a GPU moves up to 16 bytes at once but computes one lane at a time.
"""

from __future__ import annotations

import functools
from typing import Any

from tensorsched.arith import Facts
from tensorsched.error import TVMError
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import INT32
from tensorsched.tir.expr import Broadcast, BufferLoad, Call, PrimExpr, Ramp, Shuffle, Var, is_call
from tensorsched.tir.operators import any_of, const, if_then_else
from tensorsched.tir.stmt import (
    NOTHING,
    BufferStore,
    Evaluate,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    Stmt,
    allocated,
    sequence,
)
from tensorsched.tir.traverse import post_order, rebuilt
from tensorsched.tir.walk import expressions
from tensorsched.transform.machine.naming import has_effect, name_nodes
from tensorsched.transform.machine.rewriting import (
    Rewriter,
    constant_stride,
    is_vector,
    temporary,
)
from tensorsched.transform.machine.storage import converted, stored_dtype
from tensorsched.transform.machine.unit import ROLLED_COPIES, Function, Unit
from tensorsched.transform.machine.wide_copies import WideCopies, lane_loop_kind


def _crosses_lanes(node: PrimExpr) -> bool:
    return type(node) is Shuffle or is_call(node, "tir.any_lane")


def _works_lane_by_lane(call: Call) -> bool:
    is_scalar = not any(map(is_vector, (call, *call.args)))
    return is_scalar or call.op.is_lanewise or is_call(call, "tir.warp_shuffle")


class _Lanes:
    def __init__(self, function: Function, unit: Unit) -> None:
        self.unit, self.language = unit, function.language
        self.copies = WideCopies(function, unit)
        self.arrays: dict[Var, Buffer] = {}

    def overwritten(self, load: BufferLoad, store: BufferStore) -> bool:
        """Whether one lane of `store` might change what a later lane of `load` reads."""
        pointers = {load.buffer.data, store.buffer.data}
        if len(pointers) == 2 and not pointers.isdisjoint(self.unit.unaliased):
            return False
        same_place = load.indices[0] is store.indices[0] and load.buffer.dtype is store.buffer.dtype
        return not (same_place and constant_stride(store.indices[0]))

    def name_whole_vectors(self, stmt: Any, facts: Facts) -> Stmt:
        """Bind to variables the values that cannot be worked out one lane at a time."""
        nodes = list(post_order(*stmt.expressions))
        if not any(map(is_vector, nodes)):
            return stmt
        stores_lanes = type(stmt) is BufferStore and is_vector(stmt.value)
        chosen: list[PrimExpr] = []
        for node in nodes:
            if _crosses_lanes(node):
                chosen += [each for each in (node, *node.operands) if is_vector(each) and each.operands]
            elif type(node) is not BufferLoad:
                chosen += [node] if has_effect(node) and node.dtype.bits else []
            elif (stores_lanes and self.overwritten(node, stmt)) or (
                self.copies.pays(node, facts) and not self.copies.copy(stmt, facts)
            ):
                chosen.append(node)
        if stores_lanes and self.copies.pays(stmt, facts) and not self.copies.copy(stmt, facts):
            chosen.append(stmt.value)
        return name_nodes(stmt, {id(node) for node in chosen if not isinstance(node, Var)})

    def array(self, variable: Var) -> Buffer:
        if variable not in self.arrays:
            array = temporary(variable.name, stored_dtype(variable.dtype), variable.dtype.lanes)
            self.arrays[variable] = array
            self.unit.unaliased.add(array.data)
        return self.arrays[variable]

    def whole(self, variable: Var) -> BufferLoad:
        return BufferLoad(self.array(variable), [Ramp(0, 1, variable.dtype.lanes)])

    def element(self, variable: Any, lane: Any) -> PrimExpr:
        return converted(self.array(variable)[lane], variable.dtype.scalar)

    def gathered(self, node: Any, operands: list[PrimExpr]) -> list[PrimExpr]:
        """Every lane of every operand of `node`."""
        return [
            self.element(original, lane) if is_vector(original) else scalar
            for original, scalar in zip(node.operands, operands, strict=True)
            for lane in range(original.dtype.lanes)
        ]

    def at(self, lane: PrimExpr, node: Any, operands: list[PrimExpr]) -> PrimExpr:
        """One lane of `node`, given that lane of its operands."""
        kind = type(node)
        if kind is Shuffle:
            return self.gathered(node, operands)[node.indices[0]]
        if is_call(node, "tir.any_lane"):
            return any_of(*self.gathered(node, operands))
        if kind is BufferLoad and node.predicate is not None:
            return if_then_else(operands[1], node.buffer[operands[0]], const(0, node.dtype.scalar))
        if kind is Call and not _works_lane_by_lane(node):
            raise TVMError(f"`{node}` takes or gives a vector, which {self.language} code cannot pass.")
        if not is_vector(node):
            return rebuilt(node, operands)
        if isinstance(node, Var):
            return self.element(node, lane)
        if kind is Ramp:
            return operands[0] + lane.astype(node.base.dtype) * operands[1]
        if kind is Call:
            return Call(node.dtype.scalar, node.op, operands)
        return operands[0] if kind is Broadcast else node.with_operands(operands)

    def scalars(self, lane: PrimExpr) -> Rewriter:
        return Rewriter(functools.partial(self.at, lane))

    def assign(self, place: Any, value: Any, facts: Facts) -> Stmt:
        """Put the vector `value` in the place that a load or a store names."""
        buffer, index, mask = place.buffer, place.indices[0], place.predicate
        first = self.scalars(const(0))
        if type(value) is Shuffle:
            lanes = self.gathered(value, [first(each) for each in value.vectors])
            values = [converted(lanes[lane], buffer.dtype) for lane in value.indices]
            return sequence(BufferStore(buffer, each, [const(lane)]) for lane, each in enumerate(values))
        source = self.whole(value) if isinstance(value, Var) else value
        if source.dtype.scalar is buffer.dtype:
            store = BufferStore(buffer, source, [index], mask)
            if copy := self.copies.copy(store, facts):
                return self.copies.commit(copy, first)
        lane = Var("lane", INT32)
        scalar = self.scalars(lane)
        body: Stmt = BufferStore(buffer, converted(scalar(value), buffer.dtype), [scalar(index)])
        body = body if mask is None else IfThenElse(scalar(mask), body)
        lanes = value.dtype.lanes
        if self.language == "c":
            return For(
                lane,
                const(0),
                const(lanes),
                ForKind.SERIAL,
                body,
                annotations={ROLLED_COPIES: max(lanes // 8, 1)},
            )
        return For(lane, const(0), const(lanes), lane_loop_kind(lanes), body)

    def define(self, variable: Var, value: Any, facts: Facts) -> Stmt:
        place = self.whole(variable)
        if is_call(value, "tir.if_then_else") and type(value.args[1]) in (Shuffle, BufferLoad):
            branches = (self.assign(place, branch, facts) for branch in value.args[1:])
            return IfThenElse(self.scalars(const(0))(value.args[0]), *branches)
        return self.assign(place, value, facts)

    def split(self, stmt: Any, facts: Facts) -> Stmt:
        if type(stmt) is LetStmt and is_vector(stmt.var):
            return allocated(
                self.array(stmt.var), sequence([self.define(stmt.var, stmt.value, facts), stmt.body])
            )
        if type(stmt) is BufferStore and is_vector(stmt.value):
            return self.assign(stmt, stmt.value, facts)
        if type(stmt) is Evaluate and is_vector(stmt.value):
            return self.split(LetStmt(Var("unused", stmt.value.dtype), stmt.value, NOTHING), facts)
        return self.scalars(const(0)).statement(stmt)


def split_lanes(function: Function, unit: Unit) -> Function:
    if not any(is_vector(node) or _crosses_lanes(node) for node in expressions(function.body)):
        return function
    lanes = _Lanes(function, unit)
    body = function.facts.rewrite(function.body, lanes.name_whole_vectors)
    return function._replace(body=function.facts.rewrite(body, lanes.split))
