"""Hand-written code in a schedule: `tensorize` and `te.extern`."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir
from tensorsched.testing import check


def nest(buffer, value):
    """A loop, called `mine` so that it shows in the IR, that sets each `buffer[i]` to `value(i)`."""
    i = te.var("mine")
    return tir.For(i, 0, buffer.shape[0], tir.ForKind.SERIAL, buffer.vstore(i, value(i)))


def gemv(rows=4, depth=8, parts="body reset update", reduce=te.sum, is_strided=True):
    a, b = te.placeholder((depth,), "int32", "a"), te.placeholder((rows, depth), "int32", "b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows,), lambda i: reduce(a[k] * b[i, k], axis=k), name="c")
    strided = tir.decl_buffer(b.shape, "int32", "b", strides=[te.var("stride"), 1], offset_factor=1)

    def code(ins, outs):
        (x, y), (z,), step = ins, outs, te.var("step")
        reset = nest(z, lambda i: tir.const(0))
        add = nest(z, lambda i: z.vload(i) + x.vload(step) * y.vload([i, step]))
        update = tir.For(step, 0, depth, tir.ForKind.SERIAL, add)
        made = {"body": tir.SeqStmt([reset, update]), "reset": reset, "update": update}
        return [stmt if name in parts else None for name, stmt in made.items()]

    return te.decl_tensor_intrin(c.op, code, "gemv", binds={b: strided} if is_strided else None)


def product(columns=8, depth=16, steps=8, **options):
    A, B = te.placeholder((3, depth), "int32", "A"), te.placeholder((columns, depth), "int32", "B")
    k = te.reduce_axis((0, depth), "k")
    C = te.compute((3, columns), lambda i, j: te.sum(A[i, k] * B[j, k], axis=k, **options), name="C")
    s = te.create_schedule(C.op)
    tile = s[C].tile(C.op.axis[1], k, 4, steps)[2]
    return s, [A, B, C], tile


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [
        ((8, 8), "body"),
        ((8, 16), "body reset update"),
        ((8, 16), "update"),
        ((8, 8), "reset update"),
        ((10, 8), "body"),
        ((10, 19), "body reset update"),
        ((te.var("n"), te.var("m")), "reset update"),
    ],
)
def test_gemv(sizes, parts, text, replays):
    s, args, tile = product(*sizes)
    s[args[2]].tensorize(tile, gemv(parts=parts))
    ir = text(s, args)
    assert "mine" in ir
    assert ("k.inner" in ir) == (sizes not in [(8, 8), (8, 16)])  # Only a ragged tile keeps its loops.
    check(s, args, sizes={"n": 9, "m": 21} if isinstance(sizes[0], tir.Var) else None)
    replays(s, args)


def test_an_initial_value_takes_the_place_of_the_reset():
    s, args, tile = product(init=5)
    s[args[2]].tensorize(tile, gemv())
    check(s, args)


def test_an_intrinsic_of_symbolic_size(text):
    s, args, tile = product()
    s[args[2]].tensorize(tile, gemv(te.var("rows"), te.var("depth")))
    assert "mine" in text(s, args)
    check(s, args)


def test_an_intrinsic_in_a_kernel_on_shared_memory(on_gpu):
    s, args, tile = product()
    _, B, C = args
    i, column, step = s[C].leaf_iter_vars[:3]
    s[C].bind(i, te.thread_axis("blockIdx.x"))
    s[C].bind(column, te.thread_axis("threadIdx.x"))
    s[s.cache_read(B, "shared", [C])].compute_at(s[C], step)
    s[C].tensorize(tile, gemv())
    assert "mine" in on_gpu(s, args)


def scaled(scalar):
    """`C = A * scalar(row)`, tensorized with an intrinsic that first clears its output."""
    a, by = te.placeholder((4,), "int32", "a"), te.var("by")
    c = te.compute((4,), lambda i: a[i] * by, name="c")

    def code(ins, outs, scalars):
        (x,), (z,) = ins, outs
        return tir.SeqStmt([nest(z, lambda i: tir.const(0)), nest(z, lambda i: x.vload(i) * scalars[0])])

    intrinsic = te.decl_tensor_intrin(
        c.op, code, "scale", scalar_params=[by], default_buffer_params={"offset_factor": 1}
    )
    A = te.placeholder((3, 8), "int32", "A")
    C = te.compute((3, 8), lambda i, j: A[i, j] * scalar(i, j), name="C")
    s = te.create_schedule(C.op)
    s[C].tensorize(s[C].split(C.op.axis[1], 4)[1], intrinsic)
    return s, [A, C]


@pytest.mark.parametrize("scalar", [lambda i, j: 7, lambda i, j: i * i + 2, lambda i, j: j // 4 + 2])
def test_scalar_parameters(scalar, text):
    s, args = scaled(scalar)
    assert "mine" in text(s, args)
    check(s, args)


def test_hand_written_code_is_not_run_in_place():
    a = np.ones((3, 8), "int32")
    with pytest.raises(ts.TVMError, match="overlap"):
        ts.build(*scaled(lambda i, j: 7))(a, a)


def test_a_scalar_parameter_must_not_vary_in_the_tile(refused):
    refused(
        lambda: ts.lower(*scaled(lambda i, j: j)), "cannot tensorize j.inner with scale: the stage computes"
    )


def test_a_stencil_and_an_inlined_producer_match():
    a = te.placeholder((6,), "int32", "a")
    c = te.compute((4,), lambda i: a[i] * 2 - a[i + 2] * 2, name="c")
    code = lambda ins, outs: nest(outs[0], lambda i: (ins[0].vload(i) - ins[0].vload(i + 2)) * 2)
    A = te.placeholder((14,), "int32", "A")
    B = te.compute((14,), lambda i: A[i] * 2, name="B")
    C = te.compute((11,), lambda i: B[i + 1] - B[i + 3], name="C")
    s = te.create_schedule(C.op)
    s[B].compute_inline()
    s[C].tensorize(s[C].split(C.op.axis[0], 4)[1], te.decl_tensor_intrin(c.op, code))
    check(s, [A, C])


@pytest.mark.parametrize(
    ("intrinsic", "options", "words"),
    [
        ({"rows": 2}, {}, r"the loops cover \[1, 4\] of the axes \[i, j\], but it covers \[2\]. Split"),
        ({"reduce": te.max}, {}, "do not reduce alike. Declare it with the stage's reducer"),
        ({"parts": "body"}, {}, "the reduction goes on outside it, so it must return body, reset and update"),
        ({"is_strided": False}, {}, r"strides \[8, 1\], but B has \[16, 1\]. Declare it with strides="),
        ({}, {"where": te.var("flag") > 0}, "the stage computes .* where `.*flag.*`, but it declares"),
    ],
)
def test_mismatches(intrinsic, options, words, refused):
    s, args, tile = product(**options)
    s[args[2]].tensorize(tile, gemv(**intrinsic))
    refused(lambda: ts.lower(s, args), f"Stage C: cannot tensorize j.inner with gemv: .*{words}")


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda s, B, C, j, k: s[C].bind(j, te.thread_axis("threadIdx.x")), "must be unbound"),
        (lambda s, B, C, j, k: s[C].bind(k, te.thread_axis("threadIdx.x")), "a reduction across threads"),
        (
            lambda s, B, C, j, k: s[s.cache_read(B, "local", [C])].compute_at(s[C], j),
            "Stage C: cannot tensor",
        ),
        (lambda s, B, C, j, k: s[B].transform_layout(lambda j, k: [k, j]), "no transform_layout"),
    ],
)
def test_loops_that_cannot_be_replaced(step, words, refused):
    s, (A, B, C), tile = product()
    s[C].tensorize(tile, gemv())
    step(s, B, C, *s[C].leaf_iter_vars[-2:])
    refused(lambda: ts.lower(s, [A, B, C]), words)


def test_declarations_that_are_refused(refused):
    a = te.placeholder((4,), name="a")
    c = te.compute((4,), lambda i: a[i] + 1, name="c")
    refused(lambda: te.decl_tensor_intrin(c, None, "mine"), "mine must be declared on the operation")
    for parts in (None, [tir.Evaluate(0)] * 2, [None, None, tir.Evaluate(0)]):
        refused(lambda parts=parts: te.decl_tensor_intrin(c.op, lambda *_: parts), "must return a statement")


def first_column(A, **options):
    code = lambda ins, outs: nest(outs[0], lambda i: ins[0].vload([i, 0]) + 1)
    return te.extern((A.shape[0],), [A], code, name="E", **options)


def test_an_extern_reads_a_strided_argument():
    A = te.placeholder((te.var("n"), 3), "int32", "A")
    strided = lambda: tir.decl_buffer(A.shape, "int32", "A", strides=[te.var("row"), te.var("column")])
    E = first_column(A, in_buffers=[strided()])
    a, got = np.arange(60, dtype="int32").reshape(10, 6)[::2, 1::2], np.zeros(5, "int32")
    ts.build(te.create_schedule(E.op), [A, E], binds={A: strided()})(a, got)
    np.testing.assert_array_equal(got, a[:, 0] + 1)


def test_an_extern_between_stages_and_caches(replays):
    A = te.placeholder((5, 3), "int32", "A")
    B = te.compute((5, 3), lambda i, j: A[i, j] * 2, name="B")
    strided = tir.decl_buffer((5, 3), "int32", "B", strides=[te.var("row"), 1])
    E = first_column(B, in_buffers=strided)
    C = te.compute((5,), lambda i: E[4 - i], name="C")
    s = te.create_schedule(C.op)
    cache = s.cache_read(B, "global", [E])
    s[cache].storage_align(cache.op.axis[0], 8, 0)
    check(s, [A, C])
    replays(s, [A, C])


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        (((5, 4), "int32"), r"stands for a part of A of shape \[5, 3\]. Declare it with that shape"),
        (((5, 3), "int64"), "It needs the same dtype"),
    ],
)
def test_an_extern_buffer_must_fit_its_tensor(declared, words, refused):
    A = te.placeholder((5, 3), "int32", "A")
    E = first_column(A, in_buffers=[tir.decl_buffer(*declared)], dtype=declared[1])
    refused(lambda: ts.lower(te.create_schedule(E.op), [A, E]), f"Stage E: .*{words}")


def test_a_producer_of_an_extern_cannot_be_inlined(refused):
    B = te.compute((5, 3), lambda i, j: i + j, name="B")
    E = first_column(B)
    s = te.create_schedule(E.op)
    s[B].compute_inline()
    refused(lambda: ts.lower(s, [E]), "Stage B: cannot inline it: E needs its buffer. Use compute_root")


def test_intermediate_outputs_of_an_extern_may_differ_in_shape():
    A = te.placeholder((40,), "int32", "A")
    code = lambda ins, outs: tir.SeqStmt([nest(out, ins[0].vload) for out in outs])
    short, long = te.extern([(2,), (40,)], [A], code)
    C = te.compute((40,), lambda i: long[i] + short[i % 2], name="C")
    check(te.create_schedule(C.op), [A, C])
