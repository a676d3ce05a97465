"""`ts.torch_op`: a TE definition as a differentiable function of PyTorch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tensorsched.compiler.arguments import key_of
from tensorsched.error import refusal, refusing
from tensorsched.interop.backward import backward_of
from tensorsched.interop.definition import define, name_of
from tensorsched.interop.once import Once
from tensorsched.interop.torch_operator import Operator, layouts_of, trace
from tensorsched.te.tensor import Tensor

_NUMBER_OF_SYMBOL = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _fixed(value: Any) -> Any:
    """`torch.compile` makes a symbol of a number that changes. This has it compile for each value instead."""
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return (list if isinstance(value, list) else tuple)(map(_fixed, value))
    return _NUMBER_OF_SYMBOL[type(value)](value) if type(value) in _NUMBER_OF_SYMBOL else value


def _has_tangent(tensors: Sequence[Any]) -> bool:
    # The first test keeps a usual call from paying for the second.
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


class _Family:
    """The operators of one function: one for each set of constants and ranks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._name, self._operators = function, name_of(function), Once[Operator]()

        # Dynamo cannot follow a registration. So it records this call whole, and the next stage runs it.
        @torch.compiler.allow_in_graph
        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            found, inputs = self._find(arguments, keywords)
            if _has_tangent(inputs):  # PyTorch would silently take the derivative to be zero.
                raise refusal(f"{self._name} has no forward-mode derivative. Use torch.autograd.grad.")
            return found.overload(*inputs) if found.is_single else found.call_for_tuple(*inputs)

        self.dispatch = dispatch

    def __reduce__(self) -> tuple[Any, ...]:
        return _Family, (self._function,)  # Registrations and Dynamo's marks stay in their process.

    @torch.compiler.disable
    @refusing
    def _add(self, key: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], inputs: Any) -> Operator:
        named = {name: _fixed(value) for name, value in keywords.items()}
        definition = define(self._function, _fixed(arguments), named, (torch.Tensor,), "PyTorch tensors")
        return self._operators.fill(key, lambda: Operator(definition, inputs))

    def _find(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Operator, list[Any]]:
        inputs, parts = [], list[Any](keywords)
        for value in (*arguments, *keywords.values()):
            if isinstance(value, torch.Tensor):
                inputs.append(value)
                parts.append(value.ndim)
            else:
                parts.append(key_of(_fixed(value)))
        try:
            found = self._operators[tuple(parts)]
        except (KeyError, TypeError):  # `define` explains a constant that has no hash.
            found = None
        return found or self._add(tuple(parts), arguments, keywords, inputs), inputs

    def operator(self, /, *arguments: Any, **keywords: Any) -> tuple[Any, tuple[Any, ...]]:
        found, inputs = self._find(arguments, keywords)
        return found.overload, tuple(inputs)

    @refusing
    def tensors(self, /, *arguments: Any, **keywords: Any) -> list[Tensor]:
        found, inputs = self._find(arguments, keywords)
        return trace(found.definition, inputs).args

    @refusing
    def backward_tensors(self, /, *arguments: Any, **keywords: Any) -> list[Tensor]:
        found, inputs = self._find(arguments, keywords)
        graph = trace(found.definition, inputs)
        wanted = [n for n, each in enumerate(inputs) if each.requires_grad]
        given = [n for n, each in enumerate(graph.outputs) if each.dtype.is_float]
        if not wanted or not given:
            raise refusal(
                f"{self._name} has a backward pass only if an input requires grad and an output is float."
            )
        heads = [graph.output_layouts[n] for n in given]
        return backward_of(found.definition, wanted, given).trace([*layouts_of(inputs), *heads]).args


def torch_op(function: Callable[..., Any]) -> Any:
    """Make `function`, which maps TE placeholders to TE outputs, a differentiable PyTorch operator.

    Arguments that are not tensors reach it as constants. It is scheduled and built once for each set of
    constants, shapes, dtypes and device, and a call returns new tensors.

    Three attributes of the result take the arguments of a call. `.tensors` and `.backward_tensors` give the
    inputs and outputs that each pass would hand to `autoschedule` and `build`. `.operator` gives the
    registered operator and its arguments, as `torch.library.opcheck` takes them.
    """
    family = _Family(function)

    def call(*arguments: Any, **keywords: Any) -> Any:
        # `torch.compile(call)` traces this frame whatever its marks.
        return family.dispatch(*arguments, **keywords)

    call.__code__ = call.__code__.replace()  # Dynamo limits the compilations of each code object.
    functools.update_wrapper(call, function)
    vars(call).update(
        operator=family.operator, tensors=family.tensors, backward_tensors=family.backward_tensors
    )
    return call
