"""Causes on a GPU: what a warp's accesses cost, and launches that leave the device idle or spill."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorsched.analysis.banks import LINE, SECTOR, WARP, warp_cost
from tensorsched.auto.hardware import Gpu
from tensorsched.report.findings import Costs, Finding, Suspect
from tensorsched.report.kernels import Kernel
from tensorsched.report.points import evaluated, passing
from tensorsched.report.sites import Access, Site
from tensorsched.report.units import counted, scaled
from tensorsched.report.work import Work
from tensorsched.tir.axis import THREAD_TAGS
from tensorsched.tir.calls import fragment_call
from tensorsched.tir.stmt import ForKind

# What a multiprocessor does in a cycle: operations, multiply-adds on tensor cores, bytes of main memory.
_OPERATIONS, _PRODUCTS, _BYTES = 128, 2048, 14
_SCHEDULERS = 4  # Of a multiprocessor. Each needs a warp.
_HARMLESS_STACK = 128  # Bytes. The rare path of a sine takes some, and so do a few idle values.
_CACHED_BYTES = 2**23
_WARPS_TRIED = 8


def _steps(addresses: np.ndarray) -> tuple[tuple[int, int], ...] | None:
    """The addresses of a warp's lanes as counts and steps, if they are that regular."""
    steps, rest, rebuilt = [], addresses, addresses[:1]
    while len(rest) > 1:
        distances = np.diff(rest)
        count = 1 + int(np.argmin(np.append(distances == distances[0], False)))
        steps.append((count, int(distances[0])))
        rest, rebuilt = rest[::count], np.add.outer(np.arange(count) * distances[0], rebuilt).ravel()
    return tuple(steps) if np.array_equal(rebuilt[: len(addresses)], addresses) else None


