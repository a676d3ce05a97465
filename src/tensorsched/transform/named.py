"""Steps of the pipeline that users may run by themselves, under TVM's names."""

from __future__ import annotations

from tensorsched.transform.context import Pass, builtin_pass
from tensorsched.transform.simplify import simplify


def Simplify() -> Pass:
    """Simplify indices and conditions, and remove statements that do nothing."""
    return builtin_pass("tir.Simplify", simplify, optional=True)
