"""The tuning curve."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterable
from typing import Any

from tensorsched.auto.store import Trial
from tensorsched.error import TVMError


def plot(trials: Iterable[Trial], axes: Any = None) -> Any:
    """Draw the time of each trial against the time of the search, on matplotlib's `axes`. Returns them."""
    trials = sorted(trials, key=lambda trial: trial.elapsed)
    timed = [(trial.elapsed, 1e3 * trial.seconds, trial.is_final) for trial in trials if trial.seconds]
    if not timed:
        raise TVMError("There is no timed trial to plot. Call tune first, and history with its arguments.")
    if axes is None:
        try:
            pyplot = importlib.import_module("matplotlib.pyplot")
        except ImportError:
            raise TVMError("Drawing needs Matplotlib: pip install matplotlib.") from None
        axes = pyplot.subplots(layout="constrained")[1]
    moments, times, _ = zip(*timed, strict=True)
    for label, is_final, marker in (("trial", False, "."), ("finalist, timed again", True, "*")):
        if points := [point[:2] for point in timed if point[2] == is_final]:
            axes.plot(*zip(*points, strict=True), marker, label=label)
    axes.step(moments, list(itertools.accumulate(times, min)), where="post", label="best so far")
    untuned = [(trial.elapsed, 1e3 * trial.untuned) for trial in trials if trial.untuned]
    axes.plot(*zip(*untuned, strict=True), "--", color="grey", linewidth=1, label="untuned, timed in turn")
    if failed := [trial.elapsed for trial in trials if trial.error]:
        top = axes.get_xaxis_transform()
        axes.plot(failed, [0.98] * len(failed), "x", color="red", transform=top, label="failed")
    axes.set(xlabel="Seconds of search", ylabel="Milliseconds for a call")
    if max(times) > 10 * min(times):  # Over a narrower range, a logarithmic axis has too few ticks.
        axes.set_yscale("log", subs=(2, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
    axes.legend()
    return axes
