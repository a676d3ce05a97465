"""Finding a box of a strided tensor in a tile's addresses and masks, so that the copy engine can move it.

An axis of the tensor is a run of the tile's bits whose strides double. A mask on such a run gives the axis
its extent and the box its place. What is left of the address is one more axis, along which the box has one
element. Whatever else the engine needs is proved, or becomes a condition that each box must meet.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tensorsched.analysis.banks import LINE, SECTOR, WIDEST_LOAD
from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.tir.assembly import TensorMap
from tensorsched.tir.blocks import ANY_AXIS, Map, Shape, extents_of
from tensorsched.tir.calls import address_of
from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import FALSE, TRUE, BufferLoad, Immediate, PrimExpr, Select, Var, is_call
from tensorsched.tir.operators import all_of, conjuncts, const, negated, reinterpret
from tensorsched.tir.stmt import BufferStore, Evaluate, For, ForKind, IfThenElse, LetStmt, Stmt
from tensorsched.transform.machine.words import to_word, words
from tensorsched.transform.tensor_cores.instructions import source_address
from tensorsched.transform.tensor_cores.swizzle import Swizzled
from tensorsched.transform.tiles.fusion import as_one_store
from tensorsched.transform.tiles.layouts import Cursor, bits_of, log2, weights_of
from tensorsched.transform.tiles.vectors import Interior, margin_of, memory_accesses

_MOST_AXES, _MOST_BOX_BITS, _MOST_STRIDE, _MOST_EXTENT = 5, 8, 2**40 - 1, 2**31 - 1


class Copy(NamedTuple):
    """A map between a tile and the elements of an array where all `masks` hold."""

    shape: Shape
    element: BufferLoad
    masks: Sequence[PrimExpr]
    is_padded: bool = False  # Whether a load puts anything but zero elsewhere.

    def inside(self, axis: Var, extent: int) -> tuple[Copy, list[PrimExpr]]:
        """What it comes to if no edge cuts `axis`, and the conditions for that."""
        interior: Any = Interior(IfThenElse(all_of(*self.masks), Evaluate(self.element)), axis, extent)
        masks = [mask for mask in conjuncts(interior.body.condition) if mask is not TRUE]
        return self._replace(element=interior.body.then_case.value, masks=masks), interior.conditions


def load_in(block: Map) -> Copy | None:
    """The copy that `block` is, if it only fills a tile from an array."""
    store, masks, is_padded = as_one_store(block.body), [], False
    value: Any = store.value if type(store) is BufferStore else None
    while type(value) is Select or is_call(value, "tir.if_then_else"):
        condition, value, other = value.operands
        if isinstance(value, Immediate):
            condition, value, other = negated(condition), other, value
        if not isinstance(other, Immediate):
            return None
        masks += conjuncts(condition)
        is_padded |= other is not const(0, other.dtype)
    is_memory = type(value) is BufferLoad and value.buffer.data.scope == "global"
    return Copy(block.shape, value, masks, is_padded) if is_memory else None


class Host:
    """What is known before the launch, and the tensor maps that are made then."""

    def __init__(self, facts: Facts, variables: set[Var], aligned: Collection[Var]) -> None:
        self.facts, self.variables, self.aligned = facts, variables, aligned
        self.relied_on: set[Var] = set()  # Those of the aligned arrays that must be.
        self._lets: dict[tuple[int, ...], tuple[Var, PrimExpr]] = {}

    def knows(self, value: Any) -> bool:
        parts = value.leaves() if isinstance(value, Form) else [value]
        return all(not part.reads and part.variables <= self.variables for part in parts)

    def split(self, form: Form) -> tuple[Form, Form]:
        """What only the kernel knows of a sum, and the rest."""
        return form.partition(lambda atom, _: not self.knows(Form.of(atom)))

    def is_aligned(self, element: BufferLoad, facts: Facts, size: int = WIDEST_LOAD) -> PrimExpr:
        if element.buffer.data not in self.aligned:
            return (source_address(element) & size - 1).equal(0)
        self.relied_on.add(element.buffer.data)
        return _divides(facts, size, facts.form(element.indices[0]) * element.dtype.bytes)

    def named(self, condition: PrimExpr) -> PrimExpr:
        if not condition.operands:
            return condition
        return self._lets.setdefault((id(condition),), (Var("is_box", condition.dtype), condition))[0]

    def tensor_map(self, name: str, fields: Sequence[Any]) -> Var:
        value: Any = words(fields)
        entry = TensorMap(f"{name}.map", INT64), to_word(value)
        return self._lets.setdefault(tuple(map(id, value.args)), entry)[0]

    @property
    def tensor_maps(self) -> list[Var]:
        return [variable for variable, _ in self._lets.values() if type(variable) is TensorMap]

    def before(self, launch: Stmt) -> Stmt:
        for variable, value in reversed(self._lets.values()):
            launch = LetStmt(variable, value, launch)
        return launch


def _divides(facts: Facts, divisor: int, form: Form) -> PrimExpr:
    return facts.expr(facts.floormod(form, divisor)).equal(0)


def _between(facts: Facts, least: int, form: Form, most: int) -> PrimExpr:
    return all_of(facts.is_nonnegative(form - least), facts.is_nonnegative(-form + most))


class _Axis:
    def __init__(self, bits: list[int], stride: Form) -> None:
        self.bits, self.stride = bits, stride
        self.before: Form | None = None  # How many elements the masks allow before the tile's first,
        self.after: Form | None = None  # and after it.
        self.start, self.extent, self.box_bits = ZERO, ONE, 0


def _axes_of(shape: Shape, tables: Sequence[Sequence[Form]]) -> list[_Axis]:
    """The runs of bits along which the address and every margin are linear."""
    axes: list[_Axis] = []
    for bits in bits_of(shape).values():
        for bit in bits:
            if bit != bits[0] and all(weights[bit] == weights[bit - 1] * 2 for weights in tables):
                axes[-1].bits.append(bit)
            else:
                axes.append(_Axis([bit], tables[0][bit]))
    return axes


class Box(NamedTuple):
    """How the copy engine moves a tile, in pieces, if `condition` holds."""

    condition: PrimExpr
    tensor: Callable[[], Var]
    starts: Sequence[PrimExpr]
    piece_bits: Sequence[Sequence[int | None]]  # For each axis, those that tell pieces apart.
    order: Sequence[int]  # The same bits, as they number the pieces.
    size: int  # Elements in a piece.
    straddles: bool  # Whether its rows may lie across the sectors of the cache.
    is_needed: PrimExpr  # Its masks that are the same for all elements.

    def each_piece(self, place: Swizzled, move: Callable[..., Stmt], half: PrimExpr | None = None) -> Stmt:
        """`move(first element, tensor, coordinates)` for all pieces, or for one `half` of them."""
        at = Cursor(
            half, () if half is None else (self.order[-1],), self.order[: None if half is None else -1]
        )
        coordinates = [x + at.number(bits) for x, bits in zip(self.starts, self.piece_bits, strict=True)]
        first = place.buffer[place.start + at.number(self.order) * self.size]
        loop = move(first, self.tensor(), coordinates)
        return For(at.variables[0], const(0), const(1 << len(at.groups[0])), ForKind.UNROLLED, loop)


class _Unfit(Exception):
    pass


class _Finder:
    def __init__(self, copy: Copy, facts: Facts, host: Host) -> None:
        self.facts, self.host, self.size = facts, host, copy.element.dtype.bytes
        self.conditions: list[PrimExpr] = []
        self.uniform = [mask for mask in copy.masks if ANY_AXIS.isdisjoint(mask.variables)]
        masks = [mask for mask in copy.masks if not ANY_AXIS.isdisjoint(mask.variables)]
        margins = [self._margin(mask, copy) for mask in masks]
        copy = self._interior(copy._replace(masks=[x for x, y in zip(masks, margins, strict=True) if not y]))
        self.element, found = copy.element, weights_of(facts, copy.element.indices[0], copy.shape)
        if found is None or not all(map(host.knows, found[0])):
            raise _Unfit
        self.rest = found[1]
        self.axes = _axes_of(copy.shape, [found[0], *(margin[0] for margin in margins if margin)])
        for weights, room in filter(None, margins):
            self._bound(weights, room)
        for axis in self.axes:
            self._place(axis)

    def _margin(self, mask: PrimExpr, copy: Copy) -> tuple[list[Form], Form] | None:
        margin = None if copy.is_padded or mask.reads else margin_of(self.facts, mask)
        found = margin and weights_of(self.facts, margin, copy.shape)
        return found if found and all(weight.value is not None for weight in found[0]) else None

    def _interior(self, copy: Copy) -> Copy:
        for axis, extent in extents_of(copy.shape).items():
            copy, conditions = copy.inside(axis, extent)
            self.conditions += conditions
        self.conditions += [*copy.masks, *(self.uniform if copy.is_padded else ())]
        if any(not ANY_AXIS.isdisjoint(condition.variables) for condition in self.conditions):
            raise _Unfit
        return copy

    def _bound(self, weights: Sequence[Form], room: Form) -> None:
        """Make a mask an end of an axis if it can be one, and else require it of the whole tile."""
        axes = [axis for axis in self.axes if weights[axis.bits[0]] != ZERO]
        slope = weights[axes[0].bits[0]].value if len(axes) == 1 else 0
        side = {1: "before", -1: "after"}.get(slope or 0)
        if side and getattr(axes[0], side) is None:
            setattr(axes[0], side, room)
        else:
            least = sum(min(weight.constant, 0) for weight in weights)
            self.conditions.append(self.facts.is_nonnegative(room + least))

    def _place(self, axis: _Axis) -> None:
        facts = self.facts
        if (
            axis.before is not None
            and axis.after is not None
            and not self.host.knows(axis.before + axis.after)
        ):
            self.conditions.append(facts.is_nonnegative(axis.before))
            axis.before = None
        if axis.before is not None:
            axis.start = axis.before
        elif axis.after is not None:
            axis.start = -self.host.split(axis.after)[0]
        least = -_MOST_EXTENT if axis.before is not None else 0
        self.conditions.append(_between(facts, least, axis.start, _MOST_EXTENT - (1 << len(axis.bits))))
        if axis.after is not None:
            axis.extent = axis.start + axis.after + 1
        else:
            axis.extent = Form.of(
                min(max(facts.bounds(axis.start)[1] + (1 << len(axis.bits)), 1), _MOST_EXTENT)
            )
        self.rest -= axis.start * axis.stride

    def _remainder(self, is_store: bool) -> list[_Axis]:
        """The axis for what only the kernel knows of the address, if one is needed."""
        facts, (moving, self.rest) = self.facts, self.host.split(self.rest)
        if not moving.terms and (is_store or not self.uniform):
            return []
        width = WIDEST_LOAD // self.size
        stride = moving.divisor if 0 < moving.divisor < 2**32 and moving.divisor % width == 0 else width
        axis = _Axis([], Form.of(stride))
        axis.start = facts.floordiv(moving, stride)
        axis.extent = Form.of(min(max(facts.bounds(axis.start)[1] + 1, 1), _MOST_EXTENT))
        self.conditions += [_divides(facts, stride, moving), _between(facts, 0, axis.start, _MOST_EXTENT - 1)]
        return [axis]

    def _boxed(self, place: Swizzled, in_halves: bool) -> list[_Axis]:
        """The axes in the order of shared memory, with as many bits in the box as follow that order."""
        owners = {bit: axis for axis in self.axes for bit in axis.bits}
        met = list(dict.fromkeys(owners[bit] for bit in place.order))
        current = 0
        for bit in place.order[: -1 if in_halves else None]:
            axis = owners[bit]
            if met.index(axis) < current or axis.box_bits == _MOST_BOX_BITS:
                break
            if axis is met[0] and axis.box_bits == log2(place.row):
                break
            current, axis.box_bits = met.index(axis), axis.box_bits + 1
        if not met or met[0].box_bits != log2(place.row) or met[0].stride != ONE:
            raise _Unfit
        return met

    def _skip_unread(self, axes: Sequence[_Axis]) -> None:
        """Start the tensor where its first box does, if it might else start before its array."""
        for axis in axes[1:]:
            least = self.facts.bounds(axis.start)[0]
            if least > 0 and not self.host.facts.nonnegative(self.rest):
                axis.start, axis.extent = axis.start - least, axis.extent - least
                self.rest += axis.stride * least

    def box(self, place: Swizzled, is_store: bool, in_halves: bool) -> Box | None:
        facts, host, size = self.facts, self.host, self.size
        axes = [*self._boxed(place, in_halves), *self._remainder(is_store)]
        count = sum(axis.box_bits for axis in axes)
        if len(axes) > _MOST_AXES or place.row_bytes < WIDEST_LOAD or size << count < LINE:
            return None
        self._skip_unread(axes)
        first = BufferLoad(self.element.buffer, [host.facts.expr(self.rest)])
        # The engine can fault if a tensor starts before its array, even where no box reads there.
        needs = [host.is_aligned(first, host.facts), host.facts.is_nonnegative(self.rest)]
        needs += [_between(host.facts, 1, axis.extent, _MOST_EXTENT) for axis in axes]
        for stride in (axis.stride * size for axis in axes[1:]):
            needs += [
                _between(host.facts, 1, stride, _MOST_STRIDE),
                _divides(host.facts, WIDEST_LOAD, stride),
            ]
        self.conditions.append(_divides(facts, WIDEST_LOAD, axes[0].start * size))
        if is_store:  # It ends a row only at a multiple of 16 bytes, and takes no negative coordinate.
            needs.append(_divides(host.facts, WIDEST_LOAD, axes[0].extent * size))
            self.conditions += [facts.is_nonnegative(axis.start) for axis in axes]
        condition = facts.simplify(all_of(*self.conditions))
        if all_of(*needs, condition) is FALSE:
            return None
        is_used, starts = host.named(all_of(*needs)), [facts.expr(axis.start, INT32) for axis in axes]
        if self.uniform and not is_store:  # Outside its tensor, a box is all zeros.
            starts[-1] = Select(all_of(*self.uniform), starts[-1], const(-1))
        address = reinterpret(INT64, address_of(first)) if is_store else source_address(first)
        sides = [*(axis.extent for axis in axes), *(axis.stride * size for axis in axes)]
        fields = [is_used, address, size, place.row_bytes, len(axes), *map(host.facts.expr, sides)]
        fields += [1 << axis.box_bits for axis in axes]
        return Box(
            all_of(is_used, condition),
            lambda: host.tensor_map(first.buffer.name, fields),
            starts,
            [[*[None] * axis.box_bits, *axis.bits[axis.box_bits :]] for axis in axes],
            place.order[count:],
            1 << count,
            any(axis.stride.divisor * size % SECTOR for axis in axes[1:]),
            all_of(*self.uniform),
        )


def find_box(
    copy: Copy, place: Swizzled, facts: Facts, host: Host, is_store: bool = False, in_halves: bool = False
) -> Box | None:
    """With `in_halves`, it has an even number of pieces."""
    if len(memory_accesses(Evaluate(copy.element))) > 1 or not host.knows(copy.element.buffer.data):
        return None
    try:
        return _Finder(copy, facts, host).box(place, is_store, in_halves)
    except _Unfit:
        return None
