"""The call that a report is about: its sizes, and its arrays, which are the user's or are made up."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsched import abi
from tensorsched.auto.tuning.samples import Variety, sample, view_of
from tensorsched.auto.versions import usual_sizes
from tensorsched.error import TVMError
from tensorsched.runtime import ndarray
from tensorsched.runtime.devices import Device
from tensorsched.runtime.dlpack import is_array
from tensorsched.runtime.function import Function
from tensorsched.te.reference import array_shape, bind_sizes
from tensorsched.te.reference.sampling import given_sizes, variables_of
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import Var

_VOLUME_ON_CPU, _VOLUME_ON_GPU = 2**18, 2**22  # Elements of an array whose size nobody has given.
_POSITIVE = Variety(signs=(1,), integers=100)  # So that no time goes to NaNs or denormals.


def _parameters(function: Function) -> list[Any]:
    """A buffer or a variable for each argument."""
    if function.origin:
        func = function.origin.func
        return [func.buffer_map.get(each, each) for each in func.params]
    described = function.program.signature.parameters
    variables = {n: Var(x.name, x.dtype) for n, x in enumerate(described) if type(x) is abi.ScalarParameter}

    def extent(size: int | abi.Symbol) -> Any:
        return size if isinstance(size, int) else variables.setdefault(size.slot, Var(size.name, size.dtype))

    return [
        decl_buffer(list(map(extent, x.shape)), x.dtype, x.name)
        if isinstance(x, abi.ArrayParameter)
        else variables[n]
        for n, x in enumerate(described)
    ]


class Call:
    """`sizes` has every variable's value. Those that nobody gave are `guessed`."""

    def __init__(self, function: Function, given: Sequence[Any], sizes: Mapping[Any, Any] | None) -> None:
        self.name, self.given, self.parameters = function.program.name, given, _parameters(function)
        self.buffers: list[Any] = [each for each in self.parameters if isinstance(each, Buffer)]
        self.device = Device(function.program.device_type)
        self.guessed: list[Var] = []
        self.views: dict[Any, Any] = {}
        if given and sizes:
            raise TVMError("report takes arguments or `sizes`, not both: the arrays have their sizes.")
        self.takes_pointers = abi.PointerParameter in map(type, function.program.signature.parameters)
        if not given and self.takes_pointers:
            raise TVMError(f"{self.name} takes pointers, whose sizes are unknown. Give report its arguments.")
        self.sizes = self._read() if given else self._chosen(sizes, function.origin is not None)
        for buffer in self.buffers:
            shape = self.views[buffer].shape if given else array_shape(buffer, self.sizes)
            for axis, stride in enumerate(buffer.strides):
                if isinstance(stride, Var):
                    step = self.views[buffer].strides[axis] if given else math.prod(shape[axis + 1 :])
                    self.sizes.setdefault(stride, 0 if shape[axis] == 1 else step)
            if isinstance(buffer.elem_offset, Var):
                self.sizes.setdefault(buffer.elem_offset, 0)

    def _read(self) -> dict[Var, Any]:
        if len(self.given) != len(self.parameters):
            names = ", ".join(each.name for each in self.parameters)
            raise TVMError(f"{self.name} takes {names}, but report was given {len(self.given)} arguments.")
        scalars = {}
        for parameter, value in zip(self.parameters, self.given, strict=True):
            if isinstance(parameter, Buffer) and is_array(value):
                self.views[parameter] = view_of(value)
            elif isinstance(parameter, Var) and isinstance(value, numbers.Real | np.bool_):
                scalars[parameter] = value
            elif parameter.dtype.kind != "handle":
                wanted = "an array" if isinstance(parameter, Buffer) else "a number"
                raise TVMError(f"{parameter.name} must be {wanted}, not {type(value).__name__}.")
        for buffer, view in self.views.items():
            if not self.takes_pointers and len(view.shape) < (rank := len(buffer.shape)):
                raise TVMError(
                    f"{buffer.name} has {rank} ax{'ie'[rank > 1]}s, but its array has {len(view.shape)}."
                )
        places = [view.device for view in self.views.values()]
        self.device = next((x for x in places if x.device_type == self.device.device_type), self.device)
        return bind_sizes(self.views, scalars)

    def _chosen(self, sizes: Mapping[Any, Any] | None, may_guess: bool) -> dict[Var, Any]:
        variables = variables_of(self.parameters)
        chosen = given_sizes(sizes, variables)
        volume = _VOLUME_ON_CPU if self.device.device_type == abi.CPU else _VOLUME_ON_GPU
        usual: dict[Var, Any] = usual_sizes([x.shape for x in self.buffers], volume) if may_guess else {}
        usual.update({each: 1.0 for each in variables if each.dtype.is_float})
        self.guessed = [each for each in variables if each not in chosen]
        if missing := [each.name for each in self.guessed if each not in usual]:
            raise TVMError(
                f"report cannot guess {', '.join(missing)}. Give it the arguments of {self.name}, or "
                f"sizes={{{missing[0]!r}: ...}}."
            )
        return {**usual, **chosen}

    @property
    def named_sizes(self) -> dict[str, Any]:
        """Those that the user knows: as arguments, or from shapes."""
        named = set(variables_of(self.parameters))
        return {variable.name: value for variable, value in self.sizes.items() if variable in named}

    @property
    def array_bytes(self) -> dict[Var, int]:
        shapes = {x: self.views[x].shape if self.given else array_shape(x, self.sizes) for x in self.buffers}
        return {
            x.data: math.prod(shape) * (self.views[x].dtype if self.given else x.dtype.scalar).bytes
            for x, shape in shapes.items()
        }

    def arguments(self) -> Sequence[Any]:
        def made(position: int, parameter: Any) -> Any:
            if isinstance(parameter, Var):
                return self.sizes[parameter]
            shape = array_shape(parameter, self.sizes)
            array = ndarray.empty(shape[: len(parameter.shape)], parameter.dtype, self.device)
            return array.copyfrom(sample(shape, parameter.dtype, _POSITIVE, position))

        return self.given or [made(*each) for each in enumerate(self.parameters)]
