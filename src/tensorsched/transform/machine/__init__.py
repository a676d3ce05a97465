"""The late passes, which take a lowered function to code that a printer can write out as it stands."""

from __future__ import annotations

from collections.abc import Callable

from tensorsched.target import Target
from tensorsched.tir.function import PrimFunc
from tensorsched.transform.machine.allocations import lower_allocations
from tensorsched.transform.machine.arguments import bind_arguments
from tensorsched.transform.machine.assertions import lower_assertions
from tensorsched.transform.machine.atomics import lower_atomics
from tensorsched.transform.machine.calls import lower_calls
from tensorsched.transform.machine.halves import lower_halves
from tensorsched.transform.machine.hoisting import hoist_indices
from tensorsched.transform.machine.kernel_memory import lower_kernel_memory
from tensorsched.transform.machine.kernels import outline_kernels
from tensorsched.transform.machine.lanes import split_lanes
from tensorsched.transform.machine.library import lower_maths
from tensorsched.transform.machine.naming import name_values
from tensorsched.transform.machine.numbers import lower_numbers
from tensorsched.transform.machine.odd_widths import cut_odd_widths
from tensorsched.transform.machine.packing import lower_packing
from tensorsched.transform.machine.remainders import conceal_remainders
from tensorsched.transform.machine.stages import outline_stages
from tensorsched.transform.machine.storage import lower_storage
from tensorsched.transform.machine.tasks import outline_tasks
from tensorsched.transform.machine.transposes import transpose_blocks
from tensorsched.transform.machine.unit import Function, Unit
from tensorsched.transform.machine.unrolling import limit_unrolling
from tensorsched.transform.machine.vector_memory import choose_vector_accesses
from tensorsched.transform.machine.widening import widen_indices

_CPU, _GPU = ("llvm", "c"), ("cuda", "opencl")
_C_FAMILY, _ALL = ("c", *_GPU), (*_CPU, *_GPU)

# Each pass, with the languages of the functions that it works on.
PASSES: tuple[tuple[Callable[[Function, Unit], Function], tuple[str, ...]], ...] = (
    (lower_calls, _CPU),
    (outline_kernels, _CPU),  # Early, because host and device are written in different languages.
    (lower_atomics, _ALL),  # While a float16 is not yet its bits.
    (lower_storage, _ALL),
    (lower_halves, _ALL),
    (lower_packing, _C_FAMILY),
    (split_lanes, _C_FAMILY),
    (lower_kernel_memory, _GPU),
    (transpose_blocks, ("llvm",)),
    (cut_odd_widths, ("llvm",)),
    (choose_vector_accesses, ("llvm",)),
    (lower_maths, _ALL),
    (lower_numbers, _ALL),  # The passes below must not add arithmetic that can wrap or trap.
    (lower_assertions, _ALL),
    (widen_indices, _CPU),
    (limit_unrolling, _ALL),
    (conceal_remainders, ("cuda",)),
    (outline_tasks, _CPU),  # After every proof, because a task no longer knows its loop's range.
    (outline_stages, _CPU),
    (lower_allocations, _CPU),  # Each function has its own share of the stack.
    (hoist_indices, _C_FAMILY),  # LLVM's text is not for reading, and LLVM hoists by itself.
    (name_values, _ALL),
)


def lower_to_machine(func: PrimFunc, target: Target, vector_bytes: Callable[[], int]) -> Unit:
    unit = Unit(str(func.attrs["global_symbol"]), target, vector_bytes)
    unit.arch = func.attrs.get("arch", unit.arch)
    unit.alignments.update(func.attrs.get("alignments", {}))
    bind_arguments(func, unit, "c" if target.kind.name == "c" else "llvm")
    for lower, languages in PASSES:
        # A function that a pass outlines joins in from the next pass on.
        for position, function in enumerate(unit.functions.copy()):
            if function.language in languages:
                unit.functions[position] = lower(function, unit)
    return unit
