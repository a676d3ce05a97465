"""Statements and functions as C."""

from __future__ import annotations

from typing import Any

from tensorsched.codegen.c_family.dialects import Dialect
from tensorsched.codegen.c_family.values import Pointer, ValuePrinter
from tensorsched.codegen.names import Names, identifier
from tensorsched.codegen.refusals import cannot_print
from tensorsched.tir import stmt as nodes
from tensorsched.tir.assembly import TensorMap
from tensorsched.tir.axis import THREAD_TAGS
from tensorsched.tir.dtype import HANDLE, VOID
from tensorsched.tir.expr import LT, IntImm, Var
from tensorsched.tir.traverse import Task, run
from tensorsched.transform.machine.rewriting import loop_end
from tensorsched.transform.machine.storage import stored_dtype
from tensorsched.transform.machine.unit import ROLLED_COPIES, Function, Role, Unit

_DEEPEST_INDENT = 24
_LONGEST_HEADING = 110


class FunctionPrinter(ValuePrinter):
    def __init__(self, dialect: Dialect, names: Names, unit: Unit) -> None:
        super().__init__(dialect, names)
        self.unit = unit
        self.lines: list[str] = []
        self.depth = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * min(self.depth, _DEEPEST_INDENT) + text)

    def function(self, function: Function) -> str:
        self.lines = []
        with self.names.scope():
            parameters = [self._parameter(variable, function) for variable in function.parameters]
            words = (
                self.dialect.headings[function.role],
                self._block_shape(function),
                identifier(function.name),
            )
            heading = " ".join(filter(None, words))
            listed = ", ".join(parameters)
            if len(heading + listed) > _LONGEST_HEADING:
                listed = ",".join(f"\n    {parameter}" for parameter in parameters)
            if function.role in (Role.CALLBACK, Role.INNER):
                self.prototypes[function.name] = f"{heading}({listed});"
            self.line(f"{heading}({listed}) {{")
            for tag, (variable, _) in function.threads.items():
                self.line(f"  {self._declared(variable)} = {self.dialect.indices[tag]};")
            run(self._block(function.body))
            self.line("}")
        return "\n".join(self.lines)

    def _block_shape(self, function: Function) -> str:
        extents: list[Any] = [
            function.threads[tag].extent if tag in function.threads else 1 for tag in THREAD_TAGS
        ]
        if not all(isinstance(extent, int | IntImm) for extent in extents):
            return ""
        x, y, z = (max(int(extent), 1) for extent in extents)
        bounds = ", ".join(str(bound) for bound in (x * y * z, function.resident_blocks) if bound)
        cluster = f" __cluster_dims__({function.cluster_blocks}, 1, 1)" * (function.cluster_blocks > 1)
        return self.dialect.block_shape.format(x=x, y=y, z=z, bounds=bounds) + cluster

    def _declared(self, variable: Var, scope: str = "global", qualifier: str = "") -> str:
        """The type and the new name of `variable`."""
        kind = self.type_of(variable.dtype)
        if variable.dtype is HANDLE:
            element = (
                stored_dtype(variable.type_annotation.element_type) if variable.type_annotation else VOID
            )
            self.pointers[variable] = Pointer(scope, element)
            kind = self.pointer_type(self.pointers[variable])
        return " ".join(filter(None, (kind, qualifier, self.names.define(variable))))

    def _parameter(self, variable: Var, function: Function) -> str:
        if type(variable) is TensorMap:
            return f"const __grid_constant__ TensorMap {self.names.define(variable)}"
        restrict = self.dialect.restrict if self.unit.is_sole_pointer(variable, function) else ""
        return "const " * (variable in function.read_only) + self._declared(variable, qualifier=restrict)

    def _block(self, body: nodes.Stmt) -> Task[None]:
        self.depth += 1
        with self.names.scope():
            yield self.statement(body)
        self.depth -= 1

    def statement(self, stmt: Any) -> Task[None]:
        match type(stmt):
            case nodes.BufferStore:
                self.line(f"{self.element(stmt)} = {self.plain(stmt.value)[0]};")
            case nodes.Evaluate:
                if stmt.value.reads:
                    self.line(f"{self.text(stmt.value)};")
            case nodes.SeqStmt:
                for child in stmt.seq:
                    yield self.statement(child)
            case nodes.LetStmt:
                with self.names.hiding(stmt.var):
                    self._let(stmt.var, stmt.value)
                    yield self.statement(stmt.body)
            case nodes.Allocate:
                with self.names.hiding(stmt.buffer_var):
                    self._array(stmt)
                    yield self.statement(stmt.body)
            case nodes.IfThenElse:
                yield from self._if(stmt)
            case nodes.For:
                yield from self._for(stmt)
            case nodes.While:
                self.line(f"while ({self.text(stmt.condition)}) {{")
                yield self._block(stmt.body)
                self.line("}")
            case _:
                raise cannot_print(stmt, self.dialect.name)

    def _let(self, variable: Var, value: Any) -> None:
        if variable.dtype is not HANDLE:
            text = self.plain(value)[0]
            self.line(f"{self._declared(variable)} = {text};")
            return
        declared = self._declared(variable, self.pointer_of(value).scope)
        self.line(f"{declared} = {self.as_pointer(value, self.pointers[variable].element)[0]};")

    def _array(self, allocation: Any) -> None:
        data, element = allocation.buffer_var, stored_dtype(allocation.dtype)
        storage = self.dialect.storage.get(data.scope, "")
        self.pointers[data] = Pointer(data.scope if storage else "local", element)
        count = "" if data.scope == "shared.launch" else max(allocation.constant_bytes // element.bytes, 1)
        alignment = self.unit.alignments.get(data)
        aligned = f" __attribute__((aligned({alignment})))" if alignment else ""
        self.line(f"{storage}{self.type_of(element)} {self.names.define(data)}[{count}]{aligned};")

    def _if(self, stmt: Any) -> Task[None]:
        opening = "if"
        while type(stmt) is nodes.IfThenElse:
            self.line(f"{opening} ({self.text(stmt.condition)}) {{")
            yield self._block(stmt.then_case)
            opening, stmt = "} else if", stmt.else_case
        if stmt is not None:
            self.line("} else {")
            yield self._block(stmt)
        self.line("}")

    def _for(self, loop: nodes.For) -> Task[None]:
        if ROLLED_COPIES in loop.annotations:
            self.line(f"{self.dialect.unroll.removesuffix(' {count}')} {loop.annotations[ROLLED_COPIES]}")
        elif loop.kind is nodes.ForKind.UNROLLED:
            self.line(self.dialect.unroll.format(count=int(loop.extent)))  # type: ignore[call-overload]
        with self.names.scope():
            first = self.plain(loop.min)[0]
            declared, test = self._declared(loop.loop_var), self.text(LT(loop.loop_var, loop_end(loop)))
            self.line(f"for ({declared} = {first}; {test}; ++{self.names[loop.loop_var]}) {{")
            yield self._block(loop.body)
        self.line("}")
