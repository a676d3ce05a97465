"""Calling a typed tensor kernel: check the arguments against their annotations, then compile or interpret."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsched import driver
from tensorsched.compiler.arguments import as_array, constant_kind
from tensorsched.compiler.source import Source
from tensorsched.compiler.targets import target_for
from tensorsched.error import ArgumentError, TVMError, refusing
from tensorsched.language import dtypes
from tensorsched.language.builder import activated
from tensorsched.language.whole.eager import Eager
from tensorsched.language.whole.lowering import Lowering
from tensorsched.language.whole.operations import OPERATIONS
from tensorsched.language.whole.recording import Recorder
from tensorsched.language.whole.values import DYNAMIC, STATIC, Size, Storage, Tensor
from tensorsched.runtime import Module
from tensorsched.runtime.dlpack import is_array
from tensorsched.runtime.ndarray import NDArray
from tensorsched.target import Target
from tensorsched.tir.buffer import decl_buffer
from tensorsched.tir.expr import SizeVar, Var, convert
from tensorsched.tir.function import PrimFunc


def _extents(name: str, annotation: Tensor, array: NDArray) -> tuple[Any, ...]:
    """The shape to compile for, with DYNAMIC where it may vary."""
    written = annotation.shape or [...]
    if written[-1] is ...:
        written = [*written[:-1], *[STATIC] * (array.ndim - len(written) + 1)]
    pairs = list(zip(written, array.shape, strict=False))
    if len(written) != array.ndim or any(
        isinstance(wanted, int) and wanted != size for wanted, size in pairs
    ):
        listed = ", ".join(
            "..." if each is ... else getattr(each, "name", str(each)) for each in annotation.shape
        )
        raise TVMError(f"The argument {name} must have shape [{listed}], but has shape {list(array.shape)}.")
    if annotation.dtype is not None and annotation.dtype.ir is not array.dtype:
        raise TVMError(f"The argument {name} must have dtype {annotation.dtype.ir}, but has {array.dtype}.")
    return tuple(DYNAMIC if wanted is DYNAMIC else size for wanted, size in pairs)


class TensorKernel:
    def __init__(self, source: Source, target: Any, interpret: bool) -> None:
        self.source, self.target, self.interpret = source, target, interpret
        self.name, self.annotations = source.function.__name__, source.annotations
        self.passed = [
            name for name, each in self.annotations.items() if isinstance(each, Tensor | dtypes.dtype)
        ]
        self.compiled: dict[Any, Module] = {}
        # Kept if there are no constants, as its own checks then tell if it fits.
        self._last: Module | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Module | None:
        if self._last is not None and not keywords:
            try:
                self._last(*arguments)
                return self._last
            except ArgumentError:
                pass
        return self._first_call(arguments, keywords)

    @refusing
    def _first_call(self, arguments: Any, keywords: dict[str, Any]) -> Module | None:
        written = self.target if "target" in self.annotations else keywords.pop("target", self.target)
        bound = self.source.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        values, arrays, kinds = bound.arguments, {}, dict[str, Any]()
        for name, annotation in self.annotations.items():
            if isinstance(annotation, Tensor):
                if not is_array(values[name]):
                    raise TVMError(
                        f"The argument {name} of {self.name} must be an array, not {values[name]!r}."
                    )
                arrays[name] = as_array(values[name])
                kinds[name] = _extents(name, annotation, arrays[name]), arrays[name].dtype
            elif name not in self.passed:
                kinds[name] = constant_kind(name, values[name])
        target = target_for(written, list(arrays.items()))
        if self.interpret:
            self._interpret(kinds, values, arrays)
            return None
        key = (*kinds.values(), repr(target))
        if key not in self.compiled:
            self.compiled[key] = self._compile(kinds, target)
        self.compiled[key](*(values[name] for name in self.passed))
        if len(self.passed) == len(values) and written is self.target:
            self._last = self.compiled[key]
        return self.compiled[key]

    def _parameters(self, kinds: Mapping[str, Any]) -> dict[str, Any]:
        parameters: dict[str, Any] = {}
        for name, annotation in self.annotations.items():
            if isinstance(annotation, Tensor):
                extents, dtype = kinds[name]
                shape: list[Any] = [
                    convert(SizeVar(f"{name}.shape[{n}]") if x is DYNAMIC else x)
                    for n, x in enumerate(extents)
                ]
                parameters[name] = Tensor.of(Storage(name, shape, dtype), shape)
            else:
                parameters[name] = (
                    Size(Var(name, annotation.ir)) if name in self.passed else kinds[name].value
                )
        return parameters

    def _run(self, recorder: Recorder, parameters: Mapping[str, Any]) -> None:
        with activated(recorder):
            result = self.source.function(**parameters)
        if result is not None:
            raise TVMError(
                f"{self.name} returns a value. Give it a parameter for its result, and write `out[:] = ...`."
            )
        if len(recorder.loops) > 1:
            raise TVMError(f"A tl.loop of {self.name} is left early. Give it a smaller count instead.")

    def _compile(self, kinds: Mapping[str, Any], target: Target) -> Module:
        parameters = self._parameters(kinds)
        storages = [each.storage for each in parameters.values() if isinstance(each, Tensor)]
        recorder = Recorder([extent for each in storages for extent in each.shape], OPERATIONS)
        self._run(recorder, parameters)
        buffers = {each: decl_buffer(each.shape, each.dtype, each.name) for each in storages}
        passed = [parameters[name] for name in self.passed]
        listed = [buffers[each.storage] if isinstance(each, Tensor) else each.expr for each in passed]
        body = Lowering(recorder.loops[0], buffers, target).events(iter(recorder.loops[0].events))
        attributes = {"global_symbol": self.name, "is_lowered": True}
        return driver.build(PrimFunc(listed, body, attrs=attributes), target=target)

    def _interpret(
        self, kinds: Mapping[str, Any], values: Mapping[str, Any], arrays: Mapping[str, NDArray]
    ) -> None:
        parameters, sizes = self._parameters(kinds), {}
        for name in self.passed:
            if name in arrays:
                storage = parameters[name].storage
                storage.array = arrays[name].numpy()
                sizes.update(
                    {x: n for x, n in zip(storage.shape, arrays[name].shape, strict=True) if x.variables}
                )
            else:
                sizes[parameters[name].expr] = values[name]
        self._run(Eager(sizes, OPERATIONS), parameters)
        for name, array in arrays.items():
            if parameters[name].storage.is_written:
                array.copyfrom(parameters[name].storage.array)
