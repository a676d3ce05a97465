"""Tile kernels for tensor cores. Triton runs this file too, with its own imports."""

import tensorsched as triton
import tensorsched.language as tl


@triton.jit
def matmul_kernel(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    across = tl.cdiv(n, N)
    number = tl.program_id(0)
    top, left = tl.swizzle2d(number // across, number % across, tl.cdiv(m, M), across, 8)
    i, j, depth = top * M + tl.arange(0, M), left * N + tl.arange(0, N), tl.arange(0, K)
    a += (i % m)[:, None] * a_row + depth[None, :] * a_column
    b += depth[:, None] * b_row + (j % n)[None, :] * b_column
    total = tl.zeros((M, N), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, k, K):
        x = tl.load(a, mask=depth[None, :] < k - start, other=0.0)
        y = tl.load(b, mask=depth[:, None] < k - start, other=0.0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
        a += K * a_column
        b += K * b_row
    tl.store(c + i[:, None] * n + j[None, :], total, mask=(i[:, None] < m) & (j[None, :] < n))


def matmul(a, b, c, tile, **options):
    (m, k), n = a.shape, b.shape[1]
    grid = (triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)
    return matmul_kernel[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *tile, **options)


@triton.jit
def attend(state, query, k, v, i, first, last, length, scale, N: tl.constexpr, MASK: tl.constexpr):
    peak, norm, total = state
    d = tl.arange(0, query.shape[1])
    for start in range(first, last, N):
        j = start + tl.arange(0, N)
        at, inside = j[:, None] * query.shape[1] + d[None, :], j[:, None] < length
        scores = tl.dot(query, tl.load(k + at, mask=inside, other=0.0).T)
        if MASK == "causal":
            scores = tl.where(j[None, :] <= i[:, None], scores, -float("inf"))
        elif MASK == "end":
            scores = tl.where(j[None, :] < length, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        shrink = tl.exp2(peak - higher)
        norm = norm * shrink + tl.sum(weights, 1)
        values = tl.load(v + at, mask=inside, other=0.0)
        total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None])
        peak = higher
    return peak, norm, total


@triton.jit
def attention_kernel(
    q, k, v, out, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr
):
    head, top = tl.program_id(1) * length * D, tl.program_id(0) * M
    i = top + tl.arange(0, M)
    at, inside = head + i[:, None] * D + tl.arange(0, D)[None, :], i[:, None] < length
    query = tl.load(q + at, mask=inside, other=0.0)
    state = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    whole = (top if CAUSAL else length) // N * N
    end = tl.minimum(top + M, length) if CAUSAL else length
    state = attend(state, query, k + head, v + head, i, 0, whole, length, scale, N, "")
    state = attend(
        state, query, k + head, v + head, i, whole, end, length, scale, N, "causal" if CAUSAL else "end"
    )
    tl.store(out + at, state[2] * (1 / state[1])[:, None], mask=inside)


def attention(q, k, v, out, is_causal, tile, **options):
    heads, length, width = q.shape
    grid, scale = (triton.cdiv(length, tile[0]), heads), 1.4426950408889634 * width**-0.5
    return attention_kernel[grid](q, k, v, out, length, scale, *tile, width, is_causal, **options)
