"""Passes, and the context that they run in. This is also `tir.transform` and `ir.transform`."""

from tensorsched.transform.context import (
    Apply,
    Pass,
    PassContext,
    PassInfo,
    Sequential,
    module_pass,
    prim_func_pass,
)
from tensorsched.transform.make_unpacked_api import MakeUnpackedAPI
from tensorsched.transform.named import Simplify
from tensorsched.transform.verify_memory import VerifyMemory
