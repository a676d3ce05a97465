"""Tensor expressions: state the maths, then schedule its loops."""

from tensorsched.paths import lazy_names
from tensorsched.te import broadcast, schedule
from tensorsched.te.contraction import gemm_block
from tensorsched.te.define import (
    compute,
    extern,
    placeholder,
    reduce_axis,
    scan,
    size_var,
    tag_scope,
    thread_axis,
    var,
)
from tensorsched.te.gradient import gradient
from tensorsched.te.layout import AXIS_SEPARATOR
from tensorsched.te.operation import ComputeOp, ExternOp, Operation, PlaceholderOp, ScanOp
from tensorsched.te.schedule import Schedule, create_schedule
from tensorsched.te.stage import Stage
from tensorsched.te.tensor import Tensor, TensorSlice
from tensorsched.te.tensor_intrin import TensorIntrin, decl_tensor_intrin
from tensorsched.tir import (
    abs,
    acos,
    acosh,
    add,
    all,
    any,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    call_extern,
    call_intrin,
    call_packed,
    call_pure_extern,
    ceil,
    clz,
    comm_reducer,
    const,
    copysign,
    cos,
    cosh,
    div,
    erf,
    exp,
    exp2,
    exp10,
    floor,
    floordiv,
    floormod,
    fmod,
    hypot,
    if_then_else,
    indexdiv,
    indexmod,
    isfinite,
    isinf,
    isnan,
    ldexp,
    log,
    log1p,
    log2,
    log10,
    max,
    max_value,
    min,
    min_value,
    multiply,
    nearbyint,
    nextafter,
    popcount,
    power,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    subtract,
    sum,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)

__getattr__, __dir__ = lazy_names(__name__)
