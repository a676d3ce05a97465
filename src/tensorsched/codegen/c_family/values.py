"""Scalar expressions as C. The late passes have kept each one small, so plain recursion is safe."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tensorsched.codegen.c_family.dialects import Dialect
from tensorsched.codegen.names import Names, identifier
from tensorsched.codegen.refusals import cannot_print
from tensorsched.tir import expr as nodes
from tensorsched.tir.assembly import TensorMap
from tensorsched.tir.dtype import HANDLE, INT64, VOID, DataType
from tensorsched.tir.expr import IntImm, PrimExpr, Var, is_call
from tensorsched.tir.intrinsic import Op
from tensorsched.transform.machine.calls import EXTERNAL_CALLS
from tensorsched.transform.machine.rewriting import integer_like

Level = IntEnum("Level", "CHOICE OR AND BITS COMPARISON SUM PRODUCT UNARY ATOM")
type Code = tuple[str, Level]

# Each with its level, and the least that its operands may have without brackets.
_OPERATORS: dict[Any, tuple[str, Level, Level]] = {
    nodes.Or: ("||", Level.OR, Level.COMPARISON),
    nodes.And: ("&&", Level.AND, Level.COMPARISON),
    **{kind: (kind.symbol, Level.COMPARISON, Level.SUM) for kind in nodes.Comparison.__subclasses__()},
    nodes.Add: ("+", Level.SUM, Level.PRODUCT),
    nodes.Sub: ("-", Level.SUM, Level.PRODUCT),
    nodes.Mul: ("*", Level.PRODUCT, Level.UNARY),
    nodes.Div: ("/", Level.PRODUCT, Level.UNARY),
    nodes.Mod: ("%", Level.PRODUCT, Level.UNARY),
    "tir.bitwise_and": ("&", Level.BITS, Level.UNARY),
    "tir.bitwise_or": ("|", Level.BITS, Level.UNARY),
    "tir.bitwise_xor": ("^", Level.BITS, Level.UNARY),
    "tir.shift_left": ("<<", Level.BITS, Level.UNARY),
    "tir.shift_right": (">>", Level.BITS, Level.UNARY),
}
_CHAINING = (Level.OR, Level.AND, Level.SUM, Level.PRODUCT)  # `a - b + c` needs no brackets.
_WIDE_WORDS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


class Pointer(NamedTuple):
    scope: str
    element: DataType


def _within(code: Code, least: Level) -> str:
    return code[0] if code[1] >= least else f"({code[0]})"


def _quoted(text: str) -> str:
    plain = set(range(ord(" "), ord("~") + 1)) - set(b'"\\?')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'


class ValuePrinter:
    def __init__(self, dialect: Dialect, names: Names) -> None:
        self.dialect, self.names = dialect, names
        self.pointers: dict[Var, Pointer] = {}  # How each was declared.
        self.prototypes: dict[str, str] = {}
        self.instructions: dict[Op, str] = {}  # With the names of their functions.

    def type_of(self, dtype: DataType) -> str:
        return self.pointer_type(Pointer("global", VOID)) if dtype is HANDLE else self.dialect.types[dtype]

    def pointer_type(self, pointer: Pointer) -> str:
        return f"{self.dialect.spaces.get(pointer.scope, '')}{self.type_of(pointer.element)}*"

    def pointer_of(self, node: Any) -> Pointer:
        """The type that a handle expression has in the source."""
        if is_call(node, "tir.element_address"):
            return Pointer(self.pointers[node.args[0]].scope, DataType(node.args[2].value))
        if type(node) is nodes.Select or is_call(node, "tir.if_then_else"):
            return self.pointer_of(node.operands[1])
        return self.pointers[node] if isinstance(node, Var) else Pointer("global", VOID)

    def as_pointer(self, node: PrimExpr, element: DataType) -> Code:
        actual = self.pointer_of(node)
        if actual.element is element:
            return self.code(node)
        source = node.operands[0] if is_call(node, "tir.reinterpret") else node
        return self._cast(self.pointer_type(Pointer(actual.scope, element)), self.code(source))

    def text(self, node: PrimExpr) -> str:
        return self.code(node)[0]

    def plain(self, node: PrimExpr) -> Code:
        """For a place where C converts an `int` to the right type by itself."""
        if (
            type(node) is IntImm
            and node.dtype.is_integer
            and node.dtype != "uint32"
            and abs(node.value) < 2**31
        ):
            return str(node.value), Level.UNARY
        return self.code(node)

    def element(self, access: Any) -> str:
        pointer = _within(self.as_pointer(access.buffer.data, access.buffer.dtype), Level.ATOM)
        return f"{pointer}[{self.plain(access.indices[0])[0]}]"

    def code(self, node: Any) -> Code:
        kind = type(node)
        if kind is TensorMap:
            return self._cast(self.type_of(INT64), (f"&{self.names[node]}", Level.UNARY))
        if isinstance(node, Var):
            return self.names[node], Level.ATOM
        if kind in _OPERATORS:
            return self._operator(kind, node)
        match kind:
            case nodes.IntImm:
                return self._integer(node.value, node.dtype)
            case nodes.FloatImm:
                return self._float(node.value, node.dtype)
            case nodes.StringImm:
                return _quoted(node.value), Level.ATOM
            case nodes.BufferLoad:
                return self.element(node), Level.ATOM
            case nodes.Cast:
                return self._cast(self.type_of(node.dtype), self.code(node.value))
            case nodes.Not:
                return "!" + _within(self.code(node.a), Level.UNARY), Level.UNARY
            case nodes.Select:
                return self._choice(node)
            case nodes.Min | nodes.Max:
                typed = f"{node.symbol}_{node.dtype}"
                return self._builtin(typed if typed in self.dialect.calls else node.symbol, node)
            case nodes.Call:
                return self._call(node)
        raise cannot_print(node, self.dialect.name)

    def _cast(self, kind: str, code: Code) -> Code:
        return f"({kind}){_within(code, Level.UNARY)}", Level.UNARY

    def _narrowed(self, dtype: DataType, code: Code) -> Code:
        """C works on narrow integers as `int`s."""
        return self._cast(self.type_of(dtype), code) if dtype.is_integer and dtype.bits < 32 else code

    def _integer(self, value: int, dtype: DataType) -> Code:
        if dtype.is_bool:
            return "true" if value else "false", Level.ATOM
        if dtype.bits < 32:
            return self._narrowed(dtype, (str(value), Level.UNARY))
        suffix = ("" if dtype.is_signed else "U") + (self.dialect.long_suffix if dtype.bits == 64 else "")
        if dtype.is_signed and value == dtype.limits[0]:  # Its magnitude does not fit.
            return f"{value + 1}{suffix} - 1", Level.SUM
        return f"{value if dtype.is_signed or value < 1024 else hex(value)}{suffix}", Level.UNARY

    def _float(self, value: float, dtype: DataType) -> Code:
        number = np.dtype(dtype).type(value)
        if math.isfinite(value):
            return str(number) + "f" * (dtype.bits == 32), Level.UNARY
        bits = integer_like(dtype)
        return self.dialect.calls[f"as_{dtype}"].format(
            self._integer(int(number.view(bits)), bits)[0]
        ), Level.ATOM

    def _operator(self, operation: Any, node: PrimExpr) -> Code:
        symbol, level, least = _OPERATORS[operation]
        a, b = node.operands
        left = self.code(a)
        first = left[0] if left[1] is level and level in _CHAINING else _within(left, least)
        return self._narrowed(node.dtype, (f"{first} {symbol} {_within(self.plain(b), least)}", level))

    def _choice(self, node: PrimExpr) -> Code:
        codes = list(map(self.code, node.operands))
        if node.dtype is HANDLE:
            codes[2] = self._cast(self.pointer_type(self.pointer_of(node)), codes[2])
        condition, a, b = (_within(code, Level.OR) for code in codes)
        return self._narrowed(node.dtype, (f"{condition} ? {a} : {b}", Level.CHOICE))

    def _builtin(self, name: str, node: PrimExpr) -> Code:
        if name not in self.dialect.calls:
            raise cannot_print(node, self.dialect.name)
        return self._narrowed(
            node.dtype, (self.dialect.calls[name].format(*map(self.text, node.operands)), Level.UNARY)
        )

    def _reinterpret(self, node: PrimExpr) -> Code:
        source, target = node.operands[0].dtype, node.dtype
        if target.is_float:
            return self._builtin(f"as_{target}", node)
        if not source.is_float:
            return self._cast(self.type_of(target), self.code(node.operands[0]))
        bits = self._builtin(f"as_{integer_like(target)}", node)
        return self._cast(self.type_of(target), bits) if target.is_signed else bits

    def _applied(self, callee: str, arguments: Any) -> Code:
        return f"{callee}({', '.join(map(self.text, arguments))})", Level.ATOM

    def _signature(self, result: DataType, name: str, arguments: Any) -> str:
        parameters = ", ".join(self.type_of(argument.dtype) for argument in arguments)
        return f"{self.type_of(result)} {name}({parameters or 'void'})"

    def _external(self, node: Any) -> Code:
        name, arguments = node.args[0].value, node.args[1:]
        if self.dialect.declares_externals and not name.startswith("__builtin_"):
            self.prototypes.setdefault(name, self._signature(node.dtype, name, arguments) + ";")
        call = self._applied(name, arguments)
        # OpenCL's overloads, such as `popcount`, give the type of their argument.
        return self._cast(self.type_of(node.dtype), call) if node.dtype.is_integer else call

    def _wide_copy(self, target: Any, source: Any, lanes: Any) -> Code:
        dtype = DataType(target.args[2].value)
        word = f"float{lanes}" if dtype == "float32" else _WIDE_WORDS[lanes * dtype.bytes]
        fields = {"target": self.text(target), "source": self.text(source)}
        if self.pointer_of(target).scope == "global":
            fields["target"] = self.dialect.calls.get("wide_store", "{0}").format(fields["target"])
        return self.dialect.wide_copy.format(**fields, lanes=lanes, word=word), Level.CHOICE

    def _atomic(self, node: Any) -> Code:
        operation, scope, address, *operands = node.args
        pointer = self.pointer_type(Pointer(self.pointer_of(address).scope, node.dtype))
        calls = self.dialect.calls
        template = calls.get(f"atomic_{operation.value}_{node.dtype}") or calls[f"atomic_{operation.value}"]
        text = template.format(
            *map(self.text, operands),
            place=f"({pointer}){self.text(address)}",
            pointer=pointer,
            system="_system" * (scope.value == "sys"),
            atomic="atom" if node.dtype.bits == 64 else "atomic",
        )
        return text, Level.UNARY

    def _print(self, layout: Any, *values: PrimExpr) -> Code:
        text = _quoted(layout.value.replace("ll", self.dialect.long_suffix.lower()))
        return self.dialect.calls["print"].format(", ".join([text, *map(self.text, values)])), Level.ATOM

    def _instruction(self, node: Any) -> Code:
        if self.dialect.name != "cuda":
            raise cannot_print(node, self.dialect.name)
        if node.op not in self.instructions:
            count = sum(op.name == node.op.name for op in self.instructions)
            self.instructions[node.op] = node.op.name.replace(".", "_") + f"_{count}" * (count > 0)
        return self._applied(self.instructions[node.op], node.args)

    def _call(self, node: Any) -> Code:
        name, arguments = node.op.name, node.args
        if node.op.get_attr("instruction"):
            return self._instruction(node)
        if name in _OPERATORS:
            return self._operator(name, node)
        if name in EXTERNAL_CALLS:
            return self._external(node)
        match name := name.removeprefix("tir."):
            case "if_then_else":
                return self._choice(node)
            case "bitwise_not":
                return self._narrowed(
                    node.dtype, ("~" + _within(self.code(arguments[0]), Level.UNARY), Level.UNARY)
                )
            case "reinterpret":
                return self._reinterpret(node)
            case "element_address":
                pointer = _within(self.as_pointer(arguments[0], self.pointer_of(node).element), Level.ATOM)
                return f"&{pointer}[{self.plain(arguments[1])[0]}]", Level.UNARY
            case "copy_lanes":
                return self._wide_copy(arguments[0], arguments[1], arguments[2].value)
            case "tvm_storage_sync" if arguments[0].value in self.dialect.barriers:
                barrier = self.dialect.barriers[arguments[0].value]
                return barrier.format(*map(self.text, arguments[1:])), Level.ATOM
            case "atomic":
                return self._atomic(node)
            case "fence":
                return self.dialect.calls[name].format(arguments[0].value), Level.ATOM
            case "print":
                return self._print(*arguments)
            case "words":
                return f"({self.type_of(INT64)}[]){{{', '.join(map(self.text, arguments))}}}", Level.ATOM
            case "function_address":
                return f"({self.type_of(INT64)}){identifier(arguments[0].value)}", Level.UNARY
            case "call_function":
                return self._applied(identifier(arguments[0].value), arguments[1:])
            case "call_indirect":
                callee = self._cast(
                    self._signature(node.dtype, "(*)", arguments[1:]), self.code(arguments[0])
                )
                return self._applied(_within(callee, Level.ATOM), arguments[1:])
            case "ret":
                return "return", Level.CHOICE
        return self._builtin(name, node)
