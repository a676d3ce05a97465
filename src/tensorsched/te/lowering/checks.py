"""Every load stays in bounds: it is proved to, or checked once at the call, or else where it happens."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorsched.analysis.region import Sweep
from tensorsched.arith import Facts, Form
from tensorsched.arith.form import factors_of
from tensorsched.arith.widen import widened
from tensorsched.error import TVMError, located
from tensorsched.te.lowering.definition import Context, Definition
from tensorsched.te.tensor import Tensor
from tensorsched.tir.expr import FALSE, TRUE, And, Call, Or, PrimExpr, ProducerLoad, Select, is_call
from tensorsched.tir.guards import Guard, Placement, written_outcomes
from tensorsched.tir.intrinsic import CallEffectKind, register_op_attr
from tensorsched.tir.operators import all_of, any_of, const, if_then_else, logical_not
from tensorsched.tir.stmt import AssertStmt, Stmt
from tensorsched.tir.traverse import rebuilt, touches_memory

# (message): stands for the value of a load that is out of bounds, until `lower_checks` makes it an assertion.
# Not pure, so that a check is still found if its load has been folded to a constant.
register_op_attr("tir.fault", "TCallEffectKind", CallEffectKind.ReadState)


type Limits = Callable[[Tensor], Sequence[PrimExpr]]  # For each axis, the first index that may not be read.


class Requirement(NamedTuple):
    """A condition on the sizes, which a call must meet."""

    condition: PrimExpr
    message: str


def shape_of(tensor: Tensor) -> list[PrimExpr]:
    return [widened(extent) for extent in tensor.shape]


def _margins(facts: Facts, index: PrimExpr, extent: PrimExpr) -> list[Form]:
    """The distances from an index to the ends of its axis, where they may be negative."""
    position = facts.form(index)
    return [form for form in (position, facts.form(extent) - position - 1) if not facts.nonnegative(form)]


class _GuardedFacts(dict[Guard, Facts]):
    def __missing__(self, guard: Guard) -> Facts:
        path = []
        while guard not in self:
            path.append(guard)
            guard = guard.parent  # type: ignore[assignment]
        for guard in reversed(path):
            self[guard] = self[guard.parent].assuming(guard.condition, guard.holds)  # type: ignore[index]
        return self[guard]


class _Loads:
    """The loads of one expression that are not plainly within `limits`, with the guards around them."""

    def __init__(self, expr: PrimExpr, facts: Facts, limits: Limits) -> None:
        self.placement, self.limits = Placement([expr], written_outcomes, touches_memory), limits
        self.facts = _GuardedFacts({self.placement.root: facts})
        self.doubtful: set[int] = set()  # Such loads, and all that holds one.
        for node in self.placement.nodes:
            is_doubtful = type(node) is ProducerLoad and any(self.unproved(node, self.placement.root))
            if is_doubtful or any(id(operand) in self.doubtful for operand in node.operands):
                self.doubtful.add(id(node))

    def unproved(self, load: ProducerLoad, guard: Guard) -> Iterator[tuple[int, list[Form]]]:
        for axis, (index, extent) in enumerate(zip(load.indices, self.limits(load.producer), strict=True)):
            if margins := _margins(self.facts[guard], index, extent):
                yield axis, margins


def as_written(index: PrimExpr) -> str:
    """An index without the casts that widening has added."""
    return re.sub(r"\bint(?:32|64)\(([\w.-]+)\)", r"\1", str(index))


def _out_of_bounds(definition: Definition, tensor: Tensor, axis: int, index: str) -> str:
    message = (
        f"{definition.op.name} reads {tensor.name} out of bounds: {index} on axis {axis} leaves the shape "
        f"{tensor.shape}. Guard the read with te.if_then_else, or clamp the index."
    )
    return located(message, definition.op.span)


def _at_every_point(definition: Definition, context: Context, margin: Form) -> PrimExpr | None:
    """A condition on the sizes that holds just when `margin` is never negative, if there is a simple one."""
    facts = definition.sizes.facts
    loops = {definition.variables[axis]: facts.form(definition.extents[axis]) for axis in context.axes}
    moving = [
        factor for atom in margin.terms for factor in factors_of(atom) if factor.variables & loops.keys()
    ]
    is_linear = all(factor in loops for factor in moving) and len(set(moving)) == len(moving)
    is_box = all(extent.variables.isdisjoint(loops) for extent in loops.values())
    if not (is_linear and is_box) or any(
        leaf.reads for form in (margin, *loops.values()) for leaf in form.leaves()
    ):
        return None
    inside = definition.facts(context.axes)
    slopes = [margin.slope(variable)[0] for variable in moving]
    if not all(
        s.variables.isdisjoint(loops) and (inside.nonnegative(s) or inside.nonnegative(-s)) for s in slopes
    ):
        return None
    least = Sweep(inside, loops, loops).span(margin).base
    # A read that is never right is refused at once, unless sizes other than zero can leave it out.
    filled = facts.with_nonnegative(*(Form.of(size) - 1 for x in loops.values() for size in x.variables))
    if inside.nonnegative(-least - 1) and all(filled.nonnegative(x - 1) for x in loops.values()):
        return FALSE
    return any_of(*(facts.is_nonnegative(-extent) for extent in loops.values()), facts.is_nonnegative(least))


def audit(
    definition: Definition, limits: Limits, is_all_needed: Callable[[], bool]
) -> tuple[list[Requirement], bool]:
    """What the loads of a user's definition require of a call, and whether that is all that they need."""
    requirements, doubts = [], []

    def inspect(expr: PrimExpr, context: Context) -> PrimExpr:
        facts = definition.facts(context.axes)
        if not expr.reads or any(facts.form(definition.extents[axis]).value == 0 for axis in context.axes):
            return expr
        loads = _Loads(expr, facts.assuming(context.condition), limits)
        for load in loads.placement.nodes:
            if type(load) is ProducerLoad and id(load) in loads.doubtful:
                for guard in loads.placement.guards(load):
                    is_certain = guard.parent is None and context.condition is TRUE
                    for axis, margins in loads.unproved(load, guard):
                        for margin in margins:
                            judge(
                                load,
                                axis,
                                _at_every_point(definition, context, margin) if is_certain else None,
                            )
        return expr

    def judge(load: ProducerLoad, axis: int, condition: PrimExpr | None) -> None:
        if condition is None or (condition is FALSE and not is_all_needed()):
            doubts.append(load)  # The elements at fault may be ones that nothing reads.
            return
        index = as_written(load.indices[axis])
        message = _out_of_bounds(definition, load.producer, axis, f"the index `{index}`")
        if condition is FALSE:
            raise TVMError(message)
        requirements.append(Requirement(condition, message))

    definition.replace_parts(inspect)
    return requirements, not doubts


