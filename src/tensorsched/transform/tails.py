"""Keep guards out of the hot path.

A tile whose guards all hold gets a version without them. A loop whose every effect is under a guard ends
where the guard does. What is left is a guard at an edge, which `vectorize` makes a mask.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tensorsched.analysis.region import Sweep
from tensorsched.arith import Facts, Form
from tensorsched.arith.form import Compound
from tensorsched.arith.simplify import differences
from tensorsched.tir.axis import THREAD_TAGS
from tensorsched.tir.expr import (
    FALSE,
    TRUE,
    BufferLoad,
    Comparison,
    IntImm,
    Max,
    Min,
    Not,
    Or,
    PrimExpr,
    Select,
    Var,
    is_call,
)
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import all_of, conjuncts, const, is_const
from tensorsched.tir.stmt import (
    Allocate,
    AttrStmt,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    is_thread_scope,
    sequence,
)
from tensorsched.tir.traverse import Task, post_order, run
from tensorsched.tir.walk import bound_variable, statements
from tensorsched.transform.barriers import may_need_barrier
from tensorsched.transform.simplify import simplified_if_changed, simplify_stmt

_TILE_BYTES = 4096  # A buffer this small may live in registers.
_TILE_STEPS = 32  # A serial nest this short is unrolled by the native compiler.


def _margins(facts: Facts, condition: PrimExpr) -> list[Form]:
    """Forms that are not negative wherever `condition` holds."""
    parts = [part for part in conjuncts(condition) if isinstance(part, Comparison) and not part.reads]
    return [forms[0] for part in parts if len(forms := differences(facts, part)) == 1]


def _interior(facts: Facts, condition: Any) -> list[Form]:
    """The margins of a choice's usual side: padding is written as `all(inside...)` or `any(outside...)`."""
    if type(condition) is Not:
        return _interior(facts, condition.a)
    if type(condition) is not Or:
        return _margins(facts, condition)
    sides = [
        node for node in post_order(condition, enter=lambda node: node.dtype.is_bool) if type(node) is not Or
    ]
    is_plain = all(isinstance(side, Comparison) for side in sides)
    return [-form - 1 for side in sides for form in _margins(facts, side)] if is_plain else []


def _edges(stmt: Any, facts: Facts, lanes: frozenset[Var]) -> Iterator[Form]:
    """What is not negative except near an edge: guards, and padding and clamps in vector or unrolled code."""
    if type(stmt) is IfThenElse and stmt.else_case is None:
        yield from _margins(facts, stmt.condition)
    for node in post_order(*stmt.expressions, enter=lambda node: not node.variables.isdisjoint(lanes)):
        if (type(node) is Select or is_call(node, "tir.if_then_else")) and node.operands[0].variables & lanes:
            yield from _interior(facts, node.operands[0])
        elif type(node) is BufferLoad and not node.indices[0].reads:
            yield from _clamps(facts.form(node.indices[0]), lanes)


def _clamps(index: Form, lanes: frozenset[Var]) -> Iterator[Form]:
    for atom in index.terms:
        if type(atom) is Compound and atom.kind in (Min, Max):
            moving, limit = (atom.a, atom.b) if atom.a.variables & lanes else (atom.b, atom.a)
            if moving.variables & lanes and not limit.variables & lanes:
                yield limit - moving if atom.kind is Min else moving - limit
                yield from _clamps(moving, lanes)


def _is_tile_loop(stmt: Any) -> bool:
    if type(stmt) is not For or type(stmt.extent) is not IntImm or not is_const(stmt.min, 0):
        return False
    return stmt.kind in (ForKind.UNROLLED, ForKind.VECTORIZED) or (
        not stmt.kind and stmt.extent.value <= _TILE_STEPS
    )


def _is_tile(stmt: Any) -> bool:
    if type(stmt) is Allocate:
        return (stmt.constant_bytes or _TILE_BYTES + 1) <= _TILE_BYTES
    steps = 1
    for loop in statements(stmt) if _is_tile_loop(stmt) and not stmt.kind else ():
        if type(loop) is For and loop.kind is not ForKind.VECTORIZED:
            steps *= int(loop.extent) if _is_tile_loop(loop) else _TILE_STEPS  # type: ignore[call-overload]
    return _is_tile_loop(stmt) and steps <= _TILE_STEPS


