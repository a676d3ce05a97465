"""The values of a kernel, and what every builtin is made from."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.error import TVMError
from tensorsched.language import builder, dtypes
from tensorsched.language.builder import Builder
from tensorsched.language.constants import unwrapped
from tensorsched.limits import MAX_RANK, MAX_TILE_ELEMENTS
from tensorsched.tir import operators
from tensorsched.tir.blocks import Shape, axes_of, indices_of
from tensorsched.tir.expr import Call, Div, PrimExpr
from tensorsched.tir.intrinsic import SLOW_MATHS
from tensorsched.tir.traverse import post_order, substitute_expr

# Instructions that may be repeated for each use of a value. Integers get more, as they may be offsets.
_CHEAP_FLOAT, _CHEAP_INTEGER = 12, 48


def current() -> Builder:
    found = builder.active.get()
    if found is None:
        raise TVMError("The tile language works only inside a kernel. Decorate this function with @jit.")
    return found


def builtin(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. It sees constants as plain Python values."""
    function.__qualname__ = function.__name__  # Python's own complaints about arguments use it.

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        keywords = {name: unwrapped(value) for name, value in keywords.items()}
        return current().run_builtin(function, unwrapped(arguments), keywords)

    vars(call)["is_for_kernels"] = True
    return call


def method(function: Callable[..., Any]) -> Any:
    """A builtin that is also a method of tensors."""
    made = builtin(function)
    setattr(tensor, function.__name__, made)
    return made


class tensor:
    """A scalar or a tile. Its operators and methods are the builtins that `method` marks."""

    __slots__ = ("dtype", "expr", "shape")
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(self, expr: PrimExpr, shape: Shape, dtype: dtypes.dtype) -> None:
        self.expr, self.shape, self.dtype = expr, shape, dtype

    @property
    def type(self) -> Any:
        return dtypes.block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.trans()  # type: ignore[attr-defined]

    def _number(self) -> Any:
        if self.numel > 1:
            raise TypeError(f"Expected one value, but this is {described(self)}. Use tl.where, or reduce it.")
        if (value := current().known(self.expr, self.shape)) is None:
            raise TypeError(
                "Expected a constant, but this is known only as the kernel runs. Use a tl.constexpr."
            )
        return np.asarray(value).item()

    def __bool__(self) -> bool:
        return bool(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __iter__(self) -> Any:
        raise TypeError("A tile cannot be unpacked or iterated over. tl.split takes its last axis apart.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Its elements, in the interpreter."""
        if (value := current().known(self.expr, self.shape)) is None:
            raise TypeError("A tile has values only under @jit(interpret=True).")
        return np.array(np.broadcast_to(value, self.shape or 1).reshape(self.shape), dtype)

    def __format__(self, layout: str) -> str:
        return format(self._number(), layout) if layout else str(self)

    def __repr__(self) -> str:
        if builder.active.get() is None or current().known(self.expr, self.shape) is None:
            return f"{self.dtype}{list(self.shape) or ''}"
        return str(np.asarray(self))


def described(value: Any) -> str:
    if not isinstance(value, tensor):
        return repr(value)
    return (
        f"a tile of {value.dtype} with shape {list(value.shape)}"
        if value.shape
        else f"a scalar of {value.dtype}"
    )


def is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float | np.number | np.bool_)


def made(expr: PrimExpr, shape: Shape, dtype: dtypes.dtype) -> Any:
    return tensor(current().settle(expr, shape), shape, dtype)


def constant(number: Any, dtype: dtypes.dtype) -> Any:
    return tensor(operators.const(number, dtype.ir), (), dtype)


@builtin
def to_tensor(x: Any) -> Any:
    if isinstance(x, tensor):
        return x
    if not is_number(x):
        raise TypeError(f"Expected a number or a tile, but got {x!r}.")
    number = x.item() if isinstance(x, np.generic) else x
    return constant(number, dtypes.of_number(number))


def kept(x: tensor) -> Any:
    """`x`, worked out once however often it is used."""
    return tensor(current().keep(x.expr, x.shape), x.shape, x.dtype) if x.shape and x.expr.operands else x


def _cost(node: Any) -> int:
    is_slow = node.op.name in SLOW_MATHS if type(node) is Call else type(node) is Div and node.dtype.is_float
    return 16 if is_slow else 1


def kept_if_costly(x: tensor) -> Any:
    if not x.shape or x.dtype.is_ptr():
        return x
    nodes = post_order(x.expr, enter=lambda node: node.operands and not hasattr(node, "buffer"))
    return (
        kept(x) if sum(map(_cost, nodes)) > (_CHEAP_FLOAT if x.dtype.is_floating() else _CHEAP_INTEGER) else x
    )


def checked_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"A shape is a tuple of constants, such as (BLOCK,), but this is {described(shape)}.")
    extents = tuple(map(operator.index, shape))
    for position, extent in enumerate(extents):
        if extent < 1 or extent.bit_count() != 1:
            raise ValueError(f"Shape element {position} must be a power of 2")
    if math.prod(extents) > MAX_TILE_ELEMENTS or len(extents) > MAX_RANK:
        raise ValueError(
            f"A tile has up to {MAX_TILE_ELEMENTS} elements in {MAX_RANK} axes, not {list(extents)}."
        )
    return extents


def checked_axis(axis: Any, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(f"There is no axis {axis} among {rank} axes.")
    return operator.index(axis) % rank


def common_shape(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(each)) for each in shapes if each)
        raise ValueError(f"The shapes {listed} do not broadcast together.") from None
    return checked_shape(shape)


def spread(x: tensor, shape: Shape) -> PrimExpr:
    """The expression of `x` in a statement of a shape that it broadcasts to."""
    return x.expr if x.numel == math.prod(shape) else kept_if_costly(x).expr


def elementwise(formula: Callable[..., PrimExpr], dtype: dtypes.dtype, *operands: tensor) -> Any:
    shape = common_shape(*(each.shape for each in operands))
    return made(formula(*(spread(each, shape) for each in operands)), shape, dtype)


def rearranged(x: tensor, shape: Shape, source: Callable[..., Sequence[Any]]) -> Any:
    """The tile whose element at `indices` is that of `x` at `source(*indices)`."""
    indices = map(operators.const, source(*indices_of(shape)))
    return made(substitute_expr(x.expr, dict(zip(axes_of(x.shape), indices, strict=True))), shape, x.dtype)


def positions(shape: Shape, axis: int) -> Any:
    """The tile of each element's index along `axis`."""
    return made(indices_of(shape)[axis], shape, dtypes.int32)