def _warps(site: Site, access: Access) -> Iterator[tuple[np.ndarray, int]]:
    """For the first warp of a few blocks: the addresses of its active lanes, and the bytes of each."""
    threads = [loop for tag in THREAD_TAGS for loop in site.loops if loop.tag == tag]
    extents = [round(site.extents[loop.variable]) for loop in threads]
    lanes = np.arange(min(math.prod(extents), WARP))
    own = {x.variable: lanes // math.prod(extents[:n]) % extents[n] for n, x in enumerate(threads)}
    element = access.bytes // access.offset.dtype.lanes
    vectors = [x.variable for x in site.loops if x.kind is ForKind.VECTORIZED]
    points = len(site.sample[site.loops[0].variable])
    for point in range(0, points, max(points // _WARPS_TRIED, 1)):
        values = {**site.sizes, **{x.variable: site.sample[x.variable][point] for x in site.loops}, **own}
        values.update(dict.fromkeys(vectors, 0))
        addresses = np.broadcast_to(evaluated(access.offset, values)[:, 0], len(lanes)) * element
        width = access.bytes
        for variable in vectors:
            if evaluated(access.offset, {**values, variable: 1})[0, 0] * element - addresses[0] == width:
                width *= round(site.extents[variable])
        if len(active := addresses[passing(site.place.conditions, values, len(lanes))]):
            yield active, width


def _access_cost(site: Site, access: Access) -> tuple[float, Suspect | None]:
    """The cycles of one multiprocessor that an access takes, and how many of those are wasted."""
    is_shared, runs, costs = access.data.scope.startswith("shared"), site.runs(access), []
    for addresses, width in _warps(site, access) if site.can_follow(access) else ():
        if (steps := _steps(addresses)) is not None:
            distinct = len(set(addresses)) * width
            fewest = max(math.ceil(distinct / LINE), width / 8)
            costs.append((*warp_cost(steps, width, is_shared), fewest, distinct, len(addresses) * width))
    if not costs:
        return runs / WARP, None
    rounds, sectors, least, wanted, moved = np.median(costs, axis=0)
    requests, subject = runs * access.bytes / moved, f"Stage {site.stage} {access.verb} {access.name}"
    if is_shared and rounds >= 2 * least:
        finding = Finding(
            "bank conflicts",
            site.stage,
            f"{subject} with {rounds / least:.0f}-way bank conflicts in shared memory.",
            f"Pad the rows of {access.name} with storage_align, or let threadIdx.x run along its last axis.",
        )
    elif not is_shared and sectors * SECTOR >= 2 * max(wanted, SECTOR):
        finding = Finding(
            "uncoalesced",
            site.stage,
            f"{subject} uncoalesced: a warp moves {scaled(sectors * SECTOR, 'B')} for the "
            f"{scaled(wanted, 'B')} that it needs.",
            f"Bind the axis that runs along the rows of {access.name} to threadIdx.x, or pass a tile of it "
            "through shared memory.",
        )
    else:
        return requests * rounds, None
    return requests * rounds, Suspect(finding, requests * (rounds - least))


def _idle(kernel: Kernel, gpu: Gpu, is_in_blocks: bool) -> Iterator[tuple[Finding, float]]:
    """Ways in which a launch leaves the device idle, each with the share that it does use."""
    name, resident = kernel.name, kernel.resident_blocks
    blocks, threads = kernel.blocks or 1, kernel.threads or 1
    if 2 * blocks <= gpu.multiprocessors:
        cause = (
            f"The kernel of {name} has {counted(blocks, 'block')} for {gpu.multiprocessors} multiprocessors."
        )
        remedy = "Use smaller tiles, bind more axes to blockIdx, or rfactor a long reduction."
        yield Finding("few blocks", name, cause, remedy), blocks / gpu.multiprocessors
    if 2 * threads <= WARP:
        cause = (
            f"The kernel of {name} has {counted(threads, 'thread')} a block, but a warp has room for {WARP}."
        )
        yield (
            Finding("few threads", name, cause, "Bind 128 or more iterations to threadIdx.x."),
            threads / WARP,
        )
    elif resident and not is_in_blocks and (warps := resident * math.ceil(threads / WARP)) < _SCHEDULERS:
        cause = (
            f"The kernel of {name} needs so much {kernel.limit} that a multiprocessor runs only "
            f"{counted(warps, 'warp')} of it."
        )
        remedy = "Give a block more threads, or smaller tiles."
        yield Finding("few threads", name, cause, remedy), warps / _SCHEDULERS


def _spills(kernel: Kernel) -> Finding:
    return Finding(
        "spills",
        kernel.name,
        f"The kernel of {kernel.name} spills {scaled(kernel.spilled_bytes or 0, 'B')} a thread to local "
        f"memory, beside its {kernel.registers} registers.",
        "Give each thread a smaller tile, and unroll the loops that index its local stages.",
    )


class OnGpu:
    def __init__(self, work: Work, gpu: Gpu, kernels: Sequence[tuple[Kernel, list[Site]]]) -> None:
        self.work, self.gpu = work, gpu
        self.suspects: list[Suspect] = []
        self.cycles = dict.fromkeys(work.sites, 0.0)
        total = sum(self._cycles(kernel, sites) for kernel, sites in kernels)
        self.costs = Costs(total, self.cycles, 1 / (_BYTES * gpu.multiprocessors), _CACHED_BYTES)

    def _cycles(self, kernel: Kernel, sites: Sequence[Site]) -> float:
        work, cycles, suspects = self.work, {}, []
        for site in sites:
            cycles[site] = work.operations[site] / _OPERATIONS + work.products[site] / _PRODUCTS
            is_plain = not site.is_in_blocks and fragment_call(site.stmt) is None
            for access in site.accesses if is_plain else ():
                if access.data.scope != "local":
                    cost, suspect = _access_cost(site, access)
                    cycles[site] += cost
                    suspects += [suspect] if suspect else []
        idle = list(_idle(kernel, self.gpu, any(site.is_in_blocks for site in sites)))
        scale = 1 / (self.gpu.multiprocessors * math.prod(share for _, share in idle))
        # Warps work while others wait for memory, so only what takes longer than that shows.
        busy, waiting = sum(cycles.values()), sum(work.bytes[site] for site in sites) / _BYTES
        total, showing = scale * max(busy, waiting), scale * max(busy - waiting, 0) / max(busy, 1)
        self.cycles |= {site: each * showing for site, each in cycles.items()}
        self.suspects += [each._replace(cycles=each.cycles * showing) for each in suspects]
        self.suspects += [Suspect(finding, total * (1 - share)) for finding, share in idle]
        if (kernel.spilled_bytes or 0) > _HARMLESS_STACK:  # Nothing tells how often they are used.
            self.suspects.append(Suspect(_spills(kernel), total))
        return total
