"""Hand-written GPU schedules of the kinds that courses and books teach."""

import pytest

import tensorsched as tvm
from tensorsched import te, topi
from tensorsched.testing import check

pytestmark = tvm.testing.parametrize_targets("cuda", "opencl")


def test_batched_convolution_with_virtual_threads(target):
    batch, channels, filters, size = 32, 8, 32, 4
    A = te.placeholder((size, size, channels, batch), name="A")
    W = te.placeholder((3, 3, channels, filters), name="W")
    B = topi.nn.conv2d_hwcn(A, W, 1, 1, 1)
    padded = B.op.input_tensors[0]
    s = te.create_schedule(B.op)
    s[padded].compute_inline()
    AA, WW = s.cache_read(padded, "shared", [B]), s.cache_read(W, "shared", [B])
    AL, WL = s.cache_read(AA, "local", [B]), s.cache_read(WW, "local", [B])
    BL = s.cache_write(B, "local")
    threads, tile, vthread = 4, 4, 2
    thread_x, thread_y = (te.thread_axis((0, threads), f"threadIdx.{each}") for each in "xy")
    h, w, f, n = s[B].op.axis
    bz = s[B].fuse(h, w)
    (by, f), (bx, n) = (s[B].split(axis, factor=tile * threads) for axis in (f, n))
    for axis, tag in ((bz, "z"), (by, "y"), (bx, "x")):
        s[B].bind(axis, te.thread_axis(f"blockIdx.{tag}"))
    (vy, f), (vx, n) = (s[B].split(axis, nparts=vthread) for axis in (f, n))
    (ty, f), (tx, n) = (s[B].split(axis, nparts=threads) for axis in (f, n))
    s[B].reorder(bz, by, bx, vy, vx, ty, tx, f, n)
    s[B].bind(vy, te.thread_axis((0, vthread), "vthread", name="vy"))
    s[B].bind(vx, te.thread_axis((0, vthread), "vthread", name="vx"))
    s[B].bind(ty, thread_y)
    s[B].bind(tx, thread_x)
    s[BL].compute_at(s[B], tx)
    rc, ry, rx = s[BL].op.reduce_axis
    rco, rci = s[BL].split(rc, factor=4)
    s[BL].reorder(rco, ry, rx, rci, *s[BL].op.axis[2:])
    for shared, local in ((AA, AL), (WW, WL)):
        s[shared].compute_at(s[BL], rx)
        s[local].compute_at(s[BL], rci)
        y, x, c, last = s[shared].op.axis
        (ty, c), (tx, last) = (s[shared].split(axis, nparts=threads) for axis in (c, last))
        _, last = s[shared].split(last, factor=4)
        s[shared].reorder(ty, tx, y, x, c, last)
        s[shared].bind(ty, thread_y)
        s[shared].bind(tx, thread_x)
        s[shared].vectorize(last)
    check(s, [A, W, B], target)


def split_into(stage, axis, factors):
    inner = []
    for factor in reversed(factors):
        axis, part = stage.split(axis, factor)
        inner.append(part)
    return axis, *reversed(inner)


def bind_all(stage, axes, tags):
    for axis, tag in zip(axes, tags.split(), strict=True):
        stage.bind(axis, te.thread_axis(tag))


@pytest.mark.parametrize(
    "size",
    [
        64,
        50,
    ],
)
def test_matmul_with_shared_and_local_tiles(target, size):
    A, B = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    C = topi.matmul(A, B)
    s = te.create_schedule(C.op)
    shared = [s.cache_read(tensor, "shared", [C]) for tensor in (A, B)]
    local = [s.cache_read(tensor, "local", [C]) for tensor in shared]
    total = s.cache_write(C, "local")
    xb, xo, xi = split_into(s[C], s[C].op.axis[0], (4, 8))
    yb, yo, yi = split_into(s[C], s[C].op.axis[1], (4, 4))
    s[C].reorder(xb, yb, xo, yo, xi, yi)
    bind_all(s[C], (yb, xb, yo, xo), "blockIdx.x blockIdx.y threadIdx.x threadIdx.y")
    s[total].compute_at(s[C], yo)
    ko, ki = s[total].split(s[total].op.reduce_axis[0], 8)
    s[total].reorder(ko, ki, *s[total].op.axis)
    for tile, registers in zip(shared, local, strict=True):
        s[tile].compute_at(s[total], ko)
        s[registers].compute_at(s[total], ki)
        (yo, yi), (xo, xi) = (s[tile].split(axis, nparts=4) for axis in s[tile].op.axis)
        s[tile].reorder(yo, xo, yi, xi)
        bind_all(s[tile], (yo, xo), "threadIdx.y threadIdx.x")
        s[tile].double_buffer()
    s[shared[0]].storage_align(s[shared[0]].op.axis[0], 8, 1)
    with tvm.transform.PassContext(config={"tir.UnrollLoop": {"auto_max_step": 16, "explicit_unroll": True}}):
        check(s, [A, B, C], target)


def test_convolution_with_fused_cooperative_fetching(target):
    X, W = te.placeholder((1, 4, 12, 12), name="X"), te.placeholder((8, 4, 3, 3), name="W")
    conv = topi.nn.conv2d_nchw(X, W, 1, 1, 1)
    Y = topi.nn.relu(conv)
    padded = conv.op.input_tensors[0]
    s = te.create_schedule(Y.op)
    s[padded].compute_inline()
    s[conv].set_scope("local")
    tiles = [s.cache_read(tensor, "shared", [conv]) for tensor in (padded, W)]
    n, *image = s[Y].op.axis
    parts = [
        split_into(s[Y], axis, f) for axis, f in zip(image, ((2, 2, 1), (1, 2, 2), (2, 3, 1)), strict=True)
    ]
    blocks, virtual, threads, inner = zip(*parts, strict=True)
    s[Y].reorder(n, *blocks, *virtual, *threads, *inner)
    bind_all(s[Y], blocks, "blockIdx.z blockIdx.y blockIdx.x")
    bind_all(s[Y], virtual, "vthread vthread vthread")
    bind_all(s[Y], threads, "threadIdx.z threadIdx.y threadIdx.x")
    s[Y].pragma(n, "auto_unroll_max_step", 64)
    s[conv].compute_at(s[Y], threads[-1])
    rc, ry, rx = s[conv].op.reduce_axis
    rco, rci = s[conv].split(rc, 2)
    s[conv].reorder(rco, rci, ry, rx, *s[conv].op.axis)
    for tile in tiles:
        s[tile].compute_at(s[conv], rco)
        rest = s[tile].fuse(*s[tile].op.axis)
        for count, tag in zip((2, 2, 3), "zyx", strict=True):
            part, rest = s[tile].split(rest, nparts=count)
            s[tile].bind(part, te.thread_axis(f"threadIdx.{tag}"))
    check(s, [X, W, Y], target)


def test_operators_fuse_under_a_library_schedule(target):
    a, b = te.placeholder((20, 10, 10), name="a"), te.placeholder((10, 10), name="b")
    total = topi.sum(topi.elemwise_sum([a + b, a * b]) / 2.0)
    with tvm.target.Target(target):
        s = topi.cuda.schedule_reduce(total)
        assert tvm.tir.analysis.verify_gpu_code(tvm.lower(s, [a, b, total])["main"], {"max_kernels": 1})
    check(s, [a, b, total], target)
