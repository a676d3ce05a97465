"""Dividing a program between producer warps, which load tiles, and consumer warps, which do the rest.

Both run the program's loops and branches. So a load is the producer's only if its addresses, and the way to
it, depend on nothing but scalars that the producer can work out too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from tensorsched.tir.blocks import Bind, Block, Map, atomic_place, axes_of, is_tile, size_of, writes
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.stmt import NOTHING, BufferStore, For, SeqStmt, Stmt, sequence, stmt_list
from tensorsched.tir.traverse import rewrite_expr, substitute_expr, touches_memory
from tensorsched.tir.walk import map_expressions, rewrite, statements
from tensorsched.transform.barriers import is_barrier
from tensorsched.transform.tensor_cores.boxes import load_in
from tensorsched.transform.tensor_cores.selection import Selection
from tensorsched.transform.tiles.fusion import as_one_store, defined, remove_unread, steps, used
from tensorsched.transform.tiles.vectors import memory_accesses

_SMALLEST, _LARGEST_BYTES = 32, 32 * 1024  # Of a tile that is worth loading ahead, though it is no operand.


def talks_to_others(body: Stmt) -> bool:
    """Whether the order of its accesses to memory may matter to another program, or another thread."""
    return any(
        is_barrier(step) or (type(step) is Map and step.order and any(map(is_tile, writes(step))))
        for step in steps(body)
    )


def all_used(root: Stmt) -> set[Var]:
    return set().union(*map(used, steps(root)))


def all_defined(root: Stmt) -> set[Var]:
    return set().union(*map(defined, steps(root)))


def dependents(body: Stmt, sources: Collection[Var]) -> tuple[set[Var], set[Stmt]]:
    """All that `sources` have a bearing on, and the steps that they decide whether or how often to run."""
    found, steered = set(sources), set[Stmt]()

    def visit(stmt: Any, is_steered: bool) -> None:
        depends = is_steered or not found.isdisjoint(used(stmt))
        steered.update([stmt] * is_steered)
        if isinstance(stmt, Block | Bind):
            found.update(defined(stmt) if depends else ())
            return
        if depends and type(stmt) is For:
            found.add(stmt.loop_var)
        for child in stmt.children:
            visit(child, depends)

    count = None
    while count != len(found):
        count = len(found)
        visit(body, False)
    return found, steered


def _is_pure_fill(step: Any) -> bool:
    if type(step) is not Map or any(map(atomic_place, statements(step))):
        return False
    return len(defined(step)) == 1 and all(map(is_tile, writes(step)))


def tile_of(load: Stmt) -> Buffer:
    return next(writes(load)).buffer


class _Division:
    def __init__(self, body: Stmt) -> None:
        self.writers: dict[Var, list[Any]] = defaultdict(list)
        for step in steps(body):
            for variable in defined(step):
                self.writers[variable].append(step)
        blocks = [step for step in steps(body) if isinstance(step, Block)]
        spread = [step for step in blocks if math.prod(step.shape) > 1 or not _is_pure_fill(step)]
        self.foreign, self.steered = dependents(body, set().union(*map(defined, spread)))

    def is_sole_fill(self, step: Any) -> bool:
        return _is_pure_fill(step) and self.writers[tile_of(step).data] == [step] and step not in self.steered

    def is_load(self, step: Any) -> bool:
        return self.is_sole_fill(step) and bool(memory_accesses(step)) and self.foreign.isdisjoint(used(step))

    def _element(self, node: Any) -> PrimExpr:
        if (
            is_tile(node)
            and size_of(node.buffer) > 1
            and self.is_sole_fill(fill := self.writers[node.buffer.data][0])
        ):
            store = as_one_store(fill.body)
            if type(store) is BufferStore:
                value = substitute_expr(
                    store.value, dict(zip(axes_of(fill.shape), node.indices, strict=True))
                )
                return rewrite_expr(value, self._element, touches_memory)
        return node

    def with_own_indices(self, step: Map) -> Stmt:
        """A gather that loads its indices again, as only consumers hold their tile."""
        if self.is_load(step) or not self.is_sole_fill(step) or load_in(step) is None:
            return step
        whole = map_expressions(step, lambda expr: rewrite_expr(expr, self._element, touches_memory))
        return whole if self.foreign.isdisjoint(used(whole)) else step


def sequences(root: Stmt) -> Iterator[tuple[Stmt | None, list[Any]]]:
    """Each list of steps, with the loop or the branch whose body it is."""
    yield None, stmt_list(root)
    for step in steps(root):
        if type(step) is not SeqStmt and not isinstance(step, Block):
            yield from ((step, stmt_list(child)) for child in step.children)


def divide(body: Stmt, selection: Selection) -> tuple[Stmt, set[Buffer]]:
    """The tiles that the producer is to load, and `body` with each such load just before its first use."""
    body = remove_unread(rewrite(body, {Map: _Division(body).with_own_indices}))
    division, staged = _Division(body), set[Buffer]()
    axes = defaultdict(set)  # Those that a narrow or a wide dtype must have side by side.
    for gemm in selection.among(body):
        for operand in (gemm.a, gemm.b):
            axes[operand.buffer].add(None if operand.dtype.bits == 16 else tuple(map(id, operand.operands)))
    for _, parts in sequences(body):
        is_hot = any(selection.among(sequence(parts)))
        for position, load in enumerate(parts):
            if division.is_load(load):
                tile, size = tile_of(load), math.prod(load.shape)
                is_small = size >= _SMALLEST and size * tile.dtype.bytes <= _LARGEST_BYTES
                counts = [
                    sum(tile.data in used(x) for x in steps(y)) for y in (body, sequence(parts[position:]))
                ]
                is_plain = not tile.dtype.is_bool and counts[0] == counts[1]
                if is_plain and (len(axes[tile]) == 1 if tile in axes else is_hot and is_small):
                    staged.add(tile)

    def sunk(parts: SeqStmt) -> Stmt:
        waiting, result = [], []
        for part in parts.seq:
            if is_staged(part, staged):
                waiting.append(part)
                continue
            needed, changed = all_used(part), all_defined(part)
            due = [x for x in waiting if tile_of(x).data in needed or not changed.isdisjoint(used(x))]
            waiting = [load for load in waiting if load not in due]
            result += [*due, part]
        return sequence(result)

    return rewrite(body, {SeqStmt: sunk}), staged


def is_staged(step: Any, staged: Collection[Buffer]) -> bool:
    return type(step) is Map and any(place.buffer in staged for place in writes(step))


def producer_part(body: Stmt, is_wanted: Any, needs: Collection[Var]) -> Stmt:
    """The steps that `is_wanted` picks, the scalars that they need, and the control around both."""
    needed = set(needs)

    def sliced(stmt: Any) -> Stmt:
        if is_wanted(stmt):
            return stmt
        if isinstance(stmt, Block | Bind) or not stmt.children:
            kept = NOTHING if needed.isdisjoint(defined(stmt)) else stmt
        else:
            children = list(map(sliced, stmt.children))
            kept = NOTHING if all(child is NOTHING for child in children) else stmt.with_children(children)
        needed.update(used(stmt) if kept is not NOTHING else ())
        return kept

    count = None
    while count != len(needed):
        count, result = len(needed), sliced(body)
    return result