def protect(definition: Definition, limits: Limits | None) -> None:
    """Evaluate a load only under the guards that it relies on, and check it against `limits` if given."""

    def protected(expr: PrimExpr, context: Context) -> PrimExpr:
        if not expr.reads or not (
            limits or Placement([expr], written_outcomes, touches_memory).root.branches
        ):
            return expr
        loads = _Loads(expr, definition.facts(context.axes).assuming(context.condition), limits or shape_of)

        def rule(node: Any, operands: list[Any], guard: Guard) -> PrimExpr:
            result = rebuilt(node, operands)
            if type(node) is ProducerLoad and limits and id(node) in loads.doubtful:
                for axis, _ in reversed(list(loads.unproved(node, guard))):
                    inside = all_of(operands[axis] >= 0, operands[axis] < limits(node.producer)[axis])
                    message = _out_of_bounds(definition, node.producer, axis, "an index")
                    result = Call(node.dtype, "tir.if_then_else", [inside, result, _fault(node, message)])
            elif type(node) in (Select, And, Or) and any(id(x) in loads.doubtful for x in node.operands[1:]):
                if type(node) is not Select:
                    operands = [*operands, FALSE] if type(node) is And else [operands[0], TRUE, operands[1]]
                result = if_then_else(*operands)
            return result

        return loads.placement.rewrite(expr, rule) if loads.doubtful else expr

    definition.replace_parts(protected)


def _fault(load: PrimExpr, message: str) -> PrimExpr:
    return Call(load.dtype, "tir.fault", [message])


def is_check(node: PrimExpr) -> bool:
    return is_call(node, "tir.if_then_else") and is_call(node.operands[2], "tir.fault")


def _assert_checks(stmt: Stmt, outside: Facts) -> Stmt:
    """Make the checks in the expressions of `stmt` into assertions around it."""
    placement = Placement(stmt.expressions, enter=touches_memory)
    if not any(map(is_check, placement.nodes)):
        return stmt
    facts = _GuardedFacts({placement.root: outside})

    def harmless(node: PrimExpr, operands: list[Any], guard: Guard) -> PrimExpr:
        if not is_check(node):
            return rebuilt(node, operands)
        proved = facts[guard].proves(node.operands[0])
        return operands[1] if proved else if_then_else(operands[0], operands[1], const(0, node.dtype))

    assertions = []
    for check in filter(is_check, placement.nodes):
        for guard in placement.guards(check):
            condition, message = facts[guard].simplify(check.operands[0]), check.operands[2].operands[0]
            if condition is not TRUE:
                condition = check.operands[0]
                for outer in reversed(guard.conditions()):
                    condition = if_then_else(logical_not(outer), TRUE, condition)
                assertions.append((condition, message))

    def unchecked(node: PrimExpr, operands: list[Any], guard: Guard) -> PrimExpr:
        return operands[1] if is_check(node) else rebuilt(node, operands)

    result = stmt.with_expressions([placement.rewrite(expr, unchecked) for expr in stmt.expressions])
    for condition, message in reversed(assertions):
        # An assertion's own loads may be ones that a later assertion checks.
        own = Placement([condition], enter=touches_memory)
        facts[own.root] = outside
        result = AssertStmt(own.rewrite(condition, harmless), message, result, span=stmt.span)
    return result


def lower_checks(body: Stmt, facts: Facts) -> Stmt:
    """Drop the checks that the loops around them prove, and let the others make the call fail."""
    return facts.rewrite(body, _assert_checks)
