"""Functions as C, CUDA or OpenCL source."""

from __future__ import annotations

import re

from tensorsched.codegen.c_family.assembly import print_instruction
from tensorsched.codegen.c_family.dialects import DIALECTS
from tensorsched.codegen.c_family.functions import FunctionPrinter
from tensorsched.codegen.names import Names, identifier
from tensorsched.transform.machine.unit import Function, Role, Unit


def _words(source: str) -> set[str]:
    return set(re.findall(r"\w+", source))


def print_c(functions: list[Function], unit: Unit) -> str:
    """One file for functions of one language."""
    dialect = DIALECTS[functions[0].language]
    taken = [*dialect.helpers, *unit.externals, *(identifier(function.name) for function in unit.functions)]
    printer = FunctionPrinter(dialect, Names(taken), unit)
    code = "\n\n".join(map(printer.function, functions))

    used, helpers = _words(code), list[str]()
    for word, text in reversed(list(dialect.helpers.items())):
        if word in used:
            helpers.insert(0, text)
            used |= _words(text)
    imports = list(unit.imports["pragma_import_c"])
    imported = _words(" ".join(imports))
    prototypes = "\n".join(text for name, text in printer.prototypes.items() if name not in imported)
    wrappers = [
        print_instruction(name, op.attrs["instruction"], dialect.types)
        for op, name in printer.instructions.items()
    ]
    return "\n\n".join(filter(None, [*helpers, *wrappers, *imports, prototypes, code])) + "\n"
