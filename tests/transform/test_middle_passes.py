"""The shape of the code that the passes between lowering and the back ends leave."""

import re

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir
from tensorsched.testing import check
from tensorsched.tir.walk import statements
from tensorsched.transform.barriers import is_barrier
from tensorsched.transform.pipeline import prepare_module

thread = te.thread_axis


def found(kind, root):
    return [stmt for stmt in statements(root) if isinstance(stmt, kind)]


def prepared(s, args, target="llvm"):
    return prepare_module(ts.lower(s, args), ts.target.Target(target))["main"].body


def barriers(root):
    return sum(map(is_barrier, statements(root)))


@pytest.mark.parametrize("size", [21, te.var("n")])
@pytest.mark.parametrize("is_padded", [False, True])
def test_tails_stay_vectorized(size, is_padded):
    A = te.placeholder((size,), name="A")
    B = te.compute((size,), lambda i: te.if_then_else(i > 0, A[i - 1], 0) if is_padded else A[i], name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(B.op.axis[0], 8)[1])
    full, edge = found(tir.BufferStore, prepared(s, [A, B]))
    assert full.value.dtype == "float32x8" and full.predicate is None
    assert isinstance(full.value, tir.BufferLoad)
    is_shortened = isinstance(size, int) and not is_padded
    assert edge.value.dtype == ("float32x5" if is_shortened else "float32x8")
    assert (edge.predicate is None) == is_shortened
    check(s, [A, B])


def test_a_call_with_no_vector_form_keeps_its_loop():
    B = te.compute((8,), lambda i: tir.call_extern("int32", "abs", i - 4), name="B")
    s, got = te.create_schedule(B.op), np.zeros(8, "int32")
    s[B].vectorize(B.op.axis[0])
    ts.build(s, [B])(got)
    np.testing.assert_array_equal(got, abs(np.arange(8) - 4))


@pytest.mark.parametrize("size", [2048, te.var("n")])
def test_a_chain_of_stages_takes_turns_in_two_buffers(size):
    tensors = [te.placeholder((size,), "int32", "A")]
    for _ in range(6):
        tensors.append(te.compute((size,), lambda i: tensors[-1][size - 1 - i] + i))
    s, args = te.create_schedule(tensors[-1].op), [tensors[0], tensors[-1]]
    assert len(found(tir.Allocate, prepared(s, args))) == 2
    check(s, args)


