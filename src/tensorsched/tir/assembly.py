"""PTX instructions as calls. The CUDA printer writes a small function for each, and calls that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorsched.tir.calls import address_of
from tensorsched.tir.dtype import VOID, DataType
from tensorsched.tir.expr import BufferLoad, Call, PrimExpr, Var, convert
from tensorsched.tir.intrinsic import Op
from tensorsched.tir.stmt import Evaluate, Stmt


class TensorMap(Var):
    """On the host, the address of an `abi.TensorMap`. In a kernel, that of what the driver made of it."""

    __slots__ = ()


class Registers(NamedTuple):
    """An operand that is a list of a local array's elements, by their distances from `first`."""

    first: BufferLoad
    offsets: Sequence[int]
    use: str = ""  # "=" if they are written, and "+" if they are read too.


class Operand(NamedTuple):
    name: str
    dtype: DataType
    offsets: tuple[int, ...] = ()  # Only for registers.
    use: str = ""


class Instruction(NamedTuple):
    text: str  # `$name` stands for an operand, and `$result` for the result.
    operands: tuple[Operand, ...]
    result: DataType


@functools.cache
def _op(name: str, instruction: Instruction) -> Op:
    op = Op(f"ptx.{name}")
    op.attrs["instruction"] = instruction
    return op


def ptx_value(name: str, result: DataType, text: str, /, **operands: Any) -> PrimExpr:
    """A call that runs `text` and gives its result. No access to memory moves across it."""
    described, arguments = [], []
    for key, value in operands.items():
        if isinstance(value, Registers):
            described.append(Operand(key, value.first.dtype, tuple(value.offsets), value.use))
            arguments.append(address_of(value.first))
        else:
            arguments.append(convert(value))
            described.append(Operand(key, arguments[-1].dtype))
    return Call(result, _op(name, Instruction(text, tuple(described), result)), arguments)


def ptx(name: str, text: str, /, **operands: Any) -> Stmt:
    return Evaluate(ptx_value(name, VOID, text, **operands))
