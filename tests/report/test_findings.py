"""Bad schedules are told what is wrong with them, and good ones are left in peace."""

import runpy
from pathlib import Path

import pytest

import tensorsched as ts
from tensorsched import te, tir, topi

CPU, CUDA = "llvm -num-cores=8", "cuda"
ROOT = Path(__file__).parents[2]


def findings(s, args, target, **options):
    if target == CUDA:
        pytest.importorskip("cupy")
    found = ts.build(s, args, target).report(run=False, **options).findings
    return {(each.kind, each.stage): str(each) for each in found}


def product(n, dtype="float32"):
    A, B = (te.placeholder((n, n), dtype, name) for name in "AB")
    k = te.reduce_axis((0, n), "k")
    C = te.compute((n, n), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), k), "C")
    return [A, B, C]


def mapped(function, n=4096):
    X = te.placeholder((n, n), name="X")
    Y = te.compute((n, n), lambda i, j: function(X, i, j), "Y")
    return te.create_schedule(Y.op), X, Y


def spread(stage):
    stage.parallel(stage.op.axis[0])
    stage.vectorize(stage.split(stage.op.axis[1], 16)[1])


def launch(stage, threads=256):
    block, thread = stage.split(stage.fuse(*stage.op.axis), threads)
    stage.bind(block, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))


def test_a_plain_product_is_scalar_serial_and_strided():
    args = product(512)
    found = findings(te.create_schedule(args[-1].op), args, CPU)
    assert set(found) == {("scalar", "C"), ("serial", "C"), ("strided", "C")}
    assert "innermost loop, k," in found["scalar", "C"]
    assert "one of 8 cores" in found["serial", "C"]
    assert "reads B with a stride of 2.05 kB along k" in found["strided", "C"]


def test_each_remedy_removes_its_finding():
    args = product(512)
    s = te.create_schedule(args[-1].op)
    stage, (i, j), (k,) = s[args[-1]], args[-1].op.axis, args[-1].op.reduce_axis
    stage.parallel(i)
    assert {kind for kind, _ in findings(s, args, CPU)} == {"scalar", "strided"}
    stage.reorder(k, j)
    assert not findings(s, args, CPU)  # LLVM vectorizes this loop unasked.


def test_a_loop_that_vectorize_leaves_scalar():
    s, X, Y = mapped(lambda X, i, j: tir.call_pure_extern("float32", "cbrtf", X[i, j]))
    spread(s[Y])
    assert "in spite of vectorize" in findings(s, [X, Y], CPU)["scalar", "Y"]


def test_vectors_that_only_compare_and_select_are_not_scalar():
    X = te.placeholder((2047, 1025), name="X")
    args = [X, topi.argmax(X, 1)]
    assert not ts.build(ts.autoschedule(args), args).report(run=False).findings


def test_a_sum_over_several_short_loops_is_scalar():
    image, weights = te.placeholder((1, 17, 61, 61)), te.placeholder((19, 17, 3, 3))
    args = [image, weights, topi.nn.conv2d_nchw(image, weights, 1, 0, 1)]
    report = ts.build(te.create_schedule(args[-1].op), args).report(run=False)
    assert "scalar" in [each.kind for each in report.findings]


@pytest.mark.parametrize(("shape", "kinds"), [((100_000, 8), ["short tasks"]), ((8, 100_000), [])])
def test_a_parallel_loop_inside_another(shape, kinds):
    X = te.placeholder(shape, name="X")
    Y = te.compute(shape, lambda i, j: X[i, j] * 2, "Y")
    s = te.create_schedule(Y.op)
    s[Y].parallel(Y.op.axis[1])
    report = ts.build(s, [X, Y], "llvm -num-cores=4").report(run=False)
    assert [each.kind for each in report.findings] == kinds


def test_too_few_parallel_iterations():
    s, X, Y = mapped(lambda X, i, j: te.exp(X[i, j]))
    s[Y].parallel(s[Y].split(Y.op.axis[0], nparts=2)[0])
    assert "only 2 parallel iterations for 8 cores" in findings(s, [X, Y], CPU)["serial", "Y"]


def test_one_core_needs_no_parallel_loop():
    s, X, Y = mapped(lambda X, i, j: X[i, j] + 1)
    assert not findings(s, [X, Y], "llvm -num-cores=1")


def blurred_powers():
    X = te.placeholder((1024, 1024), name="X")
    P = te.compute(X.shape, lambda i, j: te.exp(X[i, j]), "power")
    Y = te.compute((1016, 1024), lambda i, j: sum(P[i + row, j] for row in range(9)), "blur")
    return te.create_schedule(Y.op), X, P, Y


def test_a_producer_that_is_inlined_many_times():
    s, X, P, Y = blurred_powers()
    s[P].compute_inline()
    spread(s[Y])
    found = findings(s, [X, Y], CPU)
    assert set(found) == {("recomputed", "power")}
    assert "inlined into blur, which computes it about 8.9 times" in found["recomputed", "power"]


