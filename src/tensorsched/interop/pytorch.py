"""`ts.torch_op`: a TE definition as a differentiable function of PyTorch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensorsched.compiler.arguments import key_of
from tensorsched.error import refusing
from tensorsched.interop.backward import backward_of
from tensorsched.interop.definition import Definition, define, name_of
from tensorsched.interop.once import Once
from tensorsched.interop.torch_operator import Operator, layouts_of, trace
from tensorsched.te.define import refusal
from tensorsched.te.tensor import Tensor

_NUMBER_OF_SYMBOL = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _fixed(value: Any) -> Any:
    """`torch.compile` makes a symbol of a number that changes. This has it compile for each value instead."""
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return (list if isinstance(value, list) else tuple)(map(_fixed, value))
    return _NUMBER_OF_SYMBOL[type(value)](value) if type(value) in _NUMBER_OF_SYMBOL else value


def torch_op(function: Callable[..., Any]) -> Any:
    """Make `function`, which maps TE placeholders to TE outputs, a differentiable PyTorch operator.

    Arguments that are not tensors reach it as constants. It is scheduled and built once for each set of
    constants, shapes, dtypes and device, and a call returns new tensors.

    Three attributes of the result take the arguments of a call. `.tensors` and `.backward_tensors` give the
    inputs and outputs that each pass would hand to `autoschedule` and `build`. `.operator` gives the
    registered operator and its arguments, as `torch.library.opcheck` takes them.
    """
    name_of(function)
    operators = Once[Operator]()

    def defined(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Definition:
        named = {name: _fixed(value) for name, value in keywords.items()}
        return define(function, _fixed(arguments), named, (torch.Tensor,), "PyTorch tensors")

    @torch.compiler.disable
    @refusing
    def add(key: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
        definition = defined(arguments, keywords)
        return operators.fill(key, lambda: Operator(definition, inputs))

    def find(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Operator, list[Any]]:
        inputs, parts = [], list[Any](keywords)
        for value in (*arguments, *keywords.values()):
            if isinstance(value, torch.Tensor):
                inputs.append(value)
                parts.append(value.ndim)
            else:
                parts.append(key_of(_fixed(value)))
        try:
            found = operators[tuple(parts)]
        except (KeyError, TypeError):  # `define` explains a constant that has no hash.
            found = None
        return found or add(tuple(parts), arguments, keywords, inputs), inputs

    # Dynamo cannot follow a registration. So it records this call whole, and the next stage runs it.
    @torch.compiler.allow_in_graph
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        found, inputs = find(arguments, keywords)
        return found.overload(*inputs) if found.is_single else found.call_for_tuple(*inputs)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return dispatch(*arguments, **keywords)  # `torch.compile(call)` traces this frame whatever its marks.

    call.__code__ = call.__code__.replace()  # Dynamo limits the compilations of each code object.

    def operator(*arguments: Any, **keywords: Any) -> tuple[Any, tuple[Any, ...]]:
        found, inputs = find(arguments, keywords)
        return found.overload, tuple(inputs)

    @refusing
    def tensors(*arguments: Any, **keywords: Any) -> list[Tensor]:
        found, inputs = find(arguments, keywords)
        return trace(found.definition, inputs).args

    @refusing
    def backward_tensors(*arguments: Any, **keywords: Any) -> list[Tensor]:
        found, inputs = find(arguments, keywords)
        graph, name = trace(found.definition, inputs), found.definition.name
        wanted = [n for n, each in enumerate(inputs) if each.requires_grad]
        given = [n for n, each in enumerate(graph.outputs) if each.dtype.is_float]
        if not wanted or not given:
            raise refusal(
                f"{name} has a backward pass only if an input requires grad and an output is float."
            )
        heads = [graph.output_layouts[n] for n in given]
        return backward_of(found.definition, wanted, given).trace([*layouts_of(inputs), *heads]).args

    functools.update_wrapper(call, function)
    vars(call).update(operator=operator, tensors=tensors, backward_tensors=backward_tensors)
    return call
