"""What holds a function back. A cause is named only if a rough model says that it costs real time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorsched.report.sites import Site

_WORTH_NAMING = 1 / 3  # Of the time, for all causes of one kind together.
_FEWEST_CYCLES = 20_000  # Below this the call itself is most of the time.
_MOST_OF_A_KIND = 3


class Finding(NamedTuple):
    kind: str
    stage: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class Suspect(NamedTuple):
    finding: Finding
    cycles: float  # That the remedy would save.


class Costs(NamedTuple):
    """Estimates, in cycles of the whole device."""

    total: float
    cycles: Mapping[Site, float]  # What would be saved if a site took no time.
    per_byte: float  # Of main memory.
    cached_bytes: int  # What is smaller than this need not go there.


def worst(suspects: Iterable[Suspect], costs: Costs) -> list[Finding]:
    """The dearest first."""
    by_kind: dict[str, dict[Finding, float]] = defaultdict(lambda: defaultdict(float))
    for finding, cycles in suspects:
        by_kind[finding.kind][finding] += cycles
    least, kept = max(_WORTH_NAMING * costs.total, _FEWEST_CYCLES), []
    for savings in by_kind.values():
        if sum(savings.values()) >= least:
            ranked = sorted(savings.items(), key=lambda pair: -pair[1])[:_MOST_OF_A_KIND]
            kept += [pair for pair in ranked if pair[1] >= ranked[0][1] / 4]
    return [finding for finding, _ in sorted(kept, key=lambda pair: -pair[1])]
