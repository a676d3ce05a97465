"""The runtime under functions that the compiler has built."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.testing
from tensorsched import TVMError, te
from tensorsched.runtime import load_module

every_target = ts.testing.parametrize_targets("llvm", "c", "opencl", "cuda")
TABLE, PICKS = np.arange(50, dtype="float32"), np.array([49, 0, 7] * 30, "int32")


def gather(target):
    """C = (T * factor)[P], through an intermediate of symbolic size."""
    n, m, factor = te.var("n"), te.var("m"), te.var("factor", "float32")
    T, P = te.placeholder((n,), name="T"), te.placeholder((m,), "int32", name="P")
    B = te.compute((n,), lambda i: T[i] * factor, name="B")
    C = te.compute((m,), lambda i: B[P[i]], name="C")
    s = te.create_schedule(C.op)
    for stage in (s[B], s[C]):
        outer, inner = stage.split(stage.op.axis[0], factor=32)
        if ts.target.Target(target).is_gpu:
            stage.bind(outer, te.thread_axis("blockIdx.x"))
            stage.bind(inner, te.thread_axis("threadIdx.x"))
        else:
            stage.parallel(outer)
    return ts.build(s, [T, P, factor, C], target, name="gather")


def run(function, target, picks=PICKS, factor=2.0):
    place = ts.device(target)
    out = ts.nd.empty(len(picks), device=place)
    function(ts.nd.array(TABLE, place), ts.nd.array(picks, place), factor, out)
    return out.numpy()


@every_target
def test_built_and_loaded_functions_agree(target, tmp_path):
    built = gather(target)
    built.export_library(tmp_path / "gather.so")
    for function in (built, load_module(tmp_path / "gather.so")):
        with pytest.raises(TVMError, match="B"):
            run(function, target, PICKS + 1)
        np.testing.assert_array_equal(run(function, target), PICKS * 2)


@every_target
def test_threads_build_and_call_at_once(target):
    with ThreadPoolExecutor(8) as threads:
        firsts = threads.map(lambda factor: run(gather(target), target, factor=factor)[0], range(8))
        assert list(firsts) == [49 * factor for factor in range(8)]


@ts.testing.parametrize_targets("llvm", "c")
def test_from_c(target, tmp_path):
    gather(target).export_library(tmp_path / "libgather.so")
    (tmp_path / "main.c").write_text("""
        #include "libgather.h"
        int main(void) {
            float table[3] = {1, 2, 3}, out[100];
            int32_t picks[100] = {[99] = 2};
            if (ts_gather(table, picks, 5, out, 3, 100) || out[0] != 5 || out[99] != 15) return 1;
            return !*ts_gather_error(ts_gather(table, picks, 5, out, 2, 100));
        }""")
    subprocess.run(["cc", "main.c", "-L.", "-lgather", "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], env={}).returncode == 0


def test_vector_elements():
    A = te.placeholder((5,), "int8x4", name="A")
    B = te.compute((5,), lambda i: A[4 - i] + A[i], name="B")
    a, b = np.arange(20, dtype="int8").reshape(5, 4), ts.nd.empty((5,), "int8x4")
    ts.build(te.create_schedule(B.op), [A, B])(a, b)
    np.testing.assert_array_equal(b.numpy(), a[::-1] + a)
