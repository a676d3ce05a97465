"""Typed tensor kernels beside eager PyTorch."""

import functools

import torch

import tensorsched as ts
import tensorsched.language as tl
from benchmarks.timing import print_heading, print_row, require_close, seconds_of, shown
from benchmarks.workloads import SIZES

Whole, Rows = tl.Tensor([], tl.float32), tl.Tensor([tl.DYNAMIC, tl.STATIC], tl.float32)


@ts.jit
def static_softmax(x: Whole, out: Whole):
    out[:] = tl.softmax(x, 1)


@ts.jit
def dynamic_softmax(x: Rows, out: Rows):
    for start in tl.loop(0, x.shape[0], 16):
        tl.assemble(tl.softmax(tl.view(x, [16, x.shape[1]], [start, 0]), 1), [start, 0], out)


@ts.jit
def static_layer(x: Whole, weight: Whole, out: Whole):
    out[:] = tl.relu(x @ weight)


@ts.jit
def dynamic_layer(x: Rows, weight: Whole, out: Rows):
    for start in tl.loop(0, x.shape[0], 128):
        tl.assemble(tl.relu(tl.view(x, [128, x.shape[1]], [start, 0]) @ weight), [start, 0], out)


_SHAPES = {"cuda": [(16384, 1024), (512, 256), (10001, 1003)], "cpu": [(2048, 1024), (64, 256), (1001, 1003)]}


def run(options):
    print_heading("Typed tensor kernels", "Kernel", "Size", "tensorsched", "PyTorch", "Ratio")
    for size in options.sizes:
        rows, width = _SHAPES[options.device][list(SIZES).index(size)]
        x, weight, out = (torch.randn(n, width, device=options.device) for n in (rows, width, rows))
        softmax, layer = (lambda x: x.softmax(1), x), (lambda x, weight: (x @ weight).relu_(), x, weight)
        peers = {static_softmax: softmax, dynamic_softmax: softmax, static_layer: layer, dynamic_layer: layer}
        for kernel, (peer, *inputs) in peers.items():
            calls = {
                "ours": functools.partial(kernel, *inputs, out),
                "peer": functools.partial(peer, *inputs),
            }
            calls["ours"]()
            require_close(out, calls["peer"](), kernel.__name__)
            ours, theirs = seconds_of(calls, options.device).values()
            print_row(
                kernel.__name__, f"{rows}, {width}", shown(ours), shown(theirs), f"{theirs / ours:.2f}x"
            )
