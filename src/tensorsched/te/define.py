"""The functions that users state their maths with."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from tensorsched.arith import ZERO, Facts
from tensorsched.error import refusal, refusing
from tensorsched.limits import MAX_ELEMENTS, MAX_RANK
from tensorsched.te.operation import ComputeOp, ExternOp, Operation, PlaceholderOp, ScanOp
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import BLOCK_TAGS, THREAD_TAGS, IterVar, Range
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.dtype import INT32, INT64, DataType
from tensorsched.tir.expr import IntImm, PrimExpr, Reduce, SizeVar, Var, convert
from tensorsched.tir.reducer import as_tuple
from tensorsched.tir.stmt import as_stmt, same_items
from tensorsched.tir.traverse import post_order

VIRTUAL_TAGS = ("vthread", "cthread", "vthread.x", "vthread.y", "vthread.z")
_tag: contextvars.ContextVar[str] = contextvars.ContextVar("tag", default="")


@contextlib.contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Give `tag` to every operation made inside. Works as a decorator too."""
    token = _tag.set(_tagged(tag))
    try:
        yield
    finally:
        _tag.reset(token)


def _tagged(tag: str) -> str:
    if tag and _tag.get():
        raise ValueError(f"Tags do not nest: {tag!r} is inside the scope of {_tag.get()!r}.")
    return tag or _tag.get()


def var(name: str = "tindex", dtype: Any = "int32") -> Var:
    """A size or a scalar argument, known only at the call."""
    return Var(name, dtype)


def size_var(name: str = "size", dtype: Any = "int32") -> Var:
    """A `var` that is never negative."""
    return SizeVar(name, dtype)


def _extent(value: Any, owner: str) -> PrimExpr:
    # Programs often divide a size with `/`.
    extent = convert(int(value) if isinstance(value, float) and value.is_integer() else value)
    if not extent.dtype.is_integer or extent.dtype.lanes > 1:
        raise refusal(f"{owner} has the extent `{extent}`, which is {extent.dtype} and not an integer.")
    if type(extent) is IntImm:
        return convert(extent.value)
    return extent if extent.dtype in (INT32, INT64) else extent.astype(INT64)


def as_shape(shape: Any, owner: str) -> list[PrimExpr]:
    listed = shape.tolist() if hasattr(shape, "tolist") else shape
    extents = [_extent(value, owner) for value in as_tuple(listed)]
    constants = [extent.value for extent in extents if type(extent) is IntImm]
    if len(extents) > MAX_RANK:
        raise refusal(f"{owner} has {len(extents)} axes; the limit is {MAX_RANK}.")
    if min(constants, default=0) < 0:
        raise refusal(f"{owner} has a negative extent in its shape {extents}.")
    if math.prod(constants) > MAX_ELEMENTS:
        raise refusal(
            f"{owner} has the shape {extents}; the limit is 2**{MAX_ELEMENTS.bit_length() - 1} elements."
        )
    if any(extent.reads for extent in extents):
        raise refusal(f"The shape {extents} of {owner} reads a tensor. Pass the size as a te.var instead.")
    return extents


@refusing
def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> Tensor:
    """An input tensor."""
    return PlaceholderOp(name, as_shape(shape, name), DataType(dtype or "float32")).output(0)


