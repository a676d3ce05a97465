"""A builder that carries out each block statement at once, in NumPy, and checks every access.

It shares the type rules with the compiler, and none of the lowering.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.error import TVMError, user_span
from tensorsched.language.builder import Builder
from tensorsched.te.reference.elements import (
    Array,
    apply,
    converted,
    from_stored,
    held_as,
    stored_as,
    to_stored,
)
from tensorsched.tir import blocks
from tensorsched.tir.blocks import Shape, axes_of, is_tile, shape_of
from tensorsched.tir.dtype import HANDLE, DataType
from tensorsched.tir.expr import BufferLoad, Immediate, PrimExpr, StringImm, Var, is_call
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import AssertStmt, BufferStore, Evaluate, IfThenElse, LetStmt, Stmt
from tensorsched.tir.traverse import fold_expr

_SPACING = 44  # Each array has 2 ** 44 addresses of its own, with its first element in their middle.
_MEMORY = Var("memory", HANDLE)  # It is indexed by address.
type Scope = Mapping[Var, Array]


class Region(NamedTuple):
    """The memory from an array's lowest element to its highest."""

    name: str
    contents: Array  # Bytes.
    start: int  # Where among them its first element is.


def address_of_region(number: int) -> int:
    return (2 * number + 3) << _SPACING - 1


def _evaluate(expr: PrimExpr, scope: Scope, tiles: Mapping[Var, Array]) -> Array:
    def combine(node: Any, operands: list[Array]) -> Any:
        if isinstance(node, Immediate):
            return node.value if type(node) is StringImm else np.array([node.value], held_as(node.dtype))
        if isinstance(node, Var):
            return scope[node]
        if type(node) is BufferLoad:
            return np.atleast_1d(tiles[node.buffer.data][tuple(operands)])
        return apply(node, operands, node.dtype)

    with np.errstate(all="ignore"):
        return fold_expr(expr, combine)


def _scope_of(shape: Shape) -> dict[Var, Array]:
    return dict(zip(axes_of(shape), np.indices(shape, "int32", sparse=True), strict=True))


