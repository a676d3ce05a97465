"""The target of a launch, from the device of its arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime.ndarray import NDArray
from tensorsched.target import BACK_ENDS, Target

_USUAL = {abi.CPU: "llvm", abi.CUDA: "cuda", abi.OPENCL: "opencl"}


def target_for(written: Any, arrays: Sequence[tuple[str, NDArray]]) -> Target:
    """`written` if there is one, else the usual one for the arrays' device, and with no arrays this CPU."""
    for name, array in arrays:
        if array.device != arrays[0][1].device:
            first = f"{arrays[0][0]} is on {arrays[0][1].device}"
            raise TVMError(
                f"The arrays of a kernel must be on one device, but {first} and {name} on {array.device}."
            )
    written = written or _USUAL[arrays[0][1].device.device_type if arrays else abi.CPU]
    target = _parsed(written) if isinstance(written, str) else Target(written)
    if target.kind.name not in BACK_ENDS:
        raise TVMError(f"There is no back end for {target.kind}. Launch on one of {', '.join(BACK_ENDS)}.")
    return target


_parsed = functools.lru_cache(Target)
