"""The common kinds of kernel, at sizes that no tile divides, against NumPy on every back end."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te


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
