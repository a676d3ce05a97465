"""The PTX that moves tiles and orders their users. `products` has the instructions that multiply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsched.tir.assembly import ptx, ptx_value
from tensorsched.tir.calls import address_of
from tensorsched.tir.dtype import INT32, INT64, DataType
from tensorsched.tir.expr import BufferLoad, Call, PrimExpr
from tensorsched.tir.operators import reinterpret
from tensorsched.tir.stmt import Stmt, guarded

UINT32 = DataType("uint32")
PAIR = 2  # The blocks of a cluster.


def shared(place: Any) -> PrimExpr:
    return Call(UINT32, "tir.shared_address", [address_of(place)])


def source_address(element: BufferLoad) -> PrimExpr:
    """As a number, because an array whose address is taken counts as written."""
    return reinterpret(INT64, element.buffer.data) + element.indices[0].astype(INT64) * element.dtype.bytes


def _predicate(name: str, text: str, **operands: Any) -> PrimExpr:
    return ptx_value(name, INT32, f"{{ .reg .pred p; {text} selp.u32 $result, 1, 0, p; }}", **operands) != 0


def is_elected() -> PrimExpr:
    """True in one lane, always the same. Under any other condition a bulk copy is wrapped in a loop."""
    return _predicate("elect", "elect.sync _|p, -1;")


def in_all_lanes(flag: PrimExpr) -> PrimExpr:
    return _predicate("all_lanes", "setp.ne.s32 p, $flag, 0; vote.sync.all.pred p, p, -1;", flag=flag)


def join_warp() -> Stmt:
    return ptx("join_warp", "bar.warp.sync -1;")


def join_cluster() -> Stmt:
    return ptx("join_cluster", "barrier.cluster.arrive; barrier.cluster.wait;")


def fence_shared() -> Stmt:
    """Let tensor cores and the copy engine see what ordinary stores have put in shared memory."""
    return ptx("fence_shared", "fence.proxy.async.shared::cta;")


def set_registers(count: int, is_more: bool) -> Stmt:
    return ptx(
        f"keep_{count}_registers", f"setmaxnreg.{'inc' if is_more else 'dec'}.sync.aligned.u32 {count};"
    )


def pack(low: PrimExpr, high: PrimExpr) -> PrimExpr:
    """Two uint16 as one word. In this form the assembler rounds two floats with one instruction."""
    return ptx_value("pack", UINT32, "mov.b32 $result, {$low, $high};", low=low, high=high)


def store_matrices(row: PrimExpr, words: Sequence[PrimExpr]) -> Stmt:
    text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$row], {$a, $b, $c, $d};"
    return ptx("store_matrices", text, row=shared(row), **dict(zip("abcd", words, strict=True)))


def start_barrier(barrier: PrimExpr, arrivals: int) -> Stmt:
    text = "mbarrier.init.shared.b64 [$barrier], $arrivals;"
    return ptx("start_barrier", text, barrier=shared(barrier), arrivals=arrivals)


def publish_barriers() -> Stmt:
    return ptx("publish_barriers", "fence.mbarrier_init.release.cluster;")


def arrive(barrier: PrimExpr, condition: PrimExpr, rank: PrimExpr | None = None) -> Stmt:
    """At a barrier of this block, or of the block `rank` of its cluster.

    The condition is no branch, because one beside a wait can make the assembler run products one at a time.
    """
    head = "{ .reg .pred p; setp.ne.s32 p, $flag, 0;"
    operands = {"barrier": shared(barrier), "flag": condition.astype(INT32)}
    if rank is None:
        return ptx(
            "arrive",
            f"{head} .reg .b64 state; @p mbarrier.arrive.shared.b64 state, [$barrier]; }}",
            **operands,
        )
    mapped = ".reg .u32 remote; @p mapa.shared::cluster.u32 remote, $barrier, $rank;"
    text = f"{head} {mapped} @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }}"
    return ptx("arrive_in_cluster", text, **operands, rank=rank)


def expect(barrier: PrimExpr, size: int, arrives: bool) -> Stmt:
    """Keep the barrier's phase open until bulk copies have brought `size` more bytes."""
    name, action = ("arrive_expecting", "arrive.expect_tx") if arrives else ("expect", "expect_tx")
    text = f"mbarrier.{action}.shared::cta.b64 {'_, ' * arrives}[$barrier], $size;"
    return ptx(name, text, barrier=shared(barrier), size=size)


