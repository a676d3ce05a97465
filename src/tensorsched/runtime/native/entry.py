"""The native code of a call from Python: check the arguments against the function's `Plan`, then run it."""

from __future__ import annotations

from tensorsched.abi import CUDA
from tensorsched.runtime.native.describe import read_array, read_scalar
from tensorsched.runtime.native.foreign import Box, Object
from tensorsched.runtime.native.records import (
    Allowed,
    Call,
    Parameter,
    Plan,
    Refusal,
    Site,
    View,
    is_misaligned,
    nanoseconds,
)
from tensorsched.runtime.native.words import Words, c, invoke

_NONE = id(None)
# Handing over the GIL costs as much as a tiny kernel, and getting it back from a busy thread far more.
_QUICK_NANOSECONDS = 5_000


def enter(caller: Box, arguments: Words, count: int) -> int:
    """A METH_FASTCALL function, whose `self` is a `Caller`. It returns None, or null having raised."""
    plan = Plan(c.PyLong_AsLongLong(caller.content))
    if count != plan.parameter_count:
        return c.PyObject_CallMethod(caller, "refuse_count", "n", count)
    call = Call.allocate()
    call.caller = caller
    call.plan = plan
    call.device_id = -1
    call.stream = 0
    call.is_misaligned = False
    call.views = View.allocate(count)
    call.borrowed = Words.allocate(count)
    call.borrowed_count = 0
    call.slots = Words.allocate(plan.slot_count)
    call.bound_by = Words.allocate(plan.slot_count)
    for slot in range(plan.slot_count):
        call.slots[slot] = 1  # Right for a symbol that only axes of extent 1 mention.
        call.bound_by[slot] = -1
    refusal = check_arguments(call, arguments)
    result = 0
    if not refusal:
        result = run(call)
    elif refusal != Refusal.RAISED:
        result = c.PyObject_CallMethod(caller, "refuse", "nn", call, refusal)
    for index in range(call.borrowed_count):
        c.Py_DecRef(call.borrowed[index])
    return result


def check_arguments(call: Call, arguments: Words) -> int:
    plan = call.plan
    for position in range(plan.parameter_count):
        call.position = position
        parameter = plan.parameters.at(position)
        view = call.views.at(position)
        view.begin = 0
        view.end = 0
        if not parameter.is_array:
            if not read_scalar(call, parameter, Object(arguments[position])):
                return Refusal.RAISED
            if not accept(call, parameter.allowed, call.value, True):
                return Refusal.DISAGREES
        elif not read_array(call, parameter, Object(arguments[position]), view):
            return Refusal.RAISED
        else:
            refusal = check_array(call, parameter, view)
            if refusal:
                return refusal
            call.slots[position] = view.data
    return check_overlap(call)


def accept(call: Call, allowed: Allowed, value: int, known_to_fit: bool) -> bool:
    """Whether `value` is allowed. The first value that a symbol meets becomes the only one allowed."""
    call.value = value
    if not known_to_fit and (value < allowed.least or value > allowed.most):
        return False
    slot = allowed.slot
    if slot >= 0 and call.bound_by[slot] < 0:
        call.bound_by[slot] = call.position
        call.slots[slot] = value
    return slot < 0 or call.slots[slot] == value


def check_array(call: Call, parameter: Parameter, view: View) -> int:
    if call.device_id < 0:
        call.device_id = view.device_id
    if view.device_type != call.plan.device_type or view.device_id != call.device_id:
        return Refusal.DEVICE
    if view.dtype != parameter.dtype and view.dtype != parameter.other_dtype:
        return Refusal.DTYPE
    is_pointer = parameter.rank < 0
    if view.rank != parameter.rank and not is_pointer:
        return Refusal.RANK
    empty = False
    for axis in range(view.rank):
        extent = view.shape[axis]
        stretched = is_pointer or (parameter.broadcast and extent == 1)
        if not stretched and not accept(call, parameter.shape.at(axis), extent, False):
            call.subject = axis
            return Refusal.EXTENT
        if extent == 0:
            empty = True
    if parameter.written and view.read_only:
        return Refusal.READ_ONLY
    if empty:
        return 0
    if not view.data:
        return Refusal.NO_DATA
    if is_misaligned(parameter, view):
        if call.plan.device_type != CUDA or is_pointer or parameter.strides:
            return Refusal.ALIGNMENT
        call.is_misaligned = True
    return 0 if is_pointer else check_strides(call, parameter, view)


