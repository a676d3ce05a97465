"""Flash attention, in each of the ways that Triton programs address their tiles."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tensorsched.tools.tensor_descriptor import TensorDescriptor

import tensorsched as triton
import tensorsched.language as tl

HEADS, LENGTH, WIDTH, SCALE = 2, 40, 16, 0.3
LOG2_E = tl.constexpr(math.log2(math.e))
pytestmark = pytest.mark.usefixtures("whole_float32")


def reference(q, k, v, causal=True):
    """The output, the probabilities and the logarithm of each row's sum."""
    q, k, v = (x.astype("float64") for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) * SCALE
    scores = np.where(np.tri(q.shape[-2], dtype=bool) | (not causal), scores, -np.inf)
    logarithm = np.logaddexp.reduce(scores, -1)
    p = np.exp(scores - logarithm[..., None])
    return p @ v, p, logarithm


@triton.jit
def online_softmax(scores, v, acc, m_i, l_i):
    m_ij = tl.maximum(m_i, tl.max(scores, 1))
    p = tl.math.exp2(scores - m_ij[:, None])
    alpha = tl.math.exp2(m_i - m_ij)
    return tl.dot(p.to(v.dtype), v, acc * alpha[:, None]), m_ij, l_i * alpha + tl.sum(p, 1)


@triton.jit
def with_pointers(Q, K, V, Out, Lse, Bias, scale, n, CAUSAL: tl.constexpr, D: tl.constexpr, B: tl.constexpr):
    start_m, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows, columns, dims = start_m * B + tl.arange(0, B), tl.arange(0, B), tl.arange(0, D)
    own = head * n * D + rows[:, None] * D + dims[None, :]
    q = tl.load(Q + own, mask=rows[:, None] < n, other=0.0)
    k_ptrs = K + head * n * D + columns[None, :] * D + dims[:, None]
    v_ptrs = V + head * n * D + columns[:, None] * D + dims[None, :]
    m_i = tl.zeros([B], dtype=tl.float32) - float("inf")
    l_i = tl.zeros([B], dtype=tl.float32)
    acc = tl.zeros([B, D], dtype=tl.float32)
    end = n if not CAUSAL else tl.minimum((start_m + 1) * B, n)
    for start_n in range(0, end, B):
        start_n = tl.multiple_of(start_n, B)
        inside = start_n + columns < n
        scores = tl.dot(q, tl.load(k_ptrs, mask=inside[None, :], other=0.0)) * (scale * LOG2_E)
        if Bias is not None:
            scores += tl.load(Bias + start_n + columns, inside)[None, :]
        scores += tl.where(inside[None, :], 0, float("-inf"))
        if CAUSAL:
            scores = tl.where(rows[:, None] >= (start_n + columns)[None, :], scores, float("-inf"))
        acc, m_i, l_i = online_softmax(scores, tl.load(v_ptrs, inside[:, None], 0.0), acc, m_i, l_i)
        k_ptrs += B * D
        v_ptrs += B * D
    tl.store(Lse + head * n + rows, (m_i + tl.log2(l_i)) / LOG2_E, rows < n)
    tl.store(Out + own, (acc / l_i[:, None]).to(Out.type.element_ty), rows[:, None] < n)


@pytest.mark.parametrize(
    ("dtype", "causal", "tolerance"), [("float16", True, 3e-3), ("float32", False, 1e-5)]
)
def test_forward_with_tiles_of_pointers(run, normal, dtype, causal, tolerance):
    q, k, v, out = (normal(HEADS, LENGTH, WIDTH, dtype=dtype) for _ in range(4))
    lse = normal(HEADS, LENGTH)
    run(with_pointers, (3, HEADS), q, k, v, out, lse, None, SCALE, LENGTH, causal, WIDTH, 16)
    wanted, _, logarithm = reference(q, k, v, causal)
    assert_allclose(out, wanted, atol=tolerance)
    assert_allclose(lse, logarithm, atol=1e-5)


@triton.jit
def stage(acc, m_i, l_i, q, K, V, start_m, scale, B: tl.constexpr, STAGE: tl.constexpr):
    if STAGE == 1:
        lo, hi = 0, start_m * B
    else:
        lo, hi = start_m * B, (start_m + 1) * B
    K, V = tl.advance(K, (0, lo)), tl.advance(V, (lo, 0))
    for _ in tl.range(lo, hi, B, num_stages=2):
        scores = tl.dot(q, tl.load(K, boundary_check=(1,), padding_option="zero")) * scale
        if STAGE == 2:
            scores += tl.where(tl.arange(0, B)[:, None] >= tl.arange(0, B)[None, :], 0, -1.0e6)
        acc, m_i, l_i = online_softmax(scores, tl.load(V, boundary_check=(0,)), acc, m_i, l_i)
        K, V = tl.advance(K, (0, B)), V.advance((B, 0))
    return acc, m_i, l_i


