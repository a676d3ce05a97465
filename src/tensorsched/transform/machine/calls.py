"""Remove what only informs earlier passes, and send calls of Python functions through the runtime."""

from __future__ import annotations

import re
from typing import Any

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.tir.expr import Call, Let, PrimExpr, StringImm, is_call
from tensorsched.tir.stmt import AttrStmt, Stmt, is_thread_scope
from tensorsched.tir.traverse import rebuilt, substitute_expr
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.rewriting import Rewriter
from tensorsched.transform.machine.unit import LAUNCH_ATTRIBUTES, Function, Unit
from tensorsched.transform.machine.words import from_word, service, words

EXTERNAL_CALLS = ("tir.call_extern", "tir.call_pure_extern")


def _packed_call(call: Call, operands: list[Any], unit: Unit) -> PrimExpr:
    described, values = [], []
    for argument in operands[1:]:
        if type(argument) is StringImm:
            described.append(abi.PackedArgument("handle", text=argument.value))
        elif is_call(argument, "tir.packed_array"):
            dtype = argument.args[0].args[0].buffer.dtype
            described.append(abi.PackedArgument(str(dtype), rank=len(argument.args) // 2))
            values += argument.args
        else:
            described.append(abi.PackedArgument(str(argument.dtype)))
            values.append(argument)
    packed = abi.PackedCall(operands[0].value, tuple(described))
    number = unit.packed_calls.setdefault(packed, len(unit.packed_calls))
    result = service(abi.Context.CALL_PACKED, number, words(values))
    return result if call.dtype.kind == "void" else from_word(result, call.dtype)


def _external_name(name: PrimExpr) -> str:
    if type(name) is not StringImm or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.:]*", name.value):
        raise TVMError(f"call_extern needs the name of a C function, not {name!r}.")
    return str(name.value)


def lower_calls(function: Function, unit: Unit) -> Function:
    def lower(node: PrimExpr, operands: list[PrimExpr]) -> PrimExpr:
        if type(node) is Let:
            return substitute_expr(operands[1], {node.var: operands[0]})  # Its value stays shared.
        if type(node) is Call:
            if node.op.name == "tir.likely":
                return operands[0]
            if node.op.name == "tir.call_packed":
                return _packed_call(node, operands, unit)
            if node.op.name in EXTERNAL_CALLS:
                unit.externals.add(_external_name(operands[0]))
        return rebuilt(node, operands)

    rewriter = Rewriter(lower)

    def drop_remark(stmt: Any) -> Stmt:
        if stmt.attr_key in unit.imports:
            unit.imports[stmt.attr_key][stmt.value.value] = None
        is_kept = is_thread_scope(stmt) or stmt.attr_key in LAUNCH_ATTRIBUTES
        return rewriter.statement(stmt) if is_kept else stmt.body

    return function._replace(body=rewrite(function.body, {AttrStmt: drop_remark, Stmt: rewriter.statement}))
