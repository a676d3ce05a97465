"""Give names to subexpressions, so that each is worked out once and printers see only small trees.

The names are bound just before their statement. A value that loads, calls or divides stays under the
conditions that guarded it: `if_then_else(c, f(A[i]), 0)` may become `v = if_then_else(c, A[i], 0)`.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorsched.tir.dtype import INT32, VOID
from tensorsched.tir.expr import (
    FALSE,
    Broadcast,
    BufferLoad,
    Call,
    Div,
    IntImm,
    Mod,
    PrimExpr,
    Ramp,
    Var,
    is_call,
)
from tensorsched.tir.guards import Guard, Placement
from tensorsched.tir.operators import const, logical_not
from tensorsched.tir.stmt import (
    BufferStore,
    Evaluate,
    For,
    IfThenElse,
    LetStmt,
    Stmt,
    While,
    allocated,
    sequence,
)
from tensorsched.tir.traverse import post_order, rebuilt
from tensorsched.tir.walk import rewrite
from tensorsched.transform.machine.rewriting import Bindings, temporary, with_bindings, zero
from tensorsched.transform.machine.unit import Function, Unit

_LARGEST_TREE = 48  # Nodes.
_LARGEST_REPEAT = 8  # C reads better with a short expression written twice.


def has_effect(node: PrimExpr) -> bool:
    return type(node) is Call and not node.op.is_pure


def needs_guard(node: Any) -> bool:
    """Whether this operation could fault, or take long, where the program would not have reached it."""
    if type(node) in (Div, Mod):
        return node.dtype.is_integer and not (type(node.b) is IntImm and node.b.value > 0)
    if type(node) is Call:
        return has_effect(node) or node.op.name in ("tir.if_then_else", "tir.call_pure_extern")
    return type(node) is BufferLoad


class _Namer:
    def __init__(self, roots: list[PrimExpr], chosen: set[int]) -> None:
        self.placement, self.chosen = Placement(roots), chosen
        self.bindings: Bindings = []
        self.flags: dict[Guard, PrimExpr] = {}
        # What each node has become under each of its guards, and whether that still needs the guard.
        self.results: dict[tuple[int, Guard], tuple[PrimExpr, bool]] = {}

    def bind(self, name: str, value: PrimExpr) -> Var:
        self.bindings.append((Var(name, value.dtype), value))
        return self.bindings[-1][0]

    def flag(self, guard: Guard) -> PrimExpr:
        """Whether evaluation reaches `guard`."""
        missing = []
        while guard.parent is not None and guard not in self.flags:
            missing.append((guard, guard.parent))
            guard = guard.parent
        for guard, parent in reversed(missing):
            condition = self.results[id(guard.condition), self.placement.home(guard.condition, parent)][0]
            reached = condition if guard.holds else logical_not(condition)
            if parent.parent is not None:
                reached = Call(FALSE.dtype, "tir.if_then_else", [self.flags[parent], reached, FALSE])
            self.flags[guard] = self.bind("taken", reached) if reached.operands else reached
        return self.flags[guard]

    def rule(self, node: PrimExpr, operands: list[Any], guard: Guard) -> tuple[PrimExpr, bool]:
        if (id(node), guard) not in self.results:
            value = rebuilt(node, [operand for operand, _ in operands])
            guarded = needs_guard(node) or any(risky for _, risky in operands)
            if id(node) in self.chosen:
                if guarded and guard.parent is not None:
                    value = Call(
                        value.dtype, "tir.if_then_else", [self.flag(guard), value, zero(value.dtype)]
                    )
                name = f"{node.buffer.name}_value" if type(node) is BufferLoad else "value"
                value, guarded = self.bind(name, value), False
            self.results[id(node), guard] = (value, guarded)
        return self.results[id(node), guard]


def name_nodes(stmt: Any, chosen: set[int]) -> Stmt:
    """`stmt`, after LetStmts for the nodes whose identities are `chosen`."""
    if type(stmt) in (LetStmt, Evaluate):
        chosen = chosen - {id(stmt.value)}
    if not chosen:
        return stmt
    namer = _Namer(list(stmt.expressions), chosen)
    stmt = stmt.with_expressions([namer.placement.rewrite(root, namer.rule)[0] for root in stmt.expressions])
    if type(stmt) is not While:
        return with_bindings(namer.bindings, stmt)
    # The names of a While's condition belong inside the loop.
    running = temporary("running", INT32)
    step = IfThenElse(stmt.condition, stmt.body, BufferStore(running, const(0), [const(0)]))
    loop = While(running[0] != 0, with_bindings(namer.bindings, step))
    return allocated(running, sequence([BufferStore(running, const(1), [const(0)]), loop]))


def _worth_naming(stmt: Stmt, largest_repeat: int) -> set[int]:
    roots = stmt.expressions
    nodes = list(post_order(*roots, enter=lambda node: node.operands))
    uses = Counter([id(operand) for node in nodes for operand in node.operands] + list(map(id, roots)))
    sizes: dict[int, int] = {}
    # C would evaluate a loop's bounds again at each step.
    chosen = {id(root) for root in roots if root.reads} if type(stmt) is For else set()
    for node in nodes:
        size = 1 + sum([sizes.get(id(operand), 1) for operand in node.operands])
        wanted = has_effect(node) or size > (_LARGEST_TREE if uses[id(node)] == 1 else largest_repeat)
        # Printers look for a Ramp in an index, and for the element type in an address.
        stays = type(node) in (Ramp, Broadcast) or is_call(node, "tir.element_address")
        if wanted and not stays and node.dtype is not VOID:
            chosen.add(id(node))
        else:
            sizes[id(node)] = size
    return chosen


def name_values(function: Function, unit: Unit) -> Function:
    def name(stmt: Stmt) -> Stmt:
        return name_nodes(stmt, _worth_naming(stmt, _LARGEST_REPEAT))

    return function._replace(body=rewrite(function.body, {Stmt: name}))
