"""Statement nodes. They are immutable but not interned, and carry the user's source position."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any, ClassVar, Self, dataclass_transform

from tensorsched.error import Span, TVMError
from tensorsched.tir.axis import CommReducer, IterVar, Range
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import TRUE, IntImm, PrimExpr, Var, as_condition, convert

_set = object.__setattr__
_EMPTY: Mapping[str, Any] = MappingProxyType({})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def statement(cls: Any) -> Any:
    return dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)


@statement
class Stmt:
    """Something done. Each kind names the fields that hold expressions and statements, for traversals."""

    expression_fields: ClassVar[tuple[str, ...]] = ()
    child_fields: ClassVar[tuple[str, ...]] = ()
    span: Span | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in self.expression_fields:
            _set(self, name, convert(getattr(self, name)))
        for name in self.child_fields:
            _set(self, name, as_stmt(getattr(self, name)))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, unchecked; or the statement itself, if none differs."""
        for name, value in changes.items():
            if getattr(self, name) is not value:
                break
        else:
            return self
        copy = object.__new__(type(self))
        for name in (*self.__match_args__, "span"):
            _set(copy, name, changes[name] if name in changes else getattr(self, name))
        return copy

    @property
    def expressions(self) -> Sequence[PrimExpr]:
        """The expressions that this statement itself evaluates."""
        return [getattr(self, name) for name in self.expression_fields]

    def with_expressions(self, expressions: Sequence[PrimExpr]) -> Stmt:
        return self.replace(**dict(zip(self.expression_fields, expressions, strict=True)))

    @property
    def children(self) -> Sequence[Stmt]:
        return [getattr(self, name) for name in self.child_fields]

    def with_children(self, children: Sequence[Stmt]) -> Stmt:
        return self.replace(**dict(zip(self.child_fields, children, strict=True)))

    def same_as(self, other: Any) -> bool:
        return self is other

    def __repr__(self) -> str:
        from tensorsched.tir.printer import format_stmt

        return format_stmt(self)


def as_stmt(value: Any) -> Stmt:
    return value if isinstance(value, Stmt) else Evaluate(value)


