"""Where builtins put the statements of the kernel that is being compiled or interpreted.

A tile's value stays a lazy expression of its axes for as long as that is cheap, so that the indices of a load
are still linear when it is lowered.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorsched.error import Span
from tensorsched.language import addresses
from tensorsched.tir.blocks import ANY_AXIS, Bind, Shape, fill, is_tile, new_tile
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import HANDLE, DataType
from tensorsched.tir.expr import Add, BufferLoad, Cast, Mul, PointerType, PrimExpr, Sub, Var
from tensorsched.tir.operators import const, reinterpret
from tensorsched.tir.stmt import LetStmt, Stmt
from tensorsched.tir.traverse import post_order

active: contextvars.ContextVar[Any] = contextvars.ContextVar("builder", default=None)


@contextlib.contextmanager
def activated(builder: Any) -> Iterator[None]:
    """Send builtins to a `Builder`, or to the recorder of a typed tensor kernel."""
    token = active.set(builder)
    try:
        yield
    finally:
        active.reset(token)


def _stays_lazy(scalar: PrimExpr) -> bool:
    if scalar.reads:  # Left lazy, it would make each pointer that it moves get a name, which hides the array.
        return False
    if not scalar.operands or addresses.array_at(scalar) is not None:
        return True
    is_linear = type(scalar) in (Add, Sub, Mul, Cast) and scalar.operands[0].dtype.is_integer
    return scalar.dtype.is_bool or (is_linear and scalar.dtype.is_integer)


class Builder:
    runs_at_once = False  # Whether Python's own control flow drives it.

    def __init__(
        self, program_ids: Sequence[PrimExpr], grid: Sequence[PrimExpr], debug: bool = False
    ) -> None:
        self.program_ids, self.grid, self.debug = program_ids, grid, debug
        self.statements: list[Stmt] = []
        self.span: Span | None = None
        self.name = "value"  # Of the variable that is being assigned.
        self.inline: Any = None  # Compiles a call of a jit function in place.
        self._views: dict[tuple[Var, DataType], Buffer] = {}

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Stmt]]:
        """Collect what is emitted inside, for the caller to put in a loop or a branch."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer

    def run_builtin(self, function: Callable[..., Any], arguments: Any, keywords: Mapping[str, Any]) -> Any:
        return function(*arguments, **keywords)

    def emit(self, stmt: Stmt) -> None:
        self.statements.append(stmt.replace(span=self.span))

    def settle(self, value: PrimExpr, shape: Shape) -> PrimExpr:
        """What to remember of a new value. A scalar that is no linear index gets a name."""
        if shape or _stays_lazy(value):
            return value
        if any(is_tile(node) and node.operands for node in post_order(value)):
            value = self.keep(value, ())
        variable = Var(self.name, value.dtype)
        self.emit(Bind(variable, value))
        return variable

    def keep(self, value: PrimExpr, shape: Shape) -> PrimExpr:
        """Work out `value` now, into a tile."""
        place = new_tile(shape, value.dtype, self.name)
        self.emit(fill(place, value))
        return place

    def known(self, value: PrimExpr, shape: Shape) -> Any:
        """The value as a NumPy array or a number, or None if only running the kernel can tell."""
        return None if value.operands or isinstance(value, Var) else value.value  # type: ignore[attr-defined]

    def view(self, data: Var, dtype: DataType) -> Buffer:
        return self._views.setdefault((data, dtype), Buffer(data, dtype, (const(1),), data.name))

    def access(self, address: PrimExpr, dtype: DataType, use: Callable[[BufferLoad], Stmt]) -> Stmt:
        """What `use` makes of the element at `address`."""
        form = addresses.terms_of(address)
        start, offset = form.partition(lambda atom, _: addresses.array_at(atom) is not None)
        data = addresses.array_at(start.atom)
        if data is None or any(n % dtype.bytes for n in (offset.constant, *offset.terms.values())):
            # The pointer was loaded, cast or chosen among arrays.
            data = Var("pointer", PointerType(dtype))
            offset = form.partition(lambda _, coefficient: coefficient % dtype.bytes == 0)[0]
            origin = addresses.from_terms(form - offset)
            is_shared = origin.variables and not origin.reads and ANY_AXIS.isdisjoint(origin.variables)
            if dtype.bytes == 1 or not is_shared:
                return LetStmt(
                    data, reinterpret(HANDLE, address), use(BufferLoad(self.view(data, dtype), [0]))
                )
            self.emit(Bind(data, reinterpret(HANDLE, origin)))
        return use(BufferLoad(self.view(data, dtype), [addresses.from_terms(offset.divided(dtype.bytes))]))


class Formula(Builder):
    """Builds one expression and no statements, as the combiner of a reduction must be."""

    def settle(self, value: PrimExpr, shape: Shape) -> PrimExpr:
        return value

    def keep(self, value: PrimExpr, shape: Shape) -> PrimExpr:
        return value

    def emit(self, stmt: Stmt) -> None:
        raise ValueError(
            "A combiner can only work out a value from its arguments: it cannot load, store or loop."
        )
