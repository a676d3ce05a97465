"""The record of a schedule's steps, and the Python that replays them."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple

from tensorsched.error import TVMError, located, user_facing, user_span
from tensorsched.te.contraction import GemmBlock
from tensorsched.te.operation import Operation
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar
from tensorsched.tir.dtype import INT32
from tensorsched.tir.expr import Call, Cast, Immediate, PrimExpr, StringImm, Var
from tensorsched.tir.reducer import as_tuple


class Step(NamedTuple):
    receiver: Any  # A stage, or the schedule.
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any
    ops: dict[Any, Any]  # The operation that each stage involved had before the step.


def _snapshot(value: Any) -> Any:
    """The user may go on to change a list."""
    return tuple(value) if isinstance(value, list) else value


def primitive[Receiver, **Parameters, Result](
    method: Callable[Concatenate[Receiver, Parameters], Result],
) -> Callable[Concatenate[Receiver, Parameters], Result]:
    """Record each successful call that a user makes. The calls that it makes in turn are its own business."""
    checked = user_facing(method)

    @functools.wraps(method)
    def recorded(receiver: Any, /, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        schedule = getattr(receiver, "schedule", receiver)
        if schedule.in_step:
            return method(receiver, *arguments, **keywords)
        involved = [schedule.find(value) for value in (receiver, *arguments, *keywords.values())]
        ops = {stage: stage.op for stage in involved if stage is not None}
        schedule.in_step = True
        try:
            result = checked(receiver, *arguments, **keywords)
        except Exception as error:
            line = located("", user_span())
            if type(error) is TVMError and not str(error).endswith(line):
                error.args = (f"{error}{line}",)  # What converts an argument knows of no schedule.
            # Leave out this frame too.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            schedule.in_step = False
        if receiver is not schedule:
            receiver.spans[method.__name__] = user_span()
        named = {name: _snapshot(value) for name, value in keywords.items()}
        schedule.steps.append(
            Step(receiver, method.__name__, tuple(map(_snapshot, arguments)), named, _snapshot(result), ops)
        )
        return result

    return recorded


class Script:
    """The text of a replay. `given` holds, by name, the objects that it expects to find."""

    def __init__(self, schedule: Any) -> None:
        self.schedule = schedule
        self.names: dict[Any, str] = {schedule: "s"}
        self.taken = {"s", "te", "tir"}
        self.given: dict[str, Any] = {}
        outputs = [self._given(op.output(0), op.name) + ".op" for op in schedule.outputs]
        self.lines = [
            f"s = te.create_schedule({outputs[0] if len(outputs) == 1 else '[' + ', '.join(outputs) + ']'})"
        ]
        self.lookups: list[str] = []  # These go first, while the names of stages are still the user's.
        pending = [schedule]
        while pending:
            self.schedule = pending.pop(0)
            pending += [version for _, version in self.schedule.versions]
            for step in self.schedule.steps:
                self._write(step)

    def __str__(self) -> str:
        lines = [self.lines[0], *self.lookups, *self.lines[1:]]
        modules = "te, tir" if any("tir." in line for line in lines) else "te"
        return "\n".join(
            [f"from tensorsched import {modules}", "", f"# Needs {', '.join(self.given)}.", *lines, ""]
        )

    def _name(self, value: Any, hint: str) -> str:
        base = re.sub(r"\W", "_", hint, flags=re.ASCII) or "value"
        name = base = f"_{base}" if base[0].isdigit() or keyword.iskeyword(base) else base
        count = 1
        while name in self.taken:
            name, count = f"{base}_{count}", count + 1
        self.taken.add(name)
        self.names[value] = name
        return name

    def _given(self, value: Any, hint: str) -> str:
        self.given[self._name(value, hint)] = value
        return self.names[value]

    def _write(self, step: Step) -> None:
        if step.method == "transform_layout":
            arguments = [self._layout(step)]
        else:
            arguments = [self._value(value, step) for value in step.arguments]
            arguments += [f"{name}={self._value(value, step)}" for name, value in step.keywords.items()]
        call = f"{self._value(step.receiver, step)}.{step.method}({', '.join(arguments)})"
        results = as_tuple(step.result) if step.result is not None else ()
        names = [self._name(each, str(each) if isinstance(each, IterVar) else each.name) for each in results]
        self._assign(names, isinstance(step.result, list | tuple), call)

    def _assign(self, names: list[str], unpacks: bool, value: str) -> None:
        targets = f"({names[0]},)" if unpacks and len(names) == 1 else ", ".join(names)
        self.lines.append(f"{targets} = {value}" if names else value)

    def _value(self, value: Any, step: Step) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._value(item, step) for item in value)}]"
        if isinstance(value, PrimExpr):
            return self._expression(value, step)
        if value is None or isinstance(value, str | int | float) or hasattr(value, "item"):
            return repr(value.item() if hasattr(value, "item") else value)
        if isinstance(value, GemmBlock):
            return repr(value)
        if value in self.names:
            return self.names[value]
        if isinstance(value, IterVar):
            return self._axis(value, step)
        if isinstance(value, Operation):
            return self._value(value.output(0), step) + ".op"
        if isinstance(value, Tensor):
            return self._tensor(value)
        if self.schedule.find(value) is value:
            return f"{self.names[self.schedule]}[{self._tensor(value.origin_op.output(0))}]"
        return self._given(value, value.name)

    def _tensor(self, tensor: Tensor) -> str:
        origin = self.schedule.stage_of(tensor).origin_op
        tensor = origin.output(tensor.value_index)
        first = next((each for each in origin.outputs if each in self.names), origin.output(0))
        if first not in self.names:
            namesakes = [op for op in self.schedule.user_ops if op.name == origin.name]
            number = f", {namesakes.index(origin)}" if len(namesakes) > 1 else ""
            self.lookups.append(f"{self._name(first, origin.name)} = s.tensor({origin.name!r}{number})")
        return self.names.get(tensor) or f"{self.names[first]}.op.output({tensor.value_index})"

    def _axis(self, axis: IterVar, step: Step) -> str:
        if axis.thread_tag:
            renamed = "" if str(axis) == axis.thread_tag else f", name={str(axis)!r}"
            self._assign(
                [self._name(axis, str(axis))], False, f"te.thread_axis({axis.thread_tag!r}{renamed})"
            )
            return self.names[axis]
        return self._variable(axis.var, step)

    def _variable(self, variable: Var, step: Step) -> str:
        """The axis that has this variable, or else the size that it is."""
        known = [name for value, name in self.names.items() if getattr(value, "var", value) is variable]
        if known:
            return known[0]
        for stage, op in step.ops.items():
            for field in ("axis", "reduce_axis", "scan_axis"):
                axes = as_tuple(getattr(op, field, ()))
                if any(axis.var is variable for axis in axes):
                    source = f"{self._value(stage, step)}.op.{field}"
                    self._assign([self._name(axis, str(axis)) for axis in axes], field != "scan_axis", source)
                    return self._variable(variable, step)
        for later in self.schedule.steps:
            for value in (*later.arguments, *later.keywords.values()):
                if isinstance(value, IterVar) and value.thread_tag and value.var is variable:
                    return self._axis(value, step)
        for op in self.schedule.user_ops:
            for position, extent in enumerate(op.output(0).shape):
                if extent is variable:
                    source = f"{self._tensor(op.output(0))}.shape[{position}]"
                    self._assign([self._name(variable, variable.name)], False, source)
                    return self.names[variable]
        return self._given(variable, variable.name)

    def _expression(self, node: PrimExpr, step: Step) -> str:
        if isinstance(node, Var):
            return self._variable(node, step)
        if isinstance(node, Immediate):
            plain = node.dtype is INT32 or type(node) is StringImm
            return repr(node.value) if plain else f"tir.const({node.value!r}, {node.dtype!r})"
        operands = ", ".join(self._expression(operand, step) for operand in node.operands)
        if type(node) is Call:
            return f"tir.Call({node.dtype!r}, {node.op.name!r}, [{operands}])"
        return f"tir.{type(node).__name__}({repr(node.dtype) + ', ' if type(node) is Cast else ''}{operands})"

    def _layout(self, step: Step) -> str:
        tensor = step.ops[step.receiver].output(0)
        indices = []
        for digits in step.receiver.layout.axes:
            text = ""
            for axis, unit, radix in digits:
                digit = f"i{axis}" + (f" // {unit}" if unit > 1 else "") + (f" % {radix}" if radix else "")
                text = (
                    f"({text}) * {radix or -(-int(tensor.shape[axis]) // unit)} + {digit}" if text else digit
                )
            indices.append(text or "0")
        return f"lambda {', '.join(f'i{axis}' for axis in range(tensor.ndim))}: [{', '.join(indices)}]"
