"""`tune` and `history`: the entries to a measured search."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from typing import Any

from tqdm import TqdmWarning

from tensorsched.auto import store
from tensorsched.auto.scheduler import autoschedule
from tensorsched.auto.store import Trial
from tensorsched.auto.tuning.campaign import Budget, Campaign, Crew
from tensorsched.auto.tuning.case import Case
from tensorsched.auto.tuning.host import Host, run_here
from tensorsched.auto.tuning.proposals import Proposer, standings
from tensorsched.error import TVMError, call_user, user_facing
from tensorsched.te.schedule import Schedule

# In a notebook without widgets it asks for them, though its plain bar does well there.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

_MOST_WORKERS = 16  # By default. One device measures no faster than so many compile.
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"


def _require_positive(kind: type, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < 1e8:  # type: ignore[operator]
            noun = "whole number" if kind is numbers.Integral else "number"
            raise TVMError(f"`{name}` must be a positive {noun} below 1e8, not {value!r}.")


@contextlib.contextmanager
def _crew(executor: Executor | None, workers: int | None, is_gpu: bool) -> Iterator[Crew]:
    if executor is not None:
        yield Crew(lambda job: executor.submit(run_here, job), workers or _MOST_WORKERS, False)
        return
    size = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    host, threads = Host(), ThreadPoolExecutor(size)
    try:
        yield Crew(lambda job: threads.submit(host.run, job), size, not is_gpu)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        host.close()


def _show(bar: tqdm[Any], campaign: Campaign) -> None:
    best, failed = min(standings(campaign.trials).values()), sum(bool(x.error) for x in campaign.trials)
    bar.set_postfix_str(f"{campaign.count} tried, {failed} failed, best {1 / best:.2f}x", refresh=False)
    bar.update(min(campaign.elapsed, campaign.budget.seconds) - bar.n)


@user_facing
def tune(
    args: Any,
    target: Any = None,
    seconds: float = 20,
    *,
    executor: Executor | None = None,
    sizes: Mapping[Any, Any] | None = None,
    inputs: Mapping[Any, Any] | None = None,
    trials: int | None = None,
    workers: int | None = None,
    timeout: float = 10,
    progress: bool = True,
    callback: Callable[[Trial], Any] | None = None,
) -> Schedule:
    """The fastest schedule that a search of `seconds` finds for `args`, which are as for `build`.

    The search is stored, and counts towards the `seconds` and the most `trials` of later calls. Ctrl-C gives
    the best so far. `workers` trials are under way at once, here or through `executor`, and each has
    `timeout` seconds to compile and again to run. `sizes` has values for variables and `inputs` arrays for
    placeholders, by name. `callback` gets each trial once it is stored.
    """
    start = time.monotonic()
    _require_positive(numbers.Real, seconds=seconds, timeout=timeout)
    counts = {"trials": trials, "workers": workers}
    _require_positive(numbers.Integral, **{name: n for name, n in counts.items() if n is not None})
    if callback is not None and not callable(callback):
        raise TVMError(f"`callback` must be a function that takes a trial, not {callback!r}.")
    budget = Budget(seconds, trials or math.inf, timeout)
    try:
        case = Case(args, target, executor, sizes, inputs)
        proposer = Proposer(case.plan, seed=os.getpid())  # Searches side by side should not try the same.
        result = store.result(case.key)
        is_stale = result is not None and not proposer.applies(result.choices)
        if result and not is_stale and (result.budget >= budget.seconds or result.trials >= budget.trials):
            return case.schedule(result.choices)
        earlier = [] if is_stale else store.trials(case.key)
        campaign = Campaign(case.key, case.problem(), proposer, budget, earlier, start)
    except KeyboardInterrupt:
        return autoschedule(args, target)

    def report(trial: Trial | None) -> None:
        _show(bar, campaign)
        if trial and callback:
            call_user(callback, trial)

    title = f"Tuning {case.outputs[-1].name}"
    try:
        with (
            tqdm(desc=title, total=seconds, bar_format=_BAR, disable=not progress) as bar,
            _crew(executor, workers, case.target.is_gpu) as crew,
        ):
            best = campaign.run(crew, report, result.choices if result and not is_stale else {})
            bar.update(seconds - bar.n)
    except KeyboardInterrupt:
        best = campaign.best_so_far()
    except BrokenExecutor as error:
        warnings.warn(f"tune stops early, as its executor is broken: {error}", stacklevel=3)
        best = campaign.best_so_far()
    finally:
        campaign.abandon()
    return case.schedule(best)


@user_facing
def history(
    args: Any,
    target: Any = None,
    *,
    executor: Executor | None = None,
    sizes: Mapping[Any, Any] | None = None,
    inputs: Mapping[Any, Any] | None = None,
) -> list[Trial]:
    """The stored trials of the search that `tune` makes with these arguments, the earliest first."""
    return store.trials(Case(args, target, executor, sizes, inputs).key)
