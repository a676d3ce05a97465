import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched import te, tir
from tensorsched.te.reference import evaluate
from tensorsched.testing import reference

RANDOM = np.random.default_rng(0)


def like(array, name="A"):
    return te.placeholder(array.shape, array.dtype.name, name)


def mapped(function, *arrays):
    inputs = list(map(like, arrays))
    B = te.compute(arrays[0].shape, lambda i: function(*(tensor[i] for tensor in inputs)))
    return reference([*inputs, B], *arrays)[0]


def test_symbolic_matmul_with_a_scalar_argument():
    n, m, scale = te.var("n"), te.var("m"), te.var("scale", "float64")
    A, B, k = (
        te.placeholder((n, m + 1), "float64"),
        te.placeholder((m + 1, 3), "float64"),
        te.reduce_axis((0, m + 1)),
    )
    C = te.compute((n, 3), lambda i, j: te.sum(A[i, k] * B[k, j] * scale, axis=k))
    a, b = RANDOM.random((5, 7)), RANDOM.random((7, 3))
    assert_allclose(reference([A, B, scale, C], a, b, 0.5)[0], a @ b / 2)


@pytest.mark.parametrize(
    "function,expected",
    [
        (lambda a, b: a // b, [-3, -3, 0, -128, 127]),
        (lambda a, b: a % b, [2, -2, 0, 0, 0]),
        (te.truncdiv, [-2, -2, 0, -128, 127]),
        (te.truncmod, [-1, 1, 0, 0, 0]),
        (lambda a, b: a + b, [-4, 4, 5, 127, -128]),
        (lambda a, b: a + 1, [-6, 8, 6, -127, 128]),
        (lambda a, b: a >> b, [-1, 0, 5, -1, 63]),
    ],
)
def test_integers_wrap_and_never_trap(function, expected):
    assert mapped(function, np.int8([-7, 7, 5, -128, 127]), np.int8([3, -3, 0, -1, 1])).tolist() == expected


def test_floats_become_integers_as_on_x86():
    x = np.float32([-1.9, 300.5, 3e9, np.nan])
    assert mapped(lambda a: a.astype("uint8"), x).tolist() == [255, 44, 0, 0]
    assert mapped(lambda a: a.astype("int32"), x).tolist() == [-1, 300, -(2**31), -(2**31)]
    assert mapped(lambda a: a.astype("uint64"), np.float64([2.0**63 + 2048])).tolist() == [2**63 + 2048]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_every_operation_rounds_to_its_dtype(dtype):
    a, b = (RANDOM.normal(size=200).astype(dtype) for _ in "ab")
    assert mapped(lambda x, y: (x + y) * y / x, a, b).tobytes() == ((a + b) * b / a).tobytes()


def test_index_arithmetic_is_exact_but_data_wraps():
    a, picks = np.arange(1009, dtype="int32"), np.arange(5, dtype="int32")
    A, P, big = like(a), like(picks), 2_000_000_011
    by_axis = te.compute((5,), lambda i: A[i * big % 1009])
    by_load = te.compute((5,), lambda i: A[P[i] * big % 1009])
    as_value = te.compute((5,), lambda i: i * big % 1009)
    got = reference([A, P, by_axis, by_load, as_value], a, picks)
    assert_array_equal(got, [picks.astype("int64") * big % 1009, *[picks * np.int32(big) % 1009] * 2])


def test_only_a_load_that_is_evaluated_must_be_in_range():
    a = np.arange(4.0)
    A = like(a)
    padded = te.compute((5,), lambda i: te.if_then_else(i < 4, A[i], -1))
    assert reference([A, padded], a)[0].tolist() == [0, 1, 2, 3, -1]
    with pytest.raises(ts.TVMError, match=r"In B: A\[4\] is out of range"):
        reference([A, te.compute((4,), lambda i: A[i + 1], name="B")], a)


def test_reductions_with_where_init_and_ranges_that_vary():
    a = RANDOM.integers(-9, 9, (6, 6), "int32")
    A = like(a)

    def row(i):
        p = te.reduce_axis((0, i))
        q = te.reduce_axis((p, 6))
        return te.sum(A[p, q], axis=[p, q], where=q != 3, init=A[i, i])

    expected = [a[i, i] + np.delete(np.triu(a)[:i], 3, axis=1).sum() for i in range(6)]
    assert reference([A, te.compute((6,), row)], a)[0].tolist() == expected


def test_a_maximum_keeps_nan_and_starts_from_infinity():
    a = np.float32([[1, np.nan, 3], [1, 5, 3], [7, 7, 7]])
    A, k = like(a), te.reduce_axis((0, 3))
    B = te.compute((3,), lambda i: te.max(A[i, k], axis=k, where=i < 2))
    assert_array_equal(reference([A, B], a)[0], [np.nan, 5, -np.inf])


def test_a_reducer_sees_its_terms_in_order():
    a = np.int32([1, 0, 1, 1])
    A, k = like(a), te.reduce_axis((0, 4))
    digits = te.comm_reducer(lambda x, y: (x[0] * 10 + y[0], x[0]), lambda *_: (0, 0))
    assert reference([A, *te.compute((), lambda: digits((A[k], A[k]), axis=k))], a) == [1011, 101]


def test_scan_with_a_stage_inside():
    x = RANDOM.integers(0, 9, (6, 4), "int32")
    X, state, k = like(x), like(x, "state"), te.reduce_axis((0, 4))
    total = te.compute((6,), lambda t: te.sum(state[t - 1, k], axis=k))
    update = te.compute((6, 4), lambda t, i: total[t] + X[t, i])
    expected = x.copy()
    for t in range(1, 6):
        expected[t] += expected[t - 1].sum()
    scan = te.scan(te.compute((1, 4), lambda _, i: X[0, i]), update, state)
    assert_array_equal(reference([X, scan], x)[0], expected)


def test_extern_threads_meet_at_barriers():
    def reverse(inputs, outputs):
        ib, thread = tir.ir_builder.create(), te.thread_axis("threadIdx.x")
        ib.scope_attr(thread, "thread_extent", 5)
        shared = ib.allocate("float32", (5,), scope="shared")
        shared[thread.var] = ib.buffer_ptr(inputs[0])[thread.var]
        ib.emit(tir.Call(None, "tir.tvm_storage_sync", ["shared"]))
        ib.buffer_ptr(outputs[0])[thread.var] = shared[4 - thread.var]
        return ib.get()

    a = np.arange(1, 6, dtype="float32")
    A = like(a)
    assert_array_equal(reference([A, te.extern((5,), [A], reverse)], a)[0], a[::-1])


def test_extern_calls_a_registered_function():
    ts.register_func("reference.cumsum", lambda x, y: y.copyfrom(x.numpy().cumsum(axis=1)), override=True)
    a = RANDOM.random((2, 3))
    A = like(a)
    B = te.extern((2, 3), [A], lambda inputs, outputs: tir.call_packed("reference.cumsum", *inputs, *outputs))
    assert_array_equal(reference([A, B], a)[0], a.cumsum(axis=1))


def test_lanes_are_a_last_axis():
    a = RANDOM.integers(-99, 99, (3, 4), "int8")
    A = te.placeholder((3,), "int8x4")
    assert_array_equal(reference([A, te.compute((3,), lambda i: A[2 - i] * A[i])], a)[0], a[::-1] * a)


def test_a_deep_expression():
    assert mapped(lambda x: sum([x] * 5000), np.int32([1, 2])).tolist() == [5000, 10000]


def test_inputs_that_do_not_fit_are_refused():
    A = te.placeholder((3,), name="A")
    B = te.compute((3,), lambda i: A[i])
    with pytest.raises(ts.TVMError, match="A needs an array of float32"):
        reference([A, B], np.zeros(3))
    with pytest.raises(ts.TVMError, match="The placeholder A is read"):
        reference([B])


def slack_of(function, *arrays):
    inputs = list(map(like, arrays))
    (result,) = evaluate([function(*inputs)], dict(zip(inputs, arrays, strict=True)), {}, tracks_slack=True)
    return result


def test_only_what_a_schedule_may_change_has_slack():
    a, b = RANDOM.random((2, 50), "float32")
    assert slack_of(lambda A, B: (A + B) / B - A, a, b).slack is None
    data, slack = slack_of(lambda A, B: A * B - A, a, b)
    fused = (a.astype("float64") * b - a).astype("float32")
    assert (fused != data).any() and (abs(fused - data) <= slack).all() and slack.max() < 4e-7


def test_the_slack_of_a_sum_covers_regrouping_but_not_a_lost_term():
    a, k = RANDOM.uniform(0.25, 1, (200, 1000)).astype("float32"), te.reduce_axis((0, 1000))
    data, slack = slack_of(lambda A: te.compute((200,), lambda i: te.sum(A[i, k], axis=k)), a)
    for regrouped in (a.sum(axis=1), a[:, ::-1].cumsum(axis=1)[:, -1]):
        assert (abs(regrouped - data) <= slack).all()
    assert slack.max() < 0.01
