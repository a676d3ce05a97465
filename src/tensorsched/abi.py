"""The contract between generated code and the runtime, as plain data.

A built function is `void entry(int64 *context, int64 *slots)`. The runtime checks the arguments against a
`Signature`, writes their addresses, sizes and values into `slots`, and calls it. Generated code links to
nothing of ours: it reaches the runtime through the function pointers in `context`.

Every value crosses as a 64-bit word: integers extended by their own sign, addresses as integers, and floats
of any width as the bits of a float64.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

CPU, CUDA, OPENCL = 1, 2, 4  # DLPack's device types


class Context(IntEnum):
    """The leading words of a call's context. Services take the context, then words, and return a word."""

    # Zero while all is well. Generated code stores n > 0 to fail with `Program.messages[n - 1]`, and a
    # service that fails stores a negative number. Nothing unwinds: once it is set, services do no more work
    # (`allocate` gives 0, `release` still releases) and the function runs to its end.
    STATUS = 0
    # The address of a word that kernels store n > 0 to in the same way. It is read at the next call or sync.
    DEVICE_STATUS = 1
    # (bytes, on_device) -> address aligned to 64 bytes, or 0. Tasks may call it, and `bytes` may be 0.
    ALLOCATE = 2
    # (address, on_device)
    RELEASE = 3
    # (task, words, count): runs `void task(context, words, begin, end)` over pieces of range(count).
    PARALLEL = 4
    # (kernel number, words): the grid's x, y, z, the block's x, y, z, then one word for each parameter.
    # An empty grid launches nothing.
    LAUNCH = 5
    # (call number, words) -> the function's integer result, or 0: see `PackedCall`.
    CALL_PACKED = 6


class Symbol(NamedTuple):
    """A number that is known only at the call. Its first use fills the slot, and later uses must agree."""

    name: str
    slot: int
    dtype: str  # The value must fit it.


class ArrayParameter(NamedTuple):
    """An array argument, whose first element's address goes to the slot numbered as its position."""

    name: str
    dtype: str  # A vector dtype such as int8x4 is passed as int8, with a last axis of 4.
    shape: tuple[int | Symbol, ...]
    strides: tuple[int | Symbol, ...] | None  # In elements. None is compact and row-major.
    written: bool
    alignment: int  # In bytes.
    # Positions of inputs that may be this very array. Any other overlap with a written array is refused.
    in_place: tuple[int, ...] = ()
    # An extent of 1 is accepted on any axis, binds no symbol, and has stride 0. `strides` are all symbols.
    broadcast: bool = False


class PointerParameter(ArrayParameter):
    """An array of any shape and strides, of which only the address is used. It may overlap any other."""


class ScalarParameter(NamedTuple):
    """A number, whose word goes to the slot numbered as its position. A `Symbol` may share that slot."""

    name: str
    dtype: str  # "handle" takes an address, a ctypes pointer or any array.


class Signature(NamedTuple):
    parameters: tuple[ArrayParameter | ScalarParameter, ...]
    slots: int  # The parameters' slots, then those of the other symbols.


class PackedArgument(NamedTuple):
    """A number (one word), a string (no word), or an array (its address, extents, then strides)."""

    dtype: str
    rank: int | None = None  # Set for an array.
    text: str | None = None  # Set for a string.


class PackedCall(NamedTuple):
    """A call to the Python function registered as `name`, with its arguments' words one after another."""

    name: str
    arguments: tuple[PackedArgument, ...]


TENSOR_MAP = "tensor_map"


class TensorMap(IntEnum):
    """The words that describe a strided tensor, and a box in it, to Hopper's copy engine."""

    IS_USED = 0  # If not, the rest may be invalid.
    ADDRESS = 1
    ELEMENT_BYTES = 2
    SWIZZLE_BYTES = 3  # 32, 64 or 128, or less for none.
    RANK = 4
    AXES = 5  # The extents, then the strides in bytes, then the box's extents: the contiguous axis first.


class Kernel(NamedTuple):
    symbol: str
    # Their dtypes: "handle", an integer type, "float32" or "float64". The word of a `TENSOR_MAP` is the
    # address of a `TensorMap`.
    parameters: tuple[str, ...]
    dynamic_shared_bytes: int


class HostCode(NamedTuple):
    language: str  # "llvm" (unoptimised IR) or "c"
    source: str
    symbol: str
    triple: str = ""  # Empty strings mean this machine.
    cpu: str = ""
    features: str = ""


class DeviceCode(NamedTuple):
    language: str  # "cuda" or "opencl"
    source: str
    kernels: tuple[Kernel, ...]
    arch: str = ""  # Such as "sm_90". Empty means this machine's GPU.


class Program(NamedTuple):
    """All that `build` makes of one function."""

    name: str
    device_type: int
    signature: Signature
    host: HostCode
    device: DeviceCode | None = None
    messages: tuple[str, ...] = ()
    packed_calls: tuple[PackedCall, ...] = ()
    refusal: str = ""  # If set, why every call must raise. The device code is shown but never compiled.
