"""A user's function with its constants filled in, and the graph that it gives for arrays of some shapes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched import te
from tensorsched.auto import autoschedule
from tensorsched.compiler.arguments import constant_kind
from tensorsched.driver import build
from tensorsched.error import TVMError, refusal
from tensorsched.runtime import Module
from tensorsched.runtime.dlpack import is_array
from tensorsched.te.dataflow import copy_of
from tensorsched.te.define import unannotated
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.tensor import Tensor
from tensorsched.tir.dtype import DataType
from tensorsched.tir.operand import Operand

Layout = tuple[Sequence[Any], str]  # An array's shape and dtype.
GPU_ALIGNMENT = 16  # Bytes in a kernel's widest load.


class Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    is_single: bool  # Whether the function returns one tensor, and not a sequence.

    @property
    def args(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]

    @property
    def output_layouts(self) -> list[Layout]:
        outputs: list[Any] = self.outputs  # Their extents are constants if those of the inputs are.
        return [(tuple(map(int, each.shape)), str(each.dtype)) for each in outputs]


class Definition(NamedTuple):
    name: str
    input_names: Sequence[str]
    function: Callable[..., Any]  # Of one placeholder for each input.
    shaped_like: Sequence[int] = ()  # For each output, an input with its layout, if that is known beforehand.

    def trace(self, layouts: Iterable[Layout]) -> Graph:
        pairs = zip(self.input_names, layouts, strict=True)
        return self.apply([self._placeholder(name, *layout) for name, layout in pairs])

    def apply(self, inputs: Sequence[Tensor]) -> Graph:
        result = self.function(*inputs)
        is_single = not isinstance(result, tuple | list)
        values = [result] if is_single else list(result)
        if not values or not all(isinstance(value, Operand) for value in values):
            raise refusal(f"{self.name} must return a TE tensor or a tuple of them, but returns {result!r}.")
        graph = Graph(list(inputs), _as_outputs(values, self.name), is_single)
        self._require_array_outputs(graph)
        return graph

    def _require_array_outputs(self, graph: Graph) -> None:
        known = {variable for each in graph.inputs for size in each.shape for variable in size.variables}
        for output in graph.outputs:
            if not all(size.variables <= known and not size.reads for size in output.shape):
                raise refusal(
                    f"{self.name} returns {output.name} with the shape {output.shape}, which must be made of "
                    "constants and the sizes of its arguments."
                )
            if output.dtype.lanes > 1:
                raise refusal(
                    f"{self.name} returns {output.name} as {output.dtype}, which arrays lack. Make the lanes "
                    "an axis."
                )

    def _placeholder(self, name: str, shape: Sequence[Any], dtype: str) -> Tensor:
        try:
            DataType(dtype)
        except TVMError:
            raise refusal(f"The argument {name} of {self.name} is {dtype}, which kernels lack.") from None
        return te.placeholder(tuple(shape), dtype, name)

    def build(self, graph: Graph, target: str) -> Module:
        return build(autoschedule(graph.args, target), graph.args, target, name=self.name)

    def require_one_device(self, devices: Sequence[Any]) -> None:
        for name, device in zip(self.input_names, devices, strict=True):
            if device != devices[0]:
                raise refusal(
                    f"The arguments of {self.name} must be on one device, but {self.input_names[0]} is on "
                    f"{devices[0]} and {name} on {device}."
                )


def _as_outputs(values: Sequence[Any], owner: str) -> list[Tensor]:
    """A tensor for each value that a kernel can write, and that no other output shares."""
    outputs: list[Tensor] = []
    returned = {value for value in values if isinstance(value, Tensor)}
    for value in values:
        if not isinstance(value, Tensor):  # Arithmetic on tensors of rank 0 gives an expression.
            value = te.compute((), lambda value=value: value, owner)
        elif isinstance(value.op, PlaceholderOp) or value in outputs or set(value.op.outputs) - returned:
            value = copy_of(value, f"{value.name}.out")
        outputs.append(value)
    return outputs


def name_of(function: Any) -> str:
    """An identifier for kernels and messages, also for a lambda or a `functools.partial`."""
    if not callable(function):
        raise refusal(f"An operator is made from a function of TE tensors, and {function!r} is not one.")
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "".join(letter for letter in name if letter.isalnum() or letter == "_")


def _argument_names(function: Callable[..., Any], count: int, keywords: Iterable[str]) -> list[str]:
    """A name for each of `count` positional arguments, and then for each keyword."""
    signature = inspect.signature(unannotated(function))
    try:
        bound = signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{name_of(function)}(): {error}") from None
    names = {}
    for name, taken in bound.arguments.items():
        if isinstance(taken, tuple):
            names.update({position: f"{name}[{n}]" for n, position in enumerate(taken)})
        elif isinstance(taken, int):
            names[taken] = name
    return [*(names[position] for position in range(count)), *keywords]


def _constant(value: Any, name: str, owner: str, expected: str) -> Any:
    """A copy of `value` that the caller cannot change between one shape's trace and the next."""
    if is_array(value):
        kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
        raise refusal(f"The argument {name} of {owner} holds a {kind}. Pass {expected}, one to an argument.")
    if type(value) in (tuple, list):
        return type(value)(_constant(item, name, owner, expected) for item in value)
    return constant_kind(name, value).value


def define(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    kinds: tuple[type, ...],
    expected: str,
) -> Definition:
    """`function` as a function of those arguments that are of `kinds`, which `expected` puts in words."""
    owner, count, keys = name_of(function), len(arguments), list(keywords)
    names, values = _argument_names(function, count, keys), [*arguments, *keywords.values()]
    places = [place for place, value in enumerate(values) if isinstance(value, kinds)]
    constants = [
        None if place in places else _constant(value, names[place], owner, expected)
        for place, value in enumerate(values)
    ]
    if not places and any(isinstance(value, Tensor) for value in values):
        raise refusal(
            f"{owner} takes {expected}, but is given TE tensors. To use it inside another definition, call "
            "its __wrapped__."
        )
    if not places:
        raise refusal(f"{owner} is given no array, so it has no device to run on. Pass {expected}.")

    def with_constants(*placeholders: Tensor) -> Any:
        filled = list(constants)
        for place, placeholder in zip(places, placeholders, strict=True):
            filled[place] = placeholder
        return function(*filled[:count], **dict(zip(keys, filled[count:], strict=True)))

    return Definition(owner, [names[place] for place in places], with_constants)
