"""Walk the statements of a kernel: its assignments, branches, loops and returns."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.compiler import flow
from tensorsched.compiler.errors import (
    CompilationError,
    UnsupportedLanguageConstruct,
)
from tensorsched.compiler.expressions import OPERATORS, Evaluator, Globals, matched
from tensorsched.compiler.source import Source, assigned_names, is_constexpr
from tensorsched.error import Span
from tensorsched.language import debugging, dtypes, syntax
from tensorsched.language.arithmetic import cast
from tensorsched.language.builder import Builder
from tensorsched.language.core import tensor

_DEEPEST_CALL = 32


class Returned(NamedTuple):
    value: Any
    node: ast.stmt | None


class Turn(ast.stmt):
    """Starts a copy of the body of an unrolled loop."""

    def __init__(self, loop: ast.For, value: Any) -> None:
        self.target, self.value = loop.target, value
        ast.copy_location(self, loop)


class Tracing:
    """One compilation. Calls of jit functions are compiled in place."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.depth = builder, 0
        self.globals: Globals = {}  # Those that were read.
        builder.inline = self.call

    def call(self, builder: Builder, source: Source, arguments: Mapping[str, Any]) -> Any:
        if self.depth == _DEEPEST_CALL:
            raise RecursionError(
                f"Calls are nested more than {_DEEPEST_CALL} deep. Recursion must end by a constexpr."
            )
        self.depth += 1
        outer = builder.span, builder.name
        try:
            returned = _Function(builder, source, dict(arguments), self.globals).block(source.tree.body)
        finally:
            self.depth -= 1
            builder.span, builder.name = outer
        return returned and returned.value


def _returns(nodes: Iterable[ast.AST]) -> list[ast.Return]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Return)]


class _Function(Evaluator):
    def __init__(self, builder: Builder, source: Source, variables: flow.Variables, read: Globals) -> None:
        super().__init__(builder, source, variables, read)
        self.is_last = False  # Whether the function ends with the statements that are being compiled.
        # What each loop has learnt, for when it is compiled again.
        self.general: dict[ast.AST, set[int]] = {}

    def block(self, body: Sequence[ast.stmt]) -> Returned | None:
        """What the statements return, if they do."""
        for position, node in enumerate(body):
            self.builder.span, self.builder.name = Span(self.source.file, node.lineno), "value"
            if isinstance(node, ast.If | ast.For) and _returns([node]):
                # What follows belongs to whichever side has not returned.
                return self.visit(node, body[position + 1 :], body is self.source.tree.body or self.is_last)
            if returned := self.visit(node):
                return returned
        return None

    def inner_block(self, body: Sequence[ast.stmt], is_last: bool) -> Returned | None:
        outer, self.is_last = self.is_last, is_last
        returned = self.block(body)
        self.is_last = outer
        return returned

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.builder.name = target.id
            self.variables[target.id] = syntax.assigned(value)
        elif isinstance(target, ast.Tuple | ast.List):
            for each, item in matched(target.elts, value):
                self.assign(each, item)
        else:
            message = (
                "A kernel can assign only to names. Make a new tile with tl.where, or write with tl.store."
            )
            raise UnsupportedLanguageConstruct(self.source, target, message)

    def value_for(self, target: ast.expr, node: ast.expr) -> Any:
        self.builder.name = getattr(target, "id", "value")
        return self.visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.value_for(node.targets[0], node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AugAssign(self, node: Any) -> None:
        old = self.visit(node.target)
        self.assign(node.target, OPERATORS[type(node.op)](old, self.value_for(node.target, node.value)))

    def visit_AnnAssign(self, node: Any) -> None:
        if node.value is None:
            return
        value = self.value_for(node.target, node.value)
        if is_constexpr(node.annotation):
            self.variables[node.target.id] = value
        else:
            self.assign(node.target, value)

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Call):
            self.visit(node.value, True)
        else:
            self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Assert(self, node: ast.Assert) -> None:
        debugging.device_assert(self.visit(node.test), self.visit(node.msg) if node.msg else "")

    def visit_Return(self, node: ast.Return) -> Returned:
        return Returned(node.value and self.visit(node.value), node)

    def visit_If(self, node: ast.If, rest: Sequence[ast.stmt] = (), is_last: bool = False) -> Returned | None:
        def side(body: Sequence[ast.stmt]) -> Returned | None:
            return self.inner_block([*body, *rest], is_last)

        condition = self.condition(node.test)
        if isinstance(condition, bool):
            return side(node.body if condition else node.orelse)
        branch, results, scopes = self.both(condition, lambda: side(node.body), lambda: side(node.orelse))
        if any(results):
            first, second = (each or Returned(None, None) for each in results)
            blamed = second.node or first.node
            if not is_last:
                raise UnsupportedLanguageConstruct(
                    self.source, blamed, "A kernel cannot return from inside a loop."
                )
            try:
                returned = Returned(branch.join("The result", first.value, second.value), blamed)
            except TypeError as error:
                raise CompilationError(self.source, blamed, str(error)) from None
            branch.finish()
            return returned
        self.variables = {}
        for name in (name for name in scopes[0] if name in scopes[1]):
            self.builder.name = name
            self.variables[name] = branch.join(f"`{name}`", scopes[0][name], scopes[1][name])
        branch.finish()
        return None

    def in_kernel(self, node: Any, compile_loop: Callable[..., flow.Variables], *own: str) -> None:
        """`compile_loop(loop, enter, run_body)` gives the variables that the body assigns, as they end up."""
        before = self.variables
        carried = {
            name: before[name] for name in assigned_names(node.body) if name in before and name not in own
        }

        def enter(values: flow.Variables) -> None:
            self.variables = {**before, **values}

        def run_body() -> flow.Variables:
            if returned := self.inner_block(node.body, False):
                raise UnsupportedLanguageConstruct(
                    self.source, returned.node, "A kernel cannot return from inside a loop."
                )
            return self.variables

        loop = flow.Loop(self.builder, carried, self.general.setdefault(node, set()))
        enter(compile_loop(loop, enter, run_body))
        for name in own:
            self.variables.pop(name, None)

    def visit_For(
        self, node: ast.For, rest: Sequence[ast.stmt] = (), is_last: bool = False
    ) -> Returned | None:
        values, unrolled = self.visit(node.iter), []
        if not isinstance(values, syntax.range):
            unrolled = [each for value in values for each in (Turn(node, value), *node.body)]
        elif isinstance(node.target, ast.Name):
            name = node.target.id
            self.in_kernel(
                node, lambda loop, enter, run: flow.counted_loop(loop, name, values, enter, run), name
            )
        else:
            raise TypeError("A loop over a range has one variable.")
        return self.inner_block([*unrolled, *node.orelse, *rest], is_last)

    def visit_Turn(self, node: Turn) -> None:
        self.bind_constant(node.target, node.value)

    def visit_While(self, node: ast.While) -> Returned | None:
        def test() -> tensor:
            return cast(self.condition(node.test), dtypes.int1)

        self.in_kernel(node, lambda loop, enter, run: flow.while_loop(loop, test, enter, run))
        return self.block(node.orelse)
