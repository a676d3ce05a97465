"""How the operands of a tiled group reach the registers of a GPU's threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsched.analysis.banks import WARP, WIDEST_LOAD, warp_cost
from tensorsched.auto.groups import Group, Operand
from tensorsched.auto.patterns import Pattern

_MOST_HELD = 256


class Tiling(NamedTuple):
    """The first two lists have an entry for each axis of the group."""

    registers: Sequence[int]  # What a thread covers at once.
    threads: Sequence[int]  # Along a reduction axis, how many such steps one panel of shared memory holds.
    repeats: int  # Virtual threads along the last spatial axis.
    shared: Sequence[int]  # For each operand, whether it goes through shared memory.


class Route(NamedTuple):
    operand: Operand
    along: int | None  # The axis of the tensor along which a thread reads runs,
    width: int  # how many elements it loads at once,
    wavefronts: float  # and what that costs its warp.
    is_held: bool  # Whether it gets a stage in registers.
    shared_bytes: int = 0  # The rest is for a route through shared memory.
    padding: tuple[int, int] = (1, 0)  # The stride of rows is the second modulo the first.
    fetch_width: int = 1
    fetches: float = 0  # How many of that width each thread makes for one panel.


class Block:
    """One block of a tiling."""

    def __init__(self, group: Group, tiling: Tiling) -> None:
        self.group, self.tiling, rank = group, tiling, group.rank
        self.tile = [a * b for a, b in zip(tiling.registers, tiling.threads, strict=True)]
        if group.last is not None:
            self.tile[group.last] *= tiling.repeats
        self.threads = math.prod(tiling.threads[:rank])
        self.warps = math.ceil(self.threads / WARP)
        counts = [math.ceil(a / b) for a, b in zip(group.extents, self.tile, strict=True)]
        self.count, self.panels = math.prod(counts[:rank]), math.prod(counts[rank:])
        self.is_pipelined = self.panels > 2
        self.routes = [
            self._through_shared(operand) if is_shared else self._direct(operand)
            for operand, is_shared in zip(group.operands, tiling.shared, strict=True)
        ]

    def held(self, pattern: Pattern) -> int:
        """How many elements one thread touches at once."""
        repeats = self.tiling.repeats if self.group.last in pattern.axes else 1
        return pattern.count(self.tiling.registers) * repeats

    def width(self, pattern: Pattern, dim: int | None, tile: Sequence[int], alignment: int, size: int) -> int:
        """The widest aligned access along `dim` by one who takes `tile` at a time."""
        if dim is None or pattern.dims[dim].blur or pattern.dims[dim].shift.terms:
            return 1
        slopes, extents = pattern.dims[dim].slopes, self.group.extents
        steps = [int(slope * tile[axis]) for axis, slope in slopes if tile[axis] < extents[axis]]
        width = math.gcd(max(WIDEST_LOAD // size, 1), alignment, *steps)
        return min(width, 1 << pattern.dims[dim].extent(tile).bit_length() - 1)

    def access(
        self, pattern: Pattern, strides: Sequence[float], size: int, width: int, is_shared: bool = False
    ) -> tuple[float, int]:
        """The wavefronts and sectors of a warp whose threads each access their own tile."""
        registers, threads = self.tiling.registers, self.tiling.threads
        steps = tuple(
            (threads[axis], round(abs(pattern.stride(axis, strides)) * registers[axis] * size))
            for axis in reversed(range(self.group.rank))
            if threads[axis] > 1
        )
        return warp_cost(steps, width * size, is_shared)

    def may_shift(self, axis: int) -> bool:
        """Whether the last block along an axis can end at the edge, and still load as widely as the rest."""
        return all(
            self.group.extents[axis] % math.gcd(each.alignment, WIDEST_LOAD // 4) == 0
            for each in self.group.operands
            if each.run_dim is not None and axis in dict(each.pattern.dims[each.run_dim].slopes)
        )

    def _may_hold(self, operand: Operand) -> bool:
        is_nested = any(user.is_long and user is not self.group.anchor for user in operand.users)
        fits = operand.pattern.count(self.tiling.registers) <= _MOST_HELD
        return operand.is_cacheable and fits and not is_nested

    def _direct(self, operand: Operand) -> Route:
        pattern, size, may_hold = operand.pattern, operand.bytes, self._may_hold(operand)
        along = operand.run_dim
        width = self.width(pattern, along, self.tiling.registers, operand.alignment, size) if may_hold else 1
        # Left among the arithmetic, the load of a padded element would become a branch.
        is_held = may_hold and (width > 1 or operand.is_invariant or operand.node.is_operand)
        wavefronts = self.access(pattern, operand.node.strides, size, width)[0]
        return Route(operand, along, width, wavefronts, is_held)

    def _through_shared(self, operand: Operand) -> Route:
        pattern, size, source = operand.pattern, operand.bytes, operand.run_dim
        extents, may_hold = pattern.extents(self.tile), self._may_hold(operand)
        dims = range(len(extents))
        widths = [self.width(pattern, dim, self.tiling.registers, 0, size) if may_hold else 1 for dim in dims]
        along = max(dims, key=lambda dim: (widths[dim], dim == source, dim))
        width = widths[along]
        fetch_width = self.width(pattern, source, self.tile, operand.alignment, size)
        fetch_width = math.gcd(fetch_width, extents[source or 0])
        fetches = math.prod(extents) / (self.threads * fetch_width)
        is_held = may_hold and (width > 1 or operand.is_invariant)

        def padded(padding: tuple[int, int]) -> Route:
            strides, stride = [1] * len(extents), extents[along] + (padding[1] - extents[along]) % padding[0]
            for dim in reversed(dims):
                if dim != along:
                    strides[dim], stride = stride, stride * extents[dim]
            wavefronts = self.access(pattern, strides, size, width, True)[0]
            return Route(
                operand, along, width, wavefronts, is_held, stride * size, padding, fetch_width, fetches
            )

        # An odd number of accesses to a row puts neighbouring rows in different banks. A transposing fetch
        # always needs that.
        unit = max(width, fetch_width if along == source else 1)
        paddings = ((unit, 0), (2 * unit, unit))[along != source :]
        return min(map(padded, paddings), key=lambda route: route.wavefronts)
