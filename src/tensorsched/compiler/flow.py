"""Values that pass through a branch or a loop which runs in the kernel.

Most get a tile that each way stores into. An integer or a pointer that only moves by a scalar stays its first
value plus that scalar, so that its strides and alignment are not lost.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.language import addresses, syntax
from tensorsched.language.builder import Builder
from tensorsched.language.core import described, is_number, made, tensor, to_tensor
from tensorsched.tir.blocks import ANY_AXIS, STAGES, Bind, fill, new_tile, reads, writes
from tensorsched.tir.dtype import BOOL, INT32, INT64
from tensorsched.tir.expr import FALSE, TRUE, PrimExpr, Select, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import Evaluate, For, ForKind, IfThenElse, Stmt, While, sequence
from tensorsched.tir.walk import bound_variable, statements, substitute_stmt

type Variables = dict[str, Any]
type Enter = Callable[[Variables], None]
type RunBody = Callable[[], Variables]
_AROUND_LOOP = "{} before this loop and {} after its body"


def _items(value: Any) -> Sequence[Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, tuple | list) else None


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the matching parts of tuples, block pointers and descriptors."""
    parts = [_items(each) for each in (first, *others)]
    if len({None if each is None else len(each) for each in parts}) > 1 or parts[0] is None:
        return function(first, *others)
    mapped = [map_leaves(function, *leaves) for leaves in zip(*parts, strict=True)]
    return type(first)(mapped) if type(first) in (tuple, list) else type(first)(*mapped)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, tensor) or isinstance(b, tensor):
        return type(a) is type(b) and a.expr is b.expr and (a.shape, a.dtype) == (b.shape, b.dtype)
    if is_number(a):
        return repr(a) == repr(b)  # 0.0 equals -0.0.
    return type(a) is type(b) and bool(a is b or a == b)


def _alike(what: str, a: Any, b: Any, sides: str) -> tuple[tensor, tensor]:
    x, y = (to_tensor(each) if is_number(each) else each for each in (a, b))
    if not isinstance(x, tensor) or not isinstance(y, tensor) or (x.shape, x.dtype) != (y.shape, y.dtype):
        raise TypeError(
            f"{what} is {sides.format(described(x), described(y))}. Give it one dtype and shape in both."
        )
    return x, y


def _defined_in(parts: Sequence[Stmt]) -> set[Var | None]:
    body = sequence(parts)
    names = {stmt.var if type(stmt) is Bind else bound_variable(stmt) for stmt in statements(body)}
    return names | {place.buffer.data for place in writes(body)}


class Branch:
    """An `if` whose two sides have been compiled. `join` its values, and then `finish` it."""

    def __init__(self, builder: Builder, condition: tensor, sides: Sequence[list[Stmt]]) -> None:
        self.builder, self.condition, self.sides = builder, condition.expr, sides
        self.local = _defined_in([*sides[0], *sides[1]])
        self.after: list[Stmt] = []

    def _choose(self, a: PrimExpr, b: PrimExpr, shape: tuple[int, ...]) -> PrimExpr:
        is_cheap = not shape or not (a.reads or b.reads)
        with self.builder.block() as emitted:
            if is_cheap and self.local.isdisjoint(a.variables | b.variables):
                value = self.builder.settle(Select(self.condition, a, b), shape)
            else:
                place = new_tile(shape, a.dtype, self.builder.name)
                for side, each in zip(self.sides, (a, b), strict=True):
                    side.append(fill(place, each))
                value = self.builder.settle(place, shape)
        self.after += emitted
        return value

    def join(self, what: str, first: Any, second: Any) -> Any:
        def leaf(a: Any, b: Any) -> Any:
            if _is_same(a, b):
                return a
            x, y = _alike(what, a, b, "{} in one branch and {} in the other")
            if not x.dtype.is_ptr():
                return tensor(self._choose(x.expr, y.expr, x.shape), x.shape, x.dtype)
            shared, unit, one, other = addresses.factored(x.expr, y.expr)
            is_scalar = ANY_AXIS.isdisjoint(one.variables | other.variables)
            chosen = self._choose(one, other, () if is_scalar else x.shape)
            return tensor(shared + chosen * unit, x.shape, x.dtype)

        return map_leaves(leaf, first, second)

    def finish(self) -> None:
        if any(self.sides):
            self.builder.emit(IfThenElse(self.condition, *map(sequence, self.sides)))
        self.builder.statements += self.after


