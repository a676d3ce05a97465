"""From a lowered function to source code. The late passes decide everything, and the printers write it."""

from __future__ import annotations

from tensorsched import abi
from tensorsched.codegen.c_family import print_c
from tensorsched.codegen.llvm import print_llvm
from tensorsched.codegen.names import identifier
from tensorsched.error import TVMError
from tensorsched.runtime.processor import find_processor, vector_registers
from tensorsched.target import BACK_ENDS, Target
from tensorsched.tir.assembly import TensorMap
from tensorsched.tir.expr import Var
from tensorsched.tir.function import PrimFunc
from tensorsched.transform.machine import lower_to_machine
from tensorsched.transform.machine.unit import Function, Role, Unit


def _processor_names(target: Target) -> tuple[str, ...]:
    host = target.host if target.is_gpu else target
    return ("", "", "") if host is None else host.processor_names


def _host_code(functions: list[Function], unit: Unit) -> abi.HostCode:
    entry = functions[0]
    source = (print_c if entry.language == "c" else print_llvm)(functions, unit)
    return abi.HostCode(entry.language, source, identifier(entry.name), *_processor_names(unit.target))


def _passed_as(parameter: Var) -> str:
    return abi.TENSOR_MAP if type(parameter) is TensorMap else str(parameter.dtype)


def _device_code(kernels: list[Function], unit: Unit) -> abi.DeviceCode | None:
    if not unit.target.is_gpu:
        return None
    described = tuple(
        abi.Kernel(identifier(each.name), tuple(map(_passed_as, each.parameters)), each.dynamic_shared_bytes)
        for each in kernels
    )
    source = print_c(kernels, unit) if kernels else ""
    return abi.DeviceCode(unit.target.kind.name, source, described, unit.arch)


def _signature(unit: Unit) -> abi.Signature:
    """The signature, with the alignment that wide accesses have come to rely on."""
    parameters = list(unit.signature.parameters)
    for data, position in unit.arrays.items():
        array = parameters[position]
        if isinstance(array, abi.ArrayParameter):
            parameters[position] = array._replace(
                alignment=max(array.alignment, unit.alignments.get(data, 0))
            )
    return unit.signature._replace(parameters=tuple(parameters))


def generate(func: PrimFunc, target: Target) -> abi.Program:
    """The source of a lowered function for `target`, with all that the runtime needs in order to call it."""
    if target.kind.name not in BACK_ENDS:
        raise TVMError(f"There is no back end for {target.kind}. Build for one of: {', '.join(BACK_ENDS)}.")
    unit = lower_to_machine(
        func, target, lambda: vector_registers(find_processor(*_processor_names(target)))[0]
    )
    host = [function for function in unit.functions if function.role is not Role.KERNEL]
    kernels = [function for function in unit.functions if function.role is Role.KERNEL]
    return abi.Program(
        unit.name,
        target.kind.device_type,
        _signature(unit),
        _host_code(host, unit),
        _device_code(kernels, unit),
        tuple(unit.messages),
        tuple(unit.packed_calls),
        str(func.attrs.get("refusal") or ""),
    )
