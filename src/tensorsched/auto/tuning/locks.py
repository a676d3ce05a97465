"""Keeping timings undisturbed, among all of one user's searches on this machine.

These are locks on files, which the system frees when their holder dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from tensorsched.target import Target


@contextlib.contextmanager
def _held(name: str, mode: int) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"tensorsched-{os.getuid()}-{quote(name, safe='')}.lock")
    with open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do it if the process had forked meanwhile.


def device_of(target: Target) -> str:
    """Which of this machine's devices a worker would run on."""
    if target.kind.name == "cuda":
        return f"cuda-{os.environ.get('CUDA_VISIBLE_DEVICES', '0').partition(',')[0]}"
    return target.kind.name if target.is_gpu else "cpu"


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Any number may compile at once, but not while the CPU is being timed."""
    with _held("cpu-queue", fcntl.LOCK_EX):
        pass  # Timings that wait go first. Else the compilers, overlapping, might never leave them a gap.
    with _held("cpu", fcntl.LOCK_SH):
        yield


@contextlib.contextmanager
def timing(device: str) -> Iterator[None]:
    with _held(f"{device}-queue", fcntl.LOCK_SH), _held(device, fcntl.LOCK_EX):
        yield
