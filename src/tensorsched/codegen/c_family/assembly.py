"""A CUDA function around a PTX instruction."""

from __future__ import annotations

import string
import textwrap
from collections.abc import Mapping

from tensorsched.tir.assembly import Instruction
from tensorsched.tir.dtype import VOID, DataType

_WIDTH = 104


def _constraint(dtype: DataType) -> str:
    return "f" if dtype.is_float else {16: "h", 32: "r", 64: "l"}[dtype.bits]


def print_instruction(name: str, instruction: Instruction, types: Mapping[str, str]) -> str:
    result, operands = instruction.result, instruction.operands
    outputs = [] if result is VOID else [f'"={_constraint(result)}"(result)']
    inputs: list[str] = []
    fields = {"result": "%0"}
    for operand in sorted(operands, key=lambda each: not each.use):  # Outputs are numbered first.
        places = [f"{operand.name}[{offset}]" for offset in operand.offsets] or [operand.name]
        first = len(outputs) + len(inputs)
        fields[operand.name] = ", ".join(f"%{first + n}" for n in range(len(places)))
        side = outputs if operand.use else inputs
        side += [f'"{operand.use}{_constraint(operand.dtype)}"({place})' for place in places]
    text = string.Template(instruction.text).substitute(fields)
    lines = [f'"{line}"' for line in textwrap.wrap(text, _WIDTH, drop_whitespace=False) or [""]]
    for side in (outputs, inputs, ['"memory"']):
        lines += textwrap.wrap(f": {', '.join(side)}", _WIDTH, subsequent_indent="  ")
    statement = " ".join(lines) if sum(map(len, lines)) < _WIDTH - 16 else "\n    ".join(lines)
    body = f"  asm volatile({statement});"
    if result is not VOID:
        body = f"  {types[result]} result;\n{body}\n  return result;"
    parameters = ", ".join(f"{types[x.dtype]}{'*' * bool(x.offsets)} {x.name}" for x in operands)
    return f"static __device__ __forceinline__ {types[result]} {name}({parameters}) {{\n{body}\n}}"
