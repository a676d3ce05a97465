"""`prefetch`: touching each cache line that a later iteration of a loop will read."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsched.analysis.region import union
from tensorsched.arith import ZERO, Form
from tensorsched.te.lowering.loops import Loop
from tensorsched.te.lowering.plan import Plan
from tensorsched.te.lowering.storage import Memory
from tensorsched.tir.calls import address_of
from tensorsched.tir.dtype import VOID
from tensorsched.tir.expr import Call, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import Evaluate, For, ForKind, Stmt

_CACHE_LINE = 64


def prefetches(plan: Plan, loop: Loop, memory: Memory) -> Iterator[Stmt]:
    """The statements that begin each iteration of `loop`: a nest for each tensor that it prefetches."""
    for tensor, offset in loop.marks.prefetches:
        schedule, facts, still = plan.graph.schedule, loop.facts, {each.variable for each in loop.nest}
        reads = [
            (access.sweep(still), access.indices)
            for read, access in plan.accesses()
            if schedule[read] is schedule[tensor]
        ]
        if not reads:
            raise plan.stage.refusal(
                f"cannot prefetch {tensor.name}, which it does not read.", loop.marks.span
            )
        if loop.kernel or schedule[tensor].attach_stage:
            continue  # A GPU hides latency with threads, and an attached stage has only just been written.
        later = {loop.variable: Form.of(loop.variable) + facts.unbounded(offset)}
        indices, counts = [], {}
        for axis, size in enumerate(tensor.shape):
            span = union(facts, [sweep.span(indices[axis]) for sweep, indices in reads if indices], still)
            step = max(_CACHE_LINE // tensor.dtype.bytes, 1) if axis == tensor.ndim - 1 else 1
            count = facts.ceildiv(facts.minimum(span.extent, facts.unbounded(size)), step)
            line = Var(f"{tensor.name}.line{axis}", facts.dtype_for(count))
            # What is known of this iteration does not hold of one past the last.
            indices.append(plan.graph.sizes.facts.substitute(span.base, later) + Form.of(line) * step)
            counts[line], facts = facts.expr(count), facts.with_variable(line, ZERO, count)
        body: Stmt = Evaluate(
            Call(VOID, "tir.prefetch", [address_of(memory[tensor].element(facts, indices))])
        )
        for line, extent in reversed(counts.items()):
            body = For(line, const(0), extent, ForKind.SERIAL, body, span=loop.marks.span)
        yield body