def _full_margins(tile: Stmt, outside: Facts) -> dict[Form, Form]:
    """For each edge that the tile's own loops cannot reach unless the tile is near it, its least value."""
    found = {}
    pending: list[tuple[Stmt, Facts, dict[Var, Form], frozenset[Var], frozenset[Var]]]
    pending = [(tile, outside, {}, frozenset(), frozenset())]
    while pending:
        stmt, facts, loops, lanes, others = pending.pop()
        for edge in _edges(stmt, facts, lanes):
            if edge.variables.isdisjoint(others) and edge not in found:
                found[edge] = Sweep(facts, loops, loops).span(edge).base
        if _is_tile_loop(stmt):
            assert type(stmt) is For
            loops, facts = {**loops, stmt.loop_var: facts.form(stmt.extent)}, facts.inside(stmt)[0]
            lanes |= {stmt.loop_var} if stmt.kind else set()
        elif (variable := bound_variable(stmt)) is not None:
            others, facts = others | {variable}, facts.inside(stmt)[0]
        pending += [(child, facts, loops, lanes, others) for child in reversed(stmt.children)]
    return {edge: least for edge, least in found.items() if outside.is_nonnegative(least) is not FALSE}


def _strictest(facts: Facts, forms: Iterable[Form]) -> list[Form]:
    least: dict[Form, int] = {}
    for form in forms:
        terms = Form(form.terms)
        least[terms] = min(form.constant, least.get(terms, form.constant))
    return [terms + constant for terms, constant in least.items() if not facts.nonnegative(terms + constant)]


def _limits(facts: Facts, loop: For, forms: Iterable[Form]) -> tuple[Form, Form]:
    """The start and the end of the iterations in which all of `forms` may be non-negative."""
    start = facts.form(loop.min)
    end = start + facts.form(loop.extent)
    for form in forms:
        slope, rest = form.slope(loop.loop_var)
        if slope.value and loop.loop_var not in rest.variables:
            if slope.value < 0:
                end = facts.minimum(end, facts.floordiv(rest, -slope.value) + 1)
            else:
                start = facts.maximum(start, facts.ceildiv(-rest, slope.value))
    return start, end


def _over(loop: For, facts: Facts, start: Form, end: Form, body: Stmt) -> Stmt:
    dtype, extent = loop.loop_var.dtype, end - start
    if not facts.fits(start, dtype.limits) or not facts.fits(extent, dtype.limits):
        extent = facts.maximum(extent, Form.of(0))
    return loop.replace(min=facts.expr(start, dtype), extent=facts.expr(extent, dtype), body=body)


def _partitioned(loop: For, facts: Facts) -> Stmt:
    """`for i: (a if i < n else b)` as one loop of `a` and one of `b`."""
    choice = loop.body
    if loop.kind is not ForKind.SERIAL or type(choice) is not IfThenElse or choice.else_case is None:
        return loop
    forms = _margins(facts.inside(loop)[0], choice.condition)
    parts = [form.slope(loop.loop_var) for form in forms]
    if len(forms) < len(conjuncts(choice.condition)) or loop.min.reads or loop.extent.reads:
        return loop
    if not all((slope.value or 0) < 0 and loop.loop_var not in rest.variables for slope, rest in parts):
        return loop
    start, end = _limits(facts, loop, [])
    middle = facts.maximum(start, _limits(facts, loop, forms)[1])
    return sequence(
        [
            _over(loop, facts, start, middle, choice.then_case),
            _over(loop, facts, middle, end, choice.else_case),
        ]
    )


def _has_filling_at_edge(stmt: Any, facts: Facts) -> bool:
    """Whether a small buffer's producers meet an edge. If not, only its last user needs versions."""
    while type(stmt) in (Allocate, SeqStmt):
        if any(_full_margins(producer, facts) for producer in stmt.children[:-1]):
            return True
        stmt = stmt.children[-1]
    return False


_APART = "edges_apart"


def with_edges_apart(body: Stmt) -> Stmt:
    """Tell this pass to leave `body` as it is."""
    return AttrStmt("tiles", _APART, const(1), body)


def _is_apart(stmt: Stmt) -> bool:
    return type(stmt) is AttrStmt and stmt.attr_key == _APART


