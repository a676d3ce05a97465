"""The chain rule across a reduction: from the adjoints of its results to those of its terms and `init`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.error import TVMError
from tensorsched.te.gradient.derivatives import backpropagate, only_if
from tensorsched.te.laws import order_is_free
from tensorsched.te.operation import ComputeOp
from tensorsched.tir import reducer
from tensorsched.tir.axis import CommReducer, IterVar, Range
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import Add, Max, Min, Mul, PrimExpr, Reduce, Select, Var, is_call
from tensorsched.tir.operators import all_of, any_of, cast, const, logical_not
from tensorsched.tir.traverse import substitute_expr


class Flow(NamedTuple):
    """`expr` has the adjoint `adjoint`, at each point of `axes` where `conditions` hold."""

    expr: PrimExpr
    adjoint: PrimExpr
    axes: Sequence[IterVar]
    conditions: Sequence[PrimExpr] = ()


def reduction_flows(op: ComputeOp, result: Reduce, adjoint: PrimExpr, varies: Any) -> list[Flow]:
    """Where the adjoint of one result of the reduction `op` goes. `varies(expr)` says if it need go there."""
    slot, combiner = result.value_index, result.combiner
    combined, sides = combiner.result[slot], {id(combiner.lhs[slot]), id(combiner.rhs[slot])}
    is_direct = set(map(id, combined.operands[-2:])) == sides

    def flows(to_term: PrimExpr, to_init: PrimExpr, wins: Any = True, init_wins: Any = True) -> list[Flow]:
        term = Flow(result.source[slot], to_term, op.axis + op.reduce_axis, [result.condition, all_of(wins)])
        return [
            term,
            *(Flow(each, to_init, op.axis, [all_of(init_wins)]) for each in result.init[slot : slot + 1]),
        ]

    if is_direct and type(combined) is Add:
        return flows(adjoint, adjoint)
    if is_direct and type(combined) is Mul:
        return flows(*(adjoint * cofactor for cofactor in _cofactors(op, result)))
    if is_direct and (type(combined) in (Min, Max, Select) or is_call(combined, "tir.if_then_else")):
        winner = _winner(op, result)
        wins = all_of(
            *(place == axis - axis.dom.min for place, axis in zip(winner, op.reduce_axis, strict=True))
        )
        return flows(adjoint, adjoint, wins, winner[0] < 0)
    if any(map(varies, result.init)):
        raise TVMError(f"The reducer {combiner.name} has no known derivative with respect to its `init`.")
    return _general_flows(op, result, adjoint)


def copied_axes(axes: Sequence[IterVar], kind: int, values: dict[Var, PrimExpr]) -> list[IterVar]:
    """New axes with the ranges of `axes`. `values` learns to stand them in for the old."""
    copies = []
    for axis in axes:
        dom = Range.from_min_extent(
            *(substitute_expr(each, values) for each in (axis.dom.min, axis.dom.extent))
        )
        copies.append(IterVar(dom, Var(axis.var.name, axis.dtype), kind))
        values[axis.var] = copies[-1].var
    return copies


def _beside(op: ComputeOp, name: str, reduction: Reduce) -> list[PrimExpr]:
    """The results of another reduction over the axes of `op`, as loads from a new stage."""
    values: dict[Var, PrimExpr] = {}
    axes = copied_axes(op.axis, IterVar.DataPar, values)
    inner = copied_axes(op.reduce_axis, IterVar.CommReduce, values)
    stage = reduction_stage(f"{op.name}.{name}", axes, inner, reduction, values)
    return [tensor(*op.axis) for tensor in stage.outputs]


def reduction_stage(
    name: str, axes: list[IterVar], inner: list[IterVar], reduction: Reduce, values: Mapping[Var, PrimExpr]
) -> ComputeOp:
    moved: Any = substitute_expr(reduction, values)
    slots = range(len(moved.source))
    body = [Reduce(moved.combiner, moved.source, inner, moved.condition, slot, moved.init) for slot in slots]
    return ComputeOp(name, "", None, axes, body)


def _winner(op: ComputeOp, result: Reduce) -> list[PrimExpr]:
    """For a reducer that picks one term: how far along each axis that term is, or -1 if it picked none.

    Comparing each term with the result instead would count ties twice, and could miss a term that rounds
    differently when it is computed again.
    """
    slot, old = result.value_index, result.combiner
    combined, kept, offered = old.result[slot], old.lhs[slot], old.rhs[slot]
    if type(combined) in (Min, Max):
        takes = offered < kept if type(combined) is Min else offered > kept
    else:
        condition, if_true, _ = combined.operands
        takes = condition if if_true is offered else logical_not(condition)
    places = [axis - axis.dom.min for axis in op.reduce_axis]
    lhs, rhs = ([Var(f"{side}_place", place.dtype) for place in places] for side in "xy")
    nowhere = [const(-1, place.dtype) for place in places]
    chosen = [Select(takes, new, held) for held, new in zip(lhs, rhs, strict=True)]
    combiner = CommReducer(
        [*old.lhs, *lhs],
        [*old.rhs, *rhs],
        [*old.result, *chosen],
        [*old.identity_element, *nowhere],
        old.name,
    )
    init = [*result.init, *nowhere] if result.init else []
    search = Reduce(combiner, [*result.source, *places], result.axis, result.condition, 0, init)
    return _beside(op, "winner", search)[len(old.result) :]


_product_and_zeros = reducer.comm_reducer(
    lambda x, y: (x[0] * y[0], x[1] + y[1]),
    lambda value, count: (const(1, value), const(0, count)),
    "product",
)


def _cofactors(op: ComputeOp, result: Reduce) -> list[PrimExpr]:
    """The product of everything but a term, and of everything but the start. Zeros cannot be divided out."""
    slot = result.value_index
    factors = (result.source[slot], (result.init or result.combiner.identity_element)[slot])
    term, start = ((Select(x == 0, const(1, x.dtype), x), cast(x == 0, INT64)) for x in factors)
    counting = _product_and_zeros(term, op.reduce_axis, where=result.condition, init=start)
    product, zeros = _beside(op, "nonzero", counting[0])
    return [only_if(zeros == is_zero, product / factor) for factor, is_zero in (term, start)]


def _general_flows(op: ComputeOp, result: Reduce, adjoint: PrimExpr) -> list[Flow]:
    """If the order of terms is free, each may be taken as the last: combined with the fold of all others."""
    combiner, every_axis = result.combiner, op.axis + op.reduce_axis
    own = {axis.var for axis in every_axis}
    bounds = [bound for axis in op.reduce_axis for bound in (axis.dom.min, axis.dom.extent)]
    if any(bound.reads or not own.isdisjoint(bound.variables) for bound in bounds):
        raise TVMError(
            f"The reducer {combiner.name} needs fixed ranges to be differentiated. Use `where` instead."
        )
    if not order_is_free(combiner):
        raise TVMError(
            f"The reducer {combiner.name} depends on the order of its terms, so it has no known derivative."
        )
    values: dict[Var, PrimExpr] = {}
    axes = copied_axes(op.axis, IterVar.DataPar, values)
    inner = copied_axes(op.reduce_axis, IterVar.CommReduce, values)
    skipped = [IterVar(Range(axis.dom.extent), axis.var.name, IterVar.DataPar) for axis in op.reduce_axis]
    places = [axis - axis.dom.min for axis in op.reduce_axis]
    is_other = any_of(*(place != axis for place, axis in zip(places, skipped, strict=True)))
    others = Reduce(combiner, result.source, result.axis, all_of(is_other, result.condition), 0, result.init)
    stage = reduction_stage(f"{op.name}.others", axes + skipped, inner, others, values)
    rest = [tensor(*op.axis, *places) for tensor in stage.outputs]
    state = dict(zip((*combiner.lhs, *combiner.rhs), (*rest, *result.source), strict=True))
    flows = []
    seed = (combiner.result[result.value_index], adjoint)
    for leaf, value, conditions in backpropagate([seed], lambda node: any(node is y for y in combiner.rhs)):
        guards = [result.condition, *(substitute_expr(each, state) for each in conditions)]
        flows.append(Flow(state[leaf], substitute_expr(value, state), every_axis, guards))
    return flows
