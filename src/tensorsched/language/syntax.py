"""What Python's own syntax and builtins mean in a kernel. The compiler and the interpreter share it."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from tensorsched.language import dtypes, math
from tensorsched.language.arithmetic import cast, logical_and, logical_or, where
from tensorsched.language.constants import constexpr_function, unwrapped
from tensorsched.language.core import constant, described, is_number, kept_if_costly, tensor, to_tensor


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, ...]:
    return unwrapped((*((0, first) if second is None else (first, second)), 1 if step is None else step))


class static_range:
    """A loop that is unrolled as it is compiled, so that its variable is a constant."""

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        self.values = builtins.range(*map(operator.index, _bounds(arg1, arg2, step)))

    def __iter__(self) -> Iterator[int]:
        return iter(self.values)


class range:
    """A loop that runs in the kernel.

    `num_stages` is the depth of its pipeline, and other options are hints.
    """

    def __init__(
        self, arg1: Any, arg2: Any = None, step: Any = None, num_stages: Any = None, **hints: Any
    ) -> None:
        bounds = list(map(to_tensor, _bounds(arg1, arg2, step)))
        for each in bounds:
            if not each.dtype.is_int() or each.numel > 1:
                raise TypeError(f"The bounds of a loop are single integers, but one is {described(each)}.")
        self.stages = unwrapped(num_stages)
        self.dtype = functools.reduce(dtypes.common_dtype, (each.dtype for each in bounds))
        self.start, self.end, self.step = (cast(each.item(), self.dtype) for each in bounds)

    def count(self) -> Any:
        """How many times it runs. A step of 0 gives none."""
        start, end, step = (cast(each, dtypes.int64) for each in (self.start, self.end, self.step))
        return math.maximum(where(step < 0, start - end, end - start) + abs(step) - 1, 0) // abs(step)

    def unrolled(self) -> static_range:
        return static_range(self.start, self.end, self.step)

    def __iter__(self) -> Iterator[Any]:
        start, step = int(self.start), int(self.step)
        return (constant(start + number * step, self.dtype) for number in builtins.range(int(self.count())))


@constexpr_function
def condition(arg1: Any, disable_licm: bool = False) -> Any:
    """The test of a `while`, with a hint."""
    return arg1


def assigned(value: Any) -> Any:
    """A variable that is not annotated as a constexpr holds a tensor, even if it is given a number."""
    value = unwrapped(value)
    if isinstance(value, tensor):
        return kept_if_costly(value)
    return to_tensor(value) if is_number(value) else value


def attribute(owner: Any, name: str) -> Any:
    """Constants are plain Python values, where Triton keeps them in a `constexpr` that has a `value`."""
    if name == "to" and is_number(unwrapped(owner)):
        owner = to_tensor(unwrapped(owner))
    return owner if name == "value" and not hasattr(owner, name) else getattr(owner, name)


def connected(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`. Constants cut it short, and tensors are combined element by element."""
    tensors = []
    for operand in operands:
        value = unwrapped(operand())
        if isinstance(value, tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return functools.reduce(logical_and if is_and else logical_or, tensors) if tensors else value


def negated(value: Any) -> Any:
    if isinstance(value, tuple | list):
        raise TypeError("`not` takes a number or a tensor, not a tuple. Compare its len with 0.")
    return ~cast(value, dtypes.int1) if isinstance(value, tensor) else not value


def _on_either(on_constants: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def function(*values: Any, **options: Any) -> Any:
        if not any(isinstance(each, tensor) for each in values):
            return on_constants(*unwrapped(values))
        return functools.reduce(functools.partial(on_tensors, **options), values)

    return function


REPLACED = {"range": range, "min": _on_either(min, math.minimum), "max": _on_either(max, math.maximum)}
tensor.__abs__ = math.abs  # type: ignore[attr-defined]
