"""Count loops and work out addresses in 64 bits, so that no inner loop of a CPU extends a sign.

Signed arithmetic no longer overflows here, so it gives the same value in more bits.
"""

from __future__ import annotations

from typing import Any

from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import (
    Add,
    BufferLoad,
    Call,
    Cast,
    Comparison,
    IntImm,
    Max,
    Min,
    Mul,
    PrimExpr,
    Ramp,
    Sub,
    Var,
    is_call,
)
from tensorsched.tir.operators import cast
from tensorsched.tir.stmt import BufferStore, For, LetStmt, Stmt
from tensorsched.tir.traverse import rebuilt
from tensorsched.tir.walk import bound_variable, rewrite, statements
from tensorsched.transform.machine.rewriting import Rewriter
from tensorsched.transform.machine.unit import Function, Unit

_ARITHMETIC = (Add, Sub, Mul, Min, Max)


def _commutes_with_widening(node: Any) -> bool:
    if is_call(node, "tir.shift_right") or is_call(node, "tir.bitwise_and"):
        return type(node.args[1]) is IntImm
    return type(node) in _ARITHMETIC


class _Widener:
    def __init__(self, variables: dict[Var, Var]) -> None:
        self.variables = variables
        self.wide: dict[int, PrimExpr] = {}  # The int64 form of each int32 node that has one, by identity.
        self.rewriter = Rewriter(self.lower)

    def widened(self, node: PrimExpr) -> PrimExpr:
        return self.wide[id(node)] if id(node) in self.wide else cast(self.rewriter(node), INT64)

    def index(self, index: PrimExpr) -> PrimExpr:
        rewritten, lanes = self.rewriter(index), index.dtype.lanes
        if lanes == 1:
            return self.widened(index)
        if type(index) is Ramp and index.dtype.scalar is INT32:
            return Ramp(self.widened(index.base), self.widened(index.stride), lanes)
        # A gather is faster with 32-bit offsets.
        return rewritten if index.dtype.scalar is INT32 else cast(rewritten, INT64.with_lanes(lanes))

    def lower(self, node: Any, operands: list[PrimExpr]) -> PrimExpr:
        kind = type(node)
        if kind is BufferLoad:
            return BufferLoad(node.buffer, [self.index(node.indices[0])], *operands[1:])
        if is_call(node, "tir.element_address"):
            return node.with_operands([operands[0], self.index(node.args[1]), operands[2]])
        if isinstance(node, Var) and node in self.variables:
            wide: PrimExpr = self.variables[node]
        elif not any(id(operand) in self.wide for operand in node.operands):
            return rebuilt(node, operands)
        elif kind is Cast and node.dtype is INT64:
            return self.widened(node.value)
        elif isinstance(node, Comparison):
            return kind(*map(self.widened, node.operands))
        elif _commutes_with_widening(node):
            widened = list(map(self.widened, node.operands))
            wide = Call(INT64, node.op, widened) if kind is Call else kind(*widened)
        else:
            return rebuilt(node, operands)
        self.wide[id(node)] = wide
        return Cast(INT32, wide)

    def statement(self, stmt: Any) -> Stmt:
        new = self.rewriter.statement(stmt)
        if type(stmt) is BufferStore:
            return new.replace(indices=(self.index(stmt.indices[0]),))
        if bound_variable(stmt) not in self.variables:
            return new
        if type(stmt) is LetStmt:
            return stmt.replace(var=self.variables[stmt.var], value=self.widened(stmt.value))
        bounds = {"min": self.widened(stmt.min), "extent": self.widened(stmt.extent)}
        return stmt.replace(loop_var=self.variables[stmt.loop_var], **bounds)


def widen_indices(function: Function, unit: Unit) -> Function:
    variables: dict[Var, Var] = {}
    for stmt in statements(function.body):
        if type(stmt) is For or (type(stmt) is LetStmt and not stmt.value.reads):
            variable: Any = bound_variable(stmt)
            if variable.dtype is INT32 and variable not in variables:
                variables[variable] = Var(variable.name, INT64)
    return function._replace(body=rewrite(function.body, {Stmt: _Widener(variables).statement}))
