import multiprocessing
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tensorsched as ts

from . import workers
from .__main__ import main
from .cases import FAILED, RIGHT, Case
from .dice import Dice
from .kernels import KernelCase
from .products import ProductCase


@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.parametrize("kind,count", [("llvm", 50), ("c", 10), ("opencl", 10), ("cuda", 15)])
def test_no_schedule_changes_the_answer(kind, count, is_automatic):
    if not ts.testing.device_enabled(kind):
        pytest.skip(f"There is no {kind} device.")

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def holds(data):
        draws = data.draw(st.randoms(use_true_random=False, note_method_calls=False))
        verdict = Case(Dice(draws.randrange), kind, is_automatic).run()
        if verdict.outcome == FAILED:
            pytest.fail(verdict.report, pytrace=False)

    holds()


def assert_all_right(case, kind, count):
    if not ts.testing.device_enabled(kind):
        pytest.skip(f"There is no {kind} device.")
    for seed in range(count):
        verdict = case(Dice(random.Random(seed).randrange), kind).run()
        assert verdict.outcome == RIGHT, verdict.report


@pytest.mark.parametrize("kind,count", [("llvm", 60), ("c", 5), ("opencl", 15), ("cuda", 15)])
def test_kernels_agree_with_the_interpreter(kind, count):
    assert_all_right(KernelCase, kind, count)


@pytest.mark.parametrize("kind,count", [("llvm", 10), ("cuda", 15)])
def test_products_are_right_in_any_tiling(kind, count):
    assert_all_right(ProductCase, kind, count)


def seeded(seed, target):
    return Case(Dice(random.Random(seed).randrange), target)


@pytest.mark.parametrize("target,own", [("llvm", "parallel"), ("cuda", "bind")])
def test_most_cases_are_legal_and_they_use_every_primitive(target, own):
    legal = [case for seed in range(100) if (case := seeded(seed, target)).scheduler.is_legal]
    assert 70 < len(legal) < 100
    assert not any(case.error for case in legal)
    assert {step.method for case in legal for step in case.scheduler.s.steps} >= {
        *("split", "fuse", "reorder", "tile", "vectorize", "unroll", "compute_at", "compute_inline", own),
        *("cache_read", "cache_write", "rfactor", "storage_align", "double_buffer"),
    }


def test_a_wrong_kernel_is_reported_as_a_program_that_fails(monkeypatch):
    case = Case(Dice(lambda count: 0), "llvm")
    assert case.run().outcome == RIGHT
    monkeypatch.setattr(ts, "build", lambda *_: lambda *arrays: None)
    verdict = case.run()
    assert verdict.fault == "wrong value"
    with pytest.raises(AssertionError, match="its definition gives"):
        exec(verdict.report, {})


@pytest.fixture
def importable(monkeypatch):
    """Workers import this package by the name that pytest gave it."""
    monkeypatch.syspath_prepend(Path(__file__).parents[__name__.count(".")])


def test_a_long_run_counts_its_cases(importable, capsys):
    assert main(["--cases", "3", "--jobs", "1"]) == 0
    assert "llvm: 3 cases" in capsys.readouterr().out


def test_a_long_run_outlives_a_worker_that_dies(importable):
    options = SimpleNamespace(target="llvm", seed=0, first=0, cases=3, jobs=1, timeout=60)
    options.automatic = options.kernels = options.products = False
    verdicts = workers.verdicts(options)
    before = set(multiprocessing.active_children())
    next(verdicts)
    (worker,) = set(multiprocessing.active_children()) - before
    worker.kill()
    worker.join()
    (_, lost), (_, last) = verdicts
    assert "died" in lost.fault and "te.create_schedule" in lost.report
    assert last.outcome != FAILED
