"""The tutorials' hand-written schedules."""

import numpy as np
import torch

import tensorsched as ts
from benchmarks.timing import print_heading, print_row, require_close, seconds_of, shown
from tensorsched import te
from tutorials import cpu_gemm, cuda_gemm, first_kernel


def _exp(size):
    X = te.placeholder((size,), name="X")
    Y = te.compute((size,), lambda i: te.exp(X[i]), name="Y")
    s = te.create_schedule(Y.op)
    outer, inner = s[Y].split(Y.op.axis[0], 32)
    s[Y].parallel(outer)
    s[Y].vectorize(inner)
    return s, [X, Y]


def _softmax(rows, columns):
    X, *steps, Y = first_kernel.softmax(rows, columns)
    return first_kernel.schedule(*steps, Y), [X, Y]


def _torch_softmax(x, out):
    return torch.softmax(x, -1, out=out)


def _cases(device):
    if device == "cuda":
        return [(f"GEMM {n}³", cuda_gemm.gemm(n, n, n), torch.matmul, None) for n in (4096, 4000)]
    return [
        *((f"GEMM {n}³", cpu_gemm.gemm(n, n, n), torch.matmul, np.matmul) for n in (1024, 1000)),
        ("exp 64K", _exp(2**16), torch.exp, np.exp),
        ("exp 16M", _exp(2**24), torch.exp, np.exp),
        ("softmax 1024 x 4096", _softmax(1024, 4096), _torch_softmax, None),
    ]


def run(options):
    print_heading("Scheduled by hand", "Kernel", "tensorsched", "Fastest peer", "Ratio")
    for name, (s, args), in_torch, in_numpy in _cases(options.device):
        f = ts.build(s, args, options.target)
        *inputs, ours = (torch.randn(*map(int, each.shape), device=options.device) for each in args)
        theirs = torch.empty_like(ours)
        calls = {"ours": lambda: f(*inputs, ours), "PyTorch": lambda: in_torch(*inputs, out=theirs)}  # noqa: B023
        for call in calls.values():
            call()
        require_close(ours, theirs, name)
        if in_numpy:
            arrays = [each.numpy() for each in (*inputs, theirs)]
            calls["NumPy"] = lambda: in_numpy(*arrays)  # noqa: B023
        times = seconds_of(calls, options.device)
        own = times.pop("ours")
        peer = min(times, key=times.get)
        print_row(name, shown(own), f"{shown(times[peer])} {peer}", f"{times[peer] / own:.2f}x")
