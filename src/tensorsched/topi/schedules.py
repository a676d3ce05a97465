"""What `generic`, `x86` and `cuda` have in common: one scheduler, under every name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched.auto import autoschedule
from tensorsched.target import Target
from tensorsched.te.schedule import Schedule


def scheduler(target: Any) -> Callable[..., Schedule]:
    """The function that schedules a tensor, or a list of them, for `target`."""

    def schedule(outs: Any, layout: str | None = None) -> Schedule:
        return autoschedule(outs, target)

    return schedule


def schedule_names(module_name: str, usual: str | None) -> Callable[[str], Any]:
    """A module's `__getattr__`. It schedules for the current target if that is of the `usual` one's sort."""

    def schedule(outs: Any, layout: str | None = None) -> Schedule:
        current = Target.current()
        fits = current is not None and (usual is None or current.is_gpu == Target(usual).is_gpu)
        return scheduler(current if fits else usual)(outs, layout)

    def find(name: str) -> Any:
        if not name.startswith("schedule_"):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return schedule

    return find
