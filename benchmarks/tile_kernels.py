"""Tile kernels and the functions that launch them. Triton runs this file too, with other imports."""

import torch

import tensorsched as triton
import tensorsched.language as tl


def _warps(block):
    return min(max(block // 512, 1), 16)


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


def add(x, y):
    out, n = torch.empty_like(x), x.numel()
    add_kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out


@triton.jit
def softmax_kernel(x, out, width, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + j, mask=j < width, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(out + row * width + j, powers / tl.sum(powers, 0), mask=j < width)


def softmax(x):
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    softmax_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=block, num_warps=_warps(block))
    return out


@triton.jit
def layer_norm_kernel(x, weight, bias, out, means, scales, width, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    inside = j < width
    values = tl.load(x + row * width + j, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(values, 0) / width
    centred = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / width + 1e-5)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    result = centred * scale * tl.load(weight + j, mask=inside) + tl.load(bias + j, mask=inside)
    tl.store(out + row * width + j, result, mask=inside)


def layer_norm(x, weight, bias):
    (rows, width), out = x.shape, torch.empty_like(x)
    means, scales, block = *torch.empty(2, rows + -rows % 4, device=x.device), triton.next_power_of_2(width)
    layer_norm_kernel[(rows,)](
        x, weight, bias, out, means, scales, width, BLOCK=block, num_warps=_warps(block)
    )
    return out


@triton.jit
def layer_norm_backward_kernel(dy, x, weight, means, scales, dx, partial, rows, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    inside = j < width
    w = tl.load(weight + j, mask=inside, other=0.0).to(tl.float32)
    dw, db = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        g = tl.load(dy + row * width + j, mask=inside, other=0.0).to(tl.float32)
        values = tl.load(x + row * width + j, mask=inside, other=0.0).to(tl.float32)
        scale = tl.load(scales + row)
        normal = (values - tl.load(means + row)) * scale
        pull = (normal * tl.sum(normal * w * g, 0) + tl.sum(w * g, 0)) / width
        tl.store(dx + row * width + j, (w * g - pull) * scale, mask=inside)
        dw += g * normal
        db += g
    tl.store(partial + tl.program_id(0) * 2 * width + j, dw, mask=inside)
    tl.store(partial + (tl.program_id(0) * 2 + 1) * width + j, db, mask=inside)


@triton.jit
def column_sums_kernel(x, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    j = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        i = start + tl.arange(0, ROWS)
        total += tl.load(
            x + i[:, None] * width + j[None, :], mask=(i[:, None] < rows) & (j[None, :] < width), other=0.0
        )
    tl.store(out + j, tl.sum(total, 0), mask=j < width)


def layer_norm_backward(dy, x, weight, means, scales):
    (rows, width), programs = x.shape, 528 if x.is_cuda else 16
    dx, sums, block = torch.empty_like(x), x.new_empty(2, width), triton.next_power_of_2(width)
    partial = torch.empty(programs, 2 * width, device=x.device)
    arguments = dy, x, weight, means, scales, dx, partial, rows, width
    layer_norm_backward_kernel[(programs,)](*arguments, BLOCK=block, num_warps=_warps(block))
    column_sums_kernel[(triton.cdiv(2 * width, 64),)](partial, sums, programs, 2 * width, ROWS=32, COLUMNS=64)
    return dx, sums[0], sums[1]


@triton.jit
def rms_norm_kernel(x, weight, out, width, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + j, mask=j < width, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / width + 1e-5)
    tl.store(out + row * width + j, values * scale * tl.load(weight + j, mask=j < width), mask=j < width)


def rms_norm(x, weight):
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    rms_norm_kernel[(x.shape[0],)](x, weight, out, x.shape[1], BLOCK=block, num_warps=_warps(block))
    return out


@triton.jit
def cross_entropy_kernel(logits, labels, losses, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    peak, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        values = tl.load(logits + j, mask=j < width, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher), 0)
        peak = higher
    tl.store(losses + row, peak + tl.log(total) - tl.load(logits + tl.load(labels + row)))


def cross_entropy(logits, labels):
    losses = logits.new_empty(logits.shape[0])
    cross_entropy_kernel[(logits.shape[0],)](logits, labels, losses, logits.shape[1], BLOCK=4096, num_warps=8)
    return losses


@triton.jit
def rotary_kernel(x, cosines, sines, out, heads, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, h, j = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)
    c, s = tl.load(cosines + token * HALF + j), tl.load(sines + token * HALF + j)
    at = (token * heads + h) * 2 * HALF + j[None, :]
    a, b = tl.load(x + at, mask=h < heads), tl.load(x + at + HALF, mask=h < heads)
    tl.store(out + at, a * c[None, :] - b * s[None, :], mask=h < heads)
    tl.store(out + at + HALF, b * c[None, :] + a * s[None, :], mask=h < heads)


def rotary(x, cosines, sines):
    (tokens, heads, size), out = x.shape, torch.empty_like(x)
    rotary_kernel[(tokens,)](
        x, cosines, sines, out, heads, HEADS=triton.next_power_of_2(heads), HALF=size // 2
    )
    return out


@triton.jit
def dropout_kernel(x, out, n, p, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, mask=i < n)
    tl.store(out + i, tl.where(tl.rand(seed, i) > p, values / (1 - p), 0.0), mask=i < n)


def dropout(x):
    out, n = torch.empty_like(x), x.numel()
    dropout_kernel[(triton.cdiv(n, 1024),)](x, out, n, 0.25, 123, BLOCK=1024)
    return out


@triton.jit
def transpose_kernel(x, out, rows, columns, BLOCK: tl.constexpr):
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(x + i[:, None] * columns + j[None, :], mask=(i[:, None] < rows) & (j[None, :] < columns))
    tl.store(
        out + j[:, None] * rows + i[None, :],
        tl.trans(tile),
        mask=(j[:, None] < columns) & (i[None, :] < rows),
    )


def transpose(x):
    (rows, columns), out = x.shape, x.new_empty(x.shape[::-1])
    transpose_kernel[triton.cdiv(columns, 64), triton.cdiv(rows, 64)](x, out, rows, columns, BLOCK=64)
    return out


@triton.jit
def histogram_kernel(x, counts, n, BINS: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((BINS,), tl.int32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.histogram(tl.load(x + i, mask=i < n, other=0), BINS, mask=i < n)
    tl.atomic_add(counts + tl.arange(0, BINS), total, sem="relaxed")


def histogram(x):
    counts = x.new_zeros(256)
    histogram_kernel[(1056 if x.is_cuda else 16,)](x, counts, x.numel(), BINS=256, BLOCK=4096, num_warps=8)
    return counts


@triton.jit
def cumsum_kernel(x, out, width, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + j, mask=j < width, other=0.0)
    tl.store(out + row * width + j, tl.cumsum(values, 0), mask=j < width)


def cumsum(x):
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    cumsum_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=block, num_warps=_warps(block))
    return out


@triton.jit
def matmul_kernel(a, b, c, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    top, left = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    i, j, depth = top * M + tl.arange(0, M), left * N + tl.arange(0, N), tl.arange(0, K)
    a += (i % m)[:, None] * k + depth[None, :]
    b += depth[:, None] * n + (j % n)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, k, K):
        x = tl.load(a, mask=depth[None, :] < k - start, other=0.0)
        y = tl.load(b, mask=depth[:, None] < k - start, other=0.0)
        total = tl.dot(x, y, total, input_precision="ieee")
        a += K
        b += K * n
    tl.store(c + i[:, None] * n + j[None, :], total, mask=(i[:, None] < m) & (j[None, :] < n))


def matmul(a, b, tile=(128, 128, 32), num_warps=8):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[triton.cdiv(n, tile[1]), triton.cdiv(m, tile[0])](
        a, b, c, m, n, k, *tile, num_warps=num_warps
    )
    return c
