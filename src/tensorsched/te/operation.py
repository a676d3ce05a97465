"""Operations: the nodes of a tensor graph. Each knows its outputs and the tensors that it reads."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorsched.error import user_span
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import IterVar
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import PrimExpr, ProducerLoad, Reduce
from tensorsched.tir.stmt import Stmt
from tensorsched.tir.traverse import post_order, touches_memory

type Shape = Sequence[PrimExpr]


class Operation:
    input_tensors: Any = ()

    def __init__(
        self, name: str, tag: str, attrs: Mapping[str, Any] | None, outputs: Iterable[tuple[Shape, DataType]]
    ) -> None:
        self.name, self.tag, self.attrs = str(name), tag, dict(attrs or {})
        self.span = user_span()
        self.outputs = [Tensor(self, n, tuple(shape), dtype) for n, (shape, dtype) in enumerate(outputs)]

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def output(self, index: int) -> Tensor:
        return self.outputs[index]

    def same_as(self, other: Any) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class PlaceholderOp(Operation):
    """An input."""

    def __init__(self, name: str, shape: Shape, dtype: DataType) -> None:
        super().__init__(name, "", None, [(shape, dtype)])
        self.shape, self.dtype = list(shape), dtype


class ComputeOp(Operation):
    """Output `n` is `body[n]` at each point of `axis`. A reduction is the whole of every body."""

    def __init__(
        self,
        name: str,
        tag: str,
        attrs: Mapping[str, Any] | None,
        axis: Sequence[IterVar],
        body: Sequence[PrimExpr],
    ) -> None:
        super().__init__(
            name, tag, attrs, [([each.dom.extent for each in axis], value.dtype) for value in body]
        )
        self.axis, self.body = list(axis), list(body)
        self.reduce_axis: list[IterVar] = list(body[0].axis) if type(body[0]) is Reduce else []

    @property
    def reduction(self) -> Reduce | None:
        return self.body[0] if type(self.body[0]) is Reduce else None

    @property
    def expressions(self) -> list[PrimExpr]:
        """All that it evaluates: the bodies, and the bounds of its reduction."""
        return self.body + [bound for axis in self.reduce_axis for bound in (axis.dom.min, axis.dom.extent)]

    @functools.cached_property
    def input_tensors(self) -> list[Tensor]:
        nodes = post_order(*self.expressions, enter=touches_memory)
        return list(dict.fromkeys(node.producer for node in nodes if type(node) is ProducerLoad))


class ScanOp(Operation):
    """A recurrence along the first axis: `init` gives its first rows, and `update` each later one.

    The stages that lead to `update` read the rows made so far through `state_placeholder`.
    """

    def __init__(
        self,
        name: str,
        tag: str,
        attrs: Mapping[str, Any] | None,
        scan_axis: IterVar,
        init: Sequence[Tensor],
        update: Sequence[Tensor],
        state_placeholder: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> None:
        super().__init__(name, tag, attrs, [(state.shape, state.dtype) for state in state_placeholder])
        self.scan_axis, self.init, self.update = scan_axis, list(init), list(update)
        self.state_placeholder, self.inputs = list(state_placeholder), list(inputs)
        self.input_tensors = [*init, *update]


class ExternOp(Operation):
    """A hand-written statement that reads `input_placeholders` and fills `output_placeholders`."""

    def __init__(
        self,
        name: str,
        tag: str,
        attrs: Mapping[str, Any] | None,
        inputs: Sequence[Tensor],
        input_placeholders: Sequence[Buffer],
        output_placeholders: Sequence[Buffer],
        body: Stmt,
    ) -> None:
        super().__init__(name, tag, attrs, [(buffer.shape, buffer.dtype) for buffer in output_placeholders])
        self.inputs = self.input_tensors = list(inputs)
        self.input_placeholders, self.output_placeholders = (
            list(input_placeholders),
            list(output_placeholders),
        )
        self.body = body
