"""Expressions as LLVM instructions."""

from __future__ import annotations

from typing import Any

from tensorsched.codegen.llvm.spelling import listed, number, quoted, suffix_of, type_of, vector_of
from tensorsched.codegen.names import identifier
from tensorsched.codegen.refusals import cannot_print
from tensorsched.tir import expr as nodes
from tensorsched.tir.dtype import BOOL, HANDLE, INT64, VOID, DataType
from tensorsched.tir.expr import Call, PrimExpr, Var
from tensorsched.tir.operators import is_const
from tensorsched.transform.machine.calls import EXTERNAL_CALLS
from tensorsched.transform.machine.library import INSTRUCTIONS
from tensorsched.transform.machine.rewriting import constant_stride

# For floats, signed integers and the rest.
_INSTRUCTIONS: dict[Any, tuple[str, ...]] = {
    nodes.Add: ("fadd contract", "add nsw", "add"),
    nodes.Sub: ("fsub contract", "sub nsw", "sub"),
    nodes.Mul: ("fmul contract", "mul nsw", "mul"),
    nodes.Div: ("fdiv", "sdiv", "udiv"),
    nodes.Mod: ("", "srem", "urem"),
    nodes.And: ("", "and", "and"),
    nodes.Or: ("", "or", "or"),
    nodes.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    nodes.NE: ("fcmp une", "icmp ne", "icmp ne"),
    nodes.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    nodes.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    nodes.GT: ("fcmp ogt", "icmp sgt", "icmp ugt"),
    nodes.GE: ("fcmp oge", "icmp sge", "icmp uge"),
    "tir.bitwise_and": ("", "and", "and"),
    "tir.bitwise_or": ("", "or", "or"),
    "tir.bitwise_xor": ("", "xor", "xor"),
    "tir.shift_left": ("", "shl", "shl"),
    "tir.shift_right": ("", "ashr", "lshr"),
}
_RENAMED = {"fma": "fmuladd", "fmin": "minnum", "fmax": "maxnum"}


def _conversion(source: DataType, target: DataType) -> str:
    """The instruction, or nothing if the bits stay as they are."""
    if source.is_float and target.is_float:
        return "fpext" if source.bits < target.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if target.is_signed else "fptoui"
    if target.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    if source.bits < target.bits:
        return "sext" if source.is_signed else "zext"
    return "trunc" if source.bits > target.bits else ""


