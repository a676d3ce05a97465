"""The figures of a report, and the calls that it accepts."""

import dataclasses

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.language as tl
from tensorsched import te, tir, topi
from tensorsched.analysis.cubin import Resources
from tensorsched.report.kernels import occupancy_of
from tensorsched.transform.tensor_cores import Chip


def plain(*args, target="llvm", **options):
    return ts.build(te.create_schedule(args[-1].op), args, target, **options)


def scaling(**options):
    X = te.placeholder((te.var("n"),), name="X")
    return plain(X, te.compute(X.shape, lambda i: X[i] * 2, "Y"), **options)


def product(n, dtype="float32"):
    A, B = (te.placeholder((n, n), dtype, name) for name in "AB")
    k = te.reduce_axis((0, n), "k")
    C = te.compute((n, n), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), k), "C")
    return [A, B, C]


def automatic(args, target):
    if target == "cuda":
        pytest.importorskip("cupy")
    return ts.build(ts.autoschedule(args, target), args, target)


def test_a_product_against_the_roofs(known_rates):
    report = plain(*product(100)).report()
    assert (report.bytes, report.operations, report.tensor_operations) == (120_000, 100**3, 0)
    assert report.shares == pytest.approx({"memory": 0.12, "arithmetic": 0.25})
    assert report.bound == "arithmetic"
    assert "1 Mop at 1 Gop/s, 25% of the roof's 4 Gop/s" in str(report)


def test_the_roofs_are_measured_once():
    report = scaling().report(sizes={"n": 1000})
    assert report.roofline == ts.report.roofline("cpu")
    assert set(report.shares) == {"memory", "arithmetic"}


def test_guards_and_triangles_are_counted_exactly():
    X = te.placeholder((100, 100), name="X")
    Y = te.compute((100,), lambda i: te.sum(X[i, (k := te.reduce_axis((0, i + 1), "k"))], k), "Y")
    s = te.create_schedule(Y.op)
    s[Y].split(Y.op.axis[0], 7)
    report = ts.build(s, [X, Y]).report(run=False)
    assert (report.operations, report.bytes, report.seconds) == (5050, 4 * 5050 + 400, None)


def test_a_part_that_is_read_many_times_counts_once():
    X = te.placeholder((100, 100), name="X")
    Y = te.compute((30, 100), lambda i, j: X[0, j] * 2, "Y")
    s = te.create_schedule(Y.op)
    s[Y].split(Y.op.axis[0], 7)
    assert ts.build(s, [X, Y]).report(run=False).bytes == 4 * (100 + 30 * 100)


def test_what_a_loop_does_not_change_counts_once():
    X, S = te.placeholder((50, 1000), name="X"), te.placeholder((50,), name="S")
    Y = te.compute(X.shape, lambda i, j: X[i, j] * (S[i] * S[i]), "Y")
    assert plain(X, S, Y).report(run=False).operations == 50_050


def test_a_sum_of_equal_terms_counts_each():
    X, k = te.placeholder((50,), name="X"), te.reduce_axis((0, 1000), "k")
    assert (
        plain(X, te.compute(X.shape, lambda i: te.sum(X[i], k), "Y")).report(run=False).operations == 50_000
    )


def test_a_lowered_function_has_the_same_figures():
    args = product(64)
    s = te.create_schedule(args[-1].op)
    s[args[-1]].vectorize(s[args[-1]].split(args[-1].op.axis[1], 16)[1])
    written, lowered = (ts.build(each, args).report(run=False) for each in (s, ts.lower(s, args)))
    assert (
        (written.bytes, written.operations) == (lowered.bytes, lowered.operations) == (3 * 4 * 64**2, 64**3)
    )


def test_it_describes_the_schedule_as_it_was_built():
    args = product(512)
    s = te.create_schedule(args[-1].op)
    f = ts.build(s, args, "llvm -num-cores=4")
    s[args[-1]].parallel(args[-1].op.axis[0])
    assert "serial" in [each.kind for each in f.report(run=False).findings]


def test_sizes_come_from_arrays_or_names_or_a_guess(known_rates):
    f, x, y = scaling(), np.ones(300, "float32"), np.zeros(300, "float32")
    assert dataclasses.asdict(f.report(x, y)) == dataclasses.asdict(f.report(sizes={"n": 300}))
    assert (y == 2).all()
    guessed = f.report()
    assert guessed.operations == guessed.sizes["n"]
    assert "n: guessed" in guessed.notes[0]


