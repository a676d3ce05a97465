"""A float32 matrix product at the speed of a vendor's BLAS, from public primitives.

The work happens in a tile of C that lives in vector registers. For each k it takes one row of a panel of B
and one element from each of a few rows of A. The panel is first packed into one run of memory, which then
stays in the core's cache while all of A passes by.

    python tutorials/cpu_gemm.py
"""

import time

import numpy as np

import tensorsched as ts
from tensorsched import te


def gemm(rows, columns, depth, target="llvm"):
    """The schedule and arguments of C = A B."""
    A = te.placeholder((rows, depth), name="A")
    B = te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

    # The tile takes three quarters of the registers. The rest hold a row of B and an element of A.
    cpu = ts.auto.cpu_of(target)
    tile_rows, tile_columns = 6, cpu.registers // 8 * cpu.vector_bytes // 4

    s = te.create_schedule(C.op)
    panel = s.cache_read(B, "global", [C])
    tile = s.cache_write(C, "local")

    j_outer, i_outer, j_inner, i_inner = s[C].tile(*reversed(C.op.axis), tile_columns, tile_rows)
    s[C].reorder(i_inner, j_inner)
    s[C].parallel(j_outer)
    s[C].unroll(i_inner)
    s[C].vectorize(j_inner)

    s[tile].compute_at(s[C], i_outer)
    i, j = tile.op.axis
    s[tile].reorder(k, i, j)
    s[tile].unroll(i)
    s[tile].vectorize(j)

    s[panel].compute_at(s[C], j_outer)
    s[panel].vectorize(panel.op.axis[1])
    return s, [A, B, C]


def best_seconds(function, repeats=20):
    time.sleep(0.2)  # Lets the other library's threads stop spinning.
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def main(size=1024):
    s, args = gemm(size, size, size)
    print(ts.lower(s, args, simple_mode=True))
    f = ts.build(s, args)

    a, b = np.random.default_rng(0).standard_normal((2, size, size), dtype="float32")
    c, expected = np.empty_like(a), np.empty_like(a)
    for name, call in (("tensorsched", lambda: f(a, b, c)), ("NumPy", lambda: np.matmul(a, b, expected))):
        seconds = best_seconds(call)
        print(f"{name:12} {seconds * 1e3:6.2f} ms  {2 * size**3 / seconds / 1e9:5.0f} GFLOP/s")
    np.testing.assert_allclose(c, expected, atol=1e-6 * size)


if __name__ == "__main__":
    main()
