"""Tensors: the outputs of operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorsched import te
from tensorsched.error import refusal
from tensorsched.paths import lazy_names
from tensorsched.tir import operators
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import PrimExpr, ProducerLoad, convert
from tensorsched.tir.operand import Operand
from tensorsched.tir.reducer import as_tuple

if TYPE_CHECKING:
    from tensorsched.te.operation import Operation

__getattr__, __dir__ = lazy_names(__name__)  # TVM programs look here for the operations too.


def _broadcasting(name: str, function: Callable[[Any, Any], PrimExpr], reflected: bool = False) -> Any:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, Operand | int | float | np.generic):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        if all(each.ndim == 0 for each in operands if isinstance(each, Tensor)):
            return function(*operands)
        return te.broadcast.broadcast(function, *operands, name=f"T_{name}")

    return method


class Tensor(Operand):
    """Output `value_index` of `op`. One of rank 0 also stands for its element."""

    __slots__ = ("__weakref__", "dtype", "op", "shape", "value_index")
    __hash__ = object.__hash__

    def __init__(self, op: Operation, value_index: int, shape: tuple[PrimExpr, ...], dtype: DataType) -> None:
        self.op: Any = op
        self.value_index, self.shape, self.dtype = value_index, list(shape), dtype

    @property
    def name(self) -> str:
        return self.op.name if self.op.num_outputs == 1 else f"{self.op.name}.v{self.value_index}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether arithmetic with it broadcasts."""
        return self.ndim > 0

    def __call__(self, *indices: Any) -> PrimExpr:
        if len(indices) != self.ndim:
            raise refusal(f"{self.name} has {self.ndim} axes, but is given {len(indices)} indices.")
        for index in indices:
            if isinstance(index, slice) or not convert(index).dtype.is_integer:
                raise refusal(f"{self.name} is indexed by `{index}`, but an index must be one integer.")
        return ProducerLoad(self, indices)

    def __getitem__(self, indices: Any) -> Any:
        return TensorSlice(self, ())[indices]

    def __iter__(self) -> Any:
        raise TypeError(f"{self.name} is one tensor, not a sequence of them.")

    def asobject(self) -> PrimExpr:
        return self()

    def astype(self, dtype: Any) -> Tensor:
        return te.broadcast.broadcast(lambda x: operators.cast(x, dtype), self, name="T_cast", tag="elemwise")

    __add__, __radd__ = _broadcasting("add", operators.add), _broadcasting("add", operators.add, True)
    __sub__ = _broadcasting("subtract", operators.subtract)
    __rsub__ = _broadcasting("subtract", operators.subtract, True)
    __mul__ = _broadcasting("multiply", operators.multiply)
    __rmul__ = _broadcasting("multiply", operators.multiply, True)
    __truediv__ = _broadcasting("divide", operators.true_divide)
    __rtruediv__ = _broadcasting("divide", operators.true_divide, True)

    def __neg__(self) -> Any:
        return te.broadcast.broadcast(operators.negative, self, name="T_negative", tag="elemwise")

    def __eq__(self, other: Any) -> Any:
        compares_elements = self.ndim == 0 and not isinstance(other, Tensor)
        return self.asobject() == other if compares_elements else self is other

    def __ne__(self, other: Any) -> Any:
        compares_elements = self.ndim == 0 and not isinstance(other, Tensor)
        return self.asobject() != other if compares_elements else self is not other

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, op.name={self.op.name})"


class TensorSlice(Operand):
    """A tensor with some of its indices, as in `T[i]` on the way to `T[i][j]`."""

    __slots__ = ("indices", "tensor")

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices = tensor, indices

    @property
    def dtype(self) -> DataType:
        return self.tensor.dtype

    def __getitem__(self, indices: Any) -> Any:
        joined = self.indices + as_tuple(indices)
        return TensorSlice(self.tensor, joined) if len(joined) < self.tensor.ndim else self.tensor(*joined)

    def asobject(self) -> PrimExpr:
        return self.tensor(*self.indices)

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"