def test_only_the_version_that_runs_is_described():
    X = te.placeholder((te.var("n"),), name="X")
    f = automatic([X, topi.sum(X)], "cuda")
    small, large = (f.report(sizes={"n": n}, run=False) for n in (100, 10**7))
    assert len(small.kernels) == 1 < len(large.kernels)
    assert large.bytes == pytest.approx(4e7, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {"sizes": {"m": 3}}, "names m, but the choices are: n"),
        ([], {"sizes": {"n": 2.5}}, "2.5 for n, which is int32"),
        ([], {"sizes": {"n": 2**40}}, "for n, which is int32"),
        ([], {"sizes": {"n": -1}}, "negative"),
        ([], {"sizes": 3}, "dictionary"),
        ([], {"name": "thrice"}, "no function 'thrice'"),
        ([np.ones(3, "float32")], {}, "twice takes X, Y, but report was given 1"),
        ([[1.0], [2.0]], {}, "X must be an array, not list"),
        ([np.ones(3, "float32")] * 2, {"sizes": {"n": 3}}, "not both"),
        ([np.ones(3, "float32"), np.ones(4, "float32")], {}, "Y, must have shape"),
        ([np.ones((), "float32")] * 2, {}, "X has 1 axis"),
    ],
)
def test_bad_requests(arguments, options, message):
    with pytest.raises(ts.TVMError, match=message):
        scaling(name="twice").report(*arguments, **options)


def test_indices_are_not_made_up(known_rates):
    X, I = te.placeholder((1000,), name="X"), te.placeholder((10,), "int32", "I")
    f = plain(X, I, te.compute((10,), lambda i: X[I[i]], "Y"))
    report = f.report()
    assert (report.seconds, report.bytes) == (None, 120)
    assert "I may hold indices" in report.notes[0]
    assert f.report(np.ones(1000, "float32"), np.arange(10, dtype="int32"), np.ones(10, "float32")).seconds


def test_a_loaded_module_says_what_it_cannot_tell(tmp_path, known_rates):
    scaling().export_library(tmp_path / "f.so")
    loaded = ts.runtime.load_module(tmp_path / "f.so")
    report = loaded.report(sizes={"n": 10})
    assert (report.bytes, report.operations, report.findings, report.bound) == (80, None, [], "memory")
    assert "keeps no loops" in str(report) and "usual faults" not in str(report)
    with pytest.raises(ts.TVMError, match="cannot guess n"):
        loaded.report()


def test_a_kernel_on_tensor_cores(tmp_path):
    f = automatic(product(2048, "float16"), "cuda")
    report = f.report(run=False)
    (kernel,) = report.kernels
    assert (report.tensor_operations, report.bytes) == (2048**3, 8 * 2048**2)
    assert (kernel.name, kernel.spilled_bytes) == ("C", 0)
    assert f"__launch_bounds__({kernel.threads}" in f.imported_modules[0].get_source()
    assert kernel.resident_blocks * kernel.threads * kernel.registers in range(1, 2**16 + 1)
    f.export_library(tmp_path / "f.so")
    (loaded,) = ts.runtime.load_module(tmp_path / "f.so").report(run=False).kernels
    assert (loaded.registers, loaded.shared_bytes, loaded.blocks) == (
        kernel.registers,
        kernel.shared_bytes,
        None,
    )


def test_wmma_calls_count_as_tensor_operations():
    pytest.importorskip("cupy")
    A, tile = te.placeholder((16, 16), "float16", "A"), (16, 16, 16)

    def square(inputs, outputs):
        builder = tir.ir_builder.create()
        builder.scope_attr(te.thread_axis("threadIdx.x"), "thread_extent", 32)
        kinds = {"matrix_a": "float16", "matrix_b": "float16", "accumulator": "float32"}
        a, b, c = (builder.allocate(y, 256, x, scope=f"wmma.{x}").asobject() for x, y in kinds.items())
        builder.emit(tir.tvm_fill_fragment(c, *tile, 0, 0.0))
        for each in (a, b):
            builder.emit(tir.tvm_load_matrix_sync(each, *tile, 0, inputs[0].access_ptr("r"), 16, "row_major"))
        builder.emit(tir.tvm_mma_sync(c, 0, a, 0, b, 0, c, 0))
        builder.emit(tir.tvm_store_matrix_sync(c, *tile, 0, outputs[0].access_ptr("w"), 16, "row_major"))
        return builder.get()

    report = plain(A, te.extern(A.shape, [A], square, dtype="float32"), target="cuda").report(run=False)
    assert (report.tensor_operations, report.operations, report.bytes) == (16**3, 0, 256 * (2 + 4))


