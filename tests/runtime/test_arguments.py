import ctypes
import re
import struct
import sys

import numpy as np
import pytest

from tensorsched import TVMError, abi, nd
from tensorsched.runtime import Module

N, M = abi.Symbol("n", 4, "int32"), abi.Symbol("m", 5, "int32")
SLOTS = 8


@pytest.fixture
def binder(make):
    """Gives a function of these parameters that returns the slots which generated code would see."""

    def build(*parameters):
        body = f"""
            %place = getelementptr i64, ptr %slots, i64 {len(parameters)}
            %seen = load ptr, ptr %place
            %words = load <{SLOTS} x i64>, ptr %slots, align 8
            store <{SLOTS} x i64> %words, ptr %seen, align 8"""
        module = Module(
            [make.in_llvm(body, [*parameters, abi.ScalarParameter("seen", "handle")], slots=SLOTS)]
        )

        def bind(*arguments):
            seen = np.zeros(SLOTS, "int64")
            try:
                module(*arguments, seen)
            except TVMError:
                assert not seen.any(), "a refused call must not run"
                raise
            return seen.tolist()

        return bind

    return build


def refused(message):
    return pytest.raises(TVMError, match=re.escape(message))


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def as_torch(array):
    return pytest.importorskip("torch").from_numpy(array)


KINDS = {
    "numpy": lambda array: array,
    "subclass": lambda array: array.view(np.recarray),
    "nd": nd.from_dlpack,
    "dlpack": OnlyDLPack,
    "old dlpack": OldDLPack,
    "torch": as_torch,
}


@pytest.fixture(params=KINDS)
def wrap(request):
    return KINDS[request.param]


def test_arrays_are_passed_without_a_copy(make, binder, wrap):
    a = zeros(9, 5)[2:]
    slots = binder(make.array("A", (N, M), written=True))(wrap(a))
    assert (slots[0], slots[4], slots[5]) == (a.ctypes.data, 7, 5)


@pytest.mark.parametrize(
    "bad, message",
    [
        (zeros(3, 4, dtype="int32"), "must have dtype float32, but has int32"),
        (zeros(3, 4, dtype="float64"), "must have dtype float32, but has float64"),
        (zeros(12), "must have rank 2, shape (n, 4), but has shape (12,)"),
        (zeros(3, 5), "must have shape (n, 4), but has shape (3, 5)"),
        (zeros(2, 4), "must have shape (n, 4), where n = 3 from A, but has shape (2, 4)"),
        (zeros(4, 3).T, "must be contiguous and row-major, but with shape (3, 4) its stride on axis 1 is 3"),
        (
            zeros(3, 8)[:, :4],
            "must be contiguous and row-major, but with shape (3, 4) its stride on axis 0 is 8",
        ),
    ],
)
def test_ill_fitting_arrays_are_named(make, binder, wrap, bad, message):
    bind = binder(make.array("A", (N,)), make.array("B", (N, 4)))
    with refused(f"Argument 2 of f, B, {message}"):
        bind(zeros(3), wrap(bad))


@pytest.mark.parametrize(
    "bad, message",
    [
        (None, "must be an array (NumPy, ts.nd, PyTorch, CuPy or any DLPack array), but is None"),
        ([0.0] * 4, "but is of type list"),
        (zeros(4, dtype=">f4"), "in the other byte order"),
        (zeros(4, dtype=object), "but has object"),
        (zeros(4)[::-1], "its stride on axis 0 is -1"),
        (nd.NDArray(256, (4,), nd.empty(1).dtype, nd.cuda(), None), "must be on cpu(0), but is on cuda(0)"),
        (nd.NDArray(0, (4,), nd.empty(1).dtype, nd.cpu(), None), "has no memory behind it"),
    ],
    ids=range(7),
)
def test_other_things_are_refused(make, binder, bad, message):
    with refused(message):
        binder(make.array("A", (4,)))(bad)


def test_wrong_count(make):
    with refused("f takes 2 arguments (A, B), but was given 1."):
        Module([make.doubling()])(zeros(16))


def test_extent_must_fit_its_symbol(make, binder):
    with refused("where n fits int32"):
        binder(make.array("A", (N, M), "int8"))(zeros(2**31, 0, dtype="int8"))


def test_alignment(make, binder, wrap):
    bind, memory = binder(make.array("A", (4,), alignment=16)), np.asarray(nd.empty(12))
    assert bind(wrap(memory[4:8]))[0] % 16 == 0
    with refused("must be aligned to 16 bytes, but starts 4 past that"):
        bind(wrap(memory[1:5]))


@pytest.mark.parametrize("kind", ["numpy", "subclass", "nd", "dlpack"])
def test_read_only_arrays_are_only_inputs(make, binder, kind):
    a = zeros(4)
    a.flags.writeable = False
    assert binder(make.array("A", (4,)))(KINDS[kind](a))[0] == a.ctypes.data
    with refused("A, is written, but the array is read-only"):
        binder(make.array("A", (4,), written=True))(KINDS[kind](a))


def test_declared_strides(make, binder, wrap):
    bind = binder(make.array("A", (3, 4), strides=(M, 2), written=True))
    assert bind(wrap(zeros(3, 11)[:, :8:2]))[5] == 11
    with refused("must have strides (m, 2), but its stride on axis 1 is 1"):
        bind(wrap(zeros(3, 4)))
    with refused("its elements along axis 0 share memory"):
        bind(np.lib.stride_tricks.as_strided(zeros(8), (3, 4), (0, 8)))


