import math

import numpy as np
import pytest

from tensorsched import te, tir
from tensorsched.error import TVMError
from tensorsched.te import laws
from tensorsched.te.reference import evaluate
from tensorsched.te.schedule import create_schedule


def constants(*values):
    return lambda *dtypes: tuple(map(te.const, values, dtypes))


def argmax(x, y):
    return tir.Select(x[1] >= y[1], x[0], y[0]), te.max(x[1], y[1])


def welford(x, y):
    count, gap = x[0] + y[0], y[1] - x[1]
    return count, x[1] + gap * y[0] / count, x[2] + y[2] + gap * gap * x[0] * y[0] / count


def log_sum_exp(x, y):
    peak = te.max(x[0], y[0])
    return peak, x[1] * te.exp(x[0] - peak) + y[1] * te.exp(y[0] - peak)


def one(x):
    return te.const(1, x.dtype)


LAWFUL = {
    "argmax": (argmax, constants(-1, -math.inf), lambda x, k: (k, x)),
    "welford": (welford, constants(0, 0, 0), lambda x, k: (one(x), x, te.const(0, x.dtype))),
    "welford with a whole count": (welford, constants(0, 0, 0), lambda x, k: (1, x, te.const(0, x.dtype))),
    "log-sum-exp": (log_sum_exp, constants(-math.inf, 0), lambda x, k: (x, one(x))),
    "finite log-sum-exp": (log_sum_exp, lambda a, b: (te.min_value(a), 0), lambda x, k: (x, one(x))),
    "hypot": (te.hypot, constants(0), lambda x, k: x),
    "maximum from zero": (te.max, constants(0), lambda x, k: x),
    "xor": (lambda x, y: x ^ y, constants(0), lambda x, k: x.astype("int8")),
    "any": (te.any, constants(False), lambda x, k: x > 0),
}
LAWLESS = {
    "difference": (lambda x, y: x - y, constants(0), lambda x, k: x),
    "horner": (lambda x, y: x * 2 + y, constants(0), lambda x, k: x.astype("int32")),
    "average": (lambda x, y: (x + y) / 2, constants(0), lambda x, k: x),
    "magnitudes": (lambda x, y: x + te.abs(y), constants(0), lambda x, k: x),
    "squares": (lambda x, y: (x[0] + y[0], x[1] + y[1] * y[1]), constants(0, 0), lambda x, k: (x, x)),
    "saturating": (lambda x, y: te.min(x + y, 100), constants(0), lambda x, k: x.astype("int32")),
}


def reduction(combine, identity, terms, dtype="float32", **options):
    A, k = te.placeholder((12,), dtype, name="A"), te.reduce_axis((0, 12), name="k")
    reducer = te.comm_reducer(combine, identity, name="mine")
    outputs = te.compute((), lambda: reducer(terms(A[k], k.var), axis=k, **options), name="B")
    return A, tir.reducer.as_tuple(outputs)[0].op


def regroup(op):
    laws.require_regrouping(create_schedule(op)[op], "factor k")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", LAWFUL)
def test_lawful_reducers_pass(name, dtype):
    _, op = reduction(*LAWFUL[name], dtype)
    regroup(op)
    assert name == "argmax" or laws.order_is_free(op.reduction.combiner)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", LAWLESS)
def test_lawless_reducers_are_refused(name, dtype):
    with pytest.raises(TVMError, match=r"Stage B: cannot factor k.*mine is not associative"):
        regroup(reduction(*LAWLESS[name], dtype)[1])


@pytest.mark.parametrize("combine,start,init", [(te.add, 1, None), (te.multiply, 2, None), (te.max, 0, -5)])
def test_a_false_identity_is_refused(combine, start, init):
    with pytest.raises(TVMError, match="has the identity"):
        regroup(reduction(combine, constants(start), lambda x, k: x, init=init)[1])


@pytest.mark.parametrize("combine,start", [(te.add, 0), (te.multiply, 1), (te.min, math.inf)])
def test_standard_reducers_are_not_sampled(monkeypatch, combine, start):
    monkeypatch.delattr(laws, "_Trial")
    _, op = reduction(combine, constants(start), lambda x, k: x)
    regroup(op)
    assert laws.combiner_of_partials(op.reduction.combiner) is op.reduction.combiner


def test_empty_partial_results_make_no_nan():
    _, op = reduction(*LAWFUL["welford"])
    combiner = laws.combiner_of_partials(op.reduction.combiner)
    P, k = te.placeholder((3, 4)), te.reduce_axis((0, 4))
    parts = [P[slot, k] for slot in range(3)]
    joined = te.compute((), lambda: [tir.Reduce(combiner, parts, [k], True, slot) for slot in range(3)])
    partials = np.array([[0, 0, 1, 1], [0, 0, 2, 4], [0, 0, 0, 0]], "float32")
    assert [result.data for result in evaluate(joined, {P: partials}, {})] == [2, 3, 2]
