import gc
import pickle
import weakref

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.testing
from tensorsched import TVMError, nd, runtime

everywhere = pytest.mark.parametrize("place", ["llvm", "opencl", "cuda"], indirect=True)


@pytest.fixture
def place(request):
    if not ts.testing.device_enabled(request.param):
        pytest.skip(f"no {request.param} device")
    return ts.device(request.param)


@everywhere
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_round_trip(place, dtype, shape):
    values = np.random.default_rng(0).integers(0, 3, shape).astype(dtype).T
    array = nd.array(values, place)
    assert (array.shape, array.dtype, array.device) == (values.shape, dtype, place)
    np.testing.assert_array_equal(array.numpy(), values, strict=True)


@everywhere
def test_copies(place):
    array = nd.empty((2, 2), "float32", ctx=place)
    assert array.copyfrom([[1, 2], [3, 4]]) is array
    for copy in (array.copyto(ts.cpu()), array.copyto(nd.empty((2, 2), "int8", place)), nd.array(array)):
        assert copy.asnumpy().tolist() == [[1, 2], [3, 4]]
    array.numpy()[0] = 9
    assert pickle.loads(pickle.dumps(array)).numpy().tolist() == [[1, 2], [3, 4]]
    with pytest.raises(TVMError, match=r"shape \(3,\) into one of shape \(2, 2\)"):
        array.copyfrom([1, 2, 3])


@everywhere
def test_failed_allocation_raises(place):
    with pytest.raises(TVMError, match=f"Cannot allocate {2**48} bytes"):
        nd.empty(2**46, "float32", place)


@pytest.mark.parametrize("shape", [(-1,), (1.5,), (1,) * 33, (2**40, 2**40)])
def test_bad_shapes(shape):
    with pytest.raises(TVMError, match="shape"):
        nd.empty(shape)


def test_vector_dtype():
    values = np.arange(20, dtype="int8").reshape(5, 4)
    array = nd.empty((5,), "int8x4").copyfrom(values)
    assert (array.shape, array.dtype) == ((5,), "int8x4")
    np.testing.assert_array_equal(array.numpy(), values, strict=True)


def test_bfloat16_rounds_as_ml_dtypes_does():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, -0.1, 3.4e38, np.inf, np.nan, 1e-40], "float32")
    bits = values.astype(bfloat16).view("uint16")
    np.testing.assert_array_equal(nd.empty(7, "bfloat16").copyfrom(values).numpy(), bits, strict=True)
    array = nd.array(values.astype(bfloat16))
    assert array.dtype == "bfloat16"
    np.testing.assert_array_equal(
        array.copyto(nd.empty(7)).numpy(), values.astype(bfloat16).astype("float32")
    )


def test_from_dlpack_is_a_view_that_keeps_its_source():
    source = np.arange(12.0).reshape(3, 4).copy()
    alive, view = weakref.ref(source), nd.from_dlpack(source[::-1, ::2])
    view.copyfrom(np.zeros((3, 2)))
    assert source[1].tolist() == [0, 5, 0, 7]
    del source
    assert alive() is not None
    del view
    assert alive() is None


def test_a_capsule_is_taken_once():
    capsule = np.ones(3).__dlpack__()
    assert nd.from_dlpack(capsule).numpy().tolist() == [1, 1, 1]
    with pytest.raises(TVMError, match="already been used"):
        nd.from_dlpack(capsule)
    with pytest.raises(TVMError, match="not list"):
        nd.from_dlpack([1])


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_export_is_a_view_that_keeps_its_source(library):
    array = nd.array(np.arange(6, dtype="int16").reshape(2, 3))
    alive, view = weakref.ref(array), pytest.importorskip(library).from_dlpack(array)
    view[1, 2] = 50
    assert array.numpy()[1, 2] == 50
    del array
    gc.collect()
    assert view.tolist() == [[0, 1, 2], [3, 4, 50]] and alive() is not None
    del view
    assert alive() is None


def test_read_only_views_stay_so():
    view = nd.from_dlpack(np.broadcast_to(1.0, 3))
    assert not np.from_dlpack(view).flags.writeable
    with pytest.raises(TVMError, match="read-only"):
        view.copyfrom([1, 2, 3])


def test_naming_devices():
    assert ts.device("llvm -mcpu=x") == ts.device("c") == ts.cpu(0) == ts.context(ts.target.Target("llvm"))
    assert (ts.device("cuda:1"), repr(ts.gpu(1)), ts.cl().device_type) == (ts.cuda(1), "cuda(1)", 4)
    assert ts.cpu().exist and ts.cpu().multi_processor_count >= 1
    assert not any(ts.device(name).exist for name in ("metal", "vulkan -from_device=0", "rocm", "cuda:999"))
    assert runtime.enabled("llvm") and not runtime.enabled("metal")
    with pytest.raises(TVMError, match="Unknown device 'abacus'"):
        ts.device("abacus")
    with pytest.raises(TVMError, match=r"cannot use metal\(0\)"):
        nd.empty(1, device=ts.device("metal"))