def check_strides(call: Call, parameter: Parameter, view: View) -> int:
    """Also finds the bytes that the array spans."""
    item_bytes = parameter.item_bytes
    view.begin = view.data
    view.end = view.data + item_bytes
    view.compact = True
    compact_stride = item_bytes
    axis = view.rank
    while axis > 0:
        axis -= 1
        call.subject = axis
        extent = view.shape[axis]
        stride = view.strides[axis] * view.stride_bytes if view.strides else compact_stride
        if extent == 1:
            stride = 0
        elif stride != compact_stride:
            view.compact = False
        if not parameter.strides:
            fits = view.compact
        elif extent == 1 and not parameter.broadcast:
            fits = True
        else:
            allowed = parameter.strides.at(axis)
            fits = stride % allowed.unit == 0 and accept(call, allowed, stride // allowed.unit, False)
        if not fits:
            call.value = stride
            return Refusal.STRIDE
        if parameter.written and stride == 0 and extent > 1:
            return Refusal.REPEATS
        view.begin += min(stride, 0) * (extent - 1)
        view.end += max(stride, 0) * (extent - 1)
        compact_stride *= extent
    return 0


def check_overlap(call: Call) -> int:
    plan = call.plan
    for position in range(plan.parameter_count):
        parameter = plan.parameters.at(position)
        output = call.views.at(position)
        for other in range(plan.parameter_count if parameter.written else 0):
            view = call.views.at(other)
            overlaps = other != position and view.begin < output.end and output.begin < view.end
            if overlaps and not works_in_place(parameter, other, output, view):
                call.position = position
                call.subject = other
                return Refusal.OVERLAP
    return 0


def works_in_place(parameter: Parameter, other: int, output: View, view: View) -> bool:
    index = 0
    while parameter.in_place[index] >= 0 and parameter.in_place[index] != other:
        index += 1
    if parameter.in_place[index] < 0 or view.begin != output.begin or view.end != output.end:
        return False
    return view.source == output.source or (view.compact != 0 and output.compact != 0)


def run(call: Call) -> int:
    plan = call.plan
    call.device_id = max(call.device_id, 0)
    site = plan.site
    if site.device_id != call.device_id or site.status[0]:
        address = c.PyObject_CallMethod(call.caller, "prepare", "n", call.device_id)
        if not address:
            return 0
        site = Site(c.PyLong_AsLongLong(address))
        c.Py_DecRef(address)
    call.site = site
    call.status = 0
    call.device_status = site.device_status
    call.launch = site.launch
    call.allocate_scratch = plan.services.allocate_scratch
    call.release_scratch = plan.services.release_scratch
    call.parallel = plan.services.parallel
    call.call_packed = plan.services.call_packed
    size = 0
    for position in range(plan.parameter_count):
        view = call.views.at(position)
        size += view.end - view.begin
    if call.is_misaligned:
        invoke(site.realign, call, False)
    if size <= plan.quick_bytes:
        invoke(plan.entry, call, call.slots)
    else:
        thread = c.PyEval_SaveThread()
        start = nanoseconds() if plan.steady else 0
        invoke(plan.entry, call, call.slots)
        if plan.steady and not call.status and nanoseconds() - start < _QUICK_NANOSECONDS:
            plan.quick_bytes = size
        c.PyEval_RestoreThread(thread)
    if call.is_misaligned:
        invoke(site.realign, call, True)
    if call.status:
        return c.PyObject_CallMethod(call.caller, "fail", "n", call)
    c.Py_IncRef(_NONE)
    return _NONE
