"""Words for what native code reports."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsched import abi
from tensorsched.runtime import dlpack
from tensorsched.runtime.accelerator import PLATFORMS
from tensorsched.runtime.arguments import passed_shape, symbols_of
from tensorsched.runtime.devices import Device
from tensorsched.runtime.native.records import THREADS, Call, Failure, Refusal
from tensorsched.tir.dtype import DataType

_LAUNCH_SIZES = [f"{index}.{axis}" for index in ("blockIdx", "threadIdx") for axis in "xyz"]


def about(program: abi.Program, position: int, complaint: str) -> str:
    name = program.signature.parameters[position].name
    return f"Argument {position + 1} of {program.name}, {name}, {complaint}"


def wrong_count(program: abi.Program, count: int) -> str:
    names = [parameter.name for parameter in program.signature.parameters]
    takes = f"{len(names)} argument{'' if len(names) == 1 else 's'} ({', '.join(names)})"
    return f"{program.name} takes {takes}, but was given {count}."


def sizes_text(sizes: Sequence[int | abi.Symbol]) -> str:
    texts = [size.name if isinstance(size, abi.Symbol) else str(size) for size in sizes]
    return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"


def _bound(program: abi.Program, call: Call, slot: int, name: str) -> str:
    source = program.signature.parameters[call.bound_by[slot]].name
    return f"{name} = {call.slots[slot]} from {source}"


def _why_not(program: abi.Program, call: Call, size: int | abi.Symbol) -> str:
    if not isinstance(size, abi.Symbol):
        return ""
    if call.bound_by[size.slot] < 0:
        return f", where {size.name} fits {size.dtype}"
    return f", where {_bound(program, call, size.slot, size.name)}"


def refused(program: abi.Program, call: Call, refusal: Refusal) -> str:
    parameter = program.signature.parameters[call.position]
    if isinstance(parameter, abi.ScalarParameter):
        complaint = f"is {call.value}, but {_bound(program, call, call.position, parameter.name)}."
    else:
        complaint = _array_complaint(program, parameter, call, refusal)
    return about(program, call.position, complaint)


def _array_complaint(program: abi.Program, array: abi.ArrayParameter, call: Call, refusal: Refusal) -> str:
    view, axis = call.views.at(call.position), call.subject
    shape, expected = view.shape.read(view.rank), passed_shape(array)
    match refusal:
        case Refusal.DEVICE:
            given = Device(view.device_type, view.device_id)
            if given.device_type == program.device_type:
                first = Device(program.device_type, call.device_id)
                return f"must be on {first} like the arrays before it, but is on {given}."
            wanted = Device(program.device_type)
            return (
                f"must be on {wanted}, but is on {given}. Copy it there, as ts.nd.array(x, ts.{wanted}) does."
            )
        case Refusal.DTYPE:
            return f"must have dtype {array.dtype}, but has {dlpack.dtype_name(view.dtype)}."
        case Refusal.RANK:
            return f"must have rank {len(expected)}, shape {sizes_text(expected)}, but has shape {shape}."
        case Refusal.EXTENT:
            condition = _why_not(program, call, expected[axis])
            return f"must have shape {sizes_text(expected)}{condition}, but has shape {shape}."
        case Refusal.STRIDE:
            found = f"its stride on axis {axis} is {call.value / DataType(array.dtype).scalar.bytes:.15g}"
            if not array.strides or axis == len(array.shape):
                return (
                    f"must be contiguous and row-major, but with shape {shape} {found}. Pass a contiguous "
                    "copy, or declare its strides with decl_buffer."
                )
            condition = _why_not(program, call, array.strides[axis])
            return f"must have strides {sizes_text(array.strides)}{condition}, but {found}."
        case Refusal.REPEATS:
            return f"is written, but its elements along axis {axis} share memory (the stride is 0)."
        case Refusal.NO_DATA:
            return "has no memory behind it."
        case Refusal.ALIGNMENT:
            past = view.data % array.alignment
            return f"must be aligned to {array.alignment} bytes, but starts {past} past that. Pass a copy."
        case Refusal.READ_ONLY:
            return "is written, but the array is read-only."
    other = program.signature.parameters[call.subject].name
    return f"is written, but overlaps {other} in memory. Pass a copy of one of them."


def failed(program: abi.Program, call: Call) -> str:
    """Why a call ended with a status."""
    subject, value = call.subject, call.value
    place = Device(program.device_type, call.device_id)
    explain = (
        PLATFORMS[abi.CUDA].module.explain if call.status < 0 and value and place[0] == abi.CUDA else str
    )
    match call.status:
        case Failure.HOST_MEMORY:
            message = f"{program.name} cannot allocate {subject} bytes of scratch memory."
        case Failure.DEVICE_MEMORY:
            reason = f": {explain(value)}" if value else ""
            message = f"{program.name} cannot allocate {subject} bytes of scratch memory on {place}{reason}."
        case Failure.LAUNCH_SHAPE if subject == THREADS:
            message = (
                f"{program.name} cannot launch a kernel: a block has {value} threads, more than {place} "
                "allows for it. Bind smaller extents to threadIdx."
            )
        case Failure.LAUNCH_SHAPE:
            message = (
                f"{program.name} cannot launch a kernel: {_LAUNCH_SIZES[subject]} has extent {value}, more "
                f"than {place} allows. Split that axis, or bind it to blockIdx.x."
            )
        case Failure.LAUNCH:
            assert program.device is not None
            kernel = program.device.kernels[subject].symbol
            message = f"{program.name} cannot launch the kernel {kernel}: {explain(value)}."
        case status:
            message = program.messages[status - 1]
    return message + _symbol_values(program.signature, call)


def _symbol_values(signature: abi.Signature, call: Call) -> str:
    names = {
        slot: parameter.name
        for slot, parameter in enumerate(signature.parameters)
        if isinstance(parameter, abi.ScalarParameter) and DataType(parameter.dtype).is_integer
    }
    names.update({symbol.slot: symbol.name for symbol in symbols_of(signature)})
    values = ", ".join(f"{name}={call.slots[slot]}" for slot, name in sorted(names.items()))
    return f" ({values})" if values else ""
