"""Make a function of each of many loop nests, as compilers take more than linear time on one function."""

from __future__ import annotations

from tensorsched.tir.stmt import For, ForKind, Stmt
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import free_variables, map_children, statements
from tensorsched.transform.machine.tasks import is_return
from tensorsched.transform.machine.unit import ROLLED_COPIES, Function, Role, Unit
from tensorsched.transform.machine.words import CONTEXT, call_function

_MOST_NESTS = 16  # Up to here they stay together, and small arrays that they share may be registers.


def _is_nest(stmt: Stmt) -> bool:
    return type(stmt) is For and stmt.kind is not ForKind.UNROLLED and ROLLED_COPIES not in stmt.annotations


def _is_crowded(body: Stmt) -> bool:
    return sum(map(_is_nest, statements(body, lambda stmt: not _is_nest(stmt)))) > _MOST_NESTS


def outline_stages(function: Function, unit: Unit) -> Function:
    def visit(stmt: Stmt, crowded: bool) -> Task[Stmt]:
        if type(stmt) is not For or not _is_nest(stmt):
            return (yield from map_children(stmt, lambda child: visit(child, crowded)))
        nest = stmt.replace(body=(yield visit(stmt.body, _is_crowded(stmt.body))))
        if not crowded or any(map(is_return, statements(nest))):
            return nest
        name, parameters = unit.new_name("stage"), tuple(dict.fromkeys([CONTEXT, *free_variables(nest)]))
        unit.functions.append(function._replace(name=name, role=Role.INNER, parameters=parameters, body=nest))
        return call_function(name, parameters)

    if sum(map(_is_nest, statements(function.body))) <= _MOST_NESTS:
        return function
    return function._replace(body=run(visit(function.body, _is_crowded(function.body))))
