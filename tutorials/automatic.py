"""A fused kernel that no library has, scheduled automatically: the nearest of many centres for each point.

The definition states all distances between points and centres, and then their least. `autoschedule` never
stores the distances: each stays in a register until it has been compared.

    python tutorials/automatic.py
"""

import time

import numpy as np

import tensorsched as ts
from tensorsched import te, topi


def nearest_centre(count, centres, width):
    X = te.placeholder((count, width), name="X")
    C = te.placeholder((centres, width), name="C")
    d = te.reduce_axis((0, width), name="d")

    def distance(i, j):
        difference = X[i, d] - C[j, d]
        return te.sum(difference * difference, axis=d)

    return [X, C, topi.argmin(te.compute((count, centres), distance, name="distance"), axis=1)]


def in_numpy(x, c):
    """NumPy's fastest way, which leaves most of the work to its matrix product."""
    return ((c * c).sum(axis=1) - 2 * (x @ c.T)).argmin(axis=1)


def main(size=65536):
    args = nearest_centre(size, 256, 16)
    s = ts.autoschedule(args, "llvm")
    print(s.as_python())
    f = ts.build(s, args, "llvm")

    # Small whole numbers make both ways exact, so that they break ties alike.
    random = np.random.default_rng(0)
    x, c = (random.integers(-9, 10, (count, 16)).astype("float32") for count in (size, 256))
    nearest = np.empty(size, "int32")
    for name, call in (("tensorsched", lambda: f(x, c, nearest)), ("NumPy", lambda: in_numpy(x, c))):
        times = []
        for _ in range(10):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(f"{name:12} {min(times) * 1e3:6.2f} ms")
    np.testing.assert_array_equal(nearest, in_numpy(x, c))


if __name__ == "__main__":
    main()
