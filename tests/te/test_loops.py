"""The primitives that shape a stage's own loops."""

import re
import sys

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir
from tensorsched.testing import check
from tensorsched.tir.walk import statements


def doubled(*shape):
    A = te.placeholder(shape, "int32", "A")
    B = te.compute(shape, lambda *i: A[i] * 2, name="B")
    return te.create_schedule(B.op), A, B


def loops(s, args):
    body = ts.lower(s, args, simple_mode=True)["main"].body
    return [(str(x.loop_var), int(x.extent)) for x in statements(body) if isinstance(x, tir.For)]


@pytest.mark.parametrize(("how", "extents"), [("factor", [3, 4]), ("nparts", [4, 3])])
def test_split(how, extents, replays):
    s, A, B = doubled(10)
    outer, inner = s[B].split(B.op.axis[0], **{how: 4})
    assert loops(s, [A, B]) == list(zip(["i0.outer", "i0.inner"], extents, strict=True))
    assert s[B].leaf_iter_vars == [outer, inner]
    assert s[B.op].all_iter_vars == [B.op.axis[0], outer, inner]
    check(s, [A, B])
    replays(s, [A, B])


@pytest.mark.parametrize("size", [10, 12])
def test_disable_predication_drops_only_an_idle_guard(size, text, replays):
    s, A, B = doubled(size)
    s[B].split(B.op.axis[0], 4, disable_predication=True)
    assert ("if " in text(s, [A, B])) == (size == 10)
    check(s, [A, B])
    replays(s, [A, B])


def test_a_symbolic_factor(replays):
    factor = te.size_var("factor")
    s, A, B = doubled(10)
    s[B].split(B.op.axis[0], factor + 1)
    check(s, [A, B, factor], sizes={"factor": 2})
    replays(s, [A, B, factor])


def test_tile_reorder_and_fuse(replays):
    s, A, B = doubled(6, 20)
    xo, yo, xi, yi = s[B].tile(*B.op.axis, 2, 5)
    assert loops(s, [A, B]) == [("i0.outer", 3), ("i1.outer", 4), ("i0.inner", 2), ("i1.inner", 5)]
    s[B].reorder(yi, xi)
    s[B].parallel(s[B].fuse(xo, yo))
    s[B].unroll(xi)
    assert loops(s, [A, B]) == [("i0.outer.i1.outer.fused", 12), ("i1.inner", 5), ("i0.inner", 2)]
    check(s, [A, B])
    replays(s, [A, B])


def test_fusing_nothing_gives_a_scalar_a_loop(on_gpu, replays):
    s, A, B = doubled()
    s[B].bind(s[B].fuse(), te.thread_axis("blockIdx.x"))
    on_gpu(s, [A, B])
    replays(s, [A, B])


