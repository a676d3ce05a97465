"""From tile programs to the loops of a CPU or the kernels of a GPU. The usual passes follow."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsched.analysis.banks import WARP, WIDEST_LOAD
from tensorsched.arith import Facts
from tensorsched.target import Target
from tensorsched.tir.blocks import Program
from tensorsched.tir.expr import Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import Stmt, is_thread_scope
from tensorsched.transform.tails import with_edges_apart
from tensorsched.transform.tensor_cores import Chip, Kernel, Selection
from tensorsched.transform.tiles.cpu import lower_for_cpu
from tensorsched.transform.tiles.fusion import accumulate_in_place, fuse_maps, remove_unread
from tensorsched.transform.tiles.gpu import lower_for_gpu
from tensorsched.transform.tiles.layouts import log2
from tensorsched.transform.tiles.ordering import order_accesses
from tensorsched.transform.tiles.prefetch import load_ahead
from tensorsched.transform.tiles.vectors import memory_accesses


class Vectors(NamedTuple):
    """A CPU's vectors."""

    bytes: int
    registers: int


def lower_programs(func: PrimFunc, target: Target, hardware: Vectors | Chip | None) -> PrimFunc:
    """`hardware` is None for a GPU that is not NVIDIA's."""
    attributes: dict[str, Any] = {}

    def lower(program: Any, facts: Facts) -> Stmt:
        grid, body = [], program.body
        while is_thread_scope(body):
            grid.append(body)
            (body,) = body.children
        body = accumulate_in_place(remove_unread(body))
        if isinstance(hardware, Vectors):
            return lower_for_cpu(grid, fuse_maps(body), *hardware)
        threads = 1 << log2(min(WARP * program.warps, target.max_num_threads))
        # A schedule's arrays are checked at the call, but a kernel is compiled for its pointers as they are.
        aligned: set[Var] = func.attrs.get("aligned", {x.buffer.data for x in memory_accesses(body)})
        if (
            hardware
            and threads >= WARP
            and any((selection := Selection(body, log2(threads), hardware)).among(body))
        ):
            kernel = Kernel(grid, body, selection, program.stages, facts, aligned)
            attributes["arch"] = (
                "sm_90a" if hardware.is_hopper else target.arch or f"sm_{hardware.capability}"
            )
            attributes.setdefault("alignments", {}).update(dict.fromkeys(kernel.host.relied_on, WIDEST_LOAD))
            return kernel.launch
        body = order_accesses(load_ahead(body) if program.stages > 1 else body)
        return lower_for_gpu(grid, body, threads, hardware is not None, aligned)

    body = Facts.of(func).rewrite(
        func.body, lambda stmt, facts: with_edges_apart(lower(stmt, facts)) if type(stmt) is Program else stmt
    )
    return func.with_body(body).with_attr(attributes)
