"""Leave only the atomic operations that a language has, and make the rest out of compare-and-swap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched.error import TVMError, located
from tensorsched.tir.blocks import updated
from tensorsched.tir.dtype import BOOL, DataType
from tensorsched.tir.expr import TRUE, Call, PrimExpr, Var, is_call
from tensorsched.tir.operators import reinterpret
from tensorsched.tir.stmt import IfThenElse, LetStmt, Stmt, While, allocated, sequence
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.rewriting import integer_like, temporary
from tensorsched.transform.machine.unit import Function, Unit

_NARROWEST = {"cuda": 16, "opencl": 32}  # The bits of a compare-and-swap.


def _has_instruction(language: str, operation: str, dtype: DataType) -> bool:
    if operation in ("load", "cas"):
        return True
    if dtype.is_float and operation != "xchg":
        return language == "cuda" and operation == "add" and dtype.kind == "float"
    return language == "llvm" or (language != "c" and dtype.bits >= 32)


class _Atomic:
    def __init__(self, stmt: Any, language: str) -> None:
        self.stmt, self.language, self.dtype = stmt, language, stmt.var.dtype
        self.operation, self.scope, self.address, *self.operands = stmt.value.args
        self.bits = integer_like(self.dtype, bits=8 * self.dtype.bytes)

    def call(self, operation: str, dtype: DataType, *operands: PrimExpr) -> PrimExpr:
        arguments = [reinterpret(dtype, each) for each in operands]
        return Call(dtype, "tir.atomic", [operation, self.scope, self.address, *arguments])

    def finish(self, old: PrimExpr) -> Stmt:
        value = old.astype(BOOL) if self.dtype.is_bool else reinterpret(self.dtype, old)
        return self.stmt.replace(value=value)

    def as_instruction(self, operation: str, dtype: DataType) -> Stmt:
        old = Var("old", dtype)
        return LetStmt(old, self.call(operation, dtype, *self.operands), self.finish(old))

    def as_loop(self, update: Callable[[PrimExpr], PrimExpr]) -> Stmt:
        seen, is_lost = temporary("seen", self.bits), temporary("is_lost", BOOL)
        expected, found = Var("expected", self.bits), Var("found", self.bits)
        swap = self.call("cas", self.bits, expected, update(reinterpret(self.dtype, expected)))
        outcome = sequence([seen.vstore(0, found), is_lost.vstore(0, found != expected)])
        steps = [
            seen.vstore(0, self.call("load", self.bits)),
            is_lost.vstore(0, TRUE),
            While(is_lost[0], LetStmt(expected, seen[0], LetStmt(found, swap, outcome))),
            self.finish(seen[0]),
        ]
        return allocated(seen, allocated(is_lost, sequence(steps)))

    def lowered(self) -> Stmt:
        operation, dtype = self.operation.value, self.dtype
        if operation != "load" and dtype.bits < _NARROWEST.get(self.language, 8):
            message = f"{self.language} has no atomic operations on {dtype}. Use an array of a wider dtype."
            raise TVMError(located(message, self.stmt.span))
        signed = integer_like(self.bits, "int")
        if operation in ("min", "max") and dtype.is_float and _has_instruction(self.language, "min", signed):
            # The bits of floats that are not negative rise with them, and those of the others fall.
            rising = self.as_instruction(operation, signed)
            falling = self.as_instruction("min" if operation == "max" else "max", self.bits)
            return IfThenElse(reinterpret(signed, self.operands[0]) >= 0, rising, falling)
        if not _has_instruction(self.language, operation, dtype):
            return self.as_loop(lambda old: updated(operation, old, self.operands))
        needs_meaning = operation in ("min", "max") or (operation == "add" and dtype.is_float)
        return self.as_instruction(operation, dtype if needs_meaning else self.bits)


def lower_atomics(function: Function, unit: Unit) -> Function:
    def lower(stmt: LetStmt) -> Stmt:
        return _Atomic(stmt, function.language).lowered() if is_call(stmt.value, "tir.atomic") else stmt

    return function._replace(body=rewrite(function.body, {LetStmt: lower}))
