"""Causal attention that never stores its scores, written twice: as a definition, and as a tile kernel.

Both make one pass over the keys. They carry the greatest score so far, and sums that are weighted relative to
it and shrink whenever it rises. `autoschedule` derives that from the textbook formula, and the tile kernel
spells it out. Both run on the CPU, and on tensor cores if there is a GPU.

    python tutorials/attention.py
"""

import math

import numpy as np

import tensorsched as ts
import tensorsched.language as tl
from tensorsched import te


def definition(heads, length, width, dtype):
    """softmax(Q Kᵀ / √width) V, in which a query sees no later key."""
    Q, K, V = (te.placeholder((heads, length, width), dtype, name=name) for name in "QKV")
    d = te.reduce_axis((0, width), name="d")
    m, n, t = (te.reduce_axis((0, length), name=name) for name in "mnt")
    rows, pairs = (heads, length), (heads, length, length)

    def dot(h, i, j):
        return te.sum(Q[h, i, d].astype("float32") * K[h, j, d], axis=d)

    def score(h, i, j):
        """A mask is a score of minus infinity. Tiles of keys that it hides whole are skipped."""
        return te.if_then_else(j <= i, dots[h, i, j] / math.sqrt(width), -math.inf)

    def mix(h, i, e):
        return te.sum(weights[h, i, t].astype("float32") * V[h, t, e], axis=t)

    dots = te.compute(pairs, dot, name="dots")
    scores = te.compute(pairs, score, name="scores")
    peak = te.compute(rows, lambda h, i: te.max(scores[h, i, m], axis=m), name="peak")
    powers = te.compute(pairs, lambda h, i, j: te.exp(scores[h, i, j] - peak[h, i]), name="powers")
    norm = te.compute(rows, lambda h, i: te.sum(powers[h, i, n], axis=n), name="norm")
    # Weights as narrow as V make the second product one that tensor cores take directly.
    weights = te.compute(pairs, lambda h, i, j: (powers[h, i, j] / norm[h, i]).astype(dtype), name="weights")
    mixed = te.compute(Q.shape, mix, name="mixed")
    return [Q, K, V, te.compute(Q.shape, lambda h, i, e: mixed[h, i, e].astype(dtype), name="out")]


@ts.jit
def attend(q, k, v, out, length, scale, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    # Each program owns some queries of one head.
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1) * length * WIDTH
    i, d = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + head + i * WIDTH + d, mask=i < length, other=0.0)

    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    norm = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, tl.minimum(first + QUERIES, length), KEYS):  # No query here sees a later key.
        j = start + tl.arange(0, KEYS)
        places, is_inside = head + j[:, None] * WIDTH + d, j[:, None] < length
        keys = tl.load(k + places, mask=is_inside, other=0.0)
        scores = tl.where(j[None, :] <= i, tl.dot(queries, keys.T) * scale, -float("inf"))

        # Measure this tile from the new peak, and shrink what was measured from the old one.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        powers, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + places, mask=is_inside, other=0.0)
        mixed = tl.dot(powers.to(values.dtype), values, mixed * shrink[:, None])
        norm = norm * shrink + tl.sum(powers, 1)
        peak = new_peak
    tl.store(out + head + i * WIDTH + d, mixed / norm[:, None], mask=i < length)


def from_definition(q, k, v, out, target):
    args = definition(*q.shape, str(q.dtype))
    s = ts.autoschedule(args, target)
    print(s.as_python())  # Look for `roll`, which makes the one pass, and a `gemm_block` for each product.
    ts.build(s, args, target)(q, k, v, out)


def from_tiles(q, k, v, out, target):
    heads, length, width = q.shape
    grid = (ts.cdiv(length, 128), heads)
    attend[grid](q, k, v, out, length, width**-0.5, width, 128, 64, num_warps=8, num_stages=2, target=target)


def in_numpy(q, k, v):
    q, k, v = (each.astype("float32") for each in (q, k, v))
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(axis=2, keepdims=True))
    return powers / powers.sum(axis=2, keepdims=True) @ v


def compare(target, dtype, length, tolerance):
    device = ts.device(target)
    inputs = np.random.default_rng(0).standard_normal((3, 4, length, 64)).astype(dtype)
    expected = in_numpy(*inputs)
    for way in (from_definition, from_tiles):
        arrays = [ts.nd.array(each, device) for each in (*inputs, np.zeros_like(inputs[0]))]
        way(*arrays, target)
        result = arrays[3].numpy()
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
        print(f"{way.__name__} on {target} in {dtype} is within {abs(result - expected).max():.0e} of NumPy.")


def main(size=2048):
    length = size - 5  # No tile divides this evenly.
    compare("llvm", "float32", length, 1e-5)
    if ts.cuda().exist:
        compare("cuda", "float16", length, 2e-3)
    else:
        print("To use tensor cores, install the cuda12 or cuda13 extra on a machine with a GPU.")


if __name__ == "__main__":
    main()
