import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.language as tl
from tensorsched import te
from tensorsched.runtime import cache, llvm


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_both_front_ends_are_compiled_once(folder, monkeypatch):
    def fill(out, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    def results(value):
        A, out = te.compute((1,), lambda i: te.const(value), name="A"), np.zeros(2, "int32")
        ts.build(te.create_schedule(A.op), [A])(out[:1])
        ts.jit(fill)[(1,)](out[1:], value)
        return out.tolist()

    assert (results(3), results(4), len(entries(folder))) == ([3, 3], [4, 4], 4)
    monkeypatch.delattr(llvm, "optimise")
    assert results(3) == [3, 3]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.rglob("*")))


def test_the_processor_is_part_of_the_key(folder):
    A = te.compute((1,), lambda i: i, name="A")
    for target in ("llvm", "llvm -mcpu=generic", "llvm"):
        ts.build(te.create_schedule(A.op), [A], target)
    assert len(entries(folder)) == 2


def test_the_usual_folder_is_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("TENSORSCHED_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.cached(lambda: b"code", "key")
    assert len(entries(tmp_path / "tensorsched")) == 1


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"!"])
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.cached(lambda: b"code", "key")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached(lambda: b"again", "key") == cache.cached(lambda: b"never", "key") == b"again"


def test_a_folder_that_cannot_be_written_or_trusted(folder, monkeypatch):
    cache.cached(lambda: b"code", "key")
    next(folder.iterdir()).chmod(0o777)
    assert cache.cached(lambda: b"fresh", "key") == b"fresh"
    next(folder.iterdir()).chmod(0o700)

    def refuse(*arguments):
        raise OSError("Read-only file system")

    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert [cache.cached(lambda: b"fresh", key) for key in ("key", "other")] == [b"code", b"fresh"]
    monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(entries(folder)[0]))
    assert cache.cached(lambda: b"fresh", "key") == b"fresh"


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "_FOLDERS", 1)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 350_000)
    for key in "abcad":
        cache.cached(lambda key=key: key.encode() * 100_000, key)
        time.sleep(0.01)
        (entries(folder)[0].parent / "notes.txt").touch()
    assert sorted(path.read_bytes()[-1:] for path in entries(folder)) == [b"", b"a", b"c", b"d"]


def test_writers_that_race_and_are_killed(folder):
    program = """if 1:
        import itertools
        from tensorsched.runtime import cache
        cache._FOLDERS, cache.MAX_CACHE_BYTES = 1, 2**20
        print(flush=True)
        for n in itertools.count():
            assert cache.cached(lambda: bytes([n % 9]) * 200_000, str(n % 9)) == bytes([n % 9]) * 200_000"""
    writers = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        time.sleep(0.1)
        writer.kill()
        writer.communicate()
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL] * 3
    assert sum(path.stat().st_size for path in entries(folder)) < 2**20 + 3 * 210_000
