"""What CUDA and OpenCL do alike, on real devices."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.testing
from tensorsched import TVMError, nd, te
from tensorsched.runtime import Module, load_module

A = np.arange(100, dtype="float32")


@pytest.fixture(scope="module", params=["opencl", "cuda"])
def language(request):
    if not ts.testing.device_enabled(request.param):
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.fixture(scope="module")
def scale(make, language):
    return Module([make.scaling(language)])


@pytest.fixture
def place(language):
    return ts.device(language)


def scaled(scale, place, values, factor=3.0, threads=32):
    b = nd.empty(len(values), device=place)
    scale(nd.array(values, place), b, factor, threads)
    return b.numpy()


@pytest.mark.parametrize("size", [0, 1, 100])
def test_launches_with_scratch_and_scalars(scale, place, size):
    np.testing.assert_array_equal(scaled(scale, place, A[:size], 0.1), A[:size] * np.float32(0.1))


def test_denormals_stay(scale, place):
    tiny = np.array([1e-40], "float32")
    assert scaled(scale, place, tiny, 2.0) == tiny * 2 > 0


def test_a_kernel_s_error_is_raised_once_at_sync(scale, place):
    scale(nd.array(-A, place), nd.empty(100, device=place), 1.0, 32)
    with pytest.raises(TVMError, match="An earlier call of f failed on the device: A is negative"):
        place.sync()
    assert scaled(scale, place, A)[1] == 3


def test_a_kernel_s_error_is_raised_at_the_next_call(scale, place):
    a, b, bad = nd.array(A, place), nd.empty(100, device=place), nd.array(-A, place)
    scale(bad, b, 1.0, 32)
    place.open().wait()
    with pytest.raises(TVMError, match="A is negative"):
        scale(a, b, 1.0, 32)
    place.sync()


def test_a_dropped_function_still_reports(make, language, place):
    bad, b = nd.array(-A, place), nd.empty(100, device=place)
    Module([make.scaling(language)])(bad, b, 1.0, 32)
    gc.collect()
    with pytest.raises(TVMError, match="A is negative"):
        place.sync()
    place.sync()


def test_too_many_threads(scale, place):
    with pytest.raises(TVMError, match=r"threadIdx\.x has extent 100000, more than"):
        scaled(scale, place, A, threads=100_000)


def test_arguments_are_checked(scale, place):
    a = nd.array(A, place)
    with pytest.raises(TVMError, match=re.escape(f"B, must be on {place}, but is on cpu(0)")):
        scale(a, A.copy(), 1.0, 32)
    with pytest.raises(TVMError, match="overlaps A"):
        scale(a, a, 1.0, 32)


def test_threads(scale, place):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda factor: scaled(scale, place, A, factor)[1], range(64))) == list(
            range(64)
        )


def test_export_and_load(scale, place, tmp_path):
    scale.export_library(tmp_path / "scale.so")
    loaded = load_module(tmp_path / "scale.so")
    assert loaded.imported_modules[0].get_source() == scale.imported_modules[0].get_source()
    np.testing.assert_array_equal(scaled(loaded, place, A), A * 3)
    assert "runs only through load_module" in (tmp_path / "scale.h").read_text()


def test_properties(place):
    assert re.fullmatch(r"\d+\.\d+", place.compute_version) and place.device_name
    assert place.max_threads_per_block >= 256 and place.max_shared_memory_per_block >= 32768
    with pytest.raises(TVMError, match=r"There is no \w+\(99\)"):
        ts.device(place.device_type, 99).sync()


@pytest.mark.parametrize("kind, package", [("cuda", "cupy"), ("opencl", "pyopencl")])
def test_source_shows_without_the_package(make, in_new_process, kind, package):
    text = f"""
        import sys
        sys.modules["{package}"] = None
        import numpy as np, tensorsched as ts
        module = ts.runtime.Module(programs)
        assert "void scale" in module.imported_modules[0].get_source()
        assert not ts.runtime.enabled("{kind}") and not ts.{kind}().exist
        try:
            module(*[ts.nd.array(np.ones(1, "float32"), ts.{kind}()) for _ in "AB"], 1.0, 32)
        except ts.TVMError as error:
            print(error)"""
    assert re.search(rf'code needs .* pip install "\.\[{kind}', in_new_process(text, make.scaling(kind)))


def test_a_pocl_that_does_not_know_the_cpu_is_not_offered(in_new_process):
    pytest.importorskip("pyopencl")
    text = """
        from types import SimpleNamespace
        import pyopencl as cl, tensorsched as ts
        platform = SimpleNamespace(name="Portable Computing Language", get_devices=lambda: [device])
        version = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"
        device = SimpleNamespace(
            platform=platform, type=cl.device_type.CPU, version=version, driver_version="3.0"
        )
        cl.get_platforms = lambda: [platform]
        assert not ts.opencl().exist and not ts.testing.device_enabled("opencl")
        try:
            ts.nd.empty(1, device=ts.opencl())
        except ts.TVMError as error:
            print(error)"""
    assert re.search(r"PoCL 3\.0, is older than this CPU .* --upgrade pocl-binary", in_new_process(text))


@ts.testing.requires_opencl
def test_branches_in_a_loop_with_a_barrier():
    """By default PoCL runs a step of this loop twice."""
    if ts.opencl().open().options and "POCL_WORK_GROUP_METHOD" not in os.environ:
        pytest.skip("this PoCL has no reliable way to run barriers")
    X, k = te.placeholder((12,), "int32", "X"), te.reduce_axis((0, 4), "k")
    Y = te.compute((12,), lambda i: X[i] + te.if_then_else(i < 11, X[i + 1], 3), name="Y")
    Z = te.compute((12,), lambda i: te.sum(Y[i] + X[te.max(te.min(k * 3 + i - 1, 11), 0)], axis=k), name="Z")
    s = te.create_schedule(Z.op)
    block, pair = s[Z].split(Z.op.axis[0], 2)
    s[Z].bind(block, te.thread_axis("blockIdx.x"))
    s[Z].bind(pair, te.thread_axis("vthread"))
    s[Y].compute_at(s[Z], k)
    s[Y].set_scope("shared")
    s[Y].double_buffer()
    ts.testing.check(s, [X, Z], "opencl")
