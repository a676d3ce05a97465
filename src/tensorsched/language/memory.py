"""Loads, stores and atomic operations through tiles of pointers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsched.language.arithmetic import converted
from tensorsched.language.core import (
    builtin,
    common_shape,
    current,
    described,
    made,
    method,
    spread,
    tensor,
    to_tensor,
)
from tensorsched.tir.blocks import Map, Shape, new_tile, store_to
from tensorsched.tir.calls import address_of
from tensorsched.tir.expr import TRUE, BufferLoad, Call, PrimExpr, Var
from tensorsched.tir.stmt import IfThenElse, LetStmt, Stmt, guarded

_ORDERS = ("relaxed", "acquire", "release", "acq_rel")


class _Access:
    """The operands of a memory operation, in the dtype pointed to and in their common shape."""

    def __init__(self, name: str, pointer: Any, mask: Any, *values: Any) -> None:
        if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr():
            raise TypeError(f"{name} needs a pointer or a tile of them, but got {described(pointer)}.")
        mask = to_tensor(True if mask is None else mask)
        if not mask.dtype.is_bool():
            raise TypeError(f"The mask of {name} must be a comparison, but it is {described(mask)}.")
        self.dtype = pointer.dtype.element_ty
        operands = [pointer, mask, *(converted(each, self.dtype) for each in values)]
        self.shape: Shape = common_shape(*(each.shape for each in operands))
        if name != "load" and pointer.shape and self.shape != pointer.shape:
            shapes = f"{list(pointer.shape)}, but its values and mask have {list(self.shape)}"
            raise ValueError(f"The pointers of this {name} have shape {shapes}.")
        self.address, self.mask, *self.values = (spread(each, self.shape) for each in operands)

    def emit(self, use: Callable[[BufferLoad], Stmt], otherwise: Stmt | None = None, order: str = "") -> None:
        builder = current()
        body = builder.access(self.address, self.dtype.ir, use)
        is_choice = otherwise is not None and self.mask is not TRUE
        builder.emit(
            Map(
                self.shape,
                IfThenElse(self.mask, body, otherwise) if is_choice else guarded(self.mask, body),
                order,
            )
        )

    def result(self, use: Callable[[BufferLoad, BufferLoad], Stmt], other: PrimExpr, order: str = "") -> Any:
        """The tile that `use(its element, the element in memory)` fills, with `other` where masked out."""
        place = new_tile(self.shape, self.dtype.ir, current().name)
        self.emit(lambda element: use(place, element), store_to(place, other), order)
        return made(place, self.shape, self.dtype)

    def atomically(self, operation: str, operands: Any, other: PrimExpr, order: str, scope: str) -> Any:
        def use(place: BufferLoad, element: BufferLoad) -> Stmt:
            old, arguments = Var("old", place.dtype), [operation, scope, address_of(element), *operands]
            call = Call(place.dtype, "tir.atomic", arguments)
            return LetStmt(old, call, store_to(place, old), span=current().span)

        return self.result(use, other, order)


@method
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> Any:
    """The elements pointed to, with `other`, or else 0, where `mask` is false."""
    if hasattr(pointer, "block_shape"):
        pointer, mask, other = pointer.unpacked(mask, other, boundary_check, padding_option)
    access = _Access("load", pointer, mask, 0 if other is None else other)
    if volatile or cache_modifier == ".cv":
        return access.atomically("load", (), access.values[0], "relaxed", "sys")
    return access.result(store_to, access.values[0])


@method
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if hasattr(pointer, "block_shape"):
        pointer, mask, _ = pointer.unpacked(mask, None, boundary_check)
    access = _Access("store", pointer, mask, value)
    access.emit(lambda element: store_to(element, access.values[0]))


def _atomic(operation: str, pointer: Any, values: Any, mask: Any, sem: str | None, scope: str | None) -> Any:
    if sem not in (None, *_ORDERS) or scope not in (None, "cta", "gpu", "sys"):
        raise ValueError(
            f"sem is one of {', '.join(_ORDERS)} and scope is cta, gpu or sys, not {sem!r} and {scope!r}."
        )
    access = _Access(f"atomic_{operation}", pointer, mask, 0, *values)
    dtype, (zero, *operands) = access.dtype, access.values
    if dtype.is_bool() or dtype.is_fp8() or (dtype.is_floating() and operation in ("and", "or", "xor")):
        raise TypeError(f"atomic_{operation} does not work on {dtype}.")
    return access.atomically(operation, operands, zero, sem or "acq_rel", "sys" if scope == "sys" else "gpu")


def _update(operation: str) -> Any:
    def function(
        pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
    ) -> Any:
        """Combine `val` into memory, and give what was there."""
        return _atomic(operation, pointer, [val], mask, sem, scope)

    function.__name__ = f"atomic_{operation}"
    return method(function)


atomic_add, atomic_and, atomic_or, atomic_xor, atomic_min, atomic_max, atomic_xchg = map(
    _update, ("add", "and", "or", "xor", "min", "max", "xchg")
)


@method
def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None) -> Any:
    """Store `val` if memory holds the bits of `cmp`, and give what was there."""
    return _atomic("cas", pointer, [cmp, val], None, sem, scope)


@builtin
def load_tensor_descriptor(desc: Any, offsets: Any) -> Any:
    return desc.load(offsets)


@builtin
def store_tensor_descriptor(desc: Any, offsets: Any, value: Any) -> None:
    desc.store(offsets, value)
