"""Expression nodes.

Nodes are immutable and interned: equal fields give the same object, so `is` compares structure and an
expression is a shared graph. Constructors check types but never fold; `operators` promotes and folds.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from tensorsched.error import TVMError
from tensorsched.tir.dtype import BOOL, FLOAT32, HANDLE, INT32, INT64, DataType
from tensorsched.tir.intrinsic import Op
from tensorsched.tir.operand import Operand

if TYPE_CHECKING:
    from tensorsched.tir.axis import CommReducer, IterVar
    from tensorsched.tir.buffer import Buffer

# Keys hold the identities of a node's children, which the node keeps alive for as long as its entry lasts.
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_intern_lock = threading.RLock()
_set = object.__setattr__
_NO_VARIABLES: frozenset[Var] = frozenset()


class PrimExpr(Operand):
    """A typed value."""

    __slots__ = ("__weakref__", "dtype", "operands", "reads", "variables")
    dtype: DataType
    operands: tuple[PrimExpr, ...]
    variables: frozenset[Var]  # Every variable mentioned, the data pointers of loads included.
    reads: bool  # Whether it touches memory or has an effect, so that its place in the program matters.

    @classmethod
    def _create(cls, key: Any, dtype: DataType, operands: tuple[PrimExpr, ...], **fields: Any) -> Self:
        node = object.__new__(cls)
        variables, reads = fields.pop("variables", _NO_VARIABLES), fields.pop("reads", False)
        for operand in operands:
            reads = reads or operand.reads
            if not operand.variables <= variables:
                variables = variables | operand.variables if variables else operand.variables
        _set(node, "dtype", dtype)
        _set(node, "operands", operands)
        _set(node, "variables", variables)
        _set(node, "reads", reads)
        for name, value in fields.items():
            _set(node, name, value)
        if key is None:
            return node
        with _intern_lock:
            return _interned.setdefault(key, node)

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        """The same operation on other operands."""
        return type(self)(*operands)

    def asobject(self) -> PrimExpr:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Expressions are immutable: build a new {type(self).__name__} instead.")

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        from tensorsched.tir.printer import format_expr

        return format_expr(self)


def convert(value: Any) -> PrimExpr:
    """`value` as an expression. An int is int32 if it fits, a float is float32, NumPy keeps its dtype."""
    if isinstance(value, Operand):
        return value.asobject()
    if isinstance(value, str):
        return StringImm(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        dtype = DataType(value.dtype)
        return FloatImm(dtype, float(value)) if dtype.is_float else IntImm(dtype, int(value))
    if isinstance(value, bool):
        return IntImm(BOOL, value)
    if isinstance(value, int):
        return IntImm(INT32 if -(2**31) <= value < 2**31 else INT64, value)
    if isinstance(value, float):
        return FloatImm(FLOAT32, value)
    raise TVMError(f"Expected a number or a scalar expression, but got {type(value).__name__} {value!r}.")


def _operand(position: int) -> Any:
    return property(lambda node: node.operands[position])


class PointerType(NamedTuple):
    element_type: DataType
    storage_scope: str = "global"


class Var(PrimExpr):
    """A variable. Two variables of one name are different variables."""

    __slots__ = ("name", "type_annotation")
    name: str
    type_annotation: PointerType | None

    def __new__(cls, name: str, dtype: Any = INT32) -> Self:
        pointer = dtype if isinstance(dtype, PointerType) else None
        dtype = DataType(dtype) if pointer is None else HANDLE
        variable = cls._create(None, dtype, (), name=str(name), type_annotation=pointer)
        _set(variable, "variables", frozenset([variable]))
        return variable

    @property
    def scope(self) -> str:
        """Where the memory lives that this variable points to."""
        return self.type_annotation.storage_scope if self.type_annotation else "global"


class SizeVar(Var):
    """A variable that is never negative."""

    __slots__ = ()


class Immediate(PrimExpr):
    """A constant, which compares and hashes like its value."""

    __slots__ = ("value",)
    value: Any

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)


class IntImm(Immediate):
    __slots__ = ()
    value: int

    def __new__(cls, dtype: Any, value: Any) -> Self:
        dtype, value = DataType(dtype), int(value)
        key = (cls, dtype, value)
        node = _interned.get(key)
        if node is not None:
            return node
        if dtype.is_float or dtype.lanes > 1:
            raise TVMError(f"An IntImm needs a scalar integer dtype, not {dtype}.")
        least, greatest = dtype.limits
        if not least <= value <= greatest:
            raise TVMError(f"The constant {value} does not fit in {dtype} ({least} to {greatest}).")
        return cls._create(key, dtype, (), value=value)

    def __index__(self) -> int:
        return self.value


class FloatImm(Immediate):
    __slots__ = ()
    value: float

    def __new__(cls, dtype: Any, value: Any) -> Self:
        dtype = DataType(dtype)
        if not dtype.is_float or dtype.lanes > 1:
            raise TVMError(f"A FloatImm needs a scalar float dtype, not {dtype}.")
        value = dtype.round(float(value))
        key = (cls, dtype, value.hex())  # Tells 0.0 from -0.0, and makes NaN equal itself.
        node = _interned.get(key)
        return cls._create(key, dtype, (), value=value) if node is None else node


class StringImm(Immediate):
    __slots__ = ()
    value: str
    __hash__ = Immediate.__hash__

    def __new__(cls, value: str) -> Self:
        return cls._create((cls, value), HANDLE, (), value=value)

    def __eq__(self, other: Any) -> Any:
        return self is other or (isinstance(other, str) and self.value == other)

    def __ne__(self, other: Any) -> Any:
        return not self == other


class Cast(PrimExpr):
    """Conversion. Floats truncate towards zero, integers wrap, and anything but zero is true."""

    __slots__ = ()
    value: PrimExpr = _operand(0)

    def __new__(cls, dtype: Any, value: Any) -> Self:
        dtype, value = DataType(dtype), convert(value)
        if dtype.lanes != value.dtype.lanes:
            raise TVMError(f"Cannot cast {value.dtype} to {dtype}: the numbers of lanes differ.")
        key = (cls, dtype, id(value))
        node = _interned.get(key)
        return cls._create(key, dtype, (value,)) if node is None else node

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return Cast(self.dtype.with_lanes(operands[0].dtype.lanes), operands[0])


class Binary(PrimExpr):
    """An operation on two values of one dtype."""

    __slots__ = ()
    symbol: ClassVar[str]
    a: PrimExpr = _operand(0)
    b: PrimExpr = _operand(1)

    def __new__(cls, a: Any, b: Any) -> Self:
        node = _interned.get((cls, id(a), id(b)))
        if node is not None:
            return node
        a, b = convert(a), convert(b)
        if a.dtype is not b.dtype:
            raise TVMError(f"{cls.__name__} needs operands of one dtype, but got {a.dtype} and {b.dtype}.")
        dtype = BOOL.with_lanes(a.dtype.lanes) if issubclass(cls, Comparison) else a.dtype
        return cls._create((cls, id(a), id(b)), dtype, (a, b))


class Add(Binary):
    __slots__ = ()
    symbol = "+"


class Sub(Binary):
    __slots__ = ()
    symbol = "-"


class Mul(Binary):
    __slots__ = ()
    symbol = "*"


class Div(Binary):
    """Division. Integers round towards zero, and give 0 for a zero divisor."""

    __slots__ = ()
    symbol = "/"


class Mod(Binary):
    """Remainder of `Div`, with the sign of `a`."""

    __slots__ = ()
    symbol = "truncmod"


class FloorDiv(Binary):
    """Integer division that rounds down, and gives 0 for a zero divisor."""

    __slots__ = ()
    symbol = "//"


class FloorMod(Binary):
    """Remainder of `FloorDiv`, with the sign of `b`, or 0 for a zero divisor."""

    __slots__ = ()
    symbol = "%"


class Min(Binary):
    """The lesser value, or NaN if either is."""

    __slots__ = ()
    symbol = "min"


class Max(Binary):
    """The greater value, or NaN if either is."""

    __slots__ = ()
    symbol = "max"


class And(Binary):
    __slots__ = ()
    symbol = "and"


class Or(Binary):
    __slots__ = ()
    symbol = "or"


class Comparison(Binary):
    __slots__ = ()


class EQ(Comparison):
    __slots__ = ()
    symbol = "=="

    def __bool__(self) -> bool:
        return self.a is self.b


class NE(Comparison):
    __slots__ = ()
    symbol = "!="

    def __bool__(self) -> bool:
        return self.a is not self.b


class LT(Comparison):
    __slots__ = ()
    symbol = "<"


class LE(Comparison):
    __slots__ = ()
    symbol = "<="


class GT(Comparison):
    __slots__ = ()
    symbol = ">"


class GE(Comparison):
    __slots__ = ()
    symbol = ">="


class Not(PrimExpr):
    __slots__ = ()
    a: PrimExpr = _operand(0)

    def __new__(cls, a: Any) -> Self:
        a = as_condition(a, "Not")
        return cls._create((cls, id(a)), a.dtype, (a,))


def as_condition(value: Any, user: str) -> PrimExpr:
    """`value` as a bool expression for the operation called `user`."""
    condition = convert(value)
    if not condition.dtype.is_bool:
        raise TVMError(f"{user} needs a bool condition, but `{condition}` is {condition.dtype}.")
    return condition


class Select(PrimExpr):
    """One of two values, both of which may be evaluated. A scalar condition may choose between vectors."""

    __slots__ = ()
    condition: PrimExpr = _operand(0)
    true_value: PrimExpr = _operand(1)
    false_value: PrimExpr = _operand(2)

    def __new__(cls, condition: Any, true_value: Any, false_value: Any) -> Self:
        condition, a, b = as_condition(condition, "Select"), convert(true_value), convert(false_value)
        if a.dtype is not b.dtype or condition.dtype.lanes not in (1, a.dtype.lanes):
            raise TVMError(f"Select cannot choose between {a.dtype} and {b.dtype} by {condition.dtype}.")
        return cls._create((cls, id(condition), id(a), id(b)), a.dtype, (condition, a, b))


class Ramp(PrimExpr):
    """The vector `base, base + stride, ...`."""

    __slots__ = ()
    base: PrimExpr = _operand(0)
    stride: PrimExpr = _operand(1)

    def __new__(cls, base: Any, stride: Any, lanes: Any) -> Self:
        base, stride, lanes = convert(base), convert(stride), int(lanes)
        if lanes < 2 or base.dtype.lanes > 1 or not (base.dtype.is_integer and stride.dtype.is_integer):
            raise TVMError("A Ramp needs a scalar integer base and stride, and at least 2 lanes.")
        stride = stride.astype(base.dtype)
        return cls._create((cls, id(base), id(stride), lanes), base.dtype.with_lanes(lanes), (base, stride))

    @property
    def lanes(self) -> int:
        return self.dtype.lanes

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return Ramp(operands[0], operands[1], self.lanes)


class Broadcast(PrimExpr):
    """A scalar in every lane."""

    __slots__ = ()
    value: PrimExpr = _operand(0)

    def __new__(cls, value: Any, lanes: Any) -> Self:
        value, lanes = convert(value), int(lanes)
        if lanes < 2 or value.dtype.lanes > 1:
            raise TVMError("A Broadcast needs a scalar value and at least 2 lanes.")
        return cls._create((cls, id(value), lanes), value.dtype.with_lanes(lanes), (value,))

    @property
    def lanes(self) -> int:
        return self.dtype.lanes

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return Broadcast(operands[0], self.lanes)


class Shuffle(PrimExpr):
    """The lanes numbered `indices` of `vectors` laid end to end. Scalars count as one lane."""

    __slots__ = ("indices",)
    indices: tuple[int, ...]

    def __new__(cls, vectors: Sequence[Any], indices: Sequence[Any]) -> Self:
        operands, lanes = tuple(map(convert, vectors)), tuple(map(int, indices))
        count = sum(operand.dtype.lanes for operand in operands)
        if len({operand.dtype.scalar for operand in operands}) != 1:
            raise TVMError("A Shuffle needs vectors of one element type.")
        if not lanes or not all(0 <= lane < count for lane in lanes):
            raise TVMError(f"A Shuffle of {count} lanes cannot take lanes {list(lanes)}.")
        dtype = operands[0].dtype.with_lanes(len(lanes))
        return cls._create((cls, lanes, *map(id, operands)), dtype, operands, indices=lanes)

    @property
    def vectors(self) -> tuple[PrimExpr, ...]:
        return self.operands

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return Shuffle(operands, self.indices)


class Let(PrimExpr):
    """`body`, with `var` standing for `value`."""

    __slots__ = ("var",)
    var: Var
    value: PrimExpr = _operand(0)
    body: PrimExpr = _operand(1)

    def __new__(cls, var: Var, value: Any, body: Any) -> Self:
        value, body = convert(value), convert(body)
        if var.dtype is not value.dtype:
            raise TVMError(f"Let cannot bind {var.name}, which is {var.dtype}, to a {value.dtype} value.")
        node = cls._create((cls, id(var), id(value), id(body)), body.dtype, (value, body), var=var)
        _set(node, "variables", node.variables - var.variables)
        return node

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return Let(self.var, *operands)


class Call(PrimExpr):
    """A call of an intrinsic."""

    __slots__ = ("op",)
    op: Op

    def __new__(cls, dtype: Any, op: Op | str, args: Sequence[Any]) -> Self:
        dtype, operands = DataType(dtype or "void"), tuple(map(convert, args))
        op = Op.get(op) if isinstance(op, str) else op
        # Two calls with effects are two events, however alike they look.
        key = (cls, dtype, op, *map(id, operands)) if op.is_pure else None
        return cls._create(key, dtype, operands, op=op, reads=not op.is_pure)

    @property
    def args(self) -> tuple[PrimExpr, ...]:
        return self.operands

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return Call(self.dtype, self.op, operands)


def is_call(node: Any, name: str) -> bool:
    return type(node) is Call and node.op.name == name


class BufferLoad(PrimExpr):
    """An element of a buffer, or one for each lane of the last index.

    Lanes where `predicate` is false touch no memory and give zero.
    """

    __slots__ = ("buffer", "indices", "predicate")
    buffer: Buffer
    indices: tuple[PrimExpr, ...]
    predicate: PrimExpr | None

    def __new__(cls, buffer: Buffer, indices: Sequence[Any], predicate: PrimExpr | None = None) -> Self:
        indices = buffer.check_indices(indices)
        key = (cls, id(buffer), id(predicate), *map(id, indices))
        node = _interned.get(key)
        if node is not None:
            return node
        return cls._create(
            key,
            buffer.dtype_at(indices),
            indices if predicate is None else (*indices, predicate),
            buffer=buffer,
            indices=indices,
            predicate=predicate,
            variables=buffer.data.variables,
            reads=True,
        )

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        if self.predicate is None:
            return BufferLoad(self.buffer, operands)
        return BufferLoad(self.buffer, operands[:-1], operands[-1])


class ProducerLoad(PrimExpr):
    """An element of a tensor, which has no storage yet."""

    __slots__ = ("producer",)
    producer: Any

    def __new__(cls, producer: Any, indices: Sequence[Any]) -> Self:
        operands = tuple(map(convert, indices))
        key = (cls, id(producer), *map(id, operands))
        return cls._create(key, producer.dtype, operands, producer=producer, reads=True)

    @property
    def indices(self) -> tuple[PrimExpr, ...]:
        return self.operands

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        return ProducerLoad(self.producer, operands)


class Reduce(PrimExpr):
    """Result `value_index` of folding `source` with `combiner` over `axis`, wherever `condition` holds."""

    __slots__ = ("axis", "combiner", "value_index")
    combiner: CommReducer
    axis: tuple[IterVar, ...]
    value_index: int

    def __new__(
        cls,
        combiner: CommReducer,
        src: Sequence[Any],
        rdom: Sequence[IterVar],
        condition: Any,
        value_index: int,
        init: Sequence[Any] | None = None,
    ) -> Self:
        operands = (as_condition(condition, "A reduction"), *map(convert, (*src, *(init or ()))))
        key = (cls, id(combiner), value_index, tuple(map(id, rdom)), *map(id, operands))
        dtype = operands[1 + value_index].dtype
        return cls._create(key, dtype, operands, combiner=combiner, axis=tuple(rdom), value_index=value_index)

    condition: PrimExpr = _operand(0)

    @property
    def source(self) -> tuple[PrimExpr, ...]:
        return self.operands[1 : 1 + len(self.combiner.result)]

    @property
    def init(self) -> tuple[PrimExpr, ...]:
        """What to start from instead of the identity; empty if nothing."""
        return self.operands[1 + len(self.combiner.result) :]

    def with_operands(self, operands: Sequence[PrimExpr]) -> PrimExpr:
        end = 1 + len(self.combiner.result)
        return Reduce(
            self.combiner, operands[1:end], self.axis, operands[0], self.value_index, operands[end:]
        )


TRUE, FALSE = IntImm(BOOL, 1), IntImm(BOOL, 0)
