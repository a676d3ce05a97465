"""CUDA with other libraries' arrays and streams, on a real GPU. `test_accelerator` has the rest."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.testing
from tensorsched import TVMError, abi, nd
from tensorsched.runtime import Module, dlpack

pytestmark = ts.testing.requires_cuda
A = np.arange(1000, dtype="float32")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def scale(make):
    return Module([make.scaling("cuda")])


def test_libraries_mix(scale, torch, cupy):
    a, b, c = torch.from_numpy(A).cuda(), cupy.zeros(1000, "float32"), nd.empty(1000, device=ts.cuda())
    scale(a, b, 2.0, 128)
    scale(b, c, 2.0, 128)
    scale(c, a, 2.0, 128)
    np.testing.assert_array_equal(a.cpu().numpy(), A * 8)


def test_dlpack_views_both_ways(torch, cupy):
    ours = nd.array(A, ts.cuda())
    torch.from_dlpack(ours)[0] = 5
    cupy.from_dlpack(ours)[1] = 6
    assert ours.numpy()[:3].tolist() == [5, 6, 2]
    for theirs in (torch.zeros(4, device="cuda"), cupy.zeros(4, "float32")):
        view = nd.from_dlpack(theirs[::2])
        assert view.device == ts.cuda()
        view.copyfrom([1, 2])
        assert theirs.tolist() == [1, 0, 2, 0]


def test_bad_arrays_are_named(scale, torch, cupy):
    good = torch.zeros(4, device="cuda")
    for bad, message in [
        (torch.zeros(4), "must be on cuda(0), but is on cpu(0)"),
        (torch.zeros(8, device="cuda")[::2], "must be contiguous"),
        (cupy.zeros(4, "float64"), "must have dtype float32"),
        (cupy.from_dlpack(good), "is written, but overlaps A"),
    ]:
        with pytest.raises(TVMError, match=re.escape(f"B, {message}")):
            scale(good, bad, 1.0, 32)


def test_a_cpu_function_refuses_gpu_arrays(make, torch):
    with pytest.raises(TVMError, match=re.escape("A, must be on cpu(0), but is on cuda(0)")):
        Module([make.doubling()])(torch.zeros(16, device="cuda"), torch.zeros(16))


def test_a_launch_with_torch_tensors_runs_no_python(scale, torch):
    if not dlpack.EXCHANGES[torch.Tensor]:
        pytest.skip("this PyTorch has no DLPack exchange table")
    a, b, events = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda"), []
    scale(a, b, 1.0, 32)
    sys.setprofile(lambda frame, event, argument: events.append(event))
    scale(a, b, 3.0, 32)
    sys.setprofile(None)
    assert "call" not in events and b[0] == 3


@pytest.mark.parametrize("exchange", [True, False])
def test_torch_s_current_stream_is_used(scale, torch, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setitem(dlpack.EXCHANGES, torch.Tensor, 0)
    a, b = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    scale(a, b, 1.0, 128)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # A launch on any other stream would overtake this.
        a.fill_(1)
        scale(a, b, 2.0, 128)
        assert b.sum() == 2000


def test_torch_captures_even_a_first_call(scale, torch):
    a, b, graph = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(a, b, 2.0, 128)
    assert b.sum() == 0
    for value in (3, 4):
        a.fill_(value)
        graph.replay()
        assert b.sum() == 2000 * value


def test_cupy_captures_a_call(scale, cupy):
    a, b = cupy.asarray(A), cupy.zeros(1000, "float32")
    ts.cuda().sync()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        scale(a, b, 2.0, 128)
        graph = stream.end_capture()
        assert not b.get().any()
        graph.launch()
        np.testing.assert_array_equal(b.get(), A * 2)


def test_threads_with_their_own_streams(scale, torch):
    def work(factor):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = torch.ones(1000, device="cuda"), torch.empty(1000, device="cuda")
            for _ in range(20):
                scale(a, b, float(factor), 128)
            return b.sum().item()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(16))) == [1000 * factor for factor in range(16)]


def test_dynamic_shared_memory_above_48_kib(make):
    count = 15 * 1024
    source = f"""extern "C" __global__ void reverse(int *out) {{
        extern __shared__ int tile[];
        for (int i = threadIdx.x; i < {count}; i += 256) tile[i] = i;
        __syncthreads();
        for (int i = threadIdx.x; i < {count}; i += 256) out[i] = tile[{count - 1} - i];
    }}"""
    device = abi.DeviceCode("cuda", source, (abi.Kernel("reverse", ("handle",), 4 * count),))
    parameters, out = (
        [make.array("out", (count,), "int32", written=True)],
        nd.empty(count, "int32", ts.cuda()),
    )
    Module([make.in_c("LAUNCH(0, 1, 1, 1, 256, 1, 1, slots[0]);", parameters, device=device)])(out)
    np.testing.assert_array_equal(out.numpy(), np.arange(count)[::-1])


def test_scalars_of_every_width(make):
    types = {"int8": "signed char", "uint16": "unsigned short", "int64": "long long", "float64": "double"}
    declared = ", ".join(f"{spelling} {dtype}" for dtype, spelling in types.items())
    body = "".join(f"*out++ = {dtype};" for dtype in types)
    source = f'extern "C" __global__ void copy(double *out, {declared}) {{ {body} }}'
    device = abi.DeviceCode("cuda", source, (abi.Kernel("copy", ("handle", *types), 0),))
    parameters = [
        make.array("out", (4,), "float64", True),
        *(abi.ScalarParameter(name, name) for name in types),
    ]
    launch = "LAUNCH(0, 1, 1, 1, 1, 1, 1, slots[0], slots[1], slots[2], slots[3], slots[4]);"
    out, values = nd.empty(4, "float64", ts.cuda()), [-5, 60000, -(2**40), 0.1]
    Module([make.in_c(launch, parameters, device=device)])(out, *values)
    assert out.numpy().tolist() == values
