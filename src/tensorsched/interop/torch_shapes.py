"""The shapes of a definition's outputs when PyTorch's compiler knows those of its inputs only as symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorsched import te
from tensorsched.interop.definition import Definition, Layout
from tensorsched.tir import expr
from tensorsched.tir.traverse import fold_expr

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    expr.Add: operator.add,
    expr.Sub: operator.sub,
    expr.Mul: operator.mul,
    expr.FloorDiv: operator.floordiv,
    expr.FloorMod: operator.mod,
    expr.Div: operator.floordiv,  # Sizes are not negative, so truncation rounds down.
    expr.Mod: operator.mod,
    expr.Min: torch.sym_min,
    expr.Max: torch.sym_max,
    expr.Cast: lambda size: size,
}


def example_of(size: Any) -> int:
    """The value of a size in the call that is being compiled, without tying the compiled code to it."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else None
    return int(size if hint is None else hint)


def _resized(layouts: Sequence[Layout], resize: Callable[[Any], Any]) -> list[Layout]:
    return [(tuple(map(resize, shape)), dtype) for shape, dtype in layouts]


def at_example(layouts: Sequence[Layout]) -> list[Layout]:
    return _resized(layouts, example_of)


def _evaluated(extent: expr.PrimExpr, sizes: dict[expr.Var, Any]) -> Any:
    def value(node: Any, operands: list[Any]) -> Any:
        if isinstance(node, expr.Var):
            return sizes[node]
        return node.value if type(node) is expr.IntImm else _ARITHMETIC[type(node)](*operands)

    return fold_expr(extent, value)


def _traced(definition: Definition, layouts: Sequence[Layout], joins_equals: bool) -> list[Layout]:
    """Trace with a `te.var` for each symbol or, with `joins_equals`, for all that are equal in this call."""
    name = example_of if joins_equals else str
    every = [size for shape, _ in layouts for size in shape]
    extents = {name(size): (size, size) for size in every if not isinstance(size, torch.SymInt)}

    def extent_of(size: Any) -> Any:
        extent, first = extents.setdefault(name(size), (te.size_var(str(size)), size))
        # Asking PyTorch makes the answer a condition of the compiled code.
        return extent if size == first else int(size)

    outputs = definition.trace(_resized(layouts, extent_of)).outputs
    sizes = {extent: size for extent, size in extents.values() if isinstance(extent, expr.Var)}
    return _resized([(each.shape, str(each.dtype)) for each in outputs], lambda x: _evaluated(x, sizes))


def output_layouts(definition: Definition, layouts: Sequence[Layout]) -> list[Layout]:
    """The layouts of the outputs, under as few assumptions about the symbols as the definition allows."""
    if definition.shaped_like:
        return [layouts[n] for n in definition.shaped_like]
    example = definition.trace(at_example(layouts)).output_layouts
    if not any(isinstance(size, torch.SymInt) for shape, _ in layouts for size in shape):
        return example
    for joins_equals in (False, True):
        try:
            general = _traced(definition, layouts, joins_equals)
        except Exception:  # It has just run on numbers, so it compares sizes or needs one as a number.
            continue
        if at_example(general) == example:
            return general
    _resized(layouts, int)  # Has PyTorch compile again for other sizes.
    return example
