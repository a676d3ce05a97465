"""Bound inference, reductions, unwritten outputs and GPU schedules."""

import time

import numpy as np
import pytest

import tensorsched as tvm
import tensorsched.testing
from tensorsched import te

from .support import GPUS, check, ints, like, refusal_allowed, run, schedule, stale

# ---- Bound inference


@pytest.mark.parametrize("pattern", ["reversed", "rotated", "parabola", "truncmod"])
def test_compute_at_with_non_monotonic_index(pattern):
    """Bound inference: the region of an attached producer misses elements that are read."""
    index = {
        "reversed": lambda i, rem: 12 - i,
        "rotated": lambda i, rem: (i + 6) % 13,
        "parabola": lambda i, rem: (i - 6) * (i - 6) // 3,
        "truncmod": lambda i, rem: rem(i - 6, 4) + 3,
    }[pattern]
    a = ints(13)
    A = like(a, "A")
    B = te.compute((13,), lambda i: A[i] * 3, name="B")
    C = te.compute((13,), lambda i: B[index(i, te.truncmod)] + 1, name="C")
    s = schedule(C)
    outer, _ = s[C].split(C.op.axis[0], factor=4)
    s[B].compute_at(s[C], outer)
    check(run(s, [A, C], [a]), a[index(np.arange(13), np.fmod)] * 3 + 1)


def test_fused_then_split_producer_stays_small():
    """Bound blow-up: each piece of a fused, unevenly split loop recomputes the whole producer."""
    a = ints(2001, 251)
    A = like(a, "A")
    B = te.compute(a.shape, lambda i, j: A[i, j] * 3, name="B")
    C = te.compute(a.shape, lambda i, j: B[i, j] + j, name="C")
    s = schedule(C)
    outer, _ = s[C].split(s[C].fuse(*C.op.axis), factor=8)
    s[B].compute_at(s[C], outer)
    f = tvm.build(s, [A, C], target="llvm")
    x, y = tvm.nd.array(a), stale(a.shape, "int32", tvm.cpu(0))
    start = time.process_time()
    f(x, y)
    spent = time.process_time() - start
    check([y.numpy()], a * 3 + np.arange(251))
    assert spent < 1.0  # two rows a piece is 3e7 elements; all of B a piece is 3e10


# ---- Reductions


def test_rfactor_twice_with_uneven_splits():
    """rfactor: the tail guard and the `where` condition are lost in a second factoring."""
    a = ints(3, 131)
    A = like(a, "A")
    k = te.reduce_axis((0, 131), name="k")
    B = te.compute((3,), lambda i: te.sum(A[i, k], axis=k, where=k % 5 != 2), name="B")
    s = schedule(B)
    _, inner = s[B].split(k, factor=6)
    partial = s.rfactor(B, inner)
    _, inner = s[partial].split(s[partial].op.reduce_axis[0], factor=4)
    s.rfactor(partial, inner)
    check(run(s, [A, B], [a]), a[:, np.arange(131) % 5 != 2].sum(axis=1))


def test_rfactor_of_non_associative_reducer():
    """Reducer laws: rfactor regroups a custom reducer that is not associative."""
    a = ints(4, 10)
    A = like(a, "A")
    k = te.reduce_axis((0, 10), name="k")
    add_abs_twice = te.comm_reducer(
        lambda acc, v: acc + 2 * te.max(v, 0 - v), lambda t: tvm.tir.const(0, t), name="add_abs_twice"
    )
    B = te.compute((4,), lambda i: add_abs_twice(A[i, k], axis=k), name="B")
    want = 2 * np.abs(a).sum(axis=1)
    s = schedule(B)
    _, inner = s[B].split(k, factor=4)
    check(run(s, [A, B], [a]), want)
    with refusal_allowed():
        s.rfactor(B, inner)
        check(run(s, [A, B], [a]), want)


