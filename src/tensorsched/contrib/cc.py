"""Linking with the system's C compiler."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from tensorsched.runtime.system import run_compiler
from tensorsched.tir.reducer import as_tuple


def create_shared(
    output: Any, objects: Any, options: Sequence[str] | None = None, cc: str | None = None
) -> None:
    """Link object files, or compile C files, into the shared library `output`."""
    # A full path is never taken for an option.
    output, *inputs = map(os.path.abspath, (output, *as_tuple(objects)))
    run_compiler(
        ["-shared", "-fPIC", "-o", output, *inputs, *(options or ()), "-lm", "-pthread"], compiler=cc
    )
