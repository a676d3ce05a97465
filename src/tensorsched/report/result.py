"""A report's numbers, and how it reads in a terminal and in a notebook."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

from tensorsched.report.findings import Finding
from tensorsched.report.kernels import Kernel
from tensorsched.report.pictures import plot_roofline
from tensorsched.report.roofs import Roofline
from tensorsched.report.units import counted, scaled

_WIDTH = 100


def _described(kernel: Kernel) -> str:
    parts = []
    if kernel.blocks is not None and kernel.threads is not None:
        parts.append(f"{counted(kernel.blocks, 'block')} of {counted(kernel.threads, 'thread')}")
    if kernel.registers is not None:
        spills = f"{scaled(kernel.spilled_bytes, 'B')} spilled" if kernel.spilled_bytes else "no spills"
        parts += [f"{kernel.registers} registers", spills, f"{scaled(kernel.shared_bytes or 0, 'B')} shared"]
    if kernel.occupancy is not None:
        limit = f" (set by {kernel.limit})" if kernel.occupancy < 1 else ""
        parts.append(f"occupancy {kernel.occupancy:.0%}{limit}")
    return ", ".join(parts) or "nothing is known"


@dataclass(repr=False)
class Report:
    """One call of a function. What cannot be told is None, and `notes` says why."""

    name: str
    target: str
    sizes: dict[str, Any]
    seconds: float | None = None
    bytes: int = 0
    operations: int | None = None  # A multiply-add is one.
    tensor_operations: int | None = None  # Multiply-adds on tensor cores, which `operations` leaves out.
    roofline: Roofline | None = None
    kernels: list[Kernel] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def shares(self) -> dict[str, float]:
        """How much of each roof it reaches: of "memory", "arithmetic" and "tensor cores"."""
        if self.roofline is None or self.seconds is None:
            return {}
        pairs = {
            "memory": (self.bytes, self.roofline.bandwidth),
            "arithmetic": (self.operations, self.roofline.operations),
            "tensor cores": (self.tensor_operations, self.roofline.tensor_operations),
        }
        return {
            x: amount / self.seconds / rate
            for x, (amount, rate) in pairs.items()
            if amount is not None and rate
        }

    @property
    def bound(self) -> str | None:
        """The roof that it is nearest to."""
        return max(self.shares, key=self.shares.__getitem__, default=None)

    def plot(self, axes: Any = None) -> Any:
        """Draw it under its roofline, on Matplotlib's `axes` or on new ones, and return them."""
        return plot_roofline(self, axes)

    def _title(self) -> str:
        sizes = "".join(f", {name} = {value}" for name, value in self.sizes.items())
        return f"{self.name} for {self.target}{f' on {self.roofline.device}' if self.roofline else ''}{sizes}"

    def _amount(self, amount: int, unit: str, roof: str) -> str:
        if roof not in self.shares or not self.seconds or not amount:
            return scaled(amount, unit)
        rate, share = amount / self.seconds, self.shares[roof]
        rates = f"{scaled(rate, f'{unit}/s')}, {share:.0%} of the roof's {scaled(rate / share, f'{unit}/s')}"
        return f"{scaled(amount, unit)} at {rates}"

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("time", scaled(self.seconds, "s"))] if self.seconds is not None else []
        rows.append(("memory", self._amount(self.bytes, "B", "memory")))
        for roof, amount in (("arithmetic", self.operations), ("tensor cores", self.tensor_operations)):
            rows += [(roof, self._amount(amount, "op", roof))] if amount else []
        rows += [("kernel", f"{kernel.name}: {_described(kernel)}") for kernel in self.kernels]
        rows += [(finding.kind, str(finding)) for finding in self.findings]
        if self.operations is not None and not self.findings:
            rows.append(("schedule", "None of the usual faults stands out."))
        return rows + [("note", note) for note in self.notes]

    def __repr__(self) -> str:
        rows = self._rows()
        indent = 4 + max(len(label) for label, _ in rows)
        lines = [
            textwrap.fill(
                text, _WIDTH, initial_indent=f"  {label}".ljust(indent), subsequent_indent=" " * indent
            )
            for label, text in rows
        ]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left; vertical-align: top"'
        rows = "".join(
            f"<tr><th {left}>{html.escape(label)}</th><td {left}>{html.escape(text)}</td></tr>"
            for label, text in self._rows()
        )
        return f"<table><caption {left}>{html.escape(self._title())}</caption>{rows}</table>"
