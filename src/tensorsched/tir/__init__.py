"""The one intermediate representation: nodes, dtypes, and the tools that build, print and walk them."""

from tensorsched.tir import operators
from tensorsched.tir.axis import CommReducer, IterVar, Range
from tensorsched.tir.buffer import Buffer, decl_buffer
from tensorsched.tir.calls import (
    address_of,
    call_extern,
    call_intrin,
    call_packed,
    call_pure_extern,
    likely,
    ret,
)
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import *
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.tir.intrinsic import CallEffectKind, Op
from tensorsched.tir.maths import *
from tensorsched.tir.operators import *
from tensorsched.tir.operators import all_of as all
from tensorsched.tir.operators import any_of as any
from tensorsched.tir.reducer import comm_reducer, max, min, sum
from tensorsched.tir.stmt import *
