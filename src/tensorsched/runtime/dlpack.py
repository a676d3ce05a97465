"""Borrowing arrays from other libraries, and lending ours, through DLPack."""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import Any

import numpy as np

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime.native import foreign
from tensorsched.runtime.native.foreign import Exchange, Managed, Tensor, Versioned
from tensorsched.tir.dtype import DataType

# What native code is told of an argument: the address of its DLTensor (for a scalar, its word), whether it is
# read-only, the stream to run on or 0, and whatever must stay alive meanwhile.
type Loan = tuple[int, int, int, Any]

_KINDS = {0: "int", 1: "uint", 2: "float", 3: "handle", 4: "bfloat", 5: "complex", 6: "bool"}
_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_VERSION = (1, 0)
_NO_ORDERING, _DEFAULT_STREAM = -1, 1
# A capsule keeps the address of its name, so these must outlive it.
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
_USED = {_PLAIN: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of Python's C API."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_name_of = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_rename = python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_pointer_in = python_function("PyCapsule_GetPointer", ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)


class Holder:
    """An object with one attribute at a fixed place, where native code finds it."""

    __slots__ = ("_content",)
    _content: Any


class _Exchanges(dict[type, int]):
    """For each type of argument, the address of its table of DLPack's C functions, or 0."""

    def __missing__(self, kind: Any) -> int:
        capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
        table = Exchange(_pointer_in(capsule, b"dlpack_exchange_api") if is_capsule(capsule) else 0)
        while table and table.major != _VERSION[0]:
            table = Exchange(table.previous)
        self[kind] = int(table) if table and table.describe else 0
        return self[kind]


EXCHANGES = _Exchanges()


def is_array(value: Any) -> bool:
    """NumPy's scalars offer DLPack too, but stand for numbers."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)


def is_capsule(value: Any) -> bool:
    return type(value).__name__ == "PyCapsule"


def pack_dtype(dtype: DataType) -> int:
    """The DLDataType of one lane of `dtype`."""
    return _CODES.get(dtype.scalar, _CODES[dtype.kind]) | dtype.scalar.bytes * 8 << 8 | 1 << 16


def dtype_name(packed: int) -> str:
    code, bits, lanes = packed & 255, packed >> 8 & 255, packed >> 16
    kind = _KINDS.get(code, f"DLPack type {code} of width ")
    return (kind if kind.startswith(("bool", "handle", "float8")) else f"{kind}{bits}") + (
        f"x{lanes}" if lanes != 1 else ""
    )


def _open(capsule: Any) -> tuple[int, int]:
    """The address of the capsule's DLTensor, and whether it is read-only."""
    name = _name_of(capsule)
    if name == _PLAIN:
        return _pointer_in(capsule, name), False
    if name != _VERSIONED:
        raise TVMError("The DLPack capsule has already been used. Pass the array itself.")
    header = Versioned(_pointer_in(capsule, name))
    return header + Versioned.SIZE, header.flags & foreign.DLPACK_READ_ONLY


def _capsule_of(array: Any, stream: int = _DEFAULT_STREAM) -> Any:
    """A GPU array's library makes `stream` wait for the work that writes the array."""
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        on_gpu = array.__dlpack_device__()[0] in (abi.CUDA, foreign.CUDA_MANAGED)
        ordering = {"stream": stream} if on_gpu else {}
        try:
            return array.__dlpack__(max_version=_VERSION, copy=False, **ordering)
        except TypeError:  # The protocol's way of saying that the producer predates version 1.
            return array.__dlpack__(**ordering)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TVMError(f"The {type(array).__name__} cannot be shared through DLPack: {error}") from None


def borrow(array: Any) -> Loan:
    """Describe `array` for the length of one call. The capsule stays unused, and so cleans up by itself."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and isinstance(array, cupy.ndarray):
        capsule = array.__dlpack__(stream=_NO_ORDERING)
        stream = cupy.cuda.get_current_stream(array.data.device_id).ptr
        return _pointer_in(capsule, _PLAIN), False, stream, capsule
    if torch is not None and isinstance(array, torch.Tensor) and array.is_cuda:  # Before it had C functions.
        capsule = _capsule_of(array, _NO_ORDERING)
        return *_open(capsule), torch.cuda.current_stream(array.device).cuda_stream, capsule
    capsule = _capsule_of(array)
    return *_open(capsule), 0, capsule


class Taken:
    """The array of a DLPack producer or capsule, whose memory lasts as long as this object."""

    def __init__(self, source: Any) -> None:
        capsule = source if is_capsule(source) else _capsule_of(source)
        address, self.read_only = _open(capsule)
        self.tensor = Tensor(address)
        name = _name_of(capsule)
        managed = Managed(address) if name == _PLAIN else Versioned(address - Versioned.SIZE)
        _rename(capsule, _USED[name])
        if managed.deleter:
            deleter = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(managed.deleter)
            weakref.finalize(self, deleter, managed).atexit = False


class _Carrier(np.ndarray):
    owner: Any


def lend(owner: Any, tensor: Tensor, read_only: bool, max_version: tuple[int, int] | None) -> Any:
    """A capsule for `tensor` that keeps `owner` alive.

    A capsule's destructor must be native code. NumPy has one, so this overwrites the description of an empty
    NumPy array that refers to `owner`.
    """
    carrier = _Carrier(0)
    carrier.owner = owner
    carrier.flags.writeable = not read_only
    capsule = carrier.__dlpack__(max_version=max_version)
    ctypes.memmove(_open(capsule)[0], int(tensor), Tensor.SIZE)
    return capsule
