"""Blocks that are transposed in registers."""

import re

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.language as tl
from tensorsched import te, tir


@pytest.mark.parametrize(
    "dtype,rows,lanes", [("float32", 16, 16), ("float64", 4, 8), ("int8", 16, 4), ("float16", 8, 8)]
)
def test_an_unrolled_scatter_becomes_shuffles(dtype, rows, lanes):
    A = te.placeholder((37, 53), dtype, "A")
    B = te.compute((53, 37), lambda i, j: A[j, i] + 1, name="B")
    s = te.create_schedule(B.op)
    i, j, lane, row = s[B].tile(*B.op.axis, lanes, rows)
    s[B].reorder(i, j, row, lane)
    s[B].unroll(row)
    s[B].vectorize(lane)
    assert re.search(r"shufflevector <[^>]+> %\S+, <[^>]+> %", ts.build(s, [A, B]).get_source("ll"))
    ts.testing.check(s, [A, B], "llvm")


def test_a_scatter_that_reads_what_it_wrote_keeps_its_order():
    def body(_, outputs):
        ib = tir.ir_builder.create()
        out = ib.buffer_ptr(outputs[0])
        with ib.for_range(0, 32) as i:
            out[i] = i
        with ib.for_range(0, 4, kind="unroll") as i, ib.for_range(0, 4, kind="vectorize") as j:
            out[j * 8 + i + 1] = out[j * 8 + i] * 2
        return ib.get()

    B = te.extern((32,), [], body, dtype="int32")
    got, wanted = np.empty(32, "int32"), np.arange(32).reshape(4, 8)
    ts.build(te.create_schedule(B.op), [B])(got)
    wanted[:, 1:5] = wanted[:, :1] * [2, 4, 8, 16]
    assert got.tolist() == wanted.ravel().tolist()


@pytest.mark.parametrize("target", ["llvm", "c"])
def test_a_masked_tile_is_loaded_across_its_rows(target):
    @ts.jit
    def gram(x, out, count, depth):
        i, k = tl.arange(0, 32), tl.arange(0, 64)
        rows = tl.load(x + i[:, None] * depth + k, mask=(i[:, None] < count) & (k < depth))
        columns = tl.load(x + i * depth + k[:, None], mask=(i < count) & (k[:, None] < depth))
        tl.store(out + i[:, None] * 32 + i, tl.dot(rows, columns))

    x, out = (
        np.random.default_rng(0).integers(-9, 9, (21, 45)).astype("float32"),
        np.ones((32, 32), "float32"),
    )
    gram[(1,)](x, out, *x.shape, target=target)
    np.testing.assert_array_equal(out, np.pad(x @ x.T, (0, 11)))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_tile_is_read_across_its_rows(dtype):
    @ts.jit
    def turned(x, out):
        plane, i, j = tl.arange(0, 2)[:, None, None], tl.arange(0, 32), tl.arange(0, 8)
        tile = tl.load(x + plane * 256 + i[:, None] * 8 + j)
        tl.store(out + plane * 256 + j[:, None] * 32 + i, tl.permute(tile, (0, 2, 1)) + 1, mask=i < 29)

    x, out = np.random.default_rng(0).integers(0, 99, (2, 32, 8)).astype(dtype), np.zeros((2, 8, 32), dtype)
    turned[(1,)](x, out)
    np.testing.assert_array_equal(out, (x.mT + 1) * (np.arange(32) < 29))
