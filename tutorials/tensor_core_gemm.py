"""A float16 matrix product with a bias on tensor cores, scheduled by hand.

The schedule says only which tile a block owns, and how far ahead it loads. `te.gemm_block` stands for the
product of two tiles, and the compiler supplies its threads, shared memory, copies and instructions.

    python tutorials/tensor_core_gemm.py
"""

import numpy as np

import tensorsched as ts
from tensorsched import te


def gemm(rows, columns, depth, tile=(128, 256, 64), warps=8, stages=4, band=8):
    """The schedule and arguments of Y = A B + bias. `tile` gives rows, columns and depth."""
    A = te.placeholder((rows, depth), "float16", name="A")
    B = te.placeholder((depth, columns), "float16", name="B")
    bias = te.placeholder((columns,), "float16", name="bias")
    k = te.reduce_axis((0, depth), name="k")

    # The casts ask for products and sums in float32. The operands still reach the tensor cores as float16.
    def product(i, j):
        return te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), axis=k)

    C = te.compute((rows, columns), product, name="C")
    Y = te.compute((rows, columns), lambda i, j: (C[i, j] + bias[j]).astype("float16"), name="Y")

    # A block owns one tile of Y. Tiles are numbered down a band of rows before they go across, so that those
    # which run at the same time find each other's operands in the cache. No axis is bound to threads.
    s = te.create_schedule(Y.op)
    down, across, i, j = s[Y].tile(*Y.op.axis, *tile[:2])
    bands, within = s[Y].split(down, min(band, ts.cdiv(rows, tile[0])))
    s[Y].reorder(bands, across, within, i, j)
    block = s[Y].fuse(bands, across, within)
    s[Y].bind(block, te.thread_axis("blockIdx.x"))

    # The block's sums stay in registers, where Y adds the bias and rounds them: C is never stored.
    s[C].compute_at(s[Y], block)
    step, k_inner = s[C].split(k, tile[2])
    s[C].reorder(step, *C.op.axis, k_inner)
    s[C].tensorize(C.op.axis[0], te.gemm_block(warps=warps))

    # Shared memory holds the operands of several steps, which other warps load while these ones multiply.
    # These tiles suit Hopper. A GPU with less shared memory holds fewer steps.
    s[C].pipeline(step, stages)

    # The tile's part of the bias is loaded ahead too.
    bias_shared = s.cache_read(bias, "shared", [Y])
    s[bias_shared].compute_at(s[Y], block)
    return s, [A, B, bias, Y]


def main(size=4096):
    f = ts.build(*gemm(size, size, size), "cuda")
    print(f.imported_modules[0].get_source())

    device = ts.cuda()
    if not device.exist:
        print("That is the kernel. To run it, install the cuda12 or cuda13 extra on a machine with a GPU.")
        return
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, size, size)).astype("float16")
    bias = random.standard_normal(size).astype("float16")
    arrays = [ts.nd.array(each, device) for each in (a, b, bias, np.empty_like(a))]
    f(*arrays)
    expected = a.astype("float32") @ b.astype("float32") + bias
    np.testing.assert_allclose(arrays[3].numpy(), expected, rtol=1e-3, atol=1e-5 * size)
    seconds = f.time_evaluator(f.entry_name, device, number=10, repeat=3)(*arrays).median
    print(f"{size}³ in {seconds * 1e3:.2f} ms: {2 * size**3 / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
