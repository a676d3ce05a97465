"""Transpose a block in registers, where an unrolled loop would scatter its vectors into neighbouring columns.

Interleaving the first half of `n` vectors with the second half, `log2(n)` times over, transposes them.
"""

from __future__ import annotations

from typing import Any

from tensorsched.arith import Facts
from tensorsched.tir.expr import BufferLoad, IntImm, PrimExpr, Ramp, Shuffle, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import BufferStore, For, ForKind, Stmt, sequence
from tensorsched.tir.traverse import post_order, substitute_expr
from tensorsched.tir.walk import escaping_memory, statements
from tensorsched.transform.machine.rewriting import Bindings, constant_stride, plus, with_bindings
from tensorsched.transform.machine.unit import Function, Unit

SIDES = (4, 8, 16)  # Of a block.


def _is_scatter(loop: Any) -> bool:
    store = loop.body if type(loop) is For and loop.kind is ForKind.UNROLLED else None
    if type(store) is not BufferStore or store.predicate is not None or type(loop.extent) is not IntImm:
        return False
    rows, lanes, stride = loop.extent.value, store.value.dtype.lanes, constant_stride(store.indices[0])
    return rows in SIDES and lanes in SIDES and store.buffer.dtype.lanes == 1 and (stride or 0) >= rows


def _transposed(loop: Any) -> Stmt:
    store, rows, lanes = loop.body, loop.extent.value, loop.body.value.dtype.lanes
    bindings: Bindings = []

    def named(value: PrimExpr) -> Var:
        bindings.append((Var("row", value.dtype), value))
        return bindings[-1][0]

    def at(value: PrimExpr, row: int) -> PrimExpr:
        return substitute_expr(value, {loop.loop_var: loop.min + row})

    vectors = [named(at(store.value, row)) for row in range(rows)]
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for _ in range(rows.bit_length() - 1):
        pairs = zip(vectors, vectors[rows // 2 :], strict=False)
        vectors = [named(Shuffle(pair, half)) for pair in pairs for half in (order[:lanes], order[lanes:])]
    first, stride, stores = at(store.indices[0].base, 0), store.indices[0].stride.value, []
    for column in range(lanes):
        start, skipped = divmod(column * rows, lanes)
        value = Shuffle(vectors[start : start + max(rows // lanes, 1)], range(skipped, skipped + rows))
        place = Ramp(plus(first, const(column * stride, first.dtype)), 1, rows)
        stores.append(BufferStore(store.buffer, value, [place]))
    return with_bindings(bindings, sequence(stores))


def transpose_blocks(function: Function, unit: Unit) -> Function:
    if not any(map(_is_scatter, statements(function.body))):
        return function
    escaping = escaping_memory(function.body)

    def lower(loop: Any, facts: Facts) -> Stmt:
        if not _is_scatter(loop):
            return loop
        store, data = loop.body, loop.body.buffer.data
        # All loads now come before all stores, so no load may see one.
        is_apart = data in unit.unaliased and data not in escaping
        is_apart &= not any(type(x) is BufferLoad and x.buffer.data is data for x in post_order(store.value))
        base = store.indices[0].base
        slope, rest = facts.inside(loop)[0].form(base).slope(loop.loop_var)
        is_next = slope.value == 1 and loop.loop_var not in rest.variables and not base.reads
        return _transposed(loop) if is_apart and is_next else loop

    return function._replace(body=function.facts.rewrite(function.body, lower))
