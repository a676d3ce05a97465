"""Makes a built function a Python builtin, which runs no Python code unless something is unusual."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from tensorsched import abi
from tensorsched.error import ArgumentError, TVMError
from tensorsched.runtime import arguments, dlpack, llvm, messages, native, services
from tensorsched.runtime.accelerator import Kernels, Resident, open_gpu
from tensorsched.runtime.native import entry
from tensorsched.runtime.native.records import Call, Plan, Refusal, Site
from tensorsched.runtime.native.words import Words, words_of
from tensorsched.tir.dtype import DataType

_METH_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"built_function")
_new_builtin = dlpack.python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_int64, ctypes.py_object, ctypes.c_void_p
)
_HOST_SITE = Site.new(device_id=0, status=Words.allocate())
_NO_SITE = Site.new(device_id=-1)


@functools.cache
def _method_definition() -> Words:
    """The PyMethodDef that all built functions share."""
    (address,) = native.load(entry.enter, hot=True)
    definition = words_of([ctypes.addressof(_NAME), address, _METH_FASTCALL, 0])
    # A builtin reads its definition as it dies, which may be after this module has.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


def _is_steady(program: abi.Program) -> bool:
    """Whether the sizes of its arrays tell how long a call takes, and no call waits for Python."""
    scalars = [each for each in program.signature.parameters if isinstance(each, abi.ScalarParameter)]
    only_floats = all(DataType(scalar.dtype).is_float for scalar in scalars)
    return program.device_type == abi.CPU and only_floats and not program.packed_calls


class Caller(dlpack.Holder):
    """The `self` of a built function. It owns the code and the plan, and native code calls its methods."""

    def __init__(self, program: abi.Program, address: int, code: object, kernels: Kernels | None) -> None:
        self.program, self._code, self._kernels = program, code, kernels
        self._residents: dict[int, Resident] = {}
        self._content: Plan = Plan.new(
            entry=address,
            parameter_count=len(program.signature.parameters),
            parameters=arguments.parameter_table(program.signature),
            slot_count=program.signature.slots,
            device_type=program.device_type,
            services=services.SERVICES,
            site=_HOST_SITE if program.device_type == abi.CPU else _NO_SITE,
            steady=_is_steady(program),
            quick_bytes=-1,
        )

    def builtin(self) -> Callable[..., None]:
        with llvm.lock:
            return _new_builtin(_method_definition(), self, None)

    def adapt(self, position: int, argument: Any) -> dlpack.Loan:
        try:
            return arguments.adapt(self.program.signature.parameters[position], argument)
        except TVMError as error:
            raise ArgumentError(messages.about(self.program, position, str(error))) from None

    def prepare(self, device_id: int) -> Site:
        """Load the kernels on a device if need be, and raise what they reported in an earlier call."""
        assert self._kernels is not None
        gpu = open_gpu(self.program.device_type, device_id)
        if device_id not in self._residents:
            self._residents.setdefault(device_id, gpu.load(self._kernels))
        resident = self._residents[device_id]
        gpu.raise_reported(resident)
        self._content.site = resident.site
        return resident.site

    def refuse_count(self, count: int) -> NoReturn:
        raise ArgumentError(messages.wrong_count(self.program, count))

    def refuse(self, call: int, refusal: int) -> NoReturn:
        if refusal == Refusal.DEVICE and self.program.device_type != abi.CPU:
            open_gpu(self.program.device_type, 0)  # If there is no such device, that is the thing to say.
        raise ArgumentError(messages.refused(self.program, Call(call), Refusal(refusal)))

    def fail(self, call: int) -> NoReturn:
        raise services.RAISED.pop(call, None) or TVMError(messages.failed(self.program, Call(call)))
