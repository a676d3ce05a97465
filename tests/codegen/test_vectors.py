import numpy as np
import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.tir import Broadcast, BufferLoad, BufferStore, Ramp, Shuffle


def masked_copy(code, A, B, index, mask):
    value = BufferLoad(A.buffer, [index], mask)
    code.ib.emit(BufferStore(B.buffer, value + value, [index], mask))


def test_any_lane_count_and_stride(code):
    shapes = [(lanes, stride) for lanes in (2, 3, 16, 37) for stride in (1, 0, -1, 2, -3, 5)] + [(1024, 1)]
    a = np.arange(1500, dtype="int32") * 3
    A, B = code.array(a), code.output((len(shapes), 2, 1500), "int32")
    want = np.full((len(shapes), 2, 1500), 77)
    with code.each():
        for number, (lanes, stride) in enumerate(shapes):
            B[Ramp(number * 3000, 1, lanes)] = A[Ramp(200, stride, lanes)] + 1
            B[Ramp(number * 3000 + 1700, stride, lanes)] = A[Ramp(1, 1, lanes)]
            positions = 200 + stride * np.arange(lanes)
            want[number, 0, :lanes], want[number, 1, positions] = a[positions] + 1, a[1 : 1 + lanes]
    np.testing.assert_array_equal(code.run()[1], want)


def test_masked_tails_touch_nothing_beyond(code):
    n = tir.Var("n", "int64")
    dtypes = ["float32", "int8", "float16", "float64", "bool"]
    inputs = [np.arange(21).astype(dtype) for dtype in dtypes]
    pairs = [(code.array(a, shape=(n,)), code.output(32, a.dtype)) for a in inputs]
    with code.each(3) as i:
        index = Ramp(i.astype("int64") * 8, 1, 8)
        for A, B in pairs:
            masked_copy(code, A, B, index, index < n)
    for a, got in zip(inputs, code.run()[1::2], strict=True):
        np.testing.assert_array_equal(got, np.concatenate([a + a, np.full(11, 77).astype(a.dtype)]))


def test_masks_on_registers_and_uniform_masks(code):
    a = np.arange(8, dtype="float32")
    A, B, n = code.array(a), code.output(16, "float32"), code.scalar(5, "int32")
    with code.each():
        tile, index = code.ib.allocate("float32", 8, scope="local"), Ramp(0, 1, 8)
        tile[index] = -1.0
        masked_copy(code, A, tile, index, index < n)
        masked_copy(code, tile, B, index, Broadcast(n > 0, 8))
        masked_copy(code, A, B, Ramp(n * 10**8, 1, 8), Broadcast(n < 0, 8))
        masked_copy(code, A, B, n * 10**8, n < 0)
    np.testing.assert_array_equal(code.run()[1], [0, 4, 8, 12, 16, -2, -2, -2] + [77] * 8)


def test_gather_and_scatter(code):
    a, picks = np.arange(10, 20, dtype="float32"), np.array([3, 9, 10**9, 0, 4, -(10**9), 1, 7], "int32")
    A, P, B = code.array(a), code.array(picks), code.output(10, "float32")
    with code.each():
        index = P[Ramp(0, 1, 8)]
        masked_copy(code, A, B, index, tir.all(index >= 0, index < 10))
    np.testing.assert_array_equal(code.run()[2], np.where(np.isin(np.arange(10), picks), a * 2, 77))


def test_all_lanes_are_read_before_any_is_written(code):
    a = np.arange(40, dtype="int32")
    A = code.array(a)
    with code.each():
        A[Ramp(1, 1, 8)] = A[Ramp(0, 1, 8)]
        A[Ramp(12, 1, 8)] = A[Ramp(19, -1, 8)] + A[12]
        A[Ramp(24, 1, 12)] = A[Ramp(20, 1, 12)]
    want = a.copy()
    want[1:9], want[12:20], want[24:36] = a[:8], a[19:11:-1] + 12, a[20:32]
    np.testing.assert_array_equal(code.run()[0], want)


def test_shuffles_and_vector_variables(code):
    a = np.arange(8, dtype="float32") + 1
    A, B = code.array(a), code.output(12, "float32")
    with code.each() as i:
        low, high = code.ib.let("low", A[Ramp(0, 1, 4)]), A[Ramp(4, 1, 4)] * 2.0
        is_large = code.ib.let("is_large", low > 2.0)
        B[Ramp(0, 1, 3)] = Shuffle([low, high], [7, 0, 5]) + 1.0
        B[Ramp(3, 1, 2)] = Shuffle([A[0], high, A[7]], [5, 2])
        B[5] = Shuffle([high], [3]) + Shuffle([A[1], A[2]], [1])
        B[Ramp(6, 1, 4)] = tir.if_then_else(i > 0, A[Ramp(i - 10**9, 1, 4)], tir.Select(is_large, low, high))
        for position, bound in ((10, 15.0), (11, 16.0)):
            B[position] = tir.Call("bool", "tir.any_lane", [high > bound]).astype("float32")
    np.testing.assert_array_equal(code.run()[1], [17, 2, 13, 8, 12, 19, 10, 12, 3, 4, 1, 0])


@pytest.mark.parametrize("dtype", ["int8x4", "float16x8", "float32x3"])
def test_buffers_of_vectors(code, dtype):
    dtype = tir.DataType(dtype)
    a = np.arange(6 * dtype.lanes).astype(dtype.scalar).reshape(6, -1)
    A, B = code.array(a, dtype=dtype), code.array(np.zeros_like(a), dtype=dtype)
    with code.each():
        staged = code.ib.allocate(dtype, 2, scope="local")
        staged[Ramp(0, 1, 2)] = A[Ramp(4, 1, 2)]
        B[0], B[1] = staged[1] + A[0], staged[0]
        B[Ramp(2, 3, 2)] = A[Ramp(3, -2, 2)]
    np.testing.assert_array_equal(code.run()[1], [a[5] + a[0], a[4], a[3], 0 * a[0], 0 * a[0], a[1]])


def test_reinterpreting_across_lanes(code):
    a = np.random.default_rng(0).integers(-128, 128, 8).astype("int8")
    A, B, C = code.array(a), code.output(3, "int32"), code.output(8, "uint8")
    with code.each():
        B[Ramp(0, 1, 2)] = tir.reinterpret("int32x2", A[Ramp(0, 1, 8)])
        B[2] = tir.reinterpret("int32", A[Ramp(4, 1, 4)])
        C[Ramp(0, 1, 8)] = tir.reinterpret("uint8x8", B[Ramp(0, 1, 2)])
    _, b, c = code.run()
    np.testing.assert_array_equal(b, a.view("int32")[[0, 1, 1]])
    np.testing.assert_array_equal(c, a.view("uint8"))


def test_four_bytes_reach_a_cuda_function_as_one_integer(code_for):
    code, a = code_for("cuda"), np.arange(-4, 4, dtype="int8").reshape(2, 4)
    A, B = code.array(a, dtype="int8x4"), code.output(1, "int32")
    with code.each():
        B[0] = tir.call_pure_extern("int32", "__dp4a", A[0], A[1], 5)
    assert code.run()[1] == a[0] @ a[1] + 5


def test_other_vectors_cannot_be_passed(gpu_code):
    A = gpu_code.array(np.zeros(4, "float32"))
    with gpu_code.each():
        A[0] = tir.call_extern("float32", "total", A[Ramp(0, 1, 4)])
    with pytest.raises(TVMError, match="takes or gives a vector"):
        gpu_code.generate()
