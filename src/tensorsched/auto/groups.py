"""Fusion: gathering the stages that are computed tile by tile, in one pass over memory.

A group grows from its root towards the inputs. Its axes are the root's, then the reduction axes of its
anchor: the long reduction whose loop the tile runs. A row group has no anchor. It keeps some of the root's
axes, and reduces and rereads the rest for each of their values, as a softmax does.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsched.auto.flow import LONGEST_NESTED, Flow, Node, Read
from tensorsched.auto.patterns import SCATTERED, Dim, Pattern, dim_of, joined
from tensorsched.te import dataflow
from tensorsched.te.tensor import Tensor
from tensorsched.tir.expr import Var

_MOST_MEMBERS = 24
_LEAP = 16
_LONG_ROW = 2**13


class Economy(NamedTuple):
    """What fusion is worth on one kind of processor."""

    tiles: tuple[tuple[int, ...], ...]  # Typical tiles of a stencil, along its last axes.
    round_trip: float  # Instructions that take as long as storing a byte to memory and loading it again.
    launch: float  # Instructions that take as long as starting another pass.
    most_held: int  # Elements of one stage in a typical tile.
    most_blur: int
    shortest_row: int  # Terms along memory that are worth sharing out among lanes or threads.
    has_only_registers: bool = False  # For its members to live in.


@dataclass(eq=False)
class Operand:
    """A tensor that the group reads from outside, along one course."""

    node: Node
    tensor: Tensor
    pattern: Pattern
    reads: list[Read]
    users: list[Node]  # The members that perform them.
    is_inner: bool  # Whether it changes as the anchor's loop runs,
    is_invariant: bool  # or is used in that loop and stays the same.
    is_cacheable: bool = False

    @functools.cached_property
    def bytes(self) -> int:
        return self.tensor.dtype.bytes

    @functools.cached_property
    def operations(self) -> float:
        return self.node.operations + len(self.node.reads) - 1 if self.node.is_operand else 0

    @functools.cached_property
    def run_dim(self) -> int | None:
        """The axis along which neighbours lie side by side in memory."""
        pairs = enumerate(zip(self.node.strides, self.node.shape, strict=True))
        return max((dim for dim, (stride, size) in pairs if stride == 1 and size > 1), default=None)

    @functools.cached_property
    def alignment(self) -> int:
        """A number of elements that divides the start of each row that is read."""
        node, along = self.node, self.run_dim
        if along is None:
            return 1
        indices = node.main_read.indices if node.is_operand and node.reads else ()
        offset = int(self.pattern.dims[along].low) + (indices[-1].constant if indices else 0)
        others = [stride for dim, stride in enumerate(node.strides) if dim != along and node.shape[dim] > 1]
        return math.gcd(offset, *map(int, others))

    def cache(self, scope: str, source: Tensor | None = None) -> Tensor:
        """Have the group read it through a new stage. `source` is the cache that it reads so far."""
        schedule, tensor = self.node.flow.schedule, source or self.tensor
        readers = list(dict.fromkeys(read.reader.stage for read in self.reads))
        wanted = {(read.reader.stage, *map(id, read.load.indices)) for read in self.reads}
        found = [dataflow.loads_of(each.op, schedule.versions_read(each, tensor)) for each in readers]
        numbers = [
            [n for n, load in enumerate(loads) if (reader, *map(id, load.indices)) in wanted]
            for reader, loads in zip(readers, found, strict=True)
        ]
        some: Any = {} if list(map(len, numbers)) == list(map(len, found)) else {"loads": numbers}
        return schedule.cache_read(tensor, scope, [each.op.output(0) for each in readers], **some)


class Group:
    def __init__(
        self, root: Node, accepts: Callable[[Group, Node, Pattern], bool], kept: Sequence[int] | None
    ) -> None:
        self.root, self.kept = root, kept
        self.rank, self.extents = len(root.shape), list(root.shape)
        self.last = max((axis for axis, extent in enumerate(root.shape) if extent > 1), default=None)
        self.anchor: Node | None = None
        self.members: dict[Node, Pattern] = {}  # Consumers first.
        self.outside: dict[Node, list[tuple[Node, Read, Pattern]]] = defaultdict(list)
        self._add(root, Pattern(tuple(map(self._along, range(self.rank))), tuple(root.shape)))
        decided: set[Node] = set()
        while len(self.members) < _MOST_MEMBERS and (waiting := self.outside.keys() - decided):
            node = max(waiting, key=root.flow.order.__getitem__)
            decided.add(node)
            is_ours = not node.stage.is_output and node.consumers.keys() <= self.members.keys()
            if is_ours and node.is_regular and not node.is_operand and node not in root.flow.stored:
                pattern = joined([pattern for _, _, pattern in self.outside[node]], node)
                if accepts(self, node, pattern):
                    del self.outside[node]
                    self._add(node, pattern)

    def _along(self, axis: int) -> Dim:
        return Dim(((axis, 1),) if self.extents[axis] != 1 else ())

    def _add(self, node: Node, pattern: Pattern) -> None:
        self.members[node] = pattern
        places: dict[Var, Dim] = {axis.var: dim for axis, dim in zip(node.axes, pattern.dims, strict=True)}
        is_anchor = node.is_long and self.kept is None and self.anchor is None
        self.anchor = node if is_anchor else self.anchor
        for axis, extent in zip(node.reduce_axes, node.reduce_shape, strict=True):
            start = dim_of(node.flow.facts.unbounded(axis.dom.min), places)
            if is_anchor:
                self.extents.append(extent)
                places[axis.var] = start._replace(
                    slopes=start.slopes + self._along(len(self.extents) - 1).slopes
                )
            else:
                blur = SCATTERED if axis.dom.extent.variables else start.blur
                places[axis.var] = start._replace(high=start.high + extent - 1, blur=blur)
        for read in node.reads:
            dims = tuple(dim_of(index, places) for index in read.indices)
            self.outside[read.producer].append((node, read, Pattern(dims, tuple(read.producer.shape))))

    @functools.cached_property
    def operands(self) -> list[Operand]:
        operands, owners = [], defaultdict(set)
        for node, uses in self.outside.items():
            courses = defaultdict(list)
            for use in uses:
                courses[use[1].load.producer.value_index, use[2].course].append(use)
            for same in courses.values():
                users, reads, patterns = map(list, zip(*same, strict=True))
                pattern = joined(patterns, node)
                is_inner = self.is_inner(pattern)
                is_invariant = not is_inner and any(map(self.in_loop, users))
                operand = Operand(node, reads[0].load.producer, pattern, reads, users, is_inner, is_invariant)
                operands.append(operand)
                for read in reads:
                    owners[read.reader, id(read.load)].add(operand)
        for operand in operands:
            # An inlined stage's load goes to one place for all who use that stage.
            operand.is_cacheable = not operand.pattern.blur and all(
                len(owners[read.reader, id(read.load)]) == 1
                and (not read.reader.is_inlined or read.reader.consumers.keys() <= self.members.keys())
                for read in operand.reads
            )
        return operands

    @property
    def leaping(self) -> set[int]:
        """The spatial axes along which the pieces of a split reduction lie, too far apart to share a tile."""
        patterns = [pattern for uses in self.outside.values() for _, _, pattern in uses]
        dims = [dim for pattern in patterns for dim in pattern.dims if len(dim.slopes) > 1]
        return {axis for dim in dims for axis, slope in dim.slopes if abs(slope) > _LEAP and axis < self.rank}

    @functools.cached_property
    def tileable_extents(self) -> list[int]:
        """The extents, with 1 for an axis that no tile may span."""
        # Tiling any but the last axis of a reduction changes the order of its terms.
        ordered = (
            () if not self.anchor or self.anchor.may_reorder else range(self.rank, len(self.extents) - 1)
        )
        fixed = self.leaping.union(ordered)
        return [1 if axis in fixed else extent for axis, extent in enumerate(self.extents)]

    @functools.cached_property
    def bytes(self) -> int:
        """The least that it moves through memory."""
        return sum(node.volume * node.bytes for node in (self.root, *self.outside))

    def is_inner(self, pattern: Pattern) -> bool:
        """Whether it changes as the anchor's loop runs."""
        return any(axis >= self.rank for axis in pattern.axes)

    def in_loop(self, node: Node) -> bool:
        return node is self.anchor or self.is_inner(self.members[node])

    def covers(self, pattern: Pattern, axes: Sequence[int]) -> bool:
        """Whether it follows each of `axes` one to one, and nothing else."""
        followed = sorted(dim.axis for dim in pattern.dims if dim.axis is not None)
        return followed == [axis for axis in axes if self.extents[axis] != 1] and pattern.axes == set(
            followed
        )


