"""For tests of operators: schedules by target, and the same operators in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsched.target import Target
from tensorsched.topi.nn import conv2d_nchw
from tensorsched.topi.schedules import scheduler
from tensorsched.topi.testing.references import (
    conv2d_nchw_python,
    depth_to_space_python,
    dilate_python,
    gather_python,
    log_softmax_python,
    one_hot,
    poolnd_python,
    softmax_python,
    space_to_depth_python,
    strided_slice_python,
)

get_broadcast_schedule = get_elemwise_schedule = get_injective_schedule = get_reduce_schedule = scheduler


def get_conv2d_nchw_implement(target: Any) -> tuple[Any, Any]:
    """The operator and its scheduler."""
    return conv2d_nchw, scheduler(target)


def dispatch(target: Any, dispatch_map: Mapping[str, Any]) -> Any:
    """The entry for the first of the target's keys that has one, or else for "generic"."""
    return dispatch_map[next((key for key in Target(target).keys if key in dispatch_map), "generic")]
