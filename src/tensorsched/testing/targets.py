"""Which targets tests can run on."""

from __future__ import annotations

import os
from typing import Any

import tensorsched

# "c" runs when a test names it. Tests written for TVM take any target but llvm for a GPU.
_DEFAULT_TARGETS = ("llvm", "cuda", "opencl")


def kind_of(target: Any) -> str:
    return str(target).strip().partition(" ")[0]


def _chosen_targets() -> list[str]:
    written = (target.strip() for target in os.environ.get("TVM_TEST_TARGETS", "").split(";"))
    return list(dict.fromkeys(filter(None, written)))


def wanted_targets() -> list[str]:
    """Those in the variable TVM_TEST_TARGETS, or else the usual ones, whether they are here or not."""
    return _chosen_targets() or list(_DEFAULT_TARGETS)


def device_enabled(target: Any) -> bool:
    """Whether this kind of target can be built and run here, and TVM_TEST_TARGETS does not leave it out."""
    kind, chosen = kind_of(target), _chosen_targets()
    if kind not in tensorsched.target.BACK_ENDS or (chosen and kind not in map(kind_of, chosen)):
        return False
    if kind == "c":
        from tensorsched.runtime.system import why_no_compiler

        return not why_no_compiler()
    return kind == "llvm" or tensorsched.device(kind).exist


def enabled_targets() -> list[tuple[str, Any]]:
    """Each wanted target that is here, with its device."""
    return [(target, tensorsched.device(target)) for target in wanted_targets() if device_enabled(target)]
