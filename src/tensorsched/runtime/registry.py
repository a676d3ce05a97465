"""Python functions that generated code calls by name, through `call_packed`."""

from __future__ import annotations

import functools
import numbers
import struct
from collections.abc import Callable
from typing import Any

from tensorsched import abi
from tensorsched.error import TVMError, call_user
from tensorsched.runtime.devices import Device
from tensorsched.runtime.native.words import Words
from tensorsched.runtime.ndarray import NDArray
from tensorsched.tir.dtype import INT64, DataType

_functions: dict[str, Callable[..., Any]] = {}


def register_func(func_name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """Register a function under a name, or under its own. It can be used as a decorator, bare or not."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name
    if not isinstance(func_name, str):
        raise TVMError(f"register_func takes a name or a function, not {func_name!r}.")
    if f is None:
        return functools.partial(register_func, func_name, override=override)
    if func_name in _functions and not override:
        raise TVMError(
            f"A function is already registered as {func_name!r}. Pass override=True to replace it."
        )
    _functions[func_name] = f
    return f


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    """The function registered as `name`."""
    if name not in _functions and not allow_missing:
        raise TVMError(f"No function is registered as {name!r}. Register one with ts.register_func.")
    return _functions.get(name)


def scalar_of(word: int, dtype: DataType) -> Any:
    if dtype.is_float:
        return struct.unpack("d", struct.pack("q", word))[0]
    return bool(word) if dtype.is_bool else dtype.wrap(word)


def call_packed(packed: abi.PackedCall, words: Words, device_type: int, device_id: int) -> int:
    """Rebuild the arguments from their words and call the function. Arrays are valid until it returns."""
    values: list[Any] = []
    for argument in packed.arguments:
        if argument.text is not None:
            values.append(argument.text)
        elif (rank := argument.rank) is None:
            values.append(scalar_of(words[0], DataType(argument.dtype)))
            words = words.at(1)
        else:
            shape, strides = words.at(1).read(rank), words.at(1 + rank).read(rank)
            place = Device(device_type, device_id)
            values.append(NDArray(words[0], shape, DataType(argument.dtype), place, None, strides))
            words = words.at(1 + 2 * rank)
    result = call_user(get_global_func(packed.name), *values)
    return INT64.wrap(int(result)) if isinstance(result, numbers.Integral) else 0
