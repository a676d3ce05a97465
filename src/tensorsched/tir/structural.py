"""Equality of programs up to the names of their variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorsched.error import TVMError
from tensorsched.tir import expr as nodes
from tensorsched.tir.axis import CommReducer, IterVar, Range
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import PrimExpr, Var, convert
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.tir.operand import Operand
from tensorsched.tir.stmt import Stmt
from tensorsched.tir.walk import bound_variable

_FIELDS: dict[type, tuple[str, ...]] = {
    nodes.Binary: ("a", "b"),
    nodes.Not: ("a",),
    nodes.Cast: ("value",),
    nodes.Select: ("condition", "true_value", "false_value"),
    nodes.Ramp: ("base", "stride"),
    nodes.Broadcast: ("value",),
    nodes.Shuffle: ("vectors", "indices"),
    nodes.Let: ("value", "body"),
    nodes.Call: ("op", "args"),
    nodes.BufferLoad: ("buffer", "indices", "predicate"),
    nodes.ProducerLoad: ("producer", "indices"),
    nodes.Reduce: ("combiner", "axis", "source", "init", "condition", "value_index"),
    Buffer: ("dtype", "data", "shape", "strides", "elem_offset", "buffer_type"),
    Range: ("min", "extent"),
    IterVar: ("var", "dom", "iter_type", "thread_tag"),
    CommReducer: ("result", "identity_element"),
    PrimFunc: ("attrs", "ret_type", "body"),
    IRModule: ("functions",),
}
_LONGEST_PATH, _LONGEST_TEXT = 12, 400


class StructureError(TVMError, ValueError):
    """Two programs that should be equal are not."""


class _Pair(NamedTuple):
    """Two parts to compare, and the way to them."""

    lhs: Any
    rhs: Any
    step: str
    parent: _Pair | None
    defines: bool  # Whether the variables met here may pair up anew.


def _parts(node: Any) -> Iterator[tuple[str, Any, bool]] | None:
    """The parts of `node` as (step, part, whether it defines variables), or None for a plain value."""
    if isinstance(node, list | tuple):
        return ((f"[{position}]", item, False) for position, item in enumerate(node))
    if isinstance(node, Mapping):
        return ((f"[{key!r}]", node[key], False) for key in sorted(node))
    if isinstance(node, Stmt):
        names: tuple[str, ...] | None = node.__match_args__
    else:
        names = next((_FIELDS[kind] for kind in type(node).__mro__ if kind in _FIELDS), None)
    if names is None:
        return None
    defined = [(f".{name}", part, True) for name, part in _definitions(node)]
    return iter(defined + [(f".{name}", getattr(node, name), False) for name in names])


def _definitions(node: Any) -> list[tuple[str, Any]]:
    match node:
        case Stmt() | nodes.Let():
            return [("var", bound_variable(node) if isinstance(node, Stmt) else node.var)]
        case nodes.Reduce():
            return [("axis", [axis.var for axis in node.axis])]
        case CommReducer():
            return [("lhs", node.lhs), ("rhs", node.rhs)]
        case PrimFunc():
            return [("params", node.params), ("buffer_map", [node.buffer_map.get(p) for p in node.params])]
    return []


class _Comparison:
    def __init__(self, pair_bound: bool, pair_free: bool) -> None:
        self.pair_bound, self.pair_free = pair_bound, pair_free
        self.right_of: dict[Var, Var] = {}
        self.left_of: dict[Var, Var] = {}

    def first_difference(self, lhs: Any, rhs: Any) -> _Pair | None:
        compared: set[tuple[int, int]] = set()
        stack = [_Pair(lhs, rhs, "", None, False)]
        while stack:
            pair = stack.pop()
            if isinstance(pair.lhs, Stmt):
                compared.clear()  # A variable that is defined again may pair up differently.
            elif isinstance(pair.lhs, PrimExpr) and pair.lhs.operands:
                if (id(pair.lhs), id(pair.rhs)) in compared:
                    continue
                compared.add((id(pair.lhs), id(pair.rhs)))
            left, right = _parts(pair.lhs), _parts(pair.rhs)
            if left is None or right is None:
                if left is not right or not self._same_leaf(pair):
                    return pair
            elif _outline(pair.lhs) != _outline(pair.rhs):
                return pair
            else:
                below = [
                    _Pair(a, b, step, pair, defines or pair.defines)
                    for (step, a, defines), (_, b, _) in zip(left, right, strict=True)
                ]
                stack.extend(reversed(below))
        return None

    def _same_leaf(self, pair: _Pair) -> bool:
        a, b = pair.lhs, pair.rhs
        if not (isinstance(a, Var) and isinstance(b, Var)):
            if isinstance(a, Operand) or isinstance(b, Operand):
                return a is b
            is_attribute = pair.parent is not None and isinstance(pair.parent.lhs, Mapping)
            return bool(a == b) or (is_attribute and repr(a) == repr(b))  # Such as two equal targets.
        if a.dtype is not b.dtype or a.scope != b.scope:
            return False
        is_new = a not in self.right_of and b not in self.left_of
        # A statement may reuse a variable that an earlier one defined. A signature may not.
        redefines = pair.parent is not None and isinstance(pair.parent.lhs, Stmt)
        if (pair.defines and self.pair_bound and (is_new or redefines)) or (
            is_new and (self.pair_free or a is b)
        ):
            self.right_of[a], self.left_of[b] = b, a
        return self.right_of.get(a) is b and self.left_of.get(b) is a


def _outline(node: Any) -> Any:
    """What must agree before the parts of two nodes can be compared."""
    if isinstance(node, list | tuple):
        return len(node)
    if isinstance(node, Mapping):
        return sorted(node)
    return type(node), node.dtype if isinstance(node, PrimExpr) else None


def _difference(lhs: Any, rhs: Any, map_free_vars: bool) -> _Pair | None:
    lhs, rhs = (convert(side) if isinstance(side, Operand | int | float) else side for side in (lhs, rhs))
    return _Comparison(pair_bound=True, pair_free=map_free_vars).first_difference(lhs, rhs)


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two expressions, statements, functions or modules differ only in the variables they define.

    With `map_free_vars`, the variables that they use without defining may differ too, one for one.
    """
    return _difference(lhs, rhs, map_free_vars) is None


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise unless `structural_equal`, saying where the two first differ."""
    pair = _difference(lhs, rhs, map_free_vars)
    if pair is None:
        return
    steps, place = [], pair
    while place.parent is not None:
        steps.append(place.step)
        place = place.parent
    path = ("<root>" if len(steps) <= _LONGEST_PATH else "...") + "".join(reversed(steps[:_LONGEST_PATH]))
    left, right = (_describe(side) for side in (pair.lhs, pair.rhs))
    raise StructureError(f"The two differ at {path}:\n  left:  {left}\n  right: {right}")


def _describe(part: Any) -> str:
    text = repr(part)
    text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + " ..."
    return f"{text} ({part.dtype} {type(part).__name__})" if isinstance(part, PrimExpr) else text


def expr_deep_equal(lhs: Any, rhs: Any) -> bool:
    """Whether two expressions have the same structure and the very same variables."""
    return _Comparison(pair_bound=False, pair_free=False).first_difference(convert(lhs), convert(rhs)) is None
