"""What `build` returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tensorsched import abi, paths
from tensorsched.error import TVMError
from tensorsched.runtime import devices, timing
from tensorsched.runtime.function import Function, Origin, compile_function

if TYPE_CHECKING:
    from tensorsched.report import Report


class Module(functools.partial[None]):
    """Built functions. Calling the module calls the first, and `module[name]` gives any of them."""

    # Its base class hands a call's arguments straight to the first function's builtin, with no Python frame.

    _functions: list[Function]

    def __new__(cls, programs: Sequence[abi.Program | Function], origins: Sequence[Origin] = ()) -> Module:
        functions = [each if isinstance(each, Function) else compile_function(each) for each in programs]
        names = [function.program.name for function in functions]
        if not names or len(set(names)) < len(names):
            raise TVMError(f"A module needs one or more functions with different names, but has {names}.")
        module = super().__new__(cls, functions[0].call)
        module._functions = functions
        return module

    def __init__(self, programs: Sequence[abi.Program | Function], origins: Sequence[Origin] = ()) -> None:
        for function, origin in zip(self._functions, origins, strict=False):
            function.origin = origin
        first = self._functions[0]
        self.entry_name, self.entry_func = first.program.name, first.call
        self.type_key = first.program.host.language
        # The device code of each function, and then the modules given to `import_module`.
        self.imported_modules: list[Any] = [each.kernels for each in self._functions if each.kernels]

    def __get__(self, instance: object, owner: type | None = None) -> Module:
        return self  # As a class's attribute it is not a method, whatever its base would be.

    def __deepcopy__(self, memo: object) -> Module:
        return self  # Like any function, so that an object which holds one can be copied.

    def __reduce__(self) -> NoReturn:
        raise TVMError("A module cannot be pickled. Use export_library and load_module.")

    def __repr__(self) -> str:
        return f"Module({self.type_key}: {', '.join(each.program.name for each in self._functions)})"

    @property
    def programs(self) -> list[abi.Program]:
        return [function.program for function in self._functions]

    def _with_imports(self) -> list[Function]:
        imports = [module for module in self.imported_modules if isinstance(module, Module)]
        found = [*self._functions, *(each for module in imports for each in module._with_imports())]
        return list(dict.fromkeys(found))

    def _named(self, name: str, query_imports: bool = True) -> Function:
        functions = self._with_imports() if query_imports else self._functions
        for function in functions:
            if function.program.name == name:
                return function
        names = ", ".join(function.program.name for function in functions)
        raise TVMError(f"The module has no function {name!r}. It has: {names}.")

    def get_function(self, name: str, query_imports: bool = True) -> Callable[..., None]:
        return self._named(name, query_imports).call

    def __getitem__(self, name: str) -> Callable[..., None]:
        return self.get_function(name)

    def import_module(self, module: Module) -> None:
        """Make another module's functions part of this one, for `module[name]` and `export_library`."""
        if not isinstance(module, Module):
            raise TVMError(f"import_module takes a built module, not {type(module).__name__}.")
        if self._functions[0] in module._with_imports():
            raise TVMError("A module cannot import itself, directly or through another.")
        self.imported_modules.append(module)

    def get_source(self, fmt: str = "") -> str:
        """The host code: C, or optimised LLVM IR ("ll") or assembly ("asm"). See `imported_modules` too."""
        return "\n".join(function.get_source(fmt) for function in self._functions)

    def time_evaluator(
        self,
        func_name: str,
        dev: Any = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        ctx: Any = None,
    ) -> Callable[..., timing.BenchmarkResult]:
        """A function that warms up with one call, and then times `repeat` runs of `number` calls.

        A run that takes less than `min_repeat_ms` is made again with more calls. `ctx` is the older `dev`.
        """
        return timing.time_evaluator(
            self[func_name], devices.device(dev or ctx), number, repeat, min_repeat_ms
        )

    def report(
        self,
        *arguments: Any,
        sizes: Mapping[Any, Any] | None = None,
        name: str | None = None,
        run: bool = True,
    ) -> Report:
        """How fast a call is beside what the device can do, and what holds it back.

        It calls the first function, or the one called `name`, many times with `arguments`. Without any it
        makes random ones, with the symbolic sizes in `sizes`. With `run=False` nothing is called or timed.
        """
        return paths.load("report").report_on(self._named(name or self.entry_name), arguments, sizes, run)

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Write an object file ("o") that links into a loadable library, or a form of `get_source`."""
        from tensorsched.runtime import export

        path = Path(file_name)
        fmt = fmt or path.suffix.removeprefix(".")
        is_object = fmt in ("o", "obj")
        export.write(
            path, export.object_code(self._functions) if is_object else self.get_source(fmt).encode()
        )

    def export_library(
        self, file_name: str | os.PathLike[str], *, cc: str | None = None, options: Sequence[str] = ()
    ) -> None:
        """Write a shared library and, beside it, a C header. `cc` is the linker, and is given `options`."""
        from tensorsched.runtime import export

        export.write_library(self._with_imports(), Path(file_name), cc, options)


def load_module(path: str | os.PathLike[str]) -> Module:
    """Load a library that `export_library` wrote, one linked from saved object files, or such a file.

    A library is machine code: load only those that you would run.
    """
    from tensorsched.runtime import stored

    return Module(stored.load_functions(Path(path)))
