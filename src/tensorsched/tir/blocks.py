"""Block statements, which work on whole tiles. `transform.programs` turns them into loops or threads.

A tile is a buffer in the scope "tile", whose extents are powers of two. It needs no `Allocate`. A block
statement runs once for each element of its `shape`, in any order, and names that element by `AXES`. These are
the same variables in every statement, counted from the last axis, so that broadcasting changes no expression.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tensorsched.limits import MAX_RANK
from tensorsched.tir import operators
from tensorsched.tir.axis import CommReducer
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import BufferLoad, Call, PrimExpr, Select, Var
from tensorsched.tir.stmt import BufferStore, Stmt, same_items, statement
from tensorsched.tir.traverse import touches_memory
from tensorsched.tir.walk import expressions, statements

type Shape = tuple[int, ...]
AXES = tuple(Var("jih"[n] if n < 3 else f"axis{n}") for n in range(MAX_RANK))
DEPTH = Var("k")  # The axis that a `Gemm` sums over.
ANY_AXIS = frozenset([*AXES, DEPTH])
STAGES = "stages"


def axes_of(shape: Sequence[Any]) -> tuple[Var, ...]:
    return AXES[: len(shape)][::-1]


def extents_of(shape: Shape) -> dict[Var, int]:
    return dict(zip(axes_of(shape), shape, strict=True))


def indices_of(shape: Shape) -> list[PrimExpr]:
    """An axis of extent 1 appears in no expression."""
    return [
        axis if extent > 1 else operators.const(0) for axis, extent in zip(axes_of(shape), shape, strict=True)
    ]


def new_tile(shape: Shape, dtype: DataType, name: str) -> BufferLoad:
    """The element of a new tile that a statement of the same shape is at."""
    return BufferLoad(decl_buffer(shape, dtype, name, scope="tile"), indices_of(shape))


def shape_of(tile: Buffer) -> Shape:
    return tuple(map(int, tile.shape))  # type: ignore[arg-type]


def size_of(tile: Buffer) -> int:
    return math.prod(shape_of(tile))


def is_tile(access: Any) -> bool:
    """Whether `access` is a load or a store of a tile."""
    return type(access) in (BufferLoad, BufferStore) and access.buffer.data.scope == "tile"


@statement
class Bind(Stmt):
    """Give a scalar a name for the rest of the sequence. Unlike a `LetStmt`, it leaves that flat."""

    expression_fields = ("value",)
    var: Var
    value: PrimExpr


@statement
class Block(Stmt):
    shape: Shape


@statement
class Map(Block):
    """Run `body` for each element: fill a tile, load, store, or have some other effect."""

    child_fields = ("body",)
    body: Stmt
    order: str = ""  # Of an atomic operation: "relaxed", "acquire", "release" or "acq_rel".


@statement
class Fold(Block):
    """Combine `sources` along the axis numbered `axis`. The combiner need have no identity."""

    targets: Sequence[BufferLoad]
    sources: Sequence[PrimExpr]
    axis: int
    combiner: CommReducer

    @property
    def expressions(self) -> Sequence[PrimExpr]:
        return self.sources

    def with_expressions(self, expressions: Sequence[PrimExpr]) -> Stmt:
        return self if same_items(expressions, self.sources) else self.replace(sources=tuple(expressions))


@statement
class Reduction(Fold):
    """The targets lack the axis. The elements are combined in any order."""

    @property
    def places(self) -> list[BufferLoad]:
        """The targets, by the axes of this statement."""
        indices = [index for axis, index in enumerate(indices_of(self.shape)) if axis != self.axis]
        return [BufferLoad(target.buffer, indices) for target in self.targets]


@statement
class Scan(Fold):
    """Each element of the targets combines those up to it, in order from the first or from the last."""

    reverse: bool = False


@statement
class Gemm(Block):
    """`target = initial + sum(a * b for DEPTH in range(depth))`. `a` and `b` are elements of tiles."""

    expression_fields = ("initial", "a", "b")
    target: BufferLoad
    initial: PrimExpr
    a: BufferLoad
    b: BufferLoad
    depth: int
    is_rough: bool = False  # Whether float32 may be cut to TF32, and sums of 8-bit floats to fewer bits.
    columns: int = 0  # If set, nothing reads the target's later columns.
    is_weighting: bool = False  # Whether `a` is float32 of at most about 1, and `b` a float of 16 bits.


@statement
class Program(Stmt):
    """Block statements, inside the thread scopes of their grid if they have one."""

    child_fields = ("body",)
    body: Stmt
    warps: int  # That work on each statement together, on a GPU.
    stages: int  # How many iterations' tiles a loop holds at once, unless its annotation `STAGES` says.


def has_programs(root: Stmt) -> bool:
    return any(type(stmt) is Program for stmt in statements(root))


def store_to(place: BufferLoad, value: PrimExpr) -> BufferStore:
    return BufferStore(place.buffer, value, place.indices)


def fill(place: BufferLoad, value: PrimExpr) -> Map:
    return Map(shape_of(place.buffer), store_to(place, value))


def reads(root: Stmt) -> list[BufferLoad]:
    """The distinct loads in `root`, of tiles and of memory."""
    return [node for node in expressions(root, touches_memory) if type(node) is BufferLoad]


def writes(root: Stmt) -> Iterator[Any]:
    """The places in tiles and in memory that `root` writes, each with a `buffer` and `indices`."""
    for stmt in statements(root):
        if isinstance(stmt, Fold):
            yield from stmt.targets
        elif type(stmt) is Gemm:
            yield stmt.target
        elif type(stmt) is BufferStore:
            yield stmt
        elif place := atomic_place(stmt):
            yield place[0]


def atomic_place(stmt: Any) -> Sequence[BufferLoad]:
    """The element that `stmt` works on atomically, if it does."""
    value = getattr(stmt, "value", None)
    return value.args[2].operands if type(value) is Call and value.op.name == "tir.atomic" else ()  # type: ignore[return-value]


def updated(operation: str, old: PrimExpr, operands: Sequence[PrimExpr]) -> PrimExpr:
    """What an atomic operation leaves in memory."""
    if operation == "cas":
        bits = f"uint{old.dtype.bits}"
        is_expected = operators.reinterpret(bits, old).equal(operators.reinterpret(bits, operands[0]))
        return Select(is_expected, operands[1], old)
    if operation in ("load", "xchg"):
        return (old, *operands)[-1]
    names = {"add": "add", "min": "minimum", "max": "maximum"}
    return getattr(operators, names.get(operation, f"bitwise_{operation}"))(old, *operands)
