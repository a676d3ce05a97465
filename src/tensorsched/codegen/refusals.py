"""The error for IR that no printer can write."""

from __future__ import annotations

from typing import Any

from tensorsched.error import TVMError
from tensorsched.tir.expr import Call


def cannot_print(node: Any, language: str) -> TVMError:
    if type(node) is Call:
        return TVMError(
            f"The intrinsic {node.op.name} has no meaning in {language} code. Use a target that has it, "
            "or say what it becomes with ir.register_intrin_lowering."
        )
    return TVMError(
        f"A {type(node).__name__} cannot be written as {language} code. Lower the function first."
    )