def test_a_reduction_starts_outside_its_outermost_reduction_loop():
    A, k = te.placeholder((2, 3, 5), name="A"), te.reduce_axis((0, 5), "k")
    B = te.compute((2, 3), lambda i, j: te.sum(A[i, j, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].reorder(k, B.op.axis[1])
    assert [extent for _, extent in loops(s, [A, B])] == [2, 3, 5, 3]
    check(s, [A, B])


def test_pragmas(text, replays):
    s, A, B = doubled(3, 4, 8)
    i, j, k = B.op.axis
    s[B].pragma(i, "mine", "hello")
    s[B].pragma(i, "bare")
    s[B].pragma(j, "unroll")
    s[B].pragma(k, "vectorize")
    mine = ts.lower(s, [A, B])["main"].body
    assert (mine.attr_key, mine.value.value, mine.node) == ("pragma_mine", "hello", i)
    assert (mine.body.attr_key, mine.body.value) == ("pragma_bare", 1)
    unrolled = mine.body.body.body
    assert unrolled.kind is tir.ForKind.UNROLLED and unrolled.body.value.dtype == "int32x8"
    check(s, [A, B])
    replays(s, [A, B])


@pytest.mark.parametrize("target", ["llvm", "c"])
@pytest.mark.parametrize("columns", [40, te.var("m")])
def test_prefetch(target, columns, text, replays):
    s, A, B = doubled(5, columns)
    s[B].prefetch(A, B.op.axis[0], 2)
    if isinstance(columns, int):
        assert loops(s, [A, B]) == [("i0", 5), ("A.line1", 3), ("i1", 40)]
        assert re.search(r"prefetch\(.*A\[.* \+ 80\]", text(s, [A, B]))
    assert "prefetch" in check(s, [A, B], target).get_source()
    replays(s, [A, B])


def test_prefetching_a_gather_reads_no_index_past_the_end(text):
    A, I = te.placeholder((9, 32), name="A"), te.placeholder((4,), "int32", "I")
    B = te.compute((4, 32), lambda i, j: A[I[i], j], name="B")
    s = te.create_schedule(B.op)
    s[B].prefetch(A, B.op.axis[0], 1000000)
    assert not re.search(r"prefetch.*I\[", text(s, [A, I, B]))
    check(s, [A, I, B], inputs=[np.ones((9, 32), "float32"), np.array([8, 0, 3, 3], "int32")])


def test_prefetch_does_nothing_in_a_kernel(on_gpu):
    s, A, B = doubled(4, 8, 8)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    s[B].prefetch(A, B.op.axis[1], 1)
    assert "prefetch" not in on_gpu(s, [A, B])


LAYOUTS = {
    "transposed": (lambda i, j: [j, i], lambda x: x.T),
    "blocked": (lambda i, j: [j // 4, i, j % 4], lambda x: x.reshape(6, 2, 4).transpose(1, 0, 2)),
    "separated": (lambda i, j: [j, te.AXIS_SEPARATOR, i], lambda x: x.T),
    "fused": (lambda i, j: [j * 6 + i], lambda x: x.T.ravel()),
    "mixed": (
        lambda i, j: [j // 2 % 2 * 6 + i, j // 4, j % 2],
        lambda x: x.reshape(6, 2, 2, 2).transpose(2, 0, 1, 3).reshape(12, 2, 2),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("side", ["input", "output"])
def test_the_layout_of_an_argument_is_that_of_its_array(name, side, replays):
    layout, stored = LAYOUTS[name]
    s, A, B = doubled(6, 8)
    a = np.arange(48, dtype="int32").reshape(6, 8)
    if side == "input":
        assert s[A].transform_layout(layout) is None
        a, want = stored(a).copy(), a * 2
    else:
        assert s[B].transform_layout(layout) == s[B].leaf_iter_vars
        want = stored(a * 2)
        assert [extent for _, extent in loops(s, [A, B])] == list(want.shape)
    got = np.zeros(want.shape, "int32")
    ts.build(s, [A, B])(a, got)
    np.testing.assert_array_equal(got, want)
    replays(s, [A, B])


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("columns", [10, te.var("m")])
def test_a_padded_layout_of_an_intermediate(is_attached, columns, replays):
    _, A, B = doubled(6, columns)
    C = te.compute((5, columns), lambda i, j: B[i, j] + B[i + 1, j], name="C")
    s = te.create_schedule(C.op)
    s[B].vectorize(s[B].transform_layout(lambda i, j: [j // 4, i, j % 4])[-1])
    if is_attached:
        s[B].compute_at(s[C], C.op.axis[0])
    check(s, [A, C])
    replays(s, [A, C])


def test_normalize_keeps_the_schedule(text):
    s, A, B = doubled(10)
    s[B].split(B.op.axis[0], 4)
    assert text(s.normalize(), [A, B]) == text(s, [A, B])
    assert [stage.op for stage in s.stages] == [A.op, B.op] and s.outputs == [B.op]


def test_a_refused_step_changes_nothing(text):
    s, A, B = doubled(6, 8)
    s[B].bind(B.op.axis[1], te.thread_axis("vthread"))
    before = text(s, [A, B]), s.as_python()
    for step in (
        lambda: s[B].tile(*B.op.axis, 2, 2),
        lambda: s[B].transform_layout(lambda i, j: [i * 8 + j]),
    ):
        with pytest.raises(ts.TVMError):
            step()
        assert (text(s, [A, B]), s.as_python()) == before


@pytest.mark.parametrize("size", [3, 4, 10])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_shifted_last_piece_takes_each_element_and_term_once(size, is_symbolic, replays):
    n = te.var("n") if is_symbolic else size
    A, k = te.placeholder((n, n), "int32", "A"), te.reduce_axis((0, n), "k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], k), name="B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], 4, shift_last=True)
    steps, _ = s[B].split(k, 4, shift_last=True)
    s[B].reorder(steps, outer, inner)
    ts.testing.check(s, [A, B], sizes={"n": size} if is_symbolic else {})
    replays(s, [A, B])


def test_what_is_attached_in_a_shifted_piece_has_no_guard(text):
    A = te.placeholder((10,), name="A")
    B = te.compute((10,), lambda i: A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    cache = s.cache_read(A, "local", [B])
    s[cache].compute_at(s[B], s[B].split(B.op.axis[0], 4, shift_last=True)[0])
    filling, _ = text(s, [A, B]).split("for i.inner")
    assert "min(i.outer * 4, 6)" in filling and "if" not in filling
    ts.testing.check(s, [A, B])


@pytest.mark.parametrize("size,wanted", [(5, "small"), (12, "even"), (13, "usual")])
def test_a_call_takes_the_first_version_that_its_sizes_meet(size, wanted, replays):
    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] * 2, name="B")
    s = te.create_schedule(B.op)
    versions = {"small": s.specialize(n < 8), "even": s.specialize(te.any(n % 2 == 0, n == 5)), "usual": s}
    for name, version in versions.items():
        version[B].pragma(version[B].split(B.op.axis[0], len(name))[0], "version", name)
    replays(s, [A, B])
    taken = []
    ts.register_func("tests.version", taken.append, override=True)

    def announce(stmt):
        return tir.SeqStmt([tir.Evaluate(tir.call_packed("tests.version", stmt.value)), stmt.body])

    step = tir.transform.Apply(
        lambda f: f.with_body(tir.stmt_functor.ir_transform(f.body, None, announce, ["tir.AttrStmt"]))
    )
    with ts.transform.PassContext(config={"tir.add_lower_pass": [(1, step)]}):
        ts.testing.check(s, [A, B], sizes={"n": size})
    assert taken == [wanted]


def test_a_version_cannot_depend_on_data_or_on_a_loop(refused):
    A = te.placeholder((4,), name="A")
    B = te.compute((4,), lambda i: A[i] * 2, name="B")
    for condition in (A[0] > 0, B.op.axis[0] < 2):
        refused(lambda c=condition: te.create_schedule(B.op).specialize(c), "a call's sizes do not decide")


def test_resident_blocks_become_launch_bounds(refused):
    A = te.placeholder((4, 64), name="A")
    B = te.compute((4, 64), lambda i, j: A[i, j] * 2, name="B")
    s, (i, j) = te.create_schedule(B.op), B.op.axis
    refused(lambda: s[B].pragma(i, "resident_blocks", 0), "needs a count from 1 to 32")
    s[B].pragma(i, "resident_blocks", 3)
    ts.testing.check(s, [A, B])
    s[B].bind(i, te.thread_axis("blockIdx.x"))
    s[B].bind(j, te.thread_axis("threadIdx.x"))
    assert "__launch_bounds__(64, 3)" in ts.build(s, [A, B], "cuda").imported_modules[0].get_source()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are not deferred.")
def test_the_annotations_of_a_definition_are_not_evaluated():
    scope = {}
    exec("def element(row: Index, *rest) -> Value: return row", scope)
    assert [axis.var.name for axis in te.compute((2, 3), scope["element"]).op.axis] == ["row", "i1"]
