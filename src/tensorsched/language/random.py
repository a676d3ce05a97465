"""Random numbers from Philox 4x32, the counter-based generator of Salmon and others (2011).

The same seed and offsets give the same numbers as in Triton, on every target.
"""

from __future__ import annotations

import math
from typing import Any

from tensorsched.language.arithmetic import cast, umulhi, where
from tensorsched.language.core import builtin, described, to_tensor
from tensorsched.language.dtypes import float32, get_int_dtype, uint32, uint64
from tensorsched.language.math import cos, log, maximum, sin, sqrt

ROUNDS = 10
# By the width of the counters: what the keys grow by, and the multipliers.
_KEY_STEPS = {32: (0x9E3779B9, 0xBB67AE85), 64: (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)}
_MULTIPLIERS = {32: (0xD2511F53, 0xCD9E8D57), 64: (0xD2E7470EE14C6C93, 0xCA5A826395121157)}


def _product(x: Any, factor: int) -> tuple[Any, Any]:
    """Its upper and lower half, from one multiplication if they fit in 64 bits."""
    if x.dtype.primitive_bitwidth == 64:
        return umulhi(x, factor), x * factor
    whole = cast(x, uint64) * factor
    return cast(whole >> 32, uint32), cast(whole, uint32)


@builtin
def philox_impl(c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: int = ROUNDS) -> Any:
    bits = c0.dtype.primitive_bitwidth
    (first, second), steps = _MULTIPLIERS[bits], _KEY_STEPS[bits]
    for _ in range(n_rounds):
        (high_0, low_0), (high_2, low_2) = _product(c0, first), _product(c2, second)
        c0, c1, c2, c3 = high_2 ^ c1 ^ k0, low_2, high_0 ^ c3 ^ k1, low_0
        k0, k1 = k0 + steps[0], k1 + steps[1]
    return c0, c1, c2, c3


@builtin
def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = ROUNDS) -> Any:
    if not to_tensor(seed).dtype.is_int():
        raise TypeError(f"A seed is an integer, but this is {described(seed)}.")
    word, seed = uint64 if to_tensor(c0).dtype.primitive_bitwidth == 64 else uint32, cast(seed, uint64)
    keys = cast(seed, word), cast(seed >> 32 if word is uint32 else 0, word)
    return philox_impl(*(cast(each, word) for each in (c0, c1, c2, c3)), *keys, n_rounds)


@builtin
def randint4x(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    offset = to_tensor(offset)
    low = cast(offset, uint32)
    high = offset >> 32 if offset.dtype.primitive_bitwidth == 64 else low * 0
    return philox(seed, low, high, low * 0, low * 0, n_rounds)


@builtin
def randint(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    return randint4x(seed, offset, n_rounds)[0]


@builtin
def uint_to_uniform_float(x: Any) -> Any:
    """Random bits as a float32 from 0 up to, but never, 1."""
    bits = x.dtype.primitive_bitwidth
    signed = cast(x, get_int_dtype(bits, True))
    return cast(where(signed < 0, ~signed, signed), float32) * (2.0 ** (1 - bits) * (1 - 2.0**-24))


@builtin
def rand(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@builtin
def rand4x(seed: Any, offsets: Any, n_rounds: int = ROUNDS) -> Any:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


@builtin
def pair_uniform_to_normal(u1: Any, u2: Any) -> Any:
    """The transform of Box and Muller."""
    radius, angle = sqrt(-2.0 * log(maximum(u1, 1e-7))), math.tau * u2
    return radius * cos(angle), radius * sin(angle)


@builtin
def randn4x(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    uniform = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:])


@builtin
def randn(seed: Any, offset: Any, n_rounds: int = ROUNDS) -> Any:
    return randn4x(seed, offset, n_rounds)[0]
