"""`lower`, `build`, and the options of `PassContext` that steer them."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import limits, te, tir
from tensorsched.testing import check
from tensorsched.tir.walk import statements


def increment(size=10, read=lambda A, i: A[i]):
    A = te.placeholder((size,), "int32", "A")
    B = te.compute((size,), lambda i: read(A, i) + 1, name="B")
    return te.create_schedule(B.op), A, B


def options(**config):
    return ts.transform.PassContext(config={f"tir.{key}": value for key, value in config.items()})


def found(kind, *program, **keywords):
    body = ts.lower(*program, **keywords)["main"].body
    return [stmt for stmt in statements(body) if isinstance(stmt, kind)]


def test_what_build_takes():
    s, A, B = increment()
    one, two = (ts.lower(s, [A, B], name=name) for name in ("one", "two"))
    a = np.arange(10, dtype="int32")
    for f in (
        ts.build(s, [A, B], name="mine")["mine"],
        ts.build(one),
        ts.build(one["one"]),
        ts.build([one, two], "llvm")["two"],
        ts.driver.build({"c": one}),
    ):
        b = np.zeros_like(a)
        f(a, b)
        np.testing.assert_array_equal(b, a + 1)


def test_the_default_target_is_the_current_one():
    s, A, B = increment()
    assert "define " in ts.build(s, [A, B]).get_source()
    with ts.target.Target("c"):
        assert "#include" in ts.build(s, [A, B]).get_source()


def test_an_output_that_is_not_an_argument_is_allocated():
    s, A, _ = increment()
    assert [stmt.buffer_var.name for stmt in found(tir.Allocate, s, [A])] == ["B"]


MISUSES = {
    "A schedule needs `args`": lambda s, A, B: ts.build(s),
    "but got Tensor. te.create_schedule": lambda s, A, B: ts.build(B, [A, B]),
    "no back end for metal": lambda s, A, B: ts.build(s, [A, B], "metal"),
    "Two functions are named 'main'": lambda s, A, B: ts.build([ts.lower(s, [A, B])] * 2),
    "no function to build": lambda s, A, B: ts.build([]),
    "must be a tensor, a buffer or a te.var, not 3": lambda s, A, B: ts.build(s, [A, B, 3]),
    "A appears twice": lambda s, A, B: ts.build(s, [A, A, B]),
    "C is never computed": lambda s, A, B: ts.build(s, [A, B, te.compute((), lambda: 1, "C")]),
    "cannot be bound to": lambda s, A, B: ts.build(s, [A, B], binds={A: tir.decl_buffer(10, "int8")}),
    "Did you forget to bind": lambda s, A, B: ts.build(s, [A, B], "opencl"),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuses(words):
    with pytest.raises(ts.TVMError, match=words) as caught:
        MISUSES[words](*increment())
    assert {str(entry.path) for entry in caught.traceback} == {__file__}


def test_sizes_that_lowering_took_for_granted_are_checked_at_the_call():
    n = te.var("n")
    s, A, B = increment(n)
    f = ts.build(s, [A, B], binds={A: tir.decl_buffer(te.var("m"), "int32", "A")})
    with pytest.raises(ts.TVMError, match=r"A has the shape \[n\], unlike"):
        f(np.zeros(3, "int32"), np.zeros(4, "int32"))
    T = te.compute((n - 5,), lambda i: i, name="T")
    U = te.compute((n,), lambda i: te.if_then_else(i < n - 5, T[i], 0), name="U")
    with pytest.raises(ts.TVMError, match="The extent `n - 5` is negative"):
        ts.build(te.create_schedule(U.op), [U])(np.zeros(4, "int32"))


def test_in_place_calls():
    s, A, B = increment()
    s[B].vectorize(s[B].split(B.op.axis[0], 4)[1])
    a = np.arange(10, dtype="int32")
    ts.build(s, [A, B])(a, a)
    np.testing.assert_array_equal(a, np.arange(1, 11))
    s, A, B = increment(read=lambda A, i: A[9 - i])
    with pytest.raises(ts.TVMError, match="overlap"):
        ts.build(s, [A, B])(a, a)


def test_without_noalias_any_output_may_be_an_input_and_loops_run_in_order():
    s, A, B = increment(64, lambda A, i: A[te.max(i - 1, 0)])
    a = np.zeros(64, "int32")
    with options(noalias=False):
        ts.build(s, [A, B])(a, a)
    np.testing.assert_array_equal(a, np.arange(1, 65))


def test_loop_partition_removes_the_guard_of_a_split():
    s, A, B = increment()
    s[B].split(B.op.axis[0], 4)
    with options(LoopPartition={"partition_const_loop": True}):
        assert not found(tir.IfThenElse, s, [A, B])
        assert found(tir.IfThenElse, s, [A, B], simple_mode=True)
        check(s, [A, B])


@pytest.mark.parametrize("by_pragma", [False, True])
@pytest.mark.parametrize(
    ("steps", "explicit", "kinds"), [(9, 0, ["SERIAL"]), (10, 0, ["UNROLLED"]), (10, 1, [])]
)
def test_unroll_loop(steps, explicit, kinds, by_pragma):
    s, A, B = increment()
    if by_pragma:
        s[B].pragma(B.op.axis[0], "auto_unroll_max_step", steps)
        s[B].pragma(B.op.axis[0], "unroll_explicit", explicit)
    with options(UnrollLoop={} if by_pragma else {"auto_max_step": steps, "explicit_unroll": explicit}):
        assert [loop.kind.name for loop in found(tir.For, s, [A, B])] == kinds
        check(s, [A, B])


@pytest.mark.parametrize(("is_off", "dtype"), [(False, "int32x10"), (True, "int32")])
def test_disable_vectorize(is_off, dtype):
    s, A, B = increment()
    s[B].vectorize(B.op.axis[0])
    with options(disable_vectorize=is_off):
        assert [store.value.dtype for store in found(tir.BufferStore, s, [A, B])] == [dtype]


def test_instrument_bound_checkers_checks_hand_written_code():
    A, at = te.placeholder((4,), "int32", "A"), te.var("at")
    B = te.extern((1,), [A], lambda ins, outs: outs[0].vstore(0, ins[0].vload(at)), name="B")
    with options(instrument_bound_checkers=True):
        f = ts.build(te.create_schedule(B.op), [A, at, B])
    a, b = np.arange(4, dtype="int32"), np.zeros(1, "int32")
    f(a, 3, b)
    assert b[0] == 3
    with pytest.raises(ts.TVMError, match="An access to A is out of bounds"):
        f(a, 4, b)


def test_disable_assert_removes_the_checks_of_a_gather():
    s, A, B = increment(read=lambda A, i: A[A[i]])
    assert found(tir.AssertStmt, s, [A, B])
    with options(disable_assert=True):
        assert not found(tir.AssertStmt, s, [A, B])


def test_what_each_phase_sees():
    _, A, B = increment(16)
    C = te.compute((2, 1, 8), lambda i, _, j: B[i * 8 + j], name="C")
    s, seen = te.create_schedule(C.op), []
    s[B].compute_at(s[C], C.op.axis[0])
    s[C].bind(C.op.axis[0], te.thread_axis("blockIdx.x"))
    s[C].vectorize(C.op.axis[2])

    def look(func):
        parts = list(statements(func.body))
        seen.append(([type(x).__name__ for x in parts], len(parts[-1].indices), parts[-1].value.dtype.lanes))
        return func

    with options(add_lower_pass=[(phase, tir.transform.Apply(look)) for phase in (7, 2, 1, 0)]):
        ts.lower(s, [A, C])
    rest = ["SeqStmt", "For", "BufferStore"]
    assert seen == [
        (["AttrStmt", "BufferRealize", *rest, "For", "BufferStore"], 3, 1),
        (["AttrStmt", "Allocate", *rest, "For", "BufferStore"], 1, 1),
        *[(["AttrStmt", "Allocate", *rest, "BufferStore"], 1, 8)] * 2,
    ]


def copied_whole(size, dtype="int32"):
    """A result that needs all of an intermediate of this size at once."""
    T, k = te.compute((size,), lambda i: i.astype(dtype), name="T"), te.reduce_axis((0, size), "k")
    S = te.compute((2,), lambda i: te.max(T[k], axis=k), name="S")
    return te.create_schedule(S.op), T, S


def test_a_buffer_too_large_for_the_stack_works():
    s, T, S = copied_whole(limits.MAX_STACK_BYTES * 16)
    s[T].compute_at(s[S], S.op.axis[0])
    s[S].parallel(S.op.axis[0])
    got = np.zeros(2, "int32")
    ts.build(s, [S])(got)
    assert list(got) == [limits.MAX_STACK_BYTES * 16 - 1] * 2


def test_a_failed_allocation_raises():
    s, _, S = copied_whole(limits.MAX_ELEMENTS, "int64")
    with pytest.raises(ts.TVMError, match=r"(?i)memory|allocat"):
        ts.build(s, [S])(np.zeros(2, "int64"))


def test_too_much_private_memory_warns_and_then_raises(target, dev):
    s, T, S = copied_whole(limits.MAX_LOCAL_BYTES // 4 + 1)
    s[T].compute_at(s[S], S.op.axis[0])
    if target == "llvm":
        check(s, [S])  # A CPU has no such limit.
        return
    s[S].bind(S.op.axis[0], te.thread_axis("threadIdx.x"))
    with pytest.warns(UserWarning, match="cannot run on"):
        f = ts.build(s, [S], target)
    with pytest.raises(ts.TVMError, match="cannot run on"):
        f(ts.nd.empty((2,), "int32", dev))
