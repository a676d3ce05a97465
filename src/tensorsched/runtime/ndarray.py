"""Arrays on any device. Users know this module as `ts.nd`."""

from __future__ import annotations

__lazy_modules__ = ["ml_dtypes"]  # It takes longer to load than most programs take to build.

import ctypes
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensorsched import abi, limits
from tensorsched.error import TVMError
from tensorsched.runtime import devices, dlpack
from tensorsched.runtime.devices import Device, cl, context, cpu, cuda, device, gpu, opencl
from tensorsched.runtime.native import foreign
from tensorsched.runtime.native.foreign import Tensor
from tensorsched.runtime.native.words import words_of
from tensorsched.tir.dtype import NOT_IN_NUMPY, DataType

__all__ = ["Device", "NDArray", "array", "empty", "from_dlpack"]
__all__ += ["cl", "context", "cpu", "cuda", "device", "gpu", "opencl"]

_ALIGNMENT = 256  # As on a GPU.
_HOST = cpu()


def numpy_dtype(dtype: DataType) -> np.dtype[Any]:
    """How NumPy holds one lane of `dtype`."""
    return np.dtype(f"uint{dtype.bits}" if dtype.scalar in (*NOT_IN_NUMPY, "handle") else str(dtype.scalar))


def as_bits(array: Any) -> Any:
    """An array of one of ml_dtypes' floats as integers, which NumPy can share. Anything else stays itself."""
    is_foreign = isinstance(array, np.ndarray) and array.dtype.name in NOT_IN_NUMPY
    return array.view(f"u{array.itemsize}") if is_foreign else array


