"""Big programs: the compiler's work grows in step with them, and none of it recurses as deep as they go."""

import cProfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te


def chain(count, placement, target):
    """`count` stages, each of which reads the one before."""
    tensors = [te.placeholder((64,), "int32", "A")]
    for n in range(count):
        tensors.append(te.compute((64,), lambda i, n=n: tensors[-1][i] * 3 + n, name=f"T{n}"))
    first, *middle, last = tensors
    s = te.create_schedule(last.op)

    def blocks(tensor):
        outer, inner = s[tensor].split(tensor.op.axis[0], 8)
        if target != "llvm":
            s[tensor].bind(outer, te.thread_axis("blockIdx.x"))
            s[tensor].bind(inner, te.thread_axis("threadIdx.x"))
        return inner

    site = blocks(last)
    for tensor, reader in zip(middle, tensors[2:], strict=True):
        if placement == "root":
            blocks(tensor)
        elif placement == "inlined":
            s[tensor].compute_inline()
        elif placement == "attached" or reader is last:
            s[tensor].compute_at(s[last], site)
        else:
            s[tensor].compute_at(s[reader], reader.op.axis[0])
    return s, [first, last]


def calls_to_build(count, placement, target):
    with cProfile.Profile() as profile:
        ts.build(*chain(count, placement, target), target)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("target", ["llvm", "opencl"])
@pytest.mark.parametrize("placement", ["root", "inlined", "attached", "nested"])
def test_work_is_linear_in_stages(placement, target):
    ts.build(*chain(2, placement, target), target)  # Imports are no part of the count.
    few = 10 if placement == "root" else 50  # A loop nest or a kernel for each stage is slow to compile.
    assert calls_to_build(10 * few, placement, target) < 11 * calls_to_build(few, placement, target)


@pytest.mark.parametrize("form", ["plain", "inlined", "guarded lanes"])
def test_five_thousand_terms(form):
    terms, size = 5000, 13
    A = te.placeholder((size + 7,), "float64", "A")

    def total(i):
        value = A[i]
        for n in range(1, terms):
            value = value + A[i + n % 8] * (n % 5 + 1)
        return te.if_then_else(i % 3 > 0, value, 0) if form == "guarded lanes" else value

    B = te.compute((size,), total, name="B")
    C = te.compute((size,), lambda i: B[i] + 1, name="C")
    s = te.create_schedule(C.op)
    if form != "plain":
        s[B].compute_inline()
    if form == "guarded lanes":
        s[C].vectorize(s[C].split(C.op.axis[0], 8)[1])
    a, c = np.arange(size + 7.0), np.zeros(size)
    ts.build(s, [A, C])(a, c)
    want = sum(a[n % 8 :][:size] * (n % 5 + 1) for n in range(terms))
    np.testing.assert_array_equal(c, want * (np.arange(size) % 3 > 0 if form == "guarded lanes" else 1) + 1)


def test_eight_threads_schedule_build_and_call_at_once():
    def work(count):
        # Each thread has its own options, and all make the same expressions.
        with ts.transform.PassContext(config={"tir.disable_vectorize": count % 2 == 0}):
            s, args = chain(count, ["root", "inlined", "attached"][count % 3], "llvm")
            s[args[1]].parallel(s[args[1]].leaf_iter_vars[0])
            f = ts.build(s, args)
        want = a = np.arange(64, dtype="int32")
        for n in range(count):
            want = want * 3 + n
        for _ in range(50):
            got = np.zeros_like(a)
            f(a, got)
            np.testing.assert_array_equal(got, want)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(2, 18)))
