"""Sizes that are known only at the call: the few cases that get a schedule each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tensorsched.tir.expr import IntImm, PrimExpr, Var
from tensorsched.tir.operators import all_of

Sizes = dict[Var, int]
_NARROW, _MOST_NARROW = 7, 3


def _precedence(shape: Sequence[PrimExpr]) -> tuple[bool, int, int]:
    """An extent such as `n // 128` says less about `n` than `n` itself does."""
    symbolic = [extent for extent in shape if extent.variables]
    return not all(isinstance(extent, Var) for extent in symbolic), -len(symbolic), -len(shape)


def _sizes_for(shapes: Sequence[Sequence[PrimExpr]], volume: int, least: int, given: Sizes) -> Sizes:
    """Values that give the tensors about `volume` elements. No plan can count on their dividing."""
    sizes = dict(given)
    for shape in sorted(shapes, key=_precedence):
        variables = [variable for extent in shape for variable in sorted(extent.variables, key=str)]
        if unknown := [variable for variable in variables if variable not in sizes]:
            known = math.prod(max(int(extent), 1) for extent in shape if type(extent) is IntImm)
            known *= math.prod(sizes.get(variable, 1) for variable in variables)
            start = max(round(0.95 * (volume / known) ** (1 / len(unknown))), least)
            size = next(each for each in itertools.count(start) if math.gcd(each, 30) == 1)
            sizes.update(dict.fromkeys(unknown, size))
    return sizes


def usual_sizes(shapes: Sequence[Sequence[PrimExpr]], volume: int) -> Sizes:
    return _sizes_for(shapes, volume, 61, {})


def special_cases(
    shapes: Sequence[Sequence[PrimExpr]], volume: int, with_narrow: bool
) -> Iterator[tuple[PrimExpr, Sizes]]:
    """Small tensors, and then large ones that are narrow along one axis. `volume` is a usual tensor's."""
    small, usual = _sizes_for(shapes, volume // 512, _NARROW, {}), usual_sizes(shapes, volume)
    if small:
        yield all_of(*(each <= math.isqrt(size * usual[each]) for each, size in small.items())), small
    for variable in small if with_narrow and 1 < len(small) <= _MOST_NARROW else ():
        yield variable <= 2 * _NARROW + 2, _sizes_for(shapes, volume, 61, {variable: _NARROW})
