"""A `te.compute` made ready for any schedule: its axes run from zero, and its indices cannot wrap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorsched.arith import ZERO, Facts, Form
from tensorsched.arith.widen import widened
from tensorsched.te.operation import ComputeOp
from tensorsched.tir.axis import IterVar
from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import TRUE, Comparison, Let, PrimExpr, ProducerLoad, Var
from tensorsched.tir.operators import all_of, cast
from tensorsched.tir.traverse import rewrite_expr, substitute_expr

# A comparison that wraps while every size is below this is meant to, as in a hash. Any other is of indices.
_MODERATE_SIZE = 2**24


class Sizes:
    """What is known of the symbolic sizes in `shapes`."""

    def __init__(self, shapes: Iterable[Sequence[PrimExpr]]) -> None:
        self.extents = list(dict.fromkeys(extent for shape in shapes for extent in shape if extent.variables))
        self.facts = Facts.of_sizes(self.extents)

    @functools.cached_property
    def moderate(self) -> Facts:
        variables = {variable for extent in self.extents for variable in extent.variables}
        return self.facts.with_nonnegative(*(-Form.of(each) + _MODERATE_SIZE for each in variables))


class Context(NamedTuple):
    """Where a part of a definition is evaluated: at each point of `axes` that meets `condition`."""

    axes: Sequence[IterVar]
    condition: PrimExpr


class Definition:
    def __init__(self, op: ComputeOp, domain: Sequence[PrimExpr], sizes: Sizes) -> None:
        self.op, self.sizes = op, sizes
        self.variables: dict[IterVar, Var] = {}  # How far each axis is from its start.
        self.extents: dict[IterVar, PrimExpr] = {}
        self._values: dict[Var, PrimExpr] = {}
        self._facts: dict[tuple[Facts, int], Facts] = {}
        for axis in (*op.axis, *op.reduce_axis):
            first, extent = (widened(self._exact(bound)) for bound in (axis.dom.min, axis.dom.extent))
            self.variables[axis], self.extents[axis] = Var(axis.var.name, INT64), extent
            self._values[axis.var] = cast(first + self.variables[axis], axis.dtype)
        reduction = op.reduction
        self.domain = self._exact(all_of(*domain))
        self.condition = TRUE if reduction is None else self._exact(reduction.condition)
        self.values = [self._exact(value) for value in (op.body if reduction is None else reduction.source)]
        self.init = [] if reduction is None else [self._exact(value) for value in reduction.init]

    def facts(self, axes: Sequence[IterVar], outside: Facts | None = None) -> Facts:
        """What holds within the first few axes."""
        facts = outside or self.sizes.facts
        key = (facts, len(axes))
        if key not in self._facts:
            for axis in axes:
                facts = facts.with_variable(self.variables[axis], ZERO, facts.form(self.extents[axis]))
            self._facts[key] = facts
        return self._facts[key]

    def replace_parts(self, function: Callable[[PrimExpr, Context], PrimExpr]) -> None:
        """Put `function(expression, where it is evaluated)` in the place of each expression."""
        axes = list(self.variables)
        each_element = Context(self.op.axis, self.domain)
        for axis in self.op.reduce_axis:
            self.extents[axis] = function(self.extents[axis], each_element)
        self.init = [function(value, each_element) for value in self.init]
        self.values = [
            function(each, Context(axes, all_of(self.domain, self.condition))) for each in self.values
        ]
        self.condition = function(self.condition, Context(axes, self.domain))

    def _exact(self, expr: PrimExpr) -> PrimExpr:
        def rule(node: Any) -> PrimExpr:
            if isinstance(node, Var):
                return self._values.get(node, node)
            if type(node) is Let:
                return substitute_expr(node.body, {node.var: node.value})
            if type(node) is ProducerLoad or (isinstance(node, Comparison) and self._is_of_indices(node)):
                return node.with_operands([widened(operand) for operand in node.operands])
            return node

        return rewrite_expr(expr, rule)

    def _is_of_indices(self, comparison: Comparison) -> bool:
        if comparison.reads or comparison.a.dtype is not INT32:
            return False
        facts = self.facts(list(self.variables), self.sizes.moderate)
        return all(facts.exact(side) == facts.unbounded(side) for side in comparison.operands)
