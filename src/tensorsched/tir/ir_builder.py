"""Writing statements by hand, with Python's `with` blocks for their nesting."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tensorsched.error import TVMError, user_span
from tensorsched.tir import calls, operators
from tensorsched.tir.axis import IterVar
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.dtype import INT32, DataType
from tensorsched.tir.expr import BufferLoad, Immediate, PrimExpr, Var, convert
from tensorsched.tir.operand import Operand
from tensorsched.tir.reducer import as_tuple
from tensorsched.tir.stmt import (
    NOTHING,
    AttrStmt,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    SeqStmt,
    Stmt,
    While,
    allocated,
    as_stmt,
    stmt_list,
)

type Wrapper = Callable[[Stmt], Stmt]  # Makes a statement of its body.

_LOOP_KINDS = {
    "serial": ForKind.SERIAL,
    "parallel": ForKind.PARALLEL,
    "vectorize": ForKind.VECTORIZED,
    "unroll": ForKind.UNROLLED,
}


class BufferVar(Operand):
    """A pointer: `p[i]` loads and `p[i] = v` emits a store. In an expression it is the data variable."""

    __iter__ = None  # Or Python would iterate by indexing for ever.

    def __init__(self, builder: IRBuilder, buffer: Buffer) -> None:
        self._builder = builder
        self.buffer = buffer
        self.dtype = buffer.dtype
        size = math.prod(buffer.shape, start=convert(1))
        self._flat = Buffer(buffer.data, buffer.dtype, (size,), buffer.name, elem_offset=buffer.elem_offset)

    def asobject(self) -> PrimExpr:
        return self.buffer.data

    def _place(self, index: Any) -> tuple[Buffer, tuple[PrimExpr, ...]]:
        """The buffer and indices of an access. A lone index counts elements in row-major order."""
        indices, buffer = as_tuple(index), self.buffer
        if len(indices) == 1 and len(buffer.shape) != 1:
            if buffer.strides:
                indices = operators.unravel(indices[0], buffer.shape)
            else:
                buffer = self._flat
        return buffer, buffer.check_indices(indices)

    def __getitem__(self, index: Any) -> PrimExpr:
        return BufferLoad(*self._place(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        buffer, indices = self._place(index)
        self._builder.emit(BufferStore(buffer, self._stored(value, buffer.dtype_at(indices)), indices))

    def _stored(self, written: Any, dtype: DataType) -> PrimExpr:
        """A constant takes the element type and a scalar fills every lane. Other changes need `astype`."""
        number = written.value if isinstance(written, Immediate) else written
        if isinstance(number, int) or (isinstance(number, float) and (dtype.is_float or number.is_integer())):
            return operators.const(number, dtype)
        value = convert(written)
        if value.dtype.scalar is not dtype.scalar:
            raise TVMError(
                f"Cannot store `{value}`, which is {value.dtype}, to {self.buffer.name}, which holds "
                f"{self.dtype}. Convert it with .astype('{dtype}')."
            )
        return operators.broadcast(value, dtype.lanes) if value.dtype.lanes == 1 else value

    def __repr__(self) -> str:
        return self.buffer.name


def _truth(condition: Any) -> PrimExpr:
    value = convert(condition)
    return operators.not_equal(value, 0) if value.dtype.is_integer else value


def _close(block: list[Stmt | Wrapper]) -> Stmt:
    """One statement for a block, in which a wrapper holds everything that follows it."""
    following: list[Stmt] = []  # Last first.

    def joined() -> Stmt:
        return SeqStmt(following[::-1]) if len(following) > 1 else following[0] if following else NOTHING

    for item in reversed(block):
        if isinstance(item, Stmt):
            following.extend(reversed(stmt_list(item)))
        else:
            following = [item(joined())]
    return joined()


class IRBuilder:
    """Collects statements in order.

    ib = ir_builder.create()
    A = ib.allocate("float32", n, name="A")
    with ib.for_range(0, n) as i, ib.if_scope(i % 2 == 0):
        A[i] = A[i] + 1.0
    stmt = ib.get()
    """

    def __init__(self) -> None:
        self._blocks: list[list[Stmt | Wrapper]] = [[]]
        self._unnamed_loops = 0

    def emit(self, stmt: Any) -> None:
        """Add a statement, an expression to evaluate, or a function that wraps the rest of the block."""
        if not callable(stmt):
            stmt = as_stmt(stmt)
            stmt = stmt.replace(span=stmt.span or user_span())
        self._blocks[-1].append(stmt)

    def get(self) -> Stmt:
        """Everything emitted so far. The builder is then empty."""
        if len(self._blocks) > 1:
            raise TVMError("get() is called inside one of the builder's `with` blocks. Call it after them.")
        block, self._blocks = self._blocks[0], [[]]
        return _close(block)

    @contextmanager
    def _block(self, wrap: Wrapper, value: Any = None) -> Iterator[Any]:
        self._blocks.append([])
        try:
            yield value
        finally:
            block = self._blocks.pop()
        self._blocks[-1].append(wrap(_close(block)))

    def for_range(
        self, begin: Any, end: Any, name: str = "i", dtype: Any = None, kind: str = "serial"
    ) -> AbstractContextManager[Var]:
        """A loop from `begin` up to but not including `end`. The `with` block receives its variable."""
        if kind not in _LOOP_KINDS:
            raise TVMError(f"Unknown kind of loop {kind!r}. The kinds are {', '.join(_LOOP_KINDS)}.")
        if name == "i":
            count, self._unnamed_loops = self._unnamed_loops, self._unnamed_loops + 1
            name = "ijk"[count] if count < 3 else f"i_{count - 3}"
        extent, span = operators.subtract(end, begin), user_span()
        if not extent.dtype.is_integer:
            raise TVMError(f"Loop {name} needs integer bounds, but `{extent}` is {extent.dtype}.")
        variable = Var(name, dtype or extent.dtype)
        return self._block(
            lambda body: For(variable, begin, extent, _LOOP_KINDS[kind], body, span=span), variable
        )

    def while_loop(self, condition: Any) -> AbstractContextManager[None]:
        test, span = _truth(condition), user_span()
        return self._block(lambda body: While(test, body, span=span))

    def if_scope(self, cond: Any) -> AbstractContextManager[None]:
        test, span = _truth(cond), user_span()
        return self._block(lambda body: IfThenElse(test, body, span=span))

    def else_scope(self) -> AbstractContextManager[None]:
        """The other branch of the `if_scope` that has just ended."""
        block = self._blocks[-1]
        branch = block[-1] if block else None
        if not isinstance(branch, IfThenElse) or branch.else_case is not None:
            raise TVMError("An else_scope must come straight after an if_scope.")
        block.pop()
        return self._block(lambda body: branch.replace(else_case=body))

    def new_scope(self) -> AbstractContextManager[None]:
        """A block, which ends the allocations and attributes made inside it."""
        return self._block(lambda body: body)

    def scope_attr(self, node: Any, attr_key: str, value: Any) -> None:
        """Put the rest of the block under an attribute. "thread_extent" on a thread axis opens a kernel."""
        if attr_key in ("thread_extent", "virtual_thread") and not isinstance(node, IterVar):
            raise TVMError(f"{attr_key} needs an axis made by te.thread_axis, not `{node}`.")
        node, span = node.asobject() if isinstance(node, BufferVar) else node, user_span()
        self.emit(lambda body: AttrStmt(node, attr_key, value, body, span=span))

    def let(self, var_name: str, value: Any) -> Var:
        """A variable that holds `value` for the rest of the block."""
        variable, span = Var(var_name, convert(value).dtype), user_span()
        self.emit(lambda body: LetStmt(variable, value, body, span=span))
        return variable

    def allocate(self, dtype: Any, shape: Any, name: str = "buf", scope: str = "") -> BufferVar:
        """Memory that lasts for the rest of the block."""
        buffer, span = decl_buffer(shape, dtype, name, scope=scope), user_span()
        self.emit(lambda body: allocated(buffer, body, span))
        return BufferVar(self, buffer)

    def pointer(self, content_type: Any, name: str = "ptr", scope: str = "") -> BufferVar:
        """A pointer to memory of unknown size, to be given as a parameter."""
        return BufferVar(self, decl_buffer(INT32.limits[1], content_type, name, scope=scope))

    def buffer_ptr(self, buf: Buffer) -> BufferVar:
        if not isinstance(buf, Buffer):
            raise TVMError(f"buffer_ptr needs a Buffer, as te.extern and decl_buffer give, not `{buf}`.")
        return BufferVar(self, buf)

    def likely(self, expr: Any) -> PrimExpr:
        return calls.likely(expr)


def create() -> IRBuilder:
    return IRBuilder()
