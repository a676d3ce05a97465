"""The tilings that a product may have in gemm blocks, ranked by a model of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorsched.analysis.banks import SECTOR
from tensorsched.auto.flow import operations_of
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.products import FEWEST, Product, Side
from tensorsched.tir.axis import IterVar

_ROW_BYTES = 128
# These were measured on an H100, in cycles of its highest clock.
_PRODUCT_RATE = 3450  # Bytes of one operand that a multiprocessor multiplies in a cycle, with wgmma.
_WARP_RATE = 0.57  # Of that, with mma.sync.
_CACHE_RATE, _STRADDLING_RATE, _MEMORY_RATE = 51, 37, 11  # Bytes in a cycle, for each multiprocessor.
_LAUNCH, _LATENCY, _STEP = 6000, 1500, 110  # Cycles.


class ProductTiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    pieces: int = 1  # Of the reduction, which another kernel then adds up.
    is_swapped: bool = False  # Whether the second operand has the rows.


def _power_above(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def shared_out(size: int, extents: Sequence[int]) -> list[int]:
    """Powers of two whose product is up to `size`, that waste least of the axes. Later ones get more."""
    if size.bit_count() > 1:
        return [*[1] * (len(extents) - 1), size]
    options = [[1 << n for n in range(min(size, _power_above(extent)).bit_length())] for extent in extents]
    fitting = (each for each in itertools.product(*options) if math.prod(each) <= size)
    return list(min(fitting, key=lambda each: (tiles_of(each, extents), [-n for n in reversed(each)])))


def tiles_of(factors: Sequence[int], extents: Sequence[int]) -> int:
    return math.prod(-(-extent // factor) for factor, extent in zip(factors, extents, strict=True))


def _count(side: Side, axes: Sequence[IterVar], size: int) -> int:
    extents = list(map(side.size_of, axes))
    return tiles_of(shared_out(size, extents), extents)


def _bytes(side: Side) -> float:
    """That are loaded for each element of an operand."""
    volume = side.extent * side.node.steps
    return sum(x.bytes * (min(x.volume / volume, 1) if side.is_computed else 1) for x in side.sources)


def _cycles(product: Product, tiling: ProductTiling, gpu: Gpu) -> float:
    assert gpu.chip is not None
    rows, columns, depth, warps, stages, pieces, is_swapped = tiling
    left, right = product.sides[:: -1 if is_swapped else 1]
    node, size, is_wide = product.node, left.written.dtype.bytes, gpu.chip.is_hopper and rows >= 64
    batch = math.prod(map(left.size_of, product.batch))
    tiles = batch * _count(left, left.axes, rows) * _count(right, right.axes, columns) * pieces
    steps = -(-_count(left, node.reduce_axes, depth) // pieces)
    loaded = (rows * _bytes(left) + _power_above(columns) * _bytes(right)) * depth
    held = rows * _power_above(columns) * (1 + left.written.dtype.startswith("float8")) / (32 * warps)
    room = gpu.chip.shared_bytes // (stages * loaded + warps * 2048 + 2048)
    resident = min(room, 65536 // (32 * warps * (held + 48) + 128 * 32), 4, -(-tiles // gpu.multiprocessors))
    if resident < 1 or held > 128:
        return math.inf
    multiplying = rows * columns * depth * size / _PRODUCT_RATE / (1 if is_wide else _WARP_RATE)
    multiplying *= 1.12 if left.written.dtype.startswith("float8") and depth < 256 else 1
    prologue = sum(
        n * depth * operations_of([x.value]) / 128
        for x, n in ((left, rows), (right, columns))
        if x.is_computed
    )
    pitches = [x.shape[-1] * x.bytes for side in product.sides for x in side.sources if x.shape]
    loading = loaded / (
        _STRADDLING_RATE if any(pitch % SECTOR == SECTOR // 2 for pitch in pitches) else _CACHE_RATE
    )
    issuing = prologue + _STEP * warps / 4
    busy = (multiplying**8 + loading**8 + issuing**8) ** (1 / 8) * (
        1.4 if stages < 3 else 1 + 0.25 / stages**2
    )
    alone = max(multiplying + prologue * (1 + 1 / warps) + _STEP * 4 / warps, _LATENCY / max(stages - 1, 1))
    stored = rows * columns * (4 if pieces > 1 else product.root.bytes)
    ending = (
        stored / 64 + rows * columns * product.root.operations * (product.root is not node) / 160
    ) * 8 / warps + 300
    turns = -(-tiles // gpu.multiprocessors)
    total = max(
        turns * steps * busy + ending * (turns if resident == 1 else 1),
        -(-turns // resident) * (steps * alone + ending),
    )
    moved = (
        batch * node.steps * sum(x.extent * _bytes(x) for x in product.sides)
        + node.volume * product.root.bytes
    )
    joining = _LAUNCH + node.volume * (4 * pieces + product.root.bytes) / (
        2 * _MEMORY_RATE * gpu.multiprocessors
    )
    streaming = moved / min(
        _MEMORY_RATE * gpu.multiprocessors, tiles * resident * (stages * loaded) / _LATENCY
    )
    return (total**4 + streaming**4) ** 0.25 + joining * (pieces > 1)


def _gemm_tilings(product: Product, gpu: Gpu) -> Iterator[ProductTiling]:
    assert gpu.chip is not None
    node, computed = product.node, [side.is_computed for side in product.sides]
    # Results are best stored along their columns, and only the left operand can come from registers.
    lasts = [max(product.places[node.stage.position(axis)] or 0 for axis in x.axes) for x in product.sides]
    orders = {computed[1]} if computed[0] != computed[1] else {lasts[0] > lasts[1]}
    if min(side.extent for side in product.sides) < 64 and not any(computed):
        orders = {product.sides[0].extent < product.sides[1].extent}
    may_split = len(node.reduce_axes) == 1 and not node.reduce_axes[0].dom.extent.variables
    for is_swapped in orders:
        left, right = product.sides[:: -1 if is_swapped else 1]
        unit, sizes = _ROW_BYTES // left.written.dtype.bytes, (64, 128, 256)
        heights = {min(size, max(_power_above(left.extent), FEWEST)) for size in sizes}
        widths = {min(size, max(_power_above(right.extent), FEWEST)) for size in sizes}
        if gpu.chip.is_hopper and len(right.axes) == 1 and right.extent > 128 and not right.is_computed:
            widths |= {192, 224}  # For a last round of tiles that would be nearly empty.
        depths = {min(unit * n, max(_power_above(node.steps), unit // 4)) for n in (1, 2, 4)}
        for rows, columns, depth in itertools.product(*map(sorted, (heights, widths, depths))):
            warps = 8 if rows * _power_above(columns) > 128 * 128 or (rows > 64 and gpu.chip.is_hopper) else 4
            loaded = (rows * _bytes(left) + _power_above(columns) * _bytes(right)) * depth
            most = [int((gpu.chip.shared_bytes / n - warps * 2048 - 2048) // loaded) for n in (1, 2, 3)]
            for stages in sorted({min(each, 8) for each in most if each >= 3} or {2}, reverse=True):
                for pieces in (1, 2, 3, 4, 8, 16, 32, 64) if may_split else (1,):
                    if pieces == 1 or node.steps >= 4 * pieces * depth:
                        yield ProductTiling(rows, columns, depth, warps, stages, pieces, is_swapped)


def _attention_tilings(product: Product, hardware: Cpu | Gpu) -> Iterator[ProductTiling]:
    assert product.scores is not None
    queries, values = product.sides
    columns = _power_above(values.extent)
    if isinstance(hardware, Cpu):
        yield from (
            ProductTiling(rows, columns, keys, 4, 1) for rows, keys in ((128, 128), (64, 128), (64, 256))
        )
        return
    dtype = product.scores.sides[0].written.dtype
    widest = max(columns, min(_power_above(product.scores.node.steps), 256))
    if not (hardware.chip and hardware.chip.multiplies(dtype)) or dtype.bits >= 32:
        side = next((n for n in (64, 32) if (3 * widest + n + 16) * n * 4 <= hardware.shared_bytes), 16)
        yield ProductTiling(side, columns, side, 8 if side == 64 else 4, 1)
        return
    keys = (
        128
        if widest <= 128 and hardware.chip.is_hopper
        else 64
        if widest <= 128 or hardware.chip.is_hopper
        else 32
    )
    tiles = math.prod(map(queries.size_of, product.batch)) * _count(queries, queries.axes, 128)
    large, small = ProductTiling(128, columns, keys, 8, 2), ProductTiling(64, columns, keys, 4, 2)
    # Two small blocks fit a multiprocessor if heads are narrow, and then hide each other's softmax best.
    is_paired = hardware.chip.is_hopper and widest <= 64
    is_large = 2 * tiles > hardware.multiprocessors and queries.extent > 64 and not is_paired
    yield from (large, small) if is_large else (small, large)


def ranked(product: Product, hardware: Cpu | Gpu) -> list[ProductTiling]:
    if product.scores or isinstance(hardware, Cpu):
        return list(_attention_tilings(product, hardware))
    costs = {tiling: _cycles(product, tiling, hardware) for tiling in _gemm_tilings(product, hardware)}
    return sorted((tiling for tiling, cost in costs.items() if cost < math.inf), key=costs.__getitem__)
