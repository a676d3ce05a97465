"""Random loop nests for one stage, and the record of what a schedule has done."""

import math
from typing import NamedTuple

from tensorsched import te
from tensorsched.te import laws
from tensorsched.te.reference import Evaluator
from tensorsched.te.reference.expressions import scalar
from tensorsched.tir import ForKind, IntImm, IterVar

_FACTORS = {2: 5, 4: 6, 3: 5, 8: 3, 5: 2, 1: 1, 7: 1, 16: 1}
_MAX_COPIES = 48  # Of a statement, by unrolling and virtual threads, to keep builds quick.
_MAX_THREADS = 128


class Extent(NamedTuple):
    most: int
    is_constant: bool


class Loop(NamedTuple):
    stage: object
    axis: IterVar

    @property
    def tag(self):
        thread = getattr(self.stage.marks.get(self.axis), "thread", None)
        return "" if thread is None else thread.thread_tag

    @property
    def kind(self):
        return getattr(self.stage.marks.get(self.axis), "kind", ForKind.SERIAL)

    def __eq__(self, other):
        return self.axis is other.axis and self.stage is other.stage

    def __ne__(self, other):
        return not self == other


def reduces(axis):
    return axis.iter_type == IterVar.CommReduce


def is_ragged(stage):
    """Whether the ranges of its reduction vary from element to element."""
    own = {axis.var for axis in stage.op.axis}
    bounds = [bound for axis in stage.op.reduce_axis for bound in (axis.dom.min, axis.dom.extent)]
    return any(bound.reads or bound.variables & own for bound in bounds)


def is_ordered(stage):
    """Whether the order of its reduction's terms is part of the answer."""
    return bool(stage.op.reduction is not None and not laws.order_is_free(stage.op.reduction.combiner))


