import ctypes

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te
from tensorsched.testing import check


def elementwise(function, dtype="float32"):
    A = te.placeholder((te.var("n"),), dtype, "A")
    B = te.compute(A.shape, lambda i: function(A[i]), name="B")
    return te.create_schedule(B.op), [A, B]


@pytest.fixture
def kernel(monkeypatch):
    """Stands a function of NumPy arrays in for what `build` gives."""

    def use(function):
        monkeypatch.setattr(ts, "build", lambda *_: lambda *arrays: function(*map(np.from_dlpack, arrays)))

    return use


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "uint64", "int8x4"])
def test_a_right_schedule_passes(dtype):
    n = te.var("n")
    A, P, k = te.placeholder((n, 40), dtype), te.placeholder((9,), "int32"), te.reduce_axis((0, 40))
    B = te.compute((9,), lambda i: te.sum(A[P[i], k] * A[0, k], axis=k))
    s = te.create_schedule(B.op)
    s.rfactor(B, s[B].split(k, factor=7)[1])
    assert check(s, [A, P, B], "llvm", sizes={"n": 3}).entry_name


@pytest.mark.parametrize(
    "fault,message",
    [
        (lambda a, b: np.add(a[1:], 1, out=b[1:]), r"B\[0\] is nan.*1 of its 13 elements"),
        (lambda a, b: np.nextafter(a + 1, 9, out=b), "13 of its 13 elements"),
        (lambda a, b: (np.add(a, 1, out=b), a.fill(0)), "wrote to its input A"),
        (lambda a, b: ctypes.memset(b.ctypes.data + b.nbytes, 0, 4), "wrote outside B"),
        (lambda a, b: ctypes.memset(a.ctypes.data - 4, 0, 4), "wrote outside A"),
    ],
)
def test_a_wrong_kernel_fails(kernel, fault, message):
    kernel(fault)
    with pytest.raises(AssertionError, match=message):
        check(*elementwise(lambda x: x + 1))


def test_tolerances_apply_to_floats_only(kernel):
    kernel(lambda a, b: np.add(a, 2, out=b))
    check(*elementwise(lambda x: x + 1), atol=1.5)
    with pytest.raises(AssertionError, match=f"is {2**60 + 2}, but its definition gives {2**60 + 1}"):
        check(*elementwise(lambda x: x + 1, "int64"), inputs=[np.int64([2**60])], atol=1.5)


def test_random_inputs_keep_to_the_domain(kernel):
    kernel(lambda a, b: b.fill(np.nan) if (a < 0).any() else None)
    with pytest.raises(AssertionError, match="13 of its 13 elements"):
        check(*elementwise(te.log))


def test_bad_arguments_are_refused(kernel):
    kernel(None)
    with pytest.raises(ts.TVMError, match="`sizes` names m"):
        check(*elementwise(te.exp), sizes={"m": 3})
    with pytest.raises(ts.TVMError, match=r"Expected 1 inputs \(A\), but got 0"):
        check(*elementwise(te.exp), inputs=[])
