"""Rounding, NaN, wrapping and casts."""

import numpy as np
import pytest

import tensorsched as tvm
import tensorsched.testing
from tensorsched import te

from .support import check, ints, like, refusal_allowed, run, schedule


@pytest.mark.parametrize("dtype,big", [("float16", 1536.0), ("float32", 12582912.0)])
def test_inlining_keeps_float_rounding(dtype, big):
    """Float algebra: once inlined, (x + c) - c is folded to x or kept in wider precision."""
    a = np.random.default_rng(2).uniform(-40, 40, 37).astype(dtype)
    A = like(a, "A")
    c = tvm.tir.const(big, dtype)  # large enough that x + c has no fraction bits
    B = te.compute((37,), lambda i: A[i] + c, name="B")
    C = te.compute((37,), lambda i: B[i] - c, name="C")
    s = schedule(C)
    check(run(s, [A, C], [a]), np.rint(a))
    s[B].compute_inline()
    check(run(s, [A, C], [a]), np.rint(a))


def test_max_reduction_keeps_nan_in_any_order():
    """NaN: whether a max reduction returns NaN depends on the order of its elements."""
    a = ints(9, 8).astype("float32")
    a[np.arange(8), np.arange(8)] = np.nan  # every position once; the last row has none
    A = like(a, "A")
    k = te.reduce_axis((0, 8), name="k")
    B = te.compute((9,), lambda i: te.max(A[i, k], axis=k), name="B")
    s = schedule(B)
    check(run(s, [A, B], [a]), a.max(axis=1))
    _, inner = s[B].split(k, factor=3)
    s.rfactor(B, inner)
    check(run(s, [A, B], [a]), a.max(axis=1))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32", "int32"])
def test_integer_wraparound_survives_inlining(dtype):
    """Integer overflow: x + 9 > x is taken to be true, or is worked out in a wider type."""
    top = np.iinfo(dtype).max
    a = np.array([0, 1, 50, top - 20, top - 9, top - 8, top - 1, top], dtype)
    A = like(a, "A")
    B = te.compute((8,), lambda i: A[i] + tvm.tir.const(9, dtype), name="B")
    C = te.compute((8,), lambda i: te.if_then_else(B[i] > A[i], 1, -1), name="C")
    want = np.where(a + np.full(8, 9, dtype) > a, 1, -1)
    s = schedule(C)
    check(run(s, [A, C], [a]), want)
    s[B].compute_inline()
    check(run(s, [A, C], [a]), want)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_cast_through_bool(dtype):
    """Bool: a cast to bool truncates, drops NaN, or vanishes when its stage is inlined."""
    values = [0, 1, -1, 2, 256, -256, 2**32, 0, -(2**63)]
    if dtype == "float32":
        values = [0.0, -0.0, 0.25, -1.0, 256.0, np.nan, np.inf, 0.0, np.nan]
    a = np.array(values, dtype)
    A = like(a, "A")
    B = te.compute((9,), lambda i: A[i].astype("bool"), name="B")
    C = te.compute((9,), lambda i: B[i].astype("int32") * 5, name="C")
    want = a.astype(bool) * 5
    s = schedule(C)
    check(run(s, [A, C], [a]), want)
    s[B].compute_inline()
    s[C].vectorize(s[C].split(C.op.axis[0], factor=4)[1])
    check(run(s, [A, C], [a]), want)


@pytest.mark.parametrize("op", ["floordiv", "floormod", "shift"])
def test_integer_operators_at_their_edges(op):
    """Undefined operands: negative ones round wrongly; a zero divisor or wide shift traps or varies."""
    apply, ordinary, edge = {
        "floordiv": (lambda x, y: x // y, [3, -3, 7, -7, 1, -2], 0),
        "floormod": (lambda x, y: x % y, [3, -3, 7, -7, 1, -2], 0),
        "shift": (lambda x, y: x >> y, [0, 1, 5, 30, 31, 2], 33),
    }[op]
    a = np.array([-13, 13, -(2**31), 2**31 - 1, -1, 0, 1001] * 3, "int32")
    b = np.resize(np.array(ordinary, "int32"), 21)
    A, B = like(a, "A"), like(b, "B")
    C = te.compute((21,), lambda i: apply(A[i], B[i]), name="C")
    s = schedule(C)
    s[C].vectorize(s[C].split(C.op.axis[0], factor=8)[1])
    check(run(s, [A, B, C], [a, b]), apply(a, b))
    b[[1, 20]] = edge  # one in a full vector, one in the tail
    with refusal_allowed(), np.errstate(all="ignore"):
        check(run(s, [A, B, C], [a, b]), apply(a, b))
