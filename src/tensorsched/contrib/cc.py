"""Linking with the system's C compiler."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorsched.runtime import export, system
from tensorsched.tir.reducer import as_tuple


def create_shared(
    output: Any, objects: Any, options: Sequence[str] | None = None, cc: str | None = None
) -> None:
    """Link object files, or compile C files, into the shared library `output`."""
    inputs = map(os.path.abspath, as_tuple(objects))  # A full path is never taken for an option.
    export.write(
        Path(output), system.link([], [*inputs, "-fPIC", *(options or ()), *system.LIBRARY_OPTIONS], cc)
    )
