"""Traversals of expressions. Each visits a shared node once, and none uses Python's stack for depth."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

from tensorsched.tir.expr import PrimExpr, Var

type Task[Result] = Generator[Any, Any, Result]


def run[Result](task: Task[Result]) -> Result:
    """Run a recursive generator to any depth. `value = yield visit(child)` is its recursive call."""
    stack: list[Task[Any]] = [task]
    value = None
    while True:
        try:
            stack.append(stack[-1].send(value))
            value = None
        except StopIteration as finished:
            stack.pop()
            value = finished.value
            if not stack:
                return value


def post_order(*roots: PrimExpr, enter: Callable[[PrimExpr], Any] | None = None) -> Iterator[PrimExpr]:
    """Each distinct node, after its operands. A node that `enter` rejects is left out with all below it."""
    seen: set[int] = set()  # Identities, because constants of different dtypes hash alike.
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, finished = stack.pop()
        if finished:
            yield node
        elif id(node) not in seen and (enter is None or enter(node)):
            seen.add(id(node))
            stack.append((node, True))
            for operand in reversed(node.operands):
                stack.append((operand, False))


def rebuilt(node: PrimExpr, operands: Sequence[PrimExpr]) -> PrimExpr:
    """`node` with these operands, which is `node` itself if they are its own."""
    return node if all(map(is_, operands, node.operands)) else node.with_operands(operands)


def fold_expr[Result](
    root: PrimExpr,
    combine: Callable[[Any, list[Any]], Result],
    enter: Callable[[PrimExpr], Any] | None = None,
) -> Result:
    """`combine(node, results for its operands)`, from the leaves up. A rejected node is its own result."""
    results: dict[int, Any] = {}
    for node in post_order(root, enter=enter):
        results[id(node)] = combine(node, [results.get(id(operand), operand) for operand in node.operands])
    return results.get(id(root), root)


def rewrite_expr(
    root: PrimExpr, rule: Callable[[Any], PrimExpr], enter: Callable[[PrimExpr], Any] | None = None
) -> PrimExpr:
    """Apply `rule` to every node, after its operands have been rewritten."""
    return fold_expr(root, lambda node, operands: rule(rebuilt(node, operands)), enter)


def touches_memory(node: PrimExpr) -> bool:
    """An `enter` for traversals that look for loads."""
    return node.reads


def substitute_expr(root: PrimExpr, values: Mapping[Var, PrimExpr]) -> PrimExpr:
    """`root` with variables replaced. A value is cast to its variable's dtype."""

    def replace(node: PrimExpr) -> PrimExpr:
        return values[node].astype(node.dtype) if isinstance(node, Var) else node

    wanted = (
        root.variables.intersection(values) if len(values) < 8 else {v for v in root.variables if v in values}
    )
    return rewrite_expr(root, replace, lambda node: not node.variables.isdisjoint(wanted))
