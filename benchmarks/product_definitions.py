"""The maths of the tensor-core workloads. Each gives its arguments, with the result last."""

import math

from tensorsched import te


def _summed_as(dtype):
    return "int32" if dtype == "int8" else "float32"


def matmul(n, m, depth, dtype="float16", layout="nn", batch=()):
    """A `t` in `layout` says that this operand is stored transposed."""
    turns, total = [-1 if letter == "t" else 1 for letter in layout], _summed_as(dtype)
    A = te.placeholder((*batch, *(n, depth)[:: turns[0]]), dtype, "A")
    B = te.placeholder((*batch, *(depth, m)[:: turns[1]]), dtype, "B")
    k = te.reduce_axis((0, depth), "k")

    def element(*index):
        *outer, i, j = index
        a, b = A(*outer, *(i, k)[:: turns[0]]), B(*outer, *(k, j)[:: turns[1]])
        return te.sum(a.astype(total) * b.astype(total), k)

    C = te.compute((*batch, n, m), element, "C")
    return [A, B, C if dtype == "int8" else C.astype("bfloat16" if "float8" in dtype else dtype)]


def int4_matmul(n, m, depth, group=128):
    """Eight weights to a word, and a scale for each `group` of them."""
    X, P = te.placeholder((n, depth), "float16", "X"), te.placeholder((m, depth // 8), "int32", "P")
    S, k = te.placeholder((depth // group, m), "float16", "S"), te.reduce_axis((0, depth), "k")
    W = te.compute(
        (m, depth),
        lambda j, k: ((P[j, k // 8] >> k % 8 * 4 & 15) - 8).astype("float16") * S[k // group, j],
        "W",
    )
    Y = te.compute((n, m), lambda i, j: te.sum(X[i, k].astype("float32") * W[j, k].astype("float32"), k), "Y")
    return [X, P, S, Y.astype("float16")]


def _masked(condition, score):
    return te.if_then_else(condition, score, te.const(-math.inf, score.dtype))


# What each kind of attention does to the score of query `i` and key `j` in head `h`.
SCORES = {
    "full": lambda score, h, i, j: score,
    "causal": lambda score, h, i, j: _masked(j <= i, score),
    "window": lambda score, h, i, j: _masked(te.all(j <= i, i - j < 1024), score),
    "bias": lambda score, h, i, j: (
        score - te.abs((i - j).astype("float32")) * ((h + 1).astype("float32") / 512)
    ),
}


def attention(heads, length, width, kind="full", dtype="float16"):
    Q, K, V = (te.placeholder((heads, length, width), dtype, name) for name in "QKV")
    d, (k, r, t) = te.reduce_axis((0, width), "d"), (te.reduce_axis((0, length), name) for name in "krt")
    square, scale = (heads, length, length), width**-0.5
    dots = te.compute(square, lambda h, i, j: te.sum(Q[h, i, d].astype("float32") * K[h, j, d], d), "dots")
    S = te.compute(square, lambda h, i, j: SCORES[kind](dots[h, i, j] * scale, h, i, j), "S")
    peak = te.compute((heads, length), lambda h, i: te.max(S[h, i, k], k), "peak")
    power = te.compute(square, lambda h, i, j: te.exp(S[h, i, j] - peak[h, i]), "power")
    norm = te.compute((heads, length), lambda h, i: te.sum(power[h, i, r], r), "norm")
    weights = te.compute(square, lambda h, i, j: (power[h, i, j] / norm[h, i]).astype(dtype), "weights")
    mixed = te.compute(
        Q.shape, lambda h, i, e: te.sum(weights[h, i, t].astype("float32") * V[h, t, e], t), "mixed"
    )
    return [Q, K, V, mixed.astype(dtype)]