def test_tuple_reducer_reads_the_old_state():
    """Tuple reduction: one accumulator is overwritten before the other has read it."""
    a = np.random.default_rng(1).permutation(60).reshape(6, 10).astype("int32")
    A = like(a, "A")
    k = te.reduce_axis((0, 10), name="k")
    peak = te.comm_reducer(
        lambda x, y: (te.max(x[0], y[0]), tvm.tir.Select(y[0] > x[0], y[1], x[1])),
        lambda tv, ti: (te.min_value(tv), tvm.tir.const(-1, ti)),
        name="peak",
    )
    value, where = te.compute((6,), lambda i: peak((A[i, k], k.var), axis=k), name="P")
    s = schedule(value)
    s[value].split(k, factor=3)
    check(run(s, [A, value, where], [a]), a.max(axis=1), a.argmax(axis=1))


def test_parallel_over_a_reduction_axis():
    """Race: threads of a parallel reduction axis update the same accumulator."""
    a = ints(8192, 1024)
    A = like(a, "A")
    k = te.reduce_axis((0, 8192), name="k")
    B = te.compute((1024,), lambda j: te.sum(A[k, j], axis=k), name="B")
    want = a.sum(axis=0)
    s = schedule(B)
    s[B].reorder(k, B.op.axis[0])
    check(run(s, [A, B], [a]), want)
    with refusal_allowed():
        s[B].parallel(k)
        f = tvm.build(s, [A, B], target="llvm")
        x, y = tvm.nd.array(a), stale((1024,), "int32", tvm.cpu(0))
        stop = time.monotonic() + 1.0  # a race needs many tries to show on a busy machine
        while time.monotonic() < stop:
            f(x, y)
            check([y.numpy()], want)


# ---- Schedules that leave work undone


def test_attached_stage_that_is_also_an_argument():
    """Partial output: compute_at fills only the part of an argument that its consumer reads."""
    a = ints(11)
    A = like(a, "A")
    B = te.compute((11,), lambda i: A[i] * 3, name="B")
    C = te.compute((6,), lambda i: B[2 * i] + 1, name="C")
    want = (a * 3, a[::2] * 3 + 1)
    s = schedule(C)
    check(run(s, [A, B, C], [a]), *want)
    with refusal_allowed():
        s[B].compute_at(s[C], C.op.axis[0])
        check(run(s, [A, B, C], [a]), *want)


@pytest.mark.parametrize("how,size", [("factor", -4), ("factor", 0), ("nparts", -1)])
def test_split_size_that_is_not_positive(how, size):
    """Malformed schedule: a split by zero or less makes an empty loop or divides by zero."""
    a = ints(12)
    A = like(a, "A")
    B = te.compute((12,), lambda i: A[i] * 3, name="B")
    s = schedule(B)
    check(run(s, [A, B], [a]), a * 3)
    with refusal_allowed():
        s[B].split(B.op.axis[0], **{how: size})
        check(run(s, [A, B], [a]), a * 3)


# ---- GPU schedules


