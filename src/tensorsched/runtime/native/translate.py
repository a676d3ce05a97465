"""Translates the runtime's native code from Python to LLVM IR.

The subset: assignment, `if`, `while`, `for` over `range`, `break` and `return`; integer operators, of which
`//` and `%` truncate; conditions, which give 0 or 1; calls of other such functions and of the intrinsics in
`words`; and module-level constants.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import itertools
import linecache
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from tensorsched.runtime.native.words import Intrinsic, Words, c

_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "shl", ast.RShift: "ashr"},
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}
_PAUSES = {"x86_64": ("llvm.x86.sse2.pause", "", ""), "aarch64": ("llvm.aarch64.hint", "i32", "i32 1")}


class Value(NamedTuple):
    text: str
    kind: Any = int  # What it points to, if it is a kind of `Words`.


class Place(NamedTuple):
    pointer: str
    kind: Any = int
    storage: Any = ctypes.c_int64


def symbol_of(function: Callable[..., Any]) -> str:
    return f"tensorsched.{function.__module__.rpartition('.')[2]}.{function.__name__}"


def string_constant(text: bytes) -> str:
    """The type and value of a C string."""
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02x}" for byte in text
    )
    return f'[{len(text) + 1} x i8] c"{escaped}\\00"'


def translate(roots: Sequence[Callable[..., Any]], architecture: str, linkage: str = "") -> str:
    """The IR of `roots` and of everything they use. The roots and the static data are given `linkage`."""
    unit = _Unit(roots, architecture, linkage)
    definitions = [_Function(unit, function).text() for function in unit.functions]  # The list grows.
    return "\n".join([*unit.globals.values(), *definitions, ""])


@functools.cache
def _definitions(file: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse("".join(linecache.getlines(file)))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class _Unit:
    def __init__(self, roots: Sequence[Callable[..., Any]], architecture: str, linkage: str) -> None:
        self.roots, self.architecture, self.linkage = roots, architecture, linkage
        self.functions: list[Any] = list(roots)
        self.globals: dict[str, str] = {}

    def need(self, function: Callable[..., Any]) -> str:
        if function not in self.functions:
            self.functions.append(function)
        return f"@{symbol_of(function)}"


class _Function:
    def __init__(self, unit: _Unit, function: FunctionType) -> None:
        self.unit, self.function = unit, function
        self.node = _definitions(function.__code__.co_filename)[function.__name__]
        self.variables: dict[str, Place] = {}
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.numbers = itertools.count()
        self.loop_exits: list[str] = []

    def text(self) -> str:
        parameters = [parameter.arg for parameter in self.node.args.args]
        for name in parameters:
            kind = self.function.__globals__.get(self.function.__annotations__[name], int)
            self.store(self.variable(name, kind), f"%{name}")
        self.block(self.node.body[1:] if self.function.__doc__ else self.node.body)
        words = ", ".join(f"i64 %{name}" for name in parameters)
        is_root = self.function in self.unit.roots
        linkage, remark = (self.unit.linkage, "") if is_root else ("internal", "alwaysinline")
        head = f"define {linkage} i64 {self.unit.need(self.function)}({words}) nounwind {remark} {{"
        return "\n".join([head, *self.prologue, *self.lines, "ret i64 0", "}"])

    def emit(self, instruction: str) -> str:
        result = f"%.{next(self.numbers)}"
        self.lines.append(f"{result} = {instruction}")
        return result

    def labels(self, count: int) -> list[str]:
        return [f".{next(self.numbers)}" for _ in range(count)]

    def jump(self, target: str, then: str) -> None:
        """End this block by going to `target`, and begin the block `then`."""
        self.lines += [f"br label %{target}", f"{then}:"]

    def variable(self, name: str, kind: Any = int) -> Place:
        if name not in self.variables:
            self.prologue.append(f"%{name}.place = alloca i64")
        self.variables[name] = Place(f"%{name}.place", kind)
        return self.variables[name]

    def load(self, place: Place) -> Value:
        bits = 8 * ctypes.sizeof(place.storage)
        word = self.emit(f"load i{bits}, ptr {place.pointer}")
        extend = "sext" if place.storage is ctypes.c_int32 else "zext"
        return Value(word if bits == 64 else self.emit(f"{extend} i{bits} {word} to i64"), place.kind)

    def store(self, place: Place, word: str) -> None:
        assert place.storage is ctypes.c_int64, "Narrow fields belong to other libraries, and are only read."
        self.lines.append(f"store i64 {word}, ptr {place.pointer}")

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Name(name)], source):
                value = self.value(source)
                self.store(self.variable(name, value.kind), value.text)
            case ast.Assign([target], source):
                self.store(self.place(target), self.value(source).text)
            case ast.AugAssign(target, operator, source):
                self.store(self.place(target), self.value(ast.BinOp(target, operator, source)).text)
            case ast.Expr(source):
                self.value(source)
            case ast.Return(result):
                self.lines.append(f"ret i64 {self.value(result).text if result else 0}")
                self.lines.append(f"{self.labels(1)[0]}:")
            case ast.Break():
                self.jump(self.loop_exits[-1], self.labels(1)[0])
            case ast.If(test, body, otherwise):
                yes, no, end = self.labels(3)
                self.branch(test, yes, no, then=yes)
                self.block(body)
                self.jump(end, no)
                self.block(otherwise)
                self.jump(end, end)
            case ast.While(test, body, []):
                head, inside, end = self.labels(3)
                self.jump(head, head)
                self.branch(test, inside, end, then=inside)
                self.loop_exits.append(end)
                self.block(body)
                self.jump(head, self.loop_exits.pop())
            case ast.For(ast.Name(name) as index, ast.Call(ast.Name("range"), [count]), body, []):
                self.store(self.variable(f"{name}.end"), self.value(count).text)
                self.store(self.variable(name), "0")
                test = ast.Compare(index, [ast.Lt()], [ast.Name(f"{name}.end")])
                self.statement(ast.While(test, [*body, ast.AugAssign(index, ast.Add(), ast.Constant(1))], []))
            case _:
                raise SyntaxError(f"Native code cannot say: {ast.unparse(node)}")

    def branch(self, node: ast.expr, yes: str, no: str, then: str) -> None:
        """Go to `yes` or `no` as the condition says, and begin the block `then`."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self.branch(operand, no, yes, then)
            case ast.BoolOp(operator, operands):
                for operand, rest in zip(operands[:-1], self.labels(len(operands) - 1), strict=True):
                    exits = (rest, no) if isinstance(operator, ast.And) else (yes, rest)
                    self.branch(operand, *exits, then=rest)
                self.branch(operands[-1], yes, no, then)
            case ast.Compare(left, [comparison], [right]):
                operands_text = f"{self.value(left).text}, {self.value(right).text}"
                truth = self.emit(f"icmp {_COMPARISONS[type(comparison)]} i64 {operands_text}")
                self.lines += [f"br i1 {truth}, label %{yes}, label %{no}", f"{then}:"]
            case _:
                self.branch(ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]), yes, no, then)

    def known(self, node: ast.expr) -> Any:
        """What a module-level name, or an attribute of one, stands for. None for anything else."""
        match node:
            case ast.Name(name) if name not in self.variables:
                return {"min": min, "max": max}.get(name) or self.function.__globals__[name]
            case ast.Attribute(base, name) if not isinstance(owner := self.known(base), Words | None):
                return getattr(owner, name)
        return None

    def place(self, node: ast.expr) -> Place:
        match node:
            case ast.Name(name):
                return self.variables[name]
            case ast.Attribute(base, name):
                record = self.value(base)
                field = getattr(record.kind, name)
                return Place(self.pointer(record.text, "i8", field.offset), field.kind, field.storage)
            case ast.Subscript(base, index):
                return Place(self.pointer(self.value(base).text, "i64", self.value(index).text))
        raise SyntaxError(f"Native code cannot say: {ast.unparse(node)}")

    def pointer(self, address: str, element: str, index: int | str) -> str:
        base = self.emit(f"inttoptr i64 {address} to ptr")
        return self.emit(f"getelementptr {element}, ptr {base}, i64 {index}")

    def address(self, pointer: str, kind: Any = int) -> Value:
        return Value(self.emit(f"ptrtoint ptr {pointer} to i64"), kind)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(int(number)):
                return Value(str(int(number)))
            case ast.Constant(str(text)):
                name = f"@text.{text.encode().hex()}"
                self.unit.globals[name] = f"{name} = private constant {string_constant(text.encode())}"
                return self.address(name)
            case ast.UnaryOp(ast.USub(), operand):
                return Value(self.emit(f"sub i64 0, {self.value(operand).text}"))
            case ast.BinOp(left, operator, right):
                operands = f"{self.value(left).text}, {self.value(right).text}"
                return Value(self.emit(f"{_OPERATORS[type(operator)]} i64 {operands}"))
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return self.value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, chosen, other):
                result = ast.Name(f"choice.{next(self.numbers)}")
                self.statement(ast.If(test, [ast.Assign([result], chosen)], [ast.Assign([result], other)]))
                return self.value(result)
            case ast.Call(callee, arguments, []):
                return self.call(callee, arguments)
        known = self.known(node)
        if isinstance(known, Words):
            name, size = f"@tensorsched.{ast.unparse(node)}", vars(known)["static_bytes"]
            data = f"global [{size} x i8] zeroinitializer, align 64"
            self.unit.globals[name] = f"{name} = {self.unit.linkage} {data}"
            return self.address(name, type(known))
        return self.load(self.place(node)) if known is None else Value(str(int(known)))

    def words(self, arguments: Sequence[ast.expr]) -> str:
        return ", ".join(f"i64 {self.value(argument).text}" for argument in arguments)

    def call(self, callee: ast.expr, arguments: list[ast.expr]) -> Value:
        match callee:
            case ast.Attribute(base, name) if self.known(base) is c:
                # With only words as arguments, a variadic call also suits a function that is not variadic.
                self.unit.globals[name] = f"declare i64 @{name}(...)"
                return Value(self.emit(f"call i64 (...) @{name}({self.words(arguments)})"))
            case ast.Attribute(base, "at"):
                table, index = self.value(base), self.value(arguments[0])
                return self.address(
                    self.pointer(table.text, f"[{table.kind.SIZE} x i8]", index.text), table.kind
                )
            case ast.Attribute(base, "allocate") if isinstance(kind := self.known(base), type):
                count = self.value(arguments[0]).text if arguments else 1
                return self.address(self.emit(f"alloca [{kind.SIZE} x i8], i64 {count}, align 8"), kind)  # type: ignore[attr-defined]
        target = self.known(callee)
        if isinstance(target, Intrinsic):
            return self.intrinsic(target.name, arguments)
        if isinstance(target, type):
            return Value(self.value(arguments[0]).text, target)
        if target in (min, max):
            first, second = (self.value(argument).text for argument in arguments)
            wins = self.emit(f"icmp {'slt' if target is min else 'sgt'} i64 {first}, {second}")
            return Value(self.emit(f"select i1 {wins}, i64 {first}, i64 {second}"))
        kind = target.__globals__.get(target.__annotations__["return"], int)
        return Value(self.emit(f"call i64 {self.unit.need(target)}({self.words(arguments)})"), kind)

    def intrinsic(self, name: str, arguments: list[ast.expr]) -> Value:
        match name:
            case "pause":
                if self.unit.architecture in _PAUSES:
                    hint, parameter, argument = _PAUSES[self.unit.architecture]
                    self.unit.globals[hint] = f"declare void @{hint}({parameter})"
                    self.lines.append(f"call void @{hint}({argument})")
                return Value("0")
            case "address_of" if isinstance(function := self.known(arguments[0]), FunctionType):
                return self.address(self.unit.need(function))
            case "invoke":
                callee = self.pointer(self.value(arguments[0]).text, "i8", 0)
                return Value(self.emit(f"call i64 {callee}({self.words(arguments[1:])})"))
            case "int32":
                low = self.emit(f"trunc {self.words(arguments)} to i32")
                return Value(self.emit(f"sext i32 {low} to i64"))
            case "narrow_float":
                wide = self.emit(f"bitcast {self.words(arguments)} to double")
                bits = self.emit(f"bitcast float {self.emit(f'fptrunc double {wide} to float')} to i32")
                return Value(self.emit(f"zext i32 {bits} to i64"))
        pointer, operands = self.place(arguments[0]).pointer, self.words(arguments[1:])
        match name:
            case "address_of":
                return self.address(pointer)
            case "atomic_load":
                return Value(self.emit(f"load atomic i64, ptr {pointer} seq_cst, align 8"))
            case "replace":
                outcome = self.emit(f"cmpxchg ptr {pointer}, {operands} seq_cst seq_cst")
                return Value(
                    self.emit(f"zext i1 {self.emit(f'extractvalue {{i64, i1}} {outcome}, 1')} to i64")
                )
        operation = {"atomic_add": "add", "exchange": "xchg"}[name]
        return Value(self.emit(f"atomicrmw {operation} ptr {pointer}, {operands} seq_cst"))
