"""Whole kernels, written as Triton's users and its code generators write them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as triton
import tensorsched.language as tl
from tensorsched.language.extra import libdevice


@triton.jit
def layer_norm_backward(DX, DY, DW, X, W, Mean, Rstd, Lock, N, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    mask = cols < N
    X += row * N
    DY += row * N
    Lock += row % GROUPS
    Count = Lock + GROUPS
    DW = DW + row % GROUPS * N + cols
    dy = tl.load(DY + cols, mask=mask, other=0).to(tl.float32)
    rstd = tl.load(Rstd + row)
    xhat = tl.where(mask, (tl.load(X + cols, mask=mask, other=0) - tl.load(Mean + row)) * rstd, 0.0)
    wdy = tl.where(mask, tl.load(W + cols, mask=mask) * dy, 0.0)
    c1, c2 = tl.sum(xhat * wdy, axis=0) / N, tl.sum(wdy, axis=0) / N
    tl.store(DX + row * N + cols, (wdy - (xhat * c1 + c2)) * rstd, mask=mask)
    partial = dy * xhat
    while tl.atomic_cas(Lock, 0, 1) == 1:
        pass
    if tl.load(Count) == 0:
        tl.atomic_xchg(Count, 1)
    else:
        partial += tl.load(DW, mask=mask)
    tl.store(DW, partial, mask=mask)
    tl.debug_barrier()
    tl.atomic_xchg(Lock, 0)


def test_layer_norm_backward_with_a_spin_lock(run, normal):
    x, dy, dx, w, dw = normal(24, 50), normal(24, 50), normal(24, 50), normal(50), normal(4, 50)
    mean, rstd, locks = x.mean(1), 1 / x.std(1), np.zeros(8, "int32")
    run(layer_norm_backward, (24,), dx, dy, dw, x, w, mean, rstd, locks, 50, 4, 64)
    xhat, wdy = (x - mean[:, None]) * rstd[:, None], w * dy
    wanted = wdy - xhat * (xhat * wdy).mean(1, keepdims=True) - wdy.mean(1, keepdims=True)
    assert_allclose(dx, wanted * rstd[:, None], atol=1e-5)
    assert_allclose(dw.sum(0), (dy * xhat).sum(0), atol=1e-5)
    assert locks.tolist() == [0] * 4 + [1] * 4


@triton.jit
def persistent_matmul(A, B, C, M, N, K, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr):
    start, along_m, along_n, k_tiles = (
        tl.program_id(0),
        tl.cdiv(M, BLOCK),
        tl.cdiv(N, BLOCK),
        tl.cdiv(K, BLOCK),
    )
    mine = along_m * along_n // PROGRAMS
    if start < along_m * along_n % PROGRAMS:
        mine += 1
    tile, ki, lanes = start - PROGRAMS, -1, tl.arange(0, BLOCK)
    rows, columns = tl.arange(0, BLOCK), tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for _ in range(0, k_tiles * mine):
        ki = tl.where(ki == k_tiles - 1, 0, ki + 1)
        if ki == 0:
            tile += PROGRAMS
            pid_m, pid_n = tl.swizzle2d(tile // along_n, tile % along_n, along_m, along_n, 2)
            rows = tl.max_contiguous(tl.multiple_of(pid_m * BLOCK + lanes, BLOCK), BLOCK)
            columns = pid_n * BLOCK + lanes
        ks = ki * BLOCK + lanes
        a = tl.load(A + (rows % M)[:, None] * K + ks[None, :], mask=ks[None, :] < K, other=0.0)
        b = tl.load(B + ks[:, None] * N + (columns % N)[None, :], mask=ks[:, None] < K, other=0.0)
        acc = tl.dot(a, b, acc)
        if ki == k_tiles - 1:
            c = acc.to(tl.bfloat16) if C.dtype.element_ty == tl.bfloat16 else acc
            tl.store(C + rows[:, None] * N + columns, c, (rows[:, None] < M) & (columns[None, :] < N))
            acc = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)


def test_persistent_matmul_of_bfloat16(run, normal):
    a, b, c = (normal(*shape, dtype=ml_dtypes.bfloat16) for shape in [(40, 35), (35, 33), (40, 33)])
    run(persistent_matmul, (4,), a, b, c, 40, 33, 35, 16, 4)
    assert_allclose(c.astype("float32"), a.astype("float32") @ b.astype("float32"), 2**-8, 1e-5)


@triton.jit
def split_k_matmul(
    A, B, C, K, BLOCK: tl.constexpr, SPLIT: tl.constexpr, EVEN: tl.constexpr, ACC: tl.constexpr
):
    lanes = tl.arange(0, BLOCK)
    ks = tl.program_id(0) * BLOCK + lanes
    A = A + (lanes[:, None] * K + ks[None, :])
    B = B + (ks[:, None] * BLOCK + lanes[None, :])
    acc = tl.zeros((BLOCK, BLOCK), dtype=ACC)
    for remaining in range(K, 0, -BLOCK * SPLIT):
        if EVEN:
            a, b = tl.load(A), tl.load(B)
        else:
            zero = tl.zeros((1, 1), dtype=C.dtype.element_ty)
            a, b = tl.load(A, ks[None, :] < remaining, zero), tl.load(B, ks[:, None] < remaining, zero)
        acc += tl.dot(a, b, out_dtype=ACC)
        A += BLOCK * SPLIT
        B += BLOCK * SPLIT * BLOCK
    tl.atomic_add(C + lanes[:, None] * BLOCK + lanes[None, :], acc)


def test_split_k_matmul_under_autotune_and_heuristics(run, normal):
    kernel = triton.heuristics({"EVEN": lambda args: args["K"] % (16 * args["SPLIT"]) == 0})(
        run.jit(split_k_matmul)
    )
    configs = [triton.Config({"BLOCK": 16, "SPLIT": split}, num_warps=2) for split in (2, 3)]
    kernel = triton.autotune(configs, key=["K"], reset_to_zero=["C"])(kernel)
    a, b, c = (
        (normal(16, 96) * 30).astype("int8"),
        (normal(96, 16) * 30).astype("int8"),
        np.zeros((16, 16), "int32"),
    )
    run(kernel, lambda meta: (meta["SPLIT"],), a[:, :80].copy(), b, c, 80, ACC=tl.int32)
    assert_array_equal(c, a[:, :80].astype("int32") @ b[:80])


@triton.jit
def grouped_matmul(pointers, sizes, groups, PROGRAMS: tl.constexpr, B: tl.constexpr):
    tile, last_end, lanes = tl.program_id(0), 0, tl.arange(0, B)
    for g in range(groups):
        m, n, k = tl.load(sizes + g * 3), tl.load(sizes + g * 3 + 1), tl.load(sizes + g * 3 + 2)
        tiles = (m // B) * (n // B)
        while tile >= last_end and tile < last_end + tiles:
            a, b, c = [tl.load(pointers + g * 3 + i).to(tl.pointer_type(tl.float32)) for i in range(3)]
            rows, columns = (
                (tile - last_end) // (n // B) * B + lanes,
                (tile - last_end) % (n // B) * B + lanes,
            )
            a_ptrs, b_ptrs = a + rows[:, None] * k + lanes[None, :], b + lanes[:, None] * n + columns[None, :]
            acc = tl.zeros((B, B), tl.float32)
            for _ in range(tl.cdiv(k, B)):
                tl.multiple_of(a_ptrs, [16, 16])
                acc += tl.dot(tl.load(a_ptrs), tl.load(b_ptrs))
                a_ptrs += B
                b_ptrs += B * n
            tl.store(c + rows[:, None] * n + columns[None, :], acc)
            tile += PROGRAMS
        last_end = last_end + tiles


@pytest.mark.parametrize("run", ["llvm"], indirect=True)
def test_grouped_matmul_through_a_table_of_pointers(run, normal):
    sizes = np.int32([[32, 16, 48], [16, 48, 16], [32, 32, 32]])
    groups = [(normal(m, k), normal(k, n), normal(m, n)) for m, n, k in sizes]
    run(grouped_matmul, (2,), np.int64([[x.ctypes.data for x in each] for each in groups]), sizes, 3, 2, 16)
    for a, b, c in groups:
        assert_allclose(c, a @ b, atol=1e-4)


@triton.jit
def int4_matmul(A, Packed, Scales, Zeros, C, K, B: tl.constexpr):
    lanes, acc = tl.arange(0, B), tl.zeros((B, B), tl.float32)
    for group in range(K // B):
        ks = group * B + lanes
        weights = (tl.load(Packed + (ks[:, None] // 8) * B + lanes[None, :]) >> (ks % 8 * 4)[:, None]) & 0xF
        zeros = tl.load(Zeros + group * (B // 2) + tl.arange(0, B // 2))
        zeros = tl.interleave(zeros & 15, zeros >> 4)
        weights = (weights - zeros[None, :].to(tl.int32)) * tl.load(Scales + group * B + lanes)[None, :]
        acc += tl.dot(tl.load(A + lanes[:, None] * K + ks[None, :]), weights)
    tl.store(C + lanes[:, None] * B + lanes[None, :], acc)


def test_matmul_with_weights_of_four_bits(run, normal):
    weights, zeros = (np.random.default_rng(0).integers(0, 16, (rows, 16)) for rows in (48, 3))
    packed = (weights.reshape(6, 8, 16) << 4 * np.arange(8)[:, None]).sum(1).astype("int32")
    a, scales, c = normal(16, 48, dtype="float16"), normal(3, 16, dtype="float16"), normal(16, 16)
    run(
        int4_matmul, (1,), a, packed, scales, (zeros[:, ::2] | zeros[:, 1::2] << 4).astype("uint8"), c, 48, 16
    )
    unpacked = (weights - zeros.repeat(16, 0)).astype("float16") * scales.repeat(16, 0)
    assert_allclose(c, a.astype("float64") @ unpacked, atol=1e-3)


@triton.jit
def quantize(X, Y, Scales, Gram, B: tl.constexpr):
    at = tl.arange(0, B)[:, None] * B + tl.arange(0, B)[None, :]
    x = tl.load(X + at)
    scale = tl.exp2(tl.ceil(tl.log2(tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-10) / 448.0)))
    y = tl.clamp(x / scale, -448.0, 448.0).to(Y.dtype.element_ty)
    tl.store(Y + at, y)
    tl.store(Scales + tl.arange(0, B)[:, None], scale)
    tl.store(Gram + at, tl.dot(y, y.T) * scale * scale.T)


def test_quantizing_to_float8_and_multiplying(run, normal):
    x, y, scales, gram = (
        normal(32, 32),
        np.zeros((32, 32), ml_dtypes.float8_e4m3fn),
        normal(32, 1),
        normal(32, 32),
    )
    run(quantize, (1,), x, y, scales, gram, 32)
    assert_allclose(scales, 2 ** np.ceil(np.log2(abs(x).max(1, keepdims=True) / 448)), 1e-6)
    assert_array_equal(y.view("uint8"), (x / scales).astype(y.dtype).view("uint8"))
    restored = y.astype("float32") * scales
    assert_allclose(gram, restored @ restored.T, atol=2e-2)


@triton.jit
def experts(X, W, Out, Order, Expert, Padded, Gates, count, TOP: tl.constexpr, B: tl.constexpr):
    pid, lanes = tl.program_id(0), tl.arange(0, B)
    if pid * B >= tl.load(Padded):
        return
    tokens = tl.load(Order + pid * B + lanes).to(tl.int64)
    is_real, expert = tokens < count, tl.load(Expert + pid)
    out = Out + tokens[:, None] * B + lanes[None, :]
    if expert == -1:
        tl.store(out, 0, is_real[:, None])
        return
    x = tl.load(X + tokens[:, None] // TOP * B + lanes[None, :], mask=is_real[:, None], other=0.0)
    y = tl.dot(x, tl.load(W + expert * B * B + lanes[:, None] * B + lanes[None, :]))
    tl.store(out, y * tl.load(Gates + tokens, is_real, 0)[:, None], is_real[:, None])


@pytest.mark.usefixtures("whole_float32")
def test_mixture_of_experts(run, normal):
    x, w, out, gates, chosen = (
        normal(15, 16),
        normal(2, 16, 16),
        normal(30, 16),
        normal(30),
        np.arange(30) % 3,
    )
    order = np.int32([[*np.flatnonzero(chosen == expert), *[30] * 6] for expert in range(3)])
    run(experts, (5,), x, w, out, order, np.int32([0, 1, -1]), np.int32([48]), gates, 30, 2, 16)
    wanted = np.einsum("tk,tkn,t->tn", x.repeat(2, 0), w[chosen % 2], gates * (chosen < 2))
    assert_allclose(out, wanted, atol=1e-5)


@triton.jit
def welford(mean_1, m2_1, weight_1, mean_2, m2_2, weight_2):
    delta, weight = mean_2 - mean_1, weight_1 + weight_2
    share = tl.where(weight == 0.0, 0.0, weight_2 / weight)
    return mean_1 + delta * share, m2_1 + m2_2 + delta * delta * weight_1 * share, weight


@triton.jit
def is_floating(x):
    return (x + tl.zeros((1,), tl.int1)).dtype.is_floating()


@triton.jit
def maximum_with_nan(a, b):
    mask = a > b
    if is_floating(a):
        mask |= a != a
    return tl.where(mask, a, b)


@triton.jit
def generated(
    in_ptr0, in_ptr1, out_ptr0, out_ptr1, xnumel, rnumel, XBLOCK: tl.constexpr, RBLOCK: tl.constexpr
):
    xnumel = 15
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    xmask = xindex < xnumel
    rbase = tl.arange(0, RBLOCK)[None, :]
    x0 = xindex % 5
    x1 = xindex // 5
    tmp0 = tl.load(in_ptr1 + (0))
    tmp1 = tl.broadcast_to(tmp0, [XBLOCK, RBLOCK])
    tmp2 = tl.where(tmp1 < 0, tmp1 + tl.full([XBLOCK, RBLOCK], 2, tl.int32), tmp1)
    tl.device_assert(((0 <= tmp2) & (tmp2 < 2)) | ~(xmask), "index out of bounds")  # noqa: SIM300
    mean = m2 = weight = tl.zeros([XBLOCK, RBLOCK], tl.float32)
    top = tl.full([XBLOCK, RBLOCK], float("-inf"), tl.float32)
    for roffset in range(0, rnumel, RBLOCK):
        r2 = roffset + rbase
        rmask = r2 < rnumel
        at = x0 + 5 * r2 + 5 * rnumel * x1 + 15 * rnumel * tmp2
        tmp3 = tl.load(in_ptr0 + at, rmask & xmask, eviction_policy="evict_last", other=0.0).to(tl.float32)
        mean, m2, weight = welford(mean, m2, weight, tmp3, 0.0, (rmask & xmask).to(tl.float32))
        top = tl.where(rmask & xmask, maximum_with_nan(top, tmp3), top)
    mean, m2, weight = tl.reduce((mean, m2, weight), 1, welford)
    tl.store(out_ptr0 + (xindex), libdevice.rsqrt(m2[:, None] / weight[:, None] + 1e-05), xmask)
    tl.store(out_ptr1 + (xindex), tl.reduce(top, 1, maximum_with_nan)[:, None], xmask)


def test_a_reduction_as_torch_compile_writes_it(run, normal):
    x, rstd, top = normal(2, 3, 37, 5), normal(3, 5), normal(3, 5)
    x[1, 2, 7, 3] = np.nan
    run(generated, (4,), x, np.int64([-1]), rstd, top, 15, 37, 4, 16)
    assert_allclose(rstd, (x[1].var(1) + 1e-5) ** -0.5, 1e-5)
    assert_array_equal(top, x[1].max(1))


@triton.jit
def compose(a_1, b_1, a_2, b_2):
    return a_1 * a_2, a_2 * b_1 + b_2


@triton.jit
def recurrence(A, X, H, n, REVERSE: tl.constexpr, B: tl.constexpr):
    state, steps = tl.zeros((4,), tl.float32), tl.arange(0, B)
    for i in range(tl.cdiv(n, B)):
        t = (tl.cdiv(n, B) - 1 - i if REVERSE else i) * B + steps
        at, mask = tl.arange(0, 4)[:, None] * n + t, t[None, :] < n
        a, h = tl.associative_scan((tl.load(A + at, mask, 1), tl.load(X + at, mask, 0)), 1, compose, REVERSE)
        h += a * state[:, None]
        tl.store(H + at, h, mask)
        state = tl.sum(tl.where(steps == (0 if REVERSE else B - 1), h, 0), 1)


@pytest.mark.parametrize("reverse", [False, True])
def test_linear_recurrence_in_chunks(run, normal, reverse):
    a, x, h, wanted, state = np.tanh(normal(4, 70)), normal(4, 70), normal(4, 70), normal(4, 70), 0
    run(recurrence, (1,), a, x, h, 70, reverse, 32)
    for t in range(70)[:: -1 if reverse else 1]:
        wanted[:, t] = state = a[:, t] * state + x[:, t]
    assert_allclose(h, wanted, atol=1e-5)


@triton.jit
def route(Logits, Gates, Chosen, n, K: tl.constexpr, B: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, B)
    bits = tl.load(Logits + row * n + lanes, lanes < n, -float("inf")).to(tl.uint32, bitcast=True)
    keys = bits ^ tl.where(bits >> 31 != 0, 0xFFFFFFFF, 0x80000000)
    best = tl.topk(keys.to(tl.uint64) << 32 | lanes, K)
    chosen = (best & 0xFFFF).to(tl.int32)
    tl.store(Chosen + row * K + tl.arange(0, K), chosen)
    tl.store(Gates + row * K + tl.arange(0, K), tl.softmax(tl.load(Logits + row * n + chosen)))


def test_top_k_routing_with_packed_keys(run, normal):
    logits, gates, chosen = normal(3, 13) - 1, normal(3, 4), np.zeros((3, 4), "int32")
    run(route, (3,), logits, gates, chosen, 13, 4, 16)
    assert_array_equal(chosen, np.argsort(-logits)[:, :4])
    powers = np.exp(np.take_along_axis(logits, chosen, 1))
    assert_allclose(gates, powers / powers.sum(1, keepdims=True), 1e-5)
