"""Give each kernel one launch shape at its top, and hold it to the device's limits."""

from __future__ import annotations

import warnings
from typing import Any

from tensorsched.analysis.gpu_limits import gpu_limit_violations
from tensorsched.error import Span, user_span
from tensorsched.limits import MAX_LOCAL_BYTES
from tensorsched.target import Target
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import Allocate, AttrStmt, For, ForKind, Stmt, is_thread_scope
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import free_variables, map_children, rewrite, statements, substitute_stmt

# The most that any device of a kind offers. One that offers less refuses the launch itself.
_LIMITS = {
    "cuda": {"max_threads_per_block": 1024, "max_thread_z": 64, "max_shared_memory_per_block": 227 * 1024},
    "opencl": {"max_threads_per_block": 8192},
}


def device_limit_problems(func: PrimFunc, target: Target) -> str:
    """Why no device of the target's kind can run `func`, or nothing."""
    limits = {"max_local_memory_per_block": MAX_LOCAL_BYTES, **_LIMITS[target.kind.name]}
    problems = " ".join(gpu_limit_violations(func, limits, known_only=True))
    return problems and f"{func.attrs['global_symbol']} cannot run on {target.kind.name}. {problems}"


def check_device_limits(func: PrimFunc, target: Target) -> PrimFunc:
    """A kernel that cannot run still builds, for inspection: it warns now and raises when called."""
    if not (message := device_limit_problems(func, target)):
        return func
    span = user_span() or Span(__file__, 0)
    warnings.warn_explicit(message, UserWarning, span.file, span.line)
    return func.with_attr("refusal", message)


def _normalized(kernel: Stmt, outside: list[Allocate]) -> Stmt:
    scopes: list[Any] = list(filter(is_thread_scope, statements(kernel)))
    first = {scope.node.thread_tag: scope for scope in reversed(scopes)}
    same = {scope.node.var: first[scope.node.thread_tag].node.var for scope in scopes}
    body = rewrite(
        kernel,
        {
            AttrStmt: lambda stmt: stmt.body if is_thread_scope(stmt) else stmt,
            For: lambda loop: loop.replace(kind=ForKind.SERIAL) if loop.kind is ForKind.PARALLEL else loop,
        },
    )
    if any(old is not new for old, new in same.items()):
        body = substitute_stmt(body, same)
    used = set(free_variables(body)) if outside else set()
    for allocation in outside:
        body = allocation.replace(body=body) if allocation.buffer_var in used else body
    for scope in first.values():
        body = scope.replace(body=body)
    return body


def normalize_launches(func: PrimFunc) -> PrimFunc:
    """Hand-written kernels may name a tag twice, open it late, or allocate a kernel's memory before it."""

    def visit(stmt: Stmt, outside: list[Allocate]) -> Task[Stmt]:
        if is_thread_scope(stmt):
            return _normalized(stmt, outside)
        if (
            type(stmt) is Allocate
            and stmt.buffer_var.scope != "global"
            and any(map(is_thread_scope, statements(stmt)))
        ):
            return (yield visit(stmt.body, [*outside, stmt]))
        return (yield from map_children(stmt, lambda child: visit(child, outside)))

    return func.with_body(run(visit(func.body, [])))
