"""Give LLVM the vector accesses and masks that it does well.

Gathers and scatters are slow, and they or a mask keep a small array out of registers.
"""

from __future__ import annotations

from typing import Any

from tensorsched.arith import Facts
from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import LE, LT, Broadcast, BufferLoad, PrimExpr, Ramp, Select, Shuffle, Var
from tensorsched.tir.operators import const, maximum, minimum
from tensorsched.tir.stmt import Allocate, BufferStore, For, ForKind, LetStmt, Stmt, sequence
from tensorsched.tir.traverse import Task, rebuilt, run
from tensorsched.transform.machine.rewriting import (
    Rewriter,
    constant_stride,
    from_lanes,
    lane_of,
    plus,
)
from tensorsched.transform.machine.unit import Function, Unit

_WIDEST_STRIDE = 4  # Up to this, loading the elements between the lanes is cheaper than skipping them.
_MOST_SCALAR_ACCESSES = 32
_REGISTER_BYTES = 4096


def _private_sizes(body: Stmt) -> dict[Var, int]:
    """The bytes of each allocation of constant size that only one thread uses."""
    sizes: dict[Var, int] = {}

    def has_parallel_loop(stmt: Stmt) -> Task[bool]:
        found = type(stmt) is For and stmt.kind is ForKind.PARALLEL
        for child in stmt.children:
            found |= yield has_parallel_loop(child)
        if type(stmt) is Allocate:
            size = 0 if found else stmt.constant_bytes or 0
            sizes[stmt.buffer_var] = min(size, sizes.get(stmt.buffer_var, size))
        return found

    run(has_parallel_loop(body))
    return sizes


def _picked(buffer: Any, index: Any, mask: PrimExpr | None = None) -> PrimExpr:
    """Elements a few apart, out of whole vectors. The last of those ends at the last element."""
    stride, lanes = index.stride.value, index.lanes
    first, span = lane_of(index, 0 if stride > 0 else lanes - 1), (lanes - 1) * abs(stride) + 1
    wanted, result = range(span)[::stride], None
    for start in (min(each, span - lanes) for each in range(0, span, lanes)):
        owners = [wanted.index(at) if at in wanted else lanes for at in range(start, start + lanes)]
        spread = None if mask is None else Shuffle([mask, const(0, mask.dtype)], owners)
        whole = BufferLoad(buffer, [Ramp(plus(first, const(start, first.dtype)), 1, lanes)], spread)
        picks = [lanes + at - start if 0 <= at - start < lanes else lane for lane, at in enumerate(wanted)]
        result = Shuffle([whole if result is None else result, whole], picks)
    assert result is not None
    return result


def _is_near(stride: int | None) -> bool:
    return stride not in (None, 0, 1) and abs(stride or 0) <= _WIDEST_STRIDE


def _load(buffer: Any, index: Any) -> PrimExpr:
    stride, lanes = constant_stride(index), index.dtype.lanes
    if type(index) is Broadcast or stride == 0:
        return Broadcast(buffer[lane_of(index, 0)], lanes)
    if (stride is None and type(index) is not Ramp) or stride == 1:
        return buffer[index]
    if _is_near(stride):
        return _picked(buffer, index)
    if lanes > _MOST_SCALAR_ACCESSES:
        return buffer[index]
    return from_lanes([buffer[lane_of(index, lane)] for lane in range(lanes)])


def _store(buffer: Any, value: PrimExpr, index: Any) -> Stmt:
    stride, lanes = constant_stride(index), index.dtype.lanes
    if stride == -1:
        value, index = Shuffle([value], range(lanes)[::-1]), Ramp(lane_of(index, lanes - 1), 1, lanes)
    elif stride != 1 and type(index) is Ramp and not index.reads and lanes <= _MOST_SCALAR_ACCESSES:
        name = Var("value", value.dtype)
        stores = [BufferStore(buffer, lane_of(name, lane), [lane_of(index, lane)]) for lane in range(lanes)]
        return LetStmt(name, value, sequence(stores))
    return BufferStore(buffer, value, [index])


