"""On a CPU the grid is a parallel loop, a tile a small array, and a block statement a nest of vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorsched.tir.assign import assign
from tensorsched.tir.blocks import (
    AXES,
    DEPTH,
    Fold,
    Gemm,
    Map,
    Reduction,
    Scan,
    atomic_place,
    axes_of,
    extents_of,
    fill,
    is_tile,
    new_tile,
    reads,
    store_to,
    updated,
)
from tensorsched.tir.buffer import decl_buffer
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import cast, const, maximum, unravel
from tensorsched.tir.stmt import (
    NOTHING,
    Evaluate,
    For,
    ForKind,
    LetStmt,
    Stmt,
    allocated,
    sequence,
)
from tensorsched.tir.traverse import substitute_expr
from tensorsched.tir.walk import redirect, rewrite, statements, substitute_stmt
from tensorsched.transform.barriers import is_barrier
from tensorsched.transform.machine.transposes import SIDES
from tensorsched.transform.tiles.fusion import as_one_store
from tensorsched.transform.tiles.scopes import nested
from tensorsched.transform.tiles.vectors import as_vector, innermost_axis, vector_axis


def loop(variable: Var, extent: Any, body: Stmt, kind: ForKind = ForKind.SERIAL, first: int = 0) -> Stmt:
    return For(variable, const(first), const(extent) - first, kind, body)


def _nest(extents: Mapping[Var, int], body: Stmt) -> Stmt:
    fresh = {axis: Var(axis.name) for axis, extent in extents.items() if extent > 1}
    body = substitute_stmt(body, {axis: fresh.get(axis, const(0)) for axis in extents})
    for axis, variable in reversed(fresh.items()):
        body = loop(variable, extents[axis], body)
    return body


def _with_states(like: Sequence[PrimExpr], shape: Sequence[int], use: Callable[..., Stmt]) -> Stmt:
    """What `use` makes of an accessor for small arrays, one for each value of a combiner."""
    buffers = [decl_buffer(shape, each.dtype, "partial", scope="local") for each in like]
    body = use(lambda *indices: [buffer[indices] for buffer in buffers])
    for buffer in buffers:
        body = allocated(buffer, body)
    return body


def _private(stmt: Any) -> Stmt:
    """No other thread can see a tile, so an update of one need not be atomic."""
    if not any(map(is_tile, places := atomic_place(stmt))):
        return stmt
    operation, _, _, *operands = stmt.value.args
    update = store_to(places[0], updated(operation.value, stmt.var, operands))
    return stmt.replace(value=places[0], body=sequence([update, stmt.body]))


def _lies_across(access: Any, axis: Var, extents: Mapping[Var, int]) -> bool:
    """Whether it is of a whole tile in which `axis` is not the last, and large enough for blocks."""
    if not is_tile(access) or not access.indices or access.indices[-1] is axis:
        return False
    axes = [index for index in access.indices if index.variables]
    is_whole = all(isinstance(index, Var) and index in extents for index in axes) and len(set(axes)) == len(
        axes
    )
    return is_whole and all(x in set(axes) and extents[x] >= SIDES[0] for x in (axis, access.indices[-1]))


class _Lowering:
    def __init__(self, vector_bytes: int, registers: int) -> None:
        self.lanes, self.registers = vector_bytes // 4, registers

    def vectors(self, extents: Mapping[Var, int], axis: Var, body: Stmt, count: int = 2) -> Stmt:
        """Loops over `extents`, with `count` vectors at once along `axis` to hide their latency."""
        width, lane = min(extents.get(axis, 1), count * self.lanes), Var("lane")
        if width == 1:
            return _nest(extents, body)
        inner = as_vector(substitute_stmt(body, {axis: axis * width + lane}), lane, width)
        return _nest(
            {**{x: n for x, n in extents.items() if x is not axis}, axis: extents[axis] // width}, inner
        )

    def map(self, block: Map) -> Stmt:
        if type(block.body) is Evaluate or any(map(atomic_place, statements(block))):
            return _nest(extents_of(block.shape), rewrite(block.body, {LetStmt: _private}))
        extents, axis, body = extents_of(block.shape), vector_axis(block), as_one_store(block.body)
        if _lies_across(body, axis, extents):
            return self.transposing(extents, axis, body)
        return self.with_turned_tiles(extents, axis, body)

    def with_turned_tiles(self, extents: Mapping[Var, int], axis: Var, body: Stmt) -> Stmt:
        """`vectors`, where each tile that would be read across its rows is first copied, with `axis` last."""
        copies: dict[int, BufferLoad] = {}
        fills = []
        for load in (load for load in reads(body) if _lies_across(load, axis, extents)):
            own = {each: extents[each] for each in extents if each in load.variables}
            own[axis] = own.pop(axis)
            copies[id(load)] = BufferLoad(
                decl_buffer(list(own.values()), load.dtype, "turned", scope="tile"), list(own)
            )
            fills.append(self.transposing(own, load.indices[-1], store_to(copies[id(load)], load)))
        body = sequence([*fills, self.vectors(extents, axis, redirect(body, lambda x: copies.get(id(x))))])
        for copy in copies.values():
            body = allocated(copy.buffer, body)
        return body

    def transposing(self, extents: Mapping[Var, int], axis: Any, store: Any) -> Stmt:
        """Fill a tile by square blocks, which are loaded along `axis` and then transposed in registers."""
        last = store.indices[-1]
        width, height = (min(extents[each], self.lanes) for each in (axis, last))
        row, lane = Var("row"), Var("lane")
        moved: Any = substitute_stmt(store, {axis: axis * width + lane, last: last * height + row})

        def steps(state: Any) -> Stmt:
            (held,) = state(row, lane)
            loaded = as_vector(store_to(held, moved.value), lane, width)
            stored = loop(lane, width, moved.replace(value=held), ForKind.VECTORIZED)
            return sequence([loop(row, height, loaded), loop(row, height, stored, ForKind.UNROLLED)])

        blocks = {**extents, last: extents[last] // height}
        del blocks[axis]
        return _nest(
            {**blocks, axis: extents[axis] // width}, _with_states([store.value], [height, width], steps)
        )

    def fold(self, block: Any) -> Stmt:
        extents, axis = extents_of(block.shape), axes_of(block.shape)[block.axis]
        length, across = extents.pop(axis), innermost_axis(block.shape)
        if type(block) is Reduction and axis is across:
            return _nest(extents, self.along_lanes(block, axis, length))
        step = Var("step")

        def steps(state: Any) -> Stmt:
            def at(number: Any, values: Sequence[PrimExpr]) -> Stmt:
                saved = assign(block.targets, state(0)) if type(block) is Scan else NOTHING
                index = length - 1 - number if type(block) is Scan and block.reverse else number
                return substitute_stmt(sequence([assign(state(0), values), saved]), {axis: const(index)})

            rest = loop(step, length, at(step, block.combiner(state(0), block.sources)), first=1)
            return sequence(
                [
                    at(0, block.sources),
                    rest,
                    NOTHING if type(block) is Scan else assign(block.places, state(0)),
                ]
            )

        return self.vectors(extents, across, _with_states(block.sources, [1], steps), 4)

    def along_lanes(self, block: Fold, axis: Var, length: int) -> Stmt:
        """Several vectors go through the row, and are then halved down to one element."""
        width, chunk, lane, combiner = min(length, 4 * self.lanes), Var("chunk"), Var("lane"), block.combiner

        def terms(number: Any) -> list[PrimExpr]:
            return [substitute_expr(each, {axis: lane + number * width}) for each in block.sources]

        def steps(state: Any) -> Stmt:
            first = int(width == length or not combiner.identity_element)
            parts = [
                as_vector(assign(state(lane), terms(0) if first else combiner.identity_element), lane, width)
            ]
            more = as_vector(assign(state(lane), combiner(state(lane), terms(chunk))), lane, width)
            parts.append(loop(chunk, length // width, more, first=first))
            for half in (width >> step for step in range(1, width.bit_length())):
                parts.append(
                    as_vector(assign(state(lane), combiner(state(lane), state(lane + half))), lane, half)
                )
            return sequence([*parts, assign(block.places, state(0))])  # type: ignore[attr-defined]

        return _with_states(block.sources, [width], steps)

    def gemm(self, block: Gemm) -> Stmt:
        """The tiles are already packed, so this is a loop over blocks of registers."""
        (column, row), dtype = AXES[:2], block.target.dtype
        *batch, rows, columns = block.shape
        copies, operands = [], []
        operand: Any
        for operand, summed, shape in (
            (block.a, column, (rows, block.depth)),
            (block.b, row, (block.depth, columns)),
        ):
            is_along_lanes = summed is column or columns == 1 or operand.indices[-1] is column
            if operand.dtype is not dtype or not is_along_lanes:
                copy = new_tile((*batch, *shape), dtype, "packed")
                copies.append(
                    (copy.buffer, fill(copy, cast(substitute_expr(operand, {DEPTH: summed}), dtype)))
                )
                operand = substitute_expr(copy, {summed: DEPTH})
            operands.append(operand)
        lanes, room = 4 * self.lanes // dtype.bytes, self.registers // 2
        width = min(columns, lanes * room // 4)
        height, i, j, k = min(rows, room // math.ceil(width / lanes)), Var("row"), Var("lane"), Var("k")

        def each(body: Stmt) -> Stmt:
            moved = substitute_stmt(body, {row: row * height + i, column: column * width + j, DEPTH: k})
            return loop(i, height, loop(j, width, moved, ForKind.VECTORIZED), ForKind.UNROLLED)

        def steps(state: Any) -> Stmt:
            (total,) = state(i, j)
            update = loop(k, block.depth, each(store_to(total, total + operands[0] * operands[1])))
            return sequence(
                [each(store_to(total, block.initial)), update, each(store_to(block.target, total))]
            )

        outer = {
            axis: extent
            for axis, extent in extents_of(block.shape).items()
            if axis is not row and axis is not column
        }
        tiles = {**outer, column: columns // width, row: rows // height}
        body = _nest(tiles, _with_states([block.target], [height, width], steps))
        for buffer, copy_statement in copies:
            body = allocated(buffer, sequence([self.map(copy_statement), body]))
        return body


def lower_for_cpu(grid: Sequence[Any], body: Stmt, vector_bytes: int, registers: int) -> Stmt:
    lowering = _Lowering(vector_bytes, registers)
    rules: dict[type, Any] = {
        Map: lowering.map,
        Gemm: lowering.gemm,
        Reduction: lowering.fold,
        Scan: lowering.fold,
    }
    body = rewrite(nested(body), {**rules, Evaluate: lambda stmt: NOTHING if is_barrier(stmt) else stmt})
    if not grid:
        return body
    program, extents = Var("program", INT64), [cast(maximum(scope.value, 0), INT64) for scope in grid]
    for scope, index in zip(grid, unravel(program, extents), strict=True):
        body = LetStmt(scope.node.var, cast(index, scope.node.var.dtype), body)
    return loop(program, math.prod(extents), body, ForKind.PARALLEL)