def tiled_product(size, virtual=1):
    A, B = te.placeholder((size, size), "int32", "A"), te.placeholder((size, size), "int32", "B")
    k = te.reduce_axis((0, size), "k")
    C = te.compute((size, size), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s, y, x = te.create_schedule(C.op), thread("threadIdx.y"), thread("threadIdx.x")
    total = s.cache_write(C, "local")
    row, column, i, j = s[C].tile(*C.op.axis, 4, 4 * virtual)
    tags = [thread("blockIdx.y"), thread("blockIdx.x"), y, thread("vthread"), x]
    for axis, tag in zip([row, column, i, *s[C].split(j, 4)], tags, strict=True):
        s[C].bind(axis, tag)
    s[total].compute_at(s[C], s[C].leaf_iter_vars[-1])
    step = s[total].split(k, 4)[0]
    caches = [s[s.cache_read(each, "shared", [total])] for each in (A, B)]
    for cache in caches:
        cache.compute_at(s[total], step)
        cache.bind(cache.op.axis[0], y)
        cache.bind(cache.split(cache.op.axis[1], 4)[1], x)
    return s, [A, B, C], caches


@pytest.mark.parametrize("size", [16, 18])
@pytest.mark.parametrize("is_doubled", [False, True])
def test_barriers_are_few_and_outside_guards(size, is_doubled, on_gpu):
    s, args, caches = tiled_product(size)
    for cache in caches if is_doubled else ():
        cache.double_buffer()
    body = prepared(s, args, on_gpu.target)
    (steps,) = [loop for loop in found(tir.For, body) if barriers(loop)]
    assert barriers(body) == barriers(steps) == (1 if is_doubled else 2)
    assert not any(map(barriers, found(tir.IfThenElse, body)))
    shared = [each.constant_bytes for each in found(tir.Allocate, body) if each.buffer_var.scope == "shared"]
    assert shared == [128 if is_doubled else 64] * 2
    on_gpu(s, args)


def test_virtual_threads_share_their_loads_and_keep_their_own_registers(on_gpu):
    s, args, _ = tiled_product(18, virtual=2)
    body = prepared(s, args, on_gpu.target)
    repeated = [loop for loop in found(tir.For, body) if loop.loop_var.name == "vthread.s"]
    assert {store.buffer.name for loop in repeated for store in found(tir.BufferStore, loop)} == {
        "C",
        "C.local",
    }
    assert [x.constant_bytes for x in found(tir.Allocate, body) if x.buffer_var.scope == "local"] == [8]
    assert barriers(body) == 2
    on_gpu(s, args)


def test_double_buffering_on_a_cpu():
    A = te.placeholder((te.var("n"),), "int32", "A")
    B = te.compute(A.shape, lambda i: A[i] * 2, name="B")
    s = te.create_schedule(B.op)
    cache = s[s.cache_read(A, "local", [B])]
    cache.compute_at(s[B], s[B].split(B.op.axis[0], 4)[0])
    cache.double_buffer()
    assert [each.constant_bytes for each in found(tir.Allocate, prepared(s, [A, B]))] == [32]
    for size in (0, 3, 13):
        check(s, [A, B], sizes={"n": size})


def test_a_double_buffer_within_the_producer_of_another():
    A = te.placeholder((3, 2), "int32", "A")
    B = te.compute((3, 2), lambda i, x: A[i, x] + 1, name="B")
    C = te.compute((4, 3, 2), lambda j, i, x: B[i, 1 - x] * j, name="C")
    D = te.compute((4, 3, 2), lambda j, i, x: C[j, i, 1 - x], name="D")
    s = te.create_schedule(D.op)
    s[C].compute_at(s[D], D.op.axis[1])
    s[B].compute_at(s[C], C.op.axis[1])
    s[B].double_buffer()
    s[C].double_buffer()
    check(s, [A, D])


def test_a_huge_buffer_is_not_allocated_for_a_branch_that_is_not_taken():
    A, builder = te.placeholder((1,), "int32", "A"), tir.ir_builder.create()

    def body(inputs, outputs):
        a, b = map(builder.buffer_ptr, (*inputs, *outputs))
        b[0] = 5
        with builder.if_scope(a[0] > 0):
            huge = builder.allocate("int32", (2**46,), "huge", "global")
            huge[a[0]] = 1
            b[0] = huge[1]
        return builder.get()

    B, b = te.extern((1,), [A], body, dtype="int32"), np.zeros(1, "int32")
    ts.build(te.create_schedule(B.op), [A, B])(np.zeros(1, "int32"), b)
    assert b[0] == 5


def row_sums(columns, threads=None):
    A, k = te.placeholder((3, columns), "int32", "A"), te.reduce_axis((0, columns), "k")
    B = te.compute((3,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s, x = te.create_schedule(B.op), thread("threadIdx.x")
    s[B].bind(B.op.axis[0], thread("blockIdx.x"))
    s[B].bind(s[B].split(k, threads)[1] if threads else k, x)
    s[B].set_store_predicate(x.var.equal(0))
    return s, [A, B]


@pytest.mark.parametrize(("threads", "waits"), [(7, 0), (32, 0), (128, 1)])
def test_cuda_reduces_by_shuffles(threads, waits, on_gpu):
    s, args = row_sums(300, threads)
    assert ("shfl" in on_gpu(s, args)) == (on_gpu.target == "cuda")
    assert barriers(prepared(s, args, "cuda")) == waits


def test_a_reduction_needs_a_constant_number_of_threads():
    with pytest.raises(ts.TVMError, match=r"constant number of them. Bind a loop.*\n  at .*test_middle"):
        ts.build(*row_sums(te.var("n")), "opencl")


def test_a_barrier_in_a_loop_whose_length_differs_between_threads():
    N, A = te.placeholder((4,), "int32", "N"), te.placeholder((64,), "int32", "A")

    def row(i):
        k = te.reduce_axis((0, N[i]), "k")
        return te.sum(A[k % 64], axis=k)

    B = te.compute((4,), row, name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], thread("threadIdx.x"))
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], s[B].split(B.op.reduce_axis[0], 4)[0])
    with pytest.raises(ts.TVMError, match=r"inside the loop k.outer.*Attach the shared stage outside"):
        ts.build(s, [N, A, B], "opencl")


def test_a_serial_loop_around_a_kernel_stays_on_the_host(on_gpu):
    B = te.compute((3, 8), lambda i, j: i * j, name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[1], thread("threadIdx.x"))
    assert "for " not in on_gpu(s, [B])


def test_a_shifted_tile_of_symbolic_sizes_has_a_version_without_guards():
    A, B = (te.placeholder((te.var(name), te.var("depth")), name=name.upper()) for name in "ab")
    C = te.compute((A.shape[0], B.shape[0]), lambda i, j: A[i, 0] * B[j, 0], name="C")
    s = te.create_schedule(C.op)
    rows, row = s[C].split(C.op.axis[0], 8, shift_last=True)
    band, tile = s[C].split(rows, 122)
    panel, lane = s[C].split(C.op.axis[1], 48)
    s[C].reorder(band, panel, tile, row, lane)
    s[C].parallel(s[C].fuse(band, panel))
    s[C].unroll(row)
    s[C].vectorize(lane)
    tiles = [loop for loop in found(tir.For, prepared(s, [A, B, C])) if loop.kind == tir.ForKind.UNROLLED]
    assert not found(tir.IfThenElse, tiles[0])


def test_a_barrier_in_a_loop_whose_twin_differs_between_threads(on_gpu):
    A, k = te.placeholder((3,), name="A"), te.reduce_axis((0, 3), "k")
    B = te.compute((4,), lambda i: te.sum(A[k], k), name="B")
    s = te.create_schedule(B.op)
    shared = s.cache_read(A, "shared", [B])
    member, own = s[B].split(B.op.axis[0], 8)
    block, member = s[B].split(member, 2)
    outer, inner = s[B].split(own, nparts=3)
    s[B].reorder(block, member, k, outer, inner)
    s[B].bind(block, thread("blockIdx.x"))
    s[B].bind(member, thread("threadIdx.x"))
    s[shared].compute_at(s[B], inner)
    s[shared].bind(s[shared].split(shared.op.axis[0], nparts=2)[0], thread("threadIdx.x"))
    assert re.search("barrier|syncthreads", on_gpu(s, [A, B]))
