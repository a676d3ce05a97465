"""What measurements say about candidates that have not been measured: a Gaussian process.

Its values are the logarithms of how much slower candidates are than the cost models expect.
"""

from __future__ import annotations

import numpy as np

_SPREAD, _BIAS, _NOISE = 0.15, 0.1, 0.025  # The deviations of one candidate, of all alike, and of a timing.
_REACH = 5  # Doublings of a setting's numbers, over which likeness falls by a factor of e.


def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    distance = np.zeros((len(a), len(b)))
    for x, y in zip(a.T, b.T, strict=True):
        distance += np.abs(x[:, None] - y)
    return _SPREAD**2 * np.exp(-distance / _REACH) + _BIAS**2


def predict(
    measured: np.ndarray, values: np.ndarray, pending: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation at each row of `wanted`.

    Points that are `pending` have no values yet, but what lies near them will soon be known.
    """
    points, count = np.concatenate([measured, pending]), len(measured)
    among = _covariance(points, points) + _NOISE**2 * np.eye(len(points))
    between = _covariance(points, wanted)
    mean = np.linalg.solve(among[:count, :count], values) @ between[:count]
    explained = np.sum(between * np.linalg.solve(among, between), axis=0)
    return mean, np.sqrt(np.maximum(_SPREAD**2 + _BIAS**2 - explained, 0))
