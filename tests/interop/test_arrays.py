import concurrent.futures
import pickle
import subprocess
import sys

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts
from tensorsched import te, topi


@pytest.fixture
def cupy():
    if not ts.cuda().exist:
        pytest.skip("needs a GPU")
    return pytest.importorskip("cupy")


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def library(request):
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@ts.op
def scaled(X, factor=2):
    """Its docstring."""
    return X * factor


def test_it_keeps_the_name_and_the_docstring():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Its docstring.")


def test_several_outputs(library):
    x = library.array([[1, 5, 2], [7, 0, 3]], "float32")
    total, place = ts.op(lambda X, axis: (topi.sum(X, axis), topi.argmax(X, axis)))(x, axis=1)
    assert isinstance(total, library.ndarray)
    assert (total.tolist(), place.tolist(), place.dtype) == ([8, 10], [1, 0], "int32")


def test_constants_shapes_and_dtypes():
    x = np.arange(4, dtype="int32")
    assert_array_equal(scaled(x), x * 2, strict=True)
    assert_array_equal(scaled(x, 2.0), np.float32(x * 2), strict=True)
    assert_array_equal(scaled(factor=np.int64(3), X=x), x * 3, strict=True)
    assert_array_equal(scaled(x[:0]), x[:0], strict=True)
    assert_array_equal(scaled(x, np.array(5, "int32")), x * 5, strict=True)


def test_bfloat16():
    x = np.arange(4).astype(ml_dtypes.bfloat16)
    assert_array_equal(scaled(x), x + x, strict=True)


def test_strided_and_misaligned_inputs(library):
    base = library.arange(256, dtype="float32")
    for x in (base[:128].reshape(16, 8).T, base[1:129].reshape(8, 16), base.reshape(8, 32)[::-1, ::2]):
        assert (scaled(x) == x * 2).all()


def test_odd_addresses_and_byte_orders():
    odd = np.zeros(17, "uint8")[1:].view("float32")
    odd[:] = range(4)
    for x in (odd, odd.astype(">f4")):
        assert_array_equal(scaled(x), np.float32([0, 2, 4, 6]), strict=True)


def test_any_number_of_arrays():
    total, x = ts.op(lambda *terms: sum(terms[1:], terms[0])), np.ones(3)
    assert [each.name for each in total.tensors(x, x)[:2]] == ["terms[0]", "terms[1]"]
    assert_array_equal(total(x, x, x), x * 3)


def test_any_keywords():
    difference = ts.op(lambda **named: named["a"] - named["b"])
    assert_array_equal(difference(b=np.ones(2), a=np.zeros(2)), [-1, -1])


def test_one_operator_inside_another():
    assert_array_equal(ts.op(lambda X: scaled.__wrapped__(X) + 1)(np.ones(2)), [3, 3])
    with pytest.raises(ts.TVMError, match=r"scaled takes NumPy .* is given TE tensors.*__wrapped__"):
        ts.op(lambda X: scaled(X) + 1)(np.ones(2))


def test_cloudpickle_sends_an_operator_that_has_run():
    twice, x = ts.op(lambda X: X * 2), np.ones(2)
    twice(x)
    assert_array_equal(pickle.loads(cloudpickle.dumps(twice))(x), x * 2)


def test_a_scan():
    @ts.op
    def running_sum(X):
        state = te.placeholder(X.shape, X.dtype)
        first = te.compute((1, X.shape[1]), lambda _, j: X[0, j])
        return te.scan(first, te.compute(X.shape, lambda t, j: state[t - 1, j] + X[t, j]), state)

    assert_array_equal(running_sum(x := np.arange(12).reshape(4, 3)), x.cumsum(0))


def test_threads_build_once():
    traces = []
    twice = ts.op(lambda X: traces.append(X) or X * 2)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: twice(np.full(3, n))[0], range(32))) == list(range(0, 64, 2))
    assert len(traces) == 1


def test_refusals():
    with pytest.raises(ts.TVMError, match=r"X of scaled holds a tensorsched\.NDArray\. Pass NumPy or CuPy"):
        scaled(ts.nd.array(np.ones(3)))
    with pytest.raises(ts.TVMError, match="X of scaled is object"):
        scaled(np.array([None]))
    with pytest.raises(ts.TVMError, match=r"shape \[n\], which must be made of constants"):
        ts.op(lambda X: te.compute((te.var("n"),), lambda i: X[0]))(np.ones(3))
    with pytest.raises(ts.TVMError, match="as float32x4, which arrays lack"):
        ts.op(lambda X: te.compute(X.shape, lambda i: X[i].astype("float32x4")))(np.ones(3))


@pytest.mark.gpu
def test_two_devices(cupy):
    with pytest.raises(ts.TVMError, match="one device, but X is on cpu and factor on"):
        scaled(np.ones(3), cupy.ones(3))


def test_it_does_not_load_pytorch():
    program = "import sys, tensorsched as ts; ts.op; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_annotations_may_name_what_is_never_defined():
    @ts.op
    def doubled(X: Matrix):  # noqa: F821
        return X * 2

    assert doubled(np.arange(3)).tolist() == [0, 2, 4]
