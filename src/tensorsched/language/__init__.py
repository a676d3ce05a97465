"""The language of `@jit` kernels, imported as `tl`. The names for whole tensors load on first use."""

import builtins

from tensorsched.language import extra, math, random, syntax
from tensorsched.language.arithmetic import add, cast, logical_and, logical_or, mul, sub, umulhi, where
from tensorsched.language.constants import cdiv, constexpr, constexpr_function
from tensorsched.language.core import tensor, to_tensor
from tensorsched.language.debugging import (
    assume,
    debug_barrier,
    device_assert,
    device_print,
    dot_scaled,
    inline_asm_elementwise,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)
from tensorsched.language.dtypes import (
    bfloat16,
    block_type,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    get_int_dtype,
    int1,
    int8,
    int16,
    int32,
    int64,
    pointer_type,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tensorsched.language.math import (
    PropagateNan,
    abs,
    ceil,
    clamp,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
)
from tensorsched.language.memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
    load,
    load_tensor_descriptor,
    store,
    store_tensor_descriptor,
)
from tensorsched.language.products import dot
from tensorsched.language.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from tensorsched.language.reductions import (
    argmax,
    argmin,
    associative_scan,
    cumprod,
    cumsum,
    histogram,
    map_elementwise,
    max,
    min,
    reduce,
    reduce_or,
    softmax,
    sum,
    xor_sum,
)
from tensorsched.language.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    flip,
    full,
    gather,
    interleave,
    join,
    num_programs,
    permute,
    program_id,
    ravel,
    reshape,
    split,
    squeeze,
    swizzle2d,
    trans,
    unsqueeze,
    view,
    zeros,
    zeros_like,
)
from tensorsched.language.sorting import bitonic_merge, sort, topk
from tensorsched.language.syntax import condition, range, static_range
from tensorsched.language.windows import advance, make_block_ptr, make_tensor_descriptor, tensor_descriptor
from tensorsched.paths import lazy_names

tuple = builtins.tuple  # Triton has a class of its own.


class const:
    """An annotation for a pointer that is only read. The compiler finds that out by itself."""


__getattr__, __dir__ = lazy_names(__name__)
