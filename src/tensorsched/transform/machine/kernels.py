"""Make a kernel of each outermost chain of thread scopes, and leave its launch in the host code."""

from __future__ import annotations

from typing import Any, TypeGuard

from tensorsched import abi
from tensorsched.arith import Facts
from tensorsched.error import TVMError, located
from tensorsched.tir.axis import BLOCK_TAGS, THREAD_TAGS
from tensorsched.tir.dtype import FLOAT32, INT32
from tensorsched.tir.expr import BufferLoad, Var, is_call
from tensorsched.tir.stmt import AssertStmt, AttrStmt, Evaluate, LetStmt, Stmt, is_thread_scope
from tensorsched.tir.traverse import Task, run, touches_memory
from tensorsched.tir.walk import expressions, free_variables, rewrite, statements, written_memory
from tensorsched.transform.machine.reciprocals import find_reciprocals
from tensorsched.transform.machine.unit import LAUNCH_ATTRIBUTES, Function, Role, Thread, Unit
from tensorsched.transform.machine.words import CONTEXT, service, word_at, word_pointer, words


def _passable(variable: Var) -> Var:
    """A parameter that can carry `variable`. Kernels take neither bools nor halves."""
    if variable.dtype.is_bool:
        return Var(variable.name, INT32)
    return Var(variable.name, FLOAT32) if variable.dtype.is_float and variable.dtype.bits < 32 else variable


def _is_launch_attribute(stmt: Stmt) -> TypeGuard[AttrStmt]:
    return type(stmt) is AttrStmt and stmt.attr_key in LAUNCH_ATTRIBUTES


def _launch(body: Any, facts: Facts, unit: Unit) -> Stmt:
    if not unit.target.is_gpu:
        message = (
            f"{body.node} is bound to {body.node.thread_tag}, but the target {unit.target.kind} has no GPU "
            "threads. Use parallel instead of bind, or build for cuda or opencl."
        )
        raise TVMError(located(message, body.span))
    threads = {}
    while is_thread_scope(body):
        threads[body.node.thread_tag] = Thread(body.node.var, body.value)
        facts, body = facts.inside(body)[0], body.body
    remarks: list[Any] = list(filter(_is_launch_attribute, statements(body)))
    resident, cluster = (
        max((int(each.value) for each in remarks if each.attr_key == key), default=0)
        for key in LAUNCH_ATTRIBUTES
    )
    if remarks:
        body = rewrite(body, {AttrStmt: lambda stmt: stmt.body})
    indices = {thread.variable for thread in threads.values()}
    used = [variable for variable in free_variables(body) if variable not in indices]
    if CONTEXT in set(used):
        raise TVMError("A kernel cannot call a Python function. Move call_packed outside the thread axes.")
    reciprocals = find_reciprocals(body, used)
    arguments = [*used, *(each.value for each in reciprocals)]
    parameters = [*map(_passable, used), *(each.parameter for each in reciprocals)]
    written = written_memory(body)
    for variable, parameter in zip(used, parameters, strict=False):
        if parameter is not variable:
            body = LetStmt(variable, parameter.astype(variable.dtype), body)
    read_only = frozenset(each for each in used if each in unit.unaliased and each not in written)
    loaded = {node.buffer.data for node in expressions(body, touches_memory) if type(node) is BufferLoad}
    rereads = any(each in loaded and each not in read_only for each in used)
    waits = any(
        type(stmt) is Evaluate and is_call(stmt.value, "tir.tvm_storage_sync") for stmt in statements(body)
    )
    status = None
    if any(type(stmt) is AssertStmt for stmt in statements(body)):
        parameters.append(word_pointer("status"))
        arguments.append(word_at(CONTEXT, abi.Context.DEVICE_STATUS))
        status = word_at(parameters[-1], 0)

    name, language = unit.new_name("kernel"), unit.target.kind.name
    kernel = Function(name, Role.KERNEL, language, tuple(parameters), body, facts, status, threads, read_only)
    unit.functions.append(
        kernel._replace(
            has_barrier=waits,
            reads_writable=rereads,
            resident_blocks=resident,
            cluster_blocks=cluster,
            reciprocals=reciprocals,
        )
    )
    unit.kernels.append(name)
    shape = [threads[tag].extent if tag in threads else 1 for tag in (*BLOCK_TAGS, *THREAD_TAGS)]
    return Evaluate(service(abi.Context.LAUNCH, len(unit.kernels) - 1, words([*shape, *arguments])))


def outline_kernels(function: Function, unit: Unit) -> Function:
    if not any(type(stmt) is AttrStmt for stmt in statements(function.body)):
        return function

    def visit(stmt: Stmt, facts: Facts) -> Task[Stmt]:
        if is_thread_scope(stmt):
            return _launch(stmt, facts, unit)
        if _is_launch_attribute(stmt):
            return (yield visit(stmt.body, facts))
        return (yield from facts.map_children(stmt, visit))

    return function._replace(body=run(visit(function.body, function.facts)))
