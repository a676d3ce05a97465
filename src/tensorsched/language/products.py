"""The matrix product of two tiles."""

from __future__ import annotations

import os
from typing import Any

from tensorsched.language.arithmetic import cast
from tensorsched.language.core import builtin, checked_shape, current, described, made, to_tensor
from tensorsched.language.dtypes import float16, float32, int32
from tensorsched.tir import operators
from tensorsched.tir.blocks import AXES, DEPTH, Gemm, is_tile, new_tile
from tensorsched.tir.expr import Var
from tensorsched.tir.traverse import substitute_expr

_PRECISIONS = (None, "tf32", "tf32x3", "bf16x3", "bf16x6", "ieee")


def _operand(x: Any, summed: Var) -> Any:
    is_plain = is_tile(x.expr) and not any(index.reads for index in x.expr.indices)
    return substitute_expr(x.expr if is_plain else current().keep(x.expr, x.shape), {summed: DEPTH})


@builtin
def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> Any:
    """`acc + input @ other`, over the last two axes. Sums are made in at least 32 bits."""
    a, b = to_tensor(input), to_tensor(other)
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"dot cannot multiply the shapes {list(a.shape)} and {list(b.shape)}.")
    are_fp8 = a.dtype.is_fp8() and b.dtype.is_fp8()
    if (a.dtype != b.dtype and not are_fp8) or a.dtype.is_ptr() or a.dtype.is_bool():
        raise TypeError(
            f"dot needs numbers of one dtype, but got {a.dtype} and {b.dtype}. Cast one with .to()."
        )
    if (input_precision and input_precision.lower()) not in _PRECISIONS:
        raise ValueError(
            f"input_precision is one of {', '.join(map(str, _PRECISIONS))}, not {input_precision!r}."
        )
    depth, shape = a.shape[-1], checked_shape((*a.shape[:-1], b.shape[-1]))
    if are_fp8 and (max_num_imprecise_acc or 0) > depth:
        raise ValueError(f"max_num_imprecise_acc ({max_num_imprecise_acc}) must be <= K ({depth})")
    is_wide = a.dtype.primitive_bitwidth == 64
    total = a.dtype if is_wide else int32 if a.dtype.is_int() else float32
    wanted = out_dtype or getattr(acc, "dtype", total)
    result = float16 if wanted is float16 and (are_fp8 or a.dtype is float16) else total
    if acc is not None and (to_tensor(acc).shape, to_tensor(acc).dtype) != (shape, result):
        raise TypeError(f"This dot gives {result} with shape {list(shape)}, but acc is {described(acc)}.")
    initial = operators.const(0, total.ir) if acc is None else cast(acc, total).expr
    operands, target = (_operand(a, AXES[0]), _operand(b, AXES[1])), new_tile(shape, total.ir, current().name)
    precision = input_precision or (
        "ieee" if allow_tf32 is False else os.environ.get("TRITON_F32_DEFAULT", "tf32")
    )
    is_rough = max_num_imprecise_acc is None if are_fp8 else precision.lower() == "tf32"
    current().emit(Gemm(shape, target, initial, *operands, depth, is_rough))
    return cast(made(target, shape, total), result)
