"""Instruments: objects that a `PassContext` tells of every pass that runs."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING, Any

from tensorsched.error import TVMError
from tensorsched.tir.function import IRModule

if TYPE_CHECKING:
    from tensorsched.transform.context import PassInfo


class PassInstrument:
    """The hooks, of which an instrument overrides those that it needs."""

    def enter_pass_ctx(self) -> None:
        """Called when the context's `with` block begins."""

    def exit_pass_ctx(self) -> None:
        """Called when it ends."""

    def should_run(self, mod: IRModule, info: PassInfo) -> bool:
        """Whether a pass runs. It is not asked of a pass that a right answer needs."""
        return True

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        """Called with the module that a pass is about to receive."""

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        """Called with the module that a pass has made."""


def pass_instrument(pi_cls: type | None = None) -> Any:
    """Make instruments of a class that defines some of `PassInstrument`'s hooks."""
    if pi_cls is None:
        return pass_instrument
    if not isinstance(pi_cls, type):
        raise TVMError(f"pass_instrument marks a class, not {pi_cls!r}.")
    return functools.update_wrapper(type(pi_cls.__name__, (pi_cls, PassInstrument), {}), pi_cls, updated=())


class PassTimingInstrument(PassInstrument):
    """Times every pass. `render` gives the table."""

    def __init__(self) -> None:
        self.enter_pass_ctx()

    def enter_pass_ctx(self) -> None:
        self._lines: list[str] = []
        self._running: list[tuple[PassInfo, int, float]] = []  # With each pass's line and start.

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        self._running.append((info, len(self._lines), time.perf_counter()))
        self._lines.append("")

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        while self._running[-1][0] is not info:
            self._running.pop()  # That pass raised.
        _, line, start = self._running.pop()
        microseconds = (time.perf_counter() - start) * 1e6
        self._lines[line] = f"{'  ' * len(self._running)}{info.name}: {microseconds:.0f}us"

    def render(self) -> str:
        """A line for each pass, indented under the sequence that ran it."""
        return "\n".join(filter(None, self._lines))


class PrintBeforeAll(PassInstrument):
    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        print(f"# Before {info.name}\n{mod}")


class PrintAfterAll(PassInstrument):
    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        print(f"# After {info.name}\n{mod}")
