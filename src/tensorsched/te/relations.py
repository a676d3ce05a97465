"""How a stage's loops come from its operation's axes, and the way back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import PrimExpr


class Split(NamedTuple):
    parent: IterVar
    outer: IterVar
    inner: IterVar
    size: PrimExpr
    size_is_outer: bool
    shifts_last: bool = False

    @property
    def source(self) -> IterVar:
        return self.parent

    def overshoots(self, extents: Mapping[IterVar, Form]) -> bool:
        return extents[self.outer] * extents[self.inner] != extents[self.parent]

    def overhang(self, facts: Facts, extents: Mapping[IterVar, Form], outer: Form) -> Form | None:
        """If the last piece is shifted: how far past its start the piece number `outer` would begin."""
        if not (self.shifts_last and self.overshoots(extents)):
            return None
        return outer * extents[self.inner] - facts.maximum(extents[self.parent] - extents[self.inner], ZERO)

    def start(self, facts: Facts, extents: Mapping[IterVar, Form], outer: Form) -> Form:
        """Where the piece number `outer` begins."""
        start, overhang = outer * extents[self.inner], self.overhang(facts, extents, outer)
        return start if overhang is None else facts.minimum(start, start - overhang)


class Fuse(NamedTuple):
    parts: tuple[IterVar, ...]  # Outermost first. None at all make an axis of extent 1.
    fused: IterVar

    @property
    def source(self) -> IterVar:
        return self.fused

    def overshoots(self, extents: Mapping[IterVar, Form]) -> bool:
        return False


type Relation = Split | Fuse


class Tail(NamedTuple):
    """A split that overshoots: only iterations with `position < extent` are wanted."""

    axis: IterVar
    position: Form
    extent: Form
    newness: Form | None = None  # Negative where a shifted piece meets what the piece before it has done.

    @property
    def margins(self) -> list[Form]:
        """Forms that are not negative in the wanted iterations."""
        return [self.extent - self.position - 1] + ([] if self.newness is None else [self.newness])


def extents_of(
    facts: Facts, relations: Iterable[Relation], roots: Mapping[IterVar, Form]
) -> dict[IterVar, Form]:
    """The extent of every axis, from those of the operation's own."""
    extents = dict(roots)
    for relation in relations:
        if isinstance(relation, Split):
            size = facts.unbounded(relation.size)
            if size.terms:
                size = facts.maximum(size, ONE)
            pair = (size, facts.ceildiv(extents[relation.parent], size))
            extents[relation.outer], extents[relation.inner] = pair if relation.size_is_outer else pair[::-1]
        else:
            extents[relation.fused] = ONE
            for part in relation.parts:
                # Two empty ranges must not multiply to a full one.
                extents[part] = facts.maximum(extents[part], ZERO)
                extents[relation.fused] *= extents[part]
    return extents


def positions_of(
    facts: Facts,
    relations: Sequence[Relation],
    extents: Mapping[IterVar, Form],
    leaves: Mapping[IterVar, Form],
) -> tuple[dict[IterVar, Form], list[Tail]]:
    """Where each axis is, counted from its start, given where the leaves are; and the tails to leave out."""
    positions, tails = dict(leaves), []
    for relation in reversed(relations):
        if isinstance(relation, Split):
            parent, outer, inner = relation[:3]
            positions[parent] = relation.start(facts, extents, positions[outer]) + positions[inner]
            if relation.overshoots(extents):
                overhang = relation.overhang(facts, extents, positions[outer])
                newness = None if overhang is None else positions[inner] - overhang
                tails.append(Tail(parent, positions[parent], extents[parent], newness))
        else:
            rest = positions[relation.fused]
            for part in reversed(relation.parts):
                if part is relation.parts[0]:
                    positions[part] = ZERO if extents[part] == ONE else rest
                else:
                    positions[part], rest = (
                        facts.floormod(rest, extents[part]),
                        facts.floordiv(rest, extents[part]),
                    )
    return positions, tails[::-1]


def leaf_positions(
    facts: Facts,
    relations: Iterable[Relation],
    extents: Mapping[IterVar, Form],
    roots: Mapping[IterVar, Form],
) -> dict[IterVar, Form]:
    """The inverse of `positions_of`: where each axis is, given where the operation's own are."""
    positions = dict(roots)
    for relation in relations:
        if isinstance(relation, Split):
            position, size = positions[relation.parent], extents[relation.inner]
            outer = positions[relation.outer] = facts.floordiv(position, size)
            shift = outer * size - relation.start(facts, extents, outer)
            positions[relation.inner] = facts.floormod(position, size) + shift
        else:
            positions[relation.fused] = ZERO
            for part in relation.parts:
                positions[relation.fused] = positions[relation.fused] * extents[part] + positions[part]
    return positions


def relations_of(relations: Iterable[Relation], iter_type: int) -> list[Relation]:
    """Those among axes of one role, spatial or reducing."""
    return [relation for relation in relations if relation.source.iter_type == iter_type]