class _Carried:
    """One value that a loop's body assigns. It starts out hopeful, and `is_general` once that has failed."""

    def __init__(self, builder: Builder, name: str, initial: Any, is_general: bool) -> None:
        self.builder, self.name, self.place, self.moved = builder, name, None, None
        self.initial = self.current = self.final = to_tensor(initial) if is_general else initial
        if not isinstance(self.initial, tensor):
            return
        dtype = self.initial.dtype
        if is_general or dtype.ir not in (INT32, INT64):
            self.place = new_tile(self.initial.shape, dtype.ir, name)
            builder.emit(fill(self.place, self.initial.expr))
        else:
            self.moved = Var(f"{name}.moved", INT64)
            self.unit = dtype.element_ty.itemsize if dtype.is_ptr() else 1

    def _moved_by(self, distance: PrimExpr) -> tensor:
        x = self.initial
        return tensor(x.expr + (distance * self.unit).astype(x.dtype.ir), x.shape, x.dtype)

    def read(self) -> Any:
        self.builder.name = self.name
        if self.place is not None:
            self.current = made(self.place, self.initial.shape, self.initial.dtype)
        elif self.moved is not None:
            self.current = self._moved_by(self.moved)
        return self.current

    def takes(self, final: Any) -> bool:
        """Whether the value at the end of the body is as was hoped."""
        if not isinstance(self.initial, tensor) and _is_same(self.initial, final):
            return True
        self.final = _alike(f"`{self.name}`", self.current, final, _AROUND_LOOP)[1]
        if self.moved is None:
            return self.place is not None
        gap = addresses.terms_of(self.final.expr) - addresses.terms_of(self.current.expr)
        self.step = gap.divided(self.unit)
        is_scalar = ANY_AXIS.isdisjoint(gap.variables) and not any(leaf.reads for leaf in gap.leaves())
        has_moved_away = any(addresses.array_at(atom) is not None for atom in gap.terms)
        return is_scalar and not has_moved_away and self.step * self.unit == gap


