"""Calls that leave the expression language: intrinsics, C functions and registered Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import HANDLE, INT32, VOID
from tensorsched.tir.expr import BufferLoad, Call, PrimExpr, convert
from tensorsched.tir.intrinsic import register_op_attr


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


def _on_fragments(name: str, parameters: str) -> Callable[..., PrimExpr]:
    register_op_attr(f"tir.{name}", "fragments", True)
    signature = inspect.Signature(
        [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in parameters.split()]
    )

    def call(*arguments: Any, **keywords: Any) -> PrimExpr:
        return Call(HANDLE, f"tir.{name}", signature.bind(*arguments, **keywords).args)

    call.__name__, call.__doc__ = name, f"The wmma intrinsic `{name}{signature}`, which a whole warp runs."
    return call


tvm_fill_fragment = _on_fragments("tvm_fill_fragment", "fragment m n k index value")
tvm_load_matrix_sync = _on_fragments("tvm_load_matrix_sync", "fragment m n k index buffer_ptr stride layout")
tvm_store_matrix_sync = _on_fragments(
    "tvm_store_matrix_sync", "fragment m n k index buffer_ptr stride layout"
)
tvm_mma_sync = _on_fragments(
    "tvm_mma_sync", "fragment_d index_d fragment_a index_a fragment_b index_b fragment_c index_c"
)


def fragment_call(stmt: Any) -> Any:
    """The call of a wmma intrinsic that a statement is, or None."""
    call = getattr(stmt, "value", None)
    return call if type(call) is Call and call.op.get_attr("fragments") else None


def storage_sync(scope: str = "shared") -> PrimExpr:
    """A barrier for the threads of a block."""
    return Call(VOID, "tir.tvm_storage_sync", [scope])
