"""Identifiers for generated source: as close to the user's names as every language allows."""

from __future__ import annotations

import contextlib
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator

from tensorsched.tir.expr import Var
from tensorsched.transform.machine.library import MATHS

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch class co_await co_return co_yield
    compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    dynamic_cast else enum explicit export extern false for friend goto if inline mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile
    while xor xor_eq
    complex constant generic global imaginary kernel kernel_exec local pipe read_only read_write uniform
    vec_step write_only
"""
_BUILT_IN = """
    threadIdx blockIdx blockDim gridDim warpSize dim3 barrier get_group_id get_local_id enqueue_kernel
    mem_fence min max rint popcount clz main printf assert offsetof errno
    linux unix i386 stdin stdout stderr INFINITY NAN MAXFLOAT NULL EOF NDEBUG POCL
"""
_RESERVED = frozenset([*_KEYWORDS.split(), *_BUILT_IN.split(), *MATHS, *(name + "f" for name in MATHS)])
_RESERVED_PATTERNS = (
    r"(u?(char|short|int|long|longlong)|float|double|half|quad|bool)(\d+(x\d+)?)?",  # Scalars and vectors.
    r"\w+_t|(as|make)_[a-z]+\d*|v(load|store)\d+",  # Library types, and functions that printers call.
    r"atom(ic)?_[a-z]+|atomic[A-Z]\w*[A-Za-z]",
    r"[A-Z][A-Z0-9]+_[A-Z0-9_]*[A-Z0-9]|M_[A-Z0-9]\w*[A-Za-z0-9]",  # Macros.
    r"(cl|cles|ptx)_\w*[A-Za-z0-9]|cuda[A-Z]\w*[A-Za-z0-9]",
)


@functools.lru_cache(maxsize=1024)
def identifier(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[A-Za-z0-9]+", letters)) or "v"
    name = f"v{name}" if name[0].isdigit() else name
    reserved = name in _RESERVED or re.fullmatch("|".join(_RESERVED_PATTERNS), name)
    return f"{name}_" if reserved else name


class Names:
    """The variables in scope, each under a name of its own."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._names: dict[Var, str] = {}
        self._counts: dict[str, int] = {}
        self._undo: list[tuple[Var, str | None, str, str, int]] = []

    def __getitem__(self, variable: Var) -> str:
        return self._names[variable]

    def define(self, variable: Var) -> str:
        base = identifier(variable.name)
        count = first = self._counts.get(base, 0)
        while (name := identifier(f"{base}_{count}") if count else base) in self._taken:
            count += 1
        self._undo.append((variable, self._names.get(variable), name, base, first))
        self._counts[base], self._names[variable] = count + 1, name
        self._taken.add(name)
        return name

    @contextlib.contextmanager
    def hiding(self, variable: Var) -> Iterator[None]:
        """`variable` may be defined inside, under a name that stays taken. Afterwards it is as it was."""
        hidden = self._names.get(variable)
        yield
        if hidden is not None:
            self._names[variable] = hidden

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The names defined inside are free again afterwards."""
        depth = len(self._undo)
        yield
        while len(self._undo) > depth:
            variable, hidden, name, base, self._counts[base] = self._undo.pop()
            self._taken.remove(name)
            if hidden is not None:
                self._names[variable] = hidden
