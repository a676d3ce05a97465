"""Which thread of a GPU holds which element of a tile.

Extents are powers of two, so an element's row-major position is a set of bits. A layout gives, for each bit
of the thread's number, the bit of the position that it supplies, or None if those threads hold copies. The
other bits number a thread's registers. A statement has a layout too, and reads a tile from registers if they
agree.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.arith import ZERO, Facts, Form
from tensorsched.tir.blocks import DEPTH, Block, Gemm, Shape, extents_of
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import For, ForKind, Stmt
from tensorsched.transform.flatten import flat_index
from tensorsched.transform.tiles.vectors import as_vector

Layout = tuple[int | None, ...]
LANE_BITS = 5  # The bits of a thread's number that lie within its warp.
_BITS = [Var(f"bit{n}") for n in range(48)]
_POSITIONS = {bit: n for n, bit in enumerate(_BITS)}
_FACTS = Facts().within(dict.fromkeys(_BITS, 2))


def log2(size: int) -> int:
    return size.bit_length() - 1


def bits_of(shape: Shape) -> dict[Var, range]:
    """The bits of each axis, the last axis first."""
    bits, start = {}, 0
    for axis, extent in reversed(extents_of(shape).items()):
        bits[axis] = range(start, start + log2(extent))
        start = bits[axis].stop
    return bits


def statement_bits(block: Block) -> dict[Var, range]:
    bits, size = bits_of(block.shape), log2(math.prod(block.shape))
    return {**bits, DEPTH: range(size, size + log2(block.depth))} if type(block) is Gemm else bits


def register_bits(shape: Shape, layout: Layout) -> list[int]:
    return [bit for bit in range(log2(math.prod(shape))) if bit not in layout]


def padded(bits: Sequence[int], thread_bits: int) -> Layout:
    return (*bits, *[None] * thread_bits)[:thread_bits]


class Course(NamedTuple):
    """How an access to a tile follows its statement."""

    moves: Mapping[int, int]  # For a bit of the statement, the bit of the tile that it becomes.
    constant: int

    def followed(self, layout: Layout) -> Layout:
        """The tile's layout that agrees with this one of the statement."""
        return tuple(None if bit is None else self.moves.get(bit) for bit in layout)

    def led(self, layout: Layout) -> Layout:
        """The statement's layout that comes nearest to this one of the tile."""
        sources = {bit: source for source, bit in self.moves.items()}
        return tuple(None if bit is None else sources.get(bit) for bit in layout)


def _in_bits(axes: Mapping[Var, range]) -> dict[Var, Form]:
    return {axis: Form({_BITS[bit]: 1 << n for n, bit in enumerate(bits)}) for axis, bits in axes.items()}


def weights_of(facts: Facts, index: Form | PrimExpr, shape: Shape) -> tuple[list[Form], Form] | None:
    """What each bit of an element's position adds to an index, and the rest. None if it is not linear."""
    bits = _BITS[: log2(math.prod(shape))]
    facts = facts.within(dict.fromkeys(bits, 2))
    rest = facts.substitute(index if isinstance(index, Form) else facts.form(index), _in_bits(bits_of(shape)))
    weights = []
    for bit in bits:
        weight, rest = rest.slope(bit)
        weights.append(weight)
    return (weights, rest) if all(x.variables.isdisjoint(bits) for x in (*weights, rest)) else None


def course_of(access: Any, block: Block) -> Course | None:
    """None unless the access only moves bits about."""
    flat, axes = flat_index(access.buffer, access.indices), _in_bits(statement_bits(block))
    form = ZERO if flat.reads else _FACTS.substitute(_FACTS.unbounded(flat), axes)
    weights = [form.constant, *form.terms.values()]
    if flat.reads or not all(
        atom in _POSITIONS and n > 0 and n.bit_count() == 1 for atom, n in form.terms.items()
    ):
        return None
    if sum(weights).bit_count() != sum(weight.bit_count() for weight in weights):
        return None
    return Course({_POSITIONS[atom]: log2(n) for atom, n in form.terms.items()}, form.constant)


def coalesced(shape: Shape, axis: Var | None, width: int, thread_bits: int) -> Layout:
    """Each thread has runs of `width` along `axis`, and neighbouring threads have neighbouring runs."""
    axes = bits_of(shape)
    order = [*(() if axis is None else axes.pop(axis)), *(bit for bits in axes.values() for bit in bits)]
    return padded(order[max(min(log2(width), len(order) - thread_bits), 0) :], thread_bits)


def for_product(shape: Shape, thread_bits: int) -> Layout:
    """Each thread has a square, which needs the fewest operands, with columns in runs of four."""
    columns, rows, *batch = map(list, bits_of(shape).values())
    outer = [bit for bits in batch for bit in bits][:thread_bits]
    taken = [0, 0]
    turns = []
    for _ in range(min(thread_bits - len(outer), len(columns) + len(rows))):
        turns.append(int(len(rows) - taken[1] > len(columns) - taken[0]))
        taken[turns[-1]] += 1
    # Lanes that take turns between the two axes share their loads from shared memory best.
    order = sorted(range(len(turns)), key=lambda n: (turns[:n].count(turns[n]), turns[n]))
    pools = [iter(columns[min(2, len(columns) - taken[0]) :]), iter(rows)]
    return padded([*(next(pools[turns[n]]) for n in order), *outer], thread_bits)


class Cursor:
    """The element that a thread is at. Its number gives some bits, and a loop for each group the rest."""

    def __init__(self, thread: Any, layout: Layout, *groups: Sequence[int]) -> None:
        self.thread, self.layout, self.groups = thread, layout, groups
        self.variables = [Var("r") for _ in groups]
        self.sources = {bit: (thread, n) for n, bit in enumerate(layout) if bit is not None}
        for variable, group in zip(self.variables, groups, strict=True):
            self.sources.update({bit: (variable, n) for n, bit in enumerate(group)})

    def number(self, bits: Sequence[int | None]) -> PrimExpr:
        """The number that has these bits of the element, lowest first. Any that it is not given is 0."""
        runs: list[list[Any]] = []  # A variable, its first bit, the first bit of the number, and their count.
        for position, bit in enumerate(bits):
            if bit in self.sources:
                variable, first = self.sources[bit]
                if (
                    runs
                    and runs[-1][0] is variable
                    and [x + runs[-1][3] for x in runs[-1][1:3]] == [first, position]
                ):
                    runs[-1][3] += 1
                else:
                    runs.append([variable, first, position, 1])
        return sum((x // 2**first % 2**count * 2**at for x, first, at, count in runs), start=const(0))

    @property
    def is_owner(self) -> PrimExpr:
        """True in one of the threads that hold the same elements."""
        copies = sum(1 << n for n, bit in enumerate(self.layout) if bit is None)
        return (self.thread & copies).equal(0) if copies else const(True)

    def loop(self, group: int, body: Stmt, kind: ForKind = ForKind.UNROLLED) -> Stmt:
        return For(self.variables[group], const(0), const(1 << len(self.groups[group])), kind, body)

    def vector(self, group: int, body: Stmt) -> Stmt:
        """The loop of a group as a vector, with a version for edges if it needs one."""
        if not self.groups[group]:
            return self.loop(group, body)
        return as_vector(body, self.variables[group], 1 << len(self.groups[group]), ForKind.UNROLLED)

    def loops(self, body: Stmt) -> Stmt:
        """The first group is innermost."""
        for group in range(len(self.groups)):
            body = self.loop(group, body)
        return body
