"""Make the signature, and an entry function that turns the call's slots into the body's parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsched import abi
from tensorsched.arith import Facts
from tensorsched.error import TVMError
from tensorsched.tir import operators
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import HANDLE, INT64
from tensorsched.tir.expr import FALSE, Add, Binary, Cast, IntImm, Mul, PrimExpr, Sub, Var
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.stmt import Allocate, AssertStmt, LetStmt, Stmt
from tensorsched.tir.traverse import fold_expr, rebuilt
from tensorsched.tir.walk import free_variables, statements, written_memory
from tensorsched.transform.machine.rewriting import with_bindings
from tensorsched.transform.machine.unit import Function, Role, Unit
from tensorsched.transform.machine.words import CONTEXT, call_function, from_word, word_at, word_pointer


class _Composite(NamedTuple):
    """An extent or a stride such as `n + 1`, which the runtime reads and the entry function checks."""

    expected: PrimExpr
    actual: PrimExpr
    message: str
    waived: PrimExpr  # When the axis is broadcast.


class _Slots:
    def __init__(self, count: int) -> None:
        self.pointer, self.count = word_pointer("slots"), count
        self.of: dict[Var, int] = {}
        self.composites: list[_Composite] = []

    def _new(self) -> int:
        self.count += 1
        return self.count - 1

    def size(self, size: PrimExpr, description: str, waived: PrimExpr = FALSE) -> int | abi.Symbol:
        if type(size) is IntImm:
            return size.value
        if isinstance(size, Var):
            if size not in self.of:
                self.of[size] = self._new()
            return abi.Symbol(size.name, self.of[size], str(size.dtype))
        slot = self._new()
        message = f"{description} must be {size}, which does not agree with the sizes of this call."
        self.composites.append(_Composite(size, word_at(self.pointer, slot), message, waived))
        return abi.Symbol(str(size), slot, str(size.dtype))

    def sizes(self, buffer: Buffer) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
        """The shape and the strides, as the signature has them."""
        where = f"of argument {buffer.name}"
        strides = [self.size(size, f"Stride {axis} {where}") for axis, size in enumerate(buffer.strides)]
        shape = []
        for axis, size in enumerate(buffer.shape):
            waived = operators.equal(buffer.strides[axis], 0) if buffer.buffer_type else FALSE
            shape.append(self.size(size, f"The extent of axis {axis} {where}", waived))
        return tuple(shape), tuple(strides) or None


def _in_64_bits(size: PrimExpr) -> PrimExpr:
    def widen(node: PrimExpr, operands: list[PrimExpr]) -> PrimExpr:
        if type(node) is Cast and node.dtype.is_integer and node.value.dtype.is_integer:
            return operands[0]
        if isinstance(node, Binary) and node.a.dtype.is_integer:
            return rebuilt(node, operands)
        return node.astype(INT64) if node.dtype.is_integer else node

    return fold_expr(size, widen)


def _solve(size: Any, unknown: Var, value: PrimExpr) -> PrimExpr | None:
    """What `unknown` is if `size` is `value`, found by undoing one operation after another."""
    while size is not unknown:
        if type(size) is Cast:
            size = size.value
            continue
        if type(size) not in (Add, Sub, Mul) or all(unknown in each.variables for each in size.operands):
            return None
        on_left = unknown in size.a.variables
        inner, other = (size.a, _in_64_bits(size.b)) if on_left else (size.b, _in_64_bits(size.a))
        if type(size) is Sub:
            value = value + other if on_left else other - value
        else:
            value = value - other if type(size) is Add else value // other
        size = inner
    return value


def _solve_composites(slots: _Slots, values: dict[Var, PrimExpr]) -> list[tuple[PrimExpr, str]]:
    """Add to `values` the variables that only composite sizes determine, and give the checks to make."""
    checks, solved = [], True
    while solved:
        solved = False
        for composite in slots.composites:
            unknowns = list(composite.expected.variables - values.keys())
            if len(unknowns) == 1 and composite.waived is FALSE:
                value = _solve(composite.expected, unknowns[0], composite.actual)
                if value is not None:
                    values[unknowns[0]], solved = value.astype(unknowns[0].dtype), True
                    checks.append((unknowns[0] >= 0, composite.message))
    for expected, actual, message, waived in slots.composites:
        checks.append((operators.any_of(waived, _in_64_bits(expected).equal(actual)), message))
    return checks


def _refuse_unbound(variable: Var) -> TVMError:
    if variable.dtype is HANDLE:
        return TVMError(
            f"{variable.name} is used, but is neither an argument nor allocated. Add it to the arguments."
        )
    return TVMError(f"No argument determines the value of {variable.name}: add it to the arguments.")


def _sharing(func: PrimFunc, output: Buffer, position: int) -> tuple[int, ...]:
    """The positions of the other arguments that may be the same array as `output`."""
    allowed = {output.data, *func.attrs.get("in_place", {}).get(output.data, ())}
    anything = not func.attrs.get("tir.noalias", True)
    return tuple(
        other
        for other, parameter in enumerate(func.params)
        if other != position and parameter in func.buffer_map
        if anything or func.buffer_map[parameter].data in allowed
    )


def _unaliased(func: PrimFunc, unit: Unit, allocated: set[Var]) -> set[Var]:
    shared: set[Var] = set()
    for parameter, described in zip(func.params, unit.signature.parameters, strict=True):
        if isinstance(described, abi.ArrayParameter) and described.in_place:
            others = (func.params[position] for position in described.in_place)
            shared.update(func.buffer_map[each].data for each in (parameter, *others))
    return allocated | (unit.arrays.keys() - shared)


def bind_arguments(func: PrimFunc, unit: Unit, language: str) -> None:
    allocated, renamed = set[Var](), set[Var]()
    for stmt in statements(func.body):
        if type(stmt) is Allocate:
            allocated.add(stmt.buffer_var)
        elif type(stmt) is LetStmt and stmt.var.dtype is HANDLE:
            renamed |= stmt.value.variables  # Another pointer now reaches this memory.
    written = written_memory(func.body) | renamed

    slots = _Slots(len(func.params))
    for position, parameter in enumerate(func.params):
        slots.of.setdefault(parameter, position)
    values: dict[Var, PrimExpr] = {}
    described: list[abi.ArrayParameter | abi.ScalarParameter] = []
    for position, parameter in enumerate(func.params):
        buffer = func.buffer_map.get(parameter)
        if buffer is None:
            described.append(abi.ScalarParameter(parameter.name, str(parameter.dtype)))
            continue
        slots.of.setdefault(buffer.data, position)
        unit.arrays.setdefault(buffer.data, position)
        if isinstance(buffer.elem_offset, Var) and buffer.elem_offset not in set(func.params):
            values[buffer.elem_offset] = operators.const(0, buffer.elem_offset.dtype)
        elif not operators.is_const(buffer.elem_offset, 0):
            raise TVMError(
                f"The argument {buffer.name} cannot have the elem_offset {buffer.elem_offset}: it would "
                "reach outside the array. Pass a slice of the array instead."
            )
        is_output = buffer.data in written or parameter in written
        described.append(
            (abi.PointerParameter if func.attrs.get("takes_pointers") else abi.ArrayParameter)(
                buffer.name,
                str(buffer.dtype),
                *slots.sizes(buffer),
                written=is_output,
                alignment=max(buffer.data_alignment, buffer.dtype.scalar.bytes),
                in_place=_sharing(func, buffer, position) if is_output else (),
                broadcast=bool(buffer.buffer_type),
            )
        )
    unit.signature = abi.Signature(tuple(described), slots.count)
    unit.unaliased = _unaliased(func, unit, allocated) - renamed

    for variable, slot in slots.of.items():
        values[variable] = from_word(word_at(slots.pointer, slot), variable.dtype)
    checks = _solve_composites(slots, values)
    used = dict.fromkeys(free_variables(func.body))
    checked = frozenset().union(*(condition.variables for condition, _ in checks)) - {slots.pointer}
    for variable in (*sorted(checked, key=lambda each: each.name), *used):
        if variable not in values:
            raise _refuse_unbound(variable)

    parameters = (CONTEXT, *(variable for variable in values if variable in used))
    status = word_at(CONTEXT, abi.Context.STATUS)
    body = Function(
        unit.new_name("body"), Role.INNER, language, parameters, func.body, Facts.of(func), status
    )
    call: Stmt = call_function(body.name, parameters)
    for condition, message in reversed(checks):
        call = AssertStmt(condition, operators.const(message), call)
    call = with_bindings([each for each in values.items() if each[0] in used or each[0] in checked], call)
    entry = Function(
        unit.new_name("entry"), Role.ENTRY, language, (CONTEXT, slots.pointer), call, Facts(), status
    )
    unit.functions += [entry, body]
