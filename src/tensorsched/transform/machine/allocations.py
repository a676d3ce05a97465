"""Leave the host's small allocations for the stack, and ask the runtime for the others."""

from __future__ import annotations

import math

from tensorsched import abi
from tensorsched.limits import MAX_STACK_BYTES
from tensorsched.tir.dtype import HANDLE, INT64
from tensorsched.tir.expr import PrimExpr
from tensorsched.tir.operators import const, maximum, minimum, truncdiv
from tensorsched.tir.stmt import Allocate, Evaluate, IfThenElse, Stmt, sequence
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import map_children, statements
from tensorsched.transform.machine.rewriting import with_bindings
from tensorsched.transform.machine.tasks import is_return
from tensorsched.transform.machine.unit import Function, Unit
from tensorsched.transform.machine.words import service, to_word

STACK_ALIGNMENT = 64
_TOO_MANY_BYTES = 2**62  # More is asked for as this, so that the request fails rather than overflows.


def _too_large_for_stack(allocations: list[Allocate]) -> set[int]:
    """Their identities. The smallest get the stack, as they are the ones that may become registers."""
    room, refused = MAX_STACK_BYTES, set()
    sizes = {
        id(each): math.inf if each.constant_bytes is None else each.constant_bytes for each in allocations
    }
    for allocation in sorted(allocations, key=lambda each: sizes[id(each)]):
        if sizes[id(allocation)] > room:
            refused.add(id(allocation))
        else:
            room -= math.ceil(sizes[id(allocation)] / STACK_ALIGNMENT) * STACK_ALIGNMENT
    return refused


def _bytes(allocation: Allocate) -> PrimExpr:
    size = const(allocation.dtype.bytes, INT64)
    for extent in allocation.extents:
        size = size * minimum(maximum(extent.astype(INT64), 0), truncdiv(_TOO_MANY_BYTES, maximum(size, 1)))
    return size


def lower_allocations(function: Function, unit: Unit) -> Function:
    on_device = unit.target.is_gpu
    allocations = [
        stmt
        for stmt in statements(function.body)
        if type(stmt) is Allocate and stmt.buffer_var.scope != "stack"
    ]
    pooled = set(map(id, allocations)) if on_device else _too_large_for_stack(allocations)
    unit.alignments.update({each.buffer_var: STACK_ALIGNMENT for each in allocations if not on_device})
    releases: list[Stmt] = []

    def visit(stmt: Stmt) -> Task[Stmt]:
        if is_return(stmt):
            return sequence([*reversed(releases), stmt])
        if type(stmt) is not Allocate or id(stmt) not in pooled:
            return (yield from map_children(stmt, visit))
        chain = [stmt]
        while type(inner := chain[-1].body) is Allocate and not any(each.reads for each in inner.extents):
            chain.append(inner)
        asked = [each for each in chain if id(each) in pooled]
        releases.append(
            sequence(
                Evaluate(service(abi.Context.RELEASE, each.buffer_var, on_device)) for each in asked[::-1]
            )
        )
        body = yield visit(chain[-1].body)
        for allocation in reversed(chain):
            body = body if id(allocation) in pooled else allocation.replace(body=body)
        # Once one request has failed so do all later ones, so only the last needs a check.
        body = sequence([IfThenElse(to_word(asked[-1].buffer_var) != 0, body), releases.pop()])
        requests = [service(abi.Context.ALLOCATE, _bytes(each), on_device, dtype=HANDLE) for each in asked]
        return with_bindings(
            [(each.buffer_var, memory) for each, memory in zip(asked, requests, strict=True)], body
        )

    return function._replace(body=run(visit(function.body))) if pooled else function
