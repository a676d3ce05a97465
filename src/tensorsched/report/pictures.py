"""A report under its roofline, and the graph of a schedule's stages, both by Matplotlib."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import networkx
import numpy as np

from tensorsched.error import TVMError
from tensorsched.report.layout import Passing, laid_out
from tensorsched.report.units import scaled
from tensorsched.te.operation import PlaceholderOp, ScanOp
from tensorsched.te.schedule import Schedule
from tensorsched.te.stage import Stage

if TYPE_CHECKING:
    from tensorsched.report.result import Report

_COLOURS = {"input": "#e5e5e5", "stored": "#bcd7f0", "attached": "#c9e8c4", "inlined": "#ffffff"}
# The stage graph is measured in points.
_INCH, _FONT, _ROW, _BOX, _GAP = 72, 8, 56, 28, 12
_LETTER = 0.68 * _FONT  # The width of each in a monospaced font, if it is rounded up to whole pixels.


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
    intensity, drawn = operations / report.bytes, {line.get_label(): line for line in axes.lines}
    for name, rate in (("arithmetic", roofs.operations), ("tensor cores", roofs.tensor_operations)):
        if rate:
            label, ridge = f"{roofs.device}: {name}, {scaled(rate, 'op/s')}", rate / roofs.bandwidth
            line = drawn.get(label) or axes.loglog([], [], label=label)[0]
            reach = [intensity / 4, ridge / 256, intensity * 4, ridge * 64, *line.get_xdata()]
            span = np.array([min(reach), ridge, max(reach)])
            line.set_data(span, np.minimum(span * roofs.bandwidth, rate))
    axes.relim()
    axes.loglog([intensity], [operations / report.seconds], "o")
    point = (intensity, operations / report.seconds)
    axes.annotate(report.name, point, xytext=(5, -11), textcoords="offset points", parse_math=False)
    axes.set(xlabel="operations a byte", ylabel="operations a second")
    axes.legend(loc="upper left")
    return axes


def _scan_roles(schedule: Schedule) -> dict[Stage, str]:
    """The words for the stages that a scan places itself."""
    roles: dict[Stage, str] = {}
    for scan in schedule.stages:
        if isinstance(scan.op, ScanOp):
            roles |= dict.fromkeys(schedule.steps_of(scan), f"in each step of {scan.name}")
            roles |= {schedule[each]: f"start of {scan.name}" for each in scan.op.init}
            roles |= {schedule[each]: f"earlier steps of {scan.name}" for each in scan.op.state_placeholder}
    return roles


def _placement(stage: Stage, scan_role: str | None) -> tuple[str, str]:
    """Its key among the colours, and the words for it."""
    if stage.is_inlined:
        return "inlined", "inlined"
    placed = stage
    while placed.attach_stage is None and placed.group is not None:
        placed = placed.group
    if placed.attach_stage is not None:
        return "attached", f"at {placed.attach_ivar} of {placed.attach_stage.name}"
    if scan_role:
        return "attached", scan_role
    if isinstance(stage.op, PlaceholderOp):
        return "input", "input"
    return "stored", "output" if stage.is_output else "stored whole"


def _draw_link(axes: Any, start: tuple[float, float], end: tuple[float, float], has_head: bool) -> None:
    """A curve that leaves and arrives upright."""
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.path import Path

    middle = (start[1] + end[1]) / 2
    curve = Path([start, (start[0], middle), (end[0], middle), end], [Path.MOVETO, *[Path.CURVE4] * 3])
    style = "-|>" if has_head else "-"
    axes.add_patch(FancyArrowPatch(path=curve, arrowstyle=style, mutation_scale=_FONT, color="dimgrey"))


def draw_stages(schedule: Schedule, axes: Any) -> Any:
    graph, roles = schedule.graph(), _scan_roles(schedule)
    outputs = [stage for stage in schedule.stages if stage.is_output]
    needed = set(outputs).union(*(networkx.ancestors(graph, each) for each in outputs))
    graph.remove_nodes_from(set(graph) - needed)  # `roll` leaves stages behind that are never computed.
    boxes = {}
    for stage in graph:
        kind, words = _placement(stage, roles.get(stage))
        boxes[stage] = kind, [f"{stage.name} [{', '.join(map(str, stage.op.output(0).shape))}]", words]
    widths = {stage: _LETTER * max(map(len, lines)) + _FONT for stage, (_, lines) in boxes.items()}
    places, links, width = laid_out(graph, widths, _GAP)
    height = _ROW * (1 + max(row for _, row in places.values()))
    if axes is None:
        axes = _new_axes(width / _INCH, height / _INCH)
        axes.set_position((0, 0, 1, 1))
    shrinking = min(axes.bbox.size / axes.figure.dpi * _INCH / (width, height))

    def point(node: Any, rise: float) -> tuple[float, float]:
        return places[node][0], _ROW * (places[node][1] + 0.5) + rise

    for stage, (kind, lines) in boxes.items():
        style = {"boxstyle": "round", "facecolor": _COLOURS[kind], "edgecolor": "grey"}
        font = {"family": "monospace", "size": _FONT * min(shrinking, 1), "parse_math": False}
        axes.text(*point(stage, 0), "\n".join(lines), ha="center", va="center", bbox=style, **font)
    for source, end in links:
        _draw_link(axes, point(source, -_BOX / 2), point(end, _BOX / 2), not isinstance(end, Passing))
    for node in places.keys() - boxes.keys():
        _draw_link(axes, point(node, _BOX / 2), point(node, -_BOX / 2), False)
    axes.set(xlim=(0, width), ylim=(0, height))
    axes.set_axis_off()
    return axes
