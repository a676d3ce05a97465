"""Assertions, printing, and hints."""

from __future__ import annotations

from typing import Any

from tensorsched.error import located
from tensorsched.language.arithmetic import cast
from tensorsched.language.core import builtin, current, is_number, tensor, to_tensor
from tensorsched.language.dtypes import float64, get_int_dtype, int1, int64, uint64
from tensorsched.tir.blocks import Map, indices_of
from tensorsched.tir.calls import storage_sync
from tensorsched.tir.dtype import VOID
from tensorsched.tir.expr import Call, StringImm
from tensorsched.tir.stmt import NOTHING, AssertStmt, Evaluate


class StaticAssertion(AssertionError):
    """What `static_assert` raises. The compiler reports it at the user's line."""


@builtin
def static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise StaticAssertion(msg or "This static assertion does not hold.")


@builtin
def static_print(
    *values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False
) -> None:
    print(*values, sep=sep, end=end, file=file, flush=flush)


@builtin
def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Checked under `debug=True` and in the interpreter. The call then raises."""
    builder = current()
    if builder.debug:
        holds = cast(cond, int1) if mask is None else cast(cond, int1) | ~cast(mask, int1)
        message = located(f"An assertion failed{f': {msg}' if msg else '.'}", builder.span)
        builder.emit(Map(holds.shape, AssertStmt(holds.expr, StringImm(message), NOTHING)))


def _printable(x: Any, as_bits: bool) -> tuple[str, Any]:
    bits = x.dtype.primitive_bitwidth
    if as_bits or x.dtype.is_ptr():
        return f"0x%0{max(bits // 4, 1)}llx", cast(cast(x, get_int_dtype(bits, False), bitcast=True), uint64)
    if x.dtype.is_floating():
        return "%f", cast(x, float64)
    return ("%lld", cast(x, int64)) if x.dtype.is_int_signed() else ("%llu", cast(x, uint64))


@builtin
def device_print(prefix: Any = "", *args: Any, hex: bool = False) -> None:
    """Print a line for each element of each argument, with its program and its index."""
    if isinstance(prefix, tensor) or is_number(prefix):
        prefix, args = "", (prefix, *args)
    builder, heading = current(), "pid (%lld, %lld, %lld)"
    program = [each.astype(int64.ir) for each in builder.program_ids]
    if not args:
        builder.emit(Map((), Evaluate(Call(VOID, "tir.print", [f"{heading} %s\n", *program, str(prefix)]))))
    for number, argument in enumerate(args):
        label = f"{str(prefix).rstrip(': ')}{f' (operand {number})' * (len(args) > 1)}"
        layout, value = ("%s", None) if isinstance(argument, str) else _printable(to_tensor(argument), hex)
        shape = () if value is None else value.shape
        indices = [index.astype(int64.ir) for index in indices_of(shape)]
        line = f"{heading} idx ({', '.join(['%lld'] * len(shape))}) %s: {layout}\n"
        fields = [*program, *indices, label, argument if value is None else value.expr]
        builder.emit(Map(shape, Evaluate(Call(VOID, "tir.print", [line, *fields]))))


@builtin
def debug_barrier() -> None:
    """All threads of the program wait for each other."""
    current().emit(Evaluate(storage_sync()))


@builtin
def assume(cond: Any) -> None:
    """A hint. Like the three below it changes no code, so a false one cannot change a result."""
    device_assert(cond, "the condition of tl.assume does not hold")


@builtin
def multiple_of(input: Any, values: Any) -> Any:
    return input


max_contiguous = max_constancy = multiple_of


def _not_offered(name: str, advice: str) -> Any:
    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError(f"tensorsched does not offer tl.{name}. {advice}")

    return builtin(refuse)


inline_asm_elementwise = _not_offered("inline_asm_elementwise", "Use the bitwise operators or libdevice.")
dot_scaled = _not_offered("dot_scaled", "Scale the operands, and use tl.dot.")
