"""Finding cheap settings of a few knobs, by a model of their cost."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

Setting = tuple[int, ...]
IMPOSSIBLE = 1e30  # A cost. Times the excess over a limit, it still leads a search back inside.


def factors(extent: int, most: int) -> list[int]:
    """The tile extents worth trying along an axis: what divides it, and on a long one powers of two."""
    powers = [2**power for power in range(most.bit_length()) if 2**power < extent and extent > 9]
    divisors = [each for each in range(1, min(most, extent, 64) + 1) if extent % each == 0]
    return sorted({*powers, *divisors, *[extent] * (extent <= most)})


def blend(*costs: float) -> float:
    """The time of things that overlap: the longest decides, and the others still count a little."""
    return math.fsum(cost**3 for cost in costs) ** (1 / 3)


class Search:
    """Hill climbing. A move turns one knob, or trades one for another, as tile extents often must."""

    def __init__(
        self,
        options: Sequence[Sequence[int]],
        trades: Iterable[Sequence[int]],
        cost: Callable[[Setting], float],
    ) -> None:
        self.options, self.cost = options, cost
        movable = [[knob for knob in knobs if len(options[knob]) > 1] for knobs in trades]
        self.pairs = [pair for knobs in movable for pair in itertools.permutations(knobs, 2)]
        self.costs: dict[Setting, float] = {}

    def _nearest(self, knob: int, wanted: float) -> int:
        return min(self.options[knob], key=lambda option: abs(math.log((option + 0.01) / (wanted + 0.01))))

    def nearest(self, wanted: Sequence[float]) -> Setting:
        return tuple(self._nearest(knob, value) for knob, value in enumerate(wanted))

    def cost_of(self, setting: Setting) -> float:
        if setting not in self.costs:
            self.costs[setting] = self.cost(setting)
        return self.costs[setting]

    def _trades(self, setting: Setting) -> Iterator[Setting]:
        for up, down in self.pairs:
            traded = list(setting)
            traded[up], traded[down] = (
                self._nearest(up, setting[up] * 2),
                self._nearest(down, setting[down] / 2),
            )
            yield tuple(traded)

    def _turns(self, setting: Setting, knob: int) -> Iterator[Setting]:
        return ((*setting[:knob], option, *setting[knob + 1 :]) for option in self.options[knob])

    def around(self, setting: Setting) -> Iterator[Setting]:
        """The settings that are one move away."""
        for knob in range(len(self.options)):
            yield from self._turns(setting, knob)
        yield from self._trades(setting)

    def allows(self, setting: Setting) -> bool:
        return len(setting) == len(self.options) and all(map(operator.contains, self.options, setting))

    def climb(self, start: Sequence[float]) -> None:
        best, previous = self.nearest(start), None
        while best != previous:
            previous = best
            for knob in range(len(self.options)):
                best = min((best, *self._turns(best, knob)), key=self.cost_of)
            if best == previous:
                best = min((best, *self._trades(best)), key=self.cost_of)

    def ranked(self) -> list[tuple[float, Setting]]:
        """Every setting that has been tried, cheapest first."""
        return sorted((cost, setting) for setting, cost in self.costs.items())
