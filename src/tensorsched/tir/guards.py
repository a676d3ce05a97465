"""Under which conditions each node of an expression is evaluated.

A shared node may stand in several branches. It belongs to the outermost guards that are sure to reach it:
one that stands in both branches of a choice belongs outside the choice. Work done there is done once, and
never where the program would not have done it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorsched.tir.expr import And, Call, Or, PrimExpr, Reduce, Select
from tensorsched.tir.operators import logical_not
from tensorsched.tir.traverse import Task, post_order, run


class Guard:
    """A branch of `choice`: `condition` came out as `holds`, inside `parent`. The root has no parent."""

    __slots__ = ("branches", "condition", "depth", "holds", "parent")

    def __init__(self, parent: Guard | None = None, condition: Any = None, holds: bool = True) -> None:
        self.parent, self.condition, self.holds = parent, condition, holds
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.branches: dict[tuple[int, bool], Guard] = {}

    def branch(self, condition: PrimExpr, holds: bool) -> Guard:
        key = (id(condition), holds)
        if key not in self.branches:
            self.branches[key] = Guard(self, condition, holds)
        return self.branches[key]

    def outwards(self) -> Iterator[Guard]:
        """This guard and those around it, ending with the root."""
        guard: Guard | None = self
        while guard is not None:
            yield guard
            guard = guard.parent

    def conditions(self) -> list[PrimExpr]:
        """All that is true here, outermost first."""
        path = reversed(list(self.outwards())[:-1])
        return [guard.condition if guard.holds else logical_not(guard.condition) for guard in path]


type Outcomes = Callable[[PrimExpr], Sequence[bool | None] | None]


def lazy_outcomes(node: PrimExpr) -> Sequence[bool | None] | None:
    """For a choice, the value of its first operand that each operand needs in order to be evaluated."""
    return (None, True, False) if type(node) is Call and node.op.name == "tir.if_then_else" else None


def written_outcomes(node: PrimExpr) -> Sequence[bool | None] | None:
    """As `lazy_outcomes`, for everything that a user may rely on to guard a load."""
    if type(node) is Reduce:
        return (None, *[True] * len(node.source), *[None] * len(node.init))
    return _WRITTEN.get(type(node)) or lazy_outcomes(node)


_WRITTEN: dict[type, Sequence[bool | None]] = {
    Select: (None, True, False),
    And: (None, True),
    Or: (None, False),
}


class Placement:
    """The guards that each node of some expressions belongs to. Nodes that `enter` rejects have none."""

    def __init__(
        self,
        roots: Sequence[PrimExpr],
        outcomes: Outcomes = lazy_outcomes,
        enter: Callable[[PrimExpr], Any] | None = None,
    ) -> None:
        self.root, self.outcomes = Guard(), outcomes
        self.nodes = list(post_order(*roots, enter=enter))
        self._guards: dict[int, list[Guard]] = {}
        reached = {id(root): {self.root: None} for root in roots}
        for node in reversed(self.nodes):
            guards = self._guards[id(node)] = _outermost(reached.pop(id(node)))
            for guard in guards:
                for operand, inner in zip(node.operands, self.operand_guards(node, guard), strict=True):
                    reached.setdefault(id(operand), {})[inner] = None

    def guards(self, node: PrimExpr) -> list[Guard]:
        return self._guards.get(id(node), [])

    def operand_guards(self, node: PrimExpr, guard: Guard) -> list[Guard]:
        """The guard of each operand of `node`, which stands under `guard`."""
        outcomes = self.outcomes(node)
        if outcomes is None:
            return [guard] * len(node.operands)
        return [guard if holds is None else guard.branch(node.operands[0], holds) for holds in outcomes]

    def home(self, node: PrimExpr, guard: Guard) -> Guard:
        """The guard that `node` belongs to when it is met under `guard`."""
        guards = self._guards[id(node)]
        return guards[0] if len(guards) == 1 else next(outer for outer in guard.outwards() if outer in guards)

    def rewrite(self, root: PrimExpr, rule: Callable[[Any, list[Any], Guard], Any]) -> Any:
        """`rule(node, rewritten operands, guard)` from the leaves up, once for each guard of each node."""
        results: dict[tuple[int, Guard], Any] = {}

        def visit(node: PrimExpr, guard: Guard) -> Task[Any]:
            if id(node) not in self._guards:
                return node
            guard = self.home(node, guard)
            if (id(node), guard) not in results:
                operands = []
                for operand, inner in zip(node.operands, self.operand_guards(node, guard), strict=True):
                    operands.append((yield visit(operand, inner)))
                results[id(node), guard] = rule(node, operands, guard)
            return results[id(node), guard]

        return run(visit(root, self.root))


def _outermost(reached: dict[Guard, None]) -> list[Guard]:
    if len(reached) == 1:
        return list(reached)
    pending = list(reached)
    while pending:
        guard = pending.pop()
        parent = guard.parent
        if parent is None:
            return [guard]
        if parent not in reached and parent.branches.get((id(guard.condition), not guard.holds)) in reached:
            reached[parent] = None
            pending.append(parent)
    return [
        g for g in reached if g.parent is None or not any(outer in reached for outer in g.parent.outwards())
    ]
