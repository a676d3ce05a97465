"""Give a function a plain C signature: a pointer for each buffer, and an int32 result."""

from __future__ import annotations

from tensorsched.error import TVMError
from tensorsched.target import Target
from tensorsched.tir.dtype import INT32
from tensorsched.tir.expr import convert
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import AttrStmt
from tensorsched.transform.context import Pass, builtin_pass


def attached_target(func: PrimFunc, user: str) -> Target:
    """The function's "target" attribute, which the pass called `user` needs."""
    if "target" not in func.attrs:
        raise TVMError(
            f"{user}: Require the target attribute. Add it with func.with_attr('target', Target('llvm'))."
        )
    return Target(func.attrs["target"])


def make_unpacked_api(func: PrimFunc) -> PrimFunc:
    if func.attrs.get("calling_conv"):
        return func
    if "global_symbol" not in func.attrs:
        raise TVMError(
            "MakeUnpackedAPI: Expect PrimFunc to have the global_symbol attribute. "
            "Add it with func.with_attr('global_symbol', 'main')."
        )
    device_type = attached_target(func, "MakeUnpackedAPI").kind.device_type
    buffers, body = func.buffer_map, func.body
    parameters = [buffers[each].data if each in buffers else each for each in func.params]
    if any(each in buffers for each in func.params):
        body = AttrStmt("default", "device_type", convert(device_type), body)
        body = AttrStmt("default", "device_id", convert(0), body)
    return PrimFunc(parameters, body, INT32, attrs=func.attrs)


def MakeUnpackedAPI() -> Pass:
    """The pass, for functions that have the "global_symbol" and "target" attributes."""
    return builtin_pass("tir.MakeUnpackedAPI", make_unpacked_api)
