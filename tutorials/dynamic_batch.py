"""A typed tensor kernel: a small classifier that is compiled once and serves every batch size.

Its parameters are whole tensors, so it has no grid, pointers or masks. `autoschedule` chooses its loops.

    python tutorials/dynamic_batch.py
"""

import numpy as np

import tensorsched as ts
import tensorsched.language as tl

Batch = tl.Tensor([tl.DYNAMIC, tl.STATIC], tl.float32)  # Any number of rows. A new width compiles again.
Fixed = tl.Tensor([], tl.float32)  # Every extent is STATIC.
PIECE = 32


@ts.jit
def classify(x: Batch, first: Fixed, second: Fixed, chances: Batch):
    # Operations need constant shapes, so the batch is walked in pieces. Each iteration writes rows of its
    # own, which lets them run in parallel.
    for start in tl.loop(0, x.shape[0], PIECE):
        piece = tl.view(x, [PIECE, x.shape[1]], [start, 0])  # Rows past the end of x are padding.
        scores = tl.relu(piece @ first) @ second
        tl.assemble(tl.softmax(scores, 1), [start, 0], chances)  # Padding is not written.


@ts.jit
def average(chances: Batch, out: Fixed):
    # Every iteration updates `total`, so this loop runs in order. The update must be in place.
    total = tl.zeros(out.shape)
    for start in tl.loop(0, chances.shape[0], PIECE):
        total += tl.sum(chances[start : start + PIECE], 0)  # A slice is a view. Padding is not summed.
    out[:] = total / chances.shape[0]


def main():
    random = np.random.default_rng(0)
    first, second = (random.standard_normal(shape, dtype="float32") / 4 for shape in ((20, 48), (48, 10)))

    modules = set()
    for batch in (1, 64, 1000):
        x = random.standard_normal((batch, 20), dtype="float32")
        chances, usual = np.empty((batch, 10), "float32"), np.empty(10, "float32")
        modules.add(classify(x, first, second, chances))  # A call returns the module that it ran.
        average(chances, usual)

        powers = np.exp(np.maximum(x @ first, 0) @ second)
        np.testing.assert_allclose(chances, powers / powers.sum(axis=1, keepdims=True), rtol=1e-4)
        np.testing.assert_allclose(usual, chances.mean(axis=0), rtol=1e-4)
        print(f"A batch of {batch:4} favours class {usual.argmax()}.")
    assert len(modules) == 1

    try:
        classify(x.astype("float64"), first, second, chances)
    except ts.TVMError as error:
        print(f"A wrong call is refused: {error}")


if __name__ == "__main__":
    main()
