"""Errors, the user's source positions, and the boundary that hides the compiler's frames."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_FROM_USER = "_raised_by_user_code"


class Span(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


def user_span() -> Span | None:
    """The innermost line being run that is neither tensorsched's nor PyTorch's, which calls operators."""
    frame: Any = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    return None if frame is None else Span(frame.f_code.co_filename, frame.f_lineno)


def located(message: str, span: Span | None) -> str:
    """`message`, followed by the line that it is about."""
    return message if span is None else f"{message}\n  at {span}"


class TVMError(RuntimeError):
    """A program, schedule or call that tensorsched refuses."""


class ArgumentError(TVMError):
    """A call that is refused before any of its work is done."""


class InternalError(TVMError):
    """A fault in tensorsched itself."""


def refusal(message: str) -> TVMError:
    """An error about the line of the user's program that is running."""
    return TVMError(located(message, user_span()))


def call_user[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a user's callback. What it raises reaches the user untouched."""
    try:
        return function(*arguments)
    except Exception as error:
        setattr(error, _FROM_USER, True)
        raise


def user_frames(error: BaseException, own_file: str | None = None) -> TracebackType | None:
    """The traceback of `error` without our frames, except those of a file that ends in `own_file`."""
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) or (own_file and file.endswith(own_file)):
            kept = TracebackType(kept, frame, frame.f_lasti, line)
    return kept


def refusing[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a function that runs among the user's code: a refusal's traceback keeps only the user's frames."""

    @functools.wraps(function)
    def entry(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except TVMError as error:
            if not isinstance(error, InternalError):
                error.__traceback__ = user_frames(error)
            raise

    return entry


def user_facing[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark an entry to the compiler: refusals lose its frames, and anything else is our bug."""

    @functools.wraps(function)
    def entry(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            assert error.__traceback__ is not None
            wrong_call = error.__traceback__.tb_next is None
            if wrong_call or hasattr(error, _FROM_USER) or isinstance(error, InternalError | Warning):
                raise
            if isinstance(error, TVMError):
                error.__traceback__ = None
                raise
            raise InternalError(
                f"This is a bug in tensorsched, not in your program: {function.__name__} failed with "
                f"{type(error).__name__}: {error}. Please report it with this traceback."
            ) from error

    return entry
