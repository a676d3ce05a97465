"""`ts.op`: a TE definition as a function of NumPy or CuPy arrays."""

from __future__ import annotations

__lazy_modules__ = ["ml_dtypes"]  # It takes longer to load than most programs take to build.

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensorsched.compiler.arguments import key_of
from tensorsched.error import refusing
from tensorsched.interop.definition import GPU_ALIGNMENT, Definition, Graph, define, name_of
from tensorsched.interop.once import Once
from tensorsched.te.tensor import Tensor
from tensorsched.tir.dtype import NOT_IN_NUMPY


def _array_types() -> Any:
    cupy = sys.modules.get("cupy")  # Nobody has its arrays before importing it.
    return (np.ndarray, cupy.ndarray) if cupy else (np.ndarray,)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name in NOT_IN_NUMPY else name)


def _trace(definition: Definition, arrays: Sequence[Any]) -> Graph:
    return definition.trace((each.shape, each.dtype.name) for each in arrays)


def _packed_on_cpu(array: Any) -> Any:
    flags = array.flags
    is_ready = flags.c_contiguous and flags.aligned and array.dtype.isnative
    return array if is_ready else np.array(array, array.dtype.newbyteorder("="), order="C")


def _packed_on_gpu(array: Any) -> Any:
    return array if array.flags.c_contiguous and not array.data.ptr % GPU_ALIGNMENT else array.copy("C")


def _kernel(definition: Definition, arrays: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """A function that allocates the outputs and fills them, for arrays like these."""
    definition.require_one_device([str(each.device) for each in arrays])
    graph, device, on_cpu = _trace(definition, arrays), arrays[0].device, isinstance(arrays[0], np.ndarray)
    module = definition.build(graph, "llvm" if on_cpu else "cuda")
    layouts = [(shape, _numpy_dtype(dtype)) for shape, dtype in graph.output_layouts]
    empty, packed = (np.empty, _packed_on_cpu) if on_cpu else (sys.modules["cupy"].empty, _packed_on_gpu)

    def run(inputs: Sequence[Any]) -> Any:
        outputs = [empty(shape, dtype) for shape, dtype in layouts]
        module(*map(packed, inputs), *outputs)
        return outputs[0] if graph.is_single else tuple(outputs)

    def run_on_device(inputs: Sequence[Any]) -> Any:
        with device:  # CuPy allocates on the current one.
            return run(inputs)

    return run if on_cpu else run_on_device


def op(function: Callable[..., Any]) -> Any:
    """Make `function`, which maps TE placeholders to TE outputs, a function of NumPy or CuPy arrays.

    Other arguments reach it as constants. It is scheduled and built once for each set of constants, shapes,
    dtypes and device, and a call returns new arrays. `.tensors(...)` of the result takes the arguments of a
    call, and gives the inputs and outputs that it would pass to `autoschedule` and `build`.
    """
    name_of(function)
    kernels = Once[Callable[[Sequence[Any]], Any]]()

    def defined(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Definition, list[Any]]:
        kinds = _array_types()
        arrays = [each for each in (*arguments, *keywords.values()) if isinstance(each, kinds)]
        return define(function, arguments, keywords, kinds, "NumPy or CuPy arrays"), arrays

    @refusing
    def first_call(key: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        definition, arrays = defined(arguments, keywords)
        return kernels.fill(key, lambda: _kernel(definition, arrays))

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        kinds, arrays, parts = _array_types(), [], list[Any](keywords)
        for value in (*arguments, *keywords.values()):
            if isinstance(value, kinds):
                arrays.append(value)
                parts.append((value.shape, value.dtype, getattr(value.device, "id", None)))
            else:
                parts.append(key_of(value))
        try:
            kernel = kernels[tuple(parts)]
        except (KeyError, TypeError):  # `define` explains a constant that has no hash.
            kernel = None
        return (kernel or first_call(tuple(parts), arguments, keywords))(arrays)

    @refusing
    def tensors(*arguments: Any, **keywords: Any) -> list[Tensor]:
        return _trace(*defined(arguments, keywords)).args

    vars(call).update(tensors=tensors)
    return call
