"""Carrying out the tiling of a product, or of attention, in gemm blocks."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensorsched.arith.form import Compound, Form
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.loops import Site, arrange, cut, fused, moved_last, present, stage_of
from tensorsched.auto.product_model import ProductTiling, shared_out
from tensorsched.auto.products import FEWEST, Product, Side, copied_load, loads_in
from tensorsched.te import dataflow
from tensorsched.te.contraction import gemm_block
from tensorsched.te.define import thread_axis
from tensorsched.te.stage import Stage
from tensorsched.tir.axis import IterVar
from tensorsched.tir.expr import FloorDiv, Var

_PITCH_BYTES, _ALIGNMENT = 128, 16
_WORTH_PACKING = 128  # Uses of each element.
_BAND_ROWS = 2048  # The tiles that run at once should make a square, so that they share most in the cache.


def _readers(side: Side, tensor: Any) -> list[Stage]:
    schedule, stages = side.node.flow.schedule, [side.node.stage, *side.stages]
    return [x for x in schedule.stages if x in stages and schedule.versions_read(x, tensor)]


def _cached(side: Side, load: Any, scope: str) -> Any:
    """Have just this operand read a tensor through a new stage."""
    schedule, readers = side.node.flow.schedule, _readers(side, load.producer)
    own, numbers = {tuple(map(id, each.indices)) for each in loads_in(side.written)}, []
    for reader in readers:
        found = dataflow.loads_of(reader.op, schedule.versions_read(reader, load.producer))
        numbers.append(
            [n for n, x in enumerate(found) if reader in side.stages or tuple(map(id, x.indices)) in own]
        )
    pairs = [(reader.op.output(0), chosen) for reader, chosen in zip(readers, numbers, strict=True) if chosen]
    return pairs and schedule.cache_read(load.producer, scope, *map(list, zip(*pairs, strict=True)))


def _packed(side: Side, depth: IterVar) -> set[Stage]:
    """Copy an operand that the copy engine cannot take into memory that it can.

    Gives the stages to inline.
    """
    load, flow = copied_load(side.value), side.node.flow
    if load is None or any(x.reads for x in load.indices):
        return set()
    if side.node.volume * side.node.steps < _WORTH_PACKING * flow.nodes[flow.schedule[load.producer]].volume:
        return set()
    source, atoms = (
        flow.nodes[flow.schedule[load.producer]],
        [flow.facts.unbounded(x).atom for x in load.indices],
    )
    allowed = [depth, *(x for x in side.axes[-1:] if load.dtype.bits == 16 and side.size_of(x) >= FEWEST)]
    is_along = any(atom is axis.var for atom in atoms[-1:] for axis in allowed)
    along = len(atoms) - 1 if is_along else next((n for n, x in enumerate(atoms) if x is depth.var), None)
    pitch = source.sizes[-1]
    if (
        along is None
        or len(atoms) < 2
        or (is_along and (pitch.terms or pitch.constant * load.dtype.bytes % _ALIGNMENT == 0))
    ):
        return set()
    if not (copy := _cached(side, load, "global")):
        return set()
    stage = packed = flow.schedule[copy]
    if not is_along:
        stage.reorder(*(stage.op.axis[n] for n in moved_last(len(atoms), along)))
        packed = stage_of(stage, flow.schedule.cache_write(copy, "global"))
    packed.storage_align(packed.op.axis[-2], _PITCH_BYTES // load.dtype.bytes, 0)
    return {stage} - {packed}


def _is_steady(index: Form) -> bool:
    """Whether neighbouring elements read the same place along an index, or neighbouring ones."""
    quotients = [x for x in index.terms if type(x) is Compound and x.kind is FloorDiv and not x.b.terms]
    is_even = all(abs(n) == 1 and (isinstance(x, Var) or x in quotients) for x, n in index.terms.items())
    return is_even and not any(leaf.reads for leaf in index.leaves())


def _sources(side: Side, skipped: Any = None) -> list[Stage]:
    """Caches for what an operand is worked out from, which can then be loaded ahead."""
    flow, loads = side.node.flow, loads_in(side.value) if side.is_computed else []
    tensors, depth = [load.producer for load in loads], {axis.var for axis in side.node.reduce_axes}
    caches = []
    for load in loads:
        is_box = tensors.count(load.producer) == 1 and all(
            map(_is_steady, map(flow.facts.unbounded, load.indices))
        )
        if is_box and load.variables & depth and flow.schedule[load.producer] is not skipped:
            caches.append(_cached(side, load, "shared"))
    return [flow.schedule[cache] for cache in caches if cache]


def _vectors(product: Product, tiled: Collection[int]) -> list[Stage]:
    """Caches for what the epilogue reads along just one axis of its tile, such as a bias."""
    root, schedule, caches = product.root, product.root.flow.schedule, []
    axes, producers = {root.axes[n].var for n in tiled}, [read.producer for read in root.reads]
    for read in root.reads if root is not product.node else ():
        own = [index.atom for index in read.indices if index.variables & axes]
        is_vector = len(own) == 1 and own[0] in axes and all(map(_is_steady, read.indices))
        is_private = read.reader is root or len(read.reader.consumers) == 1
        if (
            is_vector
            and is_private
            and producers.count(read.producer) == 1
            and read.producer is not product.node
        ):
            caches.append(schedule.cache_read(read.load.producer, "shared", read.reader.op.output(0)))
    return list(map(schedule.stage_of, caches))


def _root_loops(
    root: Stage, factors: Mapping[int, int], rows: Sequence[int], band: int, hardware: Cpu | Gpu
) -> Site:
    """Tile the root, and give out its tiles with those of neighbouring `rows` first."""
    parts = [cut(root, axis, factors.get(n, 1)) for n, axis in enumerate(root.op.axis)]
    tiles = [outer for outer, _ in parts]
    order = [*(x for n, x in enumerate(tiles) if n not in factors), *(tiles[n] for n in rows)]
    columns = [tiles[n] for n in factors if n not in rows]
    if band:
        order[-1], within = cut(root, order[-1], band)
        order += [*columns, within]
    else:
        order[-len(rows) : -len(rows)] = columns
    arrange(root, order, [inner for _, inner in parts])
    if isinstance(hardware, Cpu):
        root.parallel(site := fused(root, order))
        return root, site
    # Queries have an axis of the grid to themselves, as a mask may give them unequal work.
    if not band and len(order) > 1:
        root.bind(fused(root, order[:-1]), thread_axis("blockIdx.y"))
    root.bind(site := fused(root, order if band else order[-1:]), thread_axis("blockIdx.x"))
    return root, site


def _band(side: Side, axis: IterVar, factor: int, rows: int) -> int:
    """A number of tiles along `axis` that leaves no band short, and is even if it can be."""
    count, most = -(-side.size_of(axis) // factor), _BAND_ROWS // rows
    if axis.dom.extent.variables:
        return 4
    divisors = [n for n in range(1, min(2 * most, count) + 1) if count % n == 0]
    return min(divisors, key=lambda n: abs(math.log2(n / most)) + n % 2)


def _as_block(
    stage: Stage,
    spatial: Sequence[Sequence[Any]],
    depths: Sequence[tuple[IterVar, int]],
    tiling: ProductTiling,
) -> Site:
    """Tensorize all of a stage's tile, with these factors of its reduction axes."""
    parts = [cut(stage, axis, factor) for axis, factor in depths]
    outer, inner = [part[0] for part in parts], [part[1] for part in parts]
    arrange(stage, outer, *spatial, inner)
    stage.pipeline(step := fused(stage, outer), tiling.stages)
    stage.tensorize(present(*spatial)[0], gemm_block(tiling.warps))
    return stage, step