class Interpreter(Builder):
    runs_at_once = True

    def __init__(self, grid: Sequence[int], regions: Sequence[Region]) -> None:
        super().__init__([const(0)] * 3, list(map(const, grid)), debug=True)
        self.regions = regions
        self.tiles: weakref.WeakKeyDictionary[Var, Array] = weakref.WeakKeyDictionary()

    @property
    def span(self) -> Any:
        return user_span()

    @span.setter
    def span(self, span: Any) -> None:
        """It is always the line that is running."""

    def settle(self, value: PrimExpr, shape: Shape) -> PrimExpr:
        if isinstance(value, Immediate):
            return value
        return self.keep(value, shape) if shape else const(self.known(value, shape).item(), value.dtype)

    def known(self, value: PrimExpr, shape: Shape) -> Any:
        return _evaluate(value, _scope_of(shape), self.tiles)

    def access(self, address: PrimExpr, dtype: DataType, use: Callable[[BufferLoad], Stmt]) -> Stmt:
        return use(BufferLoad(self.view(_MEMORY, dtype), [address]))

    def emit(self, stmt: Any) -> None:
        if type(stmt) is blocks.Map:
            self._run(stmt.body, _scope_of(stmt.shape), np.ones(stmt.shape or 1, bool))
        elif type(stmt) is blocks.Gemm:
            self._multiply(stmt)
        elif isinstance(stmt, blocks.Fold):
            self._fold(stmt)

    def _define(self, place: Any, values: Array) -> None:
        shape = shape_of(place.buffer)
        self.tiles[place.buffer.data] = np.broadcast_to(values, shape or 1).reshape(shape).copy()

    def _pieces(self, place: Any, addresses: Array, verb: str) -> list[tuple[Array, Array, Array]]:
        """For each array that is touched: which of `addresses` do, its elements, and their indices."""
        dtype, pieces = stored_as(place.buffer.dtype), []
        numbers = (addresses >> _SPACING) - 1
        for number in np.unique(numbers):
            if not 0 <= number < len(self.regions):
                raise self._refusal(f"A pointer that it {verb} is in none of the arrays that it was given.")
            (name, contents, start), chosen = self.regions[number], numbers == number
            offsets = addresses[chosen] - address_of_region(number) + start
            is_outside = (offsets < 0) | (offsets + dtype.itemsize > contents.size)
            if is_outside.any():
                element, count = (
                    (offsets[is_outside][0] - start) // dtype.itemsize,
                    contents.size // dtype.itemsize,
                )
                raise self._refusal(
                    f"It {verb} {name} + {element}, but {name} has {count} elements. Check the mask."
                )
            if ((offsets - start) % dtype.itemsize).any():
                raise self._refusal(
                    f"It {verb} a {place.buffer.dtype} in {name} at an address that is not aligned."
                )
            if verb == "writes" and not contents.flags.writeable:
                raise self._refusal(f"It writes to {name}, which is read-only.")
            skipped = start % dtype.itemsize
            whole = contents[skipped : contents.size - (contents.size - skipped) % dtype.itemsize]
            pieces.append((chosen, whole.view(dtype), offsets // dtype.itemsize))
        return pieces

    def _refusal(self, problem: str) -> TVMError:
        program = tuple(self.known(each, ()).item() for each in self.program_ids)
        return TVMError(f"Program {program} went wrong. {problem}\n  at {self.span}")

    def _load(self, place: Any, addresses: Array) -> Array:
        if is_tile(place):
            return self.tiles[place.buffer.data][addresses]
        values = np.empty(addresses.shape, stored_as(place.buffer.dtype))
        for chosen, elements, indices in self._pieces(place, addresses, "reads"):
            values[chosen] = elements[indices]
        return from_stored(values, place.buffer.dtype)

    def _store(self, place: Any, addresses: Array, values: Array) -> None:
        if is_tile(place):
            self.tiles[place.buffer.data][addresses] = values
            return
        for chosen, elements, indices in self._pieces(place, addresses, "writes"):
            elements[indices] = to_stored(values[chosen], place.buffer.dtype)

    def _atomic(self, call: Any, active: Callable[[PrimExpr], Array]) -> Array:
        operation, _, address, *operands = call.args
        place, names = address.args[0], [Var("operand", call.dtype) for _ in range(len(operands) + 1)]
        formula = blocks.updated(operation.value, names[0], names[1:])
        addresses, arguments = active(place.indices[0]), list(map(active, operands))
        old, waiting = np.zeros(addresses.shape, held_as(call.dtype)), np.arange(addresses.size)
        while waiting.size:  # Those that share an address take turns.
            firsts = np.unique(addresses[waiting], return_index=True)[1]
            turn, waiting = waiting[firsts], np.delete(waiting, firsts)
            old[turn] = self._load(place, addresses[turn])
            if operands:
                scope = dict(zip(names, [each[turn] for each in (old, *arguments)], strict=True))
                self._store(place, addresses[turn], _evaluate(formula, scope, {}))
        return old

    def _run(self, stmt: Any, scope: Scope, mask: Array) -> None:
        def everywhere(expr: PrimExpr) -> Array:
            return np.broadcast_to(_evaluate(expr, scope, self.tiles), mask.shape)

        def active(expr: PrimExpr) -> Array:
            if type(expr) is BufferLoad and not is_tile(expr):
                return self._load(expr, active(expr.indices[0]))
            return everywhere(expr)[mask]

        if type(stmt) is IfThenElse:
            holds = everywhere(stmt.condition)
            for branch, taken in zip(stmt.children, (holds, ~holds), strict=False):
                self._run(branch, scope, mask & taken)
        elif type(stmt) is LetStmt:
            old = np.zeros(mask.shape, held_as(stmt.var.dtype))
            old[mask] = self._atomic(stmt.value, active)
            self._run(stmt.body, {**scope, stmt.var: old}, mask)
        elif is_tile(stmt):
            if stmt.buffer.data not in self.tiles:
                self._define(stmt, np.zeros(1, held_as(stmt.buffer.dtype)))
            self.tiles[stmt.buffer.data].reshape(mask.shape)[mask] = active(stmt.value)
        elif type(stmt) is BufferStore:
            self._store(stmt, active(stmt.indices[0]), active(stmt.value))
        elif type(stmt) is AssertStmt and not active(stmt.condition).all():
            raise TVMError(stmt.message.value)  # type: ignore[attr-defined]
        elif type(stmt) is Evaluate and is_call(stmt.value, "tir.print"):
            layout, *fields = map(everywhere, stmt.value.operands)
            for index in np.ndindex(mask.shape):
                print(str(layout[index]).replace("ll", "") % tuple(each[index] for each in fields), end="")

    def _multiply(self, stmt: blocks.Gemm) -> None:
        *batch, rows, columns = stmt.shape
        dtype, scope = stmt.target.dtype, _scope_of(stmt.shape)
        depths = np.arange(stmt.depth, dtype="int32")
        a = _evaluate(stmt.a, {**scope, blocks.DEPTH: depths}, self.tiles)
        b = _evaluate(stmt.b, {**scope, blocks.DEPTH: depths[:, None]}, self.tiles)
        a, b = (
            np.broadcast_to(a, (*batch, rows, stmt.depth)),
            np.broadcast_to(b, (*batch, stmt.depth, columns)),
        )
        with np.errstate(all="ignore"):
            product = converted(a, dtype) @ converted(b, dtype)
            self._define(stmt.target, _evaluate(stmt.initial, scope, self.tiles) + product)

    def _fold(self, stmt: Any) -> None:
        def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
            scope = dict(zip((*stmt.combiner.lhs, *stmt.combiner.rhs), (*a, *b), strict=True))
            return [np.broadcast_to(_evaluate(each, scope, {}), a[0].shape) for each in stmt.combiner.result]

        order = slice(None, None, -1 if getattr(stmt, "reverse", False) else 1)
        evaluated = map(functools.partial(self.known, shape=stmt.shape), stmt.sources)
        values = [np.moveaxis(np.broadcast_to(x, stmt.shape), stmt.axis, 0)[order] for x in evaluated]
        for distance in (1 << step for step in range(len(values[0]).bit_length() - 1)):
            if type(stmt) is blocks.Reduction:
                values = combine([x[::2] for x in values], [x[1::2] for x in values])
            else:
                later = combine([x[:-distance] for x in values], [x[distance:] for x in values])
                values = [np.concatenate([x[:distance], y]) for x, y in zip(values, later, strict=True)]
        for target, x in zip(stmt.targets, values, strict=True):
            self._define(
                target, x[0] if type(stmt) is blocks.Reduction else np.moveaxis(x[order], 0, stmt.axis)
            )
