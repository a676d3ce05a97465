"""A report under its roofline, and the graph of a schedule's stages, both by Matplotlib."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import networkx
import numpy as np

from tensorsched.error import TVMError
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.schedule import Schedule
from tensorsched.te.stage import Stage

if TYPE_CHECKING:
    from tensorsched.report.result import Report

_COLOURS = {"input": "#e5e5e5", "stored": "#bcd7f0", "attached": "#c9e8c4", "inlined": "#ffffff"}


def _new_axes(width: float, height: float) -> Any:
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError:
        raise TVMError("Drawing needs Matplotlib: pip install matplotlib.") from None
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def plot_roofline(report: Report, axes: Any) -> Any:
    roofs, operations = report.roofline, report.tensor_operations or report.operations
    if roofs is None or not report.seconds:
        raise TVMError(f"{report.name} was not timed, so it has no place under a roofline.")
    if not operations or not report.bytes:
        raise TVMError(f"A roofline plots operations a byte, and none are counted for {report.name}.")
    axes = _new_axes(6, 4) if axes is None else axes
    intensity, drawn = operations / report.bytes, {line.get_label() for line in axes.lines}
    for name, rate in (("arithmetic", roofs.operations), ("tensor cores", roofs.tensor_operations)):
        if rate and (label := f"{roofs.device}: {name}") not in drawn:
            ridge = rate / roofs.bandwidth
            span = np.array([min(intensity / 4, ridge / 256), ridge, max(intensity * 4, ridge * 64)])
            axes.loglog(span, np.minimum(span * roofs.bandwidth, rate), label=label)
    axes.loglog([intensity], [operations / report.seconds], "o")
    point = (intensity, operations / report.seconds)
    axes.annotate(report.name, point, xytext=(5, -11), textcoords="offset points", parse_math=False)
    axes.set(xlabel="operations a byte", ylabel="operations a second")
    axes.legend(loc="upper left")
    return axes


def _placement(stage: Stage) -> tuple[str, str]:
    """Its key among the colours, and the words for it."""
    if isinstance(stage.op, PlaceholderOp):
        return "input", "input"
    if stage.is_inlined:
        return "inlined", "inlined"
    placed = stage
    while placed.attach_stage is None and placed.group is not None:
        placed = placed.group
    if placed.attach_stage is not None:
        return "attached", f"at {placed.attach_ivar} of {placed.attach_stage.name}"
    return "stored", "output" if stage.is_output else "stored whole"


def draw_stages(schedule: Schedule, axes: Any) -> Any:
    graph = schedule.graph()
    # From the outputs back, so that an input stands just above its first reader.
    rows = [sorted(x, key=schedule.stages.index) for x in networkx.topological_generations(graph.reverse())]
    places = {x: (n - (len(row) - 1) / 2, y) for y, row in enumerate(rows) for n, x in enumerate(row)}
    width = max(*map(len, rows), 2)
    axes = _new_axes(2.2 * width, len(rows)) if axes is None else axes
    boxes = {}
    for stage, place in places.items():
        kind, words = _placement(stage)
        shape = ", ".join(map(str, stage.op.output(0).shape))
        style = {"boxstyle": "round", "facecolor": _COLOURS[kind], "edgecolor": "grey"}
        label = f"{stage.name} [{shape}]\n{words}"
        text = axes.text(*place, label, ha="center", va="center", size=9, bbox=style, parse_math=False)
        boxes[stage] = text.get_bbox_patch()
    for producer, reader in graph.edges:
        bend = 0.45 * (places[producer][1] - places[reader][1] > 1)  # Around the rows between them.
        arrow = {"arrowstyle": "->", "connectionstyle": f"arc3,rad={bend}", "color": "dimgrey"}
        ends = {"patchA": boxes[producer], "patchB": boxes[reader]}
        axes.annotate("", places[reader], places[producer], arrowprops=arrow | ends).set_zorder(4)
    axes.set(xlim=(-width / 2, width / 2), ylim=(-0.5, len(rows) - 0.5))
    axes.set_axis_off()
    return axes
