"""A product as `wgmma` or `mma.sync` instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsched.analysis.banks import LINE
from tensorsched.tir.assembly import Registers, ptx
from tensorsched.tir.blocks import AXES, DEPTH, Gemm
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var
from tensorsched.tir.operators import const
from tensorsched.tir.stmt import For, ForKind, IfThenElse, LetStmt, Stmt, allocated, sequence
from tensorsched.tir.traverse import substitute_expr
from tensorsched.transform.tensor_cores.instructions import UINT32, shared
from tensorsched.transform.tensor_cores.selection import GROUP_BITS, OPERAND_TYPES, STEP_BYTES, axis_of
from tensorsched.transform.tensor_cores.swizzle import Swizzled
from tensorsched.transform.tiles.layouts import LANE_BITS, Cursor, Layout, log2, register_bits, statement_bits

_WIDEST_BITS = 8  # Of the columns of one wgmma.


def pinned(registers: Buffer) -> Stmt:
    """No instruction, but the compiler moves no use of the registers across it."""
    number = Var("r")
    pin = ptx("pin", "", value=Registers(BufferLoad(registers, [number]), [0], "+"))
    return For(number, const(0), registers.shape[0], ForKind.UNROLLED, pin)


def await_products(pending: int) -> Stmt:
    return ptx(f"await_products_but_{pending}", f"wgmma.wait_group.sync.aligned {pending};")


class Product:
    """The bits of a gemm's elements, sorted by what tells them apart: threads, loops, or an instruction."""

    def __init__(self, gemm: Gemm, layout: Layout) -> None:
        self.gemm, self.layout, self.axes = gemm, layout, statement_bits(gemm)
        self.columns, self.rows, depth = (list(self.axes[axis]) for axis in (*AXES[:2], DEPTH))
        self.registers = register_bits(gemm.shape, layout)
        size = gemm.a.dtype.bytes
        word, step = log2(4 // size), log2(STEP_BYTES // size)
        # The depth is cut in words, four lanes, two halves, and steps.
        self.word, self.half, self.steps = depth[:word], depth[step - 1], depth[step:]
        self.left_layout: Layout = (*depth[word : word + 2], *layout[2:])
        self.left_blocks = [bit for bit in self.registers if bit not in (*self.columns, self.rows[3])]
        # The elements of the left operand that a thread holds, in the order of its packed registers.
        self.left_order = [*self.word, self.rows[3], self.half, *self.left_blocks, *self.steps]
        total = "f32" if gemm.target.dtype.is_float else "s32"
        self.types = [total, *(OPERAND_TYPES[each.dtype][0] for each in (gemm.a, gemm.b))]
        self.depth = STEP_BYTES // size
        # The columns of one wgmma. Many threads have too few registers for the widest.
        self.spanned = [
            x for x in self.columns[3 : min(_WIDEST_BITS, 16 - len(layout))] if x in self.registers
        ]
        self.width = 8 << len(self.spanned)
        if self.width == gemm.shape[-1] and gemm.columns:
            self.width = min(self.width, gemm.columns + -gemm.columns % 32)

    def _indices(self, operand: Any, at: Cursor) -> list[PrimExpr]:
        values = {axis: at.number(bits) for axis, bits in self.axes.items()}
        return [substitute_expr(index, values) for index in operand.indices]

    def _totals(self, total: Buffer, at: Cursor, columns: Sequence[int], use: str) -> Registers:
        offsets = [0]
        for bit in (self.columns[0], self.rows[3], *columns):
            offsets += [offset + (1 << self.registers.index(bit)) for offset in offsets]
        return Registers(BufferLoad(total, [at.number(self.registers)]), offsets[: self.width // 2], use)

    def _packed(self, words: Buffer, at: Cursor) -> Registers:
        return Registers(BufferLoad(words, [at.number(self.left_order[len(self.word) :])]), range(4))

    def _descriptor(self, operand: Any, place: Swizzled, own: Var, span: int) -> tuple[int, int, bool]:
        """The constant parts of its two words, and whether it is transposed."""
        eight_rows = leading = 8 * place.row_bytes
        is_transposed = place.axis == axis_of(operand, own)
        if is_transposed and span > place.row:
            next_cut = [place.row * (axis == place.axis) for axis in range(len(place.shape))]
            leading = int(place.offset(next_cut)) * operand.dtype.bytes  # type: ignore[call-overload]
        mode = {LINE: 1, LINE // 2: 2, LINE // 4: 3}.get(place.row_bytes, 0)
        return leading >> 4 << 16, eight_rows >> 4 | mode << 30, is_transposed

    def by_groups(
        self, total: Buffer, a: Buffer | Swizzled, b: Swizzled, warp: PrimExpr, is_new: bool
    ) -> Stmt:
        """Start it. `await_products` ends it. If it `is_new`, the totals start from zero."""
        spanned, width = self.spanned, self.width
        looped = [bit for bit in self.registers if bit not in (self.columns[0], self.rows[3], *spanned)]
        groups = (*[None] * GROUP_BITS, *self.layout[GROUP_BITS:])
        origin, at = Cursor(warp * 32, groups), Cursor(warp, (), looped, self.steps)
        lets, setup, flags = [], "", ""
        operands: dict[str, Any] = {}
        for name, place, own, span in (("a", a, AXES[1], 64), ("b", b, AXES[0], width)):
            if isinstance(place, Buffer):
                operands[name] = self._packed(place, at)
                continue
            operand, start = getattr(self.gemm, name), Var(f"{name}.descriptor", UINT32)
            low, high, is_transposed = self._descriptor(operand, place, own, span)
            first = shared(place.buffer[place.start + place.offset(self._indices(operand, origin))])
            lets.append((start, (first & 0x3FFFF) >> 4 | low))
            step = place.offset(self._indices(operand, at)) * operand.dtype.bytes // 16
            operands[name] = start + step.astype(UINT32)
            setup += f".reg .b64 {name}; mov.b64 {name}, {{${name}, {high:#x}}}; "
            flags += f", {is_transposed:d}" * (operand.dtype.bits == 16)
        shape, left = f"m64n{width}k{self.depth}", "{$a}" if isinstance(a, Buffer) else "a"
        scales = ", 1, 1" * self.gemm.target.dtype.is_float

        def multiply(adds: bool) -> Stmt:
            head = f"wgmma.mma_async.sync.aligned.{shape}.{'.'.join(self.types)}"
            text = f"{{ {setup}{head} {{$totals}}, {left}, b, {adds:d}{scales}{flags}; }}"
            totals = self._totals(total, at, spanned, "+" if adds else "=")
            return ptx(f"wgmma_{shape}" + "_first" * (not adds), text, totals=totals, **operands)

        body = (
            IfThenElse(at.variables[1].equal(0), multiply(False), multiply(True))
            if is_new
            else multiply(True)
        )
        fence = ptx("fence_registers", "wgmma.fence.sync.aligned;")
        commit = ptx("commit_products", "wgmma.commit_group.sync.aligned;")
        result = sequence([fence, at.loops(body), commit])
        for variable, value in lets:
            result = LetStmt(variable, value, result)
        return result

    def _fragments(
        self, operand: Any, place: Swizzled, own: Var, bits: list[int], step: Cursor
    ) -> tuple[Buffer, Stmt]:
        """A thread's words for one step, numbered by `bits`. Each lane names one row of 16 bytes."""
        is_transposed = place.axis == axis_of(operand, own)
        chosen, looped = bits[:2], bits[2:]
        lanes = [*self.axes[DEPTH if is_transposed else own][:3], *chosen, None][:LANE_BITS]
        at = Cursor(step.thread, (*lanes, *self.layout[LANE_BITS:]), looped)
        at.sources.update({bit: step.sources[bit] for bit in self.steps})
        words, count = decl_buffer(1 << len(bits), UINT32, "fragment", scope="local"), 1 << len(chosen)
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.shared.b16 {{$words}}, [$row];"
        load = ptx(
            f"load_{count}_matrices" + "_transposed" * is_transposed,
            text,
            words=Registers(BufferLoad(words, [at.variables[0] * count]), range(count), "="),
            row=shared(place.element(self._indices(operand, at))),
        )
        return words, at.loops(load)

    def by_warps(self, total: Buffer, a: Buffer | Swizzled, b: Swizzled, thread: Var) -> Stmt:
        right_blocks = [bit for bit in self.registers if bit not in (*self.rows, self.columns[0])]
        blocks = [bit for bit in self.registers if bit not in (self.columns[0], self.rows[3])]
        at, loaded = Cursor(thread, (), blocks, self.steps), []

        def fragments(operand: Any, place: Swizzled, own: Var, bits: list[int], count: int) -> Registers:
            loaded.append(self._fragments(operand, place, own, bits, at))
            return Registers(BufferLoad(loaded[-1][0], [at.number(bits)]), range(count))

        if isinstance(a, Buffer):
            left = self._packed(a, at)
        else:
            left = fragments(self.gemm.a, a, AXES[1], [self.rows[3], self.half, *self.left_blocks], 4)
        right = fragments(self.gemm.b, b, AXES[0], [self.half, *right_blocks], 2)
        shape, types = f"m16n8k{self.depth}", ".".join([*self.types, self.types[0]])
        text = f"mma.sync.aligned.{shape}.row.col.{types} {{$totals}}, {{$a}}, {{$b}}, {{$totals}};"
        multiply = ptx(f"mma_{shape}", text, totals=self._totals(total, at, (), "+"), a=left, b=right)
        body = sequence([*(load for _, load in loaded), at.loop(0, multiply)])
        for words, _ in loaded:
            body = allocated(words, body)
        return at.loop(1, body)
