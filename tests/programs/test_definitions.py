"""Stating the maths: tensors, shapes, reductions, scans, externs and intrinsics, as TVM programs do it."""

import numpy as np
import pytest

import tensorsched as tvm
from tensorsched import te, topi
from tensorsched.contrib import cblas, cc, utils

random = np.random.default_rng(0)


def run(s, args, *inputs, shapes=None, target="llvm", **options):
    """Build, and call with `inputs` and then an array for each output."""
    dev = tvm.device(target, 0)
    tensors = args[len(inputs) :]
    shapes = shapes or [topi.utils.get_const_tuple(tensor.shape) for tensor in tensors]
    outputs = [tvm.nd.empty(shape, tensor.dtype, dev) for shape, tensor in zip(shapes, tensors, strict=True)]
    tvm.build(s, args, target, **options)(*(tvm.nd.array(each, dev) for each in inputs), *outputs)
    return [each.numpy() for each in outputs] if len(outputs) > 1 else outputs[0].numpy()


def close(actual, desired):
    tvm.testing.assert_allclose(actual, desired, rtol=1e-5, atol=1e-6)


def on_threads(stage, axis, target):
    if target != "llvm":
        block, thread = stage.split(axis, factor=64)
        stage.bind(block, te.thread_axis("blockIdx.x"))
        stage.bind(thread, te.thread_axis("threadIdx.x"))


def test_what_a_tensor_tells():
    n = te.size_var("n")
    A = te.placeholder((n, 4), name="A")
    B = te.compute((n, 4), lambda *i: A[i[0]][i[1]] + A(*i), name="B", tag="twice", attrs={"kind": 1})
    assert (B.name, B.dtype, B.ndim, B.value_index, B.op.tag, B.op.attrs["kind"]) == (
        "B",
        "float32",
        2,
        0,
        "twice",
        1,
    )
    assert isinstance(A, te.tensor.Tensor) and isinstance(A.op, te.PlaceholderOp)
    assert isinstance(B.op, te.tensor.ComputeOp) and isinstance(B.shape[0], tvm.tir.expr.Var)
    assert B.op.output(0) == B and list(B.op.input_tensors) == [A] and not B.op.reduce_axis
    i, j = B.op.axis
    assert (i.var.name, j.dom.min, j.dom.extent) == ("i0", 0, 4) and B.op.body[0].same_as(A[i, j] + A[i, j])
    assert {B.shape[1]: "found"}[4] == "found" and int(te.placeholder(7).shape[0]) == 7
    assert str(i + 1) == "i0 + 1" and te.thread_axis("threadIdx.x").thread_tag == "threadIdx.x"
    with pytest.raises(tvm.TVMError, match="whole body"):
        te.compute((n,), lambda i: te.sum(A[i, k := te.reduce_axis((0, 4))], k) + 1)


def test_tag_scopes():
    @te.tag_scope(tag="doubling")
    def double(A):
        return te.compute(A.shape, lambda i: A[i] * 2)

    A = te.placeholder((4,))
    assert double(A).op.tag == double(A).op.tag == "doubling" and (A * 2).op.tag == "broadcast"
    with pytest.raises(ValueError, match="nest"), te.tag_scope("outer"):
        double(A)


def test_targets():
    with tvm.target.Target("opencl -device=intel_graphics", host="llvm") as target:
        assert tvm.target.Target.current() is target and target.host.kind.name == "llvm"
        assert (target.keys, target.max_num_threads, target.thread_warp_size) == (
            ["intel_graphics", "opencl", "gpu"],
            256,
            1,
        )
    assert tvm.target.Target.current(allow_none=True) is None
    cuda = tvm.target.cuda(arch="sm_80")
    assert (cuda.keys, cuda.max_num_threads, cuda.thread_warp_size) == (["cuda", "gpu"], 1024, 32)
    assert cuda.attrs["arch"] == "sm_80" and tvm.target.create("llvm -mcpu=core-avx2").keys == ["cpu"]


