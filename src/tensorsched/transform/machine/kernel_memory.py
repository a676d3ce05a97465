"""Give a kernel's allocations constant sizes, and declare its shared memory once, at the top."""

from __future__ import annotations

from tensorsched.analysis.banks import SWIZZLE_PATTERN, WIDEST_LOAD
from tensorsched.arith import Facts
from tensorsched.error import TVMError, located
from tensorsched.limits import MAX_LOCAL_BYTES
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import TRUE, PointerType, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import Allocate, LetStmt, Stmt
from tensorsched.transform.barriers import SWIZZLED
from tensorsched.transform.machine.rewriting import element_address
from tensorsched.transform.machine.unit import Function, Unit

_BYTE = DataType("uint8")
_MOST_STATIC_BYTES = 48 * 1024  # CUDA gives more shared memory only to a launch that asks for it.


def _at_its_largest(allocation: Allocate, facts: Facts) -> Allocate:
    if allocation.constant_bytes is not None:
        return allocation
    largest = allocation.replace(extents=tuple(const(facts.bounds(each)[1]) for each in allocation.extents))
    if (largest.constant_bytes or 0) > MAX_LOCAL_BYTES:
        message = (
            f"{allocation.buffer_var.name} is allocated inside a kernel, so its size must be a constant, not "
            f"{' * '.join(map(str, allocation.extents))}. Compute it at a loop that is split by a constant "
            "factor, or outside the kernel."
        )
        raise TVMError(located(message, allocation.span))
    return largest


def _padded_bytes(allocation: Allocate) -> int:
    return -(-max(allocation.constant_bytes or 0, 1) // WIDEST_LOAD) * WIDEST_LOAD


def lower_kernel_memory(function: Function, unit: Unit) -> Function:
    shared: dict[Var, Allocate] = {}

    def lift(stmt: Stmt, facts: Facts) -> Stmt:
        if type(stmt) is not Allocate:
            return stmt
        allocation, data = _at_its_largest(stmt, facts), stmt.buffer_var
        if not data.scope.startswith("shared"):
            return allocation
        shared[data] = max(shared.get(data, allocation), allocation, key=_padded_bytes)
        unit.alignments[data] = WIDEST_LOAD  # With this the compiler merges neighbouring scalar loads too.
        return allocation.body

    body = function.facts.rewrite(function.body, lift)
    is_swizzled = any(data.scope == SWIZZLED for data in shared)
    too_large = sum(map(_padded_bytes, shared.values())) > _MOST_STATIC_BYTES
    block, size = Var("dynamic_shared", PointerType(_BYTE, "shared.launch")), 0
    # Swizzled memory comes in whole patterns, so at the start of the block it all stays aligned.
    for data, allocation in sorted(shared.items(), key=lambda each: each[0].scope != SWIZZLED):
        if function.language == "cuda" and (too_large or is_swizzled or data.scope == "shared.dyn"):
            body = LetStmt(data, element_address(block, const(size), _BYTE), body)
            size += _padded_bytes(allocation)
        else:
            body = allocation.replace(body=body)
    if size:
        unit.alignments[block] = SWIZZLE_PATTERN if is_swizzled else WIDEST_LOAD
        body = Allocate(block, _BYTE, [const(size)], TRUE, body)
    return function._replace(body=body, dynamic_shared_bytes=size)
