"""Tensors and run-time numbers, as a typed tensor kernel sees them."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.error import refusal
from tensorsched.language import builder, dtypes
from tensorsched.tir import operators
from tensorsched.tir.expr import IntImm, PrimExpr


class Extent(enum.Enum):
    DYNAMIC = "DYNAMIC"  # Read at each call.
    STATIC = "STATIC"  # The kernel is compiled for each value.


DYNAMIC, STATIC = Extent.DYNAMIC, Extent.STATIC


def recorder() -> Any:
    found = builder.active.get()
    if found is None or isinstance(found, builder.Builder):
        raise refusal(
            "This works only in a @jit function that has tl.Tensor parameters. "
            "For the maths of tiles, look in tensorsched.language.extra.libdevice."
        )
    return found


def _calling(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any, **keywords: Any) -> Any:
        return recorder().operations[name](*operands[:: -1 if is_reflected else 1], **keywords)

    return method


class _Operand:
    __array_ufunc__ = None
    __hash__ = object.__hash__


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split():  # noqa: SIM905
    setattr(_Operand, f"__{_name}__", _calling(f"__{_name}__"))
    setattr(_Operand, f"__r{_name}__", _calling(f"__{_name}__", is_reflected=True))
for _name in "lt le gt ge eq ne neg invert abs".split():  # noqa: SIM905
    setattr(_Operand, f"__{_name}__", _calling(f"__{_name}__"))


class Size(_Operand):
    """A number that is known only at the call: a dynamic extent, a loop's variable or a scalar argument."""

    def __init__(self, expr: PrimExpr) -> None:
        self.expr = expr

    min, max = _calling("minimum"), _calling("maximum")

    def __index__(self) -> int:
        return operator.index(recorder().number(self.expr))

    def __bool__(self) -> bool:
        return bool(recorder().number(self.expr))

    def __repr__(self) -> str:
        return str(recorder().number(self.expr) if recorder().runs_at_once else self.expr)


def as_expr(value: Any) -> PrimExpr:
    return value.expr if isinstance(value, Size) else operators.const(value)


def as_size(expr: PrimExpr) -> Any:
    return expr.value if type(expr) is IntImm else Size(expr)


class Storage:
    """The elements of a tensor. An argument's are given, and any other's start out as its `definition`."""

    def __init__(self, name: str, shape: Sequence[PrimExpr], dtype: Any, definition: Any = None) -> None:
        self.name, self.shape, self.dtype, self.definition = name, tuple(shape), dtype, definition
        self.loops: tuple[Any, ...] = ()  # Those around its definition.
        self.is_written = False
        self.array: Any = None  # In the interpreter.


class Tensor(_Operand):
    """A parameter's annotation, as in `Tensor([DYNAMIC, STATIC, 64], float32)`, and the value that it has.

    `...` makes the remaining extents STATIC, and `[]` all of them. Inside a kernel it makes a tensor of
    zeros.
    """

    def __init__(self, shape: Sequence[Any] = (), dtype: Any = None, name: str = "tensor") -> None:
        if not isinstance(shape, tuple | list) or not (dtype is None or isinstance(dtype, dtypes.dtype)):
            raise refusal(
                f"Write Tensor([DYNAMIC, 64], tl.float32), with a list and a dtype, not {shape!r}, {dtype!r}."
            )
        self.shape, self.dtype = list(shape), dtype
        self.storage: Storage
        self.valid: list[PrimExpr]  # How much of each axis holds data. The rest is padding.
        self.origin: tuple[Tensor, list[PrimExpr]] | None = None  # What it is a view of, and where.
        if builder.active.get() is not None and not isinstance(builder.active.get(), builder.Builder):
            vars(self).update(vars(recorder().operations["zeros"](shape, dtype or dtypes.float32)))
            return
        for position, extent in enumerate(shape):
            is_rest = extent is ... and position == len(shape) - 1
            if not (is_rest or isinstance(extent, Extent) or (isinstance(extent, int) and extent >= 0)):
                raise refusal(
                    f"An extent is DYNAMIC, STATIC, a count, or a last `...`, but this is {extent!r}."
                )

    @classmethod
    def of(
        cls, storage: Storage, shape: Sequence[PrimExpr], valid: Sequence[PrimExpr] | None = None
    ) -> Tensor:
        made = object.__new__(cls)
        made.shape, made.dtype = list(map(as_size, shape)), dtypes.from_name(storage.dtype)
        made.storage, made.valid, made.origin = storage, list(valid or shape), None
        return made

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def valid_shape(self) -> list[Any]:
        return list(map(as_size, self.valid))

    __getitem__, __setitem__, __array__ = map(_calling, ("__getitem__", "__setitem__", "__array__"))
    to, T = _calling("cast"), property(_calling("trans"))

    def __getattr__(self, name: str) -> Any:
        """Each operation is also a method."""
        if name.startswith("_") or builder.active.get() is None or name not in recorder().operations:
            raise AttributeError(f"A tl.Tensor has no attribute {name!r}.")
        return _calling(name).__get__(self)

    def __bool__(self) -> bool:
        raise refusal("A tensor has no truth value. Choose between elements with tl.where.")

    def __iter__(self) -> Any:
        raise refusal("A tensor cannot be iterated over. Walk it with tl.loop and tl.view.")

    def __repr__(self) -> str:
        if hasattr(self, "storage") and self.storage.array is not None:
            return str(self.__array__())
        return f"Tensor({self.shape}, {self.dtype!r})"


def _in_place(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        self[...] = getattr(self, f"__{name}__")(other)
        return self

    return method


for _name in ("add", "sub", "mul", "truediv"):
    setattr(Tensor, f"__i{_name}__", _in_place(_name))
