"""The order of a tensor graph, for code that has no schedule."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsched.te.operation import Operation
from tensorsched.tir.traverse import Task, run


def producers_first(outputs: Iterable[Operation]) -> list[Operation]:
    """`outputs` and every operation that they read, each after its inputs."""
    ordered: dict[Operation, None] = {}

    def visit(ops: Iterable[Operation]) -> Task[None]:
        for op in ops:
            if op not in ordered:
                yield visit(tensor.op for tensor in op.input_tensors)
                ordered[op] = None

    run(visit(outputs))
    return list(ordered)
