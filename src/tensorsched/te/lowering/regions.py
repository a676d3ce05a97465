"""Bound inference: the part of a stage that is read in one iteration of the loop it is attached at."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensorsched.analysis.region import Span, Sweep, union
from tensorsched.arith import ZERO, Facts, Form
from tensorsched.arith.form import Compound
from tensorsched.te.lowering.loops import Loop
from tensorsched.te.stage import Stage
from tensorsched.tir.expr import FloorMod, Var

_TILE_EXTENT = 2**16  # A longer span that may exceed its axis comes from a gather, not from tiling.


class Access(NamedTuple):
    """One read by `consumer`, inside `nest`. With no indices it is of the whole tensor."""

    consumer: Stage
    nest: Sequence[Loop]
    indices: Sequence[Form] | None = None
    facts: Facts = Facts()
    loops: Mapping[Var, Form] = {}
    tails: Sequence[tuple[Form, Form]] = ()

    def sweep(self, still: Collection[Var]) -> Sweep:
        return Sweep(self.facts, self.loops, self.loops.keys() - still, self.tails)


class Region(NamedTuple):
    box: list[Span]
    # Where the box is a poor fit, the row-major positions in the whole tensor that are needed.
    run: Span | None = None

    @staticmethod
    def whole(shape: Sequence[Form]) -> Region:
        return Region([Span(ZERO, extent) for extent in shape])


def row_major(indices: Sequence[Form], shape: Sequence[Form]) -> Form:
    position = ZERO
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def _clipped(facts: Facts, span: Span, size: Form, still: Collection[Var]) -> Span:
    """`span`, or the whole axis where that is no worse. Guards take care of what still sticks out."""
    base, extent = span
    if base.value is not None and extent.value is not None:
        start = max(base.value, 0)
        end = base.value + extent.value if size.value is None else min(base.value + extent.value, size.value)
        base, extent = Form.of(start), Form.of(max(end - start, 0))
        if size.value is not None:
            return Span(base, extent)
    is_long = facts.bounds(extent)[0] > _TILE_EXTENT and not facts.nonnegative(size - extent)
    if is_long or facts.nonnegative(extent - size) or (extent.terms and base.variables.isdisjoint(still)):
        return Span(ZERO, size)
    return Span(base, facts.maximum(extent, ZERO))


def infer_region(
    facts: Facts, shape: Sequence[Form], accesses: Sequence[Access], still: Collection[Var]
) -> Region:
    """The region that `accesses` reach while the loops `still` stand still."""
    reads = [(access.sweep(still), access.indices) for access in accesses if access.indices is not None]
    if len(reads) < len(accesses):
        return Region.whole(shape)
    box = [
        _clipped(
            facts, union(facts, [sweep.span(indices[axis]) for sweep, indices in reads], still), size, still
        )
        for axis, size in enumerate(shape)
    ]
    atoms = [atom for _, indices in reads for index in indices for atom in index.terms]
    if still and any(type(atom) is Compound and atom.kind is FloorMod for atom in atoms):
        # A piece of a fused loop covers the end of one row and the start of the next.
        positions = [(sweep, sweep.facts.recombined(row_major(indices, shape))) for sweep, indices in reads]
        run = union(facts, [sweep.span(position) for sweep, position in positions], still)
        volume = math.prod(facts.bounds(span.extent)[1] for span in box)
        if run.extent.value is not None and 2 * run.extent.value <= volume:
            return Region(box, run)
    return Region(box)