def wait(barrier: PrimExpr, parity: PrimExpr, can_suspend: bool) -> Stmt:
    """Until the latest phase of this parity is over. On a new barrier, one of parity 1 is."""
    test = f"mbarrier.{'try' if can_suspend else 'test'}_wait.parity.shared.b64 p, [$barrier], $parity;"
    pause = "" if can_suspend else " @!p nanosleep.u32 20;"
    text = f"{{ .reg .pred p; again: {test}{pause} @!p bra again; }}"
    return ptx("wait", text, barrier=shared(barrier), parity=parity)


def copy_async(place: PrimExpr, source: PrimExpr, size: int, is_inside: PrimExpr) -> Stmt:
    """Start to copy `size` bytes, or to zero them."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$place], [$source], {size}, $taken;"
    return ptx(f"copy_{size}", text, place=shared(place), source=source, taken=is_inside.astype(INT32) * size)


def await_copies() -> Stmt:
    return ptx("await_copies", "cp.async.wait_all;")


def arrive_after_copies(barrier: PrimExpr) -> Stmt:
    """The form without `noinc` needs no place in the barrier's count, but compute-sanitizer misreads it."""
    text = "cp.async.mbarrier.arrive.noinc.shared.b64 [$barrier];"
    return ptx("arrive_after_copies", text, barrier=shared(barrier))


def _in_tensor(tensor: PrimExpr, at: Sequence[PrimExpr]) -> tuple[str, dict[str, PrimExpr]]:
    coordinates = {f"at{axis}": each for axis, each in enumerate(at)}
    return f"[$tensor, {{{', '.join(f'${name}' for name in coordinates)}}}]", {
        "tensor": tensor,
        **coordinates,
    }


def prefetch_tensor_map(tensor: PrimExpr) -> Stmt:
    return ptx("prefetch_tensor_map", "prefetch.tensormap [$tensor];", tensor=tensor)


def load_box(
    place: PrimExpr, tensor: PrimExpr, at: Sequence[PrimExpr], barrier: PrimExpr, to_both: bool
) -> Stmt:
    """With `to_both`, it reaches the same place and barrier in each block of the cluster."""
    source, operands = _in_tensor(tensor, at)
    copy = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    text = f"{copy}{'.multicast::cluster' * to_both} [$place], {source}, [$barrier]"
    text += f", {2**PAIR - 1};" if to_both else ";"
    name = f"{'share' if to_both else 'load'}_box_{len(at)}d"
    return ptx(name, text, place=shared(place), barrier=shared(barrier), **operands)


def store_box(place: PrimExpr, tensor: PrimExpr, at: Sequence[PrimExpr]) -> Stmt:
    target, operands = _in_tensor(tensor, at)
    text = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group {target}, [$place];"
    return ptx(f"store_box_{len(at)}d", text, place=shared(place), **operands)


def commit_stores() -> Stmt:
    return ptx("commit_stores", "cp.async.bulk.commit_group;")


def await_stores(pending: int) -> Stmt:
    """Until all of this thread's groups of bulk stores but the last few have read their shared memory."""
    return ptx(f"await_stores_but_{pending}", f"cp.async.bulk.wait_group.read {pending};")


def end_block() -> Stmt:
    """A branch that does nothing, and that the assembler keeps.

    If a loop's totals are read straight after the wait that follows it, it runs that loop's products singly.
    """
    return guarded(is_elected(), await_stores(7))
