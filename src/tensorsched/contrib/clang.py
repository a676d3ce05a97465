"""C++ as LLVM IR, for the `import_llvm` pragma."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorsched.contrib.utils import tempdir
from tensorsched.runtime import system


def create_llvm(
    inputs: Any, output: Any = None, options: Sequence[str] | None = None, cc: str = "clang"
) -> str:
    """The IR of a source file, or of C++ text. It is also written to `output`, if that is given."""
    with tempdir() as temp:
        if not os.path.isfile(inputs):
            (temp / "input.cc").write_text(inputs)
            inputs = temp / "input.cc"
        text = system.link(
            [], [os.path.abspath(inputs), "-S", "-emit-llvm", "-O2", *(options or ())], cc
        ).decode()
    if output is not None:
        Path(output).write_text(text)
    return text
