"""Errors that point into a kernel's source."""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorsched.error import InternalError, TVMError, user_frames

if TYPE_CHECKING:
    from tensorsched.compiler.source import Source

_EXCERPT_LINES = 12
_BUILTINS_FILE = os.path.join("language", "core.py")


class CompilationError(TVMError):
    """A kernel that cannot be compiled. Its line and column count from the function's `def`."""

    def __init__(self, source: Source | None, node: ast.AST | None, error_message: str) -> None:
        self.node, self.error_message = node, error_message
        if source is None or not isinstance(node, ast.stmt | ast.expr):
            super().__init__(error_message)
            return
        self.src, top = "\n".join(source.lines), source.tree
        line, column = node.lineno - top.lineno + 1, node.col_offset - top.col_offset
        before = source.lines[line - 1].encode()[:column].decode(errors="ignore")  # Columns count bytes.
        caret = "".join(letter if letter == "\t" else " " for letter in before) + "^"
        heading = f"{source.file}:{node.lineno}: in {top.name}, at {line}:{len(before)}:"
        super().__init__("\n".join([heading, *source.lines[:line][-_EXCERPT_LINES:], caret, error_message]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None, None, str(self))


class CompileTimeAssertionFailure(CompilationError):
    """A `static_assert` that does not hold."""


class UnsupportedLanguageConstruct(CompilationError):
    """Python syntax that means nothing in a kernel."""


class OutOfResources(TVMError):
    """A kernel that needs more than its device has. `autotune` skips such a configuration."""


def compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark an entry to the compiler.

    Its errors and their causes keep the frames of the user and of a builtin.
    """

    @functools.wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except TVMError as error:
            each: BaseException | None = None if isinstance(error, InternalError) else error
            while each is not None:
                each.__traceback__ = user_frames(each, None if isinstance(each, TVMError) else _BUILTINS_FILE)
                each.__suppress_context__, each = True, each.__cause__
            raise

    return entry
