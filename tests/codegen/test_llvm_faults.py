"""Programs that LLVM alone would compile slowly, wrongly or not at all."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te
from tensorsched.runtime import llvm


@pytest.mark.parametrize("lanes", [9, 17, 24, 48, 53])
def test_an_accumulator_of_any_width_stays_in_vectors(lanes):
    A, k = te.placeholder((te.var("n"), 60), name="A"), te.reduce_axis((0, 50), "k")
    both = te.comm_reducer(lambda a, b: (a[0] + b[0], te.max(a[1], b[1])), lambda *_: (0.0, -np.inf))
    total, peak = te.compute((57,), lambda j: both((A[k, j], A[k, j + 1]), k), name="B")
    s = te.create_schedule(total.op)
    outer, inner = s[total].split(total.op.axis[0], lanes)
    s[total].reorder(outer, k, inner)
    s[total].vectorize(inner)
    source = ts.testing.check(s, [A, total, peak], sizes={"n": 50}).get_source()
    assert lanes < 16 or f"fadd contract <{lanes} x float>" not in source


def test_signs_taken_from_a_high_vector_register():
    """With AVX-512, LLVM 22 reads the signs of the remainders from the wrong register."""
    A, I = te.placeholder((37,), "bfloat16", "A"), te.placeholder((78,), "int32", "I")

    def element(i, j):
        mixed = A[(i - 2) % 74 // 2] * te.const(1.5, "bfloat16") + A[j % 2]
        return mixed + A[(I[i] - 3) % 37] + (I[i // 3] % 13).astype("bfloat16")

    B = te.compute((78, 3), element, name="B")
    s = te.create_schedule(B.op)
    s[B].unroll(s[B].split(B.op.axis[0], 13)[1])
    s[B].vectorize(B.op.axis[1])
    ts.testing.check(s, [A, I, B], seed=422)


def test_assembly_is_that_of_the_code_without_short_masks():
    source = """define i8 @signs(<8 x i32> %x, <4 x i64> %wide, ptr %out) {
        %negative = icmp slt <8 x i32> %x, zeroinitializer
        %bits = bitcast <8 x i1> %negative to i8
        %magnitude = call <4 x i64> @llvm.abs.v4i64(<4 x i64> %wide, i1 false)
        store <4 x i64> %magnitude, ptr %out
        ret i8 %bits
    }"""
    processor = "x86_64-unknown-linux-gnu", "skylake-avx512"
    usual, without = (llvm.Compiled(source, *processor, features) for features in ("", "-avx512vl"))
    assert usual.assembly() == without.assembly()


def test_code_that_the_slp_vectorizer_makes_invalid():
    A = te.placeholder((3, 5), "float64", "A")
    B = te.compute((6, 8), lambda i, j: A[(i - 1) % 3, te.max(te.min(j - 1, 4), 0)] * 1.5, name="B")
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], te.max(a[1], b[1])),
        lambda *dtypes: [te.const(0, dtypes[0]), te.min_value(dtypes[1])],
    )

    def element(j):
        k = te.reduce_axis((0, 6), "k")
        return both((B[k, j] - 3, B[k, j] - 3), k, where=k <= j)

    total, peak = te.compute((8,), element, name="C")
    s = te.create_schedule(total.op)
    s[B].fuse(*B.op.axis)
    flat, copy = s.cache_write(B, "global"), s.cache_read(B, "global", [total.op])
    s[total].vectorize(total.op.axis[0])
    _, columns, rows, lanes = s[copy].tile(*copy.op.axis, 4, 2)
    s[copy].split(s[copy].split(rows, nparts=16)[0], 8)
    s[copy].vectorize(lanes)
    s[B].compute_at(s[copy], columns)
    s[flat].compute_at(s[B], s[B].fuse(*B.op.axis))
    s[flat].vectorize(s[flat].split(flat.op.axis[0], 4, shift_last=True)[1])
    ts.testing.check(s, [A, total, peak])


def test_a_narrowing_store_of_one_lane_leaves_the_next_alone():
    A, k = te.placeholder((4,), "bfloat16", "A"), te.reduce_axis((1, 4), "k")
    X = te.placeholder((te.var("n"),), "bfloat16", "X")
    B = te.compute(X.shape, lambda i: te.sum(X[i] * A[k], k), name="B")
    s = te.create_schedule(B.op)
    _, pair = s[B].split(s[B].fuse(*s[B].split(k, 8)), nparts=4)
    partial = s[s.rfactor(B, pair, -1)]
    partial.compute_at(s[B], s[B].op.axis[0])
    partial.vectorize(partial.split(pair, 8)[1])
    ts.testing.check(s, [A, X, B], sizes={"n": 13})


def test_a_guarded_division_in_an_address_serves_every_lane():
    n = te.var("n")
    A = te.placeholder((n, n), name="A")
    B = te.compute(
        (n, n),
        lambda i, j: (
            A[i, j] * ((j * 1103515245 + i) % 13) + te.if_then_else(j > 0, A[(i + 1) % n, j - 1], 1.5)
        ),
    )
    s = te.create_schedule(B.op)
    s[B].split(s[B].tile(*B.op.axis, 3, 4)[1], 3)
    ts.testing.check(s, [A, B], sizes={"n": 5})


def test_code_that_stays_invalid_without_the_vectorizers_is_left_unoptimised(monkeypatch):
    monkeypatch.setattr(llvm, "_is_badly_vectorized", lambda *_: True)
    A = te.placeholder((61,), name="A")
    B = te.compute((61,), lambda i: te.exp(A[60 - i]), name="B")
    assert "local_unnamed_addr" not in ts.testing.check(te.create_schedule(B.op), [A, B]).get_source()


def test_a_narrowing_store_of_one_lane_that_the_loop_vectorizer_makes():
    A, k = te.placeholder((5,), "bfloat16", "A"), te.reduce_axis((0, 0), "k")
    zeros = te.compute((15,), lambda i: te.sum(A[k], k), "zeros")
    B = te.compute((15, 5), lambda i, j: zeros[i] + A[j], "B")
    s = te.create_schedule(B.op)
    i, j = B.op.axis
    outer, inner = s[B].split(j, 4)
    s[B].reorder(outer, inner, i)
    s[zeros].compute_at(s[B], inner)
    ts.testing.check(s, [A, B], "llvm")


def test_a_lane_of_zero_over_zero_is_discarded():
    A, k = te.placeholder((5,), name="A"), te.reduce_axis((0, 5), "k")
    count = te.compute((2,), lambda i: te.sum(1.0, axis=k, where=i == 0), name="count")
    total = te.compute((2,), lambda i: te.sum(A[k], axis=k, where=i == 0), name="total")
    is_empty = lambda i: te.all(count[i] == 0, total[i] == 0)
    mean = te.compute((2,), lambda i: ts.tir.Select(is_empty(i), 0.0, total[i] / count[i]), name="mean")
    s = te.create_schedule(mean.op)
    s[mean].vectorize(mean.op.axis[0])
    got = np.ones(2, "float32")
    ts.build(s, [A, mean])(np.arange(5, dtype="float32"), got)
    assert got.tolist() == [2, 0]


def test_loops_of_unknown_length_are_not_copied_by_the_hundred():
    A = te.placeholder((16, 8, te.var("n")), name="A")
    B = A + 1
    s = te.create_schedule(B.op)
    s[B].unroll(B.op.axis[0])
    assert ts.build(s, [A, B]).get_source("ll").count("vector.body") < 500
