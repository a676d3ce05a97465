"""On a GPU a program is a block of threads, and a block statement is a loop over each thread's registers."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tensorsched.analysis.banks import WIDEST_LOAD
from tensorsched.tir.axis import IterVar
from tensorsched.tir.blocks import (
    AXES,
    Block,
    Fold,
    Gemm,
    Map,
    Reduction,
    Scan,
    atomic_place,
    indices_of,
    is_tile,
    shape_of,
    size_of,
    store_to,
    writes,
)
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import TRUE, BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import cast, const
from tensorsched.tir.stmt import (
    NOTHING,
    Allocate,
    AttrStmt,
    Evaluate,
    ForKind,
    Stmt,
    allocated,
    guarded,
    sequence,
)
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import map_children, redirect, statements, substitute_stmt
from tensorsched.transform.barriers import UNIFORM
from tensorsched.transform.flatten import flat_index
from tensorsched.transform.tiles.divisions import hoist_divisions
from tensorsched.transform.tiles.folds import Folding
from tensorsched.transform.tiles.fusion import has_effect, steps
from tensorsched.transform.tiles.layouts import Cursor, bits_of, log2, register_bits, statement_bits
from tensorsched.transform.tiles.planning import Plan
from tensorsched.transform.tiles.scopes import nested

_UNROLLED_PRODUCTS = 1024  # More would overflow the instruction cache.


class Lowering:
    def __init__(self, plan: Plan, thread: Var, has_shuffles: bool) -> None:
        self.plan, self.thread, self.has_shuffles = plan, thread, has_shuffles
        self.registers = {
            tile: decl_buffer(
                1 << len(register_bits(shape_of(tile), layout)),
                tile.dtype,
                tile.name,
                scope=UNIFORM if size_of(tile) == 1 else "local",
            )
            for tile, layout in plan.tiles.items()
        }
        self.tiles = {tile.data: tile for tile in plan.tiles}
        self.rules: dict[type, Any] = {Map: self.map, Gemm: self.gemm, Reduction: self.fold, Scan: self.fold}

    def placed(self, stmt: Stmt, block: Block, at: Cursor) -> Stmt:
        """A part of `block`, at the element that a thread has come to."""
        touches = {
            (each.access.buffer, *map(id, each.access.indices)): each for each in self.plan.touches[block]
        }
        written = {id(place) for place in writes(block)} | set(map(id, getattr(block, "places", ())))

        def move(access: Any) -> BufferLoad | None:
            tile = access.buffer
            touch = touches.get((tile, *map(id, access.indices)))
            if touch is None:
                return None
            is_target = type(access) is not BufferLoad or (
                id(access) in written and tile not in self.plan.counted
            )
            return self.in_registers(touch, at) if is_target or self.plan.is_in_registers(touch) else None

        return self.at_element(redirect(stmt, move), statement_bits(block), at)

    def in_registers(self, touch: Any, at: Cursor) -> BufferLoad:
        tile, (moves, constant) = touch.access.buffer, touch.course
        bits, sources = register_bits(shape_of(tile), self.plan.tiles[tile]), {b: a for a, b in moves.items()}
        fixed = sum((constant >> bit & 1) << n for n, bit in enumerate(bits))
        return BufferLoad(self.registers[tile], [at.number([sources.get(bit) for bit in bits]) + fixed])

    def in_shared(self, access: Any) -> BufferLoad:
        return BufferLoad(self.plan.shared[access.buffer], access.indices)

    def at_element(self, stmt: Stmt, axes: dict[Var, range], at: Cursor) -> Stmt:
        """Whatever tile is still named is the copy in shared memory."""
        stmt = redirect(stmt, lambda access: self.in_shared(access) if is_tile(access) else None)
        return substitute_stmt(stmt, {axis: at.number(bits) for axis, bits in axes.items()})

    def value(self, expr: PrimExpr, block: Block, at: Cursor) -> Any:
        return self.placed(Evaluate(expr), block, at).expressions[0]

    def written(self, block: Block) -> list[Buffer]:
        """The tiles that are complete once `block` has run."""
        return [tile for tile, touches in self.plan.writers.items() if any(x.block is block for x in touches)]

    def published(self, tile: Buffer) -> Stmt:
        if tile not in self.plan.shared:
            return NOTHING
        shape, layout = shape_of(tile), self.plan.tiles[tile]
        at = Cursor(self.thread, layout, register_bits(shape, layout))
        store = store_to(BufferLoad(tile, indices_of(shape)), self.registers[tile][at.variables[0]])
        return guarded(at.is_owner, at.loops(self.at_element(store, bits_of(shape), at)))

    def map(self, block: Map) -> Stmt:
        layout, (axis, width, _) = self.plan.layouts[block], self.plan.streams[block]
        bits = register_bits(block.shape, layout)
        run = [] if axis is None else list(bits_of(block.shape)[axis][: log2(width)])
        run = run[: next((n for n, bit in enumerate(run) if bit in layout), len(run))]
        at = Cursor(self.thread, layout, run, [bit for bit in bits if bit not in run])
        body = at.vector(0, self.placed(block.body, block, at))
        is_once = has_effect(block) or any(map(atomic_place, statements(block)))
        return guarded(at.is_owner if is_once else TRUE, at.loop(1, body))

    def fold(self, block: Any, is_placed: bool = True) -> Stmt:
        def each(values: Sequence[PrimExpr]) -> Any:
            return lambda at: [self.value(value, block, at) if is_placed else value for value in values]

        folding = Folding(block, self.thread, self.plan.layouts[block], self.has_shuffles)
        return folding.lowered(
            each(block.sources), each(block.targets if type(block) is Scan else block.places)
        )

    def gemm(self, block: Gemm) -> Stmt:
        """At each depth a thread loads a column and a row, and adds their outer product."""
        layout, dtype, axes = self.plan.layouts[block], block.target.dtype, statement_bits(block)
        bits, depth = register_bits(block.shape, layout), list(axes.values())[-1]
        unrolled = min(max(log2(_UNROLLED_PRODUCTS) - len(bits), 2), len(depth))
        at = Cursor(self.thread, layout, bits, depth[:unrolled], depth[unrolled:])
        total, loads, terms, buffers = self.value(block.target, block, at), [], [], []
        for operand, absent in ((block.a, AXES[0]), (block.b, AXES[1])):
            own = [bit for bit in bits if bit not in axes[absent]]
            inner = Cursor(self.thread, layout, own)
            inner.sources.update({bit: at.sources[bit] for bit in depth})
            buffers.append(decl_buffer(1 << len(own), dtype, "operand", scope="local"))
            load = store_to(BufferLoad(buffers[-1], inner.variables), cast(operand, dtype))
            loads.append(inner.loops(self.at_element(load, axes, inner)))
            terms.append(buffers[-1][at.number(own)])
        body = sequence([*loads, at.loop(0, store_to(total, total + math.prod(terms)))])
        for buffer in buffers:
            body = allocated(buffer, body)
        start = at.loop(0, store_to(total, self.value(block.initial, block, at)))
        return sequence([start, at.loop(2, at.loop(1, body), ForKind.SERIAL)])

    def allocate(self, data: Var, body: Stmt) -> Stmt:
        if (shared := self.plan.shared.get(self.tiles[data])) is not None:
            body = Allocate(shared.data, shared.dtype, [_elements(shared)], TRUE, body)
        return allocated(self.registers[self.tiles[data]], body)

    def shared_bytes(self, body: Stmt) -> int:
        """At least as many as the lowered `body` will allocate."""
        folds = [self.fold(step, is_placed=False) for step in steps(body) if isinstance(step, Fold)]
        arrays: list[Any] = [stmt for fold in folds for stmt in statements(fold) if type(stmt) is Allocate]
        sizes = [each.constant_bytes for each in arrays if each.buffer_var.scope == "shared"]
        sizes += [int(_elements(shared)) * shared.dtype.bytes for shared in self.plan.shared.values()]  # type: ignore[call-overload]
        return sum(size + -size % WIDEST_LOAD for size in sizes)

    def visit(self, stmt: Any) -> Task[Stmt]:
        if type(stmt) in self.rules:
            tiles = self.written(stmt) if isinstance(stmt, Block) else []
            return sequence([self.rules[type(stmt)](stmt), *map(self.published, tiles)])
        stmt = yield from map_children(stmt, self.visit)
        if type(stmt) is Allocate and stmt.buffer_var.scope == "tile":
            return self.allocate(stmt.buffer_var, stmt.body)
        return (
            stmt.with_expressions([self.scalar(expr) for expr in stmt.expressions])
            if stmt.expressions
            else stmt
        )

    def scalar(self, expr: PrimExpr) -> PrimExpr:
        def move(access: Any) -> Any:
            if not is_tile(access):
                return None
            is_held = access.buffer in self.registers and access.buffer not in self.plan.shared
            return self.registers[access.buffer][0] if is_held else self.in_shared(access)

        return redirect(Evaluate(expr), move).expressions[0] if expr.reads else expr

    def lowered(self, body: Stmt) -> Stmt:
        return hoist_divisions(run(self.visit(nested(body))))


def _elements(buffer: Buffer) -> PrimExpr:
    return flat_index(buffer, [extent - 1 for extent in buffer.shape]) + 1


def lower_for_gpu(
    grid: Sequence[Any], body: Stmt, threads: int, has_shuffles: bool, aligned: Collection[Var]
) -> Stmt:
    thread = IterVar((0, threads), "thread", IterVar.ThreadIndex, "threadIdx.x")
    body = Lowering(Plan(body, log2(threads), aligned), thread.var, has_shuffles).lowered(body)
    body = AttrStmt(thread, "thread_extent", const(threads), body)
    for scope in reversed(grid):
        body = scope.replace(body=body)
    return body