def _depths(side: Side, size: int) -> list[tuple[IterVar, int]]:
    """The longest axis comes last, and so is tiled first."""
    axes = sorted(side.node.reduce_axes, key=side.size_of)
    factors = shared_out(
        size, [min(side.size_of(axis), size) if axis is axes[-1] else side.size_of(axis) for axis in axes]
    )
    return list(zip(axes, factors, strict=True))


def tile_product(product: Product, tiling: ProductTiling, hardware: Cpu | Gpu) -> set[Stage]:
    """Gives the stages that it has dealt with."""
    node, root, schedule = product.node, product.root.stage, product.node.flow.schedule
    left, right = product.sides[:: -1 if tiling.is_swapped else 1]
    inlined = product.stages - {node.stage, root, product.scores and product.scores.node.stage}
    depths = _depths(left, tiling.depth)
    if isinstance(hardware, Gpu) and not product.scores:
        inlined |= _packed(left, depths[-1][0]) | _packed(right, depths[-1][0])
    skipped = product.scores and product.scores.node.stage
    sources = [] if isinstance(hardware, Cpu) else [*_sources(left, skipped), *_sources(right)]
    number = {axis: n for n, axis in enumerate(node.axes)}
    groups = [[number[axis] for axis in axes] for axes in (product.batch, left.axes, right.axes)]
    factors = {
        number[axis]: factor
        for side, size in ((left, tiling.rows), (right, tiling.columns))
        for axis, factor in zip(side.axes, shared_out(size, list(map(side.size_of, side.axes))), strict=True)
    }
    stage, places = node.stage, list(product.places)
    if tiling.pieces > 1:
        ((axis, depth),) = depths
        piece, _ = stage.split(axis, -(-node.steps // (depth * tiling.pieces)) * depth)
        root = stage = stage_of(stage, schedule.rfactor(stage.op.output(0), piece))
        inlined -= product.inlined
        groups = [[0] * (not n) + [axis + 1 for axis in group] for n, group in enumerate(groups)]
        factors, places = {n + 1: size for n, size in factors.items()}, list(range(len(places) + 1))
        depths = [(stage.op.reduce_axis[0], depth)]
    if stage is root:
        stage = stage_of(root, schedule.cache_write(root.op.output(0), "local"))
    rows = [n for n in groups[1] if places[n] is not None]
    band = 0 if product.scores else _band(left, left.axes[-1], factors[groups[1][-1]], tiling.rows)
    placed = {places[n]: size for n, size in factors.items() if places[n] is not None}
    stage.compute_at(*(tile := _root_loops(root, placed, [places[n] for n in rows], band, hardware)))
    vectors = _vectors(product, placed) if isinstance(hardware, Gpu) and root is product.root.stage else []
    for vector in vectors:
        vector.compute_at(*tile)
    site = _as_block(stage, [[stage.op.axis[n] for n in group] for group in groups], depths, tiling)
    if scores := product.scores:
        scores.node.stage.compute_at(*site)
        spatial = [scores.batch, *(side.axes for side in scores.sides)]
        _as_block(scores.node.stage, spatial, _depths(scores.sides[0], 256), tiling)
    for source in sources:
        source.compute_at(*site)
    for each in [each for each in schedule.stages if each in inlined]:
        each.compute_inline()
    return {root, stage, *inlined, *sources, *vectors, *([scores.node.stage] if scores else [])}
