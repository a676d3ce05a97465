"""The native thread pool.

A parallel loop is cut into one share for each thread, so that a thread meets the same data in call after
call. Each takes pieces from its own share and then from the others', so nobody waits for a thread that is
slow or asleep. The pool serves one loop at a time; any other runs on its caller until the pool is free.
"""

from __future__ import annotations

from tensorsched.runtime.native.records import Call, nanoseconds
from tensorsched.runtime.native.words import (
    Record,
    Words,
    address_of,
    atomic_add,
    atomic_load,
    c,
    exchange,
    int32,
    invoke,
    pause,
    replace,
)

_MAX_THREADS = 1024
_PIECES_PER_SHARE = 16
_SPIN_NANOSECONDS = 20_000  # Then a waiting thread offers its core to others,
_AWAKE_NANOSECONDS = 300_000  # and then it sleeps.
_LINE = 16  # Words between values that different threads write: a pair of cache lines.
_MUTEX, _CONDITION = 128, 256  # Where a signal's pthread objects lie. Zeros are their initial state.


class Signal(Record):
    """A word that threads can wait on."""

    value: int
    sleepers: int


class Pool(Record):
    threads: int  # With the caller. Zero until they are started.
    is_open: int  # Whether the fields below describe a loop that may be joined.
    call: Call
    task: int
    words: int
    piece: int


_POOL = Pool.static()
_BUSY = Words.static(_LINE)
_SHARES = Words.static(_MAX_THREADS * _LINE)  # The next iteration of each share, then its end.
_LOOPS = Signal.static(24)  # How many loops have been offered.
_HELPERS = Signal.static(24)  # How many pool threads are inside the current loop.
_SIGNAL_BYTES = 24 * Signal.SIZE


def parallel(call: Call, task: int, words: int, count: int) -> None:
    begin = 0
    while begin < count and not atomic_load(call.status):
        if count - begin > 1 and not atomic_load(_BUSY[0]) and replace(_BUSY[0], 0, 1):
            share_out(call, task, words, begin, count)
            exchange(_BUSY[0], 0)
            return
        end = min(begin + max(count // _PIECES_PER_SHARE, 1), count)
        invoke(task, call, words, begin, end)
        begin = end


def share_out(call: Call, task: int, words: int, begin: int, end: int) -> None:
    if not _POOL.threads:
        start_threads()
    threads = _POOL.threads
    length = (end - begin) // threads
    longer_shares = (end - begin) % threads
    for thread in range(threads):
        _SHARES[thread * _LINE] = begin
        begin += length + (thread < longer_shares)
        _SHARES[thread * _LINE + 1] = begin
    _POOL.call = call
    _POOL.task = task
    _POOL.words = words
    _POOL.piece = max(length // _PIECES_PER_SHARE, 1)
    exchange(_POOL.is_open, True)
    atomic_add(_LOOPS.value, 1)
    wake(_LOOPS)
    work(0)
    # A helper counts itself in before it looks, so it either sees the loop closed or is waited for.
    exchange(_POOL.is_open, False)
    helpers = atomic_load(_HELPERS.value)
    while helpers:
        helpers = wait_for_change(_HELPERS, helpers)


def work(thread: int) -> None:
    call = _POOL.call
    piece = _POOL.piece
    for step in range(_POOL.threads):
        share = _SHARES.at((thread + step) % _POOL.threads * _LINE)
        while atomic_load(share[0]) < share[1] and not atomic_load(call.status):
            begin = atomic_add(share[0], piece)
            if begin < share[1]:
                invoke(_POOL.task, call, _POOL.words, begin, min(begin + piece, share[1]))


def serve(thread: int) -> None:
    """The life of a pool thread."""
    seen = 0
    while True:
        seen = wait_for_change(_LOOPS, seen)
        atomic_add(_HELPERS.value, 1)
        if atomic_load(_POOL.is_open):
            work(thread)
        if atomic_add(_HELPERS.value, -1) == 1:
            wake(_HELPERS)


def wait_for_change(signal: Signal, old: int) -> int:
    start = nanoseconds()
    waited = 0
    while atomic_load(signal.value) == old and waited < _AWAKE_NANOSECONDS:
        if waited < _SPIN_NANOSECONDS:
            pause()
        else:
            c.sched_yield()
        waited = nanoseconds() - start
    if atomic_load(signal.value) == old:
        c.pthread_mutex_lock(signal + _MUTEX)
        atomic_add(signal.sleepers, 1)
        while atomic_load(signal.value) == old:
            c.pthread_cond_wait(signal + _CONDITION, signal + _MUTEX)
        atomic_add(signal.sleepers, -1)
        c.pthread_mutex_unlock(signal + _MUTEX)
    return atomic_load(signal.value)


def wake(signal: Signal) -> None:
    if atomic_load(signal.sleepers):
        # Once the mutex has been free, whoever was counted is waiting on the condition.
        c.pthread_mutex_lock(signal + _MUTEX)
        c.pthread_mutex_unlock(signal + _MUTEX)
        c.pthread_cond_broadcast(signal + _CONDITION)


def start_threads() -> None:
    wanted = min(wanted_threads(), _MAX_THREADS)
    handle = Words.allocate()
    _POOL.threads = 1
    while _POOL.threads < wanted:
        if int32(c.pthread_create(handle, 0, address_of(serve), _POOL.threads)):
            break
        c.pthread_detach(handle[0])
        _POOL.threads += 1


def wanted_threads() -> int:
    setting = number_in(c.getenv("TENSORSCHED_NUM_THREADS"))
    if setting <= 0:
        setting = number_in(c.getenv("TVM_NUM_THREADS"))
    if setting > 0:
        return setting
    mask = Words.allocate(_MAX_THREADS // 8)
    if int32(c.sched_getaffinity(0, _MAX_THREADS, mask)):
        return 1
    allowed = 0
    for cpu in range(_MAX_THREADS * 8):
        allowed += mask[cpu // 64] >> cpu % 64 & 1
    return allowed


def number_in(text: int) -> int:
    return c.atol(text) if text else 0


def forget_threads() -> None:
    """In the child of a fork, which has none of the threads: start afresh at the next loop."""
    c.memset(_POOL, 0, Pool.SIZE)
    c.memset(_LOOPS, 0, _SIGNAL_BYTES)
    c.memset(_HELPERS, 0, _SIGNAL_BYTES)
    _BUSY[0] = 0
