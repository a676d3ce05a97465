"""The generated side of `abi`: values as 64-bit words, and calls of the runtime's services."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.tir.dtype import FLOAT64, HANDLE, INT64, VOID, DataType
from tensorsched.tir.expr import BufferLoad, Call, PointerType, PrimExpr, Var, convert
from tensorsched.tir.operators import cast, const, reinterpret
from tensorsched.tir.stmt import Evaluate, Stmt
from tensorsched.transform.machine.rewriting import flat_buffer


def word_pointer(name: str) -> Var:
    return Var(name, PointerType(INT64))


CONTEXT = word_pointer("context")


def word_at(pointer: Var, position: int) -> BufferLoad:
    return BufferLoad(flat_buffer(pointer, INT64), [int(position)])


def to_word(value: Any) -> PrimExpr:
    value = convert(value)
    if value.dtype.lanes > 1:
        raise TVMError(
            f"The vector `{value}` cannot be passed into a parallel loop, a kernel or a Python function. "
            "Compute it there, or store it in a buffer."
        )
    if value.dtype.is_float:
        value = cast(value, FLOAT64)
    return reinterpret(INT64, value) if value.dtype in (FLOAT64, HANDLE) else cast(value, INT64)


def from_word(word: PrimExpr, dtype: DataType) -> PrimExpr:
    if dtype is HANDLE:
        return reinterpret(HANDLE, word)
    return cast(reinterpret(FLOAT64, word) if dtype.is_float else word, dtype)


def words(values: Sequence[Any]) -> PrimExpr:
    """The address of an array of `values`."""
    return Call(HANDLE, "tir.words", [to_word(value) for value in values] or [const(0, INT64)])


def service(which: abi.Context, *arguments: Any, dtype: DataType = INT64) -> PrimExpr:
    """A call of the runtime. One that gives a handle gives fresh memory."""
    return Call(dtype, "tir.call_indirect", [word_at(CONTEXT, which), *map(to_word, (CONTEXT, *arguments))])


def call_function(name: str, arguments: Sequence[PrimExpr]) -> Stmt:
    return Evaluate(Call(VOID, "tir.call_function", [name, *arguments]))
