"""TVM's `wmma` intrinsics, which a schedule brings in through `tensorize`, as PTX's of that name.

A buffer in a `wmma.*` scope becomes a list of fragments: registers whose layout only the hardware knows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsched.analysis.banks import WARP, WIDEST_LOAD
from tensorsched.error import TVMError, located
from tensorsched.target import Target
from tensorsched.tir.assembly import Registers, ptx
from tensorsched.tir.blocks import reads, store_to
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.calls import fragment_call
from tensorsched.tir.expr import BufferLoad, IntImm, PrimExpr, Var, is_call
from tensorsched.tir.function import PrimFunc
from tensorsched.tir.operators import cast, const, is_const, reinterpret
from tensorsched.tir.stmt import NOTHING, Allocate, BufferStore, Stmt, allocated, is_thread_scope, sequence
from tensorsched.tir.walk import rewrite, statements
from tensorsched.transform.tensor_cores import instructions
from tensorsched.transform.tensor_cores.instructions import UINT32

_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
_OPERANDS = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}
_TOTALS = {"float16": "f16", "float32": "f32", "int32": "s32"}
_ROLES = {"wmma.matrix_a": "a", "wmma.matrix_b": "b", "wmma.accumulator": "c"}
_ORDERS = {"row_major": "row", "col_major": "col"}


class _Fragments(NamedTuple):
    role: str
    shape: str
    type: str
    size: int  # Registers for each.
    registers: Buffer

    def at(self, index: PrimExpr, use: str = "") -> Registers:
        return Registers(BufferLoad(self.registers, [index * self.size]), range(self.size), use)


def _refusal(stmt: Stmt, problem: str) -> TVMError:
    return TVMError(located(problem, stmt.span))


class _Lowering:
    def __init__(self, body: Stmt) -> None:
        self.allocations = {x.buffer_var: x for x in statements(body) if type(x) is Allocate}
        self.fragments: dict[Var, _Fragments] = {}
        self.orders: dict[Var, str] = {}
        self.aligned: dict[Var, int] = {}
        for stmt in statements(body):
            if (call := fragment_call(stmt)) is not None and call.op.name != "tir.tvm_mma_sync":
                self._declare(stmt, *call.args)

    def _declare(self, stmt: Stmt, data: Any, *arguments: Any) -> None:
        allocation, shape = self.allocations.get(data), tuple(getattr(x, "value", 0) for x in arguments[:3])
        if allocation is None or data.scope not in _ROLES or allocation.constant_bytes is None:
            raise _refusal(stmt, f"`{data}` is no fragment. Give its stage a scope such as 'wmma.matrix_a'.")
        role, dtype = _ROLES[data.scope], allocation.dtype
        types = _TOTALS if role == "c" else _OPERANDS
        if shape not in _SHAPES or dtype not in types:
            raise _refusal(
                stmt, f"A {data.scope} has one of the shapes {_SHAPES} and the dtypes {list(types)}."
            )
        m, n, k = shape
        size = {"a": m * k, "b": k * n, "c": m * n}[role] * dtype.bytes
        count = 8 if role != "c" and dtype == "float16" else size // (4 * WARP)
        held = decl_buffer(
            -(-allocation.constant_bytes // size) * count,
            dtype if dtype.bits == 32 else UINT32,
            data.name,
            scope="local",
        )
        known = self.fragments.setdefault(data, _Fragments(role, f"m{m}n{n}k{k}", types[dtype], count, held))
        order = (
            self.orders.setdefault(data, arguments[-1].value) if role != "c" and len(arguments) > 5 else None
        )
        if known.shape != f"m{m}n{n}k{k}" or (order and order != arguments[-1].value):
            raise _refusal(stmt, f"The fragments of {data.name} must all have one shape and one layout.")

    def _moved(self, stmt: Stmt, is_load: bool, data: Var, *arguments: Any) -> Stmt:
        index, address, stride, order = arguments[3:]
        fragments = self.fragments[data]
        if not is_call(address, "tir.address_of") or getattr(order, "value", None) not in _ORDERS:
            raise _refusal(
                stmt, f"A fragment moves through a buffer's access_ptr, as one of {list(_ORDERS)}."
            )
        is_shared = (memory := address.args[0].buffer.data).scope.startswith("shared")
        self.aligned[memory] = WIDEST_LOAD
        if type(stride) is IntImm and stride.value * address.args[0].dtype.bytes % WIDEST_LOAD:
            raise _refusal(stmt, f"The rows of {memory.name} must be a multiple of 16 bytes apart for wmma.")
        action = f"load.{fragments.role}" if is_load else "store.d"
        form = (
            f"{_ORDERS[order.value]}.{fragments.shape}.{'shared' if is_shared else 'global'}.{fragments.type}"
        )
        sides = "{$fragment}, [$place]" if is_load else "[$place], {$fragment}"
        return ptx(
            f"wmma_{action.replace('.', '_')}",
            f"wmma.{action}.sync.aligned.{form} {sides}, $stride;",
            fragment=fragments.at(index, "=" * is_load),
            place=instructions.shared(address.args[0]) if is_shared else reinterpret("int64", address),
            stride=stride.astype("int32"),
        )

    def _filled(self, data: Var, *arguments: PrimExpr) -> Stmt:
        (index, value), fragments = arguments[3:], self.fragments[data]
        value, registers = cast(value, self.allocations[data].dtype), fragments.registers
        if value.dtype.bits < 32:
            repeats = (2**32 - 1) // (2**value.dtype.bits - 1)
            value = reinterpret(f"uint{value.dtype.bits}", value).astype(UINT32) * const(repeats, UINT32)
        places = (BufferLoad(registers, [index * fragments.size + n]) for n in range(fragments.size))
        return sequence(store_to(place, value) for place in places)

    def _multiplied(self, stmt: Stmt, *arguments: Any) -> Stmt:
        parts: list[Any] = [self.fragments.get(data) for data in arguments[::2]]
        orders = [_ORDERS.get(self.orders.get(data, "")) for data in arguments[2:6:2]]
        if (
            None in (*parts, *orders)
            or [x.role for x in parts] != list("cabc")
            or len({x.shape for x in parts}) > 1
        ):
            raise _refusal(
                stmt,
                "tvm_mma_sync takes an accumulator, a loaded matrix_a and matrix_b, and an accumulator, of "
                "one shape.",
            )
        d, a, b, c = parts
        types = [d.type, c.type] if a.type == "f16" else [d.type, a.type, b.type, c.type]
        head = ".".join(["wmma.mma.sync.aligned", *map(str, orders), d.shape, *types])
        operands = {
            name: x.at(index, "=" * (name == "d"))
            for name, x, index in zip("dabc", parts, arguments[1::2], strict=True)
        }
        return ptx("wmma", f"{head} {{$d}}, {{$a}}, {{$b}}, {{$c}};", **operands)

    def statement(self, stmt: Any) -> Stmt:
        if type(stmt) is Allocate and stmt.buffer_var in self.fragments:
            return allocated(self.fragments[stmt.buffer_var].registers, stmt.body)
        if (call := fragment_call(stmt)) is None:
            own = stmt.with_children([NOTHING] * len(stmt.children))
            for access in (*reads(own), *[stmt] * (type(stmt) is BufferStore)):
                if access.buffer.data in self.fragments:
                    raise _refusal(
                        stmt,
                        f"{access.buffer.name} holds wmma fragments, whose elements cannot be used one by "
                        "one. "
                        "Tensorize every stage that touches it, and use sizes that its tiles divide.",
                    )
            return stmt
        if call.op.name == "tir.tvm_mma_sync":
            return self._multiplied(stmt, *call.args)
        if call.op.name == "tir.tvm_fill_fragment":
            return self._filled(*call.args)
        return self._moved(stmt, call.op.name == "tir.tvm_load_matrix_sync", *call.args)


def lower_fragments(func: PrimFunc, target: Target) -> PrimFunc:
    calls = [stmt for stmt in statements(func.body) if fragment_call(stmt) is not None]
    if not calls:
        return func
    lanes = [x for x in statements(func.body) if is_thread_scope(x) and x.node.thread_tag == "threadIdx.x"]  # type: ignore[attr-defined]
    together = {each for x in lanes if is_const(x.expressions[0], WARP) for each in statements(x)}
    if target.kind.name != "cuda" or not together.issuperset(calls):
        raise _refusal(
            calls[0], "The wmma intrinsics need the target cuda, and a warp: 32 threads along threadIdx.x."
        )
    lowering = _Lowering(func.body)
    body = rewrite(func.body, {Stmt: lowering.statement})
    return func.with_body(body).with_attr(
        "alignments", {**func.attrs.get("alignments", {}), **lowering.aligned}
    )
