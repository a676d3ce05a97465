"""The tables that Python writes for native code, and the record of one call."""

from __future__ import annotations

from enum import IntEnum

from tensorsched.runtime.native.words import Record, Words, c, replace

SIZES = 6  # The words that begin a launch: the grid's three, then the block's.
THREADS = SIZES  # In a report of a launch's shape: the product of the block's.
_MONOTONIC_CLOCK = 1


class Refusal(IntEnum):
    """What is wrong with an argument. `Call.subject` and `Call.value` say more."""

    RAISED = 1  # Python has already raised the error.
    DEVICE = 2
    DTYPE = 3
    RANK = 4
    EXTENT = 5  # (axis, extent)
    STRIDE = 6  # (axis, bytes)
    REPEATS = 7  # (axis): an output whose elements share memory.
    NO_DATA = 8
    ALIGNMENT = 9
    READ_ONLY = 10
    OVERLAP = 11  # (the other argument)
    DISAGREES = 12  # (value): a scalar that is also a size.


class Failure(IntEnum):
    """The negative statuses that services fail with. `Call.subject` and `Call.value` say more."""

    HOST_MEMORY = -1  # (bytes)
    DEVICE_MEMORY = -2  # (bytes, the driver's code)
    PYTHON = -3
    LAUNCH_SHAPE = -4  # (which of the sizes, or THREADS; its value)
    LAUNCH = -5  # (kernel number, the driver's code)


class Allowed(Record):
    """The values that an extent, a stride or a scalar may take."""

    least: int
    most: int
    slot: int  # Of its symbol, or -1.
    unit: int  # For a stride, the bytes that it counts in.


class Parameter(Record):
    is_array: int
    is_float: int
    allowed: Allowed  # For a scalar.
    dtype: int  # As DLPack packs it.
    other_dtype: int  # Accepted as well.
    numpy_kind: int
    item_bytes: int
    rank: int  # Negative for a pointer.
    shape: Allowed
    strides: Allowed  # Null if it must be compact.
    broadcast: int
    alignment: int
    written: int
    in_place: Words  # Ends with -1.


class Services(Record):
    allocate_scratch: int
    release_scratch: int
    parallel: int
    call_packed: int


class Site(Record):
    """A function's kernels on one device."""

    device_id: int
    status: Words  # What kernels have reported, where the host can read it.
    device_status: int  # The same word, as kernels address it.
    launch: int
    allocate_memory: int  # (call, bytes) -> address
    release_memory: int  # (call, address)
    realign: int  # (call, is_done), on CUDA


class Plan(Record):
    """All that is known of a function before it is called."""

    entry: int
    parameter_count: int
    parameters: Parameter
    slot_count: int
    device_type: int
    services: Services
    site: Site  # The one last used.
    steady: int  # Whether a call that was once quick can be expected to be quick again.
    quick_bytes: int  # The largest size of the arguments at which a call has been quick, or -1.


class View(Record):
    """An array argument, whatever library it came from."""

    source: int  # The Python object.
    data: int
    device_type: int
    device_id: int
    dtype: int
    rank: int
    shape: Words
    strides: Words  # Null if it is compact.
    stride_bytes: int  # The unit of `strides`.
    read_only: int
    compact: int
    begin: int  # The bytes that it spans.
    end: int


class Call(Record):
    """The context that generated code is given. It starts as `abi.Context` says."""

    status: int
    device_status: int
    allocate_scratch: int
    release_scratch: int
    parallel: int
    launch: int
    call_packed: int
    subject: int
    value: int
    caller: int  # The Python object.
    plan: Plan
    site: Site
    device_id: int
    stream: int
    position: int  # Of the argument being checked.
    slots: Words
    bound_by: Words  # For each slot, the position of the argument that filled it, or -1.
    views: View
    borrowed: Words  # Python objects to let go of after the call.
    borrowed_count: int
    is_misaligned: int  # Whether kernels must work on a copy of some array.


def is_misaligned(parameter: Parameter, view: View) -> bool:
    return view.data & parameter.alignment - 1 != 0


def fail(call: Call, failure: int, subject: int, value: int) -> int:
    """Report a failure, unless another thread of the call already has."""
    if replace(call.status, 0, failure):
        call.subject = subject
        call.value = value
    return 0


def nanoseconds() -> int:
    time = Words.allocate(2)
    c.clock_gettime(_MONOTONIC_CLOCK, time)
    return time[0] * 1_000_000_000 + time[1]
