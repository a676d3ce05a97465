"""Whether the kernels of a function fit within a device's limits, at any phase of lowering."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from tensorsched.error import TVMError
from tensorsched.tir.axis import THREAD_TAGS
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import BufferLoad, Cast, IntImm, PrimExpr, Ramp
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import is_const
from tensorsched.tir.stmt import Allocate, AttrStmt, BufferRealize, BufferStore, For, Stmt, is_thread_scope
from tensorsched.tir.walk import expressions, statements

LIMITS = (
    "max_shared_memory_per_block",
    "max_local_memory_per_block",
    "max_threads_per_block",
    "max_thread_x",
    "max_thread_y",
    "max_thread_z",
    "max_vthread",
    "max_vector_bytes",
    "max_kernels",
)


class _Demand(NamedTuple):
    limit: str
    amount: float  # Infinite if it is known only at the call.
    sentence: str  # With <amount> in the amount's place.


def _product(extents: Iterable[PrimExpr]) -> float:
    sizes = [max(extent.value, 0) if type(extent) is IntImm else math.inf for extent in extents]
    return 0 if 0 in sizes else math.prod(sizes)


def _is_virtual(stmt: Stmt) -> TypeGuard[AttrStmt]:
    return type(stmt) is AttrStmt and stmt.attr_key == "virtual_thread"


def _kernels(body: Stmt) -> list[Stmt]:
    def opens_kernel(stmt: Stmt) -> bool:
        return is_thread_scope(stmt) or _is_virtual(stmt)

    return list(filter(opens_kernel, statements(body, lambda stmt: not opens_kernel(stmt))))


def _thread_extents(kernel: Stmt) -> dict[str, list[PrimExpr]]:
    """The different extents of each `threadIdx` tag, and of the axis named vthread while it is a thread."""
    extents: dict[str, dict[Any, PrimExpr]] = {}
    for stmt in statements(kernel):
        if type(stmt) is AttrStmt and (is_thread_scope(stmt) or _is_virtual(stmt)):
            tag = stmt.node.thread_tag if is_thread_scope(stmt) else stmt.node.var.name
            if tag in THREAD_TAGS if is_thread_scope(stmt) else tag == "vthread":
                key = str(stmt.value.value) if type(stmt.value) is IntImm else id(stmt.value)
                extents.setdefault(tag, {})[key] = stmt.value
    return {tag: list(found.values()) for tag, found in extents.items()}


def _memory_demands(kernel: Stmt, title: str) -> Iterator[_Demand]:
    allocations = []
    for stmt in statements(kernel):
        if type(stmt) is Allocate:
            allocations.append((stmt.buffer_var, _product(stmt.extents) * stmt.dtype.bytes))
        elif type(stmt) is BufferRealize:
            elements = _product(bound.extent for bound in stmt.bounds)
            allocations.append((stmt.buffer.data, elements * stmt.buffer.dtype.bytes))
    for scope in ("shared", "local"):
        held = [(data.name, size) for data, size in allocations if data.scope.partition(".")[0] == scope]
        sentence = f"{title} holds <amount> bytes of {scope} memory ({', '.join(name for name, _ in held)})"
        yield _Demand(f"max_{scope}_memory_per_block", sum(size for _, size in held), sentence)


def _thread_demands(extents: Mapping[str, list[PrimExpr]], title: str) -> Iterator[_Demand]:
    counts = {tag: max(_product([extent]) for extent in found) for tag, found in extents.items()}
    yield _Demand(
        "max_threads_per_block", math.prod(counts.values()), f"{title} has <amount> threads a block"
    )
    for tag in THREAD_TAGS:
        if tag in counts:
            yield _Demand(f"max_thread_{tag[-1]}", counts[tag], f"{title} has <amount> threads along {tag}")


def _virtual_thread_demands(body: Stmt) -> Iterator[_Demand]:
    for stmt in statements(body):
        if _is_virtual(stmt):
            variable, extent = stmt.node.var, stmt.value
        elif type(stmt) is For and stmt.annotations.get("virtual_thread"):
            variable, extent = stmt.loop_var, stmt.extent
        else:
            continue
        yield _Demand("max_vthread", _product([extent]), f"Axis {variable.name} has <amount> virtual threads")


def _vectors(node: Any) -> Iterator[tuple[str, DataType]]:
    """What a node moves or converts at once, each with its description."""
    if type(node) is Cast:
        yield "A cast", node.dtype
    elif type(node) is Allocate:
        yield f"An element of {node.buffer_var.name}", node.dtype
    elif type(node) is BufferRealize:
        yield f"An element of {node.buffer.name}", node.buffer.dtype
    elif type(node) in (BufferLoad, BufferStore):
        access = f"{'load from' if type(node) is BufferLoad else 'store to'} {node.buffer.name}"
        yield f"A {access}", node.buffer.dtype_at(node.indices)
        for index in node.indices:
            if not (type(index) is Ramp and is_const(index.stride, 1)):
                yield f"The index of a strided {access}", index.dtype


def _vector_demands(body: Stmt) -> Iterator[_Demand]:
    for node in (*statements(body), *expressions(body)):
        for subject, dtype in _vectors(node):
            if dtype.lanes > 1:
                yield _Demand("max_vector_bytes", dtype.bytes, f"{subject} is {dtype}, of <amount> bytes")


def gpu_limit_violations(func: PrimFunc, limits: Mapping[str, Any], known_only: bool = False) -> list[str]:
    """Each limit that `func` breaks, in words. Limits are inclusive, and an absent one is unlimited.

    A size that is known only at the call breaks any limit on it, unless `known_only`. Whatever the limits, so
    does a `threadIdx` tag with two extents in one kernel.
    """
    if not isinstance(func, PrimFunc):
        raise TVMError(f"Expected a PrimFunc, such as mod['main'], but got {type(func).__name__}.")
    for key in limits:
        if key not in LIMITS:
            raise TVMError(f"There is no limit named {key!r}. The limits are {', '.join(LIMITS)}.")
    kernels = _kernels(func.body)
    violations, demands = [], [_Demand("max_kernels", len(kernels), "The function has <amount> kernels")]
    for number, kernel in enumerate(kernels, 1):
        title, extents = f"Kernel {number}", _thread_extents(kernel)
        demands += (*_memory_demands(kernel, title), *_thread_demands(extents, title))
        for tag in THREAD_TAGS:
            if len(extents.get(tag, ())) > 1:
                listed = " and ".join(map(str, extents[tag]))
                violations.append(f"{title} gives {tag} the extents {listed}, but a launch has only one.")
    if "max_vthread" in limits:
        demands += _virtual_thread_demands(func.body)
    if "max_vector_bytes" in limits:
        demands += _vector_demands(func.body)
    for limit, amount, sentence in demands:
        if limit in limits and amount > int(limits[limit]) and not (known_only and amount == math.inf):
            stated = sentence.replace(
                "<amount>", "an unknown number of" if amount == math.inf else str(amount)
            )
            violations.append(f"{stated}, but {limit} is {int(limits[limit])}.")
    return list(dict.fromkeys(violations))


def verify_gpu_code(func: PrimFunc, limits: Mapping[str, Any]) -> bool:
    """Whether `func` keeps within the limits. `gpu_limit_violations` says why not."""
    return not gpu_limit_violations(func, limits)
