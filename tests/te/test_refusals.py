"""Each refusal names its stage and axis, gives the user's line, and shows none of the compiler's frames."""

import traceback
from types import SimpleNamespace

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import limits, te, tir
from tensorsched.error import InternalError

thread = te.thread_axis


@pytest.fixture
def g():
    """A, the elementwise B, the row sum C, and the output D."""
    A, k = te.placeholder((8, 8), name="A"), te.reduce_axis((0, 8), "k")
    B = te.compute((8, 8), lambda x, y: A[x, y] + 1, name="B")
    C = te.compute((8,), lambda r: te.sum(B[r, k], axis=k), name="C")
    D = te.compute((8, 8), lambda i, j: C[i] * j, name="D")
    s = te.create_schedule(D.op)
    axes = dict(zip("xyrkij", [*B.op.axis, *C.op.axis, k, *D.op.axis], strict=True))
    return SimpleNamespace(s=s, A=A, B=B, C=C, D=D, a=s[A], b=s[B], c=s[C], d=s[D], **axes)


AT_ONCE = {
    r"D: cannot split `i`: it has been split or fused. Use": lambda g: [g.d.split(g.i, 2) for _ in "12"],
    r"D: cannot unroll `x`: it is not one .* now \[i, j\]": lambda g: g.d.unroll(g.x),
    r"C: cannot unroll `k`: .*cache_write": lambda g: (g.s.cache_write(g.C, "local"), g.c.unroll(g.k)),
    r"D: cannot split i, which is bound": lambda g: (g.d.bind(g.i, thread("vthread")), g.d.split(g.i, 2)),
    r"D: cannot split i by 0. Give a positive": lambda g: g.d.split(g.i, 0),
    r"D: cannot split i by .*Give a positive": lambda g: g.d.split(g.i, "two"),
    r"D: cannot split i by `j`, which varies": lambda g: g.d.split(g.i, g.j.var),
    r"D: to split i, give either factor or nparts": lambda g: g.d.split(g.i, 2, 2),
    r"D: cannot fuse .* not adjacent .* Reorder first": lambda g: g.d.fuse(g.d.split(g.i, 2)[0], g.j),
    r"C: cannot fuse \[r, k\]: some are reduction": lambda g: g.c.fuse(g.r, g.k),
    r"D: cannot reorder \[i, i\]: an axis appears twice": lambda g: g.d.reorder(g.i, g.i),
    r"D: cannot tile i with itself": lambda g: g.d.tile(g.i, g.i, 2, 2),
    r"C: cannot parallelize the reduction axis k.*rfactor": lambda g: g.c.parallel(g.k),
    r"C: cannot vectorize the reduction axis k.*rfactor": lambda g: g.c.vectorize(g.k),
    r"C: cannot bind the reduction axis k.*rfactor": lambda g: g.c.bind(g.k, thread("blockIdx.x")),
    r"D: cannot bind i to .* Give a te.thread_axis": lambda g: g.d.bind(g.i, "threadIdx.x"),
    r"D: env_threads applies only to a scan. Use bind": lambda g: g.d.env_threads([]),
    r"D: tensorize needs .*decl_tensor_intrin": lambda g: g.d.tensorize(g.i, None),
    r"A: cannot attach it.*cache_read": lambda g: g.a.compute_at(g.d, g.i),
    r"C: compute_at needs a stage .* s\[T\]": lambda g: g.c.compute_at(g.D, g.i),
    r"C: cannot inline a reduction.*Use compute_at": lambda g: g.c.compute_inline(),
    r"D: cannot inline an output": lambda g: g.d.compute_inline(),
    r"B: unknown scope 'sharde'. Use one of global": lambda g: g.b.set_scope("sharde"),
    r"B: storage_align needs one of the axes \[x, y\]": lambda g: g.b.storage_align(g.i, 2, 1),
    r"B: storage_align needs .* constant offset": lambda g: g.b.storage_align(g.x, 2, te.var()),
    r"B: to prefetch at x, give a tensor": lambda g: g.b.prefetch(g.A, g.x, 0.5),
    r"B: transform_layout needs a function": lambda g: g.b.transform_layout([1, 0]),
    r"C: factor_axis is None": lambda g: g.s.rfactor(g.C, g.k, None),
    r"D: the pragma unroll_explicit on i needs": lambda g: g.d.pragma(g.i, "unroll_explicit", "yes"),
    r"D: only an intermediate te.compute can be double": lambda g: g.d.double_buffer(),
    r"B: cannot store element \[x, y\] at \[x \+ y\]": lambda g: g.b.transform_layout(lambda x, y: [x + y]),
    r"B: cannot store element .* a place of its own": lambda g: g.b.transform_layout(lambda x, y: [x, y % 4]),
    r"B: transform_layout works once": lambda g: [g.b.transform_layout(lambda x, y: [y, x]) for _ in "12"],
    r"D: cannot read A from a cache: what it reads is C": lambda g: g.s.cache_read(g.A, "local", [g.D]),
    r"A: cache_write needs the outputs of one": lambda g: g.s.cache_write(g.A, "local"),
    r"C: cache_write must come before": lambda g: (g.c.split(g.k, 2), g.s.cache_write(g.C, "local")),
    r"C: cannot factor r, which is not a reduction": lambda g: g.s.rfactor(g.C, g.r),
    r"C: factor_axis is 2, but the partial results have 2": lambda g: g.s.rfactor(g.C, g.k, 2),
}


