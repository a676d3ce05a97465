"""Print the ulp table of docs/numbers.md: `python tools/measure_maths.py [target]`.

The truth is NumPy's long double, which needs to be wider than float64, and mpmath for erf.
"""

import itertools
import sys

import mpmath
import numpy as np

import tensorsched as ts
from tensorsched import te


def erf(x):
    with mpmath.workprec(80):
        exact = [mpmath.erf(float(value)) for value in x]
        parts = np.array([(float(value), float(value - float(value))) for value in exact], np.longdouble)
    return np.copysign(parts.sum(axis=1), x)


TRUTH = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p")},
    "exp10": lambda x: 10**x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "round": lambda x: np.copysign(np.trunc(np.abs(x)) + (np.abs(x - np.trunc(x)) >= 0.5), x),
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "power": np.power,
    "ldexp": np.ldexp,
}
BINARY = ("atan2", "hypot", "power", "ldexp")


def samples(dtype, count, rng):
    """Floats of every size, and more of them where the functions change method, cancel or overflow."""
    info = np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(count * info.dtype.itemsize), dtype)
    any_bits = np.where(np.isnan(any_bits), np.nan, any_bits)  # C's pow treats a signalling NaN apart.
    spans = [rng.uniform(-reach, reach, count) for reach in (1, 2, 6, 25, 160, 1100)]
    modest = np.exp2(rng.uniform(-30, 30, count)) * rng.choice([-1, 1], count)
    near_one = 1 + rng.uniform(-1, 1, count) * np.exp2(rng.uniform(-info.nmant, 0, count))
    turns = np.rint(np.exp2(rng.uniform(0, 21, count))).astype(np.longdouble) * np.arccos(np.longdouble(0))
    denormals = rng.uniform(-2, 2, count // 8) * float(info.tiny)
    parts = [any_bits, *spans, modest, near_one, -near_one, turns, denormals]
    return np.concatenate([part.astype(dtype) for part in parts])


def arguments(name, dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, info.smallest_subnormal, info.tiny, 0.5 - info.eps / 4, 0.5, 1, 2, 2.5, 3, info.max, np.inf]
    edges = np.array([*edges, *np.negative(edges), np.nan], dtype)
    edges[len(edges) // 2] = -0.0
    x = samples(dtype, count, rng)
    if name not in BINARY:
        return [np.concatenate([edges, x])]
    if name == "ldexp":
        exponents = np.concatenate([[-(2**31), 2**31 - 1], rng.integers(-320, 320, len(x) + len(edges) - 2)])
        return [np.concatenate([x, edges]), exponents.astype("int32")]
    y = rng.permutation(x)
    y[::4] = np.rint(y[::4])
    pairs = np.array(list(itertools.product(edges, edges)))
    return [np.concatenate([pairs[:, 0], x]), np.concatenate([pairs[:, 1], y])]


def errors(name, dtype, count, function):
    """The arguments tried, and the ulp error at each. That of a wrong NaN, infinity or sign is infinite."""
    with np.errstate(all="ignore"):
        inputs, info = arguments(name, dtype, count), np.finfo(dtype)
        got = function(*inputs)
        truth = TRUTH[name](*(x.astype(np.longdouble) if x.dtype.kind == "f" else x for x in inputs))
        nearest = truth.astype(dtype)
        exponent = np.where(truth == 0, info.minexp, np.maximum(np.frexp(truth)[1] - 1, info.minexp))
        error = np.abs(got - truth) / np.ldexp(np.longdouble(1), exponent - info.nmant)
        error = np.where(np.isfinite(nearest), error, np.where(got == nearest, 0, np.inf))
        error = np.where((np.signbit(got) != np.signbit(nearest)) | np.isnan(got), np.inf, error)
        return inputs, np.where(np.isnan(nearest) & np.isnan(got), 0, error)


def define(function, inputs):
    """Placeholders like `inputs`, and last the tensor of `function` applied to their elements."""
    tensors = [te.placeholder(x.shape, x.dtype) for x in inputs]
    return [*tensors, te.compute(inputs[0].shape, lambda i: function(*(tensor[i] for tensor in tensors)))]


def compiled(name, target="llvm", lanes=16):
    def function(*inputs):
        args = define(getattr(te, name), inputs)
        s = te.create_schedule(args[-1].op)
        s[args[-1]].vectorize(s[args[-1]].split(args[-1].op.axis[0], lanes)[1])
        result = np.empty_like(inputs[0])
        ts.build(s, args, target)(*inputs, result)
        return result

    return function


def main(target="llvm"):
    print("| Function | float32 | float64 |\n|---|---|---|")
    for name in TRUTH:
        count = 20_000 if name == "erf" else 200_000
        worst = [
            errors(name, dtype, count, compiled(name, target))[1].max() for dtype in ("float32", "float64")
        ]
        print(f"| `{name}` | {worst[0]:.1f} | {worst[1]:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
