"""Numbers as people read them."""

from __future__ import annotations

_PREFIXES = {-3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


def scaled(amount: float, unit: str) -> str:
    """Three digits and a prefix, as in "1.5 MB"."""
    amount = float(f"{amount:.3g}")
    power = max((power for power in _PREFIXES if amount >= 1000.0**power), default=0)
    return f"{amount / 1000.0**power:.3g} {_PREFIXES[power]}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
