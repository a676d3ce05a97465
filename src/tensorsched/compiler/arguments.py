"""What a compiled kernel assumes of its arguments, and the parameters that it gets for them."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.error import TVMError
from tensorsched.language import addresses, dtypes
from tensorsched.language.builder import Builder
from tensorsched.language.constants import constexpr, unwrapped
from tensorsched.language.core import checked_shape, constant, tensor
from tensorsched.language.windows import tensor_descriptor
from tensorsched.runtime import ndarray
from tensorsched.runtime.dlpack import is_array
from tensorsched.runtime.ndarray import NDArray
from tensorsched.tir.blocks import Bind
from tensorsched.tir.buffer import decl_buffer
from tensorsched.tir.expr import Var

ALIGNMENT = 16  # A kernel is compiled for whether this divides each integer and each address.
_FROZEN_DICT: Any = getattr(builtins, "frozendict", ())  # Python 3.12 has none.
_FLOATS = (float, np.floating)


@dataclasses.dataclass
class TensorDescriptor:
    """An argument that reaches the kernel as what `tl.make_tensor_descriptor` gives."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    @classmethod
    def from_tensor(cls, tensor: Any, block_shape: Sequence[int], padding: str = "zero") -> TensorDescriptor:
        view = as_array(tensor)
        return cls(tensor, view.shape, view.strides, block_shape, padding)


class TensorWrapper(NamedTuple):
    """An array whose bits the kernel takes as another dtype."""

    base: Any
    dtype: dtypes.dtype


def reinterpret(tensor: Any, dtype: dtypes.dtype) -> TensorWrapper:
    return TensorWrapper(tensor.base if isinstance(tensor, TensorWrapper) else tensor, dtype)


def set_allocator(allocator: Callable[..., Any]) -> None:
    """Accepted from Triton programs. Descriptors here need no memory of their own."""


def as_array(value: Any) -> NDArray:
    return ndarray.from_dlpack(value)


def key_of(value: Any) -> Any:
    """Equal only for constants that compile alike, which 1 and 1.0, or 0.0 and -0.0, do not."""
    if isinstance(value, tuple | list):
        return type(value), *map(key_of, value)
    if isinstance(value, constexpr):
        return key_of(value.value)
    if isinstance(value, _FROZEN_DICT):
        return type(value), *map(key_of, value.items())
    return type(value), float(value).hex() if isinstance(value, _FLOATS) else value


@dataclasses.dataclass(frozen=True)
class Constant:
    key: Any
    value: Any = dataclasses.field(compare=False)


class Scalar(NamedTuple):
    dtype: dtypes.dtype
    is_aligned: bool = False
    is_one: bool = False


class Pointer(NamedTuple):
    dtype: dtypes.dtype  # As the kernel sees the elements,
    stored: str  # and as the array has them.
    is_aligned: bool


class Group(NamedTuple):
    """A tuple or a descriptor, which `make(*items)` puts together again."""

    make: Any
    items: tuple[Any, ...]


def constant_kind(name: str, value: Any) -> Constant:
    value = value.item() if isinstance(value, np.generic) else unwrapped(value)
    try:
        hash(key := key_of(value))
    except TypeError:
        key = None
    if key is None or is_array(value):
        raise TVMError(
            f"The argument {name} is a {type(value).__name__}, which cannot be a constant of a kernel."
        )
    return Constant(key, value)


def as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _scalar_kind(value: Any, annotation: Any, specializes: bool) -> Scalar:
    if isinstance(annotation, dtypes.dtype):
        dtype = annotation
    elif isinstance(value, np.generic):
        dtype = dtypes.from_name(value.dtype.name)
    elif isinstance(value, bool | float):
        dtype = dtypes.int1 if isinstance(value, bool) else dtypes.float32
    else:
        dtype = (
            dtypes.int32 if -(2**31) <= value < 2**31 else dtypes.int64 if value < 2**63 else dtypes.uint64
        )
    if type(value) is not int or not dtype.is_int() or dtype.is_bool() or not specializes:
        return Scalar(dtype)
    return Scalar(dtype, value % ALIGNMENT == 0, value == 1)


