"""Hand-written CPU schedules of the kinds that courses and books teach."""

import shutil

import pytest

import tensorsched as tvm
from tensorsched import te, topi
from tensorsched.testing import check

M, N, K = 96, 64, 80


def matmul():
    A, B = te.placeholder((M, K), name="A"), te.placeholder((K, N), name="B")
    k = te.reduce_axis((0, K), "k")
    return A, B, te.compute((M, N), lambda m, n: te.sum(A[m, k] * B[k, n], axis=k), name="C")


@pytest.mark.parametrize("step", ["tile and fuse", "reorder", "nparts", "compute_at", "inline", "root"])
def test_primitives_on_symbolic_sizes(step):
    A = te.placeholder((te.var("m"), te.var("n")), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    C = te.compute(A.shape, lambda i, j: B[i, j] * 2, name="C")
    s = te.create_schedule([C.op])
    xo, yo, xi, yi = s[C].tile(C.op.axis[0], C.op.axis[1], x_factor=10, y_factor=5)
    if step == "tile and fuse":
        s[C].fuse(xi, yi)
    elif step == "reorder":
        s[C].reorder(xi, yo, xo, yi)
    elif step == "nparts":
        s[B].split(B.op.axis[0], nparts=32)
    elif step == "inline":
        s[B].compute_inline()
    else:
        s[B].compute_at(s[C], yo)
        if step == "root":
            s[B].compute_root()
    assert "for " in str(tvm.lower(s, [A, C], simple_mode=True))
    check(s, [A, C])


@pytest.mark.parametrize("permuted", [False, True])
def test_blocked_matmul(permuted):
    A, B, C = matmul()
    s = te.create_schedule(C.op)
    mo, no, mi, ni = s[C].tile(C.op.axis[0], C.op.axis[1], 32, 32)
    (k,) = s[C].op.reduce_axis
    ko, ki = s[C].split(k, factor=4)
    s[C].reorder(mo, no, ko, *((mi, ki) if permuted else (ki, mi)), ni)
    s[C].vectorize(ni)
    check(s, [A, B, C])


def test_packed_matmul_with_a_write_cache():
    A, B, _ = matmul()
    bn, k = 32, te.reduce_axis((0, K), "k")
    packed = te.compute((N / bn, K, bn), lambda big, k, little: B[k, big * bn + little], name="packedB")
    C = te.compute(
        (M, N), lambda m, n: te.sum(A[m, k] * packed[n // bn, k, tvm.tir.indexmod(n, bn)], axis=k), name="C"
    )
    s = te.create_schedule(C.op)
    CC = s.cache_write(C, "global")
    mo, no, _, ni = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
    s[CC].compute_at(s[C], no)
    mc, nc = s[CC].op.axis
    ko, ki = s[CC].split(s[CC].op.reduce_axis[0], factor=4)
    s[CC].reorder(ko, mc, ki, nc)
    s[CC].vectorize(nc)
    s[CC].unroll(ki)
    s[C].vectorize(ni)
    s[C].parallel(mo)
    big, _, little = s[packed].op.axis
    s[packed].vectorize(little)
    s[packed].parallel(big)
    check(s, [A, B, C])


def test_convolution_in_blocked_layouts():
    channels, size, block = 8, 9, 4
    X, W = (
        te.placeholder((channels, size, size), name="X"),
        te.placeholder((channels, channels, 3, 3), name="K"),
    )
    padded = te.compute(
        (*X.shape[0:-2], size + 2, size + 2),
        lambda *i: te.if_then_else(
            te.any(i[-2] < 1, i[-2] >= size + 1, i[-1] < 1, i[-1] >= size + 1),
            0,
            X[i[:-2] + (i[-2] - 1, i[-1] - 1)],
        ),
        name="PaddedX",
    )
    groups = channels // block
    PX = te.compute(
        (groups, size + 2, size + 2, block), lambda co, x, y, ci: padded[co * block + ci, x, y], "PX"
    )
    PW = te.compute(
        (groups, groups, 3, 3, block, block),
        lambda oo, io, x, y, ii, oi: W[oo * block + oi, io * block + ii, x, y],
        "PW",
    )
    ro, rh, rw, ri = (te.reduce_axis((0, extent)) for extent in (groups, 3, 3, block))
    PY = te.compute(
        (groups, size, size, block),
        lambda oo, x, y, oi: te.sum(
            PX[ro, x + rh, y + rw, ri] * PW[oo, ro, rh, rw, ri, oi], axis=[ro, rh, rw, ri]
        ),
        "PY",
    )
    Y = te.compute(X.shape, lambda c, x, y: PY[c // block, x, y, c % block], "Y")
    s = te.create_schedule(Y.op)
    cached = s.cache_write(PY, "local")
    oo, h, w, oi = s[PY].op.axis
    row = s[PY].fuse(oo, h)
    s[PY].parallel(row)
    wo, _ = s[PY].split(w, factor=4)
    s[PY].vectorize(oi)
    s[cached].compute_at(s[PY], wo)
    _, _, cw, ci = cached.op.axis
    s[cached].reorder(*cached.op.reduce_axis, cw, ci)
    s[cached].unroll(cached.op.reduce_axis[-1])
    s[cached].unroll(cw)
    s[cached].vectorize(ci)
    s[padded].compute_inline()
    for tensor in (PX, PW, Y):
        s[tensor].parallel(s[tensor].fuse(*tensor.op.axis[0:2]))
    s[Y].unroll(Y.op.axis[-1])
    check(s, [X, W, Y])


def test_pooling_scheduled_through_its_inputs():
    X = te.placeholder((1, 4, 10, 10), name="X")
    Y = topi.nn.pool2d(X, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), "avg")
    s = te.create_schedule(Y.op)
    te.schedule.AutoInlineInjective(s)
    total = Y.op.input_tensors[0]
    s[Y].parallel(s[Y].fuse(*Y.op.axis[:3]))
    s[Y].vectorize(Y.op.axis[-1])
    s[total].compute_at(s[Y], s[Y].leaf_iter_vars[0])
    check(s, [X, Y])


def matrix_vector_intrinsic(rows, length):
    a, b = te.placeholder((length,), name="a"), te.placeholder((rows, length), name="b")
    k = te.reduce_axis((0, length), name="k")
    c = te.compute((rows,), lambda i: te.sum(a[k] * b[i, k], axis=k), name="c")
    binds = {
        tensor: tvm.tir.decl_buffer(
            tensor.shape, tensor.dtype, name=tensor.name, offset_factor=1, strides=strides
        )
        for tensor, strides in ((a, [1]), (b, [te.var("s1"), 1]), (c, [1]))
    }

    def implement(ins, outs):
        (aa, bb), (cc,) = ins, outs

        def call(name, *arguments):
            ib = tvm.tir.ir_builder.create()
            ib.emit(tvm.tir.call_extern("int32", name, cc.access_ptr("w"), rows, *arguments))
            return ib.get()

        update = call("add_products", aa.access_ptr("r"), bb.access_ptr("r"), length, bb.strides[0])
        return update, call("clear"), update

    return te.decl_tensor_intrin(c.op, implement, binds=binds)


MICROKERNEL = """
int clear(float *c, int rows) { while (rows--) c[rows] = 0; return 0; }
int add_products(float *c, int rows, float *a, float *b, int length, int stride) {
    for (int i = 0; i < rows; i++)
        for (int k = 0; k < length; k++) c[i] += a[k] * b[i * stride + k];
    return 0;
}
"""


@tvm.testing.parametrize_targets("c", "llvm")
def test_tensorize_with_a_microkernel_in_c(target):
    A, B = te.placeholder((M, K), name="A"), te.placeholder((N, K), name="B")
    C = topi.nn.dense(A, B)
    s = te.create_schedule(C.op)
    (x, y), (z,) = C.op.axis, C.op.reduce_axis
    yo, yi = s[C].split(y, factor=16)
    zo, zi = s[C].split(z, factor=16)
    s[C].reorder(x, yo, zo, yi, zi)
    s[C].tensorize(yi, matrix_vector_intrinsic(16, 16))
    if target == "c":
        s[C].pragma(yo, "import_c", MICROKERNEL)
    elif shutil.which("clang"):
        s[C].pragma(yo, "import_llvm", tvm.contrib.clang.create_llvm(f'extern "C" {{{MICROKERNEL}}}'))
    else:
        pytest.skip("needs clang")
    check(s, [A, B, C], target)
