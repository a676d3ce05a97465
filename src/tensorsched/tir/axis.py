"""Iteration axes, and the reducers that fold over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import PrimExpr, Var, convert
from tensorsched.tir.operand import Operand
from tensorsched.tir.traverse import substitute_expr

BLOCK_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


class Range:
    """The integers from `min` up to but not including `min + extent`."""

    __slots__ = ("extent", "min")
    min: PrimExpr
    extent: PrimExpr

    def __init__(self, begin: Any, end: Any = None) -> None:
        begin, end = (0, begin) if end is None else (begin, end)
        self.extent = convert(end) - convert(begin)
        self.min = convert(begin).astype(self.extent.dtype)

    @classmethod
    def from_min_extent(cls, minimum: Any, extent: Any) -> Range:
        result = object.__new__(cls)
        result.min, result.extent = convert(minimum), convert(extent)
        return result

    def __repr__(self) -> str:
        return f"range({self.min}, {self.min + self.extent})"


class IterVar(Operand):
    """An axis: a variable with its range and its role. In an expression it stands for the variable."""

    DataPar, ThreadIndex, CommReduce, Ordered, Opaque = range(5)
    __slots__ = ("dom", "iter_type", "thread_tag", "var")

    def __init__(self, dom: Any, var: Var | str, iter_type: int, thread_tag: str = "") -> None:
        # None for an axis made by a schedule, whose range is inferred later.
        self.dom: Any = dom if dom is None or isinstance(dom, Range) else Range(*dom)
        self.var = var if isinstance(var, Var) else Var(var, self.dom.extent.dtype if self.dom else "int32")
        self.iter_type = iter_type
        self.thread_tag = thread_tag

    @property
    def dtype(self) -> DataType:
        return self.var.dtype

    def asobject(self) -> PrimExpr:
        return self.var

    def __repr__(self) -> str:
        return self.var.name


@dataclass(frozen=True, slots=True, eq=False)
class CommReducer:
    """How to combine two states, `lhs` and `rhs`, into `result`, and the state that changes nothing."""

    lhs: Sequence[Var]
    rhs: Sequence[Var]
    result: Sequence[PrimExpr]
    identity_element: Sequence[PrimExpr]
    name: str = "reduce"

    def __call__(self, a: Sequence[PrimExpr], b: Sequence[PrimExpr]) -> list[PrimExpr]:
        values = dict(zip((*self.lhs, *self.rhs), (*a, *b), strict=True))
        return [substitute_expr(result, values) for result in self.result]
