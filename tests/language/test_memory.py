"""Loads, stores, windows and atomic operations."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as triton
import tensorsched.language as tl

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]


@triton.jit
def padded_copies(sources, targets, n):
    lanes = tl.arange(0, 8)
    for i in tl.static_range(len(sources)):
        tl.store(targets[i] + lanes, tl.load(sources[i] + lanes, lanes < n, other=1), lanes != 6)


def test_masks_with_every_dtype(run):
    dtypes = ["bool", *INTEGERS, *FLOATS, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    sources = tuple(np.arange(5).astype(each) for each in dtypes)
    targets = tuple(np.zeros(8, each) for each in dtypes)
    run(padded_copies, (1,), sources, targets, 5)
    for target in targets:
        assert target.tolist() == np.array([0, 1, 2, 3, 4, 1, 0, 1]).astype(target.dtype).tolist()


@triton.jit
def in_order(X, Out):
    lanes = tl.arange(0, 64)
    before = tl.load(X + lanes)
    tl.store(X + 63 - lanes, before * 2)
    tl.debug_barrier()
    tl.store(Out + lanes, before + tl.load(X + lanes, volatile=True))
    tl.store(Out + 64 + lanes, tl.load(X.to(tl.pointer_type(tl.uint8)) + lanes, cache_modifier=".cg"))
    tl.store(Out + 128, (X + 3).to(tl.int64) - X.to(tl.int64))


def test_a_load_keeps_its_value_and_pointers_can_be_cast(run):
    x, out, old = np.arange(64, dtype="int32") * 9, np.zeros(129, "int32"), np.arange(64) * 9
    run(in_order, (1,), x, out)
    assert_array_equal(x, old[::-1] * 2)
    assert_array_equal(out, [*(old + x), *x.view("uint8")[:64], 12])


@triton.jit
def windows(X, Out, Total, rows, columns):
    block = tl.make_block_ptr(X, (rows, columns), (columns, 1), (-1, 2), (4, 4), (1, 0))
    at = tl.arange(0, 16).reshape(4, 4)
    tl.store(Out + at, tl.load(block, boundary_check=(0, 1), padding_option="nan"))
    source = tl.make_tensor_descriptor(X, [rows, columns], [columns, 1], [4, 4])
    tile = tl.load_tensor_descriptor(source, [1, 4])
    tl.store(Out + 16 + at, tile)
    tl.make_tensor_descriptor(Total, [3, 3], [3, 1], [4, 4]).atomic_add([1, 0], tile)
    row = tl.make_tensor_descriptor(X, [rows, columns], [columns, 1], [1, 4])
    tl.store(Out + 32 + at, row.gather(3 - tl.arange(0, 4), 2))
    last = tl.make_tensor_descriptor(Out + 48, [4, 4], [4, 1], [1, 4])
    last.scatter(tile + tl.zeros(source.block_type.shape, tl.float32), tl.arange(0, 4) ^ 1, 0)


def test_windows_pad_and_clip(run, normal):
    x, out, total = normal(3, 5), normal(4, 4, 4), np.ones((3, 3), "float32")
    run(windows, (1,), x, out, total, 3, 5)
    padded = np.pad(x, (0, 4))
    assert_array_equal(out[0], np.pad(x, 1, constant_values=np.nan)[:4, 3:])
    assert_array_equal(out[1:], [padded[1:5, 4:8], padded[3::-1, 2:6], padded[[2, 1, 4, 3], 4:8]])
    assert_array_equal(total, 1 + np.pad(padded[1:3, 4:7], [(1, 0), (0, 0)]))


def with_atomics(run, dtypes):
    narrowest = {"opencl": 4, "cuda": 2}.get(run.name, 1)
    return [each for each in dtypes if np.dtype(each).itemsize >= narrowest]


@triton.jit
def update_all(targets, sources, UPDATES: tl.constexpr):
    lanes = tl.arange(0, 8)
    for target, source in zip(targets, sources, strict=True):
        values = tl.load(source + tl.program_id(0) * 8 + lanes)
        for row, update in enumerate(UPDATES):
            update(target + row * 2 + lanes % 2, values, mask=lanes < 6)


@pytest.mark.parametrize("dtypes", [INTEGERS, FLOATS], ids=["integers", "floats"])
def test_atomic_updates_that_collide(run, dtypes):
    updates = {tl.atomic_add: np.add, tl.atomic_min: np.minimum, tl.atomic_max: np.maximum}
    if dtypes is INTEGERS:
        updates |= {tl.atomic_and: np.bitwise_and, tl.atomic_or: np.bitwise_or, tl.atomic_xor: np.bitwise_xor}
    dtypes = with_atomics(run, dtypes)
    sources = tuple(np.random.default_rng(0).integers(-9, 9, (3, 4, 2)).astype(each) for each in dtypes)
    targets = tuple(np.full((len(updates), 2), 3, each) for each in dtypes)
    run(update_all, (3,), targets, sources, tuple(updates))
    for target, source in zip(targets, sources, strict=True):
        values = np.concatenate([np.full((1, 2), 3, source.dtype), source[:, :3].reshape(-1, 2)])
        assert target.tolist() == [
            each.reduce(values, dtype=source.dtype).tolist() for each in updates.values()
        ]


@triton.jit
def exchange_all(arrays):
    lanes = tl.arange(0, 4)
    for X in arrays:
        wanted, new = tl.full((4,), 2, X.dtype.element_ty), (lanes + 20).to(X.dtype.element_ty)
        tl.store(X + 8 + lanes, tl.atomic_cas(X + lanes, wanted, new))
        tl.store(X + 12 + lanes, tl.atomic_xchg(X + 4 + lanes, new, sem="acquire", scope="cta"))


def test_exchanges_give_the_old_values(run):
    arrays = tuple(np.arange(16).astype(each) for each in with_atomics(run, INTEGERS + FLOATS))
    run(exchange_all, (1,), arrays)
    for array in arrays:
        assert array.tolist() == [0, 1, 22, 3, 20, 21, 22, 23, *range(8)]


@triton.jit
def compact(X, Out, Count, Tickets):
    x = tl.load(X + tl.program_id(0) * 32 + tl.arange(0, 32))
    tl.store(Out + tl.atomic_add(Count + tl.zeros((32,), tl.int32), 1, x > 0), x, x > 0)
    tl.store(Tickets + tl.atomic_add(Count + 1, 1), tl.program_id(0))


def test_each_atomic_add_draws_its_own_ticket(run, normal):
    x, out, count, tickets = normal(256), normal(256), np.zeros(2, "int32"), np.zeros(8, "int32")
    run(compact, (8,), x, out, count, tickets)
    assert count.tolist() == [(x > 0).sum(), 8]
    assert sorted(out[: count[0]]) == sorted(x[x > 0])
    assert sorted(tickets) == list(range(8))