@pytest.mark.parametrize("words", AT_ONCE)
def test_steps_that_are_refused_at_once(words, g, refused):
    refused(lambda: AT_ONCE[words](g), f"^Stage {words}")


def bind(stage, axis, tag="threadIdx.x"):
    stage.bind(axis, thread(tag) if isinstance(tag, str) else tag)


def inside(g, scope="shared"):
    """Puts C in the blocks of D, whose columns are threads."""
    bind(g.d, g.i, "blockIdx.x")
    bind(g.d, g.j, shared := thread("threadIdx.x"))
    g.c.compute_at(g.d, g.i)
    g.b.compute_at(g.d, g.i)
    g.b.set_scope(scope)
    return shared


WHEN_LOWERED = {
    r"B: cannot compute it at i of D: C reads it outside.*further out": lambda g: g.b.compute_at(g.d, g.i),
    r"C: cannot compute it at x of B: B does not read it": lambda g: g.c.compute_at(g.b, g.x),
    r"C: cannot compute it at r of C": lambda g: g.c.compute_at(g.c, g.r),
    r"C: cannot compute it at i of D: .*compute_at last": lambda g: (
        g.c.compute_at(g.d, g.i),
        g.d.split(g.i, 2),
    ),
    r"A.local: cannot compute it at x of B: B is inlined": lambda g: (
        g.s[g.s.cache_read(g.A, "local", [g.B])].compute_at(g.b, g.x),
        g.b.compute_inline(),
    ),
    r"D: it is an output or an argument|D: cannot compute it": lambda g: g.d.compute_at(g.c, g.r),
    r"D: i.inner has \d+ iterations; the limit is 2\*\*48": lambda g: g.d.split(g.i, 2**60),
    r"D: cannot prefetch A, which it does not read": lambda g: g.d.prefetch(g.A, g.i, 1),
    r"D: cannot bind j to threadIdx.x: i is bound to it too": lambda g: (bind(g.d, g.i), bind(g.d, g.j)),
    r"B: cannot bind y to blockIdx.y: .*Bind only threads": lambda g: (
        inside(g),
        bind(g.b, g.y, "blockIdx.y"),
    ),
    r"B: cannot bind y to threadIdx.x: .*own local copy": lambda g: bind(g.b, g.y, inside(g, "local")),
    r"B: cannot bind y.inner to .*Split it with nparts=8": lambda g: bind(
        g.b, g.b.split(g.y, 4)[1], inside(g)
    ),
    r"D: the store predicate `i < 3` would leave": lambda g: g.d.set_store_predicate(g.i < 3),
}


