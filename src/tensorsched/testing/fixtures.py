"""Parameters and fixtures, which take the name of the variable that they are assigned to."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pytest

from tensorsched.error import TVMError


class Table(NamedTuple):
    """The cases of parameters that vary together."""

    rows: Sequence[Sequence[Any]]
    ids: Sequence[str] | None


def _current_value() -> Any:
    def value(*_instance: Any, request: pytest.FixtureRequest) -> Any:
        return request.param

    return value


def parameter(*values: Any, ids: Any = None, by_dict: Mapping[str, Any] | None = None) -> Any:
    """A fixture that runs each test that uses it once for each value. `by_dict` gives values by their ids."""
    if by_dict is not None:
        if values or ids is not None:
            raise TVMError("Give a parameter either by_dict, or values and their ids, but not both.")
        values, ids = tuple(by_dict.values()), list(by_dict)
    # The widest scope lets fixtures of any scope use it.
    return pytest.fixture(params=values, ids=ids, scope="session")(_current_value())


def parameters(*value_sets: Sequence[Any], ids: Sequence[str] | None = None) -> list[Any]:
    """One fixture for each position in the tuples. A test that uses any of them runs once for each tuple."""
    if len({len(row) for row in value_sets}) != 1:
        raise TVMError("parameters needs one or more tuples, all of the same length.")
    table, fixtures = Table(value_sets, ids), []
    for column in range(len(value_sets[0])):
        value = _current_value()
        value.tensorsched_column = table, column  # The plug-in reads this.
        fixtures.append(pytest.fixture(value))
    return fixtures


def _key(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return pickle.dumps(value)
    return type(value), repr(value), value  # Or (1,) and (1.0,) would share a result.


def fixture(func: Callable[..., Any] | None = None, *, cache_return_value: bool = False) -> Any:
    """A pytest fixture. A cached one runs once for each set of arguments, and each test gets its own copy."""
    if func is None:
        return functools.partial(fixture, cache_return_value=cache_return_value)
    if not cache_return_value:
        return pytest.fixture(func)
    results: dict[Any, Any] = {}

    @functools.wraps(func)
    def cached(*instance: Any, **arguments: Any) -> Any:
        key = (*map(type, instance), *map(_key, arguments.values()))
        if key not in results:
            results[key] = func(*instance, **arguments)
        return copy.deepcopy(results[key])

    return pytest.fixture(cached)