def is_streamed(node: Node) -> bool:
    """Whether a reduction uses each element of its inputs about once, so that tiling has nothing to gain."""
    if not (node.is_reduction and node.reads and node.may_reorder):
        return False
    return node.volume * node.steps <= 2 * node.sources


def _is_row_reduction(economy: Economy, node: Node) -> bool:
    """A short one is too if its terms lie side by side, where a tile of results would have to gather them."""
    if not is_streamed(node):
        return False
    is_run = len(node.reduce_axes) == 1 and node.main_read_stride(node.reduce_axes[0]) == 1
    return node.is_long or (is_run and node.steps >= economy.shortest_row)


def _is_whole_row(node: Node, pattern: Pattern) -> bool:
    return (
        math.prod(size for dim, size in zip(pattern.dims, node.shape, strict=True) if dim.axis is None) == 1
    )


def _kept_axes(economy: Economy, root: Node) -> list[int] | None:
    """The axes of `root` that a streamed reduction among its near producers keeps."""
    if root.is_reduction:
        # With nothing to broadcast back, a GPU's thread does best to take a short row by itself.
        is_shared_out = _is_row_reduction(economy, root) and (root.is_long or not economy.has_only_registers)
        return list(range(len(root.shape))) if is_shared_out else None
    near = Group(root, lambda _, node, pattern: not node.is_reduction and not pattern.has_halo, [])
    for operand in near.operands:
        node, pattern = operand.node, operand.pattern
        # A short reduction, such as the one that joins pieces, is no reason to give a long row to one task.
        longest = max(16 * node.steps, _LONG_ROW) if node.is_long else 2 * node.steps
        fits = node.is_regular and _is_row_reduction(economy, node) and _is_whole_row(node, pattern)
        if fits and root.volume <= node.volume * longest:
            return sorted(pattern.axes)
    return None


