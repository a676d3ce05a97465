"""A stage's inner loops as the axes of a tile, and the tiles that stand for stages attached in a block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.error import TVMError
from tensorsched.limits import MAX_TILE_ELEMENTS
from tensorsched.te.contraction import GemmBlock
from tensorsched.te.lowering.loops import Loop
from tensorsched.te.lowering.plan import ComputePlan
from tensorsched.tir.axis import BLOCK_TAGS
from tensorsched.tir.blocks import Shape
from tensorsched.tir.expr import PrimExpr, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import ForKind

FEWEST = 16  # Rows or columns that tensor cores take.


def gemm_block_of(plan: Any) -> GemmBlock | None:
    marks = (loop.marks.intrinsic for loop in plan.loops)
    return next((each for each in marks if isinstance(each, GemmBlock)), None)


class Digits:
    """Loops that make up one axis of a tile, outermost first. Each is padded to a power of two."""

    def __init__(self, loops: Sequence[Loop], least: int = 1) -> None:
        self.loops = loops
        self.sizes = [1 << (max(loop.extent.constant, 1) - 1).bit_length() for loop in loops]
        if loops:
            self.sizes[0] *= max(least // math.prod(self.sizes), 1)
        self.size = math.prod(self.sizes)
        self.variables = {loop.variable for loop in loops}

    def values(self, axis: Var) -> dict[Var, PrimExpr]:
        facts, values, below = Facts().within({axis: self.size}), {}, self.size
        for loop, size in zip(self.loops, self.sizes, strict=True):
            below //= size
            values[loop.variable] = facts.index(axis // below % size)
        return values

    def position(self, offsets: dict[Any, Form]) -> Form:
        """Of the element that has these offsets along the loops' axes."""
        total = ZERO
        for loop, size in zip(self.loops, self.sizes, strict=True):
            total = total * size + offsets[loop.axis]
        return total

    @property
    def padding(self) -> list[PrimExpr]:
        """The conditions that leave it out."""
        pairs = zip(self.loops, self.sizes, strict=True)
        return [x.variable < const(x.extent.constant) for x, size in pairs if size != x.extent.constant]


class Member:
    """A stage of a kernel of block statements. Its `inner` loops become one statement, inside the `outer`."""

    def __init__(self, plan: ComputePlan, is_root: bool, sites: Any) -> None:
        self.plan, loops = plan, plan.loops
        marked = [n for n, loop in enumerate(loops) if loop.marks.intrinsic]
        kept = [n for n, x in enumerate(loops) if x in sites or x.tag or x.marks.kind is ForKind.PARALLEL]
        first = marked[0] if marked else max(kept, default=-1) + 1
        self.outer, self.inner = loops[:first], [loop for loop in loops[first:] if loop.extent != ONE]
        self.span = loops[first].marks.span if marked else plan.stage.spans.get("compute_at")
        self.axes: list[Digits] = []  # Of its tiles.
        self.tiles: list[Any] = []  # For each output, its element. One may lack the last axis.
        if (marked and not gemm_block_of(plan)) or (plan.stage.op.reduction is not None and not marked):
            raise self.refusal("every reduction in it must be tensorized with te.gemm_block()")
        if any(n >= first for n in kept):
            raise self.refusal(f"nothing may be bound, parallel or attached from {loops[first].axis} inwards")
        for loop in self.outer:
            if (loop.tag and loop.tag not in BLOCK_TAGS) or loop.marks.kind is ForKind.VECTORIZED:
                raise self.refusal(f"the block chooses its threads and vectors. Leave {loop.axis} plain")
        for loop in self.inner:
            if loop.extent.value is None:
                raise self.refusal(f"{loop.axis} needs a constant extent. Split it, or attach further in")
        spatial = [loop for loop in loops if not loop.is_reduction and loop.extent != ONE]
        roots, whole = plan.stage.op.axis, plan.outer_loops if is_root else []
        for loop in spatial:
            if (loop in self.outer and loop not in whole) or (not is_root and loop.axis not in set(roots)):
                raise self.refusal(
                    f"it is held as one tile, so {loop.axis} must be an unsplit axis inside the block. "
                    "Split the stage that it is attached to instead"
                )
        if plan.region.run or (not is_root and plan.graph.is_kept(plan.stage)):
            raise self.refusal("it must be a box that is neither an output nor an argument")

    def refusal(self, problem: str) -> TVMError:
        return self.plan.stage.refusal(f"it is in a kernel with a gemm block, where {problem}.", self.span)

    def shape(self, axes: Sequence[Digits]) -> Shape:
        shape = tuple(axis.size for axis in axes)
        if math.prod(shape) > MAX_TILE_ELEMENTS:
            raise self.refusal(f"a tile has at most {MAX_TILE_ELEMENTS} elements, not {list(shape)}")
        return shape

    def element(self, number: int, indices: Sequence[Form]) -> list[Form]:
        """Where its tile holds an element of an output."""
        plan = self.plan
        parts = zip(plan.stage.op.axis, indices, plan.region.box, strict=True)
        offsets = {axis: index - span.base for axis, index, span in parts}
        return [axis.position(offsets) for axis in self.axes[: len(self.tiles[number].indices)]]
