"""The values of the language's functions, against NumPy and published answers."""

import math

import ml_dtypes
import numpy as np
import pytest

import tensorsched.language as tl
from tensorsched.language.extra import libdevice

NAN, INF = math.nan, math.inf


def test_integer_operators(run):
    a, b = np.int32([7, -7, 7, -7, 0, 2**31 - 1, -(2**31), -1]), np.int32([2, 2, -2, -2, 5, 3, 7, 31])
    u, v, narrow = a.view("uint32"), b.view("uint32"), a.astype("int8")

    def pairs(x, y):
        unsigned, wide = x.to(tl.uint32), x.to(tl.int64).to(tl.uint64)
        yield x // y, np.trunc(a / b).astype("int32")
        yield x % y, np.fmod(a, b)
        yield x // 4, np.trunc(a / 4).astype("int32")
        yield x % 4, np.fmod(a, 4)
        yield (tl.arange(0, 8) - 5) // 2, np.int32([-2, -2, -1, -1, 0, 0, 0, 1])
        yield (tl.arange(0, 8) - 5) % 4, np.int32([-1, 0, -3, -2, -1, 0, 1, 2])
        yield unsigned // 3, u // 3
        yield x >> (y & 31), a >> (b & 31)
        yield unsigned >> (y & 31), u >> (v & 31)
        yield 1 << (y & 15), 1 << (b & 15)
        yield ~x ^ y | 8, ~a ^ b | 8
        yield unsigned < y, u < v
        yield x.to(tl.int8) * 3, narrow * np.int8(3)
        yield x.to(tl.int8) + x.to(tl.uint8), narrow.view("uint8") * np.uint8(2)
        yield tl.abs(y), abs(b)
        yield tl.minimum(unsigned, y), np.minimum(u, v)
        yield tl.abs(y).cdiv(2), (abs(b) + 1) // 2
        yield tl.umulhi(unsigned, y.to(tl.uint32)), (u.astype("uint64") * v >> 32).astype("uint32")
        yield tl.umulhi(wide, wide), np.uint64([(int(n) % 2**64) ** 2 >> 64 for n in a])
        yield (x > 0) + (y > 0), (a > 0) ^ (b > 0)
        yield (x > 0).logical_or(y < 0), (a > 0) | (b < 0)
        yield tl.mul(tl.sub(tl.add(y, 1), 3), 2), (b - 2) * 2
        yield libdevice.popc(x), np.int32([int(n).bit_count() for n in u])
        yield libdevice.clz(x), np.int32([32 - int(n).bit_length() for n in u])
        yield libdevice.ffs(x), np.int32([(int(n) & -int(n)).bit_length() for n in u])

    run.check(pairs, a, b)


def test_floats_at_their_edges(run):
    a, b = np.float32([NAN, 1, NAN, -5.5, 5.5, INF, -0.0, 2.5]), np.float32([1, NAN, NAN, 2, -2, 3, 4, -INF])

    def pairs(x, y):
        yield tl.maximum(x, y), np.fmax(a, b)
        yield tl.minimum(x, y), np.fmin(a, b)
        yield tl.maximum(x, y, tl.PropagateNan.ALL), np.maximum(a, b)
        yield tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL), np.minimum(a, b)
        yield tl.clamp(x, -1, 2), np.fmin(np.fmax(a, -1), 2)
        yield tl.clamp(x, -1, 2, tl.PropagateNan.ALL), np.clip(a, -1, 2)
        yield x % y, np.fmod(a, b)
        yield x != y, a != b
        yield ~(x < y), ~(a < b)
        yield x * 0, a * 0
        yield x.to(tl.int1), a != 0
        yield tl.div_rn(x, y), a / b
        yield tl.floor(x), np.floor(a)
        yield tl.ceil(x), np.ceil(a)
        yield libdevice.rint(x), np.rint(a)
        yield libdevice.round(x), np.float32([NAN, 1, NAN, -6, 6, INF, 0, 3])
        yield libdevice.isnan(x), np.isnan(a)
        yield libdevice.isinf(x), np.isinf(a)
        yield libdevice.signbit(-tl.where(x == x, x, 1)), np.int32([1, 1, 1, 0, 1, 1, 0, 1])
        yield tl.sigmoid(x * 1000), np.float32([NAN, 1, NAN, 0, 1, 1, 0.5, 1])
        yield libdevice.cbrt(y * y * y), b
        yield libdevice.erfc(y * 1000), np.float32([0, NAN, NAN, 0, 2, 0, 0, 2])
        yield libdevice.int_as_float(libdevice.float_as_int(x) & 0x7FFFFFFF), abs(a)
        yield tl.exp(y * 1000), np.exp(b * 1000)

    run.check(pairs, a, b)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("float64", 1e-13)])
