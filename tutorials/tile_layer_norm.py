"""Layer normalisation and its backward pass, in which programs add to shared results with atomics.

With z = (x - mean(x)) / deviation(x) along each row, the layer gives y = z * gain + bias. Given dy, the
gradient of a loss by y, and with dz = dy * gain:

    dx    = (dz - mean(dz) - z * mean(dz * z)) / deviation(x)    along each row
    dgain = sum(dy * z), dbias = sum(dy)                         down each column

    python tutorials/tile_layer_norm.py
"""

import numpy as np

import tensorsched as ts
import tensorsched.language as tl

EPSILON = tl.constexpr(1e-5)  # A kernel reads a global number only if it is marked as a constant.
ROWS_PER_PROGRAM = tl.constexpr(16)

# Works out BLOCK at each launch, so that one tile holds a whole row.
whole_rows = ts.heuristics({"BLOCK": lambda arguments: ts.next_power_of_2(arguments["width"])})


@ts.jit
def standardised(places, inside, width):
    """z and 1 / deviation for a row. The backward pass works them out again, as it must read x anyway."""
    x = tl.load(places, inside)
    centred = tl.where(inside, x - tl.sum(x) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + EPSILON)
    return centred * scale, scale


@whole_rows
@ts.jit
def forward(x, gain, bias, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < width, tl.program_id(0) * width + columns
    z, _ = standardised(x + offsets, inside, width)
    tl.store(y + offsets, z * tl.load(gain + columns, inside) + tl.load(bias + columns, inside), inside)


@whole_rows
@ts.jit
def backward(x, gain, dy, dx, dgain, dbias, rows, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    gains = tl.load(gain + columns, inside)  # A masked load gives 0, which adds nothing to the sums below.
    own_dgain, own_dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)

    first = tl.program_id(0) * ROWS_PER_PROGRAM
    for row in range(first, min(first + ROWS_PER_PROGRAM, rows)):
        offsets = row * width + columns
        z, scale = standardised(x + offsets, inside, width)
        slope = tl.load(dy + offsets, inside)
        dz = slope * gains
        tl.store(dx + offsets, (dz - (tl.sum(dz) + z * tl.sum(dz * z)) / width) * scale, inside)
        own_dgain += slope * z
        own_dbias += slope

    # Programs run at the same time and in any order, so the last bits of these sums vary from run to run.
    tl.atomic_add(dgain + columns, own_dgain, inside, sem="relaxed")
    tl.atomic_add(dbias + columns, own_dbias, inside, sem="relaxed")


def in_numpy(x, gain, bias):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / np.sqrt(centred.var(axis=1, keepdims=True) + EPSILON.value) * gain + bias


def main():
    rows, width, random = 100, 300, np.random.default_rng(0)
    x, dy = random.standard_normal((2, rows, width), dtype="float32")
    gain, bias = random.standard_normal((2, width), dtype="float32")

    y = np.empty_like(x)
    forward[(rows,)](x, gain, bias, y, width)
    np.testing.assert_allclose(y, in_numpy(x, gain, bias), rtol=1e-4, atol=1e-5)

    dx, dgain, dbias = np.empty_like(x), np.zeros_like(gain), np.zeros_like(bias)
    backward[(ts.cdiv(rows, ROWS_PER_PROGRAM.value),)](x, gain, dy, dx, dgain, dbias, rows, width)

    # Each gradient must predict how the loss sum(y * dy) changes after a small step in a random direction.
    inputs = {"x": x.astype("float64"), "gain": gain.astype("float64"), "bias": bias.astype("float64")}
    for (name, value), gradient in zip(inputs.items(), (dx, dgain, dbias), strict=True):
        step = 1e-6 * random.standard_normal(value.shape)
        change = in_numpy(**{**inputs, name: value + step}) - in_numpy(**inputs)
        predicted, found = (gradient * step).sum(), (change * dy).sum()
        print(f"d{name:4} predicts {predicted:+.4e}, and the loss changes by {found:+.4e}")
        np.testing.assert_allclose(predicted, found, rtol=1e-3)


if __name__ == "__main__":
    main()
