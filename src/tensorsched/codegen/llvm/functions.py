"""Statements and functions as LLVM's blocks and branches."""

from __future__ import annotations

from typing import Any

from tensorsched.codegen.llvm.spelling import type_of
from tensorsched.codegen.llvm.values import ValuePrinter
from tensorsched.codegen.names import identifier
from tensorsched.codegen.refusals import cannot_print
from tensorsched.tir import stmt as nodes
from tensorsched.tir.expr import Var
from tensorsched.tir.traverse import Task, run
from tensorsched.transform.machine.storage import stored_dtype
from tensorsched.transform.machine.unit import Function, Role, Unit


class FunctionPrinter(ValuePrinter):
    def __init__(self, declarations: dict[str, str], unit: Unit) -> None:
        super().__init__(declarations)
        self.unit = unit

    def function(self, function: Function) -> str:
        parameters = []
        for variable in function.parameters:
            self.variables[variable] = name = "%" + self.fresh(identifier(variable.name))
            remark = " noalias" if self.unit.is_sole_pointer(variable, function) else ""
            parameters.append(f"{type_of(variable.dtype)}{remark} {name}")
        run(self.statement(function.body))
        linkage = "" if function.role is Role.ENTRY else "internal "
        # Inlined, an inner function would say less about its pointers, and be optimised twice.
        remarks = "nounwind noinline" if function.role is Role.INNER else "nounwind"
        header = f"define {linkage}void @{identifier(function.name)}({', '.join(parameters)}) {remarks} {{"
        return "\n".join([header, "entry:", *self.allocas, *self.lines, "  ret void", "}"])

    def statement(self, stmt: Any) -> Task[None]:
        match type(stmt):
            case nodes.BufferStore:
                self.access(stmt, stmt.value)
            case nodes.Evaluate:
                self.value(stmt.value)
            case nodes.SeqStmt:
                for child in stmt.seq:
                    yield self.statement(child)
            case nodes.LetStmt:
                yield from self._with(stmt.var, self.value(stmt.value), stmt.body)
            case nodes.Allocate:
                element = stored_dtype(stmt.dtype)
                count, hint = stmt.constant_bytes // element.bytes, identifier(stmt.buffer_var.name)
                memory = self.alloca(
                    hint, type_of(element), count, self.unit.alignments.get(stmt.buffer_var, element.bytes)
                )
                yield from self._with(stmt.buffer_var, memory, stmt.body)
            case nodes.IfThenElse:
                yield from self._if(stmt)
            case nodes.For:
                yield from self._for(stmt)
            case nodes.While:
                yield from self._while(stmt)
            case _:
                raise cannot_print(stmt, "llvm")

    def _with(self, variable: Var, value: str, body: nodes.Stmt) -> Task[None]:
        hidden = self.variables.get(variable, "")
        self.variables[variable] = value
        yield self.statement(body)
        self.variables[variable] = hidden

    def _if(self, stmt: nodes.IfThenElse) -> Task[None]:
        blocks = [self.fresh(hint) for hint in ("then", "else")[: len(stmt.children)]] + [self.fresh("endif")]
        self.do(f"br {self.typed(stmt.condition)}, label %{blocks[0]}, label %{blocks[1]}")
        for block, branch in zip(blocks, stmt.children, strict=False):
            self.start(block)
            yield self.statement(branch)
            self.do(f"br label %{blocks[-1]}")
        self.start(blocks[-1])

    def _while(self, loop: nodes.While) -> Task[None]:
        name = self.fresh("while")
        self.do(f"br label %{name}")
        self.start(name)
        self.do(f"br {self.typed(loop.condition)}, label %{name}.body, label %{name}.done")
        self.start(f"{name}.body")
        yield self.statement(loop.body)
        self.do(f"br label %{name}")
        self.start(f"{name}.done")

    def _for(self, loop: nodes.For) -> Task[None]:
        """Written with the test at the bottom, which is the form that LLVM's loop passes want."""
        dtype, name = loop.loop_var.dtype, self.fresh(identifier(loop.loop_var.name))
        kind, first, extent = type_of(dtype), self.value(loop.min), self.value(loop.extent)
        end = extent if first == "0" else self.emit(f"add {kind} {first}, {extent}")
        entered = self.emit(f"icmp {'sgt' if dtype.is_signed else 'ugt'} {kind} {extent}, 0")
        self.do(f"br i1 {entered}, label %{name}.body, label %{name}.done")
        before = self.block
        self.start(f"{name}.body")
        self.do(f"%{name} = phi {kind} [{first}, %{before}], [%{name}.next, %{name}.step]")
        yield from self._with(loop.loop_var, f"%{name}", loop.body)
        self.do(f"br label %{name}.step")
        self.start(f"{name}.step")
        self.do(f"%{name}.next = add {'nsw ' * dtype.is_signed}{kind} %{name}, 1")
        again = self.emit(f"icmp ne {kind} %{name}.next, {end}")
        self.do(f"br i1 {again}, label %{name}.body, label %{name}.done{self._metadata(loop)}")
        self.start(f"{name}.done")

    def _metadata(self, loop: nodes.For) -> str:
        if loop.kind is not nodes.ForKind.UNROLLED:
            return ""
        name = f"!{len(self.declarations)}"
        self.declarations[name] = f'{name} = distinct !{{{name}, !{{!"llvm.loop.unroll.full"}}}}'
        return f", !llvm.loop {name}"
