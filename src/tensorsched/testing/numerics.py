"""Assertions about numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorsched.runtime import ndarray as nd
from tensorsched.runtime.dlpack import is_array


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """NumPy's assertion with an absolute tolerance. Shapes must be equal, unless `desired` is one number."""
    __tracebackhide__ = True
    actual, desired = np.asanyarray(actual), np.asanyarray(desired)
    if desired.ndim and actual.shape != desired.shape:
        raise AssertionError(f"The shape is {actual.shape}, but should be {desired.shape}.")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)


def assert_close(
    x: Any, y: Any, atol: float | None = None, rtol: float | None = None, err_msg: str = ""
) -> None:
    """Triton's assertion, for arrays on any device."""
    __tracebackhide__ = True
    arrays = (nd.from_dlpack(each) if is_array(each) else nd.array(each) for each in (x, y))
    actual, desired = (nd.empty(each.shape, "float64").copyfrom(each).numpy() for each in arrays)
    np.testing.assert_allclose(actual, desired, rtol or 0, 1e-2 if atol is None else atol, err_msg=err_msg)


def check_numerical_grads(
    function: Callable[..., Any],
    input_values: Any,
    grad_values: Any,
    function_value: Any = None,
    delta: float = 1e-3,
    atol: float = 1e-2,
    rtol: float = 0.1,
) -> None:
    """Assert that `grad_values` are the gradients of the scalar `function` at `input_values`.

    Both are lists, or both are dictionaries by parameter name. A gradient may be off by
    `atol * sqrt(size) + rtol * norm`, as a Euclidean distance.
    """
    __tracebackhide__ = True
    by_name = isinstance(input_values, Mapping)
    inputs = dict(input_values if by_name else enumerate(input_values))

    def value_with(changed: Mapping[Any, Any]) -> float:
        values = {**inputs, **changed}
        return np.asarray(function(**values) if by_name else function(*values.values())).item()

    centre = value_with({}) if function_value is None else np.asarray(function_value).item()

    def slope(key: Any, index: tuple[int, ...], step: float) -> float:
        moved = np.array(inputs[key])
        moved[index] += step
        return (value_with({key: moved}) - centre) / step

    for key, given in grad_values.items() if by_name else enumerate(grad_values):
        claimed, shape = np.asarray(given, "float64"), np.shape(inputs[key])
        if claimed.shape != shape:
            raise AssertionError(
                f"The gradient for input {key!r} has the shape {claimed.shape}, not {shape}."
            )
        measured = np.zeros(shape)
        for index in np.ndindex(shape):
            right, left = slope(key, index, delta), slope(key, index, -delta)
            # At a kink, such as relu's, any slope between those of the two sides is right.
            measured[index] = np.clip(claimed[index], min(left, right), max(left, right))
        distance, norm = np.linalg.norm(measured - claimed), np.linalg.norm(measured)
        if not (np.isfinite(distance) and distance <= atol * np.sqrt(claimed.size) + rtol * norm):
            raise AssertionError(
                f"The gradient for input {key!r} is {distance:.3g} away from the numerical one.\n"
                f"Given:\n{claimed}\nNumerical:\n{measured}"
            )
