"""Which elements of a tensor a tile touches, as a function of the tile's extents."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorsched.arith import ZERO, Form
from tensorsched.arith.form import Compound
from tensorsched.auto.flow import Node, slope_of
from tensorsched.tir.expr import FloorDiv, Max, Min, Var

SCATTERED = 100  # The blur of an index that may lie anywhere.


class Dim(NamedTuple):
    """The indices along one axis of a tensor: `sum(slope * tile axis) + shift`, plus `low` to `high`."""

    slopes: tuple[tuple[int, float], ...] = ()
    low: float = 0
    high: float = 0
    shift: Form = ZERO  # In sizes that are known only at the call.
    blur: int = 0  # How many clamps and divisions lie on the way. With none, the rest is exact.

    def extent(self, tile: Sequence[int]) -> int:
        reach = self.high - self.low
        for axis, slope in self.slopes:
            reach += abs(slope) * (tile[axis] - 1)
        return math.ceil(reach) + 1

    @property
    def axis(self) -> int | None:
        """The tile axis that it simply follows, if any."""
        is_plain = (
            len(self.slopes) == 1 and self.slopes[0][1] == 1 and not (self.low or self.high or self.blur)
        )
        return self.slopes[0][0] if is_plain and self.shift == ZERO else None


def _blur(index: Form, places: Mapping[Var, Dim]) -> int:
    if not all(isinstance(leaf, Var) for leaf in index.leaves()):
        return SCATTERED  # It is loaded, or worked out in a way that no form describes.
    blur = 0
    for atom in index.terms:
        if type(atom) is Compound and (atom.kind in (Min, Max) or (atom.kind is FloorDiv and atom.b.value)):
            moving = [side for side in (atom.a, atom.b) if not side.variables.isdisjoint(places)]
            blur = max(
                blur, SCATTERED if len(moving) > 1 else max([1, *(_blur(side, places) for side in moving)])
            )
        elif not isinstance(atom, Var) and not atom.variables.isdisjoint(places):
            blur = SCATTERED
    return blur


def _offset(index: Form, places: Mapping[Var, Dim]) -> float:
    """The constant part of an index, looking through its clamps and divisions."""
    offset: float = index.constant
    for atom, coefficient in index.terms.items():
        if type(atom) is Compound and atom.kind in (Min, Max, FloorDiv):
            side = atom.b if atom.a.variables.isdisjoint(places) else atom.a
            offset += coefficient * _offset(side, places) / ((atom.kind is FloorDiv and atom.b.value) or 1)
    return offset


def dim_of(index: Form, places: Mapping[Var, Dim]) -> Dim:
    """Where `index` goes while each of its variables goes through its place."""
    slopes: dict[int, float] = {}
    low = high = _offset(index, places)
    shift, inherited = index.partition(lambda atom, _: atom.variables.isdisjoint(places))[0], 0
    for variable in index.variables & places.keys():
        slope, place = slope_of(index, variable), places[variable]
        for axis, inner in place.slopes:
            slopes[axis] = slopes.get(axis, 0) + slope * inner
        low, high = (
            low + min(slope * place.low, slope * place.high),
            high + max(slope * place.low, slope * place.high),
        )
        shift, inherited = shift.plus(place.shift, round(slope)), max(inherited, place.blur)
    moving = tuple(sorted((axis, slope) for axis, slope in slopes.items() if slope))
    return Dim(moving, low, high, shift, _blur(index, places) + inherited)


@dataclass(eq=False)
class Pattern:
    dims: tuple[Dim, ...]
    shape: tuple[int, ...]
    _extents: dict[tuple[int, ...], list[int]] = field(default_factory=dict)  # A search asks again and again.

    def extents(self, tile: Sequence[int]) -> list[int]:
        if (key := tuple(tile)) not in self._extents:
            pairs = zip(self.dims, self.shape, strict=True)
            self._extents[key] = [min(dim.extent(tile), size) for dim, size in pairs]
        return self._extents[key].copy()

    def count(self, tile: Sequence[int]) -> int:
        return math.prod(self.extents(tile))

    @functools.cached_property
    def axes(self) -> set[int]:
        return {axis for dim in self.dims for axis, _ in dim.slopes}

    @property
    def blur(self) -> int:
        return max((dim.blur for dim in self.dims), default=0)

    @functools.cached_property
    def has_halo(self) -> bool:
        """Whether neighbouring tiles overlap."""
        return any(
            dim.slopes and (dim.high > dim.low or len(dim.slopes) > 1 or dim.blur) for dim in self.dims
        )

    @property
    def course(self) -> object:
        """Equal for patterns that keep a fixed distance apart."""
        return tuple((dim.slopes, dim.shift) for dim in self.dims)

    def dim_along(self, axis: int) -> int | None:
        """The last axis of the tensor that the tile's `axis` moves."""
        return max((n for n, dim in enumerate(self.dims) if axis in dict(dim.slopes)), default=None)

    def stride(self, axis: int, strides: Sequence[float]) -> float:
        pairs = zip(self.dims, strides, strict=True)
        return sum([slope * stride for dim, stride in pairs for each, slope in dim.slopes if each == axis])


def joined(patterns: Sequence[Pattern], node: Node) -> Pattern:
    """The least pattern that holds all of `patterns`. Where they drift apart, that is the whole axis."""
    dims = []
    for axis, each in enumerate(zip(*(pattern.dims for pattern in patterns), strict=True)):
        if len({(dim.slopes, dim.shift) for dim in each}) == 1:
            low, high = min(dim.low for dim in each), max(dim.high for dim in each)
            dims.append(each[0]._replace(low=low, high=high, blur=max(dim.blur for dim in each)))
        else:
            dims.append(Dim(high=node.shape[axis] - 1, blur=SCATTERED if node.sizes[axis].terms else 0))
    return Pattern(tuple(dims), tuple(node.shape))


def run_length(extents: Sequence[int], node: Node) -> float:
    """How many elements of a box lie side by side in memory."""
    run = 1.0
    for stride, extent in sorted(zip(map(abs, node.strides), extents, strict=True)):
        if stride and stride <= run * 1.25:
            run = max(run, stride * extent)
    return run