def _compact_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class NDArray(dlpack.Holder):
    """An array on a device. Make one with `array`, `empty` or `from_dlpack`."""

    __slots__ = (
        *("__weakref__", "_owner", "_read_only", "_shape", "_strides"),
        *("address", "device", "dtype", "shape"),
    )

    def __init__(
        self,
        address: int,
        shape: Sequence[int],
        dtype: DataType,
        device: Device,
        owner: object,
        strides: Sequence[int] | None = None,
        read_only: bool = False,
    ) -> None:
        """View the memory at `address`, which `owner` keeps alive. Strides count whole elements."""
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.address, self._owner, self._read_only = address, owner, read_only
        # Everything outside this class sees the lanes of a vector dtype as a last axis.
        self._shape = self.shape
        self._strides = [step * dtype.lanes for step in strides or _compact_strides(shape)]
        if dtype.lanes > 1:
            self._shape, self._strides = (*self.shape, dtype.lanes), [*self._strides, 1]
        tensor = Tensor.new(
            data=address,
            device_type=device.device_type,
            device_id=device.device_id,
            rank=len(self._shape),
            dtype=dlpack.pack_dtype(dtype),
            lanes=1,
            shape=words_of(self._shape),
            strides=words_of(self._strides),
        )
        self._content: dlpack.Loan = (tensor, read_only, 0, None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple(step // self.dtype.lanes for step in self._strides[: self.ndim])

    @property
    def ctx(self) -> Device:
        return self.device

    def same_as(self, other: object) -> bool:
        return self is other

    @property
    def span(self) -> tuple[int, int]:
        """The address of the lowest element, and the bytes from there to the end of the highest."""
        if 0 in self._shape:
            return self.address, 0
        item = self.dtype.scalar.bytes
        reaches = [
            step * (extent - 1) * item for step, extent in zip(self._strides, self._shape, strict=True)
        ]
        return self.address + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + item

    def _elements_in(self, span: Any) -> np.ndarray:
        """This array's elements, given the bytes of its span."""
        strides = [step * self.dtype.scalar.bytes for step in self._strides] if len(span) else None
        return np.ndarray(self._shape, numpy_dtype(self.dtype), span, self.address - self.span[0], strides)

    def bytes(self) -> np.ndarray:
        """Those of its span: a view of them on the CPU, and else a copy."""
        start, size = self.span
        if self.device.device_type == abi.CPU and size:
            memory = (ctypes.c_uint8 * size).from_address(start)
            vars(memory)["owner"] = self
            view = np.asarray(memory)
            view.flags.writeable = not self._read_only
            return view
        copy = np.empty(size, np.uint8)
        self.device.sync()
        if size:
            self.device.open().download(start, copy)
        return copy

    def _on_host(self) -> np.ndarray:
        """A view of a CPU array, or a copy of any other."""
        return self._elements_in(self.bytes())

    def numpy(self) -> np.ndarray:
        """A copy as a NumPy array. bfloat16 and float8 come as their bits, and lanes as a last axis."""
        return np.array(self._on_host(), order="C", copy=self.device.device_type == abi.CPU or None)

    asnumpy = numpy

    def copyfrom(self, source_array: Any) -> NDArray:
        """Fill this array from another of the same shape, converting its dtype."""
        values = _as_stored(source_array, self.dtype)
        if values.shape != self._shape:
            raise TVMError(f"Cannot copy an array of shape {values.shape} into one of shape {self._shape}.")
        if self._read_only:
            raise TVMError("Cannot copy into this array: it is a view of a read-only one.")
        start, size = self.span
        if self.device.device_type == abi.CPU:
            self._on_host()[...] = values
        elif size:
            gpu, span = self.device.open(), np.empty(size, np.uint8)
            gpu.wait()
            if size != values.nbytes:  # What lies between the elements must stay.
                gpu.download(start, span)
            self._elements_in(span)[...] = values
            gpu.upload(start, span)
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        """Copy into an array, or into a new one on a device, and return that."""
        if isinstance(target, Device):
            target = empty(self.shape, self.dtype, target)
        if not isinstance(target, NDArray):
            raise TVMError(f"copyto takes an NDArray or a device, not {type(target).__name__}.")
        return target.copyfrom(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False and self.device.device_type != abi.CPU:
            raise ValueError(f"An array on {self.device} cannot become a NumPy array without a copy.")
        return np.array(self._on_host(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, self.device.device_id

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.device and copy is False:
            raise BufferError(f"An array on {self.device} cannot move to another device without a copy.")
        place = Device(*dl_device) if dl_device else self.device
        if place.device_type == abi.OPENCL:
            raise BufferError("An OpenCL array cannot be shared through DLPack. Copy it with numpy().")
        shared = self.copyto(place) if copy or place != self.device else self
        if place.device_type == abi.CUDA and stream not in (None, -1, 1):  # Ours is the default stream.
            place.sync()
        return dlpack.lend(shared, Tensor(shared._content[0]), shared._read_only, max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        return empty, (self.shape, str(self.dtype), self.device), self.numpy()

    __setstate__ = copyfrom

    def __repr__(self) -> str:
        return f"<NDArray shape={self.shape}, {self.dtype}, {self.device}>\n{self.numpy()!r}"

    def __str__(self) -> str:
        return str(self.numpy())


def _as_stored(source: Any, dtype: DataType) -> np.ndarray:
    """The values of `source`, as NumPy holds `dtype`."""
    values = np.asarray(source)
    given = source.dtype.scalar if isinstance(source, NDArray) else values.dtype.name
    if given in NOT_IN_NUMPY or dtype.scalar in NOT_IN_NUMPY:
        if given in NOT_IN_NUMPY:
            values = values.view(getattr(ml_dtypes, given))
        if dtype.scalar in NOT_IN_NUMPY and values.dtype != numpy_dtype(dtype):
            values = values if given == dtype.scalar else values.astype(np.float32)
            return as_bits(values.astype(getattr(ml_dtypes, dtype.scalar)))
    return values.astype(numpy_dtype(dtype), copy=False)


def empty(shape: Any, dtype: Any = "float32", device: Device = _HOST, ctx: Device | None = None) -> NDArray:
    """An array whose elements are not set. `ctx` is the older name of `device`."""
    place, element = devices.device(ctx or device), DataType(dtype)
    try:
        extents = [operator.index(extent) for extent in (shape if isinstance(shape, Iterable) else [shape])]
    except (TypeError, TVMError):
        raise TVMError(f"The shape of an array is made of whole numbers, but this is {shape!r}.") from None
    if min(extents, default=0) < 0 or len(extents) > limits.MAX_RANK:
        raise TVMError(f"An array has up to {limits.MAX_RANK} axes, none negative, but the shape is {shape}.")
    size = math.prod(extents) * element.bytes
    refusal = f"Cannot allocate {size} bytes on {place} for a {element} array of shape {tuple(extents)}."
    if math.prod(filter(None, extents)) > limits.MAX_ELEMENTS:
        raise TVMError(refusal)
    if place.device_type != abi.CPU:
        address, owner = place.open().allocate(max(size, 1))
        return NDArray(address, extents, element, place, owner)
    try:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise TVMError(refusal) from None
    return NDArray(memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, extents, element, place, memory)


def array(arr: Any, device: Device = _HOST, ctx: Device | None = None) -> NDArray:
    """A copy of `arr` on a device. `ctx` is the older name of `device`."""
    source = arr if isinstance(arr, NDArray) else np.asarray(arr)
    return empty(source.shape, source.dtype, ctx or device).copyfrom(source)


def from_dlpack(dltensor: Any) -> NDArray:
    """A view, not a copy, of any DLPack array or capsule."""
    if isinstance(dltensor, NDArray):
        return dltensor
    if not dlpack.is_array(dltensor) and not dlpack.is_capsule(dltensor):
        raise TVMError(f"from_dlpack takes an array that has __dlpack__, not {type(dltensor).__name__}.")
    shared = as_bits(dltensor)
    taken = dlpack.Taken(shared)
    tensor = taken.tensor
    dtype = DataType(
        dlpack.dtype_name(tensor.dtype | tensor.lanes << 16) if shared is dltensor else dltensor.dtype
    )
    kind = {foreign.CUDA_HOST: abi.CPU, foreign.CUDA_MANAGED: abi.CUDA}.get(tensor.device_type)
    place = Device(kind or tensor.device_type, tensor.device_id)
    if place.device_type not in (abi.CPU, abi.CUDA):
        raise TVMError(f"DLPack arrays must be on the CPU or a CUDA device, but this one is on {place}.")
    shape = tensor.shape.read(tensor.rank)
    strides = tensor.strides.read(tensor.rank) if tensor.strides else None
    address = tensor.data + tensor.byte_offset
    return NDArray(address, shape, dtype, place, taken, strides, bool(taken.read_only))
