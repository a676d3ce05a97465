"""What a typed tensor kernel does, in order: it defines, reads and writes tensors, perhaps in loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tensorsched import te
from tensorsched.arith import ZERO, Facts
from tensorsched.error import refusal
from tensorsched.language.whole.values import Size, Storage, Tensor
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.operators import all_of


class Region(NamedTuple):
    """A box of `storage`, which is taken to have the shape `whole`. It may reach past the edges."""

    storage: Storage
    whole: Sequence[PrimExpr]
    offsets: Sequence[PrimExpr]
    valid: Sequence[PrimExpr]  # Its extents, without padding.

    def locate(self, indices: Sequence[PrimExpr]) -> tuple[PrimExpr, list[PrimExpr]]:
        """Whether an element of the box exists, and where."""
        places = [start + index for start, index in zip(self.offsets, indices, strict=True)]
        bounds = zip(indices, self.valid, places, self.whole, strict=True)
        return all_of(*(all_of(i < valid, at >= 0, at < extent) for i, valid, at, extent in bounds)), places


class Access(NamedTuple):
    """A read, whose `tensor` is a placeholder for the box, or a write of `tensor` to the box."""

    region: Region
    tensor: Any
    is_write: bool


class Loop:
    def __init__(self, variable: Var, count: PrimExpr, facts: Facts) -> None:
        self.variable, self.count, self.facts = variable, count, facts
        self.events: list[Storage | Access | Loop] = []

    def accesses(self) -> Iterator[tuple[Access, Loop]]:
        """Each with the innermost loop around it."""
        for event in self.events:
            if isinstance(event, Loop):
                yield from event.accesses()
            elif isinstance(event, Access):
                yield event, self


class Recorder:
    runs_at_once = False

    def __init__(self, sizes: Sequence[PrimExpr], operations: Mapping[str, Callable[..., Any]]) -> None:
        self.operations = operations
        self.loops = [Loop(Var("once"), te.const(1), Facts.of_sizes(sizes))]  # Those that are open.
        self.ended: set[Var] = set()

    def run_builtin(self, function: Callable[..., Any], arguments: Any, keywords: Mapping[str, Any]) -> Any:
        if function.__name__ not in self.operations:
            raise refusal(
                f"tl.{function.__name__} works on the tiles of a kernel with a grid, not on whole tensors."
            )
        return self.operations[function.__name__](*arguments, **keywords)

    def simplified(self, expr: PrimExpr) -> PrimExpr:
        if not self.ended.isdisjoint(expr.variables):
            raise refusal("The variable of a tl.loop is used after that loop has ended.")
        return self.loops[-1].facts.simplify(expr)

    def number(self, expr: PrimExpr) -> Any:
        if (value := getattr(self.simplified(expr), "value", None)) is None or isinstance(value, PrimExpr):
            raise refusal(
                f"`{expr}` is known only at the call, so Python cannot branch or count on it. Use tl.loop "
                "for a loop, tl.minimum or tl.maximum for a bound, and tl.where for a choice."
            )
        return value

    def _check_scope(self, storage: Storage) -> None:
        if not set(storage.loops) <= set(self.loops):
            raise refusal(
                "A tensor that was made in a tl.loop is used after that loop. Make it before the loop, and "
                "update it there with `total[:] = ...` or `total += ...`."
            )

    def define(self, definition: Any) -> Storage:
        storage = Storage(definition.name, definition.shape, definition.dtype, definition)
        storage.loops = tuple(self.loops)
        self.loops[-1].events.append(storage)
        return storage

    def read(self, region: Region, shape: Sequence[Any]) -> Any:
        """A TE tensor for the box, with 0 where it has no element."""
        self._check_scope(region.storage)
        placeholder = te.placeholder(shape, region.storage.dtype, region.storage.name)
        self.loops[-1].events.append(Access(region, placeholder, False))
        return placeholder

    def write(self, region: Region, value: Any) -> None:
        self._check_scope(region.storage)
        region.storage.is_written = True
        self.loops[-1].events.append(Access(region, value, True))

    def iterations(self, variable: Var, count: PrimExpr, index: Size, frame: FrameType) -> Iterator[Size]:
        """The body runs once, for all iterations.

        So Python's own variables cannot carry anything through it.
        """
        facts = self.loops[-1].facts
        loop, before = (
            Loop(variable, count, facts.with_variable(variable, ZERO, facts.form(count))),
            dict(frame.f_locals),
        )
        self.loops[-1].events.append(loop)
        self.loops.append(loop)
        yield index
        if self.loops.pop() is not loop:
            raise refusal("A tl.loop cannot be left early. Give it a smaller count instead.")
        read = {access.region.storage for access, _ in loop.accesses()}
        for name, value in frame.f_locals.items():
            old = before.get(name, value)
            is_stale = isinstance(old, Size) and not self.ended.isdisjoint(old.expr.variables)
            is_live = (
                old.storage in read
                if isinstance(old, Tensor)
                else old is None or isinstance(old, int | float | Size)
            )
            if old is not value and value is not index and is_live and not is_stale:
                raise refusal(
                    f"`{name}` is given a new value in this tl.loop, which the next iteration would not "
                    f"see. For a tensor write `{name}[:] = ...`, and work out a number from the loop's "
                    "variable."
                )
        self.ended.add(variable)