def _version(stmt: Any, facts: Facts, settled: frozenset[Form], in_kernel: bool) -> Task[Stmt]:
    if _is_apart(stmt):
        return stmt
    if _is_tile(stmt) and (type(stmt) is not Allocate or _has_filling_at_edge(stmt, facts)):
        margins = {edge: least for edge, least in _full_margins(stmt, facts).items() if edge not in settled}
        is_full = all_of(*map(facts.is_nonnegative, _strictest(facts, margins.values())))
        if is_full is not TRUE and not (in_kernel and may_need_barrier(stmt)):
            inside, settled = facts.assuming(is_full), settled.union(margins)
            full = yield _version(simplify_stmt(stmt, inside), inside, settled, in_kernel)
            return IfThenElse(
                is_full, full, (yield _version(stmt, facts, settled, in_kernel)), span=stmt.span
            )
    if type(stmt) is For and stmt.kind is ForKind.VECTORIZED:
        return stmt
    children = []
    for child, inner in zip(stmt.children, facts.inside(stmt), strict=True):
        children.append((yield _version(child, inner, settled, in_kernel or is_thread_scope(stmt))))
    result = stmt.with_children(children) if children else stmt
    choice = getattr(result, "body", None)
    if type(stmt) is not For or stmt.kind or type(stmt.body) is IfThenElse or type(choice) is not IfThenElse:
        return result
    if stmt.loop_var not in choice.condition.variables and not choice.condition.reads:
        return choice.with_children([result.replace(body=branch) for branch in choice.children])
    return result if in_kernel else _partitioned(result, facts)


# For each buffer, or for None and any other effect, forms that are not negative whenever it is written.
type Needs = dict[Var | None, list[Form]]


def _either(parts: Iterable[Needs]) -> Needs:
    needs: Needs = {}
    for part in parts:
        for data, forms in part.items():
            needs[data] = [form for form in needs.get(data, forms) if form in forms]
    return needs


def _at_best(forms: list[Form], facts: Facts, stmt: Stmt, variable: Var) -> list[Form]:
    """The greatest value that each form takes for some value of the variable that `stmt` binds."""
    result = []
    for form in forms:
        slope, rest = form.slope(variable)
        if variable not in form.variables:
            result.append(form)
        elif type(stmt) is For and slope.value and variable not in rest.variables:
            first, extent = facts.form(stmt.min), facts.form(stmt.extent)
            if not (stmt.min.reads or stmt.extent.reads):
                result.append(rest + (first if slope.value < 0 else first + extent - 1) * slope.value)
    return result


def _trim(
    stmt: Any, facts: Facts, lanes: frozenset[Var], threads: frozenset[Var]
) -> Task[tuple[Stmt, Needs]]:
    if _is_apart(stmt):
        return stmt, {None: []}
    variable, kind = bound_variable(stmt), type(stmt)
    if kind is For and stmt.kind is ForKind.VECTORIZED:
        lanes |= {stmt.loop_var}
    elif is_thread_scope(stmt) and stmt.node.thread_tag in THREAD_TAGS:
        threads |= {stmt.node.var}
    elif variable is not None and any(each.variables & threads for each in stmt.expressions):
        threads |= {variable}
    results = []
    for child, inner in zip(stmt.children, facts.inside(stmt), strict=True):
        results.append((yield _trim(child, inner, lanes, threads)))
    if not results:
        return stmt, {stmt.buffer.data if kind is BufferStore else None: []}
    stmt, needs = stmt.with_children([child for child, _ in results]), _either(part for _, part in results)
    if kind is IfThenElse and stmt.else_case is None:
        margins = _margins(facts, stmt.condition)
        return stmt, {data: forms + margins for data, forms in needs.items()}
    if variable is None:
        return stmt, needs
    needs.pop(variable, None)  # What is written to a buffer matters only if something outside it is written.
    original, common = stmt, _either({None: forms} for forms in needs.values()).get(None, [])
    if kind is For and stmt.kind in (ForKind.SERIAL, ForKind.PARALLEL) and common:
        # Lanes run one loop together, and so do threads that wait for each other.
        together = lanes | threads if threads and may_need_barrier(stmt) else lanes
        start, end = _limits(facts, stmt, [form for form in common if form.variables.isdisjoint(together)])
        if (start, end) != _limits(facts, stmt, []):
            stmt = _over(stmt, facts, start, end, stmt.body)
    return stmt, {data: _at_best(forms, facts, original, variable) for data, forms in needs.items()}


def _has_edges(stmt: Stmt) -> bool:
    if type(stmt) is not For or stmt.kind not in (ForKind.VECTORIZED, ForKind.UNROLLED):
        return type(stmt) is IfThenElse
    nodes = post_order(*(expr for inner in statements(stmt) for expr in inner.expressions))
    return any(type(node) in (Select, Min, Max) or is_call(node, "tir.if_then_else") for node in nodes)


def separate_tails(func: PrimFunc) -> PrimFunc:
    if not any(map(_has_edges, statements(func.body))):
        return func
    facts, none = Facts.of(func), frozenset[Any]()
    trimmed = run(_trim(func.body, facts, none, none))[0]
    if trimmed is not func.body:
        trimmed = simplify_stmt(trimmed, facts)
    return simplified_if_changed(func.with_body(trimmed), run(_version(trimmed, facts, none, False)))
