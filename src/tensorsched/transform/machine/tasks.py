"""Make a task of each outermost parallel loop, for the runtime's threads to run in pieces."""

from __future__ import annotations

from typing import Any

from tensorsched import abi
from tensorsched.error import TVMError, located
from tensorsched.tir.dtype import INT64
from tensorsched.tir.expr import Call, Var, is_call
from tensorsched.tir.stmt import Allocate, Evaluate, For, ForKind, Stmt
from tensorsched.tir.traverse import Task, run
from tensorsched.tir.walk import free_variables, map_children, statements
from tensorsched.transform.machine.rewriting import with_bindings
from tensorsched.transform.machine.unit import Function, Role, Unit
from tensorsched.transform.machine.words import (
    CONTEXT,
    call_function,
    from_word,
    service,
    word_at,
    word_pointer,
    words,
)


def is_return(stmt: Stmt) -> bool:
    return type(stmt) is Evaluate and is_call(stmt.value, "tir.ret")


def _piece(loop: For, first: Var, begin: Var, end: Var) -> Stmt:
    """The iterations from `begin` up to `end`, which share the allocations at the top of the body."""
    body: Any = loop.body
    shared = []
    while type(body) is Allocate and not any(e.reads or loop.loop_var in e.variables for e in body.extents):
        shared.append(body)
        body = body.body
    start = first if loop.min.variables else loop.min
    body = For(loop.loop_var, start + begin.astype(first.dtype), end - begin, ForKind.SERIAL, body)
    for allocation in reversed(shared):
        body = allocation.replace(body=body)
    return body


def _outline(loop: For, caller: Function, unit: Unit) -> Stmt:
    if any(map(is_return, statements(loop.body))):
        message = (
            f"The parallel loop over {loop.loop_var} holds a return, which cannot stop its other threads."
        )
        raise TVMError(located(f"{message} Make the loop serial.", loop.span))
    first, begin, end = Var("first", loop.loop_var.dtype), Var("begin", INT64), Var("end", INT64)
    body = _piece(loop, first, begin, end)
    captured = [variable for variable in free_variables(body) if variable not in {CONTEXT, begin, end}]

    # The work is a function of its own so that its pointers are parameters, which can be marked unaliased.
    parameters = (CONTEXT, *captured, begin, end)
    work = caller._replace(name=unit.new_name("loop"), role=Role.INNER, parameters=parameters, body=body)
    pointer = word_pointer("words")
    unpacked = [(each, from_word(word_at(pointer, at), each.dtype)) for at, each in enumerate(captured)]
    task = caller._replace(
        name=unit.new_name("task"),
        role=Role.CALLBACK,
        parameters=(CONTEXT, pointer, begin, end),
        body=with_bindings(unpacked, call_function(work.name, parameters)),
    )
    unit.functions += [task, work]
    address = Call(INT64, "tir.function_address", [task.name])
    values = [loop.min if variable is first else variable for variable in captured]
    return Evaluate(service(abi.Context.PARALLEL, address, words(values), loop.extent))


def outline_tasks(function: Function, unit: Unit) -> Function:
    def visit(stmt: Stmt) -> Task[Stmt]:
        if type(stmt) is For and stmt.kind is ForKind.PARALLEL:
            return _outline(stmt, function, unit)
        return (yield from map_children(stmt, visit))

    # The host code of a GPU only launches kernels, which must stay on the caller's thread and stream.
    return function if unit.target.is_gpu else function._replace(body=run(visit(function.body)))
