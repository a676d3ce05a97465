"""Find the vector copies that a GPU can make with loads and stores of up to 16 bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorsched.analysis.banks import WIDEST_LOAD
from tensorsched.arith import Facts
from tensorsched.tir.dtype import INT32, VOID
from tensorsched.tir.expr import BufferLoad, Call, PrimExpr, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import BufferStore, Evaluate, For, ForKind, Stmt
from tensorsched.transform.machine.rewriting import constant_stride, element_address
from tensorsched.transform.machine.unit import Function, Unit

_MOST_REGISTER_LANES = 64


def lane_loop_kind(lanes: int) -> ForKind:
    """On a GPU an array is kept in registers only if its loops are unrolled. A long one would not fit."""
    return ForKind.UNROLLED if lanes <= _MOST_REGISTER_LANES else ForKind.SERIAL


class Copy(NamedTuple):
    store: BufferStore
    lanes: int  # Of one instruction.


def _known_divisor(index: PrimExpr, facts: Facts) -> int:
    form = facts.congruent(index)
    while lets := {
        variable: ends[0]
        for variable in form.variables
        if (ends := facts.ends.get(variable)) and ends[0] == ends[1] and variable not in ends[0].variables
    }:
        form = facts.substitute(form, lets)
    return form.divisor


class WideCopies:
    def __init__(self, function: Function, unit: Unit) -> None:
        self.unit, self.language = unit, function.language

    def _lanes(self, access: Any, facts: Facts) -> int:
        """How many lanes of a load or a store one instruction can move."""
        index, data = access.indices[0], access.buffer.data
        if self.language == "c" or access.predicate is not None or constant_stride(index) != 1:
            return 1
        lanes = math.gcd(index.lanes, WIDEST_LOAD // access.buffer.dtype.bytes)
        if self.language == "opencl":  # Its wide accesses need no alignment.
            return lanes
        if data not in self.unit.arrays and data not in self.unit.unaliased:
            return 1  # The runtime does not check its alignment, and we did not allocate it.
        return math.gcd(lanes, _known_divisor(index.base, facts))

    def pays(self, access: Any, facts: Facts) -> bool:
        """Whether an access can be wide, and is to memory rather than to registers."""
        return access.buffer.data.scope.startswith(("global", "shared")) and self._lanes(access, facts) > 1

    def copy(self, stmt: Any, facts: Facts) -> Copy | None:
        """`stmt` as a copy, if it is one that leaves neither side narrower than it could be."""
        if type(stmt) is not BufferStore or type(stmt.value) is not BufferLoad:
            return None
        sides = (stmt, stmt.value)
        lanes = min(self._lanes(side, facts) for side in sides)
        possible = {self._lanes(side, facts) for side in sides if self.pays(side, facts)}
        return Copy(stmt, lanes) if possible == {lanes} else None

    def commit(self, copy: Copy, scalar: Callable[[PrimExpr], PrimExpr]) -> Stmt:
        """The statement that makes `copy`. From now on its memory must be aligned."""
        dtype, count = copy.store.buffer.dtype, copy.store.value.dtype.lanes // copy.lanes
        piece = Var("piece", INT32) if count > 1 else const(0)
        addresses = []
        side: Any
        for side in (copy.store, copy.store.value):
            data, base = side.buffer.data, scalar(side.indices[0].base)
            addresses.append(element_address(data, base + (piece * copy.lanes).astype(base.dtype), dtype))
            if self.language == "cuda":
                self.unit.alignments[data] = max(self.unit.alignments.get(data, 0), copy.lanes * dtype.bytes)
        move = Evaluate(Call(VOID, "tir.copy_lanes", [*addresses, copy.lanes]))
        return (
            For(piece, const(0), const(count), lane_loop_kind(count * copy.lanes), move)
            if isinstance(piece, Var)
            else move
        )
