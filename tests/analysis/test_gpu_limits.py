import pytest

from tensorsched import tir
from tensorsched.analysis import gpu_limit_violations, verify_gpu_code
from tensorsched.error import TVMError

A = tir.decl_buffer(1024, "float16", "A")
IDLE = tir.Evaluate(0)


def bound(tag, extent, body=IDLE, name=None):
    axis = tir.IterVar(None, name or tag, tir.IterVar.ThreadIndex, tag)
    return tir.AttrStmt(axis, "virtual_thread" if tag == "vthread" else "thread_extent", extent, body)


def allocation(scope, dtype, extent, body=IDLE):
    return tir.Allocate(tir.decl_buffer(extent, dtype, "T", scope=scope).data, dtype, [extent], True, body)


def realization(scope):
    buffer = tir.decl_buffer((64, 64), "float32", "T", scope=scope)
    return tir.BufferRealize(buffer, [tir.Range(8, 10), tir.Range(5)], True, IDLE)


def block(body):
    return bound("blockIdx.x", 10**6, body)


def violations(body, **limits):
    return gpu_limit_violations(tir.PrimFunc([A], body), limits)


VTHREAD_LOOP = tir.For(tir.Var("v"), 0, 4, tir.ForKind.UNROLLED, IDLE, annotations={"virtual_thread": True})
TWO_POOLS = allocation("shared", "int8x4", 8, allocation("shared.dyn", "float64", 2, realization("local")))


@pytest.mark.parametrize(
    ("limit", "body", "needed"),
    [
        ("max_shared_memory_per_block", block(TWO_POOLS), 48),
        ("max_shared_memory_per_block", tir.SeqStmt([block(realization("shared"))] * 2), 40),
        ("max_local_memory_per_block", bound("threadIdx.x", 32, TWO_POOLS), 40),
        ("max_threads_per_block", block(IDLE), 1),
        (
            "max_threads_per_block",
            bound("threadIdx.x", 8, bound("threadIdx.y", 4, bound("threadIdx.x", 8))),
            32,
        ),
        ("max_threads_per_block", bound("vthread", 2, bound("threadIdx.z", 8)), 16),
        ("max_threads_per_block", bound("threadIdx.z", 8, VTHREAD_LOOP), 8),
        ("max_thread_y", bound("threadIdx.x", 8, bound("threadIdx.y", 4)), 4),
        ("max_vthread", block(bound("vthread", 3, name="vx")), 3),
        ("max_vthread", block(VTHREAD_LOOP), 4),
        ("max_vector_bytes", tir.Evaluate(A[tir.Ramp(0, 1, 8)]), 16),
        ("max_vector_bytes", tir.Evaluate(A[tir.Ramp(0, 2, 8)]), 32),
        ("max_vector_bytes", tir.Evaluate(A[tir.Ramp(0, 1, 8)].astype("float64x8")), 64),
        ("max_vector_bytes", A.vstore(0, tir.const(0, "float16x4")), 8),
        ("max_vector_bytes", allocation("local", "int8x4", 2), 4),
        ("max_kernels", tir.For(tir.Var("t"), 0, 9, 0, tir.SeqStmt([block(block(IDLE))] * 2)), 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_inclusive(limit, body, needed):
    func = tir.PrimFunc([A], body)
    assert verify_gpu_code(func, {})
    assert verify_gpu_code(func, {limit: needed})
    assert not verify_gpu_code(func, {limit: needed - 1})


def test_violations_in_words():
    body = bound("threadIdx.x", 64, allocation("shared", "float32", tir.Var("n"), bound("threadIdx.x", 63)))
    assert violations(body, max_thread_x=32, max_shared_memory_per_block=100) == [
        "Kernel 1 gives threadIdx.x the extents 64 and 63, but a launch has only one.",
        "Kernel 1 holds an unknown number of bytes of shared memory (T), "
        "but max_shared_memory_per_block is 100.",
        "Kernel 1 has 64 threads along threadIdx.x, but max_thread_x is 32.",
    ]
    assert violations(tir.SeqStmt([bound("threadIdx.x", 64), bound("threadIdx.x", 63)])) == []


def test_refusals():
    with pytest.raises(TVMError, match="no limit named 'max_blocks'"):
        violations(IDLE, max_blocks=1)
    with pytest.raises(TVMError, match=r"mod\['main'\]"):
        verify_gpu_code(tir.IRModule(), {})