@pytest.mark.parametrize("target", GPUS)
def test_shared_tiles_with_ragged_edges(target):
    """Missing barrier: shared tiles are refilled in a loop while edge threads have no output."""
    a, b = ints(37, 45), ints(45, 29, seed=1)
    A, B = like(a, "A"), like(b, "B")
    k = te.reduce_axis((0, 45), name="k")
    C = te.compute((37, 29), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = schedule(C)
    tiles = [s.cache_read(t, "shared", [C]) for t in (A, B)]
    acc = s.cache_write(C, "local")
    ty, tx = te.thread_axis("threadIdx.y"), te.thread_axis("threadIdx.x")
    io, jo, ii, ji = s[C].tile(*s[C].op.axis, 12, 12)
    s[C].bind(io, te.thread_axis("blockIdx.y"))
    s[C].bind(jo, te.thread_axis("blockIdx.x"))
    s[C].bind(ii, ty)
    s[C].bind(ji, tx)
    s[acc].compute_at(s[C], ji)
    ko, _ = s[acc].split(s[acc].op.reduce_axis[0], factor=12)
    for t in tiles:
        s[t].compute_at(s[acc], ko)
        row, col = s[t].op.axis
        s[t].bind(s[t].split(row, nparts=12)[0], ty)
        s[t].bind(s[t].split(col, nparts=12)[0], tx)
    check(run(s, [A, B, C], [a, b], target), a @ b)


@pytest.mark.parametrize("threads", [13, 48])
@pytest.mark.parametrize("target", GPUS)
def test_cross_thread_max_with_odd_thread_count(target, threads):
    """Cross-thread reduction: with a count that is no power of two, absent lanes add zeros."""
    a = ints(60, 100) - 100  # all negative, so that a stray zero wins
    a[np.arange(60), np.arange(60)] = -7  # every thread holds the maximum of some row
    A = like(a, "A")
    k = te.reduce_axis((0, 100), name="k")
    B = te.compute((60,), lambda i: te.max(A[i, k], axis=k), name="B")
    s = schedule(B)
    partial = s.rfactor(B, s[B].split(k, factor=threads)[1])
    tx = te.thread_axis("threadIdx.x")
    s[B].bind(s[B].op.axis[0], te.thread_axis("blockIdx.x"))
    s[B].bind(s[B].op.reduce_axis[0], tx)
    s[partial].compute_at(s[B], s[B].op.reduce_axis[0])
    s[B].set_store_predicate(tx.var.equal(0))
    check(run(s, [A, B], [a], target), a.max(axis=1))


@pytest.mark.parametrize("target", GPUS)
def test_two_nested_loops_bound_to_one_thread_axis(target):
    """Illegal binding: two nested loops on the same thread index compute only the diagonal."""
    a = ints(8, 8)
    A = like(a, "A")
    B = te.compute((8, 8), lambda i, j: A[j, i] * 2, name="B")
    tx = te.thread_axis("threadIdx.x")
    s = schedule(B)
    s[B].bind(B.op.axis[0], tx)
    check(run(s, [A, B], [a], target), a.T * 2)
    with refusal_allowed():
        s[B].bind(B.op.axis[1], tx)
        check(run(s, [A, B], [a], target), a.T * 2)


@tvm.testing.parametrize_targets("llvm", "opencl", "cuda")
def test_virtual_threads_of_an_empty_axis_write_nothing(target):
    n = te.size_var("n")
    A = te.placeholder((n, 3), "int32", "A")
    B = te.compute((0, 3), lambda i, j: A[i, j] + 1, "B")
    total = te.compute((3,), lambda j: te.sum(B[k := te.reduce_axis((0, 0)), j], k), "total")
    s = schedule(total)
    s[B].bind(B.op.axis[0], te.thread_axis("vthread"))
    if target != "llvm":
        s[B].bind(B.op.axis[1], te.thread_axis("threadIdx.x"))
        s[total].bind(total.op.axis[0], te.thread_axis("threadIdx.x"))
    tvm.testing.check(s, [A, B, total], target, sizes={"n": 0})


@pytest.mark.parametrize("size", [0, 1, 5])
def test_a_reduction_may_start_past_its_end(size):
    n = te.size_var("n")
    A, k = te.placeholder((n,), "int32", "A"), te.reduce_axis((1, n), "k")
    B = te.compute((2,), lambda i: te.sum(A[k] - A[k - 1] + i, k), "B")
    tvm.testing.check(schedule(B), [A, B], "llvm", sizes={"n": size})


@pytest.mark.parametrize("shape", [(te.size_var("n"), te.size_var("m")), (4, 6)])
def test_two_loops_of_different_extents_cannot_share_a_block_tag(shape):
    A = te.placeholder(shape, "int32", "A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, "B")
    s = schedule(B)
    for axis in B.op.axis:
        s[B].bind(axis, te.thread_axis("blockIdx.x"))
    with pytest.raises(tvm.TVMError, match="only their diagonal would run"):
        tvm.lower(s, [A, B])
