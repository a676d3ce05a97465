"""Running hand-written statements on a schedule's buffers, for `te.extern` and `tensorize`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorsched.arith import ZERO, Facts, Form
from tensorsched.error import TVMError
from tensorsched.te.lowering.storage import Storage
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.calls import address_of
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import cast
from tensorsched.tir.stmt import Stmt
from tensorsched.tir.traverse import substitute_expr
from tensorsched.tir.walk import redirect, substitute_stmt
from tensorsched.transform.flatten import flat_index, flat_view
from tensorsched.transform.handwritten import adopt


class Views:
    """Binds declared buffers, with their symbolic sizes, strides and offsets, to parts of real ones."""

    def __init__(
        self, facts: Facts, refusal: Callable[[str], TVMError], values: Mapping[Var, PrimExpr]
    ) -> None:
        self.facts, self.refusal = facts, refusal
        self.values = dict(values)
        self._starts: dict[Var, BufferLoad] = {}

    def _unify(self, declared: PrimExpr, actual: Form, may_bind: bool = True) -> bool:
        """Whether the two are equal, once a variable that is still free has taken the value."""
        if isinstance(declared, Var) and declared not in self.values and may_bind:
            self.values[declared] = cast(self.facts.expr(actual), declared.dtype)
            return True
        return self.facts.unbounded(substitute_expr(declared, self.values)) == actual

    def bind(
        self, declared: Buffer, storage: Storage, origin: Sequence[Form], extents: Sequence[Form]
    ) -> None:
        """Let `declared` be the last axes of the box from `origin` on, over `extents`."""
        facts, buffer, rank = self.facts, storage.buffer, len(declared.shape)
        if storage.layout or declared.dtype is not buffer.dtype or rank > len(extents):
            raise self.refusal(
                f"the buffer `{declared}` cannot stand for `{buffer}`. It needs the same dtype, "
                "no more axes, and a tensor with no transform_layout."
            )
        extents = extents[len(extents) - rank :]
        strides = buffer.element_strides()[len(buffer.shape) - rank :]
        for size, extent in zip(declared.shape, extents, strict=True):
            if not self._unify(size, extent):
                found = [facts.expr(each) for each in extents]
                raise self.refusal(
                    f"the buffer `{declared}` stands for a part of {buffer.name} of shape {found}. "
                    "Declare it with that shape."
                )
        for wanted, stride, extent in zip(declared.element_strides(), strides, extents, strict=True):
            if not self._unify(wanted, facts.unbounded(stride), bool(declared.strides)) and extent.value != 1:
                raise self.refusal(
                    f"the buffer `{declared}` has the strides {list(declared.element_strides())}, "
                    f"but {buffer.name} has {list(strides)}. Declare it with strides=[te.var(), ..., 1]."
                )
        offset = facts.form(flat_index(buffer, storage.element(facts, origin).indices))
        if isinstance(declared.elem_offset, Var) and self._unify(declared.elem_offset, offset):
            offset = ZERO
        else:
            offset -= facts.unbounded(substitute_expr(declared.elem_offset, self.values))
        start = self._starts[declared.data] = BufferLoad(flat_view(buffer), [facts.expr(offset)])
        self.values[declared.data] = buffer.data if offset == ZERO else address_of(start)

    def applied_to(self, body: Stmt) -> Stmt:
        """`body`, working on the real buffers."""

        def move(access: Any) -> BufferLoad | None:
            start = self._starts.get(access.buffer.data)
            if start is None:
                return None
            view, (offset,) = start.buffer, start.indices
            if access.buffer.dtype is not start.dtype:
                view = flat_view(view, access.buffer.dtype)
                offset = offset * start.dtype.bytes // view.dtype.bytes
            return BufferLoad(view, [flat_index(access.buffer, access.indices, offset)])

        return substitute_stmt(redirect(adopt(body), move), self.values)