def test_maths(run, dtype, tolerance):
    a = np.array([1e-6, 0.01, 0.2, 0.4, 0.5, 0.7, 0.9, 0.99], dtype)
    exactly = lambda function: np.array([function(float(each)) for each in a], dtype)

    def pairs(x):
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "erf"):
            yield getattr(tl, name)(x), exactly(getattr(math, name))
        for name in (
            "tan",
            "tanh",
            "asin",
            "acos",
            "atan",
            "sinh",
            "cosh",
            "asinh",
            "atanh",
            "log1p",
            "expm1",
        ):
            yield getattr(libdevice, name)(x), exactly(getattr(math, name))
        for name in ("erfc", "log10", "cbrt"):
            yield getattr(libdevice, name)(x), exactly(getattr(math, name))
        yield tl.log(libdevice.erfc(x * 5)), exactly(lambda each: math.log(math.erfc(each * 5)))
        yield libdevice.normcdf(x), exactly(lambda each: (1 + math.erf(each / 2**0.5)) / 2)
        yield tl.math.tanh(x), np.tanh(a)
        yield tl.rsqrt(x), a**-0.5
        yield tl.sqrt_rn(x), np.sqrt(a)
        yield tl.fdiv(1, x), 1 / a
        yield tl.fma(x, x, 0.1), a * a + 0.1
        yield x.sigmoid(), 1 / (1 + np.exp(-a))
        yield libdevice.pow(x, 2.5), a**2.5
        yield libdevice.pow(-x, 3), -(a**3)
        yield libdevice.atan2(x, -x), np.arctan2(a, -a)
        yield libdevice.hypot(x, 2), np.hypot(a, 2)
        yield libdevice.ldexp(x, 3), a * 8
        yield libdevice.copysign(x, -1), -a

    run.check(pairs, a, tolerance=tolerance)


def test_casts_and_promotion(run):
    a = np.float32([1.7, -1.7, 2049, 2051, 1 + 2**-8, 1 + 3 * 2**-8, 65519.9, 3e-8])
    whole = np.int64([0, -1, 255, 256, 2**24 + 1, 2**40 + 3, -129, 2**62])
    half, brain = a.astype("float16"), a.astype(ml_dtypes.bfloat16)

    def pairs(x, n):
        yield x.to(tl.int32), a.astype("int32")
        yield x.to(tl.float16), half
        yield x.to(tl.bfloat16), brain
        yield x.to(tl.bfloat16, "rtz"), (a.view("uint32") >> 16).astype("uint16").view(brain.dtype)
        yield x.to(tl.float16, "rtz"), np.where(abs(half) > abs(a), np.nextafter(half, 0), half)
        yield tl.cast(x, tl.int32, bitcast=True), a.view("int32")
        yield x.to(tl.float16) * 0.1, half * np.float16(0.1)
        yield x.to(tl.bfloat16) * x.to(tl.bfloat16), brain * brain
        yield x.to(tl.float16) + x, half + a
        yield x.to(tl.float64) * 0.1, a.astype("float64") * 0.1
        for name in ("int8", "uint8", "int16", "uint32", "uint64", "float32", "float64"):
            yield n.to(getattr(tl, name)), whole.astype(name)
        yield n.to(tl.int1), whole != 0
        yield (n > 0).to(tl.float16), (whole > 0).astype("float16")
        yield n / 2, whole.astype("float32") / 2

    run.check(pairs, a, whole)


def test_float8_rounds_to_even_and_saturates(run):
    formats = {tl.float8e4nv: ml_dtypes.float8_e4m3fn, tl.float8e5: ml_dtypes.float8_e5m2}
    codes = np.arange(256, dtype="uint8")
    values = np.stack([codes.view(each).astype("float32") for each in formats.values()])
    with np.errstate(invalid="ignore"):
        halves = (values + np.roll(values, 1, 1)) / 2
        a = np.concatenate([values, halves, np.nextafter(halves, INF), np.nextafter(halves, -INF)]).ravel()

    def pairs(x, bits):
        for dtype, reference in formats.items():
            greatest = float(ml_dtypes.finfo(reference).max)
            yield x.to(dtype), np.clip(a, -greatest, greatest).astype(reference)
            yield bits.to(dtype, bitcast=True).to(tl.float16), codes.view(reference).astype("float16")

    run.check(pairs, a, codes)