def test_an_extern_call_is_not_judged():
    X = te.placeholder((4096, 4096), name="X")
    Y = te.extern(X.shape, [X], lambda ins, outs: tir.call_packed("elsewhere", ins[0], outs[0]))
    report = plain(X, Y).report(run=False)
    assert (report.bytes, report.findings) == (8 * 4096**2, [])
    assert "extern calls" in report.notes[0]


@pytest.mark.skipif(ts.cuda().exist, reason="There is a GPU to time it on.")
def test_without_a_gpu_there_is_no_time():
    report = automatic(product(32), "cuda").report()
    assert report.seconds is None and report.kernels[0].registers > 0
    assert "no cuda(0)" in report.notes[0]


@pytest.mark.parametrize(
    ("capability", "threads", "needs", "expected"),
    [
        (90, 256, Resources(32, 0, 0), (8, 1, "warps")),
        (90, 32, Resources(16, 0, 0), (32, 0.5, "blocks")),
        (90, 128, Resources(129, 0, 0), (3, 12 / 64, "registers")),
        (86, 256, Resources(32, 0, 48 * 1024), (2, 16 / 48, "shared memory")),
    ],
)
def test_occupancy(capability, threads, needs, expected):
    assert occupancy_of(Chip(capability, 100), threads, needs) == expected


@ts.jit
def centred(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n, other=0.0)
    tl.store(y + offsets, values - tl.max(values, 0), mask=offsets < n)


def test_a_tile_kernel(known_rates):
    x, y = np.ones((2, 1024), "float32")
    kernel = centred[(4,)](x, y, 1024, BLOCK=256)
    report = kernel.report(x, y, 1024, grid=(4,))
    assert report.bytes == 8192 and 2048 <= report.operations <= 4096
    with pytest.raises(ts.TVMError, match="takes pointers"):
        kernel.module.report()


def test_a_typed_kernel():
    @ts.jit
    def column_sums(x: tl.Tensor([tl.DYNAMIC, tl.STATIC], tl.float32), out: tl.Tensor([], tl.float32)):
        total = tl.zeros([4])
        for start in tl.loop(0, x.shape[0], 8):
            total += tl.sum(x[start : start + 8], 0)
        out[:] = total

    x, out = np.ones((19, 4), "float32"), np.ones(4, "float32")
    assert column_sums(x, out).report(x, out, run=False).operations >= x.size


@pytest.mark.parametrize(("block", "spills"), [(128, False), (16384, True)])
def test_a_tile_kernel_counts_its_spills(block, spills):
    pytest.importorskip("cupy")
    source = ts.compiler.ASTSource(centred, {"x": "*fp32", "y": "*fp32", "n": "i32"}, {"BLOCK": block})
    assert (ts.compile(source, "cuda", {"num_warps": 1}).n_spills > 0) == spills


@pytest.mark.gpu
@pytest.mark.skipif(not ts.cuda().exist, reason="It needs a GPU.")
@pytest.mark.parametrize(("dtype", "roof"), [("float32", "arithmetic"), ("float16", "tensor cores")])
def test_on_a_gpu(dtype, roof):
    import cupy

    f = automatic(product(4096, dtype), "cuda")
    report = f.report()
    print(report)
    assert report.bound == roof
    (kernel,), kernels = report.kernels, f.imported_modules[0]
    module = cupy.cuda.Module()
    module.load(kernels.image_for(int(ts.cuda().compute_version.replace(".", ""))))
    driver, (described,) = cupy.cuda.driver, kernels.code.kernels
    function, dynamic = module.get_function(described.symbol).ptr, described.dynamic_shared_bytes
    driver.funcSetAttribute(function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
    assert kernel.registers == driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
    assert kernel.resident_blocks == driver.occupancyMaxActiveBlocksPerMultiprocessor(
        function, kernel.threads, dynamic
    )
