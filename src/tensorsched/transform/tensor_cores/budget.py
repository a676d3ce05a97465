"""How many blocks a multiprocessor can hold, and how their registers are shared between the two roles."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tensorsched.tir.blocks import size_of
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.stmt import NOTHING, Stmt
from tensorsched.transform.tensor_cores import instructions, roles
from tensorsched.transform.tensor_cores.consumers import Consumers
from tensorsched.transform.tensor_cores.selection import Chip
from tensorsched.transform.tensor_cores.transfers import Transfer

_REGISTERS, _GROUP, _MOST_BLOCKS = 2**16, 128, 4
_RESERVED_BYTES = 1024  # Of shared memory, for each block.
_BESIDE_INSTRUCTION = 32  # The assembler refuses one that the registers at the start could not hold.
_SPARE, _MOST = 40, 240  # Registers of a consumer: besides its tiles, and in all.
_AMPLE = 96  # More registers than its estimate, that a consumer is not likely to need.
_FOR_ENGINE, _FOR_THREADS = 40, 88  # Registers of a producer, by how it loads.


def registers_of(body: Stmt, consumers: Consumers) -> tuple[int, int]:
    """About how many a consumer needs for the products of one loop, and for its widest instruction."""

    def held(parts: list[Stmt]) -> set[Buffer]:
        gemms: list[Any] = [part for part in parts if part in consumers.plan.products]
        targets = {consumers.registers[gemm.target.buffer] for gemm in gemms}
        packed = [x for (gemm, _), x in consumers.operands.items() if gemm in gemms and isinstance(x, Buffer)]
        return targets.union(packed)

    loops = [list(map(size_of, held(parts))) for _, parts in roles.sequences(body)]
    widest = max(each.width // 2 for each in consumers.plan.products.values())
    return _SPARE + max(map(sum, loops)), _BESIDE_INSTRUCTION + widest


class Budget:
    def __init__(
        self,
        chip: Chip,
        consumers: int,
        producers: int,
        transfers: Collection[Transfer],
        needed: tuple[int, int],
    ) -> None:
        self.chip, self.consumers, self.producers, self.needed = chip, consumers, producers, needed
        self.may_shift = chip.is_hopper and producers == _GROUP
        self.kept = _FOR_ENGINE if all(each.box for each in transfers) else _FOR_THREADS

    def _registers(self, blocks: int) -> tuple[int, int]:
        """What every thread starts with, and what a consumer can then have."""
        threads = self.consumers + self.producers
        # Each of the four schedulers has its own registers.
        start = min(_REGISTERS // (-(-blocks * threads // _GROUP) * _GROUP), 255) // 8 * 8
        shifted = (start * threads - self.kept * self.producers) // self.consumers // 8 * 8
        return start, max(min(shifted, _MOST), start) if self.may_shift else start

    def _fits(self, blocks: int) -> bool:
        start, most = self._registers(blocks)
        return most >= self.needed[0] and start >= self.needed[1]

    def resident(self, shared_bytes: int) -> tuple[int, int]:
        """The number of blocks, and how many more bytes each of them could have."""
        room = self.chip.shared_bytes + _RESERVED_BYTES
        most = min(room // (shared_bytes + _RESERVED_BYTES), _MOST_BLOCKS)
        blocks = next((n for n in range(most, 1, -1) if self._fits(n)), 1)
        return blocks, room // blocks - _RESERVED_BYTES - shared_bytes

    def reallocation(self, blocks: int) -> tuple[Stmt, Stmt]:
        """What the producer and the consumers start with."""
        start, most = self._registers(blocks)
        if most == start:
            return NOTHING, NOTHING
        # Loads by the engine have loads by threads to fall back on, which can use what consumers will not.
        idle = max(most - max(self.needed[0] + _AMPLE, start), 0) // 8 * 8
        kept = max(min(self.kept + idle * self.consumers // self.producers, _FOR_THREADS, start), self.kept)
        most -= idle * (kept > self.kept)
        return instructions.set_registers(kept, False), instructions.set_registers(most, True)
