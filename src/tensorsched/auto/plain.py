"""One stage by itself: for streams that reuse nothing, and for whatever fits no group."""

from __future__ import annotations

import math

from tensorsched.analysis.banks import WIDEST_LOAD
from tensorsched.auto.choices import Choices
from tensorsched.auto.flow import Node, mergeable_run, stride_of
from tensorsched.auto.groups import Group
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.loops import arrange, cut, fused, unroll
from tensorsched.te.define import thread_axis
from tensorsched.tir.axis import IterVar

_THREADS = 256


def is_stream(group: Group) -> bool:
    """Whether the group is one stage that walks through its operands in their own order."""
    root = group.root
    if len(group.members) > 1 or root.is_reduction or any(each.pattern.has_halo for each in group.operands):
        return False
    last = [axis for axis, extent in zip(root.axes, root.shape, strict=True) if extent > 1][-1:]
    # Only a tile can serve an operand that runs along another axis.
    return all(
        abs(stride_of(read, axis.var)) <= 4
        or all(abs(stride_of(read, other.var)) != 1 for other in root.axes)
        for axis in last
        for read in root.reads
    )


def element_bytes(node: Node) -> int:
    return max(
        [
            node.bytes,
            *(read.load.dtype.bytes for read in node.reads if read.producer.volume * 4 > node.volume),
        ]
    )


def _own_axes(node: Node) -> tuple[list[IterVar], list[int]]:
    """The axes that have loops: in the step of a scan, the first has only one value."""
    first = int(node.stage in node.flow.steps and bool(node.axes))
    return node.axes[first:], node.shape[first:]


def spread_on_cpu(node: Node, cpu: Cpu, choices: Choices) -> None:
    stage, (axes, shape) = node.stage, _own_axes(node)
    count = mergeable_run(axes, shape, node.reads) if node.is_regular else min(len(axes), 1)
    outer, extents = axes[: len(axes) - count], shape[: len(axes) - count]
    length = math.prod(shape[len(extents) :])
    if length > 1 and node.is_box:
        # Several vectors at once hide each one's latency.
        vectors = choices.number("vectors", 4 if node.operations < 8 else 2, (1, 2, 4, 8, 16))
        lanes = min(cpu.lanes(element_bytes(node)) * vectors, length)
        pieces, lane = cut(stage, fused(stage, axes[len(outer) :]), lanes)
        arrange(stage, [pieces], node.reduce_axes, [lane])
        stage.vectorize(lane)
        outer, extents = [*outer, pieces], [*extents, math.ceil(length / lanes)]
    else:
        outer, extents = axes, shape
    work = math.prod(shape) * node.steps * (node.operations + len(node.reads) + 1)
    if outer and choices.flag("parallel", cpu.repays_threads(work / cpu.lanes(4))):
        # Each axis that is fused costs a division, so take no more than give enough tasks.
        needed = next(
            (n for n in range(1, len(outer)) if math.prod(extents[:n]) >= 16 * cpu.cores), len(outer)
        )
        stage.parallel(fused(stage, outer[:needed]))


def spread_on_gpu(node: Node, gpu: Gpu, choices: Choices) -> None:
    stage, (axes, shape) = node.stage, _own_axes(node)
    volume, threads, width, repeats = math.prod(shape), min(_THREADS, gpu.threads), 1, 1
    if node.is_regular and axes and choices.flag("wide", volume >= 4 * threads * gpu.multiprocessors):
        count = mergeable_run(axes, shape, node.reads)
        width = max(WIDEST_LOAD // element_bytes(node), 1)
        width = width if count == len(axes) else math.gcd(width, math.prod(shape[-count:]))
        width = choices.number("width", width, [each for each in (1, 2, 4, 8) if width % each == 0])
        # A thread needs several loads in flight.
        repeats = choices.number("repeats", max(4 // width, 1), (1, 2, 4, 8))
    threads = choices.number("threads", threads, [n for n in (64, 128, 256, 512, 1024) if n <= gpu.threads])
    threads = max(min(threads, volume), 1)
    block, repeat, thread, lane = cut(stage, fused(stage, axes), repeats, threads, width)
    stage.bind(block, thread_axis("blockIdx.x"))
    if thread is not None:
        stage.bind(thread, thread_axis("threadIdx.x"))
    unroll(stage, [repeat, lane], lanes=lane)
