"""The expressions of a kernel. Constants are worked out in Python, and builtins emit the rest."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from tensorsched.compiler import flow
from tensorsched.compiler.errors import (
    CompilationError,
    CompileTimeAssertionFailure,
    UnsupportedLanguageConstruct,
)
from tensorsched.compiler.source import Source
from tensorsched.language import debugging, dtypes, syntax
from tensorsched.language.arithmetic import cast
from tensorsched.language.builder import Builder
from tensorsched.language.constants import constexpr, unwrapped
from tensorsched.language.core import described, tensor

OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.MatMult: operator.matmul, ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
}
OPERATORS |= {ast.USub: operator.neg, ast.UAdd: operator.pos}
OPERATORS |= {ast.Invert: operator.invert, ast.Not: syntax.negated}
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

type Globals = dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]]  # The scope, name and value of each.


def matched(targets: Sequence[ast.expr], value: Any) -> Iterable[tuple[ast.expr, Any]]:
    """Each target of an unpacking, with its part of `value`."""
    names, items = list(targets), list(value)
    for position, target in enumerate(targets):
        end = position + len(items) - len(targets) + 1
        if isinstance(target, ast.Starred) and end >= position:
            names[position], items[position:end] = target.value, [items[position:end]]
    if len(items) != len(names):
        raise ValueError(f"There are {len(items)} values for these {len(names)} names.")
    return zip(names, items, strict=True)


class Evaluator:
    """Gives the value of a node by the `visit_` method for its type."""

    def __init__(self, builder: Builder, source: Source, variables: flow.Variables, read: Globals) -> None:
        self.builder, self.source, self.variables, self.globals_read = builder, source, variables, read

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

    def bind_constant(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        else:
            for each, item in matched(target.elts, value):
                self.bind_constant(each, item)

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
            try:
                return _readable(name, source.cells[name].cell_contents)
            except ValueError:
                raise NameError(f"`{name}` is not assigned yet in the function around the kernel.") from None
        scope = source.function.__globals__
        if name in scope:
            value = eval(name, scope)  # Unlike indexing, this carries out a `lazy import`.
            if not isinstance(value, ModuleType):
                self.globals_read[id(scope), name] = (scope, name, value)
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
        return OPERATORS[type(node.op)](self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return OPERATORS[type(node.op)](self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Any:
        return OPERATORS[type(node.ops[0])](self.visit(node.left), self.visit(node.comparators[0]))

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
