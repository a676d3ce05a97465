"""A tensor graph as a flat list of records, which names it in the store and carries it to other processes.

Expressions are interned and may be thousands of nodes deep, so `pickle` cannot take them as they are.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.te.operation import ComputeOp, ExternOp, Operation, PlaceholderOp, ScanOp
from tensorsched.te.tensor import Tensor
from tensorsched.tir import expr
from tensorsched.tir.axis import IterVar, Range
from tensorsched.tir.dtype import DataType
from tensorsched.tir.intrinsic import Op


class Name(str):
    """Text that changes nothing about what is computed."""


class Record(NamedTuple):
    """A call that makes one object. An argument is a plain value, or in a list an earlier record's number."""

    make: Callable[..., Any]
    arguments: list[Any]


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _expression_arguments(node: expr.PrimExpr) -> Sequence[Any]:
    match node:
        case expr.Var():
            return Name(node.name), node.type_annotation or node.dtype
        case expr.StringImm():
            return (node.value,)
        case expr.Immediate() | expr.Cast():
            return node.dtype, node.value
        case expr.Ramp() | expr.Broadcast():
            return *node.operands, node.lanes
        case expr.Shuffle():
            return node.vectors, node.indices
        case expr.Let():
            return node.var, *node.operands
        case expr.Call():
            return node.dtype, node.op, node.args
        case expr.BufferLoad():
            return node.buffer, node.indices, node.predicate
        case expr.ProducerLoad():
            return node.producer, node.indices
        case expr.Reduce():
            return node.combiner, node.source, node.axis, node.condition, node.value_index, node.init
    return node.operands


def _operation_arguments(op: Operation) -> Sequence[Any]:
    if isinstance(op, PlaceholderOp):
        return Name(op.name), op.shape, op.dtype
    heading = Name(op.name), Name(op.tag), None
    if isinstance(op, ScanOp):
        return *heading, op.scan_axis, op.init, op.update, op.state_placeholder, op.inputs
    if isinstance(op, ExternOp):
        return *heading, op.inputs, op.input_placeholders, op.output_placeholders, op.body
    assert isinstance(op, ComputeOp)
    return *heading, op.axis, op.body


def _recipe(item: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
    match item:
        case expr.PrimExpr():
            return type(item), _expression_arguments(item)
        case Operation():
            return type(item), _operation_arguments(item)
        case Tensor():
            return Operation.output, (item.op, item.value_index)
        case IterVar():
            return IterVar, (item.dom, item.var, item.iter_type, item.thread_tag)
        case Range():
            return Range.from_min_extent, (item.min, item.extent)
        case DataType():
            return DataType, (str(item),)
        case Op():
            return Op.get, (item.name,)
        case expr.PointerType():
            return expr.PointerType, item
        case list() | tuple():
            return _tuple, item
        case Mapping():
            return dict, (list(item.items()),)
        case _ if dataclasses.is_dataclass(item):  # Statements, buffers and reducers.
            fields = [(name, getattr(item, name)) for name in item.__match_args__]  # type: ignore[union-attr]
            return type(item), [Name(value) if name == "name" else value for name, value in fields]
    return str, (str(item),)  # An annotation of the user's.


def _is_plain(item: Any) -> bool:
    return item is None or (isinstance(item, str | int | float) and not isinstance(item, DataType))


def flatten(root: Any) -> list[Record]:
    """The records of all that `root` refers to, and last its own."""
    records: list[Record] = []
    numbers: dict[int, tuple[int, Any]] = {}  # Each item is kept, so that no other gets its identity.
    pending: list[tuple[Any, Any]] = [(root, None)]
    while pending:
        item, recipe = pending.pop()
        if recipe is not None:
            make, arguments = recipe
            numbers[id(item)] = len(records), item
            records.append(Record(make, [x if _is_plain(x) else [numbers[id(x)][0]] for x in arguments]))
        elif not _is_plain(item) and id(item) not in numbers:
            make, arguments = _recipe(item)
            # Whether equal tuples are one object is an accident, which must not show in a fingerprint.
            arguments = [list(x) if type(x) in (tuple, list) else x for x in arguments]
            pending += [(item, (make, arguments)), *((each, None) for each in reversed(arguments))]
    return records


def rebuild(records: Sequence[Record]) -> Any:
    made: list[Any] = []
    for make, arguments in records:
        made.append(make(*(made[each[0]] if type(each) is list else each for each in arguments)))
    return made[-1]


def fingerprint(outputs: Sequence[Tensor]) -> str:
    """Equal for graphs that differ only in names. It is stored, so it must stay as it is between releases."""
    rows = [
        [make.__name__, *(each for each in arguments if not isinstance(each, Name))]
        for make, arguments in flatten(list(outputs))
    ]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
