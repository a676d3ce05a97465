"""Cut a wide vector whose lanes are no power of two into pieces that are, and a short rest.

LLVM keeps such a value in one register for each lane wherever it outlives a block, as an accumulator does.
"""

from __future__ import annotations

from typing import Any

from tensorsched.tir.expr import Broadcast, Call, PrimExpr, Ramp, Shuffle, Var
from tensorsched.tir.stmt import BufferStore, LetStmt, Stmt, sequence
from tensorsched.tir.traverse import fold_expr, post_order
from tensorsched.tir.walk import free_variables, rewrite
from tensorsched.transform.machine.rewriting import is_vector, lane_of, with_bindings
from tensorsched.transform.machine.unit import Function, Unit


def _is_lanewise(lanes: int, *roots: PrimExpr) -> bool:
    return all(
        node.dtype.lanes == lanes
        and type(node) is not Shuffle
        and (type(node) is not Call or node.op.is_lanewise)
        for node in post_order(*roots, enter=is_vector)
    )


class _Cutter:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.names: dict[tuple[Var, range], Var] = {}

    def pieces(self, lanes: int) -> list[range]:
        pieces, start = [], 0
        while rest := lanes - start:
            count = 1 << rest.bit_length() - 1
            if count < rest < self.unit.vector_bytes() // 4:
                count = rest  # LLVM widens it to one register.
            count //= 2 if rest == count + 1 else 1  # One lane alone would be no vector.
            pieces.append(range(start, start + count))
            start += count
        return pieces

    def name(self, variable: Var, piece: range) -> Var:
        fresh = Var(variable.name, variable.dtype.with_lanes(len(piece)))
        return self.names.setdefault((variable, piece), fresh)

    def part(self, root: PrimExpr, piece: range) -> PrimExpr:
        count = len(piece)

        def cut(node: Any, operands: list[PrimExpr]) -> PrimExpr:
            if isinstance(node, Var):
                return self.name(node, piece)
            if type(node) is Ramp:
                return Ramp(lane_of(node, piece.start), node.stride, count)
            if type(node) is Broadcast:
                return Broadcast(node.value, count)
            if type(node) is Call:
                return Call(node.dtype.with_lanes(count), node.op, operands)
            return node.with_operands(operands)

        return fold_expr(root, cut, is_vector)

    def store(self, stmt: Any) -> Stmt:
        lanes, place = stmt.value.dtype.lanes, stmt.expressions[1:]
        pieces = self.pieces(lanes)
        if len(pieces) < 2 or any(each.reads for each in place) or not _is_lanewise(lanes, *stmt.expressions):
            return stmt
        # Every piece is worked out before any is stored.
        value = Var("value", stmt.value.dtype)
        stores = (stmt.with_expressions([self.part(x, piece) for x in (value, *place)]) for piece in pieces)
        return self.let(LetStmt(value, stmt.value, sequence(stores)))

    def let(self, stmt: Any) -> Stmt:
        variable, lanes = stmt.var, stmt.var.dtype.lanes
        if len(pieces := self.pieces(lanes)) < 2:
            return stmt
        names = [self.name(variable, piece) for piece in pieces]
        if _is_lanewise(lanes, stmt.value) and variable not in set(free_variables(stmt.body)):
            values = [self.part(stmt.value, piece) for piece in pieces]
            return with_bindings(list(zip(names, values, strict=True)), stmt.body)
        values = [Shuffle([variable], piece) for piece in pieces]
        return stmt.replace(body=with_bindings(list(zip(names, values, strict=True)), stmt.body))


def cut_odd_widths(function: Function, unit: Unit) -> Function:
    cutter = _Cutter(unit)
    return function._replace(body=rewrite(function.body, {BufferStore: cutter.store, LetStmt: cutter.let}))
