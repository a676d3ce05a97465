"""Results kept on disk from one run to the next, for the slow reference data of tests."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

from tensorsched.error import TVMError
from tensorsched.runtime import cache

_DIGEST_BYTES = 32


def _folder() -> Path:
    """Loading a pickle runs code, so nobody else may be able to put one here."""
    folder = cache.root_folder() / "memoize"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise TVMError(f"{folder} is open to other users. Remove it, or set TENSORSCHED_CACHE_DIR elsewhere.")
    return folder


def _digest(contents: bytes) -> bytes:
    return hashlib.sha256(contents).digest()


def _without_slices(constant: Any) -> Any:
    """Code holds `a[1:]` as a constant, which version 2 of marshal cannot write."""
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_without_slices(constant.co_consts))
    if isinstance(constant, tuple):
        return tuple(map(_without_slices, constant))
    return repr(constant) if isinstance(constant, slice) else constant


def memoize(key: str, save_at_exit: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Remember a function's results by `key`, its code, its arguments, and the variables that it closes over.

    A result is always saved at once. A call is not remembered if any of this cannot be pickled.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def remembering(*arguments: Any, **keywords: Any) -> Any:
            try:
                captured = [cell.cell_contents for cell in function.__closure__ or ()]
                inputs = arguments, keywords, function.__defaults__, function.__kwdefaults__, captured
                # Version 2 of marshal does not depend on reference counts.
                identity = pickle.dumps((key, marshal.dumps(_without_slices(function.__code__), 2), inputs))
            except (pickle.PicklingError, AttributeError, TypeError, ValueError):
                return function(*arguments, **keywords)
            path = _folder() / _digest(identity).hex()
            with contextlib.suppress(Exception):  # An entry that is missing, damaged or stale is made again.
                entry = path.read_bytes()
                if entry[:_DIGEST_BYTES] == _digest(entry[_DIGEST_BYTES:]):
                    return pickle.loads(entry[_DIGEST_BYTES:])
            result = function(*arguments, **keywords)
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError, OSError):
                contents = pickle.dumps(result)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(_digest(contents) + contents)
                os.replace(file.name, path)
            return result

        return remembering

    return decorate
