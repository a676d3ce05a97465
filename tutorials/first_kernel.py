"""State the maths, choose the loops, build, and call: a softmax over rows of any length.

python tutorials/first_kernel.py
"""

import numpy as np

import tensorsched as ts
from tensorsched import te

LANES = 64


def softmax(rows, columns):
    """What is computed. Nothing here says in which order, or where the steps are stored."""
    X = te.placeholder((rows, columns), name="X")
    k, r = te.reduce_axis((0, columns), name="k"), te.reduce_axis((0, columns), name="r")
    peak = te.compute((rows,), lambda i: te.max(X[i, k], axis=k), name="peak")
    power = te.compute((rows, columns), lambda i, j: te.exp(X[i, j] - peak[i]), name="power")
    total = te.compute((rows,), lambda i: te.sum(power[i, r], axis=r), name="total")
    Y = te.compute((rows, columns), lambda i, j: power[i, j] * (1 / total[i]), name="Y")
    return X, peak, power, total, Y


def schedule(peak, power, total, Y):
    """How it is computed. No choice here can change the answer, beyond the rounding of the sum."""
    s = te.create_schedule(Y.op)
    row = Y.op.axis[0]
    s[Y].parallel(row)
    for stage in (power, Y):
        s[stage].vectorize(s[stage].split(stage.op.axis[1], LANES)[1])
    for stage in (peak, total):
        # Each lane reduces its own share of the row, and the lanes are combined at the end.
        _, lane = s[stage].split(stage.op.reduce_axis[0], LANES)
        partial = s.rfactor(stage, lane, factor_axis=1)
        s[partial].reorder(*s[partial].op.reduce_axis, partial.op.axis[1])
        s[partial].vectorize(partial.op.axis[1])
        s[partial].compute_at(s[Y], row)
    for stage in (peak, power, total):
        s[stage].compute_at(s[Y], row)  # One row at a time, so it stays in the cache.
    return s


def main():
    X, *steps, Y = softmax(te.var("rows"), te.var("columns"))
    s = schedule(*steps, Y)
    print(s.as_python())
    print(ts.lower(s, [X, Y], simple_mode=True))

    f = ts.build(s, [X, Y], "llvm")
    x = np.random.default_rng(0).standard_normal((100, 1000), dtype="float32")
    y = np.empty_like(x)
    f(x, y)  # The sizes come from the arrays, which are not copied.
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-5)

    ts.testing.check(s, [X, Y], "llvm", sizes={"rows": 3, "columns": 67})  # Against the definition itself.
    try:
        f(x, y[:50])
    except ts.TVMError as error:
        print(f"A wrong call is refused: {error}")


if __name__ == "__main__":
    main()
