import re

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir, topi
from tensorsched.auto import autoschedule
from tensorsched.auto.versions import usual_sizes

GRAPHS = {}


def graph(function):
    GRAPHS[function.__name__] = function
    return function


@graph
def elementwise():
    A, B = te.placeholder((70, 501), name="A"), te.placeholder((501,), name="B")
    return [A, B], [topi.nn.relu(A * B + 1.0)]


@graph
def scalars_and_nothing():
    A, B = te.placeholder((), name="A"), te.placeholder((3, 0), name="B")
    return [A, B], [topi.exp(A), topi.exp(B), topi.sum(B, 1)]


@graph
def rows_columns_and_all():
    A = te.placeholder((130, 301), "int32", "A")
    return [A], [topi.sum(A, 1), topi.max(A, 0), topi.sum(A), topi.argmax(A, 1)]


@graph
def symbolic_softmax():
    A = te.placeholder((te.var("n"), te.var("m")), name="A")
    return [A], [topi.nn.softmax(A)]


@graph
def an_output_that_is_read():
    A, B = te.placeholder((33, 70), name="A"), te.placeholder((70, 41), name="B")
    C = topi.exp(A)
    return [A, B], [C, topi.matmul(C, B) + 1.0]


@graph
def triangle():
    A = te.placeholder((99,), name="A")
    return [A], [te.compute((99,), lambda i: te.sum(A[k := te.reduce_axis((0, i + 1))], k))]


@graph
def tuples_and_reducers_that_keep_their_order():
    A, k = te.placeholder((3, 200), "int32", "A"), te.reduce_axis((0, 200))
    zero = lambda *dtypes: [tir.const(0, dtype) for dtype in dtypes]
    sums = te.comm_reducer(lambda x, y: (x[0] + y[0], x[1] + y[1]), zero)
    latest = te.comm_reducer(lambda x, y: tir.Select(y > 0, y, x), zero)
    from_five = te.comm_reducer(lambda x, y: x + y, lambda dtype: 5)
    outputs = te.compute((3,), lambda i: sums((A[i, k], A[i, k] * 2), k, where=k != 7, init=(1, 2)))
    return [A], [*outputs, *(te.compute((3,), lambda i, f=f: f(A[i, k], k)) for f in (latest, from_five))]


@graph
def a_short_sum_into_a_scalar():
    A = te.placeholder((4,), "int64", "A")
    total, place = topi.sum(A), topi.argmin(A)
    return [A], [te.compute((), lambda: total() * place())]


@graph
def an_empty_input_under_a_guard():
    A, B, k = te.placeholder((0,), name="A"), te.placeholder((5,), name="B"), te.reduce_axis((0, 5))
    return [A, B], [te.compute((3,), lambda i: te.sum(te.if_then_else(i + k < 0, A[i + k], B[k]), k))]


@graph
def a_gather_through_an_inlined_stage():
    A, I = te.placeholder((5000,), name="A"), te.placeholder((1,), "int32", "I")
    costly = te.compute((5000,), lambda i: te.exp(A[i]), name="costly")
    third = te.compute((1,), lambda j: costly[te.abs(j - 2)], name="third")
    return [A, I], [te.compute((4000,), lambda i: A[i] + third[I[0]] + third[0])]


@graph
def column_sums_around_an_axis_of_one():
    A = te.placeholder((3000, 12, 1, 20), name="A")
    return [A], [topi.sum(A, 0)]


