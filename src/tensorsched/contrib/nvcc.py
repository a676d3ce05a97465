"""What a CUDA compute capability, such as "8.0", offers."""

from __future__ import annotations

import re

from tensorsched.error import TVMError


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)\.(\d+)(\.\w+)?", str(compute_version))
    if match is None:
        raise TVMError(f"Cannot read the compute version {compute_version!r}. Write one such as '8.0'.")
    return int(match[1]), int(match[2])


def have_fp16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (5, 3)


def have_int8(compute_version: str) -> bool:
    """Whether it has the four-way dot product of bytes."""
    return parse_compute_version(compute_version) >= (6, 1)


def have_tensorcore(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (7, 0)


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)
