"""Putting a definition into its loops, and inlined producers into it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsched.arith import Facts
from tensorsched.te.lowering.graph import Graph
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import cast
from tensorsched.tir.traverse import Task, post_order, rebuilt, run


class Inliner:
    """Indices are put in normal form on the way, so an element that is reached twice is expanded once."""

    def __init__(self, graph: Graph, facts: Facts, times: Mapping[Var, PrimExpr]) -> None:
        self.graph, self.facts, self.times = graph, facts, times
        self._elements: dict[PrimExpr, PrimExpr] = {}

    def __call__(self, expr: PrimExpr, values: Mapping[Var, PrimExpr]) -> PrimExpr:
        return run(self._expand(expr, values))

    def _expand(self, expr: PrimExpr, values: Mapping[Var, PrimExpr]) -> Task[PrimExpr]:
        results: dict[int, Any] = {}
        for node in post_order(expr):
            operands = [results[id(operand)] for operand in node.operands]
            if isinstance(node, Var):
                result = values[node] if node in values else self.times.get(node, node)
            elif type(node) is ProducerLoad:
                indices = [cast(self.facts.expr(self.facts.form(index)), INT64) for index in operands]
                result = yield self._element(ProducerLoad(node.producer, indices))
            else:
                result = rebuilt(node, operands)
            results[id(node)] = result
        return results[id(expr)]

    def _element(self, load: ProducerLoad) -> Task[PrimExpr]:
        stage = self.graph.schedule[load.producer]
        if not stage.is_inlined:
            return load
        if load not in self._elements:
            definition = self.graph.definition(stage)
            values = dict(zip(definition.variables.values(), load.indices, strict=True))
            self._elements[load] = yield self._expand(definition.values[load.producer.value_index], values)
        return self._elements[load]
