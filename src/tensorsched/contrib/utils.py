"""Temporary folders."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's folder.
        shutil.rmtree(folder, ignore_errors=True)


class TempDirectory:
    """A new folder that is removed with this object. `custom_path` must not exist yet."""

    def __init__(self, custom_path: str | os.PathLike[str] | None = None) -> None:
        if custom_path is not None:
            os.mkdir(custom_path)
        self.temp_dir = os.path.abspath(custom_path or tempfile.mkdtemp())
        self.path = Path(self.temp_dir)
        self.remove = weakref.finalize(self, _remove, self.temp_dir, os.getpid())

    def relpath(self, name: str) -> str:
        """The full path of `name` in the folder."""
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __enter__(self) -> TempDirectory:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


tempdir = TempDirectory
