"""Causes on a CPU: loops that are scalar, use the cores badly, or stride through memory."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from tensorsched.auto.flow import SHORT_REDUCTION
from tensorsched.auto.hardware import Cpu
from tensorsched.report.findings import Costs, Finding, Suspect
from tensorsched.report.points import Loop, evaluated
from tensorsched.report.sites import Access, Site
from tensorsched.report.units import counted, scaled
from tensorsched.report.work import Work
from tensorsched.runtime.function import Function
from tensorsched.tir.expr import Add, BufferLoad
from tensorsched.tir.stmt import BufferStore, Evaluate, ForKind

_LINE, _KEPT_LINES = 64, 128  # Of a cache: the bytes of a line, and how many that lie far apart it keeps.
_ISSUED, _CHAINED, _MISSED = 0.5, 3, 2  # Cycles: of an instruction, of a sum's next step, of a far access.
_HANDED_OUT = 1000  # Cycles to start a parallel loop and to wait for its end.
_BYTES_A_CYCLE, _CORES_TO_FILL_MEMORY = 10, 8
# Any instruction on a vector but those that only move data.
_VECTOR_ARITHMETIC = re.compile(
    r"= (?!load|phi|shuffle|insert|extract|bitcast|alloca|getelement)[a-z ]+ <\d+ x "
)


def _step(site: Site, access: Access, loop: Loop) -> float:
    """The bytes that an access usually moves by from one iteration to the next."""
    moved = {**site.sample, loop.variable: site.sample[loop.variable] + 1}
    distances = evaluated(access.offset, moved) - evaluated(access.offset, site.sample)
    return float(np.median(abs(distances))) * access.bytes / access.offset.dtype.lanes


def _turning(site: Site) -> list[Loop]:
    return [loop for loop in site.loops if site.extents[loop.variable] > 1]


def _far_loop(site: Site, access: Access, cached_bytes: int) -> Loop | None:
    """The loop that takes an access to a new line each time, if lines are gone before they are used again."""
    far: list[Loop] = []
    for loop in reversed(_turning(site)):
        if (step := _step(site, access, loop)) >= _LINE and access.bytes < _LINE / 2:
            far.append(loop)
        elif step:
            break
    lines = math.prod(site.extents[loop.variable] for loop in far)
    span = sum(_step(site, access, loop) * (site.extents[loop.variable] - 1) for loop in far)
    return far[0] if lines > _KEPT_LINES and span > cached_bytes else None


class OnCpu:
    def __init__(self, work: Work, cpu: Cpu, function: Function) -> None:
        self.work, self.cpu, self.function = work, cpu, function
        self.suspects: list[Suspect] = []
        per_byte = 1 / (_BYTES_A_CYCLE * min(cpu.cores, _CORES_TO_FILL_MEMORY))
        cycles = {site: self._cycles(site) for site in work.sites}
        starts = list(self._starts())
        self.suspects += starts
        total = sum(cycles.values()) + sum(each.cycles for each in starts)
        self.costs = Costs(total, cycles, per_byte, cpu.second_cache * cpu.cores)

    @functools.cached_property
    def _has_no_vectors(self) -> bool:
        """LLVM vectorizes some loops unasked, so only its output can tell."""
        is_llvm = self.function.program.host.language == "llvm"
        return is_llvm and not _VECTOR_ARITHMETIC.search(self.function.get_source("ll"))

    def _scalar(self, site: Site) -> Finding | None:
        stmt, loops = site.stmt, _turning(site)
        if not loops or not self.work.operations[site] or stmt.expressions[0].dtype.lanes > 1:
            return None
        inner = loops[-1]
        name, is_asked = inner.variable.name, any(loop.kind is ForKind.VECTORIZED for loop in loops)
        cause = f"Stage {site.stage} is scalar: its innermost loop, {name},"
        if not is_asked and self._is_chain(site):
            return Finding(
                "scalar",
                site.stage,
                f"{cause} adds one term after another.",
                f"Reorder a spatial axis inside {name} and vectorize it, or rfactor a piece of {name} into "
                "lanes.",
            )
        if not self._has_no_vectors:
            return None
        if is_asked:
            remedy = "Move extern calls out of the loop, and leave tir.disable_vectorize off."
            return Finding("scalar", site.stage, f"{cause} stays so in spite of vectorize.", remedy)
        lanes = self.cpu.lanes(stmt.expressions[0].dtype.bytes)
        remedy = f"Split a spatial axis by {lanes} or a multiple, reorder that piece last, and vectorize it."
        return Finding("scalar", site.stage, f"{cause} works on one element at a time.", remedy)

    @staticmethod
    def _is_chain(site: Site) -> bool:
        """Whether its innermost loops are a long sum of floats, which no native compiler may regroup."""
        stmt = site.stmt
        if type(stmt) is not BufferStore or type(stmt.value) is not Add or not stmt.value.dtype.is_float:
            return False
        adds_to_itself = any(x is BufferLoad(stmt.buffer, stmt.indices) for x in stmt.value.operands)
        moving = site.accesses[-1].offset.variables
        summing = itertools.takewhile(lambda loop: loop.variable not in moving, reversed(_turning(site)))
        return adds_to_itself and math.prod(site.extents[x.variable] for x in summing) > 2 * SHORT_REDUCTION

    def _strided(self, site: Site) -> Iterator[Suspect]:
        for access in filter(site.can_follow, site.accesses):
            if loop := _far_loop(site, access, self.cpu.first_cache):
                name, step = loop.variable.name, scaled(_step(site, access, loop), "B")
                finding = Finding(
                    "strided",
                    site.stage,
                    f"Stage {site.stage} {access.verb} {access.name} with a stride of {step} along {name}, "
                    "so each element takes a cache line of its own.",
                    f"Reorder the loop that runs along the last axis of {access.name} inside {name}, or tile "
                    "both.",
                )
                yield Suspect(finding, site.runs(access) * _MISSED)

    def _serial(self, site: Site, tasks: int) -> Finding:
        stage, cores = site.stage, self.cpu.cores
        if any(loop.kind is ForKind.PARALLEL for loop in site.loops):
            cause = f"Stage {stage} has only {counted(tasks, 'parallel iteration')} for {cores} cores."
            return Finding("serial", stage, cause, "Fuse more axes into the parallel loop.")
        return Finding(
            "serial",
            stage,
            f"Stage {stage} has no parallel loop, so it runs on one of {cores} cores.",
            "Mark an outer spatial axis with parallel. If there is none, rfactor the reduction to make one.",
        )

    def _starts(self) -> Iterator[Suspect]:
        """What it costs to start a parallel loop anew in each iteration of the loops around it."""
        seen = set()
        for site in self.work.sites if self.cpu.cores > 1 else ():
            depth = next((n for n, loop in enumerate(site.loops) if loop.kind is ForKind.PARALLEL), 0)
            if not depth or (variable := site.loops[depth].variable) in seen:
                continue
            seen.add(variable)
            if (count := round(math.prod(site.extents[x.variable] for x in site.loops[:depth]))) > 1:
                finding = Finding(
                    "short tasks",
                    site.stage,
                    f"Stage {site.stage} starts its parallel loop, {variable.name}, {count:,} times, and "
                    "each is too short to pay for that.",
                    "Move parallel to an outer axis, or else leave it out.",
                )
                yield Suspect(finding, count * _HANDED_OUT)

    def _cycles(self, site: Site) -> float:
        lanes, suspects = self.cpu.lanes(site.stmt.expressions[0].dtype.scalar.bytes), []
        moves = sum(site.runs(access) * access.offset.dtype.lanes for access in site.accesses)
        cycles = _ISSUED * max(self.work.operations[site], moves / 2) / lanes
        if not site.is_in_blocks:
            if scalar := self._scalar(site):
                chained = _CHAINED * site.count * self._is_chain(site)
                suspects.append(Suspect(scalar, max(cycles * lanes, chained) - cycles))
            suspects += self._strided(site)
        cycles += sum(each.cycles for each in suspects)
        parallel = [site.extents[loop.variable] for loop in site.loops if loop.kind is ForKind.PARALLEL]
        tasks = round(parallel[0]) if parallel else 1
        self.suspects += [each._replace(cycles=each.cycles / min(tasks, self.cpu.cores)) for each in suspects]

        def spread(cores: int) -> float:
            return cycles / cores + self.work.bytes[site] / _BYTES_A_CYCLE / min(cores, _CORES_TO_FILL_MEMORY)

        taken = spread(min(tasks, self.cpu.cores))
        if 2 * tasks <= self.cpu.cores and site.loops and type(site.stmt) is not Evaluate:
            self.suspects.append(Suspect(self._serial(site, tasks), taken - spread(self.cpu.cores)))
        return taken
