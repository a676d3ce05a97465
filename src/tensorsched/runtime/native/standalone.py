"""The runtime of an exported library when C calls it: the thread pool and scratch memory, and no Python."""

from __future__ import annotations

from tensorsched.runtime.native import pool, scratch
from tensorsched.runtime.native.records import Call, Failure, fail
from tensorsched.runtime.native.words import Words, address_of, atomic_load, c, invoke, replace

_WATCHING_FORKS = Words.static()


def run(entry: int, slots: Words) -> int:
    """Run a function and give its status."""
    if not atomic_load(_WATCHING_FORKS[0]) and replace(_WATCHING_FORKS[0], 0, True):
        c.pthread_atfork(0, 0, address_of(pool.forget_threads))
    call = Call.allocate()
    c.memset(call, 0, Call.SIZE)
    call.allocate_scratch = address_of(scratch.allocate)
    call.release_scratch = address_of(scratch.release)
    call.parallel = address_of(pool.parallel)
    call.call_packed = address_of(refuse_packed_call)
    invoke(entry, call, slots)
    return call.status


def refuse_packed_call(call: Call, number: int, words: Words) -> int:
    return fail(call, Failure.PYTHON, 0, 0)
