"""A recorder that carries out each operation at once, with the NumPy reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from tensorsched.language.whole.recording import Recorder, Region
from tensorsched.language.whole.values import Size, Storage
from tensorsched.te import reference
from tensorsched.te.reference.expressions import Evaluator, scalar
from tensorsched.tir.expr import PrimExpr, Var


class Eager(Recorder):
    runs_at_once = True

    def __init__(self, values: dict[Var, Any], operations: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__([], operations)
        self.values = values
        self.boxes: dict[Any, np.ndarray] = {}  # What has been read for the next operation.

    def number(self, expr: PrimExpr) -> Any:
        return Evaluator({each: scalar(value, each.dtype) for each, value in self.values.items()}).number(
            expr
        )

    def _evaluate(self, tensor: Any) -> np.ndarray:
        boxes, self.boxes = self.boxes, {}
        return reference.evaluate([tensor], boxes, self.values)[0].data

    def _parts(self, region: Region, shape: Sequence[int]) -> tuple[np.ndarray, tuple[slice, ...]]:
        """The elements of the box that exist, and where they are in the box."""
        whole, offsets, valid = ([self.number(each) for each in part] for part in region[1:])
        box = []
        for extent, start, most, length in zip(whole, offsets, valid, shape, strict=True):
            box.append(slice(first := max(-start, 0), max(min(most, length, extent - start), first)))
        moved = [
            slice(part.start + start, part.stop + start) for part, start in zip(box, offsets, strict=True)
        ]
        return region.storage.array.reshape(whole)[(*moved, ...)], tuple(box)

    def define(self, definition: Any) -> Storage:
        storage = Storage(definition.name, definition.shape, definition.dtype)
        storage.array = np.array(self._evaluate(definition))
        return storage

    def read(self, region: Region, shape: Sequence[Any]) -> Any:
        placeholder = super().read(region, shape)
        self.loops[0].events.clear()
        values = np.zeros(tuple(map(self.number, placeholder.shape)), region.storage.array.dtype)
        elements, box = self._parts(region, values.shape)
        values[box] = elements
        self.boxes[placeholder] = values
        return placeholder

    def write(self, region: Region, value: Any) -> None:
        values = self._evaluate(value)
        elements, box = self._parts(region, values.shape)
        elements[...] = values[box]
        region.storage.is_written = True

    def iterations(self, variable: Var, count: PrimExpr, index: Size, frame: FrameType) -> Iterator[Size]:
        for step in range(self.number(count)):
            self.values[variable] = step
            yield index
