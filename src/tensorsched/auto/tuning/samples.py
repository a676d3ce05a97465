"""The sizes and the random inputs of a call that is made up in order to be timed."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.error import TVMError
from tensorsched.runtime import ndarray
from tensorsched.te.reference.sampling import draw
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import Var

_PERIOD = 1_000_003  # Drawing more would take long. It is prime, so that no row or tile repeats another.


class Variety(NamedTuple):
    signs: tuple[int, ...]  # Of floats.
    integers: int  # They are less than this.


# A logarithm needs a positive number, and an index must be in range. The first that suits the graph is used.
VARIETIES = [Variety(signs, integers) for integers in (100, 2, 1) for signs in ((-1, 1), (1,))]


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


def view_of(array: Any) -> ndarray.NDArray:
    """PyTorch shares a tensor that requires a gradient only once it is detached."""
    return ndarray.from_dlpack(array.detach() if hasattr(array, "detach") else array)


def sample(shape: tuple[int, ...], dtype: DataType, variety: Variety, seed: int) -> np.ndarray:
    random, count = np.random.default_rng(seed), min(math.prod(shape), _PERIOD)
    integers = range(2 if dtype.is_bool else variety.integers)
    return np.resize(draw([count], dtype.scalar, random, variety.signs, integers), shape)
