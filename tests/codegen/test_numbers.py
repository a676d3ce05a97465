"""Every operation on every dtype gives NumPy's value, as scalars and as vectors."""

import operator

import ml_dtypes
import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
LANES = 4


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def samples(dtype):
    """Sixteen values, edges first."""
    if dtype == "bool":
        return np.arange(16) % 3 == 0
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, -1, 2, -2, 3, 7, -7, 13, info.bits - 1, info.bits, 100, info.min, info.max]
        return np.array([tir.DataType(dtype).wrap(v) for v in [*values, info.min + 1, info.max // 3]], dtype)
    info = ml_dtypes.finfo(dtype)
    edges = [0.0, -0.0, np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, -info.smallest_normal]
    return np.array([*map(float, edges), 1, -1, 0.1, 2.5, -3.5, 1 + float(info.eps), 100.7, -127.9]).astype(
        dtype
    )


def check(code, inputs, cases):
    """Each case is a function of expressions, and the array that it must give."""
    count = len(inputs[0])
    pointers = [code.array(values) for values in inputs]
    dtypes = dict.fromkeys(want.dtype.name for _, want in cases)
    outputs = {dtype: code.output((len(cases), 2, count), dtype) for dtype in dtypes}
    with code.each(count // LANES) as i:
        for number, (function, want) in enumerate(cases):
            output, vector = outputs[want.dtype.name], tir.Ramp(i * LANES, 1, LANES)
            value = function(*(pointer[vector] for pointer in pointers))
            output[tir.Ramp((2 * number + 1) * count + i * LANES, 1, LANES)] = value
        with code.ib.for_range(i * LANES, i * LANES + LANES) as j:
            for number, (function, want) in enumerate(cases):
                outputs[want.dtype.name][2 * number * count + j] = function(
                    *(pointer[j] for pointer in pointers)
                )
    results = dict(zip(dtypes, code.run()[len(inputs) :], strict=True))
    for number, (function, want) in enumerate(cases):
        wide = "float64" if want.dtype.name in FLOATS else want.dtype
        for got in results[want.dtype.name][number]:
            np.testing.assert_array_equal(got.astype(wide), want.astype(wide), f"{number}: {function}")


def all_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype))]


def like(value, other):
    return tir.const(value, other.dtype)


def converting(dtype):
    return lambda x, *_: x.astype(tir.DataType(dtype).with_lanes(x.dtype.lanes))


def compared(a, b):
    cases = [(function, function(a, b)) for function in COMPARISONS]
    return [*cases, (tir.min, np.minimum(a, b)), (tir.max, np.maximum(a, b))]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(code, dtype):
    a, b = all_pairs(dtype)
    same = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    same += [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
    bits = a.view(f"u{a.itemsize}")
    cases = [(function, function(a, b)) for function in same] + compared(a, b)
    cases += [
        (tir.truncmod, np.fmod(a, b)),
        (tir.truncdiv, (a - np.fmod(a, b)) // b),
        (lambda x, y: x // like(4, x) + y % like(8, x), a // 4 + b % 8),
        (lambda x, y: x // like(7, x) + y % like(3, x), a // 7 + b % 3),
        (lambda x, y: x + like(9, x) > x, a + a.dtype.type(9) > a),
        (lambda x, y: (~x >> 1) - (-y << 2), (~a >> 1) - (-b << 2)),
        (lambda x, y: tir.abs(x), np.abs(a)),
        (lambda x, y: x.equal(tir.min_value(x.dtype)), a == np.iinfo(dtype).min),
        (
            lambda x, y: tir.min(x, like(5, x)) ^ tir.max_value(x.dtype),
            np.minimum(a, 5) ^ np.iinfo(dtype).max,
        ),
        (lambda x, y: tir.popcount(x), np.array([int(v).bit_count() for v in bits], dtype)),
        (lambda x, y: tir.clz(x), np.array([a.itemsize * 8 - int(v).bit_length() for v in bits], "int32")),
    ]
    cases += [(converting(other), a.astype(other)) for other in [*INTEGERS, *FLOATS, "bool"]]
    check(code, [a, b], cases)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(code, dtype):
    a, b = all_pairs(dtype)
    same = [operator.add, operator.sub, operator.mul, operator.truediv]
    big = 1.5 * 2.0 ** ml_dtypes.finfo(dtype).nmant
    cases = [(function, function(a, b)) for function in same] + compared(a, b)
    for name in ("floor", "ceil", "trunc", "sqrt", "abs", "isnan", "isinf", "isfinite"):
        cases.append((lambda x, y, name=name: getattr(tir, name)(x), getattr(np, name)(a)))
    cases += [(getattr(tir, name), getattr(np, name)(a, b)) for name in ("copysign", "fmod", "nextafter")]
    cases += [
        (lambda x, y: tir.nearbyint(x), np.rint(a)),
        (lambda x, y: like(1, x) / -x, a.dtype.type(1) / -a),
        (lambda x, y: x + like(big, x) - like(big, x), a + a.dtype.type(big) - a.dtype.type(big)),
        (lambda x, y: tir.max(x, like(0, x)), np.maximum(a, a.dtype.type(0))),
        (lambda x, y: tir.min(like(np.inf, x), x), a),
        (lambda x, y: tir.max(x, like(np.nan, x)), np.full_like(a, np.nan)),
        (lambda x, y: tir.reinterpret(f"int{x.dtype.bits}x{x.dtype.lanes}", x), a.view(f"i{a.itemsize}")),
    ]
    cases += [(converting(other), a.astype("float64").astype(other)) for other in [*FLOATS, "bool"]]
    # Through int32 or int64, whose least value stands for all that does not fit.
    for other, via in (("int8", "int32"), ("uint16", "int32"), ("int32", "int32"), ("int64", "int64")):
        exact = a.astype("float64")
        whole = np.where(np.abs(exact) < np.iinfo(via).max, exact, np.iinfo(via).min).astype(via)
        cases.append((converting(other), whole.astype(other)))
    check(code, [a, b], cases)


def test_bools(code):
    a, b = all_pairs("bool")
    same = [operator.add, operator.mul, operator.and_, operator.or_, operator.xor]
    cases = [(function, function(a, b)) for function in same] + compared(a, b)
    cases += [(tir.all, a & b), (tir.any, a | b), (lambda x, y: ~x, ~a)]
    cases += [(converting(other), a.astype(other)) for other in [*INTEGERS, *FLOATS]]
    check(code, [a, b], cases)


def test_rounding_to_halves_is_done_once(code):
    every = np.arange(0, 2**16, 7, dtype="uint16")[:9000].view("float16").astype("float64")
    ties = every + np.spacing(every.astype("float16")).astype("float64") / 2
    a = np.concatenate([every, ties, ties * (1 + 2.0**-40), ties * (1 - 2.0**-40)])
    single = a.astype("float32")
    cases = [
        (converting("float16"), a.astype("float16")),
        (lambda x, y: converting("float16")(y), single.astype("float16")),
        (lambda x, y: converting("bfloat16")(y), single.astype("bfloat16")),
        (
            lambda x, y: converting("float32")(converting("float16")(y)),
            single.astype("float16").astype("float32"),
        ),
    ]
    check(code, [a, single], cases)


@pytest.mark.parametrize("dtype,tolerance", [("float16", 2e-3), ("float32", 2e-6), ("float64", 1e-14)])
def test_maths_functions(code, dtype, tolerance):
    a = np.linspace(0.05, 0.95, 8).astype(dtype)
    x = a.astype("float64")
    names = ["exp", "exp2", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    cases = [(getattr(tir, name), getattr(np, name)(x)) for name in names]
    cases += [
        (getattr(tir, f"a{name}"), getattr(np, f"arc{name}")(x)) for name in ("sin", "cos", "tan", "sinh")
    ]
    cases += [
        (tir.exp10, 10**x),
        (tir.rsqrt, x**-0.5),
        (tir.sigmoid, 1 / (1 + np.exp(-x))),
        (tir.round, np.floor(x + 0.5)),
        (lambda v: tir.power(v, v), x**x),
        (lambda v: tir.hypot(v, v), np.hypot(x, x)),
        (lambda v: tir.atan2(v, like(2, v)), np.arctan2(x, 2)),
        (lambda v: tir.ldexp(v, 3), x * 8),
    ]
    A, B = code.array(a), code.output((len(cases), 8), dtype)
    with code.each(2) as i:
        for number, (function, _) in enumerate(cases):
            B[tir.Ramp(number * 8 + i * 4, 1, 4)] = function(A[tir.Ramp(i * 4, 1, 4)])
    np.testing.assert_allclose(code.run()[1], [want for _, want in cases], rtol=tolerance)


def test_scalar_arguments(code):
    values = {"int8": -5, "uint16": 60000, "int64": -(2**40), "bool": True, "float16": 1.5, "float32": 0.1}
    values |= {"float64": 0.1, "uint32": 2**32 - 1}
    variables = [code.scalar(value, dtype) for dtype, value in values.items()]
    B = code.output(len(values), "float64")
    with code.each(kind="parallel"):
        for position, variable in enumerate(variables):
            B[position] = variable.astype("float64")
    np.testing.assert_array_equal(
        code.run()[0], [np.array(v, t).astype("float64") for t, v in values.items()]
    )


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@ts.testing.parametrize_targets("llvm", "c", "opencl", "cuda")
def test_float8_rounds_as_ml_dtypes_does(target, dtype):
    every = np.arange(256, dtype="uint8").view(getattr(ml_dtypes, dtype)).astype("float32")
    middles = (every[1:] + every[:-1]) / 2
    x = np.concatenate(
        [every, middles, np.nextafter(middles, 0), np.float32([464, 465, 61439, 61440, -np.inf])]
    )
    X = te.placeholder(x.shape, name="X")
    narrow = te.compute(x.shape, lambda i: X[i].astype(dtype), name="narrow")
    wide = te.compute(x.shape, lambda i: narrow[i].astype("float32"), name="wide")
    arrays = [
        ts.nd.array(x, ts.device(target)),
        *(ts.nd.empty(x.shape, each, ts.device(target)) for each in (dtype, "float32")),
    ]
    ts.build(ts.autoschedule([narrow, wide], target), [X, narrow, wide], target)(*arrays)
    np.testing.assert_array_equal(arrays[2].numpy(), x.astype(getattr(ml_dtypes, dtype)).astype("float32"))
    np.testing.assert_array_equal(ts.testing.reference([X, wide], x)[0], arrays[2].numpy())
