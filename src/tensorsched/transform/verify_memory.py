"""Refuse a GPU function whose host code touches memory, which lies on the device."""

from __future__ import annotations

from tensorsched.error import TVMError, located
from tensorsched.target import Target
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import BufferLoad, PrimExpr, is_call
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import BufferStore, Stmt, is_thread_scope
from tensorsched.tir.traverse import post_order
from tensorsched.tir.walk import statements
from tensorsched.transform.context import Pass, builtin_pass
from tensorsched.transform.make_unpacked_api import attached_target


def _loaded_buffer(stmt: Stmt) -> Buffer | None:
    """A buffer that `stmt` itself reads. Taking an address reads only what its indices do."""
    pending = list(stmt.expressions)

    def enter(node: PrimExpr) -> bool:
        if is_call(node, "tir.address_of"):
            pending.extend(node.operands[0].operands)
            return False
        return node.reads

    while pending:
        for node in post_order(pending.pop(), enter=enter):
            if type(node) is BufferLoad:
                return node.buffer
    return None


def verify_memory(func: PrimFunc, target: Target) -> None:
    if not target.is_gpu:
        return
    for stmt in statements(func.body, lambda stmt: not is_thread_scope(stmt)):
        buffer = stmt.buffer if type(stmt) is BufferStore else _loaded_buffer(stmt)
        if buffer is not None:
            verb = "written" if type(stmt) is BufferStore else "read"
            message = (
                f"{buffer.name} is {verb} outside any kernel, but on {target.kind.name} its memory lies on "
                "the device. Did you forget to bind? Bind an axis of the stage to a te.thread_axis such as "
                "'threadIdx.x', or compute it inline or at a stage that is bound."
            )
            raise TVMError(located(message, stmt.span))


def VerifyMemory() -> Pass:
    """The check as a pass, for functions that have the "target" attribute."""

    def verify(func: PrimFunc) -> PrimFunc:
        verify_memory(func, attached_target(func, "VerifyMemory"))
        return func

    return builtin_pass("tir.VerifyMemory", verify)
