import re

import numpy as np
import pytest

from tensorsched import runtime, te, tir
from tensorsched.tir import Ramp
from tensorsched.tir.calls import storage_sync


def ptx_of(code):
    pytest.importorskip("cupy")
    return runtime.Module([code.generate()]).imported_modules[0].get_source("ptx")


def write_gemm(code, a, b):
    """Blocks of 128 x 128 and threads of 2 x 2 tiles of 4 x 4, as a schedule with virtual threads gives."""
    ib, (m, depth), n = code.ib, a.shape, b.shape[1]
    A, B, C = code.array(a), code.array(b, "B"), code.output((m, n), "float32", "C")
    by, bx = code.thread("blockIdx.y", m // 128), code.thread("blockIdx.x", n // 128)
    ty, tx = code.thread("threadIdx.y", 16), code.thread("threadIdx.x", 16)
    As, Bs = (ib.allocate("float32", 1024, name, "shared") for name in ("A.shared", "B.shared"))
    total, Al, Bl = (ib.allocate("float32", *each, "local") for each in ((64, "total"), (8, "Al"), (8, "Bl")))
    four, thread = lambda first: Ramp(first, 1, 4), ty * 16 + tx
    with ib.for_range(0, 16, kind="unroll") as i:
        total[four(i * 4)] = 0.0
    with ib.for_range(0, depth // 8, "ko") as ko:
        ib.emit(storage_sync())
        row, column = thread // 2, thread % 2 * 4
        As[Ramp(column * 128 + row, 128, 4)] = A[four((by * 128 + row) * depth + column + ko * 8)]
        Bs[four(thread * 4)] = B[four(thread // 32 * n + bx * 128 + thread % 32 * 4 + ko * 8 * n)]
        ib.emit(storage_sync())
        with ib.for_range(0, 8, "k", kind="unroll") as k:
            with ib.for_range(0, 2, "v", kind="unroll") as v:
                Al[four(v * 4)] = As[four(ty * 4 + k * 128 + v * 64)]
                Bl[four(v * 4)] = Bs[four(tx * 4 + k * 128 + v * 64)]
            with ib.for_range(0, 8, kind="unroll") as i, ib.for_range(0, 2, "v", kind="unroll") as v:
                total[four(i * 8 + v * 4)] = total[four(i * 8 + v * 4)] + Al[i] * Bl[four(v * 4)]
    with ib.for_range(0, 8, kind="unroll") as i, ib.for_range(0, 2, "v", kind="unroll") as v:
        corner = (by * 128 + ty * 4) * n + bx * 128 + tx * 4
        C[four(corner + (i // 4 * 64 + i % 4) * n + v * 64)] = total[four(i * 8 + v * 4)]


def operands(m, n, depth):
    random = np.random.default_rng(0)
    return [random.integers(-9, 9, shape).astype("float32") for shape in ((m, depth), (depth, n))]


def test_tiled_gemm(gpu_code):
    a, b = operands(128, 256, 24)
    write_gemm(gpu_code, a, b)
    np.testing.assert_array_equal(gpu_code.run()[2], a @ b)


def test_tiled_gemm_is_wide_and_in_registers(code_for):
    code = code_for("cuda")
    write_gemm(code, *operands(128, 256, 512))
    ptx = ptx_of(code)
    accesses = set(re.findall(r"\b(?:ld|st)\.(?:global|shared|local)(?:\.nc)?(?:\.v\d)?", ptx))
    accesses -= {"ld.shared", "ld.shared.v2"}  # From the same source, NVRTC adds a narrow load in some runs.
    assert ptx.count("ld.shared.v4") >= 32
    assert accesses == {"ld.global.nc.v4", "st.global.v4", "ld.shared.v4", "st.shared.v4", "st.shared"}
    assert ".maxntid 256" in ptx
    assert "#include" not in code.program.device.source
    assert [each.alignment for each in code.program.signature.parameters] == [16, 16, 16]


@pytest.mark.parametrize(
    "dtype,lanes,step,alignment",
    [("float32", 1, 4, 4), ("float32", 4, 5, 4), ("float32", 4, 6, 8), ("float64", 4, 4, 16)]
    + [("float16", 8, 8, 16), ("int8", 4, 4, 4), ("int8", 32, 32, 16), ("float32", 6, 12, 8)],
)
def test_only_proved_alignment_is_asked_for(code_for, dtype, lanes, step, alignment):
    code, a = code_for("cuda"), np.arange(3 * step).astype(dtype)
    A, B = code.array(a), code.output(3 * step, dtype)
    with code.each(3) as i:
        first = code.ib.let("first", i * step)
        index = Ramp(first, 1, lanes) if lanes > 1 else first
        B[index] = tir.if_then_else(i > 0, A[index] + A[index], tir.const(0, A[index].dtype))
    want = np.where(np.arange(3 * step) % step < lanes, (a + a) * (a >= step), 77)
    try:
        np.testing.assert_array_equal(code.run()[1], want)
    finally:
        assert [each.alignment for each in code.program.signature.parameters] == [alignment] * 2


@pytest.mark.parametrize(
    "scope,size,dynamic", [("shared", 8, 0), ("shared.dyn", 7, 48), ("shared", 13000, 52016)]
)
def test_shared_memory(gpu_code, scope, size, dynamic):
    code = gpu_code
    B, tx = code.output(7, "int32"), code.thread("threadIdx.x", 7)
    with code.ib.for_range(0, 1):
        small, large = code.ib.allocate("int8", 7, scope=scope), code.ib.allocate("int32", size, scope=scope)
        small[tx], large[size - 1 - tx] = tx.astype("int8"), tx * 10
        code.ib.emit(storage_sync(scope))
        B[tx] = small[6 - tx] + large[size - 7 + tx]
    try:
        np.testing.assert_array_equal(code.run()[0], np.arange(7)[::-1] * 11)
    finally:
        assert code.program.device.kernels[0].dynamic_shared_bytes == dynamic * (code.kind == "cuda")


def test_warp_shuffles_of_every_dtype(code_for):
    code = code_for("cuda")
    dtypes = ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
    inputs = [(np.arange(32) % 5 - 2).astype(dtype) for dtype in dtypes]
    pairs = [(code.array(a), code.output(32, a.dtype)) for a in inputs]
    tx = code.thread("threadIdx.x", 32)
    for A, B in pairs:
        B[tx] = tir.Call(A.dtype, "tir.warp_shuffle", [tir.const(2**32 - 1, "uint32"), A[tx], 31 - tx])
    for a, got in zip(inputs, code.run()[1::2], strict=True):
        np.testing.assert_array_equal(got, a[::-1])


def test_host_loops_launch_repeatedly(gpu_code):
    code, n = gpu_code, tir.Var("n")
    B = code.array(np.zeros(5, "int32"), shape=(n,))
    with code.ib.for_range(0, 4) as step:
        tx = code.thread("threadIdx.x", n - step)
        B[tx] = B[tx] + step
    np.testing.assert_array_equal(code.run()[0], [6, 6, 3, 1, 0])
    assert len(code.program.device.kernels) == 1


@pytest.mark.parametrize("terms", range(12, 17))
def test_wide_copies_at_long_addresses(gpu_code, terms):
    """Long expressions get names, and some length puts the cut at the address itself."""
    code, a = gpu_code, np.arange(64, dtype="float32")
    A, B = code.array(a), code.output(64, "float32")
    steps = code.array(np.zeros(terms, "int32"), "steps")
    with code.each(16) as i:
        row = i
        for n in range(terms):
            row ^= steps[n]
        B[Ramp(row * 4, 1, 4)] = A[Ramp((15 - i) * 4, 1, 4)]
    np.testing.assert_array_equal(code.run()[1], a.reshape(16, 4)[::-1].ravel())


def test_a_clamp_is_not_left_for_the_compiler_to_fuse(on_gpu):
    """Older NVRTC makes one instruction of `max(min(x, n), 0)`, and takes a wrong comparison from it."""
    A, n = te.placeholder((64,), "int32", "A"), te.var("n")
    B = te.compute((64,), lambda i: te.max(te.min(A[i], 2), 0) + 8 * te.max(0, te.min(A[i], n - 5)), name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    for size in (2, 9):
        assert "max(min(" not in on_gpu(s, [A, B, n], inputs=[np.arange(-32, 32, dtype="int32"), size])


def test_a_remainder_is_not_left_for_the_compiler_to_narrow(on_gpu):
    """NVRTC works out `(x + 5) % 6 * 7` in 8 bits, and then takes the 35 out of them."""
    A, n = te.placeholder((3, 6, 7), "int32", "A"), te.size_var("n")
    B = te.compute((3, 6, n), lambda i, x, y: A[i, (x - 1) % 6, y % 7] * A[i, x, y % 7], name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    source = on_gpu(s, [A, B], sizes={"n": 7})
    assert ("concealed((x + 5) % 6)" in source) == (on_gpu.target == "cuda")


def test_a_choice_between_an_input_and_an_output_is_not_loaded_as_a_constant(on_gpu):
    """NVRTC would choose between the two addresses, and load through the read-only cache."""
    A, B = (te.placeholder((32, 1), "int32", name) for name in "AB")
    last, k = (
        te.comm_reducer(lambda a, b: [tir.Select(b[1] > 0, b[0], a[0]), b[1]], lambda *_: (7, 0)),
        te.reduce_axis((0, 1)),
    )
    C, D = te.compute((32,), lambda i: last((A[i, k], B[i, k]), axis=k), name="C")
    s = te.create_schedule(C.op)
    s[C].bind(C.op.axis[0], te.thread_axis("threadIdx.x"))
    assert "__restrict__ A" not in on_gpu(s, [A, B, C, D])
