"""Native code that turns a Python argument into a `View` or a word.

NumPy arrays, `NDArray`s, PyTorch tensors, ints and floats are read directly. For anything else
`Caller.adapt` is asked, which raises or gives a `dlpack.Loan`.
"""

from __future__ import annotations

import numpy as np

from tensorsched import abi
from tensorsched.runtime import dlpack
from tensorsched.runtime.native import foreign
from tensorsched.runtime.native.foreign import Box, Exchange, NumPyArray, Object, Tensor
from tensorsched.runtime.native.records import Call, Parameter, View
from tensorsched.runtime.native.words import Words, address_of, c, int32, invoke
from tensorsched.runtime.ndarray import NDArray

_NUMPY_ARRAY, _NDARRAY, _INT, _BOOL, _FLOAT = map(id, (np.ndarray, NDArray, int, bool, float))
_EXCHANGES = id(dlpack.EXCHANGES)
_WORD, _READ_ONLY, _STREAM = range(3)  # The items of a loan.


def item(loan: int, index: int) -> int:
    return c.PyLong_AsLongLong(c.PyTuple_GetItem(loan, index))


def borrow(call: Call, argument: Object) -> int:
    """Python's account of the argument, or 0 if it raised."""
    loan = c.PyObject_CallMethod(call.caller, "adapt", "nO", call.position, argument)
    if loan:
        call.borrowed[call.borrowed_count] = loan
        call.borrowed_count += 1
        if not call.stream:
            call.stream = item(loan, _STREAM)
    return loan


def read_scalar(call: Call, parameter: Parameter, argument: Object) -> bool:
    """Put the argument's word in `call.value`."""
    if parameter.is_float:
        if argument.type == _FLOAT:
            call.value = Box(argument).content
            return True
    elif argument.type == _INT or argument.type == _BOOL:
        call.value = c.PyLong_AsLongLongAndOverflow(argument, address_of(call.subject))
        allowed = parameter.allowed
        if not int32(call.subject) and call.value >= allowed.least and call.value <= allowed.most:
            return True
    loan = borrow(call, argument)
    if loan:
        call.value = item(loan, _WORD)
    return loan != 0


def read_array(call: Call, parameter: Parameter, argument: Object, view: View) -> bool:
    view.source = argument
    if argument.type == _NUMPY_ARRAY:
        array = NumPyArray(argument)
        dtype = array.dtype
        same_type = dtype.kind == parameter.numpy_kind and dtype.item_bytes == parameter.item_bytes
        if same_type and dtype.byte_order != foreign.BIG_ENDIAN:
            view.data = array.data
            view.device_type = abi.CPU
            view.device_id = 0
            view.dtype = parameter.dtype
            view.rank = array.rank
            view.shape = array.shape
            view.strides = array.strides
            view.stride_bytes = 1
            view.read_only = not array.flags & foreign.NUMPY_WRITEABLE
            return True
    if argument.type == _NDARRAY and Box(argument).content:
        loan = Box(argument).content
    elif read_by_exchange(call, argument, view):
        return True
    else:
        loan = borrow(call, argument)
    if loan:
        read_tensor(Tensor(item(loan, _WORD)), view)
        view.read_only = item(loan, _READ_ONLY)
    return loan != 0


def read_by_exchange(call: Call, argument: Object, view: View) -> bool:
    """Use the table of C functions that the argument's type offers, if it has one and they succeed."""
    entry = c.PyObject_GetItem(_EXCHANGES, argument.type)
    exchange = Exchange(c.PyLong_AsLongLong(entry) if entry else 0)
    c.Py_DecRef(entry)
    tensor = Tensor.allocate()
    if not exchange or int32(invoke(exchange.describe, argument, tensor)):
        c.PyErr_Clear()
        return False
    read_tensor(tensor, view)
    view.read_only = False
    if view.device_type == abi.CUDA and not call.stream:
        stream = Words.allocate()
        stream[0] = 0
        if int32(invoke(exchange.current_stream, abi.CUDA, view.device_id, stream)):
            c.PyErr_Clear()
            return False
        call.stream = stream[0]
    return True


def read_tensor(tensor: Tensor, view: View) -> None:
    view.data = tensor.data + tensor.byte_offset
    view.device_type = abi.CUDA if tensor.device_type == foreign.CUDA_MANAGED else tensor.device_type
    view.device_id = tensor.device_id
    if tensor.device_type == abi.CPU or tensor.device_type == foreign.CUDA_HOST:
        view.device_type = abi.CPU
        view.device_id = 0
    view.dtype = tensor.dtype | tensor.lanes << 16
    view.rank = tensor.rank
    view.shape = tensor.shape
    view.strides = tensor.strides
    view.stride_bytes = tensor.dtype >> 11
