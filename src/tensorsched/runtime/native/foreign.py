"""The structs of CPython, NumPy 2 and DLPack 1, as far as they are read."""

from __future__ import annotations

from tensorsched.runtime.native.words import Int32, Record, UInt8, UInt16, Words

NUMPY_WRITEABLE = 0x400
BIG_ENDIAN = ord(">")
CUDA_HOST, CUDA_MANAGED = 3, 13  # DLPack's names for CPU and GPU memory that CUDA has allocated.
DLPACK_READ_ONLY = 1


class Object(Record):
    references: int
    type: int


class Box(Object):
    """A float, whose content is its bits, or a `dlpack.Holder`, whose content is its one slot."""

    content: int


class NumPyDtype(Object):
    scalar_type: int
    kind: UInt8
    character: UInt8
    byte_order: UInt8
    number: Int32
    flags: int
    item_bytes: int


class NumPyArray(Object):
    data: int
    rank: Int32
    shape: Words
    strides: Words
    base: int
    dtype: NumPyDtype
    flags: Int32


class Tensor(Record):
    """DLTensor."""

    data: int
    device_type: Int32
    device_id: Int32
    rank: Int32
    dtype: UInt16  # The type code, and above it the bits.
    lanes: UInt16
    shape: Words
    strides: Words
    byte_offset: int


class Managed(Tensor):
    """DLManagedTensor."""

    manager: int
    deleter: int


class Versioned(Record):
    """DLManagedTensorVersioned, up to its DLTensor."""

    major: Int32
    minor: Int32
    manager: int
    deleter: int
    flags: int


class Exchange(Record):
    """DLPackExchangeAPI."""

    major: Int32
    minor: Int32
    previous: int
    allocator: int
    export_managed: int
    import_managed: int
    describe: int  # (object, DLTensor *) -> 0. It may be null.
    current_stream: int  # (device type, device id, stream *) -> 0
