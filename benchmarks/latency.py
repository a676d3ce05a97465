"""What it costs to call, to compile and to start."""

import compileall
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
import torch

import tensorsched as ts
from benchmarks import tile_kernels
from benchmarks.tiles import under_triton
from benchmarks.timing import print_heading, print_row, shown
from tensorsched import te
from tutorials import cpu_gemm

_TILE_LAUNCH = "[(1,)](a, b, c, 64, BLOCK=64)"
_FIRST_RUN = """
import numpy as np, tensorsched as ts
from tensorsched import te
A = te.placeholder((64,), name="A")
B = te.compute((64,), lambda i: A[i] + 1, name="B")
b = np.empty(64, "float32")
ts.build(te.create_schedule(B.op), [A, B])(np.ones(64, "float32"), b)
assert (b == 2).all()
"""


def _add(size, target):
    A, B = (te.placeholder((size,), name=name) for name in "AB")
    C = te.compute((size,), lambda i: A[i] + B[i], name="C")
    s = te.create_schedule(C.op)
    if target == "cuda":
        s[C].bind(C.op.axis[0], te.thread_axis("threadIdx.x"))
    return ts.build(s, [A, B, C], target)


def _best_in_turn(statements, names, number, rounds=7, between=lambda: None):
    times = [[] for _ in statements]
    for _ in range(rounds):
        for statement, found in zip(statements, times, strict=True):
            found.append(timeit.timeit(statement, number=number, globals=names) / number)
            between()
    return list(map(min, times))


def _in_new_process(text):
    with tempfile.TemporaryDirectory() as empty:
        subprocess.run(
            [sys.executable, "-c", text], check=True, env={**os.environ, "TENSORSCHED_CACHE_DIR": empty}
        )


def _report(what, ours, peer, theirs):
    print_row(what, shown(ours), f"{shown(theirs)} {peer}", f"{ours / theirs:.2f}x")


def _cpu():
    a, b, c = np.ones((3, 64), "float32")
    f = _add(64, "llvm")
    f(a, b, c)
    assert (c == 2).all()
    ours, theirs = _best_in_turn(["f(a, b, c)", "add(a, b, c)"], {**locals(), "add": np.add}, 100_000)
    _report("A call with three NumPy arrays", ours, "`np.add`", theirs)

    names = {**locals(), "add": np.add, "kernel": tile_kernels.add_kernel}
    ours, theirs = _best_in_turn([f"kernel{_TILE_LAUNCH}", "add(a, b, c)"], names, 100_000)
    _report("A launch of a tile kernel", ours, "`np.add`", theirs)

    compileall.compile_dir(pathlib.Path(ts.__file__).parent, quiet=1)  # As an installer does.
    programs = (_FIRST_RUN, "import numpy, llvmlite.binding, networkx")
    starts = [lambda text=text: _in_new_process(text) for text in programs]
    ours, theirs = _best_in_turn(starts, {}, 1)
    _report("A new process imports, builds and runs", ours, "importing NumPy, llvmlite and networkx", theirs)

    for step in (ts.lower, ts.build):
        times = []
        for size in range(1024, 1024 + 7 * 192, 192):  # A new size each time, so nothing can be cached.
            s, args = cpu_gemm.gemm(size, size, size)
            start = time.perf_counter()
            step(s, args)
            times.append(time.perf_counter() - start)
        print_row(f"`{step.__name__}` of the CPU GEMM", shown(float(np.median(times))), "", "")


def _cuda():
    a, b, c = torch.ones(3, 128, device="cuda")
    f = _add(128, "cuda")
    f(a, b, c)
    assert (c == 2).all()
    names = {
        **locals(),
        "add": torch.add,
        "ours": tile_kernels.add_kernel,
        "theirs": under_triton().add_kernel,
    }
    statements = ["f(a, b, c)", "add(a, b, out=c)", *(f"{each}{_TILE_LAUNCH}" for each in ("ours", "theirs"))]
    built, eager, jit, triton = _best_in_turn(statements, names, 500, 15, torch.cuda.synchronize)
    _report("A launch with three PyTorch tensors", built, "Triton", triton)
    _report("The same", built, "`torch.add`", eager)
    _report("A launch of a tile kernel", jit, "Triton", triton)


def run(options):
    print_heading("Latency", "Step", "tensorsched", "Peer", "Cost against the peer")
    _cuda() if options.device == "cuda" else _cpu()
