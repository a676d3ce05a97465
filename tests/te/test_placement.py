"""Where stages run: attaching, caching, factoring, groups, and the regions that follow."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir
from tensorsched.testing import check
from tensorsched.tir.walk import statements


def realized(s, args):
    """The scope and shape of each intermediate, as a pass of phase 0 sees them."""
    found = {}

    def look(func):
        for stmt in statements(func.body):
            if isinstance(stmt, tir.BufferRealize):
                found[stmt.buffer.name] = (stmt.buffer.data.scope, [int(x.extent) for x in stmt.bounds])
        return func

    with ts.transform.PassContext(config={"tir.add_lower_pass": [(0, tir.transform.Apply(look))]}):
        ts.lower(s, args)
    return found


def stencil(read=lambda B, i, j: B[i, j] + B[i + 2, j + 1], shape=(8, 12)):
    A = te.placeholder((32, 32), "int32", "A")
    B = te.compute((32, 32), lambda i, j: A[i, j] + 1, name="B")
    C = te.compute(shape, lambda i, j: read(B, i, j), name="C")
    return te.create_schedule(C.op), A, B, C


@pytest.mark.parametrize(("site", "shape"), [(None, [10, 13]), (0, [3, 13]), (1, [3, 5]), (2, [3, 2])])
def test_a_region_is_the_box_that_is_read(site, shape, replays):
    s, A, B, C = stencil()
    s[C].split(C.op.axis[1], 4)
    s[B].compute_at(s[C], s[C].leaf_iter_vars[site or 0])
    assert s[B].attach_stage is s[C]
    if site is None:
        s[B].compute_root()
    assert realized(s, [A, C]) == {"B": ("global", shape)}
    check(s, [A, C])
    replays(s, [A, C])


def test_inlining_stores_nothing(replays):
    s, A, _, C = stencil()
    te.schedule.AutoInlineInjective(s)
    assert realized(s, [A, C]) == {}
    check(s, [A, C])
    replays(s, [A, C])


@pytest.mark.parametrize(
    ("scope", "site", "want"),
    [
        ("shared", 0, ("shared", [4, 8])),
        ("shared", 3, ("shared", [4, 8])),
        ("shared.dyn", 3, ("shared.dyn", [4, 8])),
        ("warp", 3, ("shared", [4, 1, 8])),
        ("local", 3, ("local", [1, 1])),
        ("local", 0, ("local", [1, 1])),
        ("", 0, ("shared", [4, 8])),
        ("", 3, ("local", [1, 1])),
    ],
)
def test_the_scope_decides_which_threads_a_region_spans(scope, site, want, on_gpu, replays):
    s, A, B, C = stencil(lambda B, i, j: B[i, j] * 2, (8, 16))
    axes = s[C].tile(*C.op.axis, 4, 8)
    s[C].fuse(*axes[:2])
    axes = s[C].leaf_iter_vars
    for axis, tag in zip(axes, ["blockIdx.x", "threadIdx.y", "threadIdx.x"], strict=True):
        s[C].bind(axis, te.thread_axis(tag))
    s[B].compute_at(s[C], axes[min(site, 2)])
    s[B].set_scope(scope)
    assert realized(s, [A, C]) == {"B": want}
    on_gpu(s, [A, C])
    replays(s, [A, C])


def test_the_lanes_of_a_warp_fill_and_share_its_memory(on_gpu):
    s, A, B, C = stencil(lambda B, i, j: B[i, 31 - j], (4, 32))
    x = te.thread_axis("threadIdx.x")
    s[C].bind(C.op.axis[0], te.thread_axis("threadIdx.y"))
    s[C].bind(C.op.axis[1], x)
    s[B].set_scope("warp")
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].bind(B.op.axis[1], x)
    on_gpu(s, [A, C])


def test_storage_align(text, replays):
    s, A, B, C = stencil(lambda B, i, j: B[j, i], (8, 8))
    s[B].storage_align(B.op.axis[0], 16, 1)
    assert "B[i + j * 17]" in text(s, [A, C])
    check(s, [A, C])
    replays(s, [A, C])


def gram():
    X, k = te.placeholder((4, 6), "int32", "X"), te.reduce_axis((0, 6), "k")
    G = te.compute((4, 4), lambda i, j: te.sum(X[i, k] * X[j, k], axis=k), name="G")
    return te.create_schedule(G.op), X, G


def test_cache_read_redirects_only_the_chosen_loads(replays):
    s, X, G = gram()
    s[s.cache_read(X, "local", [G], loads=[[0]])].compute_at(s[G], G.op.axis[0])
    assert realized(s, [X, G]) == {"X.local": ("global", [1, 6])}
    check(s, [X, G])
    replays(s, [X, G])


@pytest.mark.parametrize(
    "loads,message", [([[2]], "does not number"), ([[]], "does not number"), ([], "for each reader")]
)
def test_cache_read_refuses_loads_that_are_not_there(loads, message):
    s, X, G = gram()
    with pytest.raises(ts.TVMError, match=message):
        s.cache_read(X, "local", [G], loads=loads)


def test_cache_read_redirects_only_its_readers(replays):
    A = te.placeholder((4, 6), name="A")
    B, C = (te.compute((4, 6), lambda i, j: A[i, j] + 1, name=name) for name in "BC")
    s = te.create_schedule([B.op, C.op])
    readers = [B]
    cache = s.cache_read(A, "shared", readers)
    readers.append(C)  # Too late to matter, for the replay as well.
    assert (cache.name, list(cache.shape), list(map(str, cache.op.axis))) == (
        "A.shared",
        [4, 6],
        ["ax0", "ax1"],
    )
    assert (list(s[B].op.input_tensors), list(s[C].op.input_tensors)) == ([cache], [A])
    check(s, [A, B, C])
    replays(s, [A, B, C])


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (lambda stage, i, j: None, [8, 12]),
        (lambda stage, i, j: stage.reorder(j, i), [12, 8]),
        (lambda stage, i, j: stage.split(j, 5), [8, 3, 5]),
        (lambda stage, i, j: stage.fuse(i, j), [96]),
    ],
)
def test_a_write_cache_follows_the_loops(step, shape, replays):
    s, A, _, C = stencil()
    step(s[C], *C.op.axis)
    cache = s.cache_write(C, "local")
    assert (cache.name, list(cache.shape)) == ("C.local", shape)
    assert all(str(axis).endswith(".c") for axis in cache.op.axis)
    assert s[C].leaf_iter_vars == list(C.op.axis)
    s[cache].compute_at(s[C], C.op.axis[0])
    check(s, [A, C])
    replays(s, [A, C])


@pytest.mark.parametrize("chosen", ["both", "second"])
def test_a_write_cache_of_several_outputs(chosen, replays):
    A = te.placeholder((9,), name="A")
    B, C = te.compute((9,), lambda i: (A[i] + 1, A[i] * 2), name="B")
    s = te.create_schedule(B.op)
    cache = s.cache_write([B, C], "local")[1] if chosen == "both" else s.cache_write(C, "local")
    s[cache].compute_at(s[C], s[C].split(C.op.axis[0], 4)[0])
    check(s, [A, B, C])
    replays(s, [A, B, C])


@pytest.mark.parametrize(("place", "shape"), [(0, [4, 2, 3]), (1, [2, 4, 3]), (-1, [2, 3, 4])])
def test_rfactor(place, shape, replays):
    A, k = te.placeholder((2, 3, 10), "int32", "A"), te.reduce_axis((0, 10), "k")
    B = te.compute((2, 3), lambda i, j: te.sum(A[i, j, k], axis=k, init=100), name="B")
    s = te.create_schedule(B.op)
    s[B].split(B.op.axis[0], 2)
    partial = s.rfactor(B, s[B].split(k, 4)[1], factor_axis=place)
    assert (partial.name, list(partial.shape)) == ("B.rf", shape)
    assert [int(axis.dom.extent) for axis in s[B].leaf_iter_vars] == [2, 3, 4]
    s[partial].compute_at(s[B], s[B].op.axis[1])
    s[partial].vectorize(s[partial].op.axis[place])
    check(s, [A, B])
    replays(s, [A, B])


def chain(count):
    tensors = [te.placeholder((6, 8), "int32", "T0")]
    for n in range(1, count):
        tensors.append(te.compute((6, 8), lambda i, j: tensors[-1][i, 7 - j] + i, name=f"T{n}"))
    return te.create_schedule(tensors[-1].op), tensors


@pytest.mark.parametrize("include_inputs", [False, True])
def test_a_group_attaches_all_its_stages(include_inputs, replays):
    s, (A, B, C, D, E) = chain(5)
    group = s.create_group(outputs=D, inputs=B, include_inputs=include_inputs)
    group.compute_at(s[E], E.op.axis[0])
    assert [s[each].group is group for each in (B, C, D, E)] == [include_inputs, True, True, False]
    rows = {name: shape[0] for name, (_, shape) in realized(s, [A, E]).items()}
    assert rows == {"T1": 1 if include_inputs else 6, "T2": 1, "T3": 1}
    check(s, [A, E])
    replays(s, [A, E])


def test_groups_nest_and_take_in_caches(replays):
    s, (A, B, C, D, E) = chain(5)
    inner = s.create_group(C, B)
    outer = s.create_group(D, A)
    cache = s.cache_write(C, "local")
    assert s[cache].group is inner and inner.group is outer and s[B].group is outer
    outer.compute_at(s[E], E.op.axis[0])
    inner.compute_at(s[D], D.op.axis[1])
    assert realized(s, [A, E])["T2.local"][1] == [1, 1]
    check(s, [A, E])
    replays(s, [A, E])


def test_an_attached_output_is_written_whole(target):
    A = te.placeholder((10,), name="A")
    B = te.compute((10,), lambda i: A[i] + 1, name="B")
    C = te.compute((10,), lambda i: B[i] * 2, name="C")
    s = te.create_schedule([B.op, C.op])
    outer, inner = s[C].split(C.op.axis[0], 4)
    s[B].compute_at(s[C], outer)
    if target != "llvm":
        s[C].bind(outer, te.thread_axis("blockIdx.x"))
        s[C].bind(inner, te.thread_axis("threadIdx.x"))
    check(s, [A, B, C], target)


def test_an_intermediate_argument_is_filled_where_nothing_reads_it():
    s, A, B, C = stencil()
    check(s, [A, B, C])


def test_reduction_bounds_from_a_spatial_axis():
    A = te.placeholder((9,), "int32", "A")

    def prefix(i):
        k = te.reduce_axis((0, i + 1), "k")
        return te.sum(A[k], axis=k)

    B = te.compute((9,), prefix, name="B")
    s = te.create_schedule(B.op)
    s[B].reorder(s[B].split(B.op.reduce_axis[0], 4)[0], B.op.axis[0])
    check(s, [A, B])


def sparse_rows():
    starts, columns = te.placeholder((6,), "int32", "starts"), te.placeholder((9,), "int32", "columns")
    X = te.placeholder((7,), "int32", "X")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]), "k")
        return te.sum(X[columns[k]], axis=k)

    Y = te.compute((5,), row, name="Y")
    inputs = [[0, 0, 5, 6, 6, 9], [0, 1, 3, 4, 6, 2, 5, 6, 0], [1, 10, 100, 1000, 3, 30, 300]]
    return te.create_schedule(Y.op), [starts, columns, X, Y], [np.array(x, "int32") for x in inputs]


@pytest.mark.parametrize("step", ["plain", "split", "vectorized", "factored", "cached"])
def test_sparse_rows(step):
    s, args, inputs = sparse_rows()
    Y = args[-1]
    if step == "cached":
        s[s.cache_write(Y, "local")].compute_at(s[Y], s[Y].split(Y.op.axis[0], 2)[0])
    elif step == "vectorized":
        s[Y].vectorize(s[Y].split(Y.op.axis[0], 4)[1])
    elif step != "plain":
        s[Y].parallel(s[Y].split(Y.op.axis[0], 2)[0])
        inner = s[Y].split(Y.op.reduce_axis[0], 2)[1]
        if step == "factored":
            s.rfactor(Y, inner)
    check(s, args, inputs=inputs)


def test_sparse_rows_across_threads(on_gpu):
    s, args, inputs = sparse_rows()
    Y = args[-1]
    s[Y].bind(Y.op.axis[0], te.thread_axis("blockIdx.x"))
    s[Y].bind(s[Y].split(Y.op.reduce_axis[0], 4)[1], te.thread_axis("threadIdx.x"))
    on_gpu(s, args, inputs=inputs)


def test_a_sparse_row_that_ends_past_its_data_raises():
    s, args, inputs = sparse_rows()
    inputs[0][-1] = 10**9
    with pytest.raises(ts.TVMError, match="Y reads columns out of bounds"):
        ts.build(s, args)(*inputs, np.zeros(5, "int32"))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_symbolic_loop_inside_a_reduction_across_threads(is_cached, on_gpu):
    n, k = te.size_var("n"), te.reduce_axis((0, 21), "k")
    A = te.placeholder((3, n, 21), "int32", "A")
    B = te.compute((3, n), lambda i, j: te.sum(A[i, j, k], axis=k), name="B")
    s, (i, j) = te.create_schedule(B.op), B.op.axis
    cache = s.cache_read(A, "local", [B]) if is_cached else None
    (step, lane), (pair, element) = s[B].split(k, 8), s[B].split(j, 2)
    s[B].reorder(i, step, lane, pair, element)
    s[B].bind(i, te.thread_axis("blockIdx.x"))
    s[B].bind(lane, te.thread_axis("threadIdx.x"))
    if is_cached:
        s[cache].compute_at(s[B], pair)
    assert "B_partial[2]" in on_gpu(s, [A, B], sizes={"n": 5})


def test_replay_tells_namesakes_and_awkward_names_apart(replays):
    A = te.placeholder((te.var("n"),), name="s")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="lambda")
    C = te.compute(A.shape, lambda i: B[i] * 2, name="lambda")
    D = te.compute(A.shape, lambda i: C[i] - B[i], name="1 '\n")
    s = te.create_schedule(D.op)
    s[C].compute_inline()
    s[B].split(B.op.axis[0], np.int64(4))
    s[D].split(D.op.axis[0], A.shape[0] // 2 + 1)
    s.cache_read(A, "local", readers=[B.op])
    replays(s, [A, D])