@graph
def a_symbolic_reduction_inside_another():
    n = te.var("n")
    A, k, r = te.placeholder((n, 40), "int32", "A"), te.reduce_axis((0, n // 3)), te.reduce_axis((0, 40))
    inner = te.compute((3, 40), lambda i, j: te.max(A[k * 3 + i, j], k))
    return [A], [te.compute((3,), lambda i: te.sum(inner[0, r] * (i + r), r))]


@graph
def vectors():
    A = te.placeholder((37,), "int8x4", "A")
    return [A], [A + A]


@graph
def recurrence():
    X, W = te.placeholder((5, 70), name="X"), te.placeholder((70, 70), name="W")
    state, k = te.placeholder((5, 70), name="state"), te.reduce_axis((0, 70))
    mixed = te.compute((5, 70), lambda t, i: te.sum(state[t - 1, k] * W[i, k], k), name="mixed")
    update = te.compute((5, 70), lambda t, i: te.tanh(mixed[t, i] / 70) + X[t, i], name="update")
    return [X, W], [te.scan(te.compute((1, 70), lambda _, i: X[0, i]), update, state) * 2.0]


@pytest.mark.parametrize("name", GRAPHS)
def test_any_graph_gets_a_right_schedule(name, target):
    inputs, outputs = GRAPHS[name]()
    ts.testing.check(autoschedule(outputs, target), [*inputs, *outputs], target)


def stored(schedule):
    computed = [stage for stage in schedule.stages if isinstance(stage.op, te.ComputeOp)]
    return [stage.name for stage in computed if not (stage.is_inlined or stage.attach_stage)]


def test_a_stage_is_stored_only_if_a_reduction_would_repeat_it():
    A = te.placeholder((512, 512), name="A")
    assert stored(autoschedule(topi.sum(topi.exp(A) + A, 1))) == ["T_add_red"]
    assert stored(autoschedule(topi.matmul(topi.exp(A), A))) == ["T_exp", "T_matmul"]


def test_a_large_stage_that_two_reductions_read_is_not_stored():
    A, j, k = te.placeholder((500,), name="A"), te.reduce_axis((0, 500)), te.reduce_axis((0, 500))
    W = te.compute((500, 500), lambda i, j: te.exp(-te.abs(A[i] - A[j])), name="W")
    mean = te.compute(500, lambda i: te.sum(W[i, j] * A[j], j)) / te.compute(
        500, lambda i: te.sum(W[i, k], k)
    )
    schedule = autoschedule(mean)
    assert "W" not in stored(schedule)
    ts.testing.check(schedule, [A, mean])


def test_a_long_chain_of_stencils(target):
    T = A = te.placeholder((100,), name="A")
    for _ in range(30):
        T = te.compute((T.shape[0] - 2,), lambda i, T=T: (T[i] + T[i + 1] + T[i + 2]) / 3)
    schedule = autoschedule(T, target)
    assert 1 < len(stored(schedule)) < 10
    ts.testing.check(schedule, [A, T], target)


@pytest.mark.parametrize("rows,columns", [(3, 5), (9, 700), (700, 9), (400, 401), (0, 500)])
def test_symbolic_sizes_get_versions(rows, columns, target):
    A = te.placeholder((te.var("n"), te.var("m")), name="A")
    schedule = autoschedule(B := topi.nn.softmax(A), target)
    assert len(schedule.versions) >= 2
    ts.testing.check(schedule, [A, B], target, sizes={"n": rows, "m": columns})


def test_a_size_is_guessed_from_the_shape_that_states_it_plainly():
    n, width = te.size_var("n"), te.const(64)
    assert usual_sizes([[n // 64, width, width], [n, width]], 2**20) == usual_sizes([[n, width]], 2**20)


def test_it_needs_something_to_compute():
    with pytest.raises(ts.TVMError, match="needs the tensors to compute"):
        autoschedule([te.placeholder((3,), name="A")])


def test_the_cpu_gets_vectors_and_for_large_tensors_threads():
    large, small = (autoschedule(topi.exp(te.placeholder((n, n)))).as_python() for n in (512, 20))
    assert ".vectorize(" in small and ".parallel(" not in small
    assert ".vectorize(" in large and ".parallel(" in large


def test_only_a_long_reduction_with_few_results_is_cut_in_pieces():
    few, many = (autoschedule(topi.sum(te.placeholder((n, 10**5)), 1), "cuda") for n in (9, 9000))
    assert ".rfactor(" in few.as_python() and ".rfactor(" not in many.as_python()


def test_a_few_long_rows_still_fill_a_gpu():
    X = te.placeholder((4, 2**20), name="X")
    Y = topi.nn.softmax(X)
    source = str(ts.lower(autoschedule([X, Y], "cuda"), [X, Y]))
    *_, blocks = re.findall(r"'blockIdx.x', (\d+)", source)
    assert int(blocks) > 500


def test_an_extern_stage_reads_stored_inputs():
    A = te.placeholder((4, 4), name="A")
    B = ts.contrib.cblas.matmul(A + 1.0, A) * 2.0
    a, b = np.eye(4, dtype="float32"), np.zeros((4, 4), "float32")
    ts.build(autoschedule(B), [A, B])(a, b)
    np.testing.assert_array_equal(b, (a + 1) * 2)


def test_a_remainder_by_a_size_is_no_plain_index():
    n, k = te.size_var("n"), te.reduce_axis((0, 5), "k")
    A = te.placeholder((1, n), "int32", "A")
    B = te.compute((1, n), lambda i, j: A[i, j] % (j + 3) // (A[i, n - 1 - j] | 1), name="B")
    C = te.compute((n,), lambda i: te.sum(B[i // n, i % n], axis=k), name="C")
    ts.testing.check(ts.autoschedule([A, C]), [A, C], sizes={"n": 5})
