"""The common kinds of kernel, at sizes that no tile divides, against NumPy on every back end."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir


def gemm():
    A, B = te.placeholder((37, 29), name="A"), te.placeholder((29, 53), name="B")
    k = te.reduce_axis((0, 29), name="k")
    C = te.compute((37, 53), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    return [A, B, C], np.matmul


def stencil():
    A = te.placeholder((39, 55), name="A")
    B = te.compute((39, 53), lambda i, j: A[i, j] + A[i, j + 1] + A[i, j + 2], name="B")
    C = te.compute((37, 53), lambda i, j: B[i, j] + B[i + 1, j] + B[i + 2, j], name="C")
    return [A, C], lambda a: np.lib.stride_tricks.sliding_window_view(a, (3, 3)).sum(axis=(2, 3))


def reduction():
    A, k = te.placeholder((37, 1009), name="A"), te.reduce_axis((0, 1009), name="k")
    return [A, te.compute((37,), lambda i: te.sum(A[i, k], axis=k), name="B")], lambda a: a.sum(axis=1)


def by_hand(args, target):
    """Tiles of the output, each with its own part of any intermediate."""
    result = args[-1]
    s = te.create_schedule(result.op)
    outer, inner = zip(*(s[result].split(axis, 8) for axis in result.op.axis), strict=True)
    s[result].reorder(*outer, *result.op.reduce_axis, *inner)
    tile = s[result].fuse(*outer)
    if ts.target.Target(target).is_gpu:
        s[result].bind(tile, te.thread_axis("blockIdx.x"))
        s[result].bind(inner[-1], te.thread_axis("threadIdx.x"))
    else:
        s[result].parallel(tile)
        s[result].vectorize(inner[-1])
    for tensor in result.op.input_tensors:
        if isinstance(tensor.op, te.ComputeOp):
            s[tensor].compute_at(s[result], tile)
    return s


@pytest.mark.parametrize("target", ["llvm", "c", "opencl", "cuda"])
@pytest.mark.parametrize("schedule", [by_hand, ts.autoschedule])
@pytest.mark.parametrize("definition", [gemm, stencil, reduction])
def test_matches_numpy(definition, schedule, target):
    args, expected = definition()
    f, device = ts.build(schedule(args, target), args, target), ts.device(target)
    if not ts.testing.device_enabled(target):
        pytest.skip(f"compiled, but there is no {target} device to run it")
    # Small whole numbers add up exactly in any order.
    random = np.random.default_rng(0)
    *inputs, junk = (random.integers(-9, 9, list(map(int, each.shape))).astype("float32") for each in args)
    arrays = [ts.nd.array(each, device) for each in (*inputs, junk)]
    f(*arrays)
    np.testing.assert_array_equal(arrays[-1].numpy(), expected(*inputs))


@ts.testing.parametrize_targets("llvm", "c", "opencl", "cuda")
def test_division_by_an_argument(target, dev):
    """A GPU multiplies by a reciprocal instead."""
    edges = [0, 1, 2, 3, 7, 641, 2**16, 2**30 + 1, 2**31 - 2, 2**31 - 1]
    edges = np.array([*edges, *(-x for x in edges), -(2**31)], "int32")
    a = np.concatenate([edges, np.random.default_rng(0).integers(-(2**31), 2**31, 43, "int32")])
    A, d = te.placeholder((64,), "int32", "A"), te.var("d")
    kinds = [tir.floordiv, tir.floormod, tir.truncdiv, tir.truncmod, lambda x, y: x // (y * 3 + 1)]
    outputs = te.compute((64,), lambda i: [kind(A[i], d) for kind in kinds], name="B")
    s = te.create_schedule(outputs[0].op)
    if target in ("opencl", "cuda"):
        s[outputs[0]].bind(outputs[0].op.axis[0], te.thread_axis("threadIdx.x"))
    f = ts.build(s, [A, d, *outputs], target)
    assert all("/" not in kernels.get_source() for kernels in f.imported_modules)
    arrays = [ts.nd.empty((64,), "int32", dev) for _ in kinds]
    for b in edges:
        f(ts.nd.array(a, dev), b, *arrays)
        with np.errstate(all="ignore"):
            wanted = [a // b, a % b, (a - np.fmod(a, b)) // b, np.fmod(a, b), a // (b * 3 + 1)]
        np.testing.assert_array_equal([each.numpy() for each in arrays], wanted)