def test_a_producer_that_is_attached_too_deep():
    s, X, P, Y = blurred_powers()
    spread(s[Y])
    s[P].compute_at(s[Y], Y.op.axis[0])
    assert "about 8.9 times" in findings(s, [X, Y], CPU)["recomputed", "power"]


@pytest.mark.parametrize(("target", "schedule"), [(CPU, spread), (CUDA, launch)])
def test_a_large_intermediate(target, schedule):
    X = te.placeholder((4096, 4096), name="X")
    T = te.compute(X.shape, lambda i, j: X[i, j] * 2, "twice")
    Y = te.compute(X.shape, lambda i, j: T[i, j] + 1, "Y")
    s = te.create_schedule(Y.op)
    schedule(s[T])
    schedule(s[Y])
    found = findings(s, [X, Y], target)
    assert set(found) == {("intermediate", "twice")}
    assert "67.1 MB" in found["intermediate", "twice"]


def test_uncoalesced_loads():
    s, X, Y = mapped(lambda X, i, j: X[j, i])
    launch(s[Y])
    found = findings(s, [X, Y], CUDA)
    assert set(found) == {("uncoalesced", "Y")}
    assert "reads X uncoalesced: a warp moves 1.02 kB for the 128 B" in found["uncoalesced", "Y"]


@pytest.mark.parametrize("is_padded", [False, True])
def test_bank_conflicts(is_padded):
    s, X, Y = mapped(lambda X, i, j: X[j, i])
    tile, (x, y) = s.cache_read(X, "shared", [Y]), (te.thread_axis(f"threadIdx.{each}") for each in "xy")
    tags = (te.thread_axis("blockIdx.y"), te.thread_axis("blockIdx.x"), y, x)
    axes = s[Y].tile(*Y.op.axis, 32, 32)
    for axis, tag in zip(axes, tags, strict=True):
        s[Y].bind(axis, tag)
    s[tile].compute_at(s[Y], axes[1])
    for axis, tag in zip(tile.op.axis, (y, x), strict=True):
        s[tile].bind(axis, tag)
    if is_padded:
        s[tile].storage_align(tile.op.axis[0], 32, 1)
    found = findings(s, [X, Y], CUDA)
    assert set(found) == (set() if is_padded else {("bank conflicts", "Y")})
    assert is_padded or "X.shared with 32-way" in found["bank conflicts", "Y"]


def test_too_few_blocks():
    s, X, Y = mapped(lambda X, i, j: X[i, j] + 1)
    s[Y].bind(s[Y].split(Y.op.axis[0], nparts=4)[0], te.thread_axis("blockIdx.x"))
    s[Y].bind(s[Y].split(Y.op.axis[1], 256)[1], te.thread_axis("threadIdx.x"))
    found = findings(s, [X, Y], CUDA)
    assert set(found) == {("few blocks", "Y")}
    assert "has 4 blocks" in found["few blocks", "Y"]


def test_too_few_threads():
    s, X, Y = mapped(lambda X, i, j: X[i, j] + 1)
    launch(s[Y], threads=4)
    found = findings(s, [X, Y], CUDA)
    assert set(found) == {("few threads", "Y")}
    assert "has 4 threads" in found["few threads", "Y"]


def test_spills():
    X = te.placeholder((500, 2**16), name="X")
    Y = te.compute(X.shape, lambda i, j: X[499 - i, j], "Y")
    s = te.create_schedule(Y.op)
    column = s.cache_read(X, "local", [Y])
    block, thread = s[Y].split(Y.op.axis[1], 256)
    s[Y].reorder(block, thread, Y.op.axis[0])
    s[Y].bind(block, te.thread_axis("blockIdx.x"))
    s[Y].bind(thread, te.thread_axis("threadIdx.x"))
    s[column].compute_at(s[Y], thread)
    assert "spills 2 kB a thread" in findings(s, [X, Y], CUDA)["spills", "Y"]


def tutorial(name):
    return runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"))


def test_the_tutorials_have_no_faults():
    assert not findings(*tutorial("cpu_gemm")["gemm"](1024, 1024, 1024), CPU)
    first = tutorial("first_kernel")
    X, *steps, Y = first["softmax"](te.var("rows"), te.var("columns"))
    assert not findings(first["schedule"](*steps, Y), [X, Y], CPU, sizes={"rows": 1000, "columns": 1000})
    assert not findings(*tutorial("cuda_gemm")["gemm"](4096, 4096, 4096), CUDA)


def of_rows(function):
    X = te.placeholder((4096, 4096), name="X")
    return [X, function(X)]


@pytest.mark.parametrize("target", [CPU, CUDA])
@pytest.mark.parametrize(
    "define",
    [
        lambda: of_rows(topi.transpose),
        lambda: of_rows(topi.sum),
        lambda: of_rows(topi.nn.softmax),
        lambda: product(2048, "float16"),
    ],
    ids=["transpose", "sum", "softmax", "product"],
)
def test_autoschedule_has_no_faults(define, target):
    args = define()
    assert not findings(ts.autoschedule(args, target), args, target)
