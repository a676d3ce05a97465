"""What this machine can do at best: its bandwidth and its rate of arithmetic, both measured."""

import torch

import tensorsched as ts
from benchmarks.timing import seconds_of
from tensorsched import te

_STEPS = 4096


def _multiply_adds(device, target):
    """A kernel of independent multiply-adds on registers, and how many it makes."""
    lanes = ts.auto.cpu_of().lanes(4) if device == "cpu" else 256
    shape = (128 if device == "cpu" else 4096, 12, lanes)
    X, k = te.placeholder((2,), name="X"), te.reduce_axis((0, _STEPS), "k")
    horner = te.comm_reducer(lambda state, x: state * x + x, lambda dtype: te.const(0, dtype))
    Y = te.compute(shape, lambda t, r, l: horner(X[0], k, init=(t + r + l).astype("float32")), "Y")
    s = te.create_schedule(Y.op)
    held = s[s.cache_write(Y, "local")]
    task, register, lane = Y.op.axis
    s[Y].reorder(lane, register) if device == "cuda" else s[Y].vectorize(lane)
    s[Y].unroll(register)
    outer, inner = held.split(k, 8)
    held.reorder(outer, inner, *held.op.axis)
    for axis in (inner, held.op.axis[1]):
        held.unroll(axis)
    if device == "cpu":
        s[Y].parallel(task)
        held.vectorize(held.op.axis[2])
    else:
        s[Y].bind(task, te.thread_axis("blockIdx.x"))
        s[Y].bind(lane, te.thread_axis("threadIdx.x"))
    held.compute_at(s[Y], task if device == "cpu" else lane)
    f, x, y = (
        ts.build(s, [X, Y], target),
        torch.full((2,), 0.5, device=device),
        torch.empty(shape, device=device),
    )
    return (lambda: f(x, y)), y.numel() * _STEPS


def limits(device, target):
    """Bytes a second, the better of reading and of adding in place, and float32 instructions a second."""
    big = torch.ones(2**26 if device == "cpu" else 2**28, device=device)
    arithmetic, count = _multiply_adds(device, target)
    times = seconds_of({"read": big.sum, "update": lambda: big.add_(1), "arithmetic": arithmetic}, device)
    return big.nbytes * max(1 / times["read"], 2 / times["update"]), count / times["arithmetic"]
