"""The IR as text that reads like Python."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tensorsched.tir import blocks
from tensorsched.tir import expr as nodes
from tensorsched.tir import stmt as statements
from tensorsched.tir.dtype import BOOL, FLOAT32, INT32
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import ForKind, Stmt
from tensorsched.tir.traverse import Task, fold_expr, post_order, run
from tensorsched.tir.walk import bound_variable

_PRECEDENCE = {"or": 1, "and": 2, "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6}
_NOT, _COMPARISON, _ATOM = 3, 4, 7
_LOOPS = {ForKind.PARALLEL: "parallel", ForKind.VECTORIZED: "vectorized", ForKind.UNROLLED: "unrolled"}
_LONGEST_REPEAT = 120  # A longer shared subexpression is named, or the text could grow exponentially.


def format_constant(node: nodes.Immediate) -> str:
    """The shortest text that gives the value back."""
    value = node.value
    if type(node) is nodes.FloatImm and math.isfinite(value):
        candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        return repr(next(short for short in candidates if node.dtype.round(short) == value))
    return repr(bool(value) if node.dtype is BOOL else value)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var, str] = {}
        self.in_scope: Counter[str] = Counter()
        self.lines: list[str] = []

    def name(self, variable: Var) -> str:
        return self.names.get(variable, variable.name)

    def define(self, variable: Var) -> None:
        """Name a variable apart from any that it would hide."""
        count = self.in_scope[variable.name]
        self.names[variable] = f"{variable.name}_{count}" if count else variable.name
        self.in_scope[variable.name] += 1

    def expr(self, root: PrimExpr) -> str:
        uses = Counter(id(operand) for node in post_order(root) for operand in node.operands)
        shared: list[str] = []

        def show(node: PrimExpr, operands: list[tuple[str, int]]) -> tuple[str, int]:
            text, precedence = self._node(node, operands)
            if uses[id(node)] > 1 and len(text) > _LONGEST_REPEAT:
                shared.append(f"_{len(shared)} = {text}")
                return f"_{len(shared) - 1}", _ATOM
            return text, precedence

        text = fold_expr(root, show)[0]
        return f"({text} where {'; '.join(shared)})" if shared else text

    def _node(self, node: Any, operands: list[tuple[str, int]]) -> tuple[str, int]:
        def operand(position: int, least: int) -> str:
            text, precedence = operands[position]
            return text if precedence >= least else f"({text})"

        if isinstance(node, nodes.Comparison):
            return f"{operand(0, _COMPARISON + 1)} {node.symbol} {operand(1, _COMPARISON + 1)}", _COMPARISON
        if isinstance(node, nodes.Binary) and node.symbol in _PRECEDENCE:
            level = _PRECEDENCE[node.symbol]
            if type(node) is nodes.Div and not node.dtype.is_float:
                return f"truncdiv({operands[0][0]}, {operands[1][0]})", _ATOM
            return f"{operand(0, level)} {node.symbol} {operand(1, level + 1)}", level
        if type(node) is nodes.Not:
            return f"not {operand(0, _NOT)}", _NOT
        return self._atom(node, [text for text, _ in operands]), _ATOM

    def _atom(self, node: Any, texts: list[str]) -> str:
        joined = ", ".join(texts)
        match node:
            case Var():
                return self.name(node)
            case nodes.StringImm():
                return repr(node.value)
            case nodes.Immediate():
                text = format_constant(node)
                return text if node.dtype in (INT32, FLOAT32, BOOL) else f"{node.dtype}({text})"
            case nodes.BufferLoad():
                return self._element(node, texts)
            case nodes.ProducerLoad():
                return f"{node.producer.name}[{joined or '()'}]"
            case nodes.Cast():
                return f"{node.dtype}({joined})"
            case nodes.Binary():
                return f"{node.symbol}({joined})"
            case nodes.Ramp() | nodes.Broadcast():
                return f"{type(node).__name__.lower()}({joined}, {node.lanes})"
            case nodes.Shuffle():
                return f"shuffle([{joined}], {list(node.indices)})"
            case nodes.Let():
                return f"(let {self.name(node.var)} = {texts[0]} in {texts[1]})"
            case nodes.Reduce():
                end = 1 + len(node.source)
                where = "" if node.condition is nodes.TRUE else f", where={texts[0]}"
                init = f", init={', '.join(texts[end:])}" if node.init else ""
                which = f"[{node.value_index}]" if end > 2 else ""
                terms = ", ".join(texts[1:end])
                return f"{node.combiner.name}({terms}, axis={list(node.axis)}{where}{init}){which}"
            case nodes.Call():
                dtype = f"{node.dtype!r}, " if node.op.name == "tir.reinterpret" else ""
                return f"{node.op.name.removeprefix('tir.')}({dtype}{joined})"
        return f"select({joined})"

    def _element(self, access: Any, texts: list[str]) -> str:
        parts = texts if access.predicate is None else [*texts[:-1], f"mask={texts[-1]}"]
        return f"{self.name(access.buffer.data)}[{', '.join(parts) or '()'}]"

    def list(self, expressions: Iterable[PrimExpr]) -> str:
        return ", ".join(map(self.expr, expressions))

    def stmt(self, stmt: Stmt, depth: int) -> Task[None]:
        variable = bound_variable(stmt)
        if variable is not None:
            self.define(variable)
        header = self._header(stmt)
        if header:
            self.lines.append("    " * depth + header)
        for position, child in enumerate(stmt.children):
            if position and header:
                self.lines.append("    " * depth + "else:")
            yield self.stmt(child, depth + header.endswith(":"))
        if variable is not None:
            self.in_scope[variable.name] -= 1

    def _header(self, stmt: Any) -> str:
        """The statement's own line. Its children are indented if that ends in a colon."""
        match stmt:
            case statements.For():
                starts_at_zero = isinstance(stmt.min, nodes.IntImm) and stmt.min.value == 0
                bounds = self.list([stmt.extent] if starts_at_zero else [stmt.min, stmt.min + stmt.extent])
                return f"for {self.name(stmt.loop_var)} in {_LOOPS.get(stmt.kind, 'range')}({bounds}):"
            case statements.While():
                return f"while {self.expr(stmt.condition)}:"
            case statements.IfThenElse():
                return f"if {self.expr(stmt.condition)}:"
            case statements.LetStmt():
                return f"{self.name(stmt.var)} = {self.expr(stmt.value)}"
            case statements.AttrStmt() if bound_variable(stmt) is not None:
                launch = f"{stmt.attr_key}({stmt.node.thread_tag!r}, {self.expr(stmt.value)})"
                return f"for {self.name(stmt.node.var)} in {launch}:"
            case statements.AttrStmt():
                return f"with {stmt.attr_key}({stmt.node}, {self.expr(stmt.value)}):"
            case statements.AssertStmt():
                return f"assert {self.list(stmt.expressions)}"
            case statements.Evaluate():
                return "pass" if statements.is_nothing(stmt) else self.expr(stmt.value)
            case statements.BufferStore():
                value, *texts = map(self.expr, stmt.expressions)
                return f"{self._element(stmt, texts)} = {value}"
            case statements.Allocate():
                data = stmt.buffer_var
                return (
                    f"{self.name(data)} = allocate({stmt.dtype}[{self.list(stmt.extents)}], {data.scope!r})"
                )
            case statements.BufferRealize():
                buffer = stmt.buffer
                region = ", ".join(f"{self.expr(r.min)}:{self.expr(r.min + r.extent)}" for r in stmt.bounds)
                return f"{self.name(buffer.data)} = realize({buffer.dtype}[{region}], {buffer.scope()!r})"
            case statements.AllReduce():
                return f"all_reduce({stmt.combiner.name}, [{self.list(stmt.values)}], {list(stmt.threads)})"
            case blocks.Bind():
                self.define(stmt.var)
                return f"{self.name(stmt.var)} = {self.expr(stmt.value)}"
            case blocks.Program():
                return f"with tiles(warps={stmt.warps}, stages={stmt.stages}):"
            case blocks.Block():
                return self._block(stmt)
        return ""

    def _block(self, stmt: Any) -> str:
        for place in blocks.writes(stmt):
            if blocks.is_tile(place) and place.buffer.data not in self.names:
                self.define(place.buffer.data)
        axes = blocks.axes_of(stmt.shape)
        loop = f"for {self.list(axes) or '()'} in tile({', '.join(map(str, stmt.shape))}):"
        if type(stmt) is blocks.Gemm:
            terms = f"{self.list(stmt.expressions)}, {blocks.DEPTH} < {stmt.depth}"
            return f"{loop} {self.expr(stmt.target)} = gemm({terms})"
        if isinstance(stmt, blocks.Fold):
            kind = type(stmt).__name__.lower() + "_backwards" * getattr(stmt, "reverse", False)
            terms = f"{stmt.combiner.name}, [{self.list(stmt.sources)}], {axes[stmt.axis]}"
            return f"{loop} {self.list(stmt.targets)} = {kind}({terms})"
        return loop


def format_expr(expr: PrimExpr) -> str:
    return _Printer().expr(expr)


def format_stmt(stmt: Stmt) -> str:
    printer = _Printer()
    run(printer.stmt(stmt, 0))
    return "\n".join(printer.lines)


def format_func(func: PrimFunc, name: str) -> str:
    printer = _Printer()
    parameters = []
    for parameter in func.params:
        buffer = func.buffer_map.get(parameter)
        variable = parameter if buffer is None else buffer.data
        printer.define(variable)
        kind = parameter.dtype if buffer is None else f"{buffer.dtype}[{printer.list(buffer.shape)}]"
        parameters.append(f"{printer.name(variable)}: {kind}")
    run(printer.stmt(func.body, 1))
    return "\n".join([f"def {name}({', '.join(parameters)}):", *printer.lines])
