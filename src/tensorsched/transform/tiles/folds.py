"""Reductions and scans on a GPU.

Each goes through the digits of its axis: registers, lanes, and other threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.tir.assign import assign, named
from tensorsched.tir.blocks import Scan, axes_of
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import Call, PrimExpr, Select, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import NOTHING, For, ForKind, IfThenElse, Stmt, allocated, guarded, sequence
from tensorsched.tir.walk import substitute_stmt
from tensorsched.transform.all_reduce import is_symmetric
from tensorsched.transform.tiles.layouts import LANE_BITS, Cursor, Layout, bits_of, register_bits

Values = Callable[[Cursor], Sequence[Any]]  # Those of the combiner at an element.
_MOST_SHARED_BITS = 5  # Each thread reads every partial result of a digit.


def _chosen(condition: PrimExpr, a: Sequence[PrimExpr], b: Sequence[PrimExpr]) -> list[PrimExpr]:
    return [Select(condition, x, y) for x, y in zip(a, b, strict=True)]


class Folding:
    """`totals` combines the elements that differ only in the digits that are done.

    A scan has `targets` too.
    """

    def __init__(self, block: Any, thread: Var, layout: Layout, has_shuffles: bool) -> None:
        self.block, self.combiner, self.thread, self.has_shuffles = (
            block,
            block.combiner,
            thread,
            has_shuffles,
        )
        self.is_scan = type(block) is Scan
        self.layout = self.whole_layout = layout
        self.registers = self.all_registers = register_bits(block.shape, layout)
        self.buffers: list[Buffer] = []
        self.steps: list[Stmt] = []

    def lowered(self, sources: Values, targets: Values) -> Stmt:
        bits = list(bits_of(self.block.shape)[axes_of(self.block.shape)[self.block.axis]])
        totals = sources
        if self.is_scan:
            self.each(lambda at: assign(targets(at), sources(at)))
            totals = targets
        else:
            bits.sort(key=self.level)
        for level, run in itertools.groupby(bits, self.level):
            digit = list(run)
            while digit:
                count = _MOST_SHARED_BITS if level == 2 else len(digit)
                totals = self.fold_digit(level, digit[:count], totals, targets)
                digit = digit[count:]
        if not self.is_scan:
            self.each(lambda at: assign(targets(at), totals(at)))
        body = sequence(self.steps)
        for buffer in self.buffers:
            body = allocated(buffer, body)
        return body

    def level(self, bit: int) -> int:
        if bit not in self.whole_layout:
            return 0
        return 1 if self.has_shuffles and self.whole_layout.index(bit) < LANE_BITS else 2

    def arrays(self, bits: Sequence[int], name: str, scope: str = "local") -> Values:
        buffers = [decl_buffer(1 << len(bits), each.dtype, name, scope=scope) for each in self.block.sources]
        self.buffers += buffers
        return lambda at: [buffer[at.number(bits)] for buffer in buffers]

    def each(self, body: Callable[[Cursor], Stmt]) -> None:
        at = Cursor(self.thread, self.layout, self.registers)
        self.steps.append(at.loops(body(at)))

    def rank(self, at: Cursor, digit: Sequence[int]) -> PrimExpr:
        """How many values of `digit` come before this element's."""
        is_reversed = self.is_scan and self.block.reverse
        return (1 << len(digit)) - 1 - at.number(digit) if is_reversed else at.number(digit)

    def fold_digit(self, level: int, digit: list[int], totals: Values, targets: Values) -> Values:
        earlier = self.arrays(self.registers, "earlier") if self.is_scan else None
        folded = self.arrays([bit for bit in self.registers if bit not in digit], "total")
        if level == 1:
            self.each(lambda at: assign(folded(at), totals(at)))
            self.each(
                lambda at: sequence(self.exchange(at, digit, n, folded, earlier) for n in range(len(digit)))
            )
        else:
            self.in_turn(digit, totals if level == 0 else self.published(digit, totals), folded, earlier)
        self.layout = tuple(None if bit in digit else bit for bit in self.layout)
        self.registers = [bit for bit in self.registers if bit not in digit]
        if earlier is not None:
            at = Cursor(self.thread, self.whole_layout, self.all_registers)
            update = assign(targets(at), self.combiner(earlier(at), targets(at)))
            self.steps.append(at.loops(guarded(self.rank(at, digit) > 0, update)))
        return folded

    def published(self, digit: list[int], totals: Values) -> Values:
        held = [bit for bit in self.layout if bit is not None and bit not in digit]
        partials = self.arrays([*digit, *held, *self.registers], "partials", "shared")
        self.each(lambda at: guarded(at.is_owner, assign(partials(at), totals(at))))
        return partials

    def in_turn(self, digit: list[int], terms: Values, total: Values, earlier: Values | None) -> None:
        """Each thread goes through all values of a digit, in its registers or in shared memory."""
        own = Cursor(self.thread, self.layout)
        at = Cursor(self.thread, self.layout, digit, [bit for bit in self.registers if bit not in digit])
        step, turn = Var("step"), at.variables[0]

        def add(values: Sequence[PrimExpr]) -> Stmt:
            saved = NOTHING if earlier is None else assign(earlier(at), total(at))
            saved = guarded(turn.equal(own.number(digit)), saved) if digit[0] in self.layout else saved
            more = sequence([saved, assign(total(at), self.combiner(total(at), values))])
            return IfThenElse(step.equal(0), assign(total(at), values), more)

        last = (1 << len(digit)) - 1
        body = substitute_stmt(
            named(terms(at), add), {turn: last - step if self.is_scan and self.block.reverse else step}
        )
        self.steps.append(at.loop(1, For(step, const(0), const(last + 1), ForKind.UNROLLED, body)))

    def exchange(
        self, at: Cursor, digit: list[int], position: int, total: Values, earlier: Values | None
    ) -> Stmt:
        """Combine with the lane that differs in one bit. Both work out the very same value."""
        mine, partner = total(at), self.thread ^ 1 << self.layout.index(digit[position])
        is_later = self.rank(at, [digit[position]]) > 0

        def combine(theirs: Sequence[PrimExpr]) -> Stmt:
            is_free = is_symmetric(self.combiner)
            pair = (
                (mine, theirs)
                if is_free
                else (_chosen(is_later, theirs, mine), _chosen(is_later, mine, theirs))
            )
            saved: Stmt = NOTHING
            if earlier is not None:
                longer = assign(earlier(at), self.combiner(theirs, earlier(at)))
                saved = IfThenElse(self.rank(at, digit[:position]) > 0, longer, assign(earlier(at), theirs))
            return sequence([guarded(is_later, saved), assign(mine, self.combiner(*pair))])

        everyone = const(2**32 - 1, "uint32")
        return named(
            [Call(each.dtype, "tir.warp_shuffle", [everyone, each, partner % 32]) for each in mine], combine
        )
