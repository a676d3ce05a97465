"""Running a case, and the surroundings that some cases need."""

import contextlib
import os
import signal

import numpy as np
import pytest

import tensorsched as tvm
import tensorsched.testing
from tensorsched import te

GPUS = ["opencl", "cuda"]


def device(target):
    if target == "llvm":
        return tvm.cpu(0)
    if not tvm.testing.device_enabled(target):
        pytest.skip(f"no {target} device")
    return tvm.opencl(0) if target == "opencl" else tvm.cuda(0)


def ints(*shape, seed=0):
    return np.random.default_rng(seed).integers(-50, 50, shape).astype("int32")


def like(array, name):
    return te.placeholder(array.shape, dtype=str(array.dtype), name=name)


def schedule(*outputs):
    return te.create_schedule([t.op for t in outputs])


def stale(shape, dtype, dev):
    """An output array holding junk, so that an element never written shows."""
    return tvm.nd.array(np.full(shape, 77).astype(dtype), dev)


def run(s, args, inputs, target="llvm", name="case"):
    """Build and call; `args` lists the inputs first. Returns the list of outputs."""
    dev = device(target)
    f = tvm.build(s, args, target=target, name=name)
    outs = [stale([int(d) for d in t.shape], t.dtype, dev) for t in args[len(inputs) :]]
    f(*[tvm.nd.array(x, dev) for x in inputs], *outs)
    return [o.numpy() for o in outs]


def check(got, *want):
    """Exact comparison; NaN matches only NaN."""
    assert len(got) == len(want)
    for g, w in zip(got, want, strict=True):
        assert g.shape == np.shape(w)
        np.testing.assert_array_equal(g, w)


@contextlib.contextmanager
def refusal_allowed():
    """The block may end in a TVMError that says something. A wrong value still fails."""
    try:
        yield
    except tvm.TVMError as error:
        assert str(error).strip(), "a refusal must name its cause"


@contextlib.contextmanager
def deadline(seconds):
    def expired(*_):
        pytest.fail(f"not finished after {seconds} s")

    previous = signal.signal(signal.SIGALRM, expired)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def in_forked_child(work):
    """Run `work` in a forked child, which ends itself if it is still there after 5 s."""
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(5)
            work()
            code = 0
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code != -signal.SIGALRM, "the child hung"
    assert code == 0, f"the child ended with {code}"


def zeros_at(shape, dtype, offset=0):
    """Zeros that start `offset` bytes past a 256-byte boundary. Untouched pages cost nothing."""
    size = int(np.prod(shape, dtype="int64")) * np.dtype(dtype).itemsize
    raw = np.zeros(size + offset + 256, "uint8")
    start = -raw.ctypes.data % 256 + offset
    return raw[start : start + size].view(dtype).reshape(shape)


def placed(values, offset):
    view = zeros_at(values.shape, values.dtype, offset)
    view[...] = values
    return view
