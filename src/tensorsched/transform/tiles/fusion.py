"""Fewer tiles: drop those that nothing reads, and fold a statement into the one that reads its tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorsched.tir.blocks import Bind, Block, Gemm, Map, indices_of, is_tile, reads, shape_of, writes
from tensorsched.tir.expr import Add, BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import if_then_else, is_const
from tensorsched.tir.stmt import (
    NOTHING,
    AssertStmt,
    BufferStore,
    Evaluate,
    IfThenElse,
    SeqStmt,
    Stmt,
    same_items,
    sequence,
)
from tensorsched.tir.traverse import Task, rewrite_expr, run, touches_memory
from tensorsched.tir.walk import map_children, map_expressions, rewrite, statements
from tensorsched.transform.tiles.vectors import innermost_axis, vector_axis


def steps(root: Stmt) -> Iterator[Any]:
    """Every statement that is not inside a block statement."""
    return statements(root, lambda stmt: not isinstance(stmt, Block))


def defined(step: Any) -> set[Var]:
    """The scalar that a step names, or the tiles and arrays that it writes."""
    if type(step) is Bind:
        return {step.var}
    return {place.buffer.data for place in writes(step)} if isinstance(step, Block) else set()


def used(step: Stmt) -> set[Var]:
    if not isinstance(step, Block):
        return set().union(*(expr.variables for expr in step.expressions))
    arrays = {place.buffer.data for place in writes(step) if not is_tile(place)}
    return arrays.union(*(expr.variables for part in statements(step) for expr in part.expressions))


def has_effect(root: Stmt) -> bool:
    is_seen = any(type(stmt) in (Evaluate, AssertStmt) and stmt is not NOTHING for stmt in statements(root))
    return is_seen or not all(map(is_tile, writes(root)))


def remove_unread(body: Stmt) -> Stmt:
    makers, pending, needed = defaultdict(list), [], set[Var]()
    for step in steps(body):
        if isinstance(step, Block | Bind) and not has_effect(step):
            for variable in defined(step):
                makers[variable].append(step)
        else:
            pending.append(step)
    live = set(pending)
    while pending:
        for variable in used(pending.pop()) - needed:
            needed.add(variable)
            pending += makers[variable]
            live.update(makers[variable])
    dead = {step for each in makers.values() for step in each} - live

    def prune(stmt: Stmt) -> Task[Stmt]:
        is_idle = stmt in dead or (is_tile(stmt) and stmt.buffer.data not in needed)  # type: ignore[attr-defined]
        return NOTHING if is_idle else (yield from map_children(stmt, prune))

    return run(prune(body))


def as_one_store(body: Any) -> Any:
    """A masked load as one store of a choice. Any other body of a `Map` stays itself."""
    if type(body) is not IfThenElse or not all(map(is_tile, (body.then_case, body.else_case))):
        return body
    taken, other = (branch.value for branch in body.children)  # type: ignore[attr-defined]
    return body.then_case.replace(value=if_then_else(body.condition, taken, other))


def is_own_element(access: Any, block: Block) -> bool:
    """Whether `block` is at the same element of the tile as of its own shape."""
    return shape_of(access.buffer) == block.shape and same_items(access.indices, indices_of(block.shape))


def _can_wait(producer: Any, between: Sequence[Stmt], reader: Block) -> bool:
    """Whether what `producer` reads is still the same as `reader` runs."""
    changed = {place.buffer.data for stmt in between for place in writes(stmt)}
    overwritten = defined(reader)
    for load in reads(producer):
        data = load.buffer.data
        if data in changed or (data in overwritten and not is_own_element(load, reader)):
            return False
        if not is_tile(load) and any(map(has_effect, (*between, reader))):  # Any two arrays may overlap.
            return False
    return True


def _sink(body: Stmt, merge: Callable[[Any, BufferLoad, Any], Stmt | None]) -> Stmt:
    """Offer `merge` each statement whose tile is read by just one other, in the same sequence."""
    readers, writers = defaultdict(int), defaultdict(int)  # type: ignore[var-annotated]
    for step in steps(body):
        for counts, variables in ((readers, used(step)), (writers, defined(step))):
            for variable in variables:
                counts[variable] += 1

    def visit(parts: SeqStmt) -> Stmt:
        result: list[Any] = list(parts.seq)
        positions: dict[Var, int] = {}
        for position, step in enumerate(result):
            loads = reads(step) if isinstance(step, Block) else []
            for load in loads:
                at, reader = positions.get(load.buffer.data), result[position]
                if (
                    at is None
                    or not is_own_element(load, step)
                    or sum(x.buffer is load.buffer for x in loads) > 1
                ):
                    continue
                merged = merge(result[at], load, reader)
                if merged is not None and _can_wait(result[at], result[at + 1 : position], reader):
                    result[at], result[position] = NOTHING, merged
            positions.update(
                {each: position for each in defined(step) if readers[each] == writers[each] == 1}
            )
        return sequence(result)

    return rewrite(body, {SeqStmt: visit})


def accumulate_in_place(body: Stmt) -> Stmt:
    """`t = gemm(0, a, b)` and then `c = c + t` is `c = gemm(c, a, b)`."""

    def merge(product: Any, load: BufferLoad, reader: Any) -> Stmt | None:
        if type(product) is not Gemm or type(reader) is not Map or not is_tile(reader.body):
            return None
        store: Any = reader.body
        merged = product.replace(target=BufferLoad(store.buffer, store.indices))
        if type(store.value) is Add and is_const(product.initial, 0):
            others = [each for each in store.value.operands if each is not load]
            is_term = len(others) == 1 and load.buffer.data not in others[0].variables
            return merged.replace(initial=others[0]) if is_term else None
        return merged if store.value is load else None

    return _sink(body, merge)


def fuse_maps(body: Stmt) -> Stmt:
    """On a CPU, where a tile is in memory, a chain of maps becomes one loop."""

    def merge(producer: Any, load: BufferLoad, reader: Any) -> Stmt | None:
        store = as_one_store(producer.body) if type(producer) is Map else None
        if type(store) is not BufferStore or type(reader) is Gemm:
            return None
        inner = innermost_axis(producer.shape)
        if any(vector_axis(each) is not inner for each in (producer, reader)):
            return None

        def inline(expr: PrimExpr) -> PrimExpr:
            return rewrite_expr(expr, lambda node: store.value if node is load else node, touches_memory)

        return map_expressions(reader, inline)

    return _sink(body, merge)
