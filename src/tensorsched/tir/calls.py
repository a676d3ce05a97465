"""Calls that leave the expression language: intrinsics, C functions and registered Python functions."""

from __future__ import annotations

from typing import Any

from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import HANDLE, INT32, VOID
from tensorsched.tir.expr import BufferLoad, Call, PrimExpr, convert


def call_intrin(dtype: Any, func_name: str, *args: Any) -> PrimExpr:
    return Call(dtype, func_name, args)


def call_extern(dtype: Any, func_name: str, *args: Any) -> PrimExpr:
    """Call a C function, or a device function in a kernel."""
    return Call(dtype, "tir.call_extern", [func_name, *args])


def call_pure_extern(dtype: Any, func_name: str, *args: Any) -> PrimExpr:
    """`call_extern` for a function whose result depends on its arguments alone."""
    return Call(dtype, "tir.call_pure_extern", [func_name, *args])


def address_of(load: BufferLoad) -> PrimExpr:
    return Call(HANDLE, "tir.address_of", [load])


def call_packed(name: str, *args: Any) -> PrimExpr:
    """Call the Python function registered as `name`. Buffers reach it as NDArrays."""

    def packed(value: Any) -> Any:
        if not isinstance(value, Buffer):
            return value
        first = address_of(BufferLoad(value, [0] * len(value.shape)))
        return Call(HANDLE, "tir.packed_array", [first, *value.shape, *value.element_strides()])

    return Call(INT32, "tir.call_packed", [name, *map(packed, args)])


def likely(condition: Any) -> PrimExpr:
    condition = convert(condition)
    return Call(condition.dtype, "tir.likely", [condition])


def ret(value: Any = 0) -> PrimExpr:
    """Leave the function."""
    return Call(VOID, "tir.ret", [value])


def storage_sync(scope: str = "shared") -> PrimExpr:
    """A barrier for the threads of a block."""
    return Call(VOID, "tir.tvm_storage_sync", [scope])