@triton.jit
def with_block_pointers(Q, K, V, Out, scale, n, D: tl.constexpr, B: tl.constexpr):
    start_m, base = tl.program_id(0), tl.program_id(1) * n * D
    q = tl.load(
        tl.make_block_ptr(Q + base, (n, D), (D, 1), (start_m * B, 0), (B, D), (1, 0)), boundary_check=(0,)
    )
    keys = tl.make_block_ptr(K + base, (D, n), (1, D), (0, 0), (D, B), order=(0, 1))
    values = tl.make_block_ptr(V + base, (n, D), (D, 1), (0, 0), (B, D), order=(1, 0))
    acc, m_i, l_i = (
        tl.zeros([B, D], tl.float32),
        tl.full([B], -math.inf, tl.float32),
        tl.full([B], 1, tl.float32),
    )
    for number in tl.static_range(1, 3):
        acc, m_i, l_i = stage(acc, m_i, l_i, q, keys, values, start_m, scale * LOG2_E, B, number)
    out = tl.make_block_ptr(Out + base, (n, D), (D, 1), (start_m * B, 0), (B, D), (1, 0))
    tl.store(out, (acc / l_i[:, None]).to(out.dtype.element_ty), boundary_check=(0, 1))


def test_forward_with_block_pointers(run, normal):
    q, k, v, out = (normal(HEADS, LENGTH, WIDTH) for _ in range(4))
    run(with_block_pointers, (3, HEADS), q, k, v, out, SCALE, LENGTH, WIDTH, 16)
    assert_allclose(out, reference(q, k, v)[0], atol=1e-5)


@triton.jit
def described(x, n, D: tl.constexpr, B: tl.constexpr):
    if isinstance(x, tl.tensor_descriptor):
        return x
    return tl.make_tensor_descriptor(x, [tl.num_programs(1), n, D], [n * D, D, 1], [1, B, D])


@triton.jit
def with_descriptors(Q, K, V, Out, scale, n, D: tl.constexpr, B: tl.constexpr):
    Q, K, V, Out = [described(x, n, D, B) for x in (Q, K, V, Out)]
    start, head = tl.program_id(0) * B, tl.program_id(1)
    q = Q.load([head, start, 0]).reshape(B, D)
    acc, m_i, l_i = (
        tl.zeros([B, D], tl.float32),
        tl.full([B], -math.inf, tl.float32),
        tl.zeros([B], tl.float32),
    )
    for at in tl.range(0, start + B, B, warp_specialize=False):
        scores = tl.dot(q, K.load([head, at, 0]).reshape(B, D).T) * scale * LOG2_E
        scores = tl.where(start + tl.arange(0, B)[:, None] >= at + tl.arange(0, B), scores, -math.inf)
        acc, m_i, l_i = online_softmax(scores, V.load([head, at, 0]).reshape([B, D]), acc, m_i, l_i)
    Out.store([head, start, 0], (acc / l_i[:, None]).to(Out.dtype).reshape(Out.block_shape))


def test_forward_with_descriptors_of_the_host_and_of_the_kernel(run, normal):
    q, k, v, out = (normal(HEADS, LENGTH, WIDTH) for _ in range(4))
    keys, result = (TensorDescriptor.from_tensor(x, [1, 16, WIDTH]) for x in (k, out))
    run(with_descriptors, (3, HEADS), q, keys, v, result, SCALE, LENGTH, WIDTH, 16)
    assert_allclose(out, reference(q, k, v)[0], atol=1e-5)


@triton.jit
def backward(Q, K, V, Out, DO, Lse, DQ, DK, DV, scale, n, D: tl.constexpr, B: tl.constexpr):
    start_n, head = tl.program_id(0) * B, tl.program_id(1)
    columns, dims = start_n + tl.arange(0, B), head * n * D + tl.arange(0, D)[None, :]
    own, is_own = columns[:, None] * D + dims, columns[:, None] < n
    k, v = tl.load(K + own, is_own, 0.0), tl.load(V + own, is_own, 0.0)
    dk, dv = tl.zeros_like(k), tl.zeros_like(v)
    for start_m in range(start_n, n, B):
        rows = start_m + tl.arange(0, B)
        at, inside = rows[:, None] * D + dims, rows[:, None] < n
        q, do = tl.load(Q + at, inside, 0.0), tl.load(DO + at, inside, 0.0)
        delta = tl.sum(do * tl.load(Out + at, inside, 0.0), axis=1)
        p = tl.exp(tl.dot(q, tl.trans(k)) * scale - tl.load(Lse + head * n + rows, rows < n, 0.0)[:, None])
        p = tl.where((rows[:, None] >= columns[None, :]) & inside, p, 0.0)
        dv += tl.dot(tl.trans(p), do)
        ds = p * (tl.dot(do, tl.trans(v)) - delta[:, None]) * scale
        dk += tl.dot(tl.trans(ds), q, input_precision="ieee")
        tl.atomic_add(DQ + at, tl.dot(ds, k, allow_tf32=False), inside, sem="relaxed")
    tl.store(DK + own, dk, is_own)
    tl.store(DV + own, dv, is_own)


@pytest.mark.parametrize("precision,tolerance", [("ieee", 2e-5), ("tf32", 2e-2)])
def test_backward(run, normal, monkeypatch, precision, tolerance):
    monkeypatch.setenv("TRITON_F32_DEFAULT", precision)
    q, k, v, do = (normal(HEADS, LENGTH, WIDTH) for _ in range(4))
    out, p, lse = reference(q, k, v)
    dq, dk, dv = (np.zeros_like(q) for _ in range(3))
    saved = out.astype("float32"), do, lse.astype("float32")
    run(backward, (3, HEADS), q, k, v, *saved, dq, dk, dv, SCALE, LENGTH, WIDTH, 16)
    ds = p * (do @ v.swapaxes(1, 2) - (do * out).sum(-1, keepdims=True)) * SCALE
    assert_allclose([dq, dk, dv], [ds @ k, ds.swapaxes(1, 2) @ q, p.swapaxes(1, 2) @ do], atol=tolerance)
