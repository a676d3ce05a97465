"""What one access of a warp costs, in shared memory's banks or in the sectors of global memory."""

from __future__ import annotations

import functools
from collections import Counter

LINE, SECTOR, WARP = 128, 32, 32
WIDEST_LOAD = 16  # Bytes.
SWIZZLE_PATTERN = 1024  # The bytes of shared memory after which the swizzle of tensor cores repeats.


@functools.lru_cache(maxsize=4096)
def warp_cost(steps: tuple[tuple[int, int], ...], size: int, is_shared: bool) -> tuple[float, int]:
    """The wavefronts and sectors of an access of `size` bytes. Each pair is a count of lanes and a step."""
    addresses = [0]
    for count, step in steps:
        if len(addresses) < WARP:
            addresses = [each + lane * step for lane in range(min(count, WARP)) for each in addresses][:WARP]
    if is_shared:
        words = {(address + byte) // 4 for address in addresses for byte in range(0, size, 4)}
        return max(*Counter(word % WARP for word in words).values(), size / 8), 0
    lines, sectors = ({each // unit for each in addresses} for unit in (LINE, SECTOR))
    return max(len(lines), size / 8), len(sectors)
