"""A kernel's source: its syntax tree, its parameters, and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any, TypeAliasType, get_args

from tensorsched.error import TVMError
from tensorsched.language import dtypes
from tensorsched.language.constants import constexpr
from tensorsched.te.define import unannotated


class _Unchain(ast.NodeTransformer):
    """`a < b < c` is `a < b and b < c`, whose `and` works on tiles."""

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        pairs = zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True)
        parts: list[ast.expr] = [ast.copy_location(ast.Compare(a, [how], [b]), node) for (a, b), how in pairs]
        return node if len(parts) == 1 else ast.copy_location(ast.BoolOp(ast.And(), parts), node)


def assigned_names(nodes: Iterable[ast.AST]) -> list[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store)))


def is_constexpr(annotation: ast.expr) -> bool:
    return re.search(r"\bconstexpr\b", ast.unparse(annotation)) is not None


def _cells_of(function: Any) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


class Source:
    def __init__(self, function: FunctionType) -> None:
        self.function, self.file = function, function.__code__.co_filename
        try:
            self._lines, self._first = inspect.getsourcelines(function.__code__)
        except OSError:
            raise TVMError(
                f"@jit needs the source of {function.__name__}. Define it in a file or a notebook."
            ) from None
        self.signature = inspect.signature(unannotated(function), follow_wrapped=False)

    def parse(self) -> ast.FunctionDef:
        """A new tree, with the lines and columns of the file."""
        text = "".join(self._lines)
        is_indented = text[:1].isspace()
        module: Any = ast.parse("if 1:\n" * is_indented + text)
        tree = module.body[0].body[0] if is_indented else module.body[0]
        if not isinstance(tree, ast.FunctionDef) or tree.name != self.function.__code__.co_name:
            raise TVMError(
                f"@jit needs a function that is written with def, which {self.function.__name__} is not."
            )
        return _Unchain().visit(ast.increment_lineno(tree, self._first - 1 - is_indented))

    tree = functools.cached_property(parse)

    @functools.cached_property
    def lines(self) -> list[str]:
        """From the `def` on, without its indent."""
        indent = self.tree.col_offset
        own = self._lines[self.tree.lineno - self._first :]
        return [(line[indent:] if line[:indent].isspace() else line).rstrip() for line in own]

    @functools.cached_property
    def cells(self) -> dict[str, Any]:
        return _cells_of(self.function)

    def _evaluated_annotations(self) -> dict[str, Any]:
        """One that names something undefined stays as text, where Python would fail them all."""
        with contextlib.suppress(NameError):
            return self.function.__annotations__
        scope, found = dict(self.function.__globals__), {}
        for name, cell in _cells_of(self.function.__annotate__).items():
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                scope[name] = cell.cell_contents
        for each in ast.walk(self.tree.args):
            if isinstance(each, ast.arg) and each.annotation:
                found[each.arg] = ast.unparse(each.annotation)
                with contextlib.suppress(NameError):
                    found[each.arg] = eval(found[each.arg], scope)
        return found

    def _meaning(self, annotation: Any) -> Any:
        if isinstance(annotation, TypeAliasType):
            with contextlib.suppress(NameError):
                return self._meaning(annotation.__value__)
        if not isinstance(annotation, str):
            return constexpr if constexpr in get_args(annotation) else annotation  # As in `constexpr | None`.
        last = annotation.rpartition(".")[2]
        if last.startswith("constexpr"):
            return constexpr
        if last.lstrip("*") in dtypes.BY_NAME:
            return dtypes.from_name(last)
        if not re.search(r"\b(Tensor|pointer_type)\(", annotation):
            return None
        try:  # As `inspect.get_annotations` would.
            return eval(annotation, {**vars(builtins), **self.function.__globals__})
        except NameError as error:
            raise TVMError(
                f"The annotation {annotation} of {self.function.__name__} needs global names: {error}."
            ) from None

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        """What each parameter's annotation stands for, if it may mean something here."""
        evaluated = self._evaluated_annotations()
        return {name: self._meaning(evaluated.get(name)) for name in self.signature.parameters}
