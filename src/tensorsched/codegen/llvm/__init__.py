"""Host functions as the text of an LLVM module."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsched.codegen.llvm.functions import FunctionPrinter
from tensorsched.error import TVMError
from tensorsched.transform.machine.unit import Function, Unit


def _linked(source: str, imports: Iterable[str]) -> str:
    from llvmlite import binding

    from tensorsched.runtime.llvm import lock

    with lock, binding.create_context() as context, binding.parse_assembly(source, context) as module:
        for text in imports:
            try:
                module.link_in(binding.parse_assembly(text, context))
            except RuntimeError as error:
                raise TVMError(
                    f"The text given to the import_llvm pragma is not usable LLVM IR. {error}"
                ) from None
        # The runtime says which machine the code is for.
        return "\n".join(line for line in str(module).splitlines() if not line.startswith("target "))


def print_llvm(functions: list[Function], unit: Unit) -> str:
    declarations: dict[str, str] = {}
    definitions = [FunctionPrinter(declarations, unit).function(function) for function in functions]
    source = "\n\n".join([*definitions, "\n".join(declarations.values())]) + "\n"
    imports = unit.imports["pragma_import_llvm"]
    return _linked(source, imports) if imports else source
