"""A first tile kernel: a softmax over rows of any length, compiled and then interpreted.

A launch runs the function once for each point of a grid. Each run is a *program*, and its values are *tiles*:
small arrays whose extents are constant powers of two.

    python tutorials/tile_softmax.py
"""

import numpy as np

import tensorsched as ts
import tensorsched.language as tl


@ts.jit
def softmax_rows(x, y, width, x_stride, BLOCK: tl.constexpr):
    # An array arrives as a pointer to its first element. This program moves both pointers to its own row.
    row = tl.program_id(0)
    x += row * x_stride
    y += row * width

    # The first pass keeps the greatest value so far, and the sum of exponentials relative to it.
    peak, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # The last tile may pass the end of the row. The mask keeps those elements from being read.
        values = tl.load(x + columns, mask=columns < width, other=-float("inf"))
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher

    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns, mask=columns < width)
        tl.store(y + columns, tl.exp(values - peak) / total, mask=columns < width)


def softmax(x, kernel=softmax_rows):
    """`x` is a matrix whose rows are contiguous. The kernel is compiled for each value of BLOCK."""
    (rows, width), y = x.shape, np.empty(x.shape, x.dtype)
    kernel[(rows,)](x, y, width, x.strides[0] // x.itemsize, BLOCK=min(ts.next_power_of_2(width), 1024))
    return y


def main():
    x = np.random.default_rng(0).standard_normal((50, 2500), dtype="float32")
    for part in (x, x[:, :77]):
        powers = np.exp(part)
        np.testing.assert_allclose(softmax(part), powers / powers.sum(axis=1, keepdims=True), rtol=1e-5)

    # A launch returns the compiled kernel, and `warmup` gives it with no launch.
    print(softmax_rows.warmup(x, x, 2500, 2500, BLOCK=1024).asm["tir"])

    # Compiled code trusts its pointers. The interpreter runs the same function in NumPy, and checks them.
    interpreted = ts.jit(softmax_rows.fn, interpret=True)
    np.testing.assert_allclose(softmax(x[:2], interpreted), softmax(x[:2]), rtol=1e-5)
    try:
        interpreted[(3,)](x[:2], np.empty_like(x), 2500, 2500, BLOCK=1024)
    except ts.TVMError as error:
        print(f"A grid with one row too many is caught: {error}")


if __name__ == "__main__":
    main()
