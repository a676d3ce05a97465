"""Traversals for users' passes, which see statements and expressions through one callback."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorsched.error import TVMError, call_user
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var, convert
from tensorsched.tir.stmt import BufferRealize, BufferStore, Stmt, as_stmt
from tensorsched.tir.traverse import Task, post_order, rebuilt, run, substitute_expr
from tensorsched.tir.walk import map_children

type Callback = Callable[[Any], Any]


def _as_node(node: Any) -> Any:
    if hasattr(node, "buffer_map"):
        raise TVMError("This traversal takes a statement or an expression. Pass the function's .body.")
    return node if isinstance(node, Stmt) else convert(node)


def _class_names(base: type) -> set[str]:
    return {f"tir.{base.__name__}"}.union(*map(_class_names, base.__subclasses__()))


def ir_transform(
    stmt: Any, preorder: Callback | None, postorder: Callback | None, only_enable: Iterable[str] | None = None
) -> Any:
    """Rewrite a statement or an expression. What is left untouched keeps its identity.

    `preorder` sees a node before its children, and a result from it replaces the node whole. `postorder` sees
    it after them. None from either keeps the node. `only_enable`, such as ["tir.For"], picks what they see.
    An expression that occurs twice in one statement is one node, and is seen once.
    """
    enabled = None if only_enable is None else set(only_enable)
    if enabled and (unknown := enabled - _class_names(Stmt) - _class_names(PrimExpr)):
        raise TVMError(f"only_enable names no kind of node in {sorted(unknown)}. Write names like 'tir.For'.")

    def ask(callback: Callback | None, node: Any) -> Any:
        if callback is None or (enabled is not None and f"tir.{type(node).__name__}" not in enabled):
            return None
        answer = call_user(callback, node)
        if answer is None:
            return None
        return as_stmt(answer) if isinstance(node, Stmt) else convert(answer)

    def visit_all(expressions: Iterable[PrimExpr], done: dict[int, PrimExpr]) -> Task[list[PrimExpr]]:
        results = []
        for expr in expressions:
            if id(expr) not in done:
                done[id(expr)] = yield visit(expr, done)
            results.append(done[id(expr)])
        return results

    def visit(node: Any, done: dict[int, PrimExpr]) -> Task[Any]:
        if (answer := ask(preorder, node)) is not None:
            return answer
        if isinstance(node, Stmt):
            node = node.with_expressions((yield from visit_all(node.expressions, {})))
            node = yield from map_children(node, lambda child: visit(child, {}))
        else:
            node = rebuilt(node, (yield from visit_all(node.operands, done)))
        return node if (answer := ask(postorder, node)) is None else answer

    return run(visit(_as_node(stmt), {}))


def post_order_visit(stmt: Any, fvisit: Callback) -> None:
    """Show `fvisit` every node after its children: a variable once, any other expression once a statement."""
    seen: set[Var] = set()

    def visit_expressions(*roots: PrimExpr) -> None:
        for node in post_order(*roots, enter=lambda node: not (isinstance(node, Var) and node in seen)):
            if isinstance(node, Var):
                seen.add(node)
            call_user(fvisit, node)

    def visit(node: Stmt) -> Task[None]:
        visit_expressions(*node.expressions)
        for child in node.children:
            yield visit(child)
        call_user(fvisit, node)

    root = _as_node(stmt)
    if isinstance(root, Stmt):
        run(visit(root))
    else:
        visit_expressions(root)


def substitute(node: Any, vmap: Mapping[Any, Any]) -> Any:
    """`node` with variables replaced, also in the buffers that it uses."""
    values: dict[Var, PrimExpr] = {}
    for key, value in vmap.items():
        variable = convert(key)
        if not isinstance(variable, Var):
            raise TVMError(f"substitute replaces variables, and `{key}` is not one. Use ir_transform.")
        values[variable] = convert(value)

    @functools.cache
    def moved(buffer: Buffer) -> Buffer:
        parts = (buffer.data, buffer.elem_offset, *buffer.shape, *buffer.strides)
        if all(part.variables.isdisjoint(values) for part in parts):
            return buffer
        data, offset, *sizes = (substitute_expr(part, values) for part in parts)
        if not isinstance(data, Var):
            raise TVMError(f"The data of buffer {buffer.name} must stay a variable, not become `{data}`.")
        shape, strides = tuple(sizes[: len(buffer.shape)]), tuple(sizes[len(buffer.shape) :])
        return dataclasses.replace(buffer, data=data, elem_offset=offset, shape=shape, strides=strides)

    def replace(part: Any) -> Any:
        if isinstance(part, Var):
            return substitute_expr(part, values)
        if isinstance(part, BufferLoad):
            return BufferLoad(moved(part.buffer), part.indices, part.predicate)
        if isinstance(part, BufferStore | BufferRealize):
            return part.replace(buffer=moved(part.buffer))
        return None

    return ir_transform(node, None, replace)