def test_unit_and_empty_axes_may_have_any_stride(make, binder):
    bind = binder(make.array("A", (N, M), written=True))
    assert bind(zeros(6, 9)[2:3, :4])[4:6] == [1, 4]
    assert bind(zeros(6, 9)[::2, :0])[4:6] == [3, 0]


def test_broadcast_axes_have_stride_zero(make, binder):
    strides = abi.Symbol("s", 6, "int32"), abi.Symbol("t", 7, "int32")
    bind = binder(make.array("A", (N, M), strides=strides, broadcast=True), make.array("B", (N, M)))
    assert bind(zeros(1, 5), zeros(3, 5))[4:] == [3, 5, 0, 1]


def test_overlap(make, binder):
    inputs, memory = (make.array("A", (4,)), make.array("B", (4,))), zeros(12)
    a, b, c = memory.reshape(3, 4)
    bind = binder(*inputs, make.array("C", (4,), written=True, in_place=(0,)))
    assert bind(a, a, b)[0] == a.ctypes.data
    assert bind(nd.from_dlpack(a), b, a)[2] == a.ctypes.data
    with refused("C, is written, but overlaps B"):
        bind(a, b, b)
    with refused("C, is written, but overlaps A"):
        bind(a, c, memory[3:7])


def test_vector_dtypes_have_a_last_axis(make, binder):
    bind = binder(make.array("A", (N,), "int8x4", strides=(M,)))
    assert bind(nd.empty(5, "int8x4"))[4:6] == [5, 1]
    assert bind(zeros(6, 4, dtype="int8")[::3])[4:6] == [2, 3]
    with refused("must have rank 2, shape (n, 4), but has shape (5,)"):
        bind(zeros(5, dtype="int8"))


def test_bfloat16_in_each_library(make, binder):
    torch, ml_dtypes = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes")
    bind = binder(make.array("A", (N,), "bfloat16"))
    arrays = nd.empty(3, "bfloat16"), torch.zeros(3, dtype=torch.bfloat16), zeros(3, dtype=ml_dtypes.bfloat16)
    assert [bind(array)[4] for array in (*arrays, zeros(3, dtype="uint16"))] == [3] * 4
    with refused("must have dtype bfloat16, but has float16"):
        bind(zeros(3, dtype="float16"))
    with refused("must have dtype uint16, but has bfloat16"):
        binder(make.array("A", (N,), "uint16"))(arrays[1])


def test_unusual_torch_tensors(make, binder):
    torch, bind = pytest.importorskip("torch"), binder(make.array("A", (4,)))
    weights = torch.nn.Parameter(torch.zeros(4))
    assert bind(weights)[0] == weights.data_ptr()
    for bad in (torch.zeros(4).to_sparse(), torch.zeros(4, device="meta")):
        with refused("Argument 1 of f, A,"):
            bind(bad)


@pytest.mark.parametrize(
    "dtype, value, word",
    [
        ("int8", -128, -128),
        ("int32", np.int64(7), 7),
        ("uint64", 2**64 - 1, -1),
        ("bool", True, 1),
        ("bool", np.True_, 1),
        ("float32", 0.1, struct.unpack("q", struct.pack("d", 0.1))[0]),
        ("float64", 1, 0x3FF << 52),
        ("float16", np.float16(1), 0x3FF << 52),
        ("handle", 4096, 4096),
        ("handle", ctypes.c_void_p(4096), 4096),
    ],
)
def test_scalars(binder, dtype, value, word):
    assert binder(abi.ScalarParameter("x", dtype))(value)[0] == word


@pytest.mark.parametrize(
    "dtype, value, message",
    [
        ("int8", 128, "must fit int8, from -128 to 127, but is 128"),
        ("uint32", -1, "must fit uint32"),
        ("int64", 2**63, "must fit int64"),
        ("int32", 1.5, "must be an integer (int32), but is of type float"),
        ("float32", "1", "must be a number (float32)"),
        ("float32", 1j, "must be a number (float32)"),
        ("float64", 10**400, "is too large for float64"),
    ],
    ids=range(7),
)
def test_bad_scalars(binder, dtype, value, message):
    with refused(f"Argument 1 of f, x, {message}"):
        binder(abi.ScalarParameter("x", dtype))(value)


def test_a_scalar_that_is_also_a_size(make, binder):
    bind = binder(make.array("A", (abi.Symbol("n", 1, "int32"),)), abi.ScalarParameter("n", "int32"))
    assert bind(zeros(3), 3)[1] == 3
    with refused("n, is 4, but n = 3 from A"):
        bind(zeros(3), 4)


def test_calls_keep_no_references(make, wrap):
    module, a, b = Module([make.doubling()]), zeros(16), zeros(16)
    arguments = wrap(a), wrap(b)
    before = [sys.getrefcount(each) for each in (a, b, *arguments)]
    for _ in range(10):
        module(*arguments)
        with refused("overlaps"):
            module(arguments[0], arguments[0])
    assert [sys.getrefcount(each) for each in (a, b, *arguments)] == before
