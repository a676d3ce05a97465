"""Activations."""

from __future__ import annotations

from typing import Any

from tensorsched import te, tir
from tensorsched.te.tensor import Tensor
from tensorsched.tir.operators import cast
from tensorsched.topi import tag
from tensorsched.topi.broadcast import apply
from tensorsched.topi.reduction import reduce
from tensorsched.topi.utils import axis_number, define, differ, misfit, replaced


def relu(x: Tensor) -> Tensor:
    return apply(lambda value: te.max(value, tir.const(0, x.dtype)), "relu", x)


def _leak(value: Any, slope: Any) -> Any:
    return tir.Select(value > tir.const(0, value.dtype), value, value * cast(slope, value.dtype))


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return apply(lambda value: _leak(value, alpha), "leaky_relu", x)


def prelu(x: Tensor, slope: Tensor, axis: int = 1) -> Tensor:
    """`leaky_relu` with a slope for each index of `axis`."""
    axis = axis_number(axis, x.ndim, "prelu")
    if differ(slope.shape, [x.shape[axis]]):
        raise misfit("prelu", f"one slope for each index of axis {axis}", x, slope)
    return define(x.shape, lambda *i: _leak(x(*i), slope[i[axis]]), "T_prelu", tag.BROADCAST)


def _exponentials(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The peak of each row, the exponentials less that peak so that none overflows, and their sum."""
    peak = reduce(x, axis, False, te.max, "T_softmax_maxelem", "")
    powers = define(x.shape, lambda *i: te.exp(x(*i) - peak(*replaced(i, axis))), "T_softmax_exp", "")
    return peak, powers, reduce(powers, axis, False, te.sum, "T_softmax_expsum", "")


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    axis = axis_number(axis, x.ndim, "softmax")
    _, powers, total = _exponentials(x, axis)
    return define(
        x.shape, lambda *i: powers(*i) / total(*replaced(i, axis)), "T_softmax_norm", "softmax_output"
    )


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    axis = axis_number(axis, x.ndim, "log_softmax")
    peak, _, total = _exponentials(x, axis)

    def element(*i: Any) -> Any:
        return x(*i) - peak(*replaced(i, axis)) - te.log(total(*replaced(i, axis)))

    return define(x.shape, element, "T_log_softmax", "log_softmax_output")
