"""Walking a tensor piece by piece: loops, views, reshapes, and putting the pieces in their places."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorsched import te, topi
from tensorsched.error import refusal
from tensorsched.language.whole.recording import Region
from tensorsched.language.whole.values import Size, Tensor, as_expr, as_size, recorder
from tensorsched.te.reference import from_stored
from tensorsched.tir import operators
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.topi.utils import axis_number


def _integers(values: Any, rank: int | None, what: str) -> list[PrimExpr]:
    simplified = recorder().simplified
    is_list = isinstance(values, tuple | list) and rank in (None, len(values))
    if not is_list or not all(
        isinstance(x, int | np.integer | Size) and as_expr(x).dtype.is_integer for x in values
    ):
        raise refusal(
            f"{what} must be a list of {'' if rank is None else f'{rank} '}integers, not {values!r}."
        )
    return [simplified(as_expr(each)) for each in values]


def static_shape(shape: Any, user: str) -> list[int]:
    extents = list(map(as_size, _integers(shape, None, f"The shape of {user}")))
    if not all(isinstance(extent, int) and extent >= 0 for extent in extents):
        raise refusal(
            f"{user} needs a shape of constants, not {extents}. Give the part that varies as valid_shape."
        )
    return extents


def _checked(value: Any, user: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise refusal(f"{user} takes a tensor, not {value!r}.")
    return value


def _require_static(x: Tensor) -> None:
    if any(isinstance(extent, Size) for extent in x.shape):
        raise refusal(
            f"Dynamic shape tensors are not allowed as operation operands, and {x.storage.name} has a "
            "DYNAMIC extent. Make it STATIC, or walk it with tl.loop, take each piece with tl.view and put "
            "the result in place with tl.assemble."
        )


def _region(x: Tensor, offsets: Sequence[PrimExpr], valid: Sequence[PrimExpr]) -> Region:
    """A box of `x`, cut off where the valid part of `x` ends."""
    ends = zip(valid, x.valid, offsets, strict=True)
    cut = [
        recorder().simplified(operators.maximum(operators.minimum(a, b - start), 0)) for a, b, start in ends
    ]
    return Region(x.storage, list(map(as_expr, x.shape)), offsets, cut)


def operand(x: Tensor) -> Any:
    """A TE tensor for all of `x`."""
    _require_static(_checked(x, "This operation"))
    extents = list(map(as_expr, x.shape))
    return recorder().read(Region(x.storage, extents, [te.const(0)] * x.ndim, extents), x.shape)


def defined(definition: Any, valid: Sequence[PrimExpr] | None = None) -> Tensor:
    simplified = valid and list(map(recorder().simplified, valid))
    return Tensor.of(recorder().define(definition), definition.shape, simplified)


def least_valid(tensors: Sequence[Tensor], shape: Sequence[Any], skipped: int = 0) -> list[PrimExpr]:
    """What is valid in all of `tensors` once they are broadcast, leaving out their last `skipped` axes."""
    valid = list(map(as_expr, shape))
    for each in tensors:
        for back in range(-1, skipped - each.ndim - 1, -1):
            extent, own = each.shape[back - skipped], each.valid[back - skipped]
            valid[back] = operators.minimum(valid[back], own * shape[back] if extent == 1 else own)
    return valid


def loop(start: Any, stop: Any = None, step: int = 1, **hints: Any) -> Iterator[Size]:
    """As `range`, for bounds that are known only at the call. Independent iterations run in parallel."""
    first, end = _integers([0, start] if stop is None else [start, stop], 2, "The bounds of a loop")
    if not isinstance(step, int) or not step:
        raise refusal(f"The step of a loop is a constant other than 0, not {step!r}.")
    distance, variable = end - first if step > 0 else first - end, Var(hints.get("idx_name", "index"))
    count = recorder().simplified(operators.maximum(operators.ceildiv(distance, abs(step)), 0))
    return recorder().iterations(variable, count, Size(first + variable * step), sys._getframe(1))


def view(input: Tensor, shape: Any, offsets: Any, *, valid_shape: Any = None) -> Tensor:
    """The box of this shape at `offsets`. What lies past `valid_shape` or the tensor's end is padding."""
    rank = _checked(input, "view").ndim
    extents, starts = static_shape(shape, "view"), _integers(offsets, rank, "The offsets of a view")
    valid = _integers(extents, rank, "The shape of a view")
    if valid_shape is not None:
        valid = list(map(operators.minimum, valid, _integers(valid_shape, rank, "valid_shape")))
    region = _region(input, starts, valid)
    box = defined(topi.identity(recorder().read(region, extents)), region.valid)
    box.origin = input, starts
    return box


