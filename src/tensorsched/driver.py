"""`lower` and `build`: the whole way from a schedule to a function that can be called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched import codegen
from tensorsched.error import TVMError, user_facing
from tensorsched.runtime import Module
from tensorsched.runtime.devices import cuda
from tensorsched.runtime.function import Origin
from tensorsched.runtime.nvrtc import resolved_arch
from tensorsched.runtime.processor import find_processor, vector_registers
from tensorsched.target import BACK_ENDS, Target, capability_of
from tensorsched.te.lowering import lower_schedule
from tensorsched.te.schedule import Schedule
from tensorsched.te.tensor import Tensor
from tensorsched.tir.blocks import has_programs
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.transform.context import PassContext
from tensorsched.transform.handwritten import adopt
from tensorsched.transform.pipeline import lower_module, prepare_module
from tensorsched.transform.programs import Vectors, lower_programs
from tensorsched.transform.tensor_cores import Chip

_MULTIPROCESSORS_WITHOUT_GPU = 132


def _entry(func: PrimFunc, name: str) -> PrimFunc:
    defaults = {"global_symbol": name, "tir.noalias": PassContext.current().config.get("tir.noalias", True)}
    return func.with_attr({**defaults, **func.attrs, "is_lowered": True})


def _functions(
    source: Any, args: Any, name: str, binds: Mapping[Tensor, Buffer] | None
) -> dict[str, PrimFunc]:
    if isinstance(source, Schedule):
        if not isinstance(args, Sequence) or isinstance(args, str):
            raise TVMError(
                "A schedule needs `args`: the list of its input and output tensors, such as [A, B, C]."
            )
        return {name: _entry(lower_schedule(source, args, binds or {}), name)}
    if not isinstance(source, PrimFunc | IRModule):
        raise TVMError(
            f"Expected a schedule, a PrimFunc or an IRModule, but got {type(source).__name__}. "
            "te.create_schedule(C.op) makes the plain schedule of a tensor C."
        )
    functions = source.functions if isinstance(source, IRModule) else {name: source}
    return {
        key: func if func.attrs.get("is_lowered") else _entry(func.with_body(adopt(func.body)), key)
        for key, func in functions.items()
    }


def chip_of(target: Target) -> Chip:
    """The NVIDIA GPU that a target stands for."""
    count = cuda().multi_processor_count if cuda().exist else _MULTIPROCESSORS_WITHOUT_GPU
    return Chip(capability_of(resolved_arch(target.arch)), count)


def without_tiles(func: PrimFunc, target: Target) -> PrimFunc:
    """`func` with its block statements lowered for `target`."""
    if not has_programs(func.body):
        return func
    if target.is_gpu:
        return lower_programs(func, target, chip_of(target) if target.kind.name == "cuda" else None)
    return lower_programs(func, target, Vectors(*vector_registers(find_processor(*target.processor_names))))


def _to_report(written: PrimFunc | None, lowered: PrimFunc) -> PrimFunc:
    """The written loops are small and have the user's names, but a context's passes may have changed them."""
    if written is None or (PassContext.current().config and not has_programs(written.body)):
        return lowered
    return written


@user_facing
def lower(
    inp: Schedule | PrimFunc | IRModule,
    args: Sequence[Any] | None = None,
    name: str = "main",
    binds: Mapping[Tensor, Buffer] | None = None,
    simple_mode: bool = False,
) -> IRModule:
    """The loops that `inp` stands for, as a module with the function `name`.

    `binds` gives tensors buffers of the user's own. With `simple_mode`, guards stay where they are, which
    reads more easily than the full and edge versions that are made of them otherwise.
    A function with block statements is left as it is, because what they become depends on the target.
    """
    functions = _functions(inp, args, name, binds)
    loops = {key: func for key, func in functions.items() if not has_programs(func.body)}
    return IRModule({**functions, **lower_module(IRModule(loops), simple_mode).functions})


@user_facing
def build(
    inputs: Any,
    args: Sequence[Any] | None = None,
    target: Any = None,
    target_host: Any = None,
    runtime: Any = None,
    name: str = "default_function",
    binds: Mapping[Tensor, Buffer] | None = None,
) -> Module:
    """Compile a schedule, a function, a module, a list of them, or a dictionary of them by target.

    The target is "llvm", "c", "cuda" or "opencl", perhaps with options. It defaults to the current target,
    and else to this CPU.
    """
    programs, origins = {}, []
    for written, sources in (inputs if isinstance(inputs, Mapping) else {None: inputs}).items():
        resolved = Target(written or target or Target.current() or "llvm", target_host)
        if resolved.kind.name not in BACK_ENDS:
            raise TVMError(
                f"There is no back end for {resolved.kind}. Build for one of {', '.join(BACK_ENDS)}."
            )
        for source in sources if isinstance(sources, list | tuple) else [sources]:
            functions = _functions(source, args, name, binds)
            lowered = lower_module(
                IRModule({key: without_tiles(x, resolved) for key, x in functions.items()})
            )
            outputs = tuple(source.outputs) if isinstance(source, Schedule) else ()
            for key, func in prepare_module(lowered, resolved).functions.items():
                symbol = func.attrs["global_symbol"]
                if symbol in programs:
                    raise TVMError(f"Two functions are named {symbol!r}. Give each its own name in lower.")
                programs[symbol] = codegen.generate(func, resolved)
                origins.append(Origin(_to_report(functions.get(key), lowered[key]), resolved, outputs))
    if not programs:
        raise TVMError("There is no function to build.")
    return Module(list(programs.values()), origins)
