"""The native scratch pool. It keeps large blocks between calls, because fresh pages cost a fault each.

A kept block is one word in `_KEPT`: its page-aligned address, with its size class in the low bits. Threads
claim words atomically, so there is no lock to wait for, or to be left held by a fork.
"""

from __future__ import annotations

from tensorsched.runtime.native.records import Call, Failure, fail
from tensorsched.runtime.native.words import (
    Record,
    Words,
    atomic_add,
    atomic_load,
    c,
    exchange,
    invoke,
    replace,
)

MAX_KEPT_BYTES = 1 << 30
_PLACES = 512
_SMALL_BYTES = 32 << 10  # Up to here `malloc` reuses memory well by itself.
_ABSURD_BYTES = 1 << 46
_ALIGNMENT, _PAGE, _HUGE_PAGE = 64, 4096, 2 << 20
_ADVISE_HUGE_PAGES = 14


class Ledger(Record):
    kept_bytes: int
    evictions: int


_KEPT = Words.static(_PLACES)
_LEDGER = Ledger.static()


def allocate(call: Call, size: int, on_device: int) -> int:
    if call.status:
        return 0
    if size < 0 or size > _ABSURD_BYTES:
        return fail(call, Failure.DEVICE_MEMORY if on_device else Failure.HOST_MEMORY, size, 0)
    if on_device:
        return invoke(call.site.allocate_memory, call, max(size, _ALIGNMENT))
    block = c.malloc(size + _ALIGNMENT) if size <= _SMALL_BYTES else take(size + _ALIGNMENT)
    if not block:
        return fail(call, Failure.HOST_MEMORY, size, 0)
    start = block if size <= _SMALL_BYTES else block & -_PAGE
    address = Words(start + _ALIGNMENT & -_ALIGNMENT)
    address[-1] = -block if size <= _SMALL_BYTES else block
    return address


def release(call: Call, address: Words, on_device: int) -> None:
    if not address:
        return
    if on_device:
        invoke(call.site.release_memory, call, address)
    elif address[-1] < 0:
        c.free(-address[-1])
    else:
        keep(address[-1])


def bytes_of(block: int) -> int:
    """Four size classes to each doubling, so that at most a fifth of a block goes unused."""
    size_class = block & _PAGE - 1
    return _SMALL_BYTES // 4 * (4 + size_class % 4) << size_class // 4


def take(size: int) -> int:
    size_class = 0
    while bytes_of(size_class) < size:
        size_class += 1
    size = bytes_of(size_class)
    for place in range(_PLACES):
        block = atomic_load(_KEPT[place])
        if block & _PAGE - 1 == size_class and replace(_KEPT[place], block, 0):
            atomic_add(_LEDGER.kept_bytes, -size)
            return block
    start = Words.allocate()
    start[0] = 0
    c.posix_memalign(start, _HUGE_PAGE if size >= _HUGE_PAGE else _PAGE, size)
    if not start[0]:
        return 0
    if size >= _HUGE_PAGE:
        c.madvise(start[0], size, _ADVISE_HUGE_PAGES)
    return start[0] | size_class


def keep(block: int) -> None:
    size = bytes_of(block)
    if size > MAX_KEPT_BYTES:
        c.free(block & -_PAGE)
        return
    atomic_add(_LEDGER.kept_bytes, size)
    for _ in range(_PLACES):
        if atomic_load(_LEDGER.kept_bytes) <= MAX_KEPT_BYTES:
            break
        evict(0)
    for place in range(_PLACES):
        if not atomic_load(_KEPT[place]) and replace(_KEPT[place], 0, block):
            return
    evict(block)


def evict(successor: int) -> None:
    """Free the block in the next place, going round, and put `successor` there."""
    block = exchange(_KEPT[atomic_add(_LEDGER.evictions, 1) % _PLACES], successor)
    if block:
        atomic_add(_LEDGER.kept_bytes, -bytes_of(block))
        c.free(block & -_PAGE)
