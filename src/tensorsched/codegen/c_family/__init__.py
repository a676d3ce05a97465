"""Functions as C, CUDA or OpenCL source."""

from __future__ import annotations

import re

from tensorsched.codegen.c_family.dialects import DIALECTS
from tensorsched.codegen.c_family.functions import FunctionPrinter
from tensorsched.codegen.names import Names, identifier
from tensorsched.transform.machine.unit import Function, Role, Unit


def print_c(functions: list[Function], unit: Unit) -> str:
    """One file for functions of one language."""
    dialect = DIALECTS[functions[0].language]
    taken = [*dialect.helpers, *unit.externals, *(identifier(function.name) for function in unit.functions)]
    printer = FunctionPrinter(dialect, Names(taken), unit)
    code = "\n\n".join(map(printer.function, functions))

    used, imports = set(re.findall(r"\w+", code)), list(unit.imports["pragma_import_c"])
    imported = set(re.findall(r"\w+", " ".join(imports)))
    helpers = [text for word, text in dialect.helpers.items() if word in used]
    prototypes = "\n".join(text for name, text in printer.prototypes.items() if name not in imported)
    return "\n\n".join(filter(None, [*helpers, *imports, prototypes, code])) + "\n"
