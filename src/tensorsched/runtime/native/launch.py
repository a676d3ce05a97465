"""The native services of a CUDA function: launches and device scratch, on the call's stream."""

from __future__ import annotations

from tensorsched.abi import TensorMap
from tensorsched.runtime.native.records import SIZES, THREADS, Call, Failure, Site, fail, is_misaligned
from tensorsched.runtime.native.words import Record, Words, c, int32, narrow_float

DRIVER_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernel"),
    *("cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemcpyDtoDAsync_v2", "cuTensorMapEncodeTiled"),
)
_MAP_WORDS, _MAP_ALIGNMENT = 16, 64
_PROMOTE_128_BYTES = 2  # What a miss in the L2 cache fetches.


class CudaKernel(Record):
    function: int
    shared_bytes: int
    max_threads: int
    parameter_count: int
    is_float32: Words
    is_tensor_map: Words


class CudaSite(Site):
    context: int
    memory_pool: int
    kernels: CudaKernel
    limits: Words  # The largest of each size.


def switch_to(context: int) -> int:
    """Make a CUDA context current on this thread, and give the one that was."""
    current = Words.allocate()
    current[0] = 0
    c.cuCtxGetCurrent(current)
    if current[0] != context:
        c.cuCtxSetCurrent(context)
    return current[0]


def encode_tensor_map(encoded: Words, words: Words) -> int:
    rank = words[TensorMap.RANK]
    size = words[TensorMap.ELEMENT_BYTES]
    swizzle = words[TensorMap.SWIZZLE_BYTES]
    extents = words.at(TensorMap.AXES)
    box = Words.allocate(rank)  # The driver reads these two in halves of words.
    steps = Words.allocate(rank)
    for axis in range(rank):
        extent = extents[2 * rank + axis]
        box[axis >> 1] = box[axis >> 1] | extent << 32 if axis & 1 else extent
        steps[axis] = 1 << 32 | 1
    kind = 4 if size == 8 else size >> 1  # The driver's numbers for unsigned integers, and for swizzles.
    mode = 3 if swizzle == 128 else swizzle >> 5
    address = words[TensorMap.ADDRESS]
    strides = extents.at(rank + 1)
    return c.cuTensorMapEncodeTiled(
        encoded, kind, rank, address, extents, strides, box, steps, 0, mode, _PROMOTE_128_BYTES, 0
    )


def launch(call: Call, number: int, words: Words) -> int:
    site = CudaSite(call.site)
    for axis in range(SIZES):
        if call.status or words[axis] <= 0:
            return 0
    for axis in range(SIZES):
        if words[axis] > site.limits[axis]:
            return fail(call, Failure.LAUNCH_SHAPE, axis, words[axis])
    kernel = site.kernels.at(number)
    threads = words[3] * words[4] * words[5]
    if threads > kernel.max_threads:
        return fail(call, Failure.LAUNCH_SHAPE, THREADS, threads)
    values = Words.allocate(kernel.parameter_count)
    pointers = Words.allocate(kernel.parameter_count)
    maps = Words.allocate((kernel.parameter_count + 1) * _MAP_WORDS)
    maps = Words(maps + _MAP_ALIGNMENT - 1 & -_MAP_ALIGNMENT)
    previous = switch_to(site.context)
    for index in range(kernel.parameter_count):
        # The driver reads as many bytes as the parameter has, which are the word's low ones.
        word = words[SIZES + index]
        values[index] = narrow_float(word) if kernel.is_float32[index] else word
        pointers[index] = values.at(index)
        if kernel.is_tensor_map[index]:
            pointers[index] = maps.at(index * _MAP_WORDS)
            if Words(word)[TensorMap.IS_USED]:
                code = int32(encode_tensor_map(Words(pointers[index]), Words(word)))
                if code:
                    switch_to(previous)
                    return fail(call, Failure.LAUNCH, number, code)
    code = c.cuLaunchKernel(
        kernel.function,
        words[0],
        words[1],
        words[2],
        words[3],
        words[4],
        words[5],
        kernel.shared_bytes,
        call.stream,
        pointers,
        0,
    )
    switch_to(previous)
    return fail(call, Failure.LAUNCH, number, int32(code)) if int32(code) else 0


def allocate_memory(call: Call, size: int) -> int:
    site = CudaSite(call.site)
    address = Words.allocate()
    previous = switch_to(site.context)
    code = int32(c.cuMemAllocFromPoolAsync(address, size, site.memory_pool, call.stream))
    switch_to(previous)
    return fail(call, Failure.DEVICE_MEMORY, size, code) if code else address[0]


def release_memory(call: Call, address: int) -> None:
    previous = switch_to(CudaSite(call.site).context)
    c.cuMemFreeAsync(address, call.stream)
    switch_to(previous)


def realign(call: Call, is_done: int) -> None:
    """Put aligned copies in the place of arrays that start too far into a word, and afterwards undo that."""
    previous = switch_to(CudaSite(call.site).context)
    for position in range(call.plan.parameter_count):
        parameter = call.plan.parameters.at(position)
        view = call.views.at(position)
        size = view.end - view.begin
        if size and is_misaligned(parameter, view):
            if not is_done:
                call.slots[position] = allocate_memory(call, size)
            copy = call.slots[position]
            if copy and not is_done:
                c.cuMemcpyDtoDAsync_v2(copy, view.data, size, call.stream)
            if copy and is_done:
                if parameter.written:
                    c.cuMemcpyDtoDAsync_v2(view.data, copy, size, call.stream)
                release_memory(call, copy)
    switch_to(previous)
