"""Machine code on disk, by a hash of all that went into it.

Any entry may be lost, and none is trusted blindly.

An entry is the SHA-256 of its key and contents, then the contents. It appears whole, by a rename. Entries lie
in folders that each get an equal share of the room, so that a write looks at few others.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from tensorsched.limits import MAX_CACHE_BYTES

FORMAT = 1
_FOLDERS = 64
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")
_DIGEST_BYTES = 32


def _private(folder: Path) -> Path:
    """Entries are run as code, so no other user may be able to write them."""
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return folder


def root_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorsched")
    return Path(os.path.expanduser(os.environ.get("TENSORSCHED_CACHE_DIR") or usual))


def _path_of(key: bytes) -> Path:
    root = root_folder()
    root.mkdir(0o700, parents=True, exist_ok=True)
    return _private(_private(root / f"kernels-{FORMAT}") / str(key[0] % _FOLDERS)) / key.hex()


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


def _make_room(folder: Path) -> None:
    """Drop what was used longest ago, and with it whatever a killed process has left half written."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if _OURS.fullmatch(entry.name)]
    room = MAX_CACHE_BYTES // _FOLDERS
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= max(status.st_size, 512 * status.st_blocks)
        if room < 0:
            os.unlink(path)


def cached(make: Callable[[], bytes], *inputs: str | bytes) -> bytes:
    """What `make` gave for these inputs before, or else gives now.

    A folder that cannot be used costs only time.
    """
    key = _digest(*(each.encode() if isinstance(each, str) else each for each in inputs))
    with contextlib.suppress(OSError):
        entry = (path := _path_of(key)).read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, contents := entry[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return contents
    contents = make()
    with contextlib.suppress(OSError):
        path = _path_of(key)
        handle, part = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
        with open(handle, "wb") as file:
            file.write(_digest(key, contents) + contents)
        os.replace(part, path)
        _make_room(path.parent)
    return contents
