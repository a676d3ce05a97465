"""The workloads as a user would state them. Each function gives the inputs, then the output."""

import math

from tensorsched import te, tir


def _inputs(dtype="float32", **shapes):
    return [te.placeholder(shape, dtype, name) for name, shape in shapes.items()]


def _axes(**extents):
    return [te.reduce_axis((0, extent), name) for name, extent in extents.items()]


def _wide(value):
    return value.astype("float32")


def add(n):
    A, B = _inputs(A=n, B=n)
    return [A, B, te.compute(n, lambda i: A[i] + B[i], "C")]


def transpose(n, m):
    (A,) = _inputs(A=(n, m))
    return [A, te.compute((m, n), lambda i, j: A[j, i], "T")]


def total(n):
    (A,), (k,) = _inputs(A=n), _axes(k=n)
    return [A, te.compute((), lambda: te.sum(A[k], k), "total")]


def softmax(n, m, dtype="float32"):
    (X,), (k, r) = _inputs(dtype, X=(n, m)), _axes(k=m, r=m)
    peak = te.compute(n, lambda i: te.max(_wide(X[i, k]), k), "peak")
    power = te.compute((n, m), lambda i, j: te.exp(_wide(X[i, j]) - peak[i]), "power")
    norm = te.compute(n, lambda i: te.sum(power[i, r], r), "norm")
    return [X, te.compute((n, m), lambda i, j: (power[i, j] * (1 / norm[i])).astype(dtype), "Y")]


def layer_norm(n, m, dtype="float32"):
    (X, gain, bias), (k, r) = _inputs(dtype, X=(n, m), gain=m, bias=m), _axes(k=m, r=m)
    sums = te.compute(n, lambda i: te.sum(_wide(X[i, k]), k), "sums")
    centred = te.compute((n, m), lambda i, j: _wide(X[i, j]) - sums[i] * (1 / m), "centred")
    squares = te.compute(n, lambda i: te.sum(centred[i, r] * centred[i, r], r), "squares")
    scale = te.compute(n, lambda i: te.rsqrt(squares[i] / m + 1e-5), "scale")
    Y = te.compute((n, m), lambda i, j: (centred[i, j] * scale[i] * gain[j] + bias[j]).astype(dtype), "Y")
    return [X, gain, bias, Y]


def _product(n, m, depth, dtype):
    (A, B), (k,) = _inputs(dtype, A=(n, depth), B=(depth, m)), _axes(k=depth)
    return A, B, te.compute((n, m), lambda i, j: te.sum(_wide(A[i, k]) * _wide(B[k, j]), k), "C")


def gemm(n, m, depth, dtype="float32"):
    A, B, C = _product(n, m, depth, dtype)
    return [A, B, C if dtype == "float32" else C.astype(dtype)]


def gemm_bias_gelu(n, m, depth, dtype="float32"):
    (A, B, C), (bias,) = _product(n, m, depth, dtype), _inputs(dtype, bias=m)
    Z = te.compute((n, m), lambda i, j: C[i, j] + bias[j], "Z")
    Y = te.compute(
        (n, m), lambda i, j: (Z[i, j] * (0.5 + 0.5 * te.erf(Z[i, j] * 0.5**0.5))).astype(dtype), "Y"
    )
    return [A, B, bias, Y]


def _padded(X, margins, name="padded"):
    def element(*index):
        inner = [i - margin for i, margin in zip(index, margins, strict=True)]
        inside = [te.all(i >= 0, i < size) for i, size, m in zip(inner, X.shape, margins, strict=True) if m]
        return te.if_then_else(te.all(*inside), X(*inner), te.const(0, X.dtype))

    return te.compute([size + 2 * m for size, m in zip(X.shape, margins, strict=True)], element, name)


def convolution(batch, side, channels, dtype="float32"):
    X, W = _inputs(dtype, X=(batch, side, side, channels), W=(3, 3, channels, channels))
    P, (r, s, c) = _padded(X, (0, 1, 1, 0)), _axes(r=3, s=3, c=channels)
    Y = te.compute(
        X.shape, lambda n, y, x, f: te.sum(_wide(P[n, y + r, x + s, c]) * W[r, s, c, f], [r, s, c]), "Y"
    )
    return [X, W, Y if dtype == "float32" else Y.astype(dtype)]


def attention(heads, length, width, dtype="float32"):
    Q, K, V = _inputs(dtype, **dict.fromkeys("QKV", (heads, length, width)))
    d, k, r, t = _axes(d=width, k=length, r=length, t=length)
    S = te.compute((heads, length, length), lambda h, i, j: te.sum(_wide(Q[h, i, d]) * K[h, j, d], d), "S")
    peak = te.compute((heads, length), lambda h, i: te.max(S[h, i, k], k), "peak")
    power = te.compute(S.shape, lambda h, i, j: te.exp((S[h, i, j] - peak[h, i]) * width**-0.5), "power")
    norm = te.compute((heads, length), lambda h, i: te.sum(power[h, i, r], r), "norm")
    weights = te.compute(S.shape, lambda h, i, j: power[h, i, j] * (1 / norm[h, i]), "weights")
    mixed = te.compute(Q.shape, lambda h, i, e: te.sum(weights[h, i, t] * V[h, t, e], t), "mixed")
    return [Q, K, V, mixed if dtype == "float32" else mixed.astype(dtype)]


