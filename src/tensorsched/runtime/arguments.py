"""The Python side of argument binding: the table for native code, and the arguments that it cannot read."""

from __future__ import annotations

import ctypes
import numbers
import operator
import struct
from typing import Any

import numpy as np

from tensorsched import abi
from tensorsched.error import TVMError
from tensorsched.runtime import dlpack
from tensorsched.runtime.native.foreign import Tensor
from tensorsched.runtime.native.records import Allowed, Parameter
from tensorsched.runtime.native.words import words_of
from tensorsched.runtime.ndarray import NDArray, as_bits, numpy_dtype
from tensorsched.tir.dtype import INT64, DataType


def parameter_table(signature: abi.Signature) -> Parameter:
    return Parameter.of([_row(each, position) for position, each in enumerate(signature.parameters)])


def symbols_of(signature: abi.Signature) -> list[abi.Symbol]:
    """The symbolic extents and strides, in the order of their slots."""
    arrays = [each for each in signature.parameters if isinstance(each, abi.ArrayParameter)]
    sizes = [size for array in arrays for size in (*array.shape, *(array.strides or ()))]
    by_slot = {size.slot: size for size in sizes if isinstance(size, abi.Symbol)}
    return [by_slot[slot] for slot in sorted(by_slot)]


def passed_shape(array: abi.ArrayParameter) -> tuple[int | abi.Symbol, ...]:
    """The shape of the argument, in which the lanes of a vector dtype are a last axis."""
    lanes = DataType(array.dtype).lanes
    return (*array.shape, lanes) if lanes > 1 else tuple(array.shape)


def _allowed(size: int | abi.Symbol) -> dict[str, int]:
    if not isinstance(size, abi.Symbol):
        return {"least": size, "most": size, "slot": -1}
    dtype = DataType(size.dtype)
    least, most = (0, 0) if dtype.is_float else dtype.limits
    return {"least": least, "most": min(most, INT64.limits[1]), "slot": size.slot}


def _row(parameter: abi.ArrayParameter | abi.ScalarParameter, position: int) -> dict[str, int]:
    dtype = DataType(parameter.dtype).scalar
    if isinstance(parameter, abi.ScalarParameter):
        itself = abi.Symbol(parameter.name, position, dtype)
        return {"is_float": dtype.is_float, "allowed": Allowed.new(**_allowed(itself))}
    in_numpy, whole = numpy_dtype(dtype), DataType(parameter.dtype)
    strides = [{**_allowed(step), "unit": whole.bytes} for step in parameter.strides or ()]
    if strides and whole.lanes > 1:
        strides.append({**_allowed(1), "unit": dtype.bytes})
    return {
        "is_array": True,
        "dtype": dlpack.pack_dtype(dtype),
        "other_dtype": dlpack.pack_dtype(DataType(in_numpy)),
        "numpy_kind": ord(in_numpy.kind),
        "item_bytes": dtype.bytes,
        "rank": -1 if isinstance(parameter, abi.PointerParameter) else len(passed_shape(parameter)),
        "shape": Allowed.of([_allowed(extent) for extent in passed_shape(parameter)]),
        "strides": Allowed.of(strides) if strides else 0,
        "broadcast": parameter.broadcast,
        "alignment": max(parameter.alignment, 1),
        "written": parameter.written,
        "in_place": words_of([*parameter.in_place, -1]),
    }


def adapt(parameter: abi.ArrayParameter | abi.ScalarParameter, argument: Any) -> dlpack.Loan:
    """Describe an argument. An error's message continues a sentence that begins with the argument's name."""
    if isinstance(parameter, abi.ArrayParameter):
        if isinstance(argument, np.ndarray):
            expected = DataType(parameter.dtype).scalar
            if argument.dtype != numpy_dtype(expected) and str(argument.dtype) != expected:
                order = "" if argument.dtype.isnative else " in the other byte order"
                raise TVMError(f"must have dtype {expected}, but has {argument.dtype.name}{order}.")
        if loan := _borrow(argument):
            return loan
        raise TVMError(
            f"must be an array (NumPy, ts.nd, PyTorch, CuPy or any DLPack array), but is {_kind(argument)}."
        )
    dtype = DataType(parameter.dtype)
    if dtype == "handle" and (loan := _borrow(argument)):
        tensor = Tensor(loan[0])
        return tensor.data + tensor.byte_offset, False, loan[2], loan
    return _word(dtype, argument), False, 0, None


def _kind(argument: Any) -> str:
    return "None" if argument is None else f"of type {type(argument).__name__}"


def _borrow(argument: Any) -> dlpack.Loan | None:
    if isinstance(argument, NDArray):
        return argument._content
    try:
        return dlpack.borrow(as_bits(argument)) if dlpack.is_array(argument) else None
    except TVMError as error:
        raise TVMError(f"cannot be used. {error}") from None


def _word(dtype: DataType, argument: Any) -> int:
    if dtype == "handle" and isinstance(argument, ctypes.c_void_p | ctypes._Pointer | ctypes.Array):
        argument = ctypes.cast(argument, ctypes.c_void_p).value or 0
    elif isinstance(argument, np.bool_):
        argument = bool(argument)
    try:
        if not dtype.is_float:
            value = operator.index(argument)
        elif hasattr(argument, "__float__") or hasattr(argument, "__index__"):
            if isinstance(argument, numbers.Complex) and not isinstance(argument, numbers.Real):
                raise TypeError
            return int(struct.unpack("q", struct.pack("d", float(argument)))[0])
        else:
            raise TypeError
    except (TypeError, ValueError, RuntimeError):
        wanted = "a number" if dtype.is_float else "an integer"
        wanted = "an address, a ctypes pointer or an array" if dtype == "handle" else wanted
        raise TVMError(f"must be {wanted} ({dtype}), but is {_kind(argument)}.") from None
    except OverflowError:
        raise TVMError(f"is too large for {dtype}.") from None
    least, most = dtype.limits
    if not least <= value <= most:
        raise TVMError(f"must fit {dtype}, from {least} to {most}, but is {value}.")
    return INT64.wrap(value)