class ValuePrinter:
    """Writes the instructions of one function. A value is its text without its type."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # The module's, by name.
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.variables: dict[Var, str] = {}
        self.block = "entry"
        self._count = 0

    def fresh(self, hint: str = "t") -> str:
        self._count += 1
        return f"{hint}.{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def emit(self, instruction: str) -> str:
        self._count += 1
        self.lines.append(f"  %t.{self._count} = {instruction}")
        return f"%t.{self._count}"

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def alloca(self, hint: str, element: str, count: int, alignment: int) -> str:
        name = "%" + self.fresh(hint)
        self.allocas.append(f"  {name} = alloca [{count} x {element}], align {alignment}")
        return name

    def call(self, result: str, callee: str, arguments: list[str]) -> str:
        instruction = f"call {result} {callee}({', '.join(arguments)})"
        if result != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def call_declared(
        self, result: str, name: str, arguments: list[tuple[str, str]], remarks: str = "", flags: str = ""
    ) -> str:
        if name not in self.declarations:
            types = ", ".join(kind for kind, _ in arguments)
            self.declarations[name] = f'declare {result} @"{name}"({types}){remarks}'
        return self.call(flags + result, f'@"{name}"', [f"{kind} {value}" for kind, value in arguments])

    def pair(self, node: PrimExpr) -> tuple[str, str]:
        return type_of(node.dtype), self.value(node)

    def typed(self, node: PrimExpr) -> str:
        return f"{type_of(node.dtype)} {self.value(node)}"

    def value(self, node: Any) -> str:
        kind = type(node)
        if kind is nodes.IntImm or kind is nodes.FloatImm:
            return number(node)
        if isinstance(node, Var):
            return self.variables[node]
        if kind in _INSTRUCTIONS:
            return self._binary(kind, node)
        if kind not in _PRINTERS:
            raise cannot_print(node, "llvm")
        return _PRINTERS[kind](self, node)

    def _binary(self, operation: Any, node: PrimExpr) -> str:
        a, b = node.operands
        instruction = _INSTRUCTIONS[operation][0 if a.dtype.is_float else 1 if a.dtype.is_signed else 2]
        return self.emit(f"{instruction} {self.typed(a)}, {self.value(b)}")

    def _intrinsic(self, name: str, node: PrimExpr, *extra: tuple[str, str]) -> str:
        arguments = [*map(self.pair, node.operands), *extra]
        return self.call_declared(type_of(node.dtype), f"llvm.{name}.{suffix_of(node.dtype)}", arguments)

    def _extreme(self, node: nodes.Binary) -> str:
        if node.dtype.is_float:
            # Either zero will do, which on x86 saves half of the instructions.
            name = f"llvm.{node.symbol}imum.{suffix_of(node.dtype)}"
            return self.call_declared(
                type_of(node.dtype), name, list(map(self.pair, node.operands)), flags="nsz "
            )
        return self._intrinsic(("s" if node.dtype.is_signed else "u") + node.symbol, node)

    def _not(self, node: PrimExpr) -> str:
        ones = "-1" if node.dtype.lanes == 1 else f"splat ({type_of(node.dtype.scalar)} -1)"
        return self.emit(f"xor {self.typed(node.operands[0])}, {ones}")

    def _cast(self, node: nodes.Cast) -> str:
        instruction = _conversion(node.value.dtype, node.dtype)
        if not instruction:
            return self.value(node.value)
        return self.emit(f"{instruction} {self.typed(node.value)} to {type_of(node.dtype)}")

    def _select(self, node: nodes.Select) -> str:
        return self.emit("select " + ", ".join(map(self.typed, node.operands)))

    def _string(self, node: nodes.StringImm) -> str:
        data, name = node.value.encode() + b"\0", f"text.{len(self.declarations)}"
        self.declarations[name] = f"@{name} = private constant [{len(data)} x i8] c{quoted(data)}"
        return f"@{name}"

    def _splat(self, scalar: PrimExpr, lanes: int) -> str:
        if isinstance(scalar, nodes.Immediate):
            return f"splat ({self.typed(scalar)})"
        return self._shuffled(self._as_vector(scalar), scalar.dtype, "poison", (0,) * lanes)

    def _broadcast(self, node: nodes.Broadcast) -> str:
        return self._splat(node.value, node.lanes)

    def _ramp(self, node: nodes.Ramp) -> str:
        kind, scalar, stride = type_of(node.dtype), node.dtype.scalar, constant_stride(node)
        scale = 1 if stride is None else stride
        steps = listed(type_of(scalar), [str(scalar.wrap(lane * scale)) for lane in range(node.lanes)])
        if stride is None:
            steps = self.emit(f"mul {kind} {self._splat(node.stride, node.lanes)}, {steps}")
        if is_const(node.base, 0):
            return steps
        return self.emit(f"add {kind} {self._splat(node.base, node.lanes)}, {steps}")

    def _as_vector(self, scalar: PrimExpr) -> str:
        return self.emit(f"insertelement <1 x {type_of(scalar.dtype)}> poison, {self.typed(scalar)}, i32 0")

    def _shuffled(self, first: str, dtype: DataType, second: str, lanes: tuple[int, ...]) -> str:
        kind = f"<{dtype.lanes} x {type_of(dtype.scalar)}>"
        mask = listed("i32", lanes) if any(lanes) else "zeroinitializer"
        return self.emit(f"shufflevector {kind} {first}, {kind} {second}, <{len(lanes)} x i32> {mask}")

    def _shuffle(self, node: nodes.Shuffle) -> str:
        vectors, values = node.vectors, [self.value(vector) for vector in node.vectors]
        dtype, element = vectors[0].dtype, type_of(node.dtype.scalar)
        if min(dtype.lanes, node.dtype.lanes) > 1 and len(vectors) <= 2 and vectors[-1].dtype is dtype:
            return self._shuffled(values[0], dtype, values[-1], node.indices)
        sources = [(at, lane) for at, vector in enumerate(vectors) for lane in range(vector.dtype.lanes)]
        result = "poison"
        for position, (at, lane) in enumerate(sources[index] for index in node.indices):
            scalar = values[at]
            if vectors[at].dtype.lanes > 1:
                scalar = self.emit(f"extractelement {type_of(vectors[at].dtype)} {scalar}, i32 {lane}")
            if node.dtype.lanes == 1:
                return scalar
            result = self.emit(
                f"insertelement {type_of(node.dtype)} {result}, {element} {scalar}, i32 {position}"
            )
        return result

    def _address(self, data: Var, dtype: DataType, index: PrimExpr, in_bounds: bool) -> str:
        instruction = "getelementptr inbounds" if in_bounds else "getelementptr"
        return self.emit(f"{instruction} {type_of(dtype)}, ptr {self.variables[data]}, {self.typed(index)}")

    def _never_constant(self, mask: str, lanes: int) -> str:
        """If LLVM 22 sees that a narrowing store has just one lane, it stores that lane at its old width."""
        zero = self.emit('call i32 asm "", "=r,0"(i32 0) nounwind willreturn memory(none)')
        false = self.emit(f"insertelement <1 x i1> poison, i1 {self.emit(f'icmp ne i32 {zero}, 0')}, i32 0")
        return self.emit(f"or <{lanes} x i1> {mask}, {self._shuffled(false, BOOL, 'poison', (0,) * lanes)}")

    def access(self, access: Any, stored: PrimExpr | None = None) -> str:
        """A load, or a store of `stored`, at the place that a BufferLoad or a BufferStore names."""
        element, index, mask = access.buffer.dtype, access.indices[0], access.predicate
        lanes = index.dtype.lanes
        kind = vector_of(type_of(element), lanes)
        value = None if stored is None else self.value(stored)
        contiguous = lanes == 1 or constant_stride(index) == 1
        start = index.base if contiguous and lanes > 1 else index
        address = self._address(access.buffer.data, element, start, in_bounds=mask is None)
        if contiguous and mask is None:
            if value is None:
                return self.emit(f"load {kind}, ptr {address}, align {element.bytes}")
            self.do(f"store {kind} {value}, ptr {address}, align {element.bytes}")
            return ""
        pointers = ("ptr", "p0") if contiguous else (f"<{lanes} x ptr>", f"v{lanes}p0")
        enabled = (type_of(BOOL.with_lanes(lanes)), "splat (i1 1)" if mask is None else self.value(mask))
        if value is not None and contiguous and element.is_integer and element.bits < 64:
            enabled = (enabled[0], self._never_constant(enabled[1], lanes))
        arguments = [(pointers[0], address), ("i32", str(element.bytes)), enabled]
        suffix = f"{suffix_of(element.with_lanes(lanes))}.{pointers[1]}"
        if value is None:
            name = f"llvm.masked.{'load' if contiguous else 'gather'}.{suffix}"
            return self.call_declared(kind, name, [*arguments, (kind, "zeroinitializer")])
        name = f"llvm.masked.{'store' if contiguous else 'scatter'}.{suffix}"
        return self.call_declared("void", name, [(kind, value), *arguments])

    def _choice(self, node: Call) -> str:
        condition = self.value(node.args[0])
        blocks, end = (self.fresh("then"), self.fresh("else")), self.fresh("chosen")
        self.do(f"br i1 {condition}, label %{blocks[0]}, label %{blocks[1]}")
        incoming = []
        for block, branch in zip(blocks, node.args[1:], strict=True):
            self.start(block)
            incoming.append(f"[{self.value(branch)}, %{self.block}]")
            self.do(f"br label %{end}")
        self.start(end)
        return self.emit(f"phi {type_of(node.dtype)} {', '.join(incoming)}")

    def _words(self, node: Call) -> str:
        array = self.alloca("words", "i64", len(node.args), INT64.bytes)
        for position, word in enumerate(node.args):
            address = self.emit(f"getelementptr inbounds i64, ptr {array}, i64 {position}")
            self.do(f"store {self.typed(word)}, ptr {address}")
        return array

    def _atomic(self, dtype: DataType, operation: str, *operands: PrimExpr) -> str:
        listed, aligned = ", ".join(map(self.typed, operands)), f"align {dtype.bytes}"
        if operation == "load":
            return self.emit(f"load atomic {type_of(dtype)}, {listed} seq_cst, {aligned}")
        if operation == "cas":
            pair = self.emit(f"cmpxchg {listed} seq_cst seq_cst, {aligned}")
            return self.emit(f"extractvalue {{{type_of(dtype)}, i1}} {pair}, 0")
        unsigned = "u" * (operation in ("min", "max") and not dtype.is_signed)
        return self.emit(f"atomicrmw {unsigned}{operation} {listed} seq_cst, {aligned}")

    def _print(self, node: Call) -> str:
        self.declarations["printf"] = "declare i32 @printf(ptr, ...)"
        self.call("i32 (ptr, ...)", "@printf", list(map(self.typed, node.args)))
        return self.call_declared("i32", "fflush", [("ptr", "null")])

    def _call(self, node: Any) -> str:
        name, arguments, result = node.op.name, node.args, type_of(node.dtype)
        if name in _INSTRUCTIONS:
            return self._binary(name, node)
        if name in EXTERNAL_CALLS:
            remarks = " nounwind willreturn memory(argmem: read)" if node.op.is_pure else ""
            return self.call_declared(
                result, arguments[0].value, list(map(self.pair, arguments[1:])), remarks
            )
        half = type_of(DataType("float16").with_lanes(node.dtype.lanes))
        match name := name.removeprefix("tir."):
            case "if_then_else":
                return self._choice(node)
            case "bitwise_not":
                return self._not(node)
            case _ if name in INSTRUCTIONS:
                return self._intrinsic(_RENAMED.get(name, name), node)
            case "popcount":
                return self._intrinsic("ctpop", node)
            case "clz":
                return self._intrinsic("ctlz", node, ("i1", "false"))
            case "reinterpret":
                to_pointer, from_pointer = node.dtype is HANDLE, arguments[0].dtype is HANDLE
                instruction = "inttoptr" if to_pointer else "ptrtoint" if from_pointer else "bitcast"
                return self.emit(f"{instruction} {self.typed(arguments[0])} to {result}")
            case "half_to_float":
                value = self.emit(f"bitcast {self.typed(arguments[0])} to {half}")
                return self.emit(f"fpext {half} {value} to {result}")
            case "float_to_half":
                value = self.emit(f"fptrunc {self.typed(arguments[0])} to {half}")
                return self.emit(f"bitcast {half} {value} to {result}")
            case "any_lane" if arguments[0].dtype.lanes == 1:
                return self.value(arguments[0])
            case "any_lane":
                reduction = f"llvm.vector.reduce.or.{suffix_of(arguments[0].dtype)}"
                return self.call_declared(result, reduction, [self.pair(arguments[0])])
            case "element_address":
                return self._address(
                    arguments[0], DataType(arguments[2].value), arguments[1], in_bounds=False
                )
            case "prefetch":
                # A read, to be kept in every level of the data cache.
                options = [("i32", "0"), ("i32", "3"), ("i32", "1")]
                return self.call_declared("void", "llvm.prefetch.p0", [self.pair(arguments[0]), *options])
            case "atomic":
                return self._atomic(node.dtype, arguments[0].value, *arguments[2:])
            case "print":
                return self._print(node)
            case "words":
                return self._words(node)
            case "function_address":
                return f"ptrtoint (ptr @{identifier(arguments[0].value)} to i64)"
            case "call_function":
                callee = "@" + identifier(arguments[0].value)
                return self.call(type_of(VOID), callee, list(map(self.typed, arguments[1:])))
            case "call_indirect":
                callee = self.emit(f"inttoptr {self.typed(arguments[0])} to ptr")
                result = "noalias ptr" if node.dtype is HANDLE else result
                return self.call(result, callee, list(map(self.typed, arguments[1:])))
            case "ret":
                self.do("ret void")
                self.start(self.fresh("unreached"))
                return ""
        raise cannot_print(node, "llvm")


_PRINTERS: dict[type, Any] = {
    nodes.Min: ValuePrinter._extreme,
    nodes.Max: ValuePrinter._extreme,
    nodes.Not: ValuePrinter._not,
    nodes.Cast: ValuePrinter._cast,
    nodes.Select: ValuePrinter._select,
    nodes.StringImm: ValuePrinter._string,
    nodes.Broadcast: ValuePrinter._broadcast,
    nodes.Ramp: ValuePrinter._ramp,
    nodes.Shuffle: ValuePrinter._shuffle,
    nodes.BufferLoad: ValuePrinter.access,
    Call: ValuePrinter._call,
}
