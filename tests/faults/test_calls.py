"""Sizes, arguments, generated source, compile cost and the runtime."""

import numpy as np
import pytest

import tensorsched as tvm
import tensorsched.testing
from tensorsched import te

from .support import (
    GPUS,
    check,
    deadline,
    in_forked_child,
    ints,
    like,
    placed,
    refusal_allowed,
    run,
    schedule,
    stale,
    zeros_at,
)

# ---- Sizes and call arguments


def test_tensor_with_more_than_2_to_the_31_elements():
    """Index overflow: the flat offset into a 2 GiB tensor is computed in 32 bits."""
    rows, cols = 2150, 1000003
    a = zeros_at((rows, cols), "uint8")
    a[-8:, -1] = np.arange(1, 9)
    picks = np.array([0, 2149, 2146, 2148, 1, 2147, 2143], "int32")
    A, P = like(a, "A"), like(picks, "P")
    B = te.compute((7,), lambda i: A[P[i], cols - 1], name="B")
    s = schedule(B)
    s[B].vectorize(s[B].split(B.op.axis[0], factor=4)[1])
    f = tvm.build(s, [A, P, B], target="llvm")
    out = stale((7,), "uint8", tvm.cpu(0))
    f(tvm.nd.from_dlpack(a), tvm.nd.array(picks), out)
    check([out.numpy()], a[picks, -1])


def test_zero_extent_under_fuse_and_split():
    """Zero-size tensor: fusing an empty axis divides by zero, or an empty sum is not written."""
    a = ints(4, 0)
    A = like(a, "A")
    B = te.compute((4, 0), lambda i, j: A[i, j] + 1, name="B")
    k = te.reduce_axis((0, 0), name="k")
    C = te.compute((4,), lambda i: te.sum(B[i, k], axis=k), name="C")
    s = schedule(C)
    s[B].split(s[B].fuse(*B.op.axis), factor=4)
    s[C].split(k, nparts=2)
    check(run(s, [A, B, C], [a]), a + 1, np.zeros(4))


@pytest.mark.parametrize("bad", [16, -17, 2**31 - 1])
def test_gather_index_out_of_range(bad):
    """Out-of-bounds read: an index taken from an input array reaches outside the table."""
    table, picks = ints(16), np.array([0, 15, 7, 7, 3], "int32")
    T, P = like(table, "T"), like(picks, "P")
    G = te.compute((5,), lambda i: T[P[i]], name="G")
    f = tvm.build(schedule(G), [T, P, G], target="llvm")
    out = stale((5,), "int32", tvm.cpu(0))
    f(tvm.nd.array(table), tvm.nd.array(picks), out)
    check([out.numpy()], table[picks])
    picks[3] = bad
    with pytest.raises(tvm.TVMError):  # there is no right value
        f(tvm.nd.array(table), tvm.nd.array(picks), out)


@pytest.mark.parametrize("kind", ["output_is_input", "misaligned", "ill_fitting"])
def test_awkward_array_arguments(kind):
    """Call arguments: vector code assumes that its arrays are distinct, aligned and as declared."""
    a = ints(64)
    A = like(a, "A")
    B = te.compute((64,), lambda i: A[63 - i] * 2 + A[i], name="B")
    want = a[::-1] * 2 + a
    s = schedule(B)
    s[B].vectorize(s[B].split(B.op.axis[0], factor=8)[1])
    f = tvm.build(s, [A, B], target="llvm")
    out = stale((64,), "int32", tvm.cpu(0))
    f(tvm.nd.from_dlpack(placed(a, 0)), out)
    check([out.numpy()], want)
    if kind == "ill_fitting":
        for x in (None, tvm.nd.array(a[:63]), tvm.nd.array(a.astype("int8"))):
            with pytest.raises(tvm.TVMError):
                f(x, out)
        return
    with refusal_allowed():
        if kind == "output_is_input":
            x = out = tvm.nd.array(a)
        else:
            x, out = tvm.nd.from_dlpack(placed(a, 4)), stale((64,), "int32", tvm.cpu(0))
        f(x, out)
        check([out.numpy()], want)


# ---- Generated source, compile cost and the runtime


@pytest.mark.parametrize("target", ["llvm"] + GPUS)
def test_names_that_mean_something_in_generated_source(target):
    """Name collision: keywords, non-ASCII and library names reach the generated source."""
    a, w = ints(8, 5).astype("float32") / 4, ints(5, seed=1).astype("float32")
    A, W = like(a, "int"), like(w, "kernel")
    k = te.reduce_axis((0, 5), name="for")
    B = te.compute((8,), lambda double: te.sum(te.floor(A[double, k]) * W[k], axis=k), name="größe")
    want = np.floor(a) @ w
    s = schedule(B)
    if target != "llvm":
        s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    check(run(s, [A, W, B], [a, w], target), want)
    with refusal_allowed():
        check(run(s, [A, W, B], [a, w], target, name="floorf"), want)


def test_inlining_a_chain_that_reuses_each_stage():
    """Compile blow-up: 40 inlined stages, each read twice, expand to 2**40 terms."""
    a = want = ints(8)
    A = like(a, "A")

    def step(prev, n):
        return te.compute((8,), lambda i: (prev[i] * prev[i] + n) % 1009, name=f"T{n}")

    stages = [A]
    for n in range(1, 41):
        stages.append(step(stages[-1], n))
        want = (want * want + n) % 1009
    with deadline(10):
        s = schedule(stages[-1])
        for t in stages[1:-1]:
            s[t].compute_inline()
        check(run(s, [A, stages[-1]], [a]), want)


def test_parallel_function_after_fork():
    """Fork: a child waits for pool threads that only the parent has."""
    a = ints(256, 64)
    A = like(a, "A")
    B = te.compute(a.shape, lambda i, j: A[i, j] * 2 + i, name="B")
    s = schedule(B)
    s[B].parallel(B.op.axis[0])
    f = tvm.build(s, [A, B], target="llvm")

    def call():
        out = stale(a.shape, "int32", tvm.cpu(0))
        f(tvm.nd.array(a), out)
        check([out.numpy()], a * 2 + np.arange(256)[:, None])

    call()
    in_forked_child(call)
    call()
