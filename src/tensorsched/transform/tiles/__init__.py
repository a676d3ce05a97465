"""From block statements to the loops of a CPU or the threads of a GPU. The usual passes follow."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import is_thread_scope
from tensorsched.transform.tiles.cpu import lower_for_cpu
from tensorsched.transform.tiles.fusion import accumulate_in_place, fuse_maps, remove_unread
from tensorsched.transform.tiles.gpu import lower_for_gpu
from tensorsched.transform.tiles.ordering import order_accesses
from tensorsched.transform.tiles.prefetch import load_ahead


def _parts(func: PrimFunc) -> tuple[list[Any], Any]:
    """The scopes of the grid, and one program."""
    grid, body = [], func.body
    while is_thread_scope(body):
        grid.append(body)
        (body,) = body.children
    return grid, accumulate_in_place(remove_unread(body))


def tiles_on_cpu(func: PrimFunc, vector_bytes: int, registers: int) -> PrimFunc:
    grid, body = _parts(func)
    return func.with_body(lower_for_cpu(grid, fuse_maps(body), vector_bytes, registers))


def tiles_on_gpu(func: PrimFunc, threads: int, has_shuffles: bool, stages: int) -> PrimFunc:
    grid, body = _parts(func)
    body = order_accesses(load_ahead(body) if stages > 1 else body)
    return func.with_body(lower_for_gpu(grid, body, threads, has_shuffles, func.attrs["aligned"]))