class Survey:
    """Goes through the arguments of a launch. `leaves` are those that the native function takes."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.arrays: list[tuple[str, NDArray]] = []

    def kind(self, name: str, value: Any, annotation: Any = None, specializes: bool = True) -> Any:
        if annotation is constexpr or isinstance(value, constexpr):
            return constant_kind(name, value)
        if isinstance(value, TensorWrapper):
            return self.kind(name, value.base)._replace(dtype=value.dtype)
        if isinstance(value, TensorDescriptor):
            parts = (value.base, tuple(value.shape), tuple(value.strides))
            fixed = (checked_shape(value.block_shape), value.padding)
            return Group(
                tensor_descriptor,
                (*(self.kind(name, x) for x in parts), *(constant_kind(name, x) for x in fixed)),
            )
        if isinstance(value, tuple | list):
            items = tuple(self.kind(f"{name}.{n}", each, None, specializes) for n, each in enumerate(value))
            return Group(type(value) if hasattr(value, "_fields") else as_tuple, items)
        if is_array(value):
            return self._pointer(name, value, annotation)
        if isinstance(value, int | float | np.number | np.bool_):
            self.leaves.append(value)
            return _scalar_kind(value, annotation, specializes)
        if value is None or isinstance(value, str | dtypes.dtype) or getattr(value, "is_for_kernels", False):
            return constant_kind(name, value)
        raise TVMError(
            f"The argument {name} is a {type(value).__name__}. Pass an array, a number or a tuple of them."
        )

    def _pointer(self, name: str, value: Any, annotation: Any) -> Pointer:
        try:
            view = as_array(value)
        except TVMError as error:
            raise TVMError(f"The argument {name} cannot be used. {error}") from None
        self.leaves.append(value)
        self.arrays.append((name, view))
        stored = view.dtype.scalar
        element = (
            annotation.element_ty if isinstance(annotation, dtypes.pointer_type) else dtypes.from_name(stored)
        )
        return Pointer(element, stored, view.address % ALIGNMENT == 0)


def fits(assumed: Any, kind: Any) -> bool:
    """Whether a kernel that was compiled for `assumed` is right for `kind`. Native code checks the arrays."""
    if type(assumed) is not type(kind) or isinstance(kind, Constant):
        return bool(assumed == kind)
    if isinstance(kind, Group):
        return len(assumed.items) == len(kind.items) and all(map(fits, assumed.items, kind.items))
    return isinstance(kind, Pointer) or (
        assumed.is_aligned <= kind.is_aligned and assumed.is_one <= kind.is_one
    )


def assembled(name: str, kind: Any, leaf: Callable[[str, Any], tensor]) -> Any:
    """The value of a parameter in the kernel, given those of its scalars and pointers."""
    if isinstance(kind, Group):
        return kind.make(*(assembled(f"{name}.{n}", item, leaf) for n, item in enumerate(kind.items)))
    return kind.value if isinstance(kind, Constant) else leaf(name, kind)


class Parameters:
    """Those of the function that is being built."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.listed: list[Any] = []
        self.aligned: set[Var] = set()

    def add(self, name: str, kind: Scalar | Pointer) -> tensor:
        if isinstance(kind, Pointer):
            self.listed.append(buffer := decl_buffer((), kind.stored, name))
            self.aligned.update([buffer.data] * kind.is_aligned)
            return tensor(addresses.start_of(buffer.data), (), dtypes.pointer_type(kind.dtype))
        self.listed.append(variable := Var(name, kind.dtype.ir))
        if not kind.is_aligned:
            return constant(1, kind.dtype) if kind.is_one else tensor(variable, (), kind.dtype)
        units, unit = Var(f"{name}.{ALIGNMENT}", variable.dtype), constant(ALIGNMENT, kind.dtype).expr
        self.builder.emit(Bind(units, variable // unit))
        return tensor(units * unit, (), kind.dtype)
