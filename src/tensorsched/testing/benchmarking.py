"""Timing calls and printing tables of them, under Triton's names."""

from __future__ import annotations

import csv
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsched.error import TVMError
from tensorsched.runtime.timing import call_times, uses_cuda
from tensorsched.tir.reducer import as_tuple


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn()` takes. It is run for `warmup` of them, and then timed for about `rep`."""
    if return_mode not in ("min", "max", "mean", "median", "all"):
        raise TVMError(f"return_mode is min, max, mean, median or all, not {return_mode!r}.")

    def call() -> None:
        for tensor in grad_to_none or ():
            tensor.grad = None
        fn()

    call()
    times = call_times(call, warmup, rep, uses_cuda())
    if quantiles is not None:
        found = np.quantile(times, quantiles).tolist()
        return found if len(found) > 1 else found[0]
    return times if return_mode == "all" else float(getattr(np, return_mode)(times))


@dataclasses.dataclass
class Benchmark:
    """One table: a row for each of `x_vals`, and a column for each of `line_vals`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: Mapping[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


def _plot(table: Benchmark, rows: Sequence[Sequence[Any]], save_path: str, show: bool) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots()
    columns = list(zip(*rows, strict=True))
    for n, name in enumerate(table.line_names):
        colour, style = table.styles[n] if table.styles else (None, None)
        axes.plot(columns[0], columns[len(table.x_names) + n], label=name, color=colour, linestyle=style)
    axes.set(xlabel=table.xlabel or table.x_names[0], ylabel=table.ylabel)
    axes.set(xscale="log" if table.x_log else "linear", yscale="log" if table.y_log else "linear")
    axes.legend()
    if save_path:
        figure.savefig(os.path.join(save_path, f"{table.plot_name}.png"))
    if show:
        pyplot.show()
    pyplot.close(figure)


@dataclasses.dataclass
class _Report:
    fn: Callable[..., Any]
    benchmarks: Sequence[Benchmark]

    def _row(self, table: Benchmark, x: Any, more: Mapping[str, Any]) -> list[Any]:
        values = x if isinstance(x, tuple | list) else [x] * len(table.x_names)
        fixed = {**dict(zip(table.x_names, values, strict=True)), **table.args, **more}
        return [
            *values,
            *(as_tuple(self.fn(**fixed, **{table.line_arg: line}))[0] for line in table.line_vals),
        ]

    def run(
        self, show_plots: bool = False, print_data: bool = False, save_path: str = "", **more: Any
    ) -> None:
        """Plots need matplotlib. `save_path` is a folder for them, and for each table as CSV."""
        for table in self.benchmarks:
            heading, rows = (
                [*table.x_names, *table.line_names],
                [self._row(table, x, more) for x in table.x_vals],
            )
            if print_data:
                cells = [
                    [f"{x:.6g}" if isinstance(x, float) else str(x) for x in row] for row in (heading, *rows)
                ]
                widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
                print(
                    f"{table.plot_name}:",
                    *("  ".join(map(str.rjust, row, widths)) for row in cells),
                    sep="\n",
                )
            if save_path:
                os.makedirs(save_path, exist_ok=True)
                with open(os.path.join(save_path, f"{table.plot_name}.csv"), "w", newline="") as file:
                    csv.writer(file).writerows([heading, *rows])
            if save_path or show_plots:
                _plot(table, rows, save_path, show_plots)


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], _Report]:
    """Decorate a function that gives one cell of each table. The result has `run`."""
    return lambda fn: _Report(fn, as_tuple(benchmarks))
