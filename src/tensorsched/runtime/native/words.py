"""The vocabulary of the runtime's native code: Python in which every value is a signed 64-bit word.

`Words` and `Record` are addresses that know what they point to. They work in ordinary Python as well, which
is how tables are written for native code and its reports are read.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

# A field annotated with one of these is narrower than a word.
Int32 = int
UInt16 = int
UInt8 = int
_NARROW: dict[str, Any] = {"Int32": ctypes.c_int32, "UInt16": ctypes.c_uint16, "UInt8": ctypes.c_uint8}


class Words(int):
    """The address of consecutive words."""

    SIZE: ClassVar[int] = 8

    def __getitem__(self, index: int) -> int:
        return ctypes.c_int64.from_address(self + 8 * index).value

    def __setitem__(self, index: int, value: int) -> None:
        ctypes.c_int64.from_address(self + 8 * index).value = value

    def at(self, index: int) -> Self:
        """The element `index` places on."""
        return type(self)(self + index * self.SIZE)

    def read(self, count: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * count).from_address(self)) if count else ()

    @classmethod
    def allocate(cls, count: int = 1) -> Self:
        """Zeroed elements, which last as long as the result. Native code has them on its stack, unset."""
        memory = (ctypes.c_int64 * (count * cls.SIZE // 8 + 1))()
        address = cls(ctypes.addressof(memory))
        vars(address)["memory"] = memory
        return address

    @classmethod
    def static(cls, count: int = 1) -> Self:
        """Zeroed elements in the native code's own data, for a module-level name."""
        address = cls(0)
        vars(address)["static_bytes"] = count * cls.SIZE
        return address


def words_of(values: Sequence[int]) -> Words:
    words = Words.allocate(len(values))
    vars(words)["memory"][: len(values)] = values
    return words


class Field(NamedTuple):
    offset: int
    storage: Any  # A ctypes integer.
    kind: type[int]

    def __get__(self, record: int | None, owner: type) -> Any:
        return self if record is None else self.kind(self.storage.from_address(record + self.offset).value)

    def __set__(self, record: int, value: int) -> None:
        self.storage.from_address(record + self.offset).value = value


class Record(Words):
    """The address of a struct, whose annotated fields are laid out as C would, after those of its base."""

    SIZE = 0

    def __init_subclass__(cls) -> None:
        offset = cls.SIZE
        for name, annotation in cls.__annotations__.items():
            storage = _NARROW.get(annotation, ctypes.c_int64)
            offset += -offset % ctypes.sizeof(storage)
            setattr(cls, name, Field(offset, storage, vars(sys.modules[cls.__module__]).get(annotation, int)))
            offset += ctypes.sizeof(storage)
        cls.SIZE = offset + -offset % 8

    def fill(self, **fields: int) -> Self:
        for name, value in fields.items():
            setattr(self, name, value)
        return self

    @classmethod
    def of(cls, rows: Sequence[dict[str, int]]) -> Self:
        """A table of records. It keeps alive whatever allocations its fields point to."""
        table = cls.allocate(len(rows))
        vars(table)["rows"] = rows
        for index, row in enumerate(rows):
            table.at(index).fill(**row)
        return table

    @classmethod
    def new(cls, **fields: int) -> Self:
        return cls.of([fields])


class Intrinsic(NamedTuple):
    """An operation that `translate` knows, and that only native code can perform."""

    name: str


def _intrinsic(name: str) -> Any:
    return Intrinsic(name)


# `c.free(address)` calls a function of the C library, Python or the CUDA driver. Text is a C string.
c = _intrinsic("c")
invoke = _intrinsic("invoke")  # invoke(function's address, *arguments)
address_of = _intrinsic("address_of")  # Of a field, an element or another native function.
int32 = _intrinsic("int32")  # int32(word): the value of a C function that returns `int`.
narrow_float = _intrinsic("narrow_float")  # From the bits of a float64 to those of the nearest float32.
pause = _intrinsic("pause")  # Tells the core that this is a spin loop.
# The first argument of these is a field or an element. They are sequentially consistent.
atomic_load = _intrinsic("atomic_load")
atomic_add = _intrinsic("atomic_add")  # atomic_add(place, amount) -> the old value
exchange = _intrinsic("exchange")  # exchange(place, value) -> the old value
replace = _intrinsic("replace")  # replace(place, expected, value) -> whether it held `expected`