def _fits_row(economy: Economy, group: Group, node: Node, pattern: Pattern) -> bool:
    kept = group.kept or []
    rest = Pattern(tuple(dim if dim.axis in kept else Dim() for dim in pattern.dims), pattern.shape)
    if not group.covers(rest, kept):
        return False
    return not node.is_reduction or (_is_row_reduction(economy, node) and _is_whole_row(node, rest))


def _typical_tile(group: Group, sizes: Sequence[int]) -> list[int]:
    tile, room = [1] * len(group.extents), list(sizes)
    for axis in sorted(set(range(group.rank)) - group.leaping, reverse=True):
        extent = group.extents[axis]
        tile[axis] = (
            extent if extent <= 8 and math.prod(tile) <= 32 else min(extent, room.pop() if room else 1)
        )
    return tile


def _fits_tile(economy: Economy, group: Group, node: Node, pattern: Pattern) -> bool:
    is_inner, spatial = group.is_inner(pattern), range(group.rank)
    if node.is_long and group.anchor is None:
        return group.covers(pattern, spatial) and _is_whole_row(node, pattern) and not is_streamed(node)
    if node.is_long and not (is_inner and node.steps <= LONGEST_NESTED and node.is_box):
        return False
    if pattern.blur > (0 if is_inner else economy.most_blur) or not node.is_box:
        return False
    # A tile of registers needs an extent that bound inference is sure to find.
    blurred = [(dim, size) for dim, size in zip(pattern.dims, node.sizes, strict=True) if dim.blur]
    if economy.has_only_registers and any(
        size.terms or [x for _, x in dim.slopes] != [1] for dim, size in blurred
    ):
        return False
    # What changes inside the anchor's loop has only registers to live in.
    tiles, most_held = (((4, 4),), 64) if is_inner else (economy.tiles, economy.most_held)
    fills = group.root.volume * (group.anchor.steps if is_inner and group.anchor else 1)
    cost = (node.operations + len(node.reads) / 4) * node.steps
    saved = node.volume * node.bytes * economy.round_trip + economy.launch

    def pays(tile: list[int]) -> bool:
        held = pattern.count(tile)
        return held <= most_held and (held * fills / math.prod(tile) - node.volume) * cost <= saved

    return any(pays(_typical_tile(group, sizes)) for sizes in tiles)


def form_groups(flow: Flow, economy: Economy) -> Iterator[Group | Node]:
    """Every stage that is stored, as the root of a group or, if it can be in none, by itself."""
    taken: set[Node] = set()
    for node in reversed(flow.nodes.values()):
        if not node.is_compute or node.is_inlined or node.is_operand or node in taken:
            continue
        if not node.is_regular:
            yield node
            continue
        kept = _kept_axes(economy, node)
        group = None if kept is None else Group(node, functools.partial(_fits_row, economy), kept)
        if group is None or not any(member.is_reduction for member in group.members):
            group = Group(node, functools.partial(_fits_tile, economy), None)
        if group.kept is None and not node.shape:  # A single element has no tiles.
            yield node
            continue
        taken.update(group.members)
        yield group