def test_whole_tensors_and_batch_normalisation():
    x, mean, variance = (random.random(shape, "float32") for shape in ((3, 5, 5), (3, 1, 1), (3, 1, 1)))
    X, Mean, Variance = (te.placeholder(each.shape) for each in (x, mean, variance))
    Gain = te.placeholder(())
    Y = ((X - Mean) / topi.sqrt(Variance + 1e-5) * Gain() + 1).astype("float64")
    s = te.create_schedule(Y.op)
    te.schedule.AutoInlineInjective(s)
    y = run(s, [X, Mean, Variance, Gain, Y], x, mean, variance, np.float32(3))
    close(y, (x - mean) / np.sqrt(variance + 1e-5) * 3 + 1)


def test_vector_add_saved_and_loaded(target, dev):
    tgt = tvm.target.Target(target=target, host="llvm")
    n = te.var("n")
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    C = te.compute(A.shape, lambda i: A[i] + B[i], name="C")
    s = te.create_schedule(C.op)
    on_threads(s[C], C.op.axis[0], target)
    fadd = tvm.build(s, [A, B, C], tgt, name="myadd")
    assert "myadd" in (fadd.get_source() if target == "llvm" else fadd.imported_modules[0].get_source())
    temp = utils.tempdir()
    fadd.export_library(temp.relpath("packed.so"))
    fadd.save(temp.relpath("myadd.o"))
    cc.create_shared(temp.relpath("myadd.so"), [temp.relpath("myadd.o")])
    a, b = (tvm.nd.array(random.random(1000, A.dtype), dev) for _ in range(2))
    for function in (fadd, *(tvm.runtime.load_module(temp.relpath(f)) for f in ("packed.so", "myadd.so"))):
        c = tvm.nd.array(np.zeros(1000, C.dtype), dev)
        function(a, b, c)
        close(c.numpy(), a.numpy() + b.numpy())
    assert fadd.time_evaluator(fadd.entry_name, dev, number=2)(a, b, c).mean > 0
    assert len(fadd.time_evaluator(fadd.entry_name, ctx=dev, repeat=3)(a, b, c).results) == 3


