"""The pytest plug-in: the `target` and `dev` fixtures, and parameters that vary together.

pytest loads it in every project of an environment, so it imports little and leaves other tests alone.
"""

from __future__ import annotations

from typing import Any

import pytest

import tensorsched
from tensorsched.testing.marks import Absent, target_cases
from tensorsched.testing.targets import kind_of, wanted_targets


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "gpu: uses a CUDA or OpenCL device",
        "exclude_targets(*kinds): skipped on these targets",
        "known_failing_targets(*kinds): expected to fail on these targets",
    ):
        config.addinivalue_line("markers", line)


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Any:
    """Each of the targets in TVM_TEST_TARGETS, or else llvm, cuda and opencl."""
    return request.param


@pytest.fixture
def dev(target: Any) -> Any:
    """The device of `target`. The test is skipped if it is absent."""
    if absent := Absent(kind_of(target)):
        pytest.skip(absent.reason)
    return tensorsched.device(target)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    given: set[str] = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        given.update(names.replace(",", " ").split() if isinstance(names, str) else names)
    tables: dict[int, tuple[Any, dict[str, int]]] = {}
    # Only this private table tells which of the fixtures of one name a test gets.
    for name, definitions in list(metafunc._arg2fixturedefs.items()):
        if name in given or not definitions:
            continue
        function = definitions[-1].func
        if name == "target" and function.__module__ == __name__:
            metafunc.parametrize(name, target_cases(wanted_targets()), indirect=True)
        elif hasattr(function, "tensorsched_column"):
            table, column = function.tensorsched_column
            tables.setdefault(id(table), (table, {}))[1][name] = column
    for table, columns in tables.values():
        rows = [[row[column] for column in columns.values()] for row in table.rows]
        metafunc.parametrize(list(columns), rows, indirect=True, ids=table.ids)


def pytest_itemcollected(item: pytest.Item) -> None:
    conditions = [condition for mark in item.iter_markers("skipif") for condition in mark.args]
    if any(isinstance(each, Absent) and {"cuda", "opencl"} & set(each.kinds) for each in conditions):
        item.add_marker(pytest.mark.gpu)
    for name, outcome in (
        ("exclude_targets", pytest.mark.skip),
        ("known_failing_targets", pytest.mark.xfail),
    ):
        for mark in item.iter_markers(name):
            kind = kind_of(item.callspec.params.get("target")) if hasattr(item, "callspec") else None
            if kind in mark.args:
                item.add_marker(outcome(reason=f"{kind} is among its {name}"))
