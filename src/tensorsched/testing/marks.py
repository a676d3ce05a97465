"""Decorators that say where a test runs."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import pytest

from tensorsched.testing.targets import device_enabled, kind_of


class Absent:
    """True if none of `kinds` is enabled. Devices are looked for when a test is about to run, not before."""

    def __init__(self, *kinds: str) -> None:
        self.kinds = kinds

    def __bool__(self) -> bool:
        return not any(map(device_enabled, self.kinds))

    @property
    def reason(self) -> str:
        return f"no {' or '.join(self.kinds)} device is here, or TVM_TEST_TARGETS leaves it out"


def _requires(*kinds: str) -> pytest.MarkDecorator:
    absent: Any = Absent(*kinds)
    return pytest.mark.skipif(absent, reason=absent.reason)


requires_llvm, requires_cuda, requires_opencl = map(_requires, ("llvm", "cuda", "opencl"))
requires_gpu = _requires("cuda", "opencl")


def uses_gpu(test: Any) -> Any:
    """Mark a test that uses a GPU if there is one, so that `-m gpu` selects it."""
    return pytest.mark.gpu(test)


def target_cases(targets: Iterable[Any]) -> list[Any]:
    return [pytest.param(target, id=str(target), marks=_requires(kind_of(target))) for target in targets]


def parametrize_targets(*targets: Any) -> Any:
    """Run a test with each of these as `target`, skipping absent ones. Bare, it takes the wanted targets."""
    if len(targets) == 1 and callable(targets[0]):
        return targets[0]
    return pytest.mark.parametrize("target", target_cases(targets)) if targets else lambda test: test


def exclude_targets(*targets: Any) -> pytest.MarkDecorator:
    """Skip a test on these kinds of target."""
    return pytest.mark.exclude_targets(*map(kind_of, targets))


def known_failing_targets(*targets: Any) -> pytest.MarkDecorator:
    """Expect a test to fail on these kinds of target."""
    return pytest.mark.known_failing_targets(*map(kind_of, targets))


def main() -> NoReturn:
    """Run the tests of the calling file, with the options of the command line."""
    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))