def min_plus(n):
    (A, B), (k,) = _inputs(A=(n, n), B=(n, n)), _axes(k=n)
    return [A, B, te.compute((n, n), lambda i, j: te.min(A[i, k] + B[k, j], k), "C")]


def l1_distances(n, depth):
    (A, B), (k,) = _inputs(A=(n, depth), B=(n, depth)), _axes(k=depth)
    return [A, B, te.compute((n, n), lambda i, j: te.sum(te.abs(A[i, k] - B[j, k]), k), "D")]


argmin = te.comm_reducer(
    lambda a, b: (tir.Select(b[1] < a[1], b[0], a[0]), tir.Select(b[1] < a[1], b[1], a[1])),
    lambda index, value: (te.const(-1, index), te.const(math.inf, value)),
    "argmin",
)


def nearest_centre(n, count, width):
    (X, C), (d, c) = _inputs(X=(n, width), C=(count, width)), _axes(d=width, c=count)
    D = te.compute((n, count), lambda i, j: te.sum((X[i, d] - C[j, d]) * (X[i, d] - C[j, d]), d), "D")
    index, _ = te.compute(n, lambda i: argmin((c, D[i, c]), c), "least")
    return [X, C, te.compute(n, lambda i: index[i], "nearest")]


def n_body(n):
    (P, mass), (d, k) = _inputs(P=(n, 3), mass=n), _axes(d=3, k=n)
    offset = te.compute((n, n, 3), lambda i, j, c: P[j, c] - P[i, c], "offset")
    square = te.compute(
        (n, n), lambda i, j: te.sum(offset[i, j, d] * offset[i, j, d], d, init=0.01), "square"
    )
    inverse = te.compute((n, n), lambda i, j: te.rsqrt(square[i, j]), "inverse")
    pull = te.compute((n, n), lambda i, j: mass[j] * inverse[i, j] * inverse[i, j] * inverse[i, j], "pull")
    return [P, mass, te.compute((n, 3), lambda i, c: te.sum(pull[i, k] * offset[i, k, c], k), "acceleration")]


def harris(n):
    (G,) = _inputs(G=(n, n))

    def sobel(at):
        return at(0, 2) - at(0, 0) + 2 * (at(1, 2) - at(1, 0)) + (at(2, 2) - at(2, 0))

    def window(a, b, name):
        product = te.compute(a.shape, lambda y, x: a[y, x] * b[y, x], f"I{name}")
        r, s = _axes(r=3, s=3)
        return te.compute((n - 4, n - 4), lambda y, x: te.sum(product[y + r, x + s], [r, s]), f"S{name}")

    Ix = te.compute((n - 2, n - 2), lambda y, x: sobel(lambda r, s: G[y + r, x + s]), "Ix")
    Iy = te.compute((n - 2, n - 2), lambda y, x: sobel(lambda s, r: G[y + r, x + s]), "Iy")
    xx, yy, xy = window(Ix, Ix, "xx"), window(Iy, Iy, "yy"), window(Ix, Iy, "xy")
    return [G, xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)]


def stencil(n):
    def step(U, number):
        side = U.shape[0] - 2
        near = lambda y, x: U[y, x + 1] + U[y + 2, x + 1] + U[y + 1, x] + U[y + 1, x + 2]
        return te.compute((side, side), lambda y, x: 0.2 * (near(y, x) + U[y + 1, x + 1]), f"U{number}")

    (first,) = (last,) = _inputs(U=(n, n))
    for number in range(4):
        last = step(last, number + 1)
    return [first, last]


def depthwise(batch, channels, side):
    (X, W), (r, s) = _inputs(X=(batch, channels, side, side), W=(channels, 7, 7)), _axes(r=7, s=7)
    shape = (batch, channels, side - 6, side - 6)
    Z = te.compute(shape, lambda n, c, y, x: te.sum(X[n, c, y + r, x + s] * W[c, r, s], [r, s]), "Z")
    return [X, W, te.compute(shape, lambda *index: te.max(Z(*index), 0), "Y")]


def small_products(batch, n):
    (A, B), (k,) = _inputs(A=(batch, n, n), B=(batch, n, n)), _axes(k=n)
    return [A, B, te.compute(A.shape, lambda b, i, j: te.sum(A[b, i, k] * B[b, k, j], k), "C")]


