"""Sweeps and small builders that the late passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import HANDLE, INT64, DataType
from tensorsched.tir.expr import (
    Add,
    Broadcast,
    Call,
    Cast,
    IntImm,
    PointerType,
    PrimExpr,
    Ramp,
    Shuffle,
    Sub,
    Var,
    convert,
)
from tensorsched.tir.operators import cast, const, fold, multiply
from tensorsched.tir.stmt import For, LetStmt, Stmt, same_items
from tensorsched.tir.traverse import post_order
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.unit import Function

type Rule = Callable[[Any, list[Any]], Any]
type Bindings = list[tuple[Var, PrimExpr]]


class Rewriter:
    """Applies `rule(node, results for its operands)` from the leaves up, once for each node that it meets."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._results: dict[int, Any] = {}
        self._roots: list[PrimExpr] = []  # Keeps the identities in use.

    def __call__(self, root: PrimExpr) -> Any:
        results, rule = self._results, self._rule
        self._roots.append(root)
        for node in post_order(root, enter=lambda node: id(node) not in results):
            results[id(node)] = rule(node, [results[id(operand)] for operand in node.operands])
        return results[id(root)]

    def statement(self, stmt: Stmt) -> Any:
        """`stmt` with its own expressions rewritten."""
        old = stmt.expressions
        new = [self(expr) for expr in old]
        return stmt if same_items(old, new) else stmt.with_expressions(new)


def rewrite_nodes(function: Function, rule: Rule) -> Function:
    """Apply a `Rewriter`'s rule to every expression of a function."""
    return function._replace(body=rewrite(function.body, {Stmt: Rewriter(rule).statement}))


def with_bindings(bindings: Bindings, body: Stmt) -> Stmt:
    for variable, value in reversed(bindings):
        body = LetStmt(variable, value, body)
    return body


def flat_buffer(data: Var, dtype: DataType) -> Buffer:
    """A view of `data`. Nothing reads the shape this late."""
    return Buffer(data, dtype, (convert(1),), data.name)


def temporary(name: str, dtype: DataType, count: int = 1) -> Buffer:
    """A few elements on the stack, to be given to `allocated`."""
    return Buffer(Var(name, PointerType(dtype, "stack")), dtype, (convert(count),), name)


def integer_like(dtype: DataType, kind: str = "uint", bits: int = 0) -> DataType:
    """The integer type with the lanes of `dtype`, and with its width unless another is given."""
    return DataType(f"{kind}{bits or dtype.bits}").with_lanes(dtype.lanes)


def recast(value: PrimExpr, dtype: DataType) -> PrimExpr:
    """`cast`, which also undoes a cast between integers of one width."""
    undoes = type(value) is Cast and value.value.dtype is dtype
    if undoes and dtype.is_integer and value.dtype.is_integer and dtype.bits == value.dtype.bits:
        return value.operands[0]
    return cast(value, dtype)


def zero(dtype: DataType) -> PrimExpr:
    return Call(HANDLE, "tir.reinterpret", [const(0, INT64)]) if dtype is HANDLE else const(0, dtype)


def plus(base: PrimExpr, offset: PrimExpr) -> PrimExpr:
    """`base + offset`, with one constant, last."""
    if type(offset) is IntImm and type(base) is Add and type(base.b) is IntImm:
        return base.a + fold(Add, base.b, offset)
    return base + offset


def is_vector(node: PrimExpr) -> bool:
    return node.dtype.lanes > 1


def scalar_of(value: PrimExpr) -> Any:
    return value.value if type(value) is Broadcast else value


def lane_of(vector: PrimExpr, lane: int) -> PrimExpr:
    if vector.dtype.lanes == 1:
        return vector
    if type(vector) is Broadcast:
        return vector.value
    if type(vector) is Ramp:
        steps = const(vector.base.dtype.wrap(lane), vector.base.dtype)
        return plus(vector.base, multiply(vector.stride, steps))
    return Shuffle([vector], [lane])


def from_lanes(lanes: Sequence[PrimExpr]) -> PrimExpr:
    return lanes[0] if len(lanes) == 1 else Shuffle(lanes, range(len(lanes)))


def each_repeated(vector: PrimExpr, count: int) -> PrimExpr:
    if vector.dtype.lanes == 1:
        return Broadcast(vector, count)
    return Shuffle([vector], [lane for lane in range(vector.dtype.lanes) for _ in range(count)])


def loop_end(loop: For) -> PrimExpr:
    extent = loop.extent
    return extent.a if type(extent) is Sub and extent.b is loop.min else loop.min + extent


def constant_stride(index: PrimExpr) -> int | None:
    return index.stride.value if type(index) is Ramp and type(index.stride) is IntImm else None


def element_address(data: Var, index: PrimExpr, dtype: DataType) -> PrimExpr:
    return Call(HANDLE, "tir.element_address", [data, index, str(dtype)])
