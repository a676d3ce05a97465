"""Keeping tensor cores busy: Hopper's products run in the background, and are awaited as late as can be."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tensorsched.tir.blocks import Bind, Block, Gemm, store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.operators import const, is_const
from tensorsched.tir.stmt import BufferStore, For, Stmt, allocated, guarded, sequence, statement, stmt_list
from tensorsched.tir.traverse import substitute_expr
from tensorsched.tir.walk import rewrite, substitute_stmt
from tensorsched.transform.barriers import UNIFORM
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.rings import Fetch, last_use
from tensorsched.transform.tensor_cores.roles import all_defined, all_used, is_staged
from tensorsched.transform.tensor_cores.selection import Selection, accumulates
from tensorsched.transform.tiles.fusion import defined, has_effect, steps


def _commute(a: Stmt, b: Stmt) -> bool:
    return all_defined(a).isdisjoint(all_used(b) | all_defined(b)) and all_defined(b).isdisjoint(all_used(a))


def _rotated(loop: For, selection: Selection, staged: Collection[Buffer]) -> Stmt:
    parts: list[Any] = stmt_list(loop.body)
    products = [n for n, part in enumerate(parts) if selection.is_wide(part)]
    if len(products) < 2 or has_effect(loop.body) or any(bound.reads for bound in loop.expressions):
        return loop
    first, start, last = products[0] + 1, products[-1], products[-1] + 1
    while is_staged(parts[start - 1], staged):
        start -= 1
    scalars: dict[Var, PrimExpr] = {}
    for part in parts[:start]:
        if type(part) is Bind and not part.value.reads and part.var.dtype.kind != "handle":
            scalars[part.var] = substitute_expr(part.value, scalars)
    late = substitute_stmt(sequence(parts[start:last]), scalars)
    head, middle = sequence(parts[:first]), sequence([*parts[first:start], *parts[last:]])
    named = {part.var for part in parts if type(part) is Bind}
    loaded = all_defined(sequence(parts[:start])) & {tile.data for tile in staged}
    is_apart = all_used(late).isdisjoint(named | loaded) and all_defined(late).isdisjoint(all_used(middle))
    if not (is_apart and _commute(late, head) and _commute(late, sequence(parts[last:]))):
        return loop

    def at(step: PrimExpr, body: Stmt) -> Stmt:
        """A loop of one step, which keeps its names to itself. Plans tell its blocks from the originals."""
        own = rewrite(body, {Stmt: lambda stmt: copy.copy(stmt) if isinstance(stmt, Block) else stmt})
        return loop.replace(min=step, extent=const(1, step.dtype), body=own)

    before = substitute_stmt(late, {loop.loop_var: loop.loop_var - 1})
    steady = loop.replace(min=loop.min + 1, extent=loop.extent - 1, body=sequence([head, before, middle]))
    whole = [at(loop.min, sequence([head, middle])), steady, at(loop.min + loop.extent - 1, late)]
    return guarded(loop.extent > 0, sequence(whole))


def rotate_loops(body: Stmt, selection: Selection, staged: Collection[Buffer]) -> Stmt:
    """Put off a loop's last product until the next iteration has started its first.

    It then runs beside whatever lies between the two, such as a softmax.
    """
    return rewrite(body, {For: lambda loop: _rotated(loop, selection, staged)})


@statement
class Await(Stmt):
    """Wait until at most `pending` products are running. That ends the `finished` ones."""

    pending: int
    finished: Sequence[Gemm]


def _operands(gemm: Gemm) -> set[Var]:
    return {gemm.a.buffer.data, gemm.b.buffer.data}


class Waits:
    """Places the waits for products, and the releases of the slots that they and other steps read."""

    def __init__(self, selection: Selection, take: Callable[[Fetch], Stmt], lane: PrimExpr) -> None:
        self.selection, self.take, self.lane = selection, take, lane
        self.cells: list[Buffer] = []

    def _clashes(self, running: Gemm, part: Any) -> bool:
        if type(part) is Fetch:
            return False
        inner = [step for step in steps(part) if step is not part]
        if any(type(step) is Fetch or self.selection.is_wide(step) for step in inner):
            return True
        if self.selection.is_wide(part) and accumulates(part) and defined(part) == defined(running):
            return False  # Hardware keeps these in order.
        touched = all_defined(part) | all_used(part)
        return not (defined(running).isdisjoint(touched) and _operands(running).isdisjoint(all_defined(part)))

    def _may_carry(
        self, loop: Any, parts: Sequence[Stmt], running: Sequence[Gemm], held: Sequence[Fetch]
    ) -> bool:
        """Whether the one product that is left can go on into the next iteration."""
        if type(loop) is not For or is_const(loop.extent, 1) or len(running) != 1:
            return False
        has_room = all(fetch.ring.slots > fetch.ring.least for fetch in held)
        is_clear = accumulates(running[0]) and not any(self._clashes(running[0], part) for part in parts)
        return has_room and is_clear and not any(bound.reads for bound in loop.expressions)

    def placed(self, body: Stmt, owner: Any = None) -> tuple[Stmt, list[Stmt]]:
        """`body` with its waits, and what must follow its `owner`."""
        parts: list[Any] = stmt_list(body)
        result: list[Stmt] = []
        running: list[Gemm] = []
        held: dict[Fetch, int] = {}

        def settle(count: int, position: int) -> None:
            if count:
                result.append(Await(len(running) - count, running[:count]))
                del running[:count]
            for fetch, end in list(held.items()):
                if end < position and all(fetch.tiles.isdisjoint(_operands(gemm)) for gemm in running):
                    result.append(fetch.ring.release(fetch.slot, self.lane))
                    del held[fetch]

        for position, part in enumerate(parts):
            clashing = [n + 1 for n, gemm in enumerate(running) if self._clashes(gemm, part)]
            settle(max(clashing, default=0), position)
            if type(part) is Fetch:
                held[part] = last_use(parts, part.tiles)
                result += [self.take(part), part]
            elif isinstance(part, Block) or not part.children:
                running += [part] * self.selection.is_wide(part)
                result.append(part)
            else:
                children, after = zip(*(self.placed(child, part) for child in part.children), strict=True)
                result += [part.with_children(children), *after[0]]
        settle(0, len(parts))
        if not self._may_carry(owner, parts, running, list(held)):
            settle(len(running), len(parts))
            return sequence(result), []
        cells: list[Any] = [decl_buffer(1, "int32", "previous", scope=UNIFORM)[0] for _ in held]
        self.cells += [cell.buffer for cell in cells]

        def released(condition: PrimExpr) -> list[Stmt]:
            return [x.ring.release(cell, self.lane, condition) for x, cell in zip(held, cells, strict=True)]

        result += [Await(1, ()), *released(owner.loop_var > owner.min)]
        result += [store_to(cell, fetch.slot) for fetch, cell in zip(held, cells, strict=True)]
        return sequence(result), [Await(0, running), *released(owner.extent > 0), instructions.end_block()]

    def with_cells(self, body: Stmt) -> Stmt:
        for cell in self.cells:
            body = allocated(cell, sequence([BufferStore(cell, const(0), [const(0)]), body]))
        return body
