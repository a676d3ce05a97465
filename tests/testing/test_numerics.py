import numpy as np
import pytest

from tensorsched.testing import assert_allclose, check_numerical_grads


def test_assert_allclose_has_an_absolute_tolerance():
    assert_allclose([5e-8, 1], [0, 1])
    assert_allclose([2, 2], 2)
    with pytest.raises(AssertionError):
        assert_allclose([5e-7], [0])


def test_assert_allclose_compares_shapes():
    with pytest.raises(AssertionError, match=r"\(2, 1\), but should be \(2,\)"):
        assert_allclose([[1], [1]], [1, 1])


def test_gradients_by_position_and_by_name():
    x, y = np.random.default_rng(0).normal(size=(2, 3, 2))
    function = lambda x, y: np.sum(x * x * y)
    check_numerical_grads(function, [x, y], [2 * x * y, x * x])
    check_numerical_grads(function, {"x": x, "y": y}, {"y": x * x})
    for wrong in (x * y, np.full_like(x, np.nan), np.zeros(6)):
        with pytest.raises(AssertionError, match="gradient for input 'x'"):
            check_numerical_grads(function, {"x": x, "y": y}, {"x": wrong})


def test_either_slope_is_right_at_a_kink():
    relu = lambda x: np.maximum(x, 0).sum()
    for slope in (0, 1):
        check_numerical_grads(relu, [np.zeros(1)], [[slope]])
    with pytest.raises(AssertionError):
        check_numerical_grads(relu, [np.zeros(1)], [[2]])
