"""A matrix product in tiles, with a fused last step, and with tile sizes that are chosen by timing.

python tutorials/tile_matmul.py
"""

import numpy as np

import tensorsched as ts
import tensorsched.language as tl


@ts.jit
def load_tile(matrix, strides, rows, columns, height, width):
    """A jit function that a kernel calls is compiled in place. Elements outside the matrix are read as 0."""
    places = matrix + rows[:, None] * strides[0] + columns[None, :] * strides[1]
    return tl.load(places, mask=(rows[:, None] < height) & (columns[None, :] < width), other=0.0)


@ts.jit
def relu(x):
    return tl.maximum(x, 0.0)


# The first launch with new values of m, n and k times each configuration. Later ones reuse the best.
@ts.autotune(
    configs=[
        ts.Config({"ROWS": 32, "COLUMNS": 64, "DEPTH": 32}),
        ts.Config({"ROWS": 64, "COLUMNS": 128, "DEPTH": 16}, num_warps=8),
    ],
    key=["m", "n", "k"],
)
@ts.jit
def product(
    a,
    b,
    c,
    m,
    n,
    k,
    a_strides,
    b_strides,
    FINISH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Each program owns one tile of c, and walks along the axis that is summed.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        terms = start + tl.arange(0, DEPTH)
        left = load_tile(a, a_strides, rows, terms, m, k)
        right = load_tile(b, b_strides, terms, columns, k, n)
        total = tl.dot(left, right, total)

    if FINISH is not None:  # A branch on a constant is settled when the kernel is compiled.
        total = FINISH(total)
    tl.store(c + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


def matmul(a, b, finish=None):
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), a.dtype)
    strides = [tuple(step // x.itemsize for step in x.strides) for x in (a, b)]  # NumPy counts them in bytes.

    def grid(arguments):
        """The grid depends on the configuration, so it is a function of the arguments by name."""
        return ts.cdiv(m, arguments["ROWS"]), ts.cdiv(n, arguments["COLUMNS"])

    product[grid](a, b, c, m, n, k, *strides, FINISH=finish)
    return c


def main(size=500):
    random = np.random.default_rng(0)
    a = random.standard_normal((size + 3, size - 7), dtype="float32")  # No tile divides these evenly.
    b = random.standard_normal((size - 7, size + 1), dtype="float32")

    np.testing.assert_allclose(matmul(a, b), a @ b, rtol=1e-4, atol=1e-3)
    for config, milliseconds in product.configs_timings.items():
        print(f"{milliseconds:7.3f} ms  {config}")
    print(f"The best is {product.best_config}.")

    np.testing.assert_allclose(matmul(a, b, relu), np.maximum(a @ b, 0), rtol=1e-4, atol=1e-3)


if __name__ == "__main__":
    main()
