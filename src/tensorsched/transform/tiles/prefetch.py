"""In a loop of products, load the next iteration's tiles before working on this one's."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.blocks import Bind, Gemm, Map, fill, new_tile, writes
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var
from tensorsched.tir.stmt import For, Stmt, guarded, sequence, stmt_list
from tensorsched.tir.traverse import substitute_expr
from tensorsched.tir.walk import redirect, rewrite, substitute_stmt
from tensorsched.transform.tiles.fusion import defined, has_effect, steps, used
from tensorsched.transform.tiles.vectors import memory_accesses


def _filling(load: Stmt, old: Buffer, new: BufferLoad) -> Stmt:
    return redirect(load, lambda access: new if access.buffer is old else None)


def _pipelined(loop: For) -> Stmt:
    parts: list[Any] = stmt_list(loop.body)
    if not any(type(part) is Gemm for part in parts) or has_effect(loop.body):
        return loop
    changing = set().union(*map(defined, steps(loop.body)))
    scalars: dict[Var, PrimExpr] = {}
    loads, copies, rest = [], [], []
    for part in parts:
        if type(part) is Bind and not part.value.reads and part.var.dtype.kind != "handle":
            scalars[part.var] = substitute_expr(part.value, scalars)
        is_load = type(part) is Map and memory_accesses(part)
        if not is_load or used(load := substitute_stmt(part, scalars)) & changing:
            rest.append(part)
            continue
        store = next(writes(load))
        ahead = new_tile(part.shape, store.buffer.dtype, f"{store.buffer.name}.next")
        loads.append(_filling(load, store.buffer, ahead))
        copies.append(fill(BufferLoad(store.buffer, store.indices), ahead))

    def at(step: PrimExpr) -> Stmt:
        return guarded(step < loop.min + loop.extent, substitute_stmt(sequence(loads), {loop.loop_var: step}))

    if not loads:
        return loop
    return sequence([at(loop.min), loop.replace(body=sequence([*copies, at(loop.loop_var + 1), *rest]))])


def load_ahead(body: Stmt) -> Stmt:
    return rewrite(body, {For: _pipelined})