def test_indices_that_reshape_and_slice():
    n, m, begin, step = (te.var(name) for name in ("n", "m", "begin", "step"))
    A = te.placeholder((n, m), name="a")
    flat = te.compute((m * n,), lambda i: A[i // m, i % m], "flat")
    lower = te.compute((m, n), lambda i, j: te.if_then_else(i >= j, A[j, i], 0.0), "lower")
    a = random.random((3, 4), "float32")
    got = run(te.create_schedule([flat.op, lower.op]), [A, flat, lower], a, shapes=[(12,), (4, 3)])
    close(got[0], a.ravel())
    close(got[1], np.tril(a.T))
    sliced = te.compute((n, (m - begin) // step), lambda i, j: A[i, j * step + begin], "sliced")
    out = tvm.nd.empty((3, 1))
    tvm.build(te.create_schedule(sliced.op), (A, begin, step, sliced))(tvm.nd.array(a), 2, 2, out)
    close(out.asnumpy(), a[:, 2::2])


def test_buffers_that_broadcast_at_the_call():
    A, B = (te.placeholder((te.size_var("rows"), te.size_var("columns")), name=name) for name in "AB")
    C = te.compute((te.size_var("n"), te.size_var("m")), lambda i, j: A[i, j] + B[i, j], name="C")
    binds = {T: tvm.tir.decl_buffer(T.shape, T.dtype, T.name, buffer_type="auto_broadcast") for T in (A, B)}
    a, b = random.random((3, 1), "float32"), random.random((3, 4), "float32")
    close(run(te.create_schedule(C.op), [A, B, C], a, b, shapes=[(3, 4)], binds=binds), a + b)


def test_row_sum_across_threads(target):
    n, m = te.var("n"), te.var("m")
    A, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m), "k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    BF = s.rfactor(B, s[B].split(B.op.reduce_axis[0], factor=16)[1])
    if target != "llvm":
        xo, xi = s[B].split(s[B].op.axis[0], factor=8)
        s[B].bind(xo, te.thread_axis("blockIdx.x"))
        s[B].bind(xi, te.thread_axis("threadIdx.y"))
        tx = te.thread_axis("threadIdx.x")
        s[B].bind(s[B].op.reduce_axis[0], tx)
        s[BF].compute_at(s[B], s[B].op.reduce_axis[0])
        s[B].set_store_predicate(tx.var.equal(0))
    a = random.random((45, 77), "float32")
    close(run(s, [A, B], a, shapes=[(45,)], target=target), a.sum(1))


def test_a_window_and_a_product():
    n = te.var("n")
    Image, Filter = te.placeholder((n, n), name="Image"), te.placeholder((3, 3), name="Filter")
    di, dj = te.reduce_axis((0, 3), name="di"), te.reduce_axis((0, 3), name="dj")
    Blurred = te.compute(
        (n - 2, n - 2), lambda i, j: te.sum(Image[i + di, j + dj] * Filter[di, dj], axis=[di, dj])
    )
    product = te.comm_reducer(lambda x, y: x * y, lambda t: tvm.tir.const(1, dtype=t), name="product")
    Total = te.compute((), lambda: product(Filter[di, dj], axis=(di, dj)))
    image, weights = random.random((6, 6), "float32"), random.random((3, 3), "float32")
    s = te.create_schedule([Blurred.op, Total.op])
    blurred, total = run(s, [Image, Filter, Blurred, Total], image, weights, shapes=[(4, 4), ()])
    close(blurred, topi.testing.conv2d_nchw_python(image[None, None], weights[None, None], 1, 0)[0, 0])
    close(total, weights.prod())


def test_tuples():
    n, m = te.var("n"), te.var("m")
    A = te.placeholder((m, n), name="A", dtype="int32")
    Index, Value = te.compute((m, n), lambda i, j: (j, A[i, j] * 3), name="B")

    def fcombine(x, y):
        return tvm.tir.Select(x[1] >= y[1], x[0], y[0]), tvm.tir.Select(x[1] >= y[1], x[1], y[1])

    argmax = te.comm_reducer(
        fcombine, lambda t0, t1: (tvm.tir.const(-1, t0), te.min_value(t1)), name="argmax"
    )
    k = te.reduce_axis((0, n), "k")
    T0, T1 = te.compute((m,), lambda i: argmax((Index[i, k], Value[i, k]), axis=k), name="T")
    s = te.create_schedule(T0.op)
    s[Index].compute_at(s[T0], T0.op.axis[0])
    a = random.integers(-99, 99, (5, 9), "int32")
    np.testing.assert_array_equal(run(s, [A, T0, T1], a, shapes=[(5,)] * 2), [a.argmax(1), a.max(1) * 3])


def test_cumulative_sum(target):
    m, n = te.var("m"), te.var("n")
    X, state = te.placeholder((m, n), name="X"), te.placeholder((m, n))
    init = te.compute((1, n), lambda _, i: X[0, i])
    update = te.compute((m, n), lambda t, i: state[t - 1, i] + X[t, i])
    total = tvm.te.scan(init, update, state, inputs=[X])
    s = te.create_schedule(total.op)
    for tensor in (init, update):
        on_threads(s[tensor], tensor.op.axis[1], target)
    x = random.random((10, 100), "float32")
    close(run(s, [X, total], x, shapes=[x.shape], target=target), np.cumsum(x, axis=0))


def test_a_scan_of_two_states_with_an_inner_stage():
    m, n, width = te.var("m"), te.var("n"), te.var("l")
    X, first, second = te.placeholder((m, n), name="X"), te.placeholder((m, n)), te.placeholder((m, width))
    inits = [te.compute((1, n), lambda _, i: X[0, i]), te.compute((1, width), lambda _, i: 0.0)]
    doubled = te.compute((m, n), lambda t, i: first[t - 1, i] * 2, name="doubled")
    updates = [
        te.compute((m, n), lambda t, i: doubled[t, i] + X[t, i]),
        te.compute((m, width), lambda t, i: second[t - 1, i] + first[t - 1, 0]),
    ]
    P, Q = te.scan(inits, updates, [first, second], inputs=[X])
    s = te.create_schedule(P.op)
    s[doubled].compute_at(s[updates[0]], s[updates[0]].split(updates[0].op.axis[1], factor=32)[0])
    p, q = run(s, [X, P, Q], np.ones((4, 40), "float32"), shapes=[(4, 40), (4, 2)])
    close(p, np.repeat([[1], [3], [7], [15]], 40, 1))
    close(q, np.repeat([[0], [1], [4], [11]], 2, 1))


def test_extern_calls():
    @tvm.register_func("programs.add_one", override=True)
    def add_one(x, y):
        tvm.nd.array(x.numpy() + 1).copyto(y)

    A, B = te.placeholder((6, 4), name="A"), te.placeholder((5, 4), name="B")
    product = lambda ins, outs: tvm.tir.call_packed("tvm.contrib.cblas.matmul", *ins, outs[0], False, True)
    C = te.extern((6, 5), [A, B], product, name="C")
    D = te.extern(C.shape, [C], lambda ins, outs: tvm.tir.call_packed("programs.add_one", ins[0], outs[0]))
    E = D * cblas.matmul(A, B, transb=True)
    a, b = random.random((6, 4), "float32"), random.random((5, 4), "float32")
    close(run(te.create_schedule(E.op), [A, B, E], a, b), (a @ b.T + 1) * (a @ b.T))


def test_an_intrinsic_of_ones_own(target):
    def to_library(op):
        assert isinstance(op, tvm.tir.Call) and op.op.name == "tir.programs_log"
        name = "log" if target == "opencl" else "logf"
        return tvm.tir.call_pure_extern(op.dtype, name, op.args[0])

    tvm.ir.register_op_attr("tir.programs_log", "TCallEffectKind", tvm.tir.CallEffectKind.Pure)
    tvm.ir.register_intrin_lowering("tir.programs_log", target=target, f=to_library, level=99)
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(
        A.shape, lambda i: te.exp(tvm.tir.call_intrin(A.dtype, "tir.programs_log", A[i])), name="B"
    )
    s = te.create_schedule(B.op)
    on_threads(s[B], B.op.axis[0], target)
    a = random.random(70, "float32")
    close(run(s, [A, B], a, shapes=[(70,)], target=target), a)


def test_the_maths_that_topi_lacks():
    x, y = np.float32([0.5, 1.5, 2.5, 3.25]), np.float32([-1, 2, -3, 4])
    X, Y = te.placeholder((4,)), te.placeholder((4,))
    cases = {
        (lambda a, b: te.exp2(a) + te.exp10(b) + te.log1p(a)): 2**x + 10**y + np.log1p(x),
        (lambda a, b: te.atan2(a, b) + te.hypot(a, b)): np.arctan2(x, y) + np.hypot(x, y),
        (lambda a, b: te.copysign(te.nextafter(a, b) - a, b) * 2**24): (np.nextafter(x, y) - x) * 2**24,
        (lambda a, b: te.ldexp(a, b.astype("int32"))): x * 2**y,
        (lambda a, b: te.nearbyint(a) * 10 + te.round(a)): [1, 22, 23, 33],
        (lambda a, b: te.popcount(b.astype("int32")) * 100 + te.clz(b.astype("int32"))): [
            3200,
            130,
            3100,
            129,
        ],
    }
    outputs = [te.compute((4,), lambda i, f=f: f(X[i], Y[i])) for f in cases]
    results = run(te.create_schedule([each.op for each in outputs]), [X, Y, *outputs], x, y)
    for got, expected in zip(results, cases.values(), strict=True):
        close(got, expected)


def test_gradients_of_a_layer():
    X, W = te.placeholder((3, 4), "float64", "X"), te.placeholder((2, 4), "float64", "W")
    Loss = topi.sum(topi.nn.log_softmax(topi.nn.dense(X, W)) * topi.tanh(topi.nn.dense(X, W)))
    gradients = te.gradient(Loss, [X, W], head=topi.full((), "float64", 1.0))
    inputs = [random.random((3, 4)), random.random((2, 4))]
    values = run(te.create_schedule([each.op for each in gradients]), [X, W, *gradients], *inputs)
    loss = lambda *arrays: tvm.testing.reference([X, W, Loss], *arrays)[0]
    tvm.testing.check_numerical_grads(loss, inputs, values, atol=1e-3, rtol=1e-2)