@refusing
def reduce_axis(dom: Any, name: str = "rv", thread_tag: str = "") -> IterVar:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`."""
    if not isinstance(dom, Range):
        if len(as_tuple(dom)) != 2:
            raise refusal(f"The axis {name} needs a pair (begin, end), such as (0, n), not {dom!r}.")
        dom = Range(*(_extent(end, f"The axis {name}") for end in dom))
    return IterVar(dom, name, IterVar.CommReduce, thread_tag)


@refusing
def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> IterVar:
    """A block, thread or virtual thread index to bind loops to."""
    if isinstance(dom, str):
        dom, tag, name = None, dom, name or tag
    if tag not in (*BLOCK_TAGS, *THREAD_TAGS, *VIRTUAL_TAGS):
        raise refusal(f"Unknown thread tag {tag!r}. Use blockIdx.x to .z, threadIdx.x to .z, or vthread.")
    return IterVar(dom, name or tag, IterVar.ThreadIndex, tag)


def unannotated(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy to take the signature of. That evaluates annotations, which may name what is not defined."""
    if not isinstance(function, FunctionType):
        return function
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__, bare.__dict__ = function.__kwdefaults__, vars(function)
    return bare


def index_names(function: Callable[..., Any], rank: int, owner: str) -> list[str]:
    """The names that `function` gives to `rank` indices."""
    parameters = inspect.signature(unannotated(function)).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = sum(each.default is each.empty for each in positional)
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    if required > rank or (len(positional) < rank and not takes_any):
        raise refusal(f"{owner} has {rank} axes, but its function takes {required} indices.")
    return [positional[n].name if n < len(positional) else f"i{n}" for n in range(rank)]


def _results(op: Operation) -> Any:
    return op.outputs[0] if op.num_outputs == 1 else tuple(op.outputs)


@refusing
def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """The tensor whose element at each index is `fcompute(*index)`; several if that gives a tuple."""
    extents = as_shape(shape, name)
    names = index_names(fcompute, len(extents), name)
    axis = [
        IterVar(Range(extent), each, IterVar.DataPar) for extent, each in zip(extents, names, strict=True)
    ]
    values = fcompute(*(each.var for each in axis))
    if values is None or not as_tuple(values):
        raise refusal(f"The function of {name} returns nothing. It should return the element's value.")
    body = [convert(value) for value in as_tuple(values)]
    _check_reductions(name, body)
    return _results(ComputeOp(name, _tagged(tag), attrs, axis, body))


def _check_reductions(name: str, body: list[Any]) -> None:
    if any(type(node) is Reduce for node in post_order(*(each for value in body for each in value.operands))):
        raise refusal(
            f"A reduction must be the whole body of {name}. Compute the reduction in one te.compute, and "
            "what is done with it in another."
        )
    first = body[0]
    if any(type(value) is Reduce for value in body) and not all(
        type(value) is Reduce
        and value.combiner is first.combiner
        and same_items(value.operands, first.operands)
        for value in body
    ):
        raise refusal(
            f"The outputs of {name} must be the results of one reduction. Use a tuple comm_reducer."
        )


@refusing
def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """A recurrence along the first axis, of one state or of a list of them. See `ScanOp`."""
    inits, updates, states = as_tuple(init), as_tuple(update), as_tuple(state_placeholder)
    if not len(inits) == len(updates) == len(states):
        raise refusal(f"{name} needs one init and one update for each of its {len(states)} states.")
    facts = Facts()

    def alike(a: Sequence[PrimExpr], b: Sequence[PrimExpr]) -> bool:
        gaps = (facts.unbounded(x) - facts.unbounded(y) for x, y in zip(a, b, strict=True))
        return len(a) == len(b) and all(gap == ZERO for gap in gaps)

    for first, step, state in zip(inits, updates, states, strict=True):
        if not (isinstance(first.op, ComputeOp) and isinstance(step.op, ComputeOp) and first is not step):
            raise refusal(f"The init and the update of {name} must each be made by its own te.compute.")
        if not isinstance(state.op, PlaceholderOp) or not state.ndim:
            raise refusal(f"The state {state.name} of {name} must be a placeholder whose first axis is time.")
        expected = [states[0].shape[0], *state.shape[1:]]
        fitting = alike(state.shape, expected) and alike(step.shape, expected)
        if not fitting or not alike(first.shape, [*inits[0].shape[:1], *state.shape[1:]]):
            raise refusal(
                f"In {name}, the state {state.name} has the shape {state.shape}, so its update needs the "
                f"same and its init may differ only in the first axis; they have {step.shape} and "
                f"{first.shape}. All states must have the same first axis, and so must all inits."
            )
        if not first.dtype is step.dtype is state.dtype:
            raise refusal(
                f"In {name}, {state.name} is {state.dtype}, but gets {first.dtype} and {step.dtype}."
            )
    axis = IterVar(Range(inits[0].shape[0], states[0].shape[0]), f"{name}.idx", IterVar.Ordered)
    return _results(ScanOp(name, _tagged(tag), attrs, axis, inits, updates, states, as_tuple(inputs or ())))


@refusing
def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[Buffer], list[Buffer]], Any],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Tensors filled by the statement or call `fcompute(input buffers, output buffers)`."""
    for tensor in inputs:
        if not isinstance(tensor, Tensor):
            raise refusal(f"The inputs of {name} must be tensors, but one is {tensor!r}.")
    several = bool(as_tuple(shape)) and isinstance(as_tuple(shape)[0], list | tuple)
    shapes = [as_shape(each, name) for each in (shape if several else [shape])]
    sources = list(as_tuple(in_buffers or [decl_buffer(t.shape, t.dtype, t.name) for t in inputs]))
    if out_buffers is None:
        dtypes = list(dict.fromkeys(tensor.dtype for tensor in inputs)) if dtype is None else as_tuple(dtype)
        if len(dtypes) != 1 and (dtype is None or len(dtypes) != len(shapes)):
            raise refusal(f"Cannot tell the dtype of each output of {name}. Give it as `dtype`.")
        out_buffers = [decl_buffer(each, dtypes[n % len(dtypes)], name) for n, each in enumerate(shapes)]
    results = list(as_tuple(out_buffers))
    if len(sources) != len(inputs) or len(results) != len(shapes):
        raise refusal(
            f"{name} needs one buffer for each of its {len(inputs)} inputs and {len(shapes)} outputs."
        )
    body = fcompute(sources, results)
    if body is None:
        raise refusal(
            f"The function of {name} returns nothing. Return a call, or `ib.get()` of an ir_builder."
        )
    return _results(ExternOp(name, _tagged(tag), attrs, inputs, sources, results, as_stmt(body)))