class Loop:
    """A `for` or a `while`. Its body is compiled again whenever a carried value turns out to be general."""

    def __init__(self, builder: Builder, before: Variables, general: set[int]) -> None:
        self.builder, self.before, self.general = builder, before, general
        self.carried: list[_Carried] = []

    def _each(self, function: Callable[[_Carried, Any], Any], values: Variables) -> Variables:
        waiting = iter(self.carried)

        def leaf(initial: Any, value: Any) -> Any:
            each = next(waiting)
            if _items(initial) is not None or _items(value) is not None:
                _alike(f"`{each.name}`", initial, value, _AROUND_LOOP)
            return function(each, value)

        return {name: map_leaves(leaf, value, values[name]) for name, value in self.before.items()}

    def _attempt(self, run_body: Callable[[Variables], Variables]) -> tuple[list[Stmt], list[Stmt]] | None:
        builder, self.carried = self.builder, []

        def carry(name: str, value: Any) -> Any:
            self.carried.append(_Carried(builder, name, value, len(self.carried) in self.general))
            return value

        with builder.block() as start:
            for name, value in self.before.items():
                map_leaves(lambda leaf, name=name: carry(name, leaf), value)
        with builder.block() as body:
            after = run_body(self._each(lambda each, _: each.read(), self.before))
        finals: list[Any] = []
        self._each(lambda each, final: finals.append(final) or each.initial, after)  # type: ignore[func-returns-value]
        failed = [n for n, each in enumerate(self.carried) if not each.takes(finals[n])]
        self.general.update(failed)
        return None if failed else (start, body)

    def _updates(self) -> list[Stmt]:
        """All at once: a value that reads a tile which an earlier one overwrites is worked out first."""
        saves, stores, written = [], [], set()
        for each in self.carried:
            if (place := each.place) is not None and each.final.expr is not each.current.expr:
                value = each.final.expr
                loads = reads(Evaluate(value))
                written.add(place.buffer)
                if any(load.buffer in written and load is not place for load in loads):
                    saved = new_tile(each.final.shape, place.dtype, each.name)
                    saves.append(fill(saved, value))
                    value = saved
                stores.append(fill(place, value))
        return [*saves, *stores]

    def compile(
        self,
        run_body: Callable[[Variables], Variables],
        close: Callable[[list[Stmt], list[Stmt]], Stmt],
        steps: Any = None,
    ) -> Variables:
        """`close(head, body)` makes the loop. `steps` is a counted loop's variable and its count."""
        while (attempt := self._attempt(run_body)) is None:
            pass
        (start, body), builder = attempt, self.builder
        changing = _defined_in(body) | {each.moved for each in self.carried} | {steps and steps[0]}
        values: dict[Var, PrimExpr] = {}
        head: list[Stmt] = []
        updates, totals = [], {}
        for each in self.carried:
            if each.moved is None:
                continue
            step = addresses.from_terms(each.step)
            if steps and changing.isdisjoint(step.variables):
                values[each.moved], totals[each] = (
                    steps[0].astype(INT64) * step,
                    (steps[1].astype(INT64), step),
                )
                continue
            unit = math.gcd(addresses.common_factor(each.step.slope(each.moved)[1]), 16)
            cell, units = new_tile((), INT64, each.moved.name), Var(each.moved.name, INT64)
            start.append(fill(cell, const(0, INT64)))
            head.append(Bind(units, cell))
            updates.append(fill(cell, units + step // unit))
            values[each.moved], totals[each] = units * unit, (cell, const(unit, INT64))
        builder.statements += start
        builder.emit(substitute_stmt(close(head, [*body, *updates, *self._updates()]), values))

        def result(each: _Carried, _: Any) -> Any:
            if each.moved is None:
                return each.read()
            return each._moved_by(builder.settle(totals[each][0], ()) * totals[each][1])

        return self._each(result, self.before)


def counted_loop(loop: Loop, name: str, bounds: syntax.range, enter: Enter, run_body: RunBody) -> Variables:
    builder = loop.builder
    counter = Var(f"{name}.count", INT64 if bounds.dtype.primitive_bitwidth == 64 else INT32)
    count = builder.settle(bounds.count().expr.astype(counter.dtype), ())
    start, step = bounds.start.expr, bounds.step.expr
    index = tensor(start + counter.astype(bounds.dtype.ir) * step, (), bounds.dtype)

    def close(head: list[Stmt], body: list[Stmt]) -> Stmt:
        depth = {} if bounds.stages is None else {STAGES: max(operator.index(bounds.stages), 1)}
        return For(counter, const(0), count, ForKind.SERIAL, sequence([*head, *body]), annotations=depth)

    def run(values: Variables) -> Variables:
        enter({**values, name: index})
        return run_body()

    return loop.compile(run, close, (counter, count))


def while_loop(loop: Loop, test: Callable[[], tensor], enter: Enter, run_body: RunBody) -> Variables:
    builder, running = loop.builder, new_tile((), BOOL, "running")
    tested: list[Any] = []

    def run(values: Variables) -> Variables:
        enter(values)
        tested[:] = test().expr, len(builder.statements)
        return run_body()

    def close(head: list[Stmt], body: list[Stmt]) -> Stmt:
        condition, count = tested
        step = IfThenElse(condition, sequence(body[count:]), fill(running, FALSE))
        return While(running, sequence([*head, *body[:count], step]))

    builder.emit(fill(running, TRUE))
    return loop.compile(run, close)
