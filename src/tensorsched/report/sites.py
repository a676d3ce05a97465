"""The statements of a function that do its work, each with the loops and guards around it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorsched.report.points import Loop, Values, count_of, evaluated, passing, points_of
from tensorsched.tir.blocks import DEPTH, Bind, Block, Fold, Gemm, Program, extents_of, is_tile, writes
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import conjuncts, const, logical_not
from tensorsched.tir.stmt import (
    Allocate,
    AttrStmt,
    BufferStore,
    Evaluate,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    Stmt,
    While,
    is_thread_scope,
)
from tensorsched.tir.traverse import post_order, substitute_expr, touches_memory
from tensorsched.tir.walk import statements
from tensorsched.transform.flatten import flatten
from tensorsched.transform.virtual_threads import interleave_virtual_threads

_SAMPLES = 64
_COPIED = (ForKind.UNROLLED, ForKind.VECTORIZED)  # Their iterations become one run of instructions.


@dataclass(frozen=True)
class Place:
    loops: tuple[Loop, ...] = ()
    conditions: tuple[PrimExpr, ...] = ()
    names: Mapping[Var, PrimExpr] = field(default_factory=dict)
    own: int = 0  # How many of the last loops hold nothing else.
    launch: Stmt | None = None  # The outermost thread scope.
    program: Program | None = None  # Inside one the compiler has chosen the loops, and the schedule has not.
    is_uncertain: bool = False  # Whether data decides how often it runs.


class Access(NamedTuple):
    name: str
    data: Var
    offset: PrimExpr
    bytes: int  # Of all its lanes.
    is_store: bool

    @property
    def verb(self) -> str:
        return "writes" if self.is_store else "reads"


class Site:
    """A statement, and the `count` of its runs in one call."""

    def __init__(self, stmt: Any, place: Place, sizes: Values, written: set[Var]) -> None:
        self.written = written  # All that the function changes, or names without our following it.
        self.stmt, self.place, self.loops, self.sizes = stmt, place, place.loops, sizes
        self.count = count_of(place.loops, place.conditions, sizes)
        self.known = {*sizes, *(loop.variable for loop in place.loops)}
        self._places: dict[frozenset[Var], float] = {}

    @property
    def is_in_blocks(self) -> bool:
        return self.place.program is not None

    def resolved(self, expr: PrimExpr) -> PrimExpr:
        return substitute_expr(expr, self.place.names)

    @functools.cached_property
    def stage(self) -> str:
        """The name of what it, or its program of block statements, stores."""
        written = next((x for x in writes(self.place.program or self.stmt) if not is_tile(x)), None)
        return "an extern call" if written is None else written.buffer.name.removesuffix(".partial")

    @functools.cached_property
    def accesses(self) -> list[Access]:
        stmt = self.stmt
        nodes: list[Any] = list(post_order(*stmt.expressions, enter=touches_memory))
        nodes = [x for x in nodes if type(x) is BufferLoad] + [stmt] * (type(stmt) is BufferStore)
        return [
            Access(
                x.buffer.name,
                x.buffer.data,
                self.resolved(x.indices[0]),
                x.buffer.dtype_at(x.indices).bytes,
                x is stmt,
            )
            for x in nodes
            if not is_tile(x)
        ]

    @functools.cached_property
    def sample(self) -> Values:
        """Some iterations in which it runs, if a few tries find any."""
        values, count, _ = points_of(self.loops, self.sizes, 16 * _SAMPLES)
        found = passing(self.place.conditions, values, count).nonzero()[0]
        kept = found[:: max(len(found) // _SAMPLES, 1)] if len(found) else slice(_SAMPLES)
        return {**values, **{loop.variable: values[loop.variable][kept] for loop in self.loops}}

    @functools.cached_property
    def extents(self) -> dict[Var, float]:
        """The usual number of iterations of each loop."""
        return {x.variable: max(float(evaluated(x.extent, self.sample).mean()), 1) for x in self.loops}

    def idle_loops(self, variables: frozenset[Var]) -> frozenset[Var]:
        """The loops in which a native compiler works out an expression of `variables` just once."""
        idle, can_leave = set(), True
        for loop in self.loops[::-1][: None if variables.isdisjoint(self.written) else self.place.own]:
            if loop.variable in variables:
                can_leave = can_leave and loop.kind in _COPIED
            elif (can_leave or loop.kind in _COPIED) and not loop.tag:
                idle.add(loop.variable)
        return frozenset(idle)

    def runs_outside(self, idle: frozenset[Var]) -> float:
        return self.count / math.prod(self.extents[variable] for variable in idle)

    def runs(self, access: Access) -> float:
        return self.runs_outside(self.idle_loops(access.offset.variables | {access.data}))

    def places(self, access: Access) -> float:
        """The most offsets that it has. A loop that the offset does not mention returns to the same ones."""
        if not self.can_follow(access):
            return self.runs(access)
        if (seen := access.offset.variables) not in self._places:
            self._places[seen] = count_of(self.loops, self.place.conditions, self.sizes, seen)
        return self._places[seen]

    def can_follow(self, access: Access) -> bool:
        return not access.offset.reads and access.offset.variables <= self.known


class Storage(NamedTuple):
    data: Var
    bytes: int
    is_whole: bool  # Whether it stands outside all loops.


class Sites:
    """What a call with these sizes runs, and the `storage` that it allocates.

    With `only_launches`, the whole body of a kernel is one site.
    """

    def __init__(self, func: PrimFunc, sizes: Values, only_launches: bool = False) -> None:
        self.source, self.func, self.sizes = func, flatten(func), sizes
        self.written = {place.buffer.data for place in writes(self.func.body)}
        self.sites: list[Site] = []
        self.storage: list[Storage] = []
        pending = [(self.func.body, Place())]
        while pending:
            stmt, place = pending.pop()
            if only_launches and place.launch is not None and not is_thread_scope(stmt):
                self._add(stmt, place)
            else:
                self._note(stmt, place)
                pending += reversed(list(self._inside(stmt, place)))

    def _decided(self, expr: PrimExpr, place: Place) -> PrimExpr | None:
        """`expr` in loops and sizes, unless it depends on data."""
        expr = substitute_expr(expr, place.names)
        unknown = expr.variables.difference(self.sizes, (loop.variable for loop in place.loops))
        return None if expr.reads or unknown else expr

    def _note(self, stmt: Any, place: Place) -> None:
        if isinstance(stmt, Fold | Gemm):
            self._add(stmt, self._in_block(stmt, place))
        elif type(stmt) is Allocate:
            extent = self._decided(math.prod(stmt.extents, start=const(1, "int64")), Place(names=place.names))
            if extent is not None:
                size = int(evaluated(extent, self.sizes).item()) * stmt.dtype.bytes
                self.storage.append(Storage(stmt.buffer_var, size, not place.loops))
        elif type(stmt) is BufferStore or (isinstance(stmt, LetStmt | Bind | Evaluate) and stmt.value.reads):
            self._add(stmt, place)

    def _add(self, stmt: Stmt, place: Place) -> None:
        if (site := Site(stmt, place, self.sizes, self.written)).count:
            self.sites.append(site)

    def _in_loop(self, loop: Loop, place: Place) -> Place:
        start, extent = (self._decided(each, place) for each in (loop.start, loop.extent))
        place = replace(place, is_uncertain=place.is_uncertain or start is None or extent is None)
        loop = loop._replace(
            start=const(0) if start is None else start, extent=const(1) if extent is None else extent
        )
        if any(each.tag == loop.tag != "" for each in place.loops):  # Hand-written code may name a tag twice.
            same = next(each.variable for each in place.loops if each.tag == loop.tag)
            return replace(place, names={**place.names, loop.variable: same})
        return replace(place, loops=(*place.loops, loop), own=place.own + 1)

    def _in_block(self, block: Block, place: Place) -> Place:
        extents = {**extents_of(block.shape), **({DEPTH: block.depth} if type(block) is Gemm else {})}
        for axis, extent in extents.items():
            place = self._in_loop(Loop(axis, const(0), const(extent), ForKind.VECTORIZED), place)
        return place

    def _named(self, stmt: LetStmt | Bind, place: Place) -> Place:
        value = substitute_expr(stmt.value, place.names)
        if value.reads:
            self.written.add(stmt.var)
            return place
        return replace(place, names={**place.names, stmt.var: value})

    def _branches(self, choice: IfThenElse, place: Place) -> Iterator[tuple[Stmt, Place]]:
        """A guard that depends on data is taken to hold."""
        for branch, condition in zip(
            choice.children, (choice.condition, logical_not(choice.condition)), strict=False
        ):
            parts = [x for part in conjuncts(condition) if (x := self._decided(part, place)) is not None]
            if passing([x for x in parts if x.variables <= self.sizes.keys()], self.sizes, 1)[0]:
                yield branch, replace(place, conditions=(*place.conditions, *parts))

    def _inside(self, stmt: Any, place: Place) -> Iterator[tuple[Stmt, Place]]:
        if type(stmt) is IfThenElse:
            yield from self._branches(stmt, place)
            return
        if type(stmt) is AttrStmt and stmt.attr_key == "virtual_thread":
            yield interleave_virtual_threads(self.func.with_body(stmt)).body, place
            return
        if type(stmt) is For:
            place = self._in_loop(Loop(stmt.loop_var, stmt.min, stmt.extent, stmt.kind), place)
        elif is_thread_scope(stmt):
            place = replace(place, launch=stmt if place.launch is None else place.launch)
            loop = Loop(stmt.node.var, const(0), stmt.value, ForKind.THREAD_BINDING, stmt.node.thread_tag)
            place = self._in_loop(loop, place)
        elif isinstance(stmt, Block):
            place = self._in_block(stmt, place)
        elif type(stmt) is Program:
            place = replace(place, program=stmt)
        elif type(stmt) is While:
            place = replace(place, is_uncertain=True)
        elif type(stmt) is LetStmt:
            place = self._named(stmt, place)
        elif len(stmt.children) > 1 and any(
            type(each) is For or isinstance(each, Block) for each in statements(stmt)
        ):
            place = replace(place, own=0)
        for child in stmt.children:
            yield child, place
            if type(child) is Bind:
                place = self._named(child, place)
