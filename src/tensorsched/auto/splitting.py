"""A long reduction with few results cannot keep a processor busy, so it is cut into pieces first."""

from __future__ import annotations

import math

from tensorsched.auto.choices import Choices
from tensorsched.auto.flow import Flow, Node, mergeable_run
from tensorsched.auto.groups import is_streamed
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.rows import runs_along_reduction

_ALIGNED = 64  # Pieces are whole vectors.
_MOST_PARTIALS = 2**22  # Results of pieces that a search may try to store.


def _pieces(node: Node, hardware: Cpu | Gpu) -> int:
    """How many pieces give enough independent results, while each is still long enough to repay its store."""
    if isinstance(hardware, Cpu):
        units = hardware.cores if node.volume * node.steps >= 2**17 else 0
        # Sums of columns stream best if each task takes whole rows.
        along_rows = (4, 2**13) if runs_along_reduction(node) else (4 * min(node.volume, 4096), 256)
        in_tiles = (2048, 1024) if node.volume > 128 else (256, 256)
        enough, shortest = along_rows if is_streamed(node) else in_tiles
    elif is_streamed(node):
        units = hardware.multiprocessors
        enough, shortest = (8, 2**13) if runs_along_reduction(node) else (256, 256)
    else:
        units, enough, shortest = hardware.multiprocessors, 8192, 256
    pieces = min(units * enough // node.volume, node.steps // shortest)
    return pieces if pieces >= 4 else 1


def _length(extent: int, pieces: int) -> int:
    """The length of a piece: one that divides the extent, if any is near."""
    length = math.ceil(extent / pieces)
    if length <= _ALIGNED:
        return length
    lengths = range(math.ceil(length / _ALIGNED) * _ALIGNED, 2 * length + _ALIGNED, _ALIGNED)
    return next((each for each in lengths[:1024] if extent % each == 0), lengths[0])


def split_long_reductions(flow: Flow, hardware: Cpu | Gpu, choices: Choices) -> bool:
    """Pieces are runs of neighbouring terms, combined in order. Says whether anything was split."""
    is_split = False
    for node in flow.nodes.values():
        if not (node.is_regular and node.is_long):
            continue
        usual = _pieces(node, hardware)
        others = [1, usual // 4, usual // 2, 2 * usual, 4 * usual, 8 * usual]
        others = [n for n in others if 0 < n <= node.steps // _ALIGNED and n * node.volume <= _MOST_PARTIALS]
        pieces = choices.about(node).number("pieces", usual, others)
        if pieces == 1 or not node.may_regroup:
            continue
        axes, extents = node.reduce_axes, node.reduce_shape
        if mergeable_run(axes, extents, node.reads) == len(axes) and is_streamed(node):
            axis, extent = node.stage.fuse(*axes), node.steps
        else:
            position = next(
                (n for n, extent in enumerate(extents) if extent >= pieces), extents.index(max(extents))
            )
            position = position if node.may_reorder else 0
            axis, extent = axes[position], extents[position]
        outer, _ = node.stage.split(axis, _length(extent, pieces))
        flow.schedule.rfactor(node.op.output(0), outer)
        is_split = True
    return is_split
