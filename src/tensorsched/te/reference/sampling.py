"""Sizes and random elements for a call that is made up, to test a graph or to time it."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsched.error import TVMError
from tensorsched.te.reference.elements import Array, converted, to_stored
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import Var


def variables_of(args: Iterable[Any]) -> list[Var]:
    """Those in the shapes of tensors or buffers, and then those that are arguments themselves."""
    args = list(args)
    extents = [extent for arg in args if not isinstance(arg, Var) for extent in arg.shape]
    in_shapes = [variable for extent in extents for variable in sorted(extent.variables, key=str)]
    return list(dict.fromkeys([*in_shapes, *(arg for arg in args if isinstance(arg, Var))]))


def by_object(given: Any, known: Sequence[Any], parameter: str) -> dict[Any, Any]:
    """The user's dictionary `parameter`, whose keys are among `known` or are their names."""
    if not isinstance(given, Mapping | None):
        raise TVMError(f"`{parameter}` must be a dictionary by name, not {type(given).__name__}.")
    found = {}
    for key, value in (given or {}).items():
        named = [each for each in known if (each.name == key if isinstance(key, str) else each is key)]
        if not named:
            names = ", ".join(each.name for each in known) or "none"
            raise TVMError(f"`{parameter}` names {getattr(key, 'name', key)}, but the choices are: {names}.")
        found.update(dict.fromkeys(named, value))
    return found


def given_sizes(sizes: Any, variables: Sequence[Var]) -> dict[Var, Any]:
    given = by_object(sizes, variables, "sizes")
    for variable, value in given.items():
        dtype = variable.dtype
        if not (
            isinstance(value, numbers.Real)
            if dtype.is_float
            else isinstance(value, numbers.Integral) and dtype.limits[0] <= value <= dtype.limits[1]
        ):
            raise TVMError(f"`sizes` gives {value!r} for {variable.name}, which is {dtype}.")
    return given


def draw(
    shape: Sequence[int], dtype: DataType, random: np.random.Generator, signs: Sequence[int], integers: range
) -> Array:
    """Floats of the given signs, or else integers. No float is near zero, so every term of a sum shows."""
    values = (
        random.uniform(0.25, 1, shape) * random.choice(signs, shape)
        if dtype.is_float
        else random.integers(integers.start, integers.stop, shape)
    )
    return to_stored(converted(np.asarray(values), dtype), dtype)