def same_items(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


class ForKind(IntEnum):
    SERIAL = 0
    PARALLEL = 1
    VECTORIZED = 2
    UNROLLED = 3
    THREAD_BINDING = 4


@statement
class For(Stmt):
    """A loop. A negative extent is an empty loop."""

    expression_fields = ("min", "extent")
    child_fields = ("body",)
    loop_var: Var
    min: PrimExpr
    extent: PrimExpr
    kind: ForKind
    body: Stmt
    thread_binding: IterVar | None = None
    annotations: Mapping[str, Any] = field(default_factory=lambda: _EMPTY)

    def __post_init__(self) -> None:
        _set(self, "min", convert(self.min).astype(self.loop_var.dtype))
        _set(self, "extent", convert(self.extent).astype(self.loop_var.dtype))
        _set(self, "kind", ForKind(self.kind))
        _set(self, "body", as_stmt(self.body))
        _set(self, "annotations", self.annotations or _EMPTY)


@statement
class While(Stmt):
    expression_fields = ("condition",)
    child_fields = ("body",)
    condition: PrimExpr
    body: Stmt


@statement
class IfThenElse(Stmt):
    expression_fields = ("condition",)
    condition: PrimExpr
    then_case: Stmt
    else_case: Stmt | None = None

    def __post_init__(self) -> None:
        _set(self, "condition", as_condition(self.condition, "IfThenElse"))

    @property
    def children(self) -> Sequence[Stmt]:
        return (self.then_case,) if self.else_case is None else (self.then_case, self.else_case)

    def with_children(self, children: Sequence[Stmt]) -> Stmt:
        return self.replace(then_case=children[0], else_case=children[1] if len(children) > 1 else None)


@statement
class SeqStmt(Stmt):
    seq: Sequence[Stmt]

    def __post_init__(self) -> None:
        _set(self, "seq", tuple(map(as_stmt, self.seq)))

    @property
    def children(self) -> Sequence[Stmt]:
        return self.seq

    def with_children(self, children: Sequence[Stmt]) -> Stmt:
        return self if same_items(children, self.seq) else sequence(children)

    def __getitem__(self, position: int) -> Stmt:
        return self.seq[position]

    def __len__(self) -> int:
        return len(self.seq)


@statement
class LetStmt(Stmt):
    expression_fields = ("value",)
    child_fields = ("body",)
    var: Var
    value: PrimExpr
    body: Stmt

    def __post_init__(self) -> None:
        Stmt.__post_init__(self)
        if self.var.dtype is not self.value.dtype:
            raise TVMError(f"Cannot bind {self.var.name}, which is {self.var.dtype}, to {self.value.dtype}.")


@statement
class AttrStmt(Stmt):
    """A remark on `body`. "thread_extent" and "virtual_thread" run it for each value of the axis `node`."""

    expression_fields = ("value",)
    child_fields = ("body",)
    node: Any
    attr_key: str
    value: PrimExpr
    body: Stmt


@statement
class AssertStmt(Stmt):
    """Run `body` if the condition holds, and else make the call fail with `message`."""

    expression_fields = ("condition", "message")
    child_fields = ("body",)
    condition: PrimExpr
    message: PrimExpr
    body: Stmt


@statement
class Evaluate(Stmt):
    expression_fields = ("value",)
    value: PrimExpr


@statement
class BufferStore(Stmt):
    """A store. Lanes where `predicate` is false touch no memory."""

    buffer: Buffer
    value: PrimExpr
    indices: Sequence[PrimExpr]
    predicate: PrimExpr | None = None

    def __post_init__(self) -> None:
        _set(self, "indices", self.buffer.check_indices(self.indices))
        _set(self, "value", convert(self.value))
        dtype = self.buffer.dtype_at(self.indices)
        if self.value.dtype is not dtype:
            raise TVMError(
                f"Cannot store {self.value.dtype} to {self.buffer.name}, which takes {dtype} there."
            )

    @property
    def expressions(self) -> Sequence[PrimExpr]:
        return (self.value, *self.indices) + (() if self.predicate is None else (self.predicate,))

    def with_expressions(self, expressions: Sequence[PrimExpr]) -> Stmt:
        if same_items(expressions, self.expressions):
            return self
        end = 1 + len(self.indices)
        predicate = None if self.predicate is None else expressions[end]
        return self.replace(value=expressions[0], indices=tuple(expressions[1:end]), predicate=predicate)


@statement
class Allocate(Stmt):
    """Memory for the length of `body`, in the scope of `buffer_var`, with no initial value."""

    child_fields = ("body",)
    buffer_var: Var
    dtype: DataType
    extents: Sequence[PrimExpr]
    condition: PrimExpr
    body: Stmt
    annotations: Mapping[str, Any] = field(default_factory=lambda: _EMPTY)

    def __post_init__(self) -> None:
        _set(self, "dtype", DataType(self.dtype))
        _set(self, "extents", tuple(map(convert, self.extents)))

    @property
    def expressions(self) -> Sequence[PrimExpr]:
        return self.extents

    def with_expressions(self, expressions: Sequence[PrimExpr]) -> Stmt:
        return self if same_items(expressions, self.extents) else self.replace(extents=tuple(expressions))

    @property
    def constant_bytes(self) -> int | None:
        """The size, if it is known before the call."""
        size = self.dtype.bytes
        for extent in self.extents:
            if type(extent) is not IntImm:
                return None
            size *= max(extent.value, 0)
        return size


@statement
class BufferRealize(Stmt):
    """Storage for the part `bounds` of a buffer, before buffers are flattened."""

    child_fields = ("body",)
    buffer: Buffer
    bounds: Sequence[Range]
    condition: PrimExpr
    body: Stmt

    @property
    def expressions(self) -> Sequence[PrimExpr]:
        return [part for bound in self.bounds for part in (bound.min, bound.extent)]

    def with_expressions(self, expressions: Sequence[PrimExpr]) -> Stmt:
        if same_items(expressions, self.expressions):
            return self
        return self.replace(bounds=tuple(map(Range.from_min_extent, expressions[::2], expressions[1::2])))


@statement
class AllReduce(Stmt):
    """Combine `values`, elements of local buffers, across `threads`. All get the result in place."""

    combiner: CommReducer
    values: Sequence[PrimExpr]
    threads: Sequence[str]  # Their tags.

    @property
    def expressions(self) -> Sequence[PrimExpr]:
        return self.values

    def with_expressions(self, expressions: Sequence[PrimExpr]) -> Stmt:
        return self if same_items(expressions, self.values) else self.replace(values=tuple(expressions))


NOTHING = Evaluate(convert(0))


def is_nothing(stmt: Stmt | None) -> bool:
    return stmt is None or (type(stmt) is Evaluate and not stmt.value.reads)


def is_thread_scope(stmt: Stmt) -> bool:
    """Whether `stmt` runs its body once for each block or thread of a kernel."""
    return type(stmt) is AttrStmt and stmt.attr_key == "thread_extent"


def stmt_list(stmt: Stmt) -> list[Stmt]:
    """The statements of a sequence, or else the lone statement."""
    return [part for child in stmt.seq for part in stmt_list(child)] if type(stmt) is SeqStmt else [stmt]


def sequence(statements: Iterable[Stmt]) -> Stmt:
    """The statements one after another, with no nested sequence and nothing idle."""
    parts = [part for stmt in statements for part in stmt_list(stmt) if not is_nothing(part)]
    return SeqStmt(parts) if len(parts) > 1 else parts[0] if parts else NOTHING


def allocated(buffer: Buffer, body: Stmt, span: Span | None = None) -> Stmt:
    """`body`, with memory for `buffer` in the scope of its pointer."""
    return Allocate(buffer.data, buffer.dtype, buffer.shape, TRUE, body, span=span)


def guarded(condition: PrimExpr, body: Stmt) -> Stmt:
    """`body`, run only if `condition` holds."""
    if type(condition) is IntImm:
        return body if condition is TRUE else NOTHING
    return IfThenElse(condition, body, span=body.span)