def test_shapes(run):
    a = np.arange(32, dtype="int32").reshape(4, 8) ** 2
    picks = np.int32([[7, 0], [3, 3], [1, 6], [2, 5]])

    def pairs(x, index):
        yield x.T, a.T
        yield x.reshape(2, 4, 4).permute(2, 0, 1), a.reshape(2, 4, 4).transpose(2, 0, 1)
        yield tl.trans(x.view(2, 2, 8)), a.reshape(2, 2, 8).swapaxes(1, 2)
        yield tl.ravel(x.T), a.T.ravel()
        yield tl.expand_dims(x, (0, -1)), a[None, :, :, None]
        yield tl.squeeze(tl.unsqueeze(x, 1), 1), a
        yield x[:, None, :].broadcast_to(4, 2, 8), a[:, None].repeat(2, 1)
        yield tl.broadcast(tl.arange(4, 12), x)[0], np.tile(np.arange(4, 12, dtype="int32"), (4, 1))
        yield tl.flip(x, 0), a[::-1]
        yield tl.join(x, -x), np.stack([a, -a], -1)
        yield tl.split(x.reshape(4, 4, 2))[1], a[:, 1::2]
        yield tl.interleave(x, -x), np.stack([a, -a], -1).reshape(4, 16)
        yield tl.cat(x, -x), np.concatenate([a, -a])
        yield tl.gather(x, index, 1), np.take_along_axis(a, picks, 1)
        yield tl.full((2,), 0.1, tl.float64), np.full(2, 0.1)
        yield tl.zeros_like(x), a * 0
        i, j = tl.swizzle2d(tl.arange(0, 4)[:, None], tl.arange(0, 2)[None, :], 4, 2, 3)
        yield i * 2 + j, np.int32([[0, 2], [4, 1], [3, 5], [6, 7]])

    run.check(pairs, a, picks)


def test_reductions(run):
    a = np.random.default_rng(0).integers(-100, 100, (4, 8)).astype("int8") // 16 * 16
    f = a.astype("float32")
    f[1, 0] = f[2, 5] = NAN

    def pairs(x, y):
        yield tl.sum(x), a.sum(dtype="int32")
        yield x.sum(0, keep_dims=True), a.sum(0, "int32", keepdims=True)
        yield tl.sum(x, 1, dtype=tl.int8), a.sum(1, "int8")
        yield tl.sum(x > 0, -1), (a > 0).sum(1, "uint32")
        yield tl.sum(y, 1), f.sum(1)
        yield tl.max(y, 1), np.nanmax(f, 1)
        yield tl.min(x, 0), a.min(0).astype("int32")
        yield tl.argmax(x, 1), a.argmax(1).astype("int32")
        yield tl.argmin(y, 1), np.nanargmin(f, 1).astype("int32")
        yield tl.max(y, 0, return_indices=True)[0], np.nanmax(f, 0)
        yield tl.xor_sum(x, 1), np.bitwise_xor.reduce(a, 1)
        yield tl.reduce_or(x > 64, 0), (a > 64).any(0)

    run.check(pairs, a, f)


def test_scans_sorts_and_histograms(run):
    a = np.random.default_rng(0).integers(-2, 9, (4, 8)).astype("int32")
    f = np.float32([3, NAN, -INF, 0, 3, INF, -1, 2])

    def pairs(x, y):
        yield tl.cumsum(x), a.cumsum(0, "int32")
        yield tl.cumsum(x, 1, reverse=True), a[:, ::-1].cumsum(1, "int32")[:, ::-1]
        yield tl.cumprod(x, 1), a.cumprod(1, "int32")
        yield tl.sort(x, 0, descending=True), np.sort(a, 0)[::-1]
        yield tl.sort(y), np.sort(f)
        yield tl.topk(x, 2), np.sort(a)[:, :-3:-1]
        yield tl.bitonic_merge(tl.abs(tl.arange(0, 8) - 3)), np.int32([0, 1, 1, 2, 2, 3, 3, 4])
        yield tl.histogram(x.ravel(), 8), np.bincount(a[(a >= 0) & (a < 8)], minlength=8).astype("int32")
        yield tl.histogram(x.ravel(), 2, x.ravel() > 0), np.int32([0, (a == 1).sum()])

    run.check(pairs, a, f)


def test_dot(run):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 2, 16, 16)).astype("float32")

    def pairs(x, y):
        yield tl.dot(x, y, x), a @ b + a
        yield tl.dot(x.to(tl.float16), y.to(tl.float16), out_dtype=tl.float16), (a @ b).astype("float16")
        yield tl.dot(x.to(tl.float64), y.trans().to(tl.float64)), (a @ b.swapaxes(1, 2)).astype("float64")

    run.check(pairs, a, b)


def test_philox_gives_its_published_answers(run):
    counters = np.uint32(
        [[0] * 4, [2**32 - 1] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0] * 4]
    )
    seeds = np.uint64([0, 2**64 - 1, 0x299F31D0_A4093822, 0])
    first = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    second = [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    answers = np.uint32([first, second, [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1], first])
    signed = answers[0].view("int32")
    uniform = (np.where(signed < 0, ~signed, signed) / 2**31).astype("float32")
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), np.float32(math.tau) * uniform[1]

    def pairs(seed, *words):
        yield from zip(tl.philox(seed, *words), answers.T, strict=True)
        yield tl.randint(0, 0), answers[0, 0]
        yield from zip(tl.rand4x(0, 0), uniform, strict=True)
        yield tl.rand(0, 0), uniform[0]
        yield tl.randn(0, 0), radius * np.cos(angle)
        yield tl.randn4x(0, 0)[1], radius * np.sin(angle)
        yield tl.uint_to_uniform_float(words[0] >> 1) < 1, np.ones(4, bool)

    run.check(pairs, seeds, *counters.T.copy(), tolerance=1e-5)