class Nests:
    """Shapes loops. A daring one now and then breaks a rule, after which the schedule may be refused."""

    def __init__(self, dice, sizes, is_daring):
        self.dice, self.is_daring, self.is_legal = dice, is_daring, True
        self.sizes = Evaluator({variable: scalar(value, variable.dtype) for variable, value in sizes.items()})
        self.extents = {}
        self.steps = set()  # The first axes of the stages of scans, which are not theirs to schedule.

    def allows(self, is_legal):
        if is_legal or not (self.is_daring and self.dice.chance(30)):
            return is_legal
        self.is_legal = False
        return True

    def choose(self, options, is_legal):
        """One of the legal options, or daringly any. None if there is none."""
        options = options if self.allows(False) else list(filter(is_legal, options))
        return self.dice.pick(options) if options else None

    def extent(self, axis):
        if axis not in self.extents:
            extent = axis.dom.extent
            is_known = not extent.reads and all(variable in self.sizes.scope for variable in extent.variables)
            most = max(self.sizes.number(extent), 0) if is_known else 64
            self.extents[axis] = Extent(most, type(extent) is IntImm)
        return self.extents[axis]

    def points(self, axes):
        return math.prod(max(self.extent(axis).most, 1) for axis in axes)

    def free(self, stage):
        return [axis for axis in stage.leaf_iter_vars if axis not in self.steps and not Loop(stage, axis).tag]

    def factor(self, stage, axis):
        """It may exceed the extent, unless most of the stage's iterations are idle already."""
        size, roots = self.dice.weighted(_FACTORS), [*stage.op.axis, *stage.op.reduce_axis]
        is_sparse = self.points(stage.leaf_iter_vars) > 6 * self.points(roots)
        return min(size, self.points([axis])) if is_sparse else size

    def split(self, stage, axis, size=None, way=None):
        size = size or self.factor(stage, axis)
        way = way or self.dice.weighted({"factor": 3, "nparts": 1})
        most, is_constant = self.extent(axis)
        parts = stage.split(axis, **{way: size}, **{"shift_last": True} if self.dice.chance(15) else {})
        extents = [Extent(-(-most // size), is_constant), Extent(size, True)]
        self.extents.update(zip(parts, extents if way == "factor" else extents[::-1], strict=True))
        return parts

    def fuse(self, stage, axes):
        extents = list(map(self.extent, axes))
        fused = stage.fuse(*axes)
        self.extents[fused] = Extent(math.prod(e.most for e in extents), all(e.is_constant for e in extents))
        return fused

    def reorder(self, stage, axes):
        order = self.dice.shuffled(axes)
        if is_ordered(stage) or (is_ragged(stage) and not self.allows(False)):
            kept = iter(filter(reduces, axes))
            order = [next(kept) if reduces(axis) else axis for axis in order]
            order = sorted(order, key=reduces) if is_ragged(stage) else order
        stage.reorder(*order)

    def reshape(self, stage, wanted=lambda axis: True):
        """Split, fuse and reorder some of the wanted loops."""
        dice = self.dice
        for _ in range(dice.weighted({0: 2, 1: 3, 2: 3, 3: 2, 4: 1})):
            axes = list(filter(wanted, self.free(stage)))
            way = (
                dice.weighted({"split": 6, "fuse": 3, "reorder": 3, "tile": 1}) if len(axes) > 1 else "split"
            )
            if way == "split" and axes:
                self.split(stage, dice.pick(axes))
            elif way == "reorder":
                self.reorder(stage, axes)
            elif way in ("fuse", "tile"):
                first = dice.below(len(axes) - 1)
                pair = axes[first : first + 2]
                is_adjacent = stage.position(pair[0]) + 1 == stage.position(pair[1])
                if not is_adjacent or reduces(pair[0]) != reduces(pair[1]):
                    continue
                if way == "fuse" and self.allows(not (reduces(pair[0]) and is_ragged(stage))):
                    self.fuse(stage, pair)
                elif way == "tile" and not reduces(pair[0]):
                    self.tile(stage, pair)

    def tile(self, stage, pair):
        sizes = [self.factor(stage, axis) for axis in pair]
        whole = list(map(self.extent, pair))
        outer = [
            Extent(-(-each.most // size), each.is_constant) for each, size in zip(whole, sizes, strict=True)
        ]
        inner = [Extent(size, True) for size in sizes]
        self.extents.update(zip(stage.tile(*pair, *sizes), outer + inner, strict=True))

    def annotate(self, stage, around, on_gpu):
        """Mark loops as vectorized, unrolled and parallel. `around` are the loops outside the stage."""
        dice, axes = self.dice, self.free(stage)
        repeating = [loop.axis for loop in around if loop.kind is ForKind.UNROLLED or loop.tag == "vthread"]
        repeating += [axis for axis in stage.leaf_iter_vars if Loop(stage, axis).tag == "vthread"]
        bound = [stage.position(axis) for axis in stage.leaf_iter_vars if Loop(stage, axis).tag]
        inside = [axis for axis in axes if stage.position(axis) > max(bound, default=-1)]

        def takes_lanes(axis):
            is_scalar = all(
                tensor.dtype.lanes == 1 for tensor in (*stage.op.outputs, *stage.op.input_tensors)
            )
            most, is_constant = self.extent(axis)
            return is_constant and most <= 17 and is_scalar and not reduces(axis) and axis in set(inside)

        def unrolls(axis):
            return self.extent(axis).is_constant

        def is_parallel(axis):
            outer = [*around, *(Loop(stage, each) for each in stage.leaf_iter_vars[: stage.position(axis)])]
            is_nested = any(loop.kind in (ForKind.PARALLEL, ForKind.VECTORIZED) for loop in outer)
            return not (on_gpu or is_nested or reduces(axis))

        for mark, percent, is_legal in [
            (stage.vectorize, 45, takes_lanes),
            (stage.parallel, 30, is_parallel),
            (stage.unroll, 25, unrolls),
            (stage.unroll, 10, unrolls),
        ]:
            options = [axis for axis in axes if axis not in stage.marks]
            if mark == stage.vectorize and dice.chance(75):
                options = [axis for axis in options if not reduces(axis)][-1:]
            if mark != stage.parallel:
                options = [axis for axis in options if self.points([*repeating, axis]) <= _MAX_COPIES]
            if dice.chance(percent) and (axis := self.choose(options, is_legal)) is not None:
                mark(axis)
                repeating += [axis] if mark == stage.unroll else []

    def bind(self, stage, axis, tag):
        stage.bind(axis, te.thread_axis(tag))

    def launch(self, stage):
        """Make a kernel of the stage: blocks, then virtual threads, then threads, then its other loops."""
        dice, room = self.dice, _MAX_THREADS
        spatial = [axis for axis in self.free(stage) if not reduces(axis)]
        if len(spatial) > 1 and dice.chance(35):
            stage.reorder(*spatial, *filter(reduces, stage.leaf_iter_vars))
            spatial = [self.fuse(stage, spatial)]
        blocks, virtual, threads = [], [], []
        tags = dice.shuffled("xyz") if dice.chance(20) else list("xyz")
        shared = [axis for axis in self.free(stage) if reduces(axis)]
        if shared and dice.chance(40) and self.allows(not is_ordered(stage) and not is_ragged(stage)):
            count = dice.pick([4, 2, 3, 8, 13, 32, 48, 64])
            parts = self.split(stage, dice.pick(shared), count, way := dice.pick(["factor", "nparts"]))
            across, room = (parts[way == "factor"], f"threadIdx.{tags.pop(0)}"), room // count
        else:
            across = None
        host = spatial[:1] if len(spatial) > 1 and self.points(spatial[:1]) < 9 and dice.chance(8) else []
        for axis, tag in zip(dice.shuffled(spatial[len(host) :]), tags, strict=False):
            if dice.chance(40):
                axis, _ = self.split(stage, axis)
            count = min(dice.pick([4, 2, 3, 8, 5, 1, 16, 32]), room)
            way = dice.weighted({"both": 8, "blocks": 2, "threads": 1})
            if way != "blocks":
                room //= count
                parts = self.split(stage, axis, count, "factor" if way == "both" else "nparts")
                axis, thread = parts if way == "both" else parts[::-1]
                threads.append((thread, f"threadIdx.{tag}"))
            if way != "threads":
                if dice.chance(15):
                    axis, inner = self.split(stage, axis, dice.between(2, 3), "factor")
                    virtual.append((inner, "vthread"))
                blocks.append((axis, f"blockIdx.{tag}"))
        if not spatial:
            blocks.append((self.fuse(stage, []), "blockIdx.x"))
        bindings = blocks + virtual + threads
        first = host + [axis for axis, _ in bindings]
        stage.reorder(*first, *(axis for axis in self.free(stage) if axis not in set(first)))
        for axis, tag in bindings + [across] * bool(across):
            self.bind(stage, axis, tag)
        if across and dice.chance(50):
            stage.set_store_predicate(stage.marks[across[0]].thread.var.equal(0))
        if not is_ragged(stage):
            inner = set(self.free(stage)) - set(host)
            self.reshape(stage, lambda axis: axis in inner)

    def cooperate(self, stage, threads):
        """Divide a shared stage among `threads`, which maps each tag of the kernel to its extent."""
        spatial = [axis for axis in stage.leaf_iter_vars if not reduces(axis)]
        stage.reorder(*spatial, *filter(reduces, stage.leaf_iter_vars))
        if not spatial or self.dice.chance(60):
            spatial = [self.fuse(stage, spatial)]
        if self.dice.chance(30):
            spatial[-1], _ = self.split(stage, spatial[-1], self.dice.pick([4, 2]), "factor")
        for number, (tag, count) in enumerate(self.dice.shuffled(threads.items())):
            place, way = number % len(spatial), self.dice.pick(["factor", "nparts"])
            count += self.allows(False)
            parts = self.split(stage, spatial[place], count, way)
            spatial[place], thread = parts if way == "factor" else parts[::-1]
            self.bind(stage, thread, tag)
