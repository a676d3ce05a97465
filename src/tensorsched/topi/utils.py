"""Shapes, axes and indices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorsched import te
from tensorsched.arith import Facts
from tensorsched.error import refusal
from tensorsched.te.tensor import Tensor
from tensorsched.tir.expr import IntImm, convert
from tensorsched.tir.operators import ceildiv, unravel
from tensorsched.tir.reducer import as_tuple
from tensorsched.tir.traverse import Task, run
from tensorsched.topi.tag import is_injective

prod, unravel_index, ceil_div = math.prod, unravel, ceildiv


def simplify(expr: Any) -> Any:
    """An index expression in its simplest form, which is a Python int if it is constant."""
    simple = Facts().simplify(convert(expr))
    return simple.value if type(simple) is IntImm else simple


def get_const_int(expr: Any) -> int:
    value = simplify(expr)
    if not isinstance(value, int):
        raise ValueError(f"`{expr}` is not a constant integer.")
    return value


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """A shape with its constant extents as Python ints. Symbolic ones stay."""
    return tuple(map(simplify, in_tuple))


def equal_const_int(expr: Any, value: int) -> bool:
    simple = simplify(expr)
    return isinstance(simple, int) and simple == value


def ravel_index(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    """The position of an element in row-major order."""
    pairs = zip(indices, shape, strict=True)
    return functools.reduce(lambda position, pair: position * pair[1] + pair[0], pairs, convert(0))


def traverse_inline(s: Any, final_op: Any, callback: Callable[[Any], Any]) -> None:
    """Inline the stages with injective tags that lead to `final_op`, for a hand-written schedule.

    `callback` gets each of those and each stage that they read, producers first.
    """
    seen = set()

    def visit(op: Any) -> Task[None]:
        seen.add(op)
        if is_injective(op.tag):
            if op not in s.outputs:
                s[op].compute_inline()
            for tensor in op.input_tensors:
                if isinstance(tensor.op, te.ComputeOp) and tensor.op not in seen:
                    yield visit(tensor.op)
        callback(op)

    run(visit(final_op))


def define(shape: Any, element: Callable[..., Any], name: str, tag: str) -> Any:
    """`te.compute`, except that the tag of a `tag_scope` around it wins."""
    result = te.compute(shape, element, name)
    op = as_tuple(result)[0].op
    op.tag = op.tag or tag
    return result


def axis_number(axis: Any, rank: int, owner: str) -> int:
    """`axis` counted from the front."""
    if not -rank <= operator.index(axis) < rank:
        raise refusal(f"{owner} is given axis {axis}, but there are only {rank} axes.")
    return operator.index(axis) % rank


def axis_numbers(axes: Any, rank: int, owner: str) -> list[int]:
    numbers = [axis_number(axis, rank, owner) for axis in as_tuple(axes)]
    if len(set(numbers)) != len(numbers):
        raise refusal(f"{owner} is given the same axis twice in {axes}.")
    return numbers


def replaced(items: Sequence[Any], position: int, *new: Any) -> list[Any]:
    """`items` with `new` in the place of the one at `position`."""
    return [*items[:position], *new, *items[position + 1 :]]


def updated(items: Sequence[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """`items` with one of `new` at each of `positions`."""
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(position, item) for position, item in enumerate(items)]


def differ(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are known to differ. Symbolic extents are taken to agree."""
    gaps = (simplify(x - y) for x, y in zip(a, b, strict=True))
    return len(a) != len(b) or any(isinstance(gap, int) and gap != 0 for gap in gaps)


def misfit(owner: str, need: str, *tensors: Tensor) -> Exception:
    """The error for operands of the wrong shapes."""
    shapes = ", ".join(f"{tensor.name} has the shape {tensor.shape}" for tensor in tensors)
    return refusal(f"{owner} needs {need}, but {shapes or 'it is given none'}.")


def one_of(value: Any, choices: Iterable[str], what: str) -> None:
    if value not in choices:
        raise refusal(f"{what} is {value!r}, but must be one of {', '.join(choices)}.")
