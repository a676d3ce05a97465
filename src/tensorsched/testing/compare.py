"""Comparing what a schedule computes with what its definition means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tensorsched
from tensorsched import abi
from tensorsched.error import TVMError, user_facing
from tensorsched.runtime import ndarray
from tensorsched.runtime.devices import Device, device
from tensorsched.runtime.ndarray import as_bits
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.reference import Result, evaluate
from tensorsched.te.reference.elements import Array, converted, from_stored, to_stored
from tensorsched.te.tensor import Tensor
from tensorsched.testing.samples import choose_sizes, random_case
from tensorsched.tir.expr import Var

_JUNK = 77
_GUARD_BYTES = 1024
_GUARD = 0xFF  # As a float of any width, a NaN.


def _is_input(arg: Any) -> bool:
    if not isinstance(arg, Tensor | Var):
        raise TVMError(f"Each of the arguments must be a tensor or a te.var, but one is {arg!r}.")
    return isinstance(arg, Var) or isinstance(arg.op, PlaceholderOp)


def _bind(args: Sequence[Any], inputs: Sequence[Any]) -> tuple[dict[Tensor, Array], dict[Var, Any]]:
    wanted = list(filter(_is_input, args))
    if len(inputs) != len(wanted):
        names = ", ".join(arg.name for arg in wanted)
        raise TVMError(f"Expected {len(wanted)} inputs ({names}), but got {len(inputs)}.")
    arrays, scalars = {}, {}
    for arg, value in zip(wanted, inputs, strict=True):
        if isinstance(arg, Var):
            scalars[arg] = value
        else:
            array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
            arrays[arg] = as_bits(array)
    return arrays, scalars


@user_facing
def reference(args: Sequence[Any], *inputs: Any) -> list[Array]:
    """The computed tensors among `args`, worked out in NumPy with no schedule and no compiler.

    `args` is as for `build`. `inputs` are the arrays for its placeholders and the numbers for its variables.
    """
    outputs = [arg for arg in args if not _is_input(arg)]
    return [result.data for result in evaluate(outputs, *_bind(args, inputs))]


def check(
    s: Any,
    args: Sequence[Any],
    target: Any = "llvm",
    inputs: Sequence[Any] | None = None,
    sizes: Mapping[Any, Any] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> Any:
    """Build the schedule `s`, run it, and assert that it agrees with `reference`. Returns the module.

    Without `inputs`, they are random; `sizes` gives values to variables, by name or by Var. Each element may
    differ by what rounding can explain, which is nothing for integer arithmetic, unless `rtol` or `atol` is
    given for the floats instead. Inputs, and the memory on either side of each array, must stay as they were.
    """
    __tracebackhide__ = True
    module = tensorsched.build(s, args, target)
    outputs = [arg for arg in args if not _is_input(arg)]
    arrays, scalars = ({}, {}) if inputs is None else _bind(args, inputs)
    scalars = choose_sizes(args, arrays, scalars, sizes or {})
    if inputs is None:
        arrays, expected = random_case(args, outputs, scalars, np.random.default_rng(seed))
    else:
        expected = evaluate(outputs, arrays, scalars, tracks_slack=True)
    results, place = dict(zip(outputs, expected, strict=True)), device(target)
    starts = arrays | {tensor: _junk(tensor, result.data) for tensor, result in results.items()}
    guarded = {tensor: _Guarded(tensor, start, place) for tensor, start in starts.items()}
    module(*(scalars[arg] if isinstance(arg, Var) else guarded[arg].array for arg in args))
    place.sync()
    for tensor, each in guarded.items():
        contents = each.contents()
        if tensor in results:
            _compare(tensor, contents, results[tensor], rtol, atol)
        elif contents.tobytes() != arrays[tensor].tobytes():
            raise AssertionError(f"The kernel wrote to its input {tensor.name}.")
    return module


class _Guarded:
    """An array on a device, between two zones in which a stray write shows."""

    def __init__(self, tensor: Tensor, start: Array, place: Device) -> None:
        self.name, self.start = tensor.name, start
        front = 0 if place.device_type == abi.OPENCL else _GUARD_BYTES  # OpenCL has handles, not addresses.
        self.inside = slice(front, front + start.nbytes)
        memory = np.full(self.inside.stop + _GUARD_BYTES, _GUARD, "uint8")
        memory[self.inside] = np.frombuffer(start.tobytes(), "uint8")
        self.memory = ndarray.array(memory, place)
        address, shape = self.memory.address + front, start.shape[: tensor.ndim]
        self.array = ndarray.NDArray(address, shape, tensor.dtype, place, self.memory)

    def contents(self) -> Array:
        memory = self.memory.numpy()
        if (np.delete(memory, self.inside) != _GUARD).any():
            raise AssertionError(f"The kernel wrote outside {self.name}.")
        return memory[self.inside].view(self.start.dtype).reshape(self.start.shape)


def _junk(tensor: Tensor, expected: Array) -> Array:
    """Contents for an output that are wrong at every element, so that one never written shows."""
    if not tensor.dtype.is_float:
        return np.asarray(~expected)
    junk = np.where(np.isnan(from_stored(expected, tensor.dtype)), _JUNK, np.nan)
    return to_stored(converted(junk, tensor.dtype), tensor.dtype)


def _compare(tensor: Tensor, stored: Array, result: Result, rtol: float | None, atol: float | None) -> None:
    got, want = (np.asarray(from_stored(array, tensor.dtype)) for array in (stored, result.data))
    with np.errstate(all="ignore"):
        allowed = np.zeros(want.shape) if result.slack is None else result.slack
        if tensor.dtype.is_float and (rtol is not None or atol is not None):
            allowed = (atol or 0) + (rtol or 0) * np.abs(want, dtype="float64")
        is_near = (
            np.isfinite(want) & (allowed > 0) & (np.abs(np.subtract(got, want, dtype="float64")) <= allowed)
        )
        is_wrong = ~((got == want) | (np.isnan(got) & np.isnan(want)) | is_near)
    if is_wrong.any():
        index = np.unravel_index(np.argmax(is_wrong), want.shape)
        margin = f" give or take {allowed[index]:.2g}" if allowed[index] > 0 else ""
        raise AssertionError(
            f"{tensor.name}[{', '.join(map(str, index))}] is {got[index]!s}, but its definition gives "
            f"{want[index]!s}{margin}. {is_wrong.sum()} of its {want.size} elements are wrong."
        )
