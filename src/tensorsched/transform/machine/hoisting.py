"""Name the index arithmetic that statements share or that a loop does not change, outside that loop.

Nothing leaves a branch or a loop that may be empty, because it was only proved not to overflow in there.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from tensorsched.tir.expr import IntImm, PrimExpr, Var, is_call
from tensorsched.tir.stmt import Allocate, For, LetStmt, Stmt, While, sequence, stmt_list
from tensorsched.tir.traverse import Task, post_order, rebuilt, run
from tensorsched.tir.walk import bound_variable, expressions
from tensorsched.transform.machine.naming import needs_guard
from tensorsched.transform.machine.rewriting import Bindings, with_bindings
from tensorsched.transform.machine.unit import Function, Unit

_FEWEST_OPERATIONS = 2


class _Block:
    """The body of a statement."""

    def __init__(self, loops: int, floor: int) -> None:
        self.loops = loops  # How many are around it.
        self.floor = floor  # The depth of the outermost block that its expressions may move to.
        self.names: dict[int, Var] = {}  # By the identity of the expression.
        self.pending: Bindings = []  # To go before its statement that is being visited.


class _Value(NamedTuple):
    expr: PrimExpr
    depth: int | None  # Of the outermost block that can work it out, if it may move at all.
    operations: int


def _is_unconditional(node: PrimExpr) -> Any:
    return node.operands and not is_call(node, "tir.if_then_else")


class _Hoister:
    def __init__(self, body: Stmt) -> None:
        nodes = expressions(body, _is_unconditional)
        self.uses = Counter([id(operand) for node in nodes for operand in node.operands])
        self.blocks: list[_Block] = []
        self.depths: dict[Var, int] = {}

    def named(self, node: PrimExpr, value: _Value, user_depth: int | None = None) -> _Value:
        """`value` as a variable, if that saves work for a user that is worked out at `user_depth`."""
        if value.depth is None or value.operations < _FEWEST_OPERATIONS:
            return value
        block = self.blocks[value.depth]
        if id(node) not in block.names:
            invariant = block.loops < self.blocks[-1 if user_depth is None else user_depth].loops
            if not invariant and self.uses[id(node)] < 2:
                return value
            block.names[id(node)] = Var("offset", node.dtype)
            block.pending.append((block.names[id(node)], value.expr))
        return _Value(block.names[id(node)], value.depth, 0)

    def hoist(self, stmt: Stmt) -> Stmt:
        floor, values = self.blocks[-1].floor, dict[int, _Value]()

        def value_of(node: PrimExpr) -> _Value:
            if node.operands:
                return values.get(id(node)) or _Value(node, None, 0)
            return _Value(node, max(floor, self.depths.get(node, 0)) if isinstance(node, Var) else floor, 0)

        for node in post_order(*stmt.expressions, enter=_is_unconditional):
            operands = list(map(value_of, node.operands))
            depths: list[Any] = [operand.depth for operand in operands]
            depth = (
                max(depths)
                if node.dtype.is_integer and None not in depths and not needs_guard(node)
                else None
            )
            operands = [self.named(*pair, depth) for pair in zip(node.operands, operands, strict=True)]
            operations = 1 + sum([operand.operations for operand in operands])
            values[id(node)] = _Value(
                rebuilt(node, [operand.expr for operand in operands]), depth, operations
            )
        return stmt.with_expressions([self.named(root, value_of(root)).expr for root in stmt.expressions])

    def block_inside(self, stmt: Stmt) -> _Block:
        outer = self.blocks[-1]
        always_runs = type(stmt) in (LetStmt, Allocate)
        if type(stmt) is For and type(stmt.extent) is IntImm:
            always_runs = stmt.extent.value > 0
        return _Block(
            outer.loops + (type(stmt) in (For, While)), outer.floor if always_runs else len(self.blocks)
        )

    def visit(self, body: Stmt, block: _Block) -> Task[Stmt]:
        self.blocks.append(block)
        done: list[tuple[Bindings, Stmt]] = []
        for original in stmt_list(body):
            stmt, variable, children = self.hoist(original), bound_variable(original), []
            for child in stmt.children:
                inner = self.block_inside(stmt)
                if variable is not None:
                    hidden, self.depths[variable] = self.depths.get(variable, 0), len(self.blocks)
                children.append((yield self.visit(child, inner)))
                if variable is not None:
                    self.depths[variable] = hidden
            done.append((block.pending, stmt.with_children(children) if children else stmt))
            block.pending = []
        self.blocks.pop()
        following: list[Stmt] = []  # Last first.
        for bindings, stmt in reversed(done):
            following.append(stmt)
            if bindings:
                following = [with_bindings(bindings, sequence(reversed(following)))]
        return sequence(reversed(following))


def hoist_indices(function: Function, unit: Unit) -> Function:
    return function._replace(body=run(_Hoister(function.body).visit(function.body, _Block(0, 0))))
