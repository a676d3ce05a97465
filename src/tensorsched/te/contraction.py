"""Reading a reduction as a sum of products, with its operands as narrow as they can be held exactly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsched.error import refusal, refusing
from tensorsched.te import laws
from tensorsched.tir.dtype import FLOAT32, FLOAT_FORMATS, INT32, DataType
from tensorsched.tir.expr import Add, Cast, Mul, PrimExpr
from tensorsched.tir.operators import cast, is_const

_CONTAINERS = tuple(map(DataType, ("float16", "bfloat16", "float32")))


@dataclass(frozen=True, eq=False)
class GemmBlock:
    warps: int | None
    tf32: bool
    name = "gemm_block"

    def __repr__(self) -> str:
        options = [f"warps={self.warps}"] * bool(self.warps) + ["tf32=True"] * self.tf32
        return f"te.gemm_block({', '.join(options)})"


@refusing
def gemm_block(warps: int | None = None, tf32: bool = False) -> GemmBlock:
    """For `Stage.tensorize`: the product of two tiles, by the best instructions that the target has.

    On a GPU, `warps` work on it together. With `tf32`, tensor cores may cut float32 operands to 11 bits.
    """
    if warps not in (None, 1, 2, 4, 8, 16):
        raise refusal(f"A gemm block takes 1, 2, 4, 8 or 16 warps, not {warps!r}.")
    return GemmBlock(warps and int(warps), bool(tf32))


def holds(wide: DataType, narrow: DataType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow.lanes > 1 or wide.lanes > 1 or (narrow.is_float and not wide.is_float):
        return False
    if not wide.is_float:
        return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]
    outer = FLOAT_FORMATS[wide]
    if not narrow.is_float:
        return narrow.bits <= outer.precision
    inner = FLOAT_FORMATS[narrow]
    return inner.precision <= outer.precision and inner.largest <= outer.largest


def unwidened(value: Any) -> PrimExpr:
    while type(value) is Cast and holds(value.dtype, value.value.dtype):
        value = value.value
    return value


def is_sum(reduction: Any) -> bool:
    if reduction is None or len(reduction.source) > 1:
        return False
    return laws.operator_of(reduction.combiner) is Add and is_const(reduction.combiner.identity_element[0], 0)


def total_dtype(dtype: DataType) -> DataType:
    """What a block keeps a sum in."""
    return dtype if dtype.bits > 32 else FLOAT32 if dtype.is_float else INT32


class Factors(NamedTuple):
    a: PrimExpr
    b: PrimExpr


def in_one_dtype(a: PrimExpr, b: PrimExpr, product: DataType) -> Factors:
    """Bytes of either sign, and both kinds of 8-bit float, can be multiplied as they are."""
    a, b = unwidened(a), unwidened(b)
    if all(x.dtype.bits == 8 and x.dtype.is_float == product.is_float for x in (a, b)):
        return Factors(a, b)
    fitting = (x for x in _CONTAINERS if product.is_float and holds(x, a.dtype) and holds(x, b.dtype))
    dtype = next(fitting, product)
    return Factors(cast(a, dtype), cast(b, dtype))


def factors_of(term: Any) -> Factors | None:
    """The two sides of a product. An integer one must wrap as its sum does."""
    if term.dtype.is_float:
        term = unwidened(term) if unwidened(term).dtype.is_float else term
    if type(term) is not Mul or term.dtype.lanes > 1 or term.dtype.is_bool:
        return None
    return in_one_dtype(term.a, term.b, term.dtype)
