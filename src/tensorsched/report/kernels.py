"""Each kernel of a GPU function: its launch, what the assembler gave it, and how much of it fits at once."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorsched.analysis.banks import WARP
from tensorsched.analysis.cubin import Resources
from tensorsched.driver import chip_of, without_tiles
from tensorsched.error import Span
from tensorsched.report.sites import Site, Sites
from tensorsched.runtime.function import Function
from tensorsched.runtime.nvrtc import CudaKernels
from tensorsched.target import Target
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.tir.stmt import Stmt, is_thread_scope
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import map_children, statements
from tensorsched.transform.context import PassContext
from tensorsched.transform.pipeline import lower_module, prepare_module
from tensorsched.transform.tensor_cores import Chip

_SCHEDULERS, _REGISTERS_EACH, _REGISTER_STEP = 4, 2**14, 8  # Of a multiprocessor.
_RESERVED_BYTES = 1024  # Of shared memory, for each block.
# The most warps and blocks on a multiprocessor, by compute capability.
_MOST = {75: (32, 16), 80: (64, 32), 86: (48, 16), 87: (48, 16), 90: (64, 32), 100: (64, 32), 103: (64, 32)}
_MOST_OTHERWISE = (48, 24)


class Kernel(NamedTuple):
    """What cannot be told is None."""

    name: str  # The stages that it stores, or else its symbol.
    blocks: int | None = None
    threads: int | None = None  # Of a block.
    registers: int | None = None  # Of a thread.
    spilled_bytes: int | None = None  # Of a thread.
    shared_bytes: int | None = None  # Of a block.
    resident_blocks: int | None = None  # That fit on a multiprocessor.
    occupancy: float | None = None  # The share of a multiprocessor's warps that these make.
    limit: str | None = None  # Why no more fit: "registers", "shared memory", "warps" or "blocks".


def occupancy_of(chip: Chip, threads: int, resources: Resources) -> tuple[int, float, str]:
    """The last three fields of a `Kernel`."""
    (most_warps, most_blocks), warps = _MOST.get(chip.capability, _MOST_OTHERWISE), math.ceil(threads / WARP)
    registers = math.ceil(resources.registers / _REGISTER_STEP) * _REGISTER_STEP * WARP
    fitting = {
        "warps": most_warps // warps,
        "blocks": most_blocks,
        "registers": _REGISTERS_EACH // registers * _SCHEDULERS // warps,
        "shared memory": (chip.shared_bytes + _RESERVED_BYTES) // (resources.shared_bytes + _RESERVED_BYTES),
    }
    limit = min(fitting, key=fitting.__getitem__)
    return fitting[limit], fitting[limit] * warps / most_warps, limit


def _resources(function: Function) -> list[Resources]:
    return function.kernels.resources() if isinstance(function.kernels, CudaKernels) else []


def loaded_kernels(function: Function) -> list[Kernel]:
    """All that the machine code alone tells."""
    described = function.kernels.code.kernels if function.kernels else ()
    resources: list[Any] = _resources(function) or [()] * len(described)
    return [Kernel(x.symbol, None, None, *each) for x, each in zip(described, resources, strict=True)]


def _launches(func: PrimFunc) -> list[Stmt]:
    return list(filter(is_thread_scope, statements(func.body, lambda stmt: not is_thread_scope(stmt))))


def with_launches_marked(func: PrimFunc) -> PrimFunc:
    """Each launch with its number for a position, which stays with it as passes copy or drop it."""
    marks = {
        stmt: Span("launch", n) for n, launch in enumerate(_launches(func)) for stmt in statements(launch)
    }

    def visit(stmt: Stmt) -> Task[Stmt]:
        rebuilt = yield from map_children(stmt, visit)
        return rebuilt.replace(span=marks[stmt]) if is_thread_scope(stmt) else rebuilt

    return func.with_body(run(visit(func.body)))


def _by_launch(found: Sites) -> dict[Span | None, list[Site]]:
    grouped: dict[Span | None, list[Site]] = {}
    for site in found.sites:
        if site.place.launch is not None:
            grouped.setdefault(site.place.launch.span, []).append(site)
    return grouped


def _extent(site: Site, prefix: str) -> int:
    return round(math.prod(site.extents[x.variable] for x in site.loops if x.tag.startswith(prefix)))


def launched_kernels(function: Function, found: Sites, target: Target) -> Iterator[tuple[Kernel, list[Site]]]:
    """The kernels that a call launches, each with its sites among `found`, whose launches are marked."""
    # Block statements get their threads only as they are lowered, and kernels their numbers after that.
    with PassContext(), warnings.catch_warnings(action="ignore"):  # `build` has given any warning.
        lowered = lower_module(IRModule.from_expr(with_launches_marked(without_tiles(found.source, target))))
        prepared = prepare_module(lowered, target)["main"]
    final = Sites(prepared, found.sizes, only_launches=True)
    compiled: dict[Any, Kernel] = dict(zip(_launches(final.func), loaded_kernels(function), strict=True))
    written = _by_launch(found)
    for mark, copies in _by_launch(final).items():
        scopes, sites = max(copies, key=lambda site: site.count), written.get(mark, [])
        stored = [x.name for site in sites for x in site.accesses if x.is_store and x.data.scope == "global"]
        kernel = compiled[scopes.place.launch]
        threads = _extent(scopes, "threadIdx")
        name = ", ".join(dict.fromkeys(stored)) or kernel.name
        kernel = kernel._replace(name=name, blocks=_extent(scopes, "blockIdx"), threads=threads)
        if kernel.registers is not None:
            needs = Resources(*kernel[3:6])  # type: ignore[arg-type]
            kernel = Kernel(*kernel[:6], *occupancy_of(chip_of(target), threads, needs))
        yield kernel, sites
