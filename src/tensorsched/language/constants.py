"""Values that are known when a kernel is compiled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any


class constexpr:
    """As an annotation, it makes a name a constant. Around a global, it lets kernels read it."""

    def __init__(self, value: Any) -> None:
        self.value = unwrapped(value)

    def __class_getitem__(cls, item: Any) -> type[constexpr]:
        return cls

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value, name)

    def __hash__(self) -> int:
        return hash(self.value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.value(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"


def unwrapped(value: Any) -> Any:
    """`value` without any `constexpr` around it or its items."""
    if type(value) in (tuple, list):
        return type(value)(map(unwrapped, value))
    return value.value if isinstance(value, constexpr) else value


def _forwarded(function: Callable[..., Any], step: int = 1) -> Callable[..., Any]:
    return lambda *operands: function(*unwrapped(operands)[::step])


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(constexpr, f"__{_name}__", _forwarded(getattr(operator, f"__{_name}__")))
    setattr(constexpr, f"__r{_name}__", _forwarded(getattr(operator, f"__{_name}__"), -1))
for _name in "lt le gt ge eq ne neg pos invert index getitem".split():  # noqa: SIM905
    setattr(constexpr, f"__{_name}__", _forwarded(getattr(operator, f"__{_name}__")))
for _function in (bool, int, float, iter, len):
    setattr(constexpr, f"__{_function.__name__}__", _forwarded(_function))


def constexpr_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call a Python function of constants, which runs as they are compiled."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*unwrapped(arguments), **{name: unwrapped(each) for name, each in keywords.items()})

    vars(call)["is_for_kernels"] = True
    return call


@constexpr_function
def cdiv(x: Any, div: Any) -> Any:
    """`x / div` rounded up, for positive numbers."""
    return (x + div - 1) // div


@constexpr_function
def next_power_of_2(n: Any) -> int:
    """The least power of two that is not less than `n`."""
    return 1 << (operator.index(n) - 1).bit_length() if n > 0 else 0
