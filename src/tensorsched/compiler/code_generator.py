"""Walk a kernel's syntax tree. Constants are worked out in Python, and builtins emit the rest."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from tensorsched.compiler import flow
from tensorsched.compiler.errors import (
    CompilationError,
    CompileTimeAssertionFailure,
    UnsupportedLanguageConstruct,
)
from tensorsched.compiler.source import Source, assigned_names, is_constexpr
from tensorsched.error import Span
from tensorsched.language import debugging, dtypes, syntax
from tensorsched.language.arithmetic import cast
from tensorsched.language.builder import Builder
from tensorsched.language.constants import constexpr, unwrapped
from tensorsched.language.core import described, tensor

_DEEPEST_CALL = 32
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.MatMult: operator.matmul, ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
}
_OPERATORS |= {ast.USub: operator.neg, ast.UAdd: operator.pos}
_OPERATORS |= {ast.Invert: operator.invert, ast.Not: syntax.negated}
_CONVERSIONS: dict[str, Callable[[Any], str]] = {"r": repr, "s": str, "a": ascii}  # As in f"{x!r}".
_PYTHON = (
    "abs all any bool divmod enumerate float getattr hasattr int isinstance len list pow reversed round "
    "sorted str sum tuple zip"
)
_BUILTINS = {name: getattr(builtins, name) for name in _PYTHON.split()}
_BUILTINS |= {**syntax.REPLACED, "print": debugging.device_print}
_ADVICE = {
    ast.Break: "Put the condition in a while loop instead.",
    ast.Continue: "Put the rest of the body under an `if` instead.",
}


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
        self.globals: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}  # Those that were read.
        builder.inline = self.call

    def call(self, builder: Builder, source: Source, arguments: Mapping[str, Any]) -> Any:
        if self.depth == _DEEPEST_CALL:
            raise RecursionError(
                f"Calls are nested more than {_DEEPEST_CALL} deep. Recursion must end by a constexpr."
            )
        self.depth += 1
        outer = builder.span, builder.name
        try:
            returned = _Function(self, builder, source, dict(arguments)).block(source.tree.body)
        finally:
            self.depth -= 1
            builder.span, builder.name = outer
        return returned and returned.value


def _returns(nodes: Iterable[ast.AST]) -> list[ast.Return]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Return)]


def _matched(targets: Sequence[ast.expr], value: Any) -> Iterable[tuple[ast.expr, Any]]:
    """Each target of an unpacking, with its part of `value`."""
    names, items = list(targets), list(value)
    for position, target in enumerate(targets):
        end = position + len(items) - len(targets) + 1
        if isinstance(target, ast.Starred) and end >= position:
            names[position], items[position:end] = target.value, [items[position:end]]
    if len(items) != len(names):
        raise ValueError(f"There are {len(items)} values for these {len(names)} names.")
    return zip(names, items, strict=True)


class _Function:
    def __init__(self, tracing: Tracing, builder: Builder, source: Source, variables: flow.Variables) -> None:
        self.tracing, self.builder, self.source, self.variables = tracing, builder, source, variables
        # What each loop has learnt, for when it is compiled again.
        self.general: dict[ast.AST, set[int]] = {}

    def visit(self, node: Any, *more: Any) -> Any:
        visitor = getattr(self, f"visit_{type(node).__name__}", None)
        if visitor is None:
            message = (
                f"A kernel cannot use Python's {type(node).__name__} syntax. {_ADVICE.get(type(node), '')}"
            )
            raise UnsupportedLanguageConstruct(self.source, node, message.strip())
        try:
            return visitor(node, *more)
        except CompilationError:
            raise
        except Exception as error:
            raise CompilationError(self.source, node, str(error) or type(error).__name__) from None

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

    is_last = False  # Whether the function ends with the statements that are being compiled.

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
            for each, item in _matched(target.elts, value):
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
        self.assign(node.target, _OPERATORS[type(node.op)](old, self.value_for(node.target, node.value)))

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

    def condition(self, node: ast.expr) -> Any:
        """A bool if it is known already, and else a scalar."""
        value = self.visit(node)
        if not isinstance(value, tensor) or (
            value.numel == 1 and self.builder.known(value.expr, ()) is not None
        ):
            return bool(value)
        if value.numel > 1:
            raise TypeError(f"A condition must be one value, but this is {described(value)}. Use tl.where.")
        return cast(value.item(), dtypes.int1)  # type: ignore[attr-defined]

    def both(self, condition: tensor, *sides: Callable[[], Any]) -> tuple[flow.Branch, list[Any], list[Any]]:
        """Compile each side from the same variables. Gives the branch, their results and their variables."""
        before, blocks, results, scopes = self.variables, [], [], []
        for side in sides:
            self.variables = dict(before)
            with self.builder.block() as emitted:
                results.append(side())
            blocks.append(emitted)
            scopes.append(self.variables)
        self.variables = before
        return flow.Branch(self.builder, condition, blocks), results, scopes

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

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.condition(node.test)
        if isinstance(condition, bool):
            return self.visit(node.body if condition else node.orelse)
        branch, results, _ = self.both(
            condition, lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )
        value = branch.join("The value", *results)
        branch.finish()
        return value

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

    def bind_constant(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        else:
            for each, item in _matched(target.elts, value):
                self.bind_constant(each, item)

    def visit_While(self, node: ast.While) -> Returned | None:
        def test() -> tensor:
            return cast(self.condition(node.test), dtypes.int1)

        self.in_kernel(node, lambda loop, enter, run: flow.while_loop(loop, test, enter, run))
        return self.block(node.orelse)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        name, source = node.id, self.source
        if name in self.variables:
            return self.variables[name]
        if name in source.function.__code__.co_varnames:
            raise NameError(
                f"`{name}` is not defined here. Assign it first, and outside any loop or lone branch."
            )
        if name in source.cells:
            return _readable(name, source.cells[name].cell_contents)
        scope = source.function.__globals__
        if name in scope:
            value = eval(name, scope)  # Unlike indexing, this carries out a `lazy import`.
            if not isinstance(value, ModuleType):
                self.tracing.globals[id(scope), name] = (scope, name, value)
            return _readable(name, value)
        if name not in _BUILTINS:
            raise NameError(f"`{name}` is not defined.")
        return _BUILTINS[name]

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        groups = (self.visit(x.value) if isinstance(x, ast.Starred) else [self.visit(x)] for x in nodes)
        return [item for group in groups for item in group]

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.items(node.elts))

    def visit_List(self, node: ast.List) -> Any:
        return self.items(node.elts)

    def visit_ListComp(self, node: ast.ListComp, level: int = 0) -> Any:
        if level == len(node.generators):
            return self.items([node.elt])
        clause, outer = node.generators[level], self.variables
        found: list[Any] = []
        values = self.visit(clause.iter)
        for value in values.unrolled() if isinstance(values, syntax.range) else values:
            self.variables = dict(outer)
            self.bind_constant(clause.target, value)
            found += self.visit_ListComp(node, level + 1) if all(map(self.visit, clause.ifs)) else []
        self.variables = outer
        return found

    visit_GeneratorExp = visit_ListComp

    def visit_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(self.items(node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.visit(node.value)
        value = _CONVERSIONS[chr(node.conversion)](value) if node.conversion >= 0 else value
        return format(value, self.visit(node.format_spec) if node.format_spec else "")

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return unwrapped(self.visit(node.value)[self.visit(node.slice)])

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return unwrapped(syntax.attribute(self.visit(node.value), node.attr))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _OPERATORS[type(node.op)](self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return _OPERATORS[type(node.op)](self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Any:
        return _OPERATORS[type(node.ops[0])](self.visit(node.left), self.visit(node.comparators[0]))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        operands = (lambda each=each: self.visit(each) for each in node.values)
        return syntax.connected(isinstance(node.op, ast.And), *operands)

    def visit_Call(self, node: ast.Call, is_dropped: bool = False) -> Any:
        function, arguments = self.visit(node.func), self.items(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            keywords.update({keyword.arg: value} if keyword.arg else value)
        name = getattr(function, "__name__", ast.unparse(node.func))
        if is_dropped and (advice := getattr(function, "unused_result", None)) is not None:
            raise ValueError(f"The result of {name} is not being used. {advice}".strip())
        try:
            return unwrapped(function(*arguments, **keywords))
        except debugging.StaticAssertion as failure:
            raise CompileTimeAssertionFailure(self.source, node, str(failure)) from None
        except CompilationError as error:
            message = (
                error.error_message if error.__cause__ else f"In this call of {name}: {error.error_message}"
            )
            raise type(error)(self.source, node, message) from error
        except Exception as error:
            raise CompilationError(self.source, node, str(error) or type(error).__name__) from error


def _readable(name: str, value: Any) -> Any:
    """A kernel reads only what cannot be mistaken for a variable that it would follow from call to call."""
    is_fixed = isinstance(value, ModuleType | type | constexpr | dtypes.dtype)
    if not is_fixed and not getattr(value, "is_for_kernels", False):
        remedy = (
            "Decorate it with @jit or @constexpr_function"
            if callable(value)
            else f"Write {name} = tl.constexpr(...)"
        )
        raise NameError(
            f"Cannot access global variable {name} from a kernel. {remedy}, or pass it as an argument."
        )
    return unwrapped(value)
