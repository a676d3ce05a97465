"""Branches, loops, calls, and the Python values that pass through them."""

import enum
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as triton
import tensorsched.language as tl

STEP = tl.constexpr(3)


@triton.jit
def loops(Bounds, Out):
    Bounds += tl.program_id(0) * 3
    Out += tl.program_id(0) * 6
    start, end, step = tl.load(Bounds), tl.load(Bounds + 1), tl.load(Bounds + 2)
    total, a, b, last, triangle = 0, 0, 1, -99, 0
    for i in range(start, end, step):
        total += i
        a, b = b, a + b
        last = i
        for j in range(i):
            if j % STEP == 0:
                triangle += j
    n, count = tl.abs(end) + 1, 0
    while tl.condition(n != 1, disable_licm=True):
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        count += 1
    for position, value in enumerate((total, a, last, triangle, count, min(start, end, 2))):
        tl.store(Out + position, value)


def test_loops_with_bounds_from_memory(run):
    bounds, out = (
        np.int32([[0, 10, 1], [9, -6, -4], [5, 5, 1], [3, 0, 2], [-3, 26, 7]]),
        np.zeros((5, 6), "int32"),
    )
    run(loops, (5,), bounds, out)
    for row, got, collatz in zip(bounds.tolist(), out.tolist(), [14, 16, 8, 0, 111], strict=True):
        steps = range(*row)
        fibonacci, triangle = round(1.618034 ** len(steps) / 5**0.5), sum(sum(range(0, i, 3)) for i in steps)
        assert got == [sum(steps), fibonacci, [-99, *steps][-1], triangle, collatz, min(*row[:2], 2)]


@triton.jit
def sign_and_size(x):
    if x < 0:
        return -1, -x
    elif x == 0:
        return 0, x
    return 1, x


@triton.jit
def branches(A, B, Out, n):
    pid, lanes = tl.program_id(0), tl.arange(0, 4)
    if pid >= n:
        return
    if pid == 0:
        source = A
    elif 1 <= pid < 3 and not pid == 2:  # noqa: SIM201
        source = B + 4
    else:
        source = B if pid % 2 else A + 4
    sign, size = sign_and_size(pid - 2)
    mixed = tl.load(tl.where(lanes < 2, A + lanes, B + lanes))
    tl.store(Out + pid * 4 + lanes, tl.load(source + lanes) * sign + size + mixed)


def test_early_returns_and_choices_of_pointers(run):
    a, b, out = np.arange(8, dtype="int32"), np.arange(8, dtype="int32") * 10, np.zeros((5, 4), "int32")
    run(branches, (5,), a, b, out, 4)
    assert_array_equal(out[:4] - [0, 1, 20, 30], [2 - a[:4], 1 - b[4:], [0] * 4, 1 + b[:4]])
    assert not out[4].any()


@triton.jit
def first_negative(X):
    for i in tl.static_range(3):
        if tl.load(X + i) < 0:
            return i
    return -1


@triton.jit
def search(X, Found, Missing):
    at = first_negative(X + tl.program_id(0) * 3)
    tl.store((Found if at >= 0 else Missing) + tl.program_id(0), at)


def test_a_return_from_an_unrolled_loop_picks_where_to_store(run):
    found, missing = np.full(3, 9, "int32"), np.full(3, 9, "int32")
    run(search, (3,), np.int32([[1, -1, -1], [1, 2, 3], [1, 2, -3]]), found, missing)
    assert (found.tolist(), missing.tolist()) == ([1, 9, 2], [9, -1, 9])


@triton.jit
def each_sign(X, Signs):
    lanes = tl.arange(0, 4)
    sign, size = tl.map_elementwise(sign_and_size, tl.load(X + lanes))
    tl.store(X + lanes, size)
    if Signs != None:  # noqa: E711
        tl.store(Signs + lanes, sign * STEP.to(tl.int8))


def test_a_function_that_branches_is_mapped_over_a_tile(run):
    x, signs = np.float32([-2, 0, 5, -0.5]), np.zeros(4, "int32")
    run(each_sign, (1,), x, signs)
    assert (x.tolist(), signs.tolist()) == ([2, 0, 5, 0.5], [-3, 0, 3, -3])


@triton.jit
def smooth(A, B, steps):
    lanes = tl.arange(0, 32)
    for _ in range(steps):
        tl.store(B + lanes, tl.load(A + lanes) + tl.load(A + (lanes + 1) % 32))
        tl.debug_barrier()
        A, B = B, A


def test_buffers_that_swap_in_a_loop(run):
    a, b, wanted = np.arange(32, dtype="int32"), np.zeros(32, "int32"), np.arange(32)
    run(smooth, (1,), a, b, 3)
    for _ in range(3):
        wanted = wanted + np.roll(wanted, -1)
    assert_array_equal(b, wanted)


class Matrix(NamedTuple):
    data: object
    strides: tuple


class Moments(NamedTuple):
    total: object
    squares: object


class Mode(enum.Enum):
    PLAIN = 0
    DOUBLED = 1


@triton.jit
def leaky(x, slope=0.5):
    return tl.where(x > 0, x, x * slope)


@triton.jit
def power(x, N: tl.constexpr):
    return x if N == 1 else x * power(x, N - 1)


@triton.jit
def structured(m, outputs, Bias, rows, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr):
    lanes = tl.arange(0, 4)
    moments = Moments(tl.zeros((4,), DTYPE), squares=tl.zeros((4,), DTYPE))
    for row in range(rows):
        x = ACTIVATION(tl.load(m.data + row * m.strides[0] + lanes * m.strides[1]).to(DTYPE))
        if Bias is not None:
            x += tl.load(Bias + lanes)
        if MODE == Mode.DOUBLED:
            x *= 2
        moments = Moments(moments.total + x, moments.squares + power(x, 2))
    first, *others = outputs
    tl.store(first + lanes, moments[0])
    tl.store(others[0] + lanes, moments.squares)


def test_tuples_functions_dtypes_and_none_as_arguments(run, normal):
    x, outputs = normal(4, 5), (np.zeros(4), np.zeros(4))
    run(structured, (1,), Matrix(x, (1, 5)), outputs, None, 5, leaky, tl.float64, Mode.DOUBLED)
    y = np.where(x > 0, x * 2, x).astype("float64")
    assert_allclose(outputs, [y.sum(1), (y * y).sum(1)], 1e-12)


@triton.jit(debug=True)
def chatty(X, limit):
    x = tl.load(X + tl.arange(0, 2))
    tl.device_print("x", x)
    tl.device_assert(x < limit, "too large")


def test_printing_and_asserting(run, capfd):
    run(chatty, (1,), np.int32([-4, 7]), 8)
    printed = sorted(capfd.readouterr().out.splitlines())
    assert printed == ["pid (0, 0, 0) idx (0) x: -4", "pid (0, 0, 0) idx (1) x: 7"]
    with pytest.raises(triton.TVMError, match="too large"):
        run(chatty, (1,), np.int32([-4, 7]), 7)
