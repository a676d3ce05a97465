"""Statements that handle several values at once, as a tuple reducer has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.error import Span
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.stmt import BufferStore, LetStmt, Stmt, sequence


def named(values: Sequence[PrimExpr], use: Callable[[Sequence[PrimExpr]], Stmt]) -> Stmt:
    """Work out all of `values`, and then run what `use` makes of their names."""
    names = [Var("value", value.dtype) for value in values]
    body = use(names)
    for name, value in reversed(list(zip(names, values, strict=True))):
        body = LetStmt(name, value, body, span=body.span)
    return body


def assign(places: Sequence[Any], values: Sequence[PrimExpr], span: Span | None = None) -> Stmt:
    """Store each value where its load in `places` reads. None is stored until all are worked out."""

    def stores(results: Sequence[PrimExpr]) -> Stmt:
        pairs = zip(places, results, strict=True)
        return sequence(BufferStore(place.buffer, value, place.indices, span=span) for place, value in pairs)

    return named(values, stores) if len(values) > 1 else stores(values)
