"""The same workloads for arrays. Each function takes the library first: `torch`, or `numpy` where it can."""

import numpy as np
import torch
from torch.nn import functional


def add(library, a, b, out=None):
    return library.add(a, b, out=out)


def transpose(library, a):
    return a.T.contiguous() if library is torch else a.T.copy()


def total(library, a):
    return a.sum()


def softmax(library, x):
    if library is torch:
        return torch.softmax(x, -1)
    power = np.exp(x - x.max(-1, keepdims=True))
    return power / power.sum(-1, keepdims=True)


def layer_norm(library, x, gain, bias):
    if library is torch:
        return functional.layer_norm(x, gain.shape, gain, bias)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def gemm(library, a, b, out=None):
    return library.matmul(a, b, out=out)


def gemm_bias_gelu(library, a, b, bias):
    return functional.gelu(torch.addmm(bias, a, b))


def convolution(library, x, w):
    weights = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return functional.conv2d(x.permute(0, 3, 1, 2), weights, padding=1).permute(0, 2, 3, 1)


def attention(library, q, k, v):
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def min_plus(library, a, b):
    return library.amin(a[:, :, None] + b[None], 1)


def l1_distances(library, a, b):
    return abs(a[:, None] - b[None]).sum(-1)


def l1_distances_by_library(library, a, b):
    return torch.cdist(a, b, 1)


def nearest_centre(library, x, c):
    return ((x[:, None] - c[None]) ** 2).sum(-1).argmin(1)


def nearest_centre_by_library(library, x, c):
    return torch.addmm((c * c).sum(1), x, c.T, alpha=-2).argmin(1)


def n_body(library, p, mass):
    offset = p[None] - p[:, None]
    square = (offset * offset).sum(-1) + 0.01
    inverse = torch.rsqrt(square) if library is torch else 1 / np.sqrt(square)
    return ((mass * inverse * inverse * inverse)[:, :, None] * offset).sum(1)


def _shifted(image, reach):
    rows, columns = (size - reach for size in image.shape[-2:])
    return lambda r, s: image[..., r : r + rows, s : s + columns]


def harris(library, g):
    at = _shifted(g, 2)
    ix = at(0, 2) - at(0, 0) + 2 * (at(1, 2) - at(1, 0)) + (at(2, 2) - at(2, 0))
    iy = at(2, 0) - at(0, 0) + 2 * (at(2, 1) - at(0, 1)) + (at(2, 2) - at(0, 2))
    windows = [_shifted(product, 2) for product in (ix * ix, iy * iy, ix * iy)]
    xx, yy, xy = [sum([at(r, s) for r in range(3) for s in range(3)]) for at in windows]
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def stencil(library, u):
    for _ in range(4):
        at = _shifted(u, 2)
        u = 0.2 * (at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) + at(1, 1))
    return u


def depthwise(library, x, w):
    if library is torch:
        return functional.conv2d(x, w[:, None], groups=len(w)).relu()
    at = _shifted(x, 6)
    return np.maximum(sum(at(r, s) * w[:, r, s, None, None] for r in range(7) for s in range(7)), 0)


def small_products(library, a, b):
    return (a[:, :, :, None] * b[:, None]).sum(2)


def small_products_by_library(library, a, b):
    return a @ b


def cost_volume(library, f, g):
    at = _shifted(
        functional.pad(g, (4,) * 4) if library is torch else np.pad(g, [(0, 0)] * 2 + [(4, 4)] * 2), 8
    )
    return library.stack([library.stack([(f * at(v, u)).sum(1) for u in range(9)], 1) for v in range(9)], 1)


def kernel_sum(library, x, y, weight):
    return (library.exp(-0.5 * ((x[:, None] - y[None]) ** 2).sum(-1)) * weight).sum(1)


def kernel_sum_by_library(library, x, y, weight):
    return torch.exp(torch.addmm(-0.5 * (y * y).sum(1), x, y.T) - 0.5 * (x * x).sum(1, keepdim=True)) @ weight


def chamfer(library, p, q):
    return library.amin(((p[:, :, None] - q[:, None]) ** 2).sum(-1), 2).sum(1)


def batch_norm(library, x):
    return functional.batch_norm(x, None, None, training=True).relu()


def unsharp_mask(library, x):
    side, weights = x.shape[-1], [w / 16 for w in (1, 4, 6, 4, 1)]
    padded = functional.pad(x, (2,) * 4, "replicate")
    blurred = sum([padded[:, r : r + side] * w for r, w in enumerate(weights)])
    return 2 * x - sum([blurred[:, :, s : s + side] * w for s, w in enumerate(weights)])


def heat_3d(library, u):
    for _ in range(2):
        inner = slice(1, -1)
        near = [
            (u[at, inner, inner], u[inner, at, inner], u[inner, inner, at])
            for at in (slice(-2), slice(2, None))
        ]
        u = 0.4 * u[inner, inner, inner] + 0.1 * sum([*near[0], *near[1]])
    return u


def max_pool(library, x):
    return functional.max_pool2d(x, 3, 2)


def fir_filter(library, x, w):
    return functional.conv1d(x[:, None], w[None, None])[:, 0]


def gram(library, x):
    return x.T @ x


def planes_first(library, x, mean):
    return (x - mean).permute(0, 3, 1, 2).contiguous()


def log_product(library, a, b):
    return torch.logsumexp(a[:, :, :, None] + b[:, None], 2)
