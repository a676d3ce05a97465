"""Places for the boxes of an acyclic graph, in rows, with room between them for the edges that pass."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import networkx
import numpy as np

_SWEEPS = 4


class Passing(NamedTuple):
    """Where the edges from `source` cross a row on their way further down, all as one line."""

    source: Hashable
    row: int


class Layout(NamedTuple):
    places: dict[Any, tuple[float, int]]  # The centre and the row of each node, and of each `Passing`.
    links: list[tuple[Any, Any]]  # Each from one row to the next. The last row has the number 0.
    width: float


def _spaced(wanted: list[float], widths: list[float]) -> np.ndarray:
    """Centres in this order and near those wanted, where no two boxes overlap."""
    packed = np.cumsum(widths) - np.divide(widths, 2)
    shifts = wanted - packed  # These may never fall from left to right.
    return packed + (np.maximum.accumulate(shifts) + np.minimum.accumulate(shifts[::-1])[::-1]) / 2


def laid_out(graph: networkx.DiGraph[Any], widths: Mapping[Any, float], gap: float) -> Layout:
    # From the last row back, so that a source stands just above the first node that it leads to.
    row_of = {x: n for n, row in enumerate(networkx.topological_generations(graph.reverse())) for x in row}
    linked: networkx.DiGraph[Any] = networkx.DiGraph()
    linked.add_nodes_from(graph)
    for source, end in graph.edges:
        way = [Passing(source, row) for row in range(row_of[source] - 1, row_of[end], -1)]
        row_of.update({each: each.row for each in way})
        linked.add_edges_from(itertools.pairwise([source, *way, end]))
    rows: list[list[Any]] = [[] for _ in range(max(row_of.values()) + 1)]
    for node in linked:
        rows[row_of[node]].append(node)
    room, centres = {x: widths.get(x, 0) + gap for x in linked}, dict.fromkeys(linked, 0.0)
    # Each node moves towards its neighbours, which undoes most crossings.
    for ordered, neighbours in [(rows[::-1], linked.pred), (rows, linked.succ)] * _SWEEPS:
        for row in ordered:
            wanted = {x: statistics.fmean(centres[y] for y in neighbours[x] or [x]) for x in row}
            row.sort(key=wanted.__getitem__)
            centres.update(zip(row, _spaced([wanted[x] for x in row], [room[x] for x in row]), strict=True))
    left = min(centres[x] - room[x] / 2 for x in linked)
    width = max(centres[x] + room[x] / 2 for x in linked) - left
    return Layout({x: (centres[x] - left, row_of[x]) for x in linked}, list(linked.edges), width)