class _Accesses:
    def __init__(self, facts: Facts, private_sizes: dict[Var, int], unit: Unit) -> None:
        self.facts, self.private_sizes, self.unit = facts, private_sizes, unit

    def is_better_masked(self, load: BufferLoad) -> bool:
        """LLVM loads an odd number of lanes in several pieces, where AVX-512 needs only a mask."""
        is_odd = load.dtype.lanes.bit_count() > 1 and constant_stride(load.indices[0]) == 1
        may_be_registers = 0 < self.private_sizes.get(load.buffer.data, 0) <= _REGISTER_BYTES
        return is_odd and not may_be_registers and load.dtype.bytes < self.unit.vector_bytes() == 64

    def within(self, index: Any, limits: tuple[int, int]) -> bool:
        if type(index) is not Ramp:
            return False
        first = self.facts.exact(index.base)
        last = first + self.facts.exact(index.stride) * (index.lanes - 1)
        return self.facts.fits(first, limits) and self.facts.fits(last, limits)

    def needs_no_mask(self, buffer: Any, index: PrimExpr) -> bool:
        count = self.private_sizes.get(buffer.data, 0) // buffer.dtype.bytes
        return count > 0 and bool(constant_stride(index)) and self.within(index, (0, count - 1))

    def is_wide_tail_mask(self, node: Any) -> bool:
        if type(node) not in (LT, LE) or node.a.dtype.scalar is not INT64 or type(node.b) is not Broadcast:
            return False
        limits = (-(2**61), 2**61)
        return (
            constant_stride(node.a) == 1
            and self.within(node.a, limits)
            and self.facts.fits(self.facts.exact(node.b.value), limits)
        )

    def lower(self, node: Any, operands: list[Any]) -> PrimExpr:
        if node.dtype.lanes > 1 and type(node) is BufferLoad:
            if node.predicate is None and self.is_better_masked(node):
                lanes, whole = node.dtype.lanes, 1 << node.dtype.lanes.bit_length()
                mask = LT(Ramp(0, 1, whole), Broadcast(const(lanes), whole))
                return Shuffle(
                    [BufferLoad(node.buffer, [Ramp(operands[0].base, 1, whole)], mask)], range(lanes)
                )
            if node.predicate is None:
                return _load(node.buffer, operands[0])
            if self.needs_no_mask(node.buffer, node.indices[0]):
                return Select(operands[1], _load(node.buffer, operands[0]), const(0, node.dtype))
            if _is_near(constant_stride(operands[0])):
                return _picked(node.buffer, *operands)
        elif self.is_wide_tail_mask(node):
            # Lanes of 64 bits would take several compares. The count of lanes left fits in 32.
            lanes = node.dtype.lanes
            left = minimum(maximum(operands[1].value - operands[0].base, -1), lanes).astype(INT32)
            return type(node)(Ramp(0, 1, lanes), Broadcast(left, lanes))
        return rebuilt(node, operands)

    def statement(self, original: Any) -> Stmt:
        stmt = Rewriter(self.lower).statement(original)
        if type(stmt) is not BufferStore or stmt.value.dtype.lanes == 1:
            return stmt
        if stmt.predicate is None:
            return _store(stmt.buffer, stmt.value, stmt.indices[0])
        if not self.needs_no_mask(stmt.buffer, original.indices[0]):
            return stmt
        kept = _load(stmt.buffer, stmt.indices[0])
        return _store(stmt.buffer, Select(stmt.predicate, stmt.value, kept), stmt.indices[0])


def choose_vector_accesses(function: Function, unit: Unit) -> Function:
    sizes = _private_sizes(function.body)
    body = function.facts.rewrite(
        function.body, lambda stmt, facts: _Accesses(facts, sizes, unit).statement(stmt)
    )
    return function._replace(body=body)