@pytest.mark.parametrize("words", WHEN_LOWERED)
def test_schedules_that_are_refused_when_lowered(words, g, refused):
    WHEN_LOWERED[words](g)
    refused(lambda: ts.lower(g.s, [g.A, g.D]), words)


def scanned(init=(1, 4), dtype="int32", state=None, count=1):
    state = te.placeholder((4, 4), "int32", "S") if state is None else state
    first = te.compute(init, lambda t, i: tir.const(0, dtype))
    return te.scan([first] * count, te.compute((4, 4), lambda t, i: state[t - 1, i]), state)


DEFINITIONS = {
    r"T has the extent `2.5.*not an integer": lambda g: te.placeholder((2.5,), name="T"),
    r"T has a negative extent": lambda g: te.placeholder((-1,), name="T"),
    r"T has 33 axes; the limit is 32": lambda g: te.placeholder((1,) * (limits.MAX_RANK + 1), name="T"),
    r"the limit is 2\*\*48 elements": lambda g: te.placeholder((limits.MAX_ELEMENTS, 2)),
    r"reads a tensor. Pass the size as a te.var": lambda g: te.placeholder((g.C[0].astype("int32"),)),
    r"The axis k needs a pair": lambda g: te.reduce_axis(8, "k"),
    r"Unknown thread tag 'threadIdx.w'. Use": lambda g: thread("threadIdx.w"),
    r"T has 2 axes, but its function takes 1": lambda g: te.compute((2, 2), lambda i: i, "T"),
    r"The function of T returns nothing. It should": lambda g: te.compute((2,), lambda i: None, "T"),
    r"must be the whole body of T": lambda g: te.compute((), lambda: te.sum(g.C[g.k], g.k) + 1, "T"),
    r"tuple comm_reducer": lambda g: te.compute((), lambda: (te.sum(g.C[g.k], g.k), te.max(g.C[g.k], g.k))),
    r"scan needs one init and one update for each": lambda g: scanned(count=2),
    r"must each be made by its own te.compute": lambda g: te.scan(g.A, g.B, g.A),
    r"The state B of scan must be a placeholder": lambda g: scanned(state=g.B),
    r"its init may differ only in the first axis": lambda g: scanned(init=(1, 5)),
    r"S is int32, but gets int64": lambda g: scanned(dtype="int64"),
    r"The inputs of extern must be tensors": lambda g: te.extern((2,), [1], None),
    r"Cannot tell the dtype of each output": lambda g: te.extern((2,), [], None),
    r"extern needs one buffer for each": lambda g: te.extern((2,), [g.A], None, out_buffers=[]),
    r"The function of extern returns nothing": lambda g: te.extern((2,), [g.A], lambda *_: None),
    r"Expected a number or a scalar expression": lambda g: g.d.split(g.i, [2]),
    r"create_schedule needs operations": lambda g: te.create_schedule([]),
    r"T is not a tensor that this schedule of D uses": lambda g: g.s[te.placeholder((1,), name="T")],
    r"has 0 operations called 'T'": lambda g: g.s.tensor("T"),
    r"Groups must nest": lambda g: (g.s.create_group(g.C, g.A), g.s.create_group(g.D, g.B)),
    r"B reads A, which is not among the arguments": lambda g: ts.lower(g.s, [g.D]),
    r"Stage B: cannot inline it: it is an argument": lambda g: (
        g.b.compute_inline(),
        ts.lower(g.s, [g.A, g.B, g.D]),
    ),
}


@pytest.mark.parametrize("words", DEFINITIONS)
def test_definitions_that_are_refused(words, g, refused):
    refused(lambda: DEFINITIONS[words](g), words)


def test_an_attached_output_that_is_read_only_in_part(g, refused):
    E = te.compute((4,), lambda i: g.C[2 * i], name="E")
    s = te.create_schedule([g.C.op, E.op])
    s[g.C].compute_at(s[E], E.op.axis[0])
    refused(lambda: ts.lower(s, [g.A, g.C, E]), "Stage C: it is an output or an argument.*Use compute_root")