def cost_volume(batch, channels, side):
    (F, G), (c,) = _inputs(**dict.fromkeys("FG", (batch, channels, side, side))), _axes(c=channels)
    P = _padded(G, (0, 0, 4, 4))
    cost = lambda n, v, u, y, x: te.sum(F[n, c, y, x] * P[n, c, y + v, x + u], c)
    return [F, G, te.compute((batch, 9, 9, side, side), cost, "cost")]


def kernel_sum(n, m, width):
    (X, Y, weight), (d, k) = _inputs(X=(n, width), Y=(m, width), weight=m), _axes(d=width, k=m)
    D = te.compute((n, m), lambda i, j: te.sum((X[i, d] - Y[j, d]) * (X[i, d] - Y[j, d]), d), "D")
    return [X, Y, weight, te.compute(n, lambda i: te.sum(te.exp(-0.5 * D[i, k]) * weight[k], k), "density")]


def chamfer(batch, n):
    (P, Q), (d, k, r) = _inputs(P=(batch, n, 3), Q=(batch, n, 3)), _axes(d=3, k=n, r=n)
    square = lambda x: x * x
    D = te.compute((batch, n, n), lambda b, i, j: te.sum(square(P[b, i, d] - Q[b, j, d]), d), "D")
    least = te.compute((batch, n), lambda b, i: te.min(D[b, i, k], k), "least")
    return [P, Q, te.compute(batch, lambda b: te.sum(least[b, r], r), "distance")]


def batch_norm(batch, channels, side):
    (X,), count = _inputs(X=(batch, channels, side, side)), batch * side * side

    def per_channel(term, name):
        n, y, x = _axes(n=batch, y=side, x=side)
        return te.compute(channels, lambda c: te.sum(term(n, c, y, x), [n, y, x]), name)

    sums = per_channel(X, "sums")
    centred = te.compute(X.shape, lambda n, c, y, x: X[n, c, y, x] - sums[c] * (1 / count), "centred")
    squares = per_channel(lambda *index: centred(*index) * centred(*index), "squares")
    scaled = lambda n, c, y, x: centred[n, c, y, x] * te.rsqrt(squares[c] / count + 1e-5)
    return [X, te.compute(X.shape, lambda *index: te.max(scaled(*index), 0), "Y")]


def unsharp_mask(planes, side):
    (X,), taps = _inputs(X=(planes, side, side)), list(zip(range(-2, 3), (1, 4, 6, 4, 1), strict=True))
    clamp = lambda i: te.max(te.min(i, side - 1), 0)
    V = te.compute(X.shape, lambda p, y, x: sum(X[p, clamp(y + r), x] * (w / 16) for r, w in taps), "V")
    H = te.compute(X.shape, lambda p, y, x: sum(V[p, y, clamp(x + s)] * (w / 16) for s, w in taps), "H")
    return [X, 2 * X - H]


def heat_3d(n):
    def step(U, name):
        def element(*index):
            at = lambda axis, by: U(*(i + 1 + by * (n == axis) for n, i in enumerate(index)))
            return 0.4 * at(0, 0) + 0.1 * sum(at(axis, by) for axis in range(3) for by in (-1, 1))

        return te.compute([size - 2 for size in U.shape], element, name)

    (U,) = _inputs(U=(n, n, n))
    return [U, step(step(U, "U1"), "U2")]


def max_pool(planes, side):
    (X,), (r, s), half = _inputs(X=(planes, side, side)), _axes(r=3, s=3), (side - 1) // 2
    return [
        X,
        te.compute((planes, half, half), lambda p, y, x: te.max(X[p, 2 * y + r, 2 * x + s], [r, s]), "Y"),
    ]


def fir_filter(signals, length, taps):
    (X, W), (k,) = _inputs(X=(signals, length), W=taps), _axes(k=taps)
    return [X, W, te.compute((signals, length - taps + 1), lambda b, t: te.sum(X[b, t + k] * W[k], k), "Y")]


def gram(n, width):
    (X,), (k,) = _inputs(X=(n, width)), _axes(k=n)
    return [X, te.compute((width, width), lambda i, j: te.sum(X[k, i] * X[k, j], k), "G")]


def planes_first(batch, side):
    X, mean = _inputs(X=(batch, side, side, 3), mean=3)
    return [X, mean, te.compute((batch, 3, side, side), lambda n, c, y, x: X[n, y, x, c] - mean[c], "Y")]


def log_product(batch, n):
    (A, B), (k, r) = _inputs(A=(batch, n, n), B=(batch, n, n)), _axes(k=n, r=n)
    peak = te.compute(A.shape, lambda b, i, j: te.max(A[b, i, k] + B[b, k, j], k), "peak")
    norm = te.compute(
        A.shape, lambda b, i, j: te.sum(te.exp(A[b, i, r] + B[b, r, j] - peak[b, i, j]), r), "norm"
    )
    return [A, B, te.compute(A.shape, lambda *index: peak(*index) + te.log(norm(*index)), "Y")]
