"""Which products run on tensor cores, by which instruction, and with which layout.

A warp's instruction makes 16 rows by 8 columns, of which lane `l` holds columns `2 * (l % 4)` and the next,
in rows `l // 4` and eight further. Hopper's takes four warps, for 64 rows by up to 256 columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorsched.arith import Facts
from tensorsched.tir.blocks import (
    AXES,
    DEPTH,
    Fold,
    Gemm,
    extents_of,
    fill,
    indices_of,
    is_tile,
    new_tile,
    shape_of,
)
from tensorsched.tir.dtype import FLOAT_FORMATS
from tensorsched.tir.expr import BufferLoad, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import Stmt, same_items, sequence
from tensorsched.tir.traverse import substitute_expr
from tensorsched.tir.walk import rewrite
from tensorsched.transform.tiles.fusion import steps
from tensorsched.transform.tiles.layouts import LANE_BITS, Layout, bits_of, padded

STEP_BYTES = 32  # Of each row, that one instruction sums over.
GROUP_BITS = LANE_BITS + 2  # Those of a thread's number that lie within its group of four warps.
# PTX's name for each dtype that tensor cores multiply, and the first generation that does.
OPERAND_TYPES = {
    "float16": ("f16", 80),
    "bfloat16": ("bf16", 80),
    "float32": ("tf32", 80),
    "int8": ("s8", 80),
    "uint8": ("u8", 80),
    "float8_e4m3fn": ("e4m3", 89),
    "float8_e5m2": ("e5m2", 89),
}


class Chip(NamedTuple):
    capability: int
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        """Whether it has `wgmma`, which no later generation keeps."""
        return self.capability == 90

    @property
    def shared_bytes(self) -> int:
        """The most for one block."""
        return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99) * 1024

    def multiplies(self, dtype: str) -> bool:
        return dtype in OPERAND_TYPES and self.capability >= OPERAND_TYPES[dtype][1]


class Selection:
    def __init__(self, body: Stmt, thread_bits: int, chip: Chip) -> None:
        self.thread_bits, self.chip = thread_bits, chip
        # A warp that has whole rows can reduce them, or multiply them again, by itself.
        self.keeps_rows = sum(isinstance(step, Gemm | Fold) for step in steps(body)) > 1

    def is_chosen(self, gemm: Any) -> bool:
        if type(gemm) is not Gemm or not all(self.chip.multiplies(x.dtype) for x in (gemm.a, gemm.b)):
            return False
        is_allowed = (gemm.is_rough or gemm.a.dtype != "float32") and gemm.target.dtype.bits == 32
        is_deep = gemm.depth * gemm.a.dtype.bytes >= STEP_BYTES
        return is_allowed and is_deep and gemm.shape[-2] >= 16 and gemm.shape[-1] >= 8

    def among(self, body: Stmt) -> Iterator[Gemm]:
        return filter(self.is_chosen, steps(body))

    def _group_bits(self, gemm: Gemm) -> list[int] | None:
        columns, rows, *batch = bits_of(gemm.shape).values()
        free = [*(bit for bits in batch for bit in bits), *rows[6:], *reversed(columns[6:])]
        wanted = self.thread_bits - GROUP_BITS
        fits = self.chip.is_hopper and len(rows) >= 6 and 0 <= wanted <= len(free)
        return [*rows[4:6], *free[:wanted]] if fits else None

    def is_wide(self, gemm: Any) -> bool:
        """Whether groups of four warps do it, in the background."""
        return self.is_chosen(gemm) and self._group_bits(gemm) is not None

    def _warp_bits(self, gemm: Gemm) -> Iterator[int]:
        columns, rows, *batch = map(list, bits_of(gemm.shape).values())
        yield from (bit for bits in batch for bit in bits)
        while len(rows) > 4 or len(columns) > 3:  # A square needs the fewest operands.
            by_rows = len(rows) > 4 and (self.keeps_rows or len(rows) >= len(columns))
            yield (rows if by_rows else columns).pop()

    def layout(self, gemm: Gemm) -> Layout:
        columns, rows, *_ = bits_of(gemm.shape).values()
        warps = self._group_bits(gemm) or list(self._warp_bits(gemm))
        return padded([*columns[1:3], *rows[:3], *warps], self.thread_bits)

    def normalized(self, body: Stmt) -> Stmt:
        """Make every operand a whole tile, in any order of axes."""

        def normalize(gemm: Gemm) -> Stmt:
            if not self.is_chosen(gemm):
                return gemm
            copies: list[Stmt] = []
            a, b = (_whole(gemm, *each, copies) for each in ((gemm.a, AXES[0]), (gemm.b, AXES[1])))
            return sequence([*copies, _with_exact_sums(gemm.replace(a=a, b=b))])

        return rewrite(rewrite(body, {Gemm: self._in_parts}), {Gemm: normalize})

    def _in_parts(self, gemm: Gemm) -> Stmt:
        """Weights of float32 as sums of narrow floats, so that they lose next to nothing."""
        dtype, parts = gemm.b.dtype, []
        if not gemm.is_weighting or not self.is_chosen(gemm.replace(a=gemm.b)):
            return gemm
        rest, products = substitute_expr(gemm.a, {DEPTH: AXES[0]}), []
        for number in range(-(-22 // FLOAT_FORMATS[dtype].precision)):
            part = new_tile((*gemm.shape[:-1], gemm.depth), dtype, "part")
            parts.append(fill(part, rest.astype(dtype)))
            start = gemm.target if number else gemm.initial
            products.append(gemm.replace(a=substitute_expr(part, {AXES[0]: DEPTH}), initial=start))
            rest -= part.astype(rest.dtype)
        return sequence([*parts, *products])


def _whole(gemm: Gemm, operand: Any, absent: Var, copies: list[Stmt]) -> Any:
    extents = {**extents_of(gemm.shape), absent: gemm.depth}
    wanted = {DEPTH if axis is absent else axis: extent for axis, extent in extents.items() if extent > 1}
    if is_tile(operand):
        operand = Facts().within(wanted).simplify(operand)
        found = [pair for pair in zip(operand.indices, shape_of(operand.buffer), strict=True) if pair[1] > 1]
        if len(found) == len(wanted) and dict(found) == wanted:
            return operand
    copy = new_tile(tuple(extents.values()), operand.dtype, "operand")
    copies.append(fill(copy, substitute_expr(operand, {DEPTH: absent})))
    return substitute_expr(copy, {absent: DEPTH})


def _with_exact_sums(gemm: Gemm) -> Stmt:
    """Tensor cores add 8-bit floats with about 14 bits, so a long sum is left to ordinary instructions."""
    if gemm.is_rough or not gemm.a.dtype.startswith("float8") or not gemm.initial.reads:
        return gemm
    part = new_tile(gemm.shape, gemm.target.dtype, "part")
    return sequence(
        [gemm.replace(target=part, initial=const(0, part.dtype)), fill(gemm.target, gemm.initial + part)]
    )


def accumulates(gemm: Gemm) -> bool:
    """Whether it starts from what its target holds."""
    initial = gemm.initial
    is_own = type(initial) is BufferLoad and initial.buffer is gemm.target.buffer
    return is_own and same_items(initial.operands, indices_of(gemm.shape))


def axis_of(operand: Any, variable: Var) -> int:
    """The axis of an operand's tile that follows `variable`."""
    return next(axis for axis, index in enumerate(operand.indices) if index is variable)