def assemble(input: Tensor, offsets: Any, out: Tensor) -> None:
    """Write the valid part of `input` into `out` at `offsets`. What would fall outside `out` is dropped."""
    if _checked(input, "assemble").ndim != _checked(out, "assemble").ndim:
        raise refusal(f"assemble cannot put {input.ndim} axes into {out.ndim}. Use tl.reshape first.")
    starts = _integers(offsets, out.ndim, "The offsets of assemble")
    recorder().write(_region(out, starts, input.valid), topi.cast(operand(input), out.storage.dtype))
    if out.origin is not None:
        parent, starts = out.origin
        assemble(
            out if out.ndim == parent.ndim else reshape(out, parent.shape), list(map(as_size, starts)), parent
        )


def _reshaped_valid(x: Tensor, shape: Sequence[int]) -> list[PrimExpr]:
    """Padding can be followed only if it is whole rows, before and after."""
    is_full = [operators.is_const(valid, extent) for valid, extent in zip(x.valid, x.shape, strict=True)]
    before, after, valid = math.prod(x.shape[1:]), math.prod(shape[1:]), list(map(as_expr, shape))
    if [extent for extent in x.shape if extent != 1] == [extent for extent in shape if extent != 1] and shape:
        kept = iter([each for each, extent in zip(x.valid, x.shape, strict=True) if extent != 1])
        valid = [next(kept) if extent != 1 else as_expr(1) for extent in shape]
        return [
            valid[0] * math.prod(v for v, extent in zip(x.valid, x.shape, strict=True) if extent == 1),
            *valid[1:],
        ]
    if all(is_full):
        return valid
    if not shape or not all(is_full[1:]) or before % after:
        raise refusal(
            "This tensor may end in padding, which the reshape would scatter. Give it a valid_shape."
        )
    return [x.valid[0] * (before // after), *valid[1:]]


def reshape(input: Tensor, shape: Any, *, valid_shape: Any = None, inplace: bool = False) -> Tensor:
    """With `inplace`, the same elements under another shape, which may be dynamic."""
    extents, own = (
        _integers(shape, None, "The shape of a reshape"),
        list(map(as_expr, _checked(input, "reshape").shape)),
    )
    sizes = list(map(as_size, extents))
    if not inplace and any(isinstance(each, Size) for each in (*sizes, *input.shape)):
        raise refusal(
            "reshape() requires integer shape when using non-inplace reshape. Pass inplace=True, which "
            "copies nothing, or reshape a tl.view of constant shape."
        )
    if inplace and input.origin is not None:
        raise refusal(
            "Reshape(Inplace=true) is not supported for tensors derived from dynamic view. Leave out "
            "inplace, or reshape the whole tensor in place first and take the view of that."
        )
    volume = math.prod(own, start=as_expr(1))
    if rest := [n for n, each in enumerate(extents) if operators.is_const(each, -1)][:1]:
        extents[rest[0]] = recorder().simplified(
            volume // math.prod(x for n, x in enumerate(extents) if n != rest[0])
        )
    is_same = recorder().simplified(volume.equal(math.prod(extents)))
    if not operators.is_const(is_same, True):
        raise refusal(
            f"Cannot reshape {input.shape} to {sizes}: they may not hold the same number of elements."
        )
    if valid_shape is not None:
        valid = list(map(operators.minimum, extents, _integers(valid_shape, len(extents), "valid_shape")))
    else:
        is_static = not any(extent.variables for extent in (*own, *extents))
        valid = _reshaped_valid(input, list(map(int, extents))) if is_static else extents  # type: ignore[arg-type]
    return (
        Tensor.of(input.storage, extents, valid)
        if inplace
        else defined(topi.reshape(operand(input), extents), valid)
    )


def permute(input: Tensor, *dims: Any) -> Tensor:
    order = dims[0] if len(dims) == 1 and isinstance(dims[0], tuple | list) else dims
    return defined(topi.transpose(operand(input), order), [input.valid[axis] for axis in order])


def transpose(input: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    a, b = (axis_number(each, _checked(input, "transpose").ndim, "transpose") for each in (dim0, dim1))
    return permute(input, [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)])


def trans(input: Tensor, *dims: Any) -> Tensor:
    return permute(input, *dims) if dims else transpose(input)


def expand_dims(input: Tensor, axis: int) -> Tensor:
    at = axis_number(axis, input.ndim + 1, "expand_dims")
    return reshape(input, [*input.shape[:at], 1, *input.shape[at:]])


def _box(x: Tensor, key: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """The offsets and extents that indices and slices pick, and the shape that the result has."""
    keys = list(key) if isinstance(key, tuple) else [key]
    at = next((n for n, each in enumerate(keys) if each is ...), len(keys))
    given = sum(each is not None and each is not ... for each in keys)
    if given > x.ndim or any(isinstance(each, slice) and each.step not in (None, 1) for each in keys):
        raise refusal(f"This tensor takes up to {x.ndim} indices, each an integer or a slice with no step.")
    keys[at : at + 1] = [slice(None)] * (x.ndim - given)
    offsets, extents, shape = list[Any](), list[Any](), list[Any]()
    for each in keys:
        if each is None:
            shape.append(1)
            continue
        whole = x.shape[len(offsets)]
        ends = (each.start, each.stop) if isinstance(each, slice) else (each, None)
        start, stop = (int(end) if isinstance(end, np.integer) else end for end in ends)
        start, stop = (whole + end if isinstance(end, int) and end < 0 else end for end in (start, stop))
        start, stop = 0 if start is None else start, whole if stop is None else stop
        if all(isinstance(end, int) for end in (start, stop, whole)):
            if not isinstance(each, slice) and not 0 <= start < whole:
                raise refusal(f"The index {each} is outside an axis of extent {whole}.")
            start, stop = (max(min(end, whole), 0) for end in (start, max(start, stop)))
        offsets.append(start)
        extents.append(stop - start if isinstance(each, slice) else 1)
        shape += extents[-1:] * isinstance(each, slice)
    if any(isinstance(extent, Size) for extent in extents):
        _require_static(x)
    return offsets, extents, shape


def _get(x: Tensor, key: Any) -> Tensor:
    offsets, extents, shape = _box(x, key)
    box = view(x, extents, offsets)
    if shape == extents:
        return box
    reshaped = reshape(box, shape)
    reshaped.origin = box, [as_expr(0)] * box.ndim
    return reshaped


def _set(x: Tensor, key: Any, value: Any) -> None:
    offsets, extents, shape = _box(x, key)
    extents = static_shape(extents, "a slice")
    if not isinstance(value, Tensor):
        value = recorder().operations["full"](shape, value, x.dtype)
    elif value.shape != shape:
        spread = topi.broadcast_to(operand(value), shape)
        value = defined(spread, least_valid([value], shape))
    assemble(value if shape == extents else reshape(value, extents), offsets, x)


def _as_array(x: Tensor, dtype: Any = None, copy: Any = None) -> np.ndarray:
    if x.storage.array is None:
        raise refusal("A tensor has values only under @jit(interpret=True).")
    return np.array(from_stored(x.storage.array, x.storage.dtype), dtype).reshape(
        list(map(operator.index, x.shape))
    )


OPERATIONS: dict[str, Any] = {
    **{each.__name__: each for each in (view, reshape, permute, transpose, trans, expand_dims)},
    **{"unsqueeze": expand_dims, "__getitem__": _get, "__setitem__": _set, "__array__": _as_array},
}
