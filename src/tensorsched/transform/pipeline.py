"""The passes in order. Users' own run after each phase; `machine` holds those that follow these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tensorsched.target import Target
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.tir.stmt import AssertStmt
from tensorsched.tir.walk import rewrite
from tensorsched.transform.all_reduce import lower_all_reduce
from tensorsched.transform.barriers import insert_barriers
from tensorsched.transform.context import Pass, PassContext, Sequential, builtin_pass
from tensorsched.transform.double_buffer import double_buffer
from tensorsched.transform.flatten import flatten
from tensorsched.transform.handwritten import check_accesses
from tensorsched.transform.intrinsic_rules import apply_intrinsic_rules
from tensorsched.transform.launches import check_device_limits, normalize_launches
from tensorsched.transform.reuse import reuse_storage
from tensorsched.transform.simplify import simplify
from tensorsched.transform.tails import separate_tails
from tensorsched.transform.tensor_cores.fragments import lower_fragments
from tensorsched.transform.unroll import check_copies, unroll
from tensorsched.transform.vectorize import vectorize
from tensorsched.transform.verify_memory import verify_memory
from tensorsched.transform.virtual_threads import interleave_virtual_threads


def _remove_assertions(func: PrimFunc) -> PrimFunc:
    return func.with_body(rewrite(func.body, {AssertStmt: lambda stmt: stmt.body}))


def _only_if(is_wanted: object, step: Pass) -> list[Pass]:
    return [step] if is_wanted else []


def lower_module(mod: IRModule, simple_mode: bool = False) -> IRModule:
    """Phases 0 to 3, which know no target."""
    context = PassContext.current()
    config = context.config
    passes = [
        *context.user_passes(0),
        builtin_pass("tir.StorageFlatten", flatten),
        *_only_if(
            config.get("tir.instrument_bound_checkers"),
            builtin_pass("tir.InstrumentBoundCheckers", check_accesses),
        ),
        *_only_if(config.get("tir.disable_assert"), builtin_pass("tir.SkipAssert", _remove_assertions)),
        builtin_pass("tir.Simplify", simplify),
        *context.user_passes(1),
        builtin_pass("tir.CheckUnrolledSize", check_copies),
        # Before tails are separated, so that no loop comes to differ between virtual threads.
        builtin_pass("tir.InjectVirtualThread", interleave_virtual_threads),
        builtin_pass("tir.InjectDoubleBuffer", double_buffer, optional=True),
        # Before storage is hoisted, so that each version of a tile has registers of its own.
        *_only_if(not simple_mode, builtin_pass("tir.LoopPartition", separate_tails, optional=True)),
        builtin_pass("tir.VectorizeLoop", vectorize),
        builtin_pass("tir.StorageRewrite", reuse_storage),
        builtin_pass("tir.UnrollLoop", unroll, optional=True),
        *context.user_passes(2),
        *_only_if(context.user_passes(2), builtin_pass("tir.Simplify", simplify)),
        *context.user_passes(3),
    ]
    return Sequential(passes)(mod)


def _verified(func: PrimFunc, target: Target) -> PrimFunc:
    verify_memory(func, target)
    return func


def prepare_module(mod: IRModule, target: Target) -> IRModule:
    """What a target needs of lowered functions before their code is generated."""

    def for_target(name: str, function: Callable[[PrimFunc, Target], PrimFunc]) -> Pass:
        return builtin_pass(name, functools.partial(function, target=target))  # type: ignore[call-arg]

    on_gpu: Sequence[Pass] = [
        for_target("tir.VerifyMemory", _verified),
        for_target("tir.VerifyGPULimits", check_device_limits),  # While conflicting extents still show.
        builtin_pass("tir.NormalizeLaunches", normalize_launches),
        for_target("tir.LowerThreadAllreduce", lower_all_reduce),
        builtin_pass("tir.StorageRewrite", reuse_storage),
        builtin_pass("tir.ThreadSync", insert_barriers),  # Last, because sharing memory makes new hazards.
    ]
    return Sequential(
        [
            *(on_gpu if target.is_gpu else ()),
            for_target("tir.InferFragment", lower_fragments),
            for_target("tir.LowerIntrin", apply_intrinsic_rules),
        ]
    )(mod)