def test_reduction_extents_that_are_read_from_a_tensor(refused):
    def rows(step):
        N = te.placeholder((4,), "int32", "N")
        S = te.compute((4,), lambda i: te.sum(i, axis=te.reduce_axis((0, N[i]), "k")), name="S")
        s = te.create_schedule(S.op)
        step(s, S, *s[S].leaf_iter_vars)
        return lambda: ts.lower(s, [N, S])

    refused(
        rows(lambda s, S, i, k: s[S].reorder(k, i)), "Stage S: the extent of k is read.*Reorder it inside"
    )
    refused(rows(lambda s, S, i, k: bind(s[S], k)), "Stage S: .* k.* is read from a tensor")
    refused(lambda: rows(lambda s, S, i, k: s.rfactor(S, k)), "Stage S: cannot factor k, .*Split it")


def test_a_read_out_of_bounds(refused):
    def shifted(n, m):
        A = te.placeholder((n,), name="A")
        B = te.compute((m,), lambda i: A[i + 1], name="B")
        return ts.build(te.create_schedule(B.op), [A, B])

    words = r"B reads A out of bounds: the index `i \+ 1` on axis 0 .*Guard the read"
    refused(lambda: shifted(8, 8), words)
    f, a, b = shifted(te.var("n"), te.var("m")), np.ones(8, "float32"), np.zeros(8, "float32")
    with pytest.raises(ts.TVMError, match=words):
        f(a, b)
    assert not b.any()
    f(a, b[:7])
    assert b.sum() == 7


@pytest.mark.parametrize(
    ("shape", "action", "words"),
    [
        ((te.var("n"),), "vectorize", "its extent `n` is not a constant"),
        ((te.var("n"),), "unroll", "its extent `n` is not a constant"),
        ((limits.MAX_LANES + 1,), "vectorize", "the limit is 1024 lanes"),
        ((2**40,), "unroll", "the limit is 65536"),
        ((limits.MAX_UNROLLED, 2), "unroll", "131072 copies of its body"),
    ],
)
def test_the_limits_on_copies(shape, action, words, refused):
    B = te.compute(shape, lambda *i: 1, name="B")
    s = te.create_schedule(B.op)
    for axis in B.op.axis:
        getattr(s[B], action)(axis)
    refused(lambda: ts.build(s, [B]), rf"Stage B: cannot {action} i\d: .*{words}.*Split it")


def test_an_error_in_the_users_function_keeps_the_users_frames(g):
    for action in (lambda f: te.compute((2, 2), f), g.b.transform_layout):
        with pytest.raises(ZeroDivisionError) as caught:
            action(lambda i, j: 1 // 0)
        assert traceback.extract_tb(caught.tb)[-1].filename == __file__
    with pytest.raises(TypeError, match="factr"):
        g.d.split(g.i, factr=2)


def test_an_internal_failure_says_that_it_is_ours(g, monkeypatch):
    monkeypatch.setattr("tensorsched.te.lowering.Planner", lambda graph: {}[graph])
    with pytest.raises(InternalError, match="bug in tensorsched, not in your program") as caught:
        ts.build(g.s, [g.A, g.D])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_read_is_still_checked_when_its_value_is_a_constant():
    n = te.var("n")
    A = te.placeholder((n,), "int32", "A")
    ones = te.compute((12,), lambda i: te.const(1), name="ones")
    B = te.compute((n,), lambda i: A[i] + te.if_then_else(i % 2 == 0, ones[i * i], 0), name="B")
    s = te.create_schedule(B.op)
    s[ones].compute_inline()
    f = ts.build(s, [A, B])
    f(*np.zeros((2, 3), "int32"))
    with pytest.raises(ts.TVMError, match="out of bounds"):
        f(*np.zeros((2, 9), "int32"))
