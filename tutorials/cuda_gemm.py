"""A float32 matrix product at cuBLAS speed, from public primitives.

Each level of the GPU's memory holds a tile that the level above reads many times: a block keeps panels of A
and B in shared memory, and a thread keeps a tile of C and one column and one row of the panels in registers.

    python tutorials/cuda_gemm.py
"""

import math

import numpy as np

import tensorsched as ts
from tensorsched import te

VECTOR = 4  # Floats in the widest load.


def gemm(rows, columns, depth, warps=(2, 2), lanes=(8, 4), repeats=(2, 4), panel=16):
    """The schedule and arguments of C = A B. Each of the last arguments is a pair for rows and columns."""
    A = te.placeholder((rows, depth), name="A")
    B = te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

    s = te.create_schedule(C.op)
    A_shared, B_shared = (s.cache_read(each, "shared", [C]) for each in (A, B))
    A_local, B_local = (s.cache_read(each, "local", [C]) for each in (A_shared, B_shared))
    C_local = s.cache_write(C, "local")

    # Cut each axis into block, warp, repeat, lane and vector. A thread's repeats lie a whole row of lanes
    # apart, so that the lanes of a warp read neighbouring vectors of shared memory.
    # A ragged last block moves back to end at the edge, so that its loads need no guards.
    pieces = []
    for axis, *factors in zip(C.op.axis, warps, repeats, lanes, strict=True):
        parts = []
        for level in range(4):
            outer, axis = s[C].split(axis, math.prod(factors[level:]) * VECTOR, shift_last=level == 0)
            parts.append(outer)
        pieces.append([*parts, axis])
    block, warp, repeat, lane, vector = zip(*pieces, strict=True)
    s[C].reorder(*block, *repeat, *warp, *lane, *vector)
    thread = s[C].fuse(*warp, *lane)
    thread_x, threads = te.thread_axis("threadIdx.x"), warps[0] * warps[1] * lanes[0] * lanes[1]
    s[C].bind(block[0], te.thread_axis("blockIdx.y"))
    s[C].bind(block[1], te.thread_axis("blockIdx.x"))
    s[C].pragma(block[1], "resident_blocks", 2)  # Leave registers for another block, to run while one waits.
    s[C].bind(repeat[0], te.thread_axis("vthread", name="repeat_i"))
    s[C].bind(repeat[1], te.thread_axis("vthread", name="repeat_j"))
    s[C].bind(thread, thread_x)
    s[C].unroll(vector[0])
    s[C].vectorize(vector[1])

    # For each k, a thread adds the outer product of a column of A and a row of B to its tile.
    s[C_local].compute_at(s[C], thread)
    k_outer, k_inner = s[C_local].split(k, panel)
    s[C_local].reorder(k_outer, k_inner, *C_local.op.axis)
    for axis in (k_inner, *C_local.op.axis):
        s[C_local].unroll(axis)
    for operand, along in ((A_local, 0), (B_local, 1)):
        s[operand].compute_at(s[C_local], k_inner)
        s[operand].vectorize(operand.op.axis[along])

    # A's panel is stored transposed, so that a column is one vector, and padded against bank conflicts.
    s[A_shared].storage_align(A_shared.op.axis[1], 32, VECTOR)
    s[A_shared].transform_layout(lambda i, k: [k, i])
    s[A_shared].reorder(*A_shared.op.axis)

    # All threads fetch the panels together, the next one while they work on this one.
    for operand in (A_shared, B_shared):
        s[operand].compute_at(s[C_local], k_outer)
        outer, inner = s[operand].split(s[operand].fuse(*operand.op.axis), VECTOR)
        outer, fetcher = s[operand].split(outer, threads)
        s[operand].unroll(outer)
        s[operand].bind(fetcher, thread_x)
        s[operand].vectorize(inner)
        s[operand].double_buffer()
    return s, [A, B, C]


def main(size=4096):
    f = ts.build(*gemm(size, size, size), "cuda")
    print(f.imported_modules[0].get_source())

    device = ts.cuda()
    if not device.exist:
        print("That is the kernel. To run it, install the cuda12 or cuda13 extra on a machine with a GPU.")
        return
    a, b = np.random.default_rng(0).standard_normal((2, size, size), dtype="float32")
    arrays = [ts.nd.array(each, device) for each in (a, b, np.empty_like(a))]
    f(*arrays)
    np.testing.assert_allclose(arrays[2].numpy(), a @ b, atol=1e-5 * size)
    seconds = f.time_evaluator(f.entry_name, device, number=10, repeat=3)(*arrays).median
    print(f"{size}³ in {seconds * 1e3:.2f} ms: {2 * size**3 / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
