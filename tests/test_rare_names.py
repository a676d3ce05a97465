"""The names, keywords and corners of TVM's API that the other tests have no occasion to use."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, tir, topi
from tensorsched.testing import check
from tensorsched.tir.walk import statements

X = np.arange(1, 13, dtype="float32").reshape(3, 4)
x, y = tir.Var("x"), tir.Var("y")


def run(outputs, inputs, *arrays, **options):
    """The values of `outputs`, as lists, under the plain schedule."""
    results = [np.zeros(topi.utils.get_const_tuple(each.shape), each.dtype) for each in outputs]
    s = te.create_schedule([each.op for each in outputs])
    ts.build(s, [*inputs, *outputs], **options)(*arrays, *results)
    return [each.tolist() for each in results]


def increment(shape, dtype="int32"):
    A = te.placeholder(shape, dtype, "A")
    B = te.compute(shape, lambda *i: A(*i) + tir.const(1, dtype), name="B")
    return te.create_schedule(B.op), A, B


def at_phase(phase, s, args):
    seen = []
    look = tir.transform.Apply(lambda func: seen.append(func) or func)
    with ts.transform.PassContext(config={"tir.add_lower_pass": [(phase, look)]}):
        ts.lower(s, args)
    return seen[0]


def found(kind, func):
    return [stmt for stmt in statements(func.body) if isinstance(stmt, kind)]


def needs_exactly(func, **limits):
    verify = tir.analysis.verify_gpu_code
    return verify(func, limits) and not any(verify(func, {key: n - 1}) for key, n in limits.items())


def test_default_names_and_dtypes():
    A, k = te.placeholder(4), te.reduce_axis(dom=(1, 4))
    B = te.compute(shape=4, fcompute=lambda i: A[i])
    assert (A.name, A.dtype, B.name, B.op.tag) == ("placeholder", "float32", "compute", "")
    assert (k.var.name, k.dom.min, k.dom.extent, te.var("n").dtype) == ("rv", 1, 3, "int32")
    s = te.create_schedule(B.op)
    assert list(ts.lower(inp=s, args=[A, B]).functions) == ["main"]
    assert ts.build(inputs=s, args=[A, B], runtime=None).entry_name == "default_function"
    assert (ts.nd.empty((2,)).dtype, ts.nd.array(arr=X).device) == ("float32", ts.cpu(0))
    context = ts.transform.PassContext.current()
    assert (context.opt_level, context.config) == (2, {})


def test_thread_axis_by_keyword_and_with_a_range():
    axis = te.thread_axis(dom=(0, 8), tag="threadIdx.y", name="row")
    assert (axis.var.name, axis.thread_tag, axis.dom.extent) == ("row", "threadIdx.y", 8)
    assert te.thread_axis("vthread", name="vx").var.name == "vx"
    s, A, B = increment((8,))
    s[B].bind(ivar=B.op.axis[0], thread_ivar=axis)
    (launch,) = found(tir.AttrStmt, at_phase(0, s, [A, B]))
    assert (launch.node, launch.attr_key, launch.value) == (axis, "thread_extent", 8)


def test_stage_methods_by_keyword():
    s, A, B = increment((8, 12))
    io, jo, ii, ji = s[B].tile(x_parent=B.op.axis[0], y_parent=B.op.axis[1], x_factor=2, y_factor=4)
    first, _ = s[B].split(parent=io, nparts=2)
    s[B].parallel(var=first)
    s[B].pragma(var=jo, pragma_type="mine", pragma_value=7)
    s[B].unroll(var=ii)
    s[B].vectorize(var=ji)
    func = at_phase(1, s, [A, B])
    loops = [(loop.kind.name, loop.extent) for loop in found(tir.For, func)]
    assert loops == [("PARALLEL", 2), ("SERIAL", 2), ("SERIAL", 3), ("UNROLLED", 2), ("VECTORIZED", 4)]
    assert [(each.attr_key, each.value) for each in found(tir.AttrStmt, func)] == [("pragma_mine", 7)]


def test_a_scan_and_an_extern_by_keyword():
    A, state = te.placeholder((3, 4)), te.placeholder((3, 4))
    first = te.compute((1, 4), lambda _, i: A[0, i])
    step = te.compute((3, 4), lambda t, i: state[t - 1, i] + A[t, i])
    S = te.scan(init=first, update=step, state_placeholder=state, inputs=[A], name="S")
    corner = lambda ins, outs: outs[0].vstore(begin=0, value=ins[0].vload(begin=[2, 3], dtype="float32"))
    E = te.extern(shape=(1,), inputs=[S], fcompute=corner, name="E", tag="corner", attrs={"row": 2})
    assert (S.op.name, E.op.name, E.op.tag, E.op.attrs["row"]) == ("S", "E", "corner", 2)
    assert run([S, E], [A], X) == [X.cumsum(0).tolist(), [24]]


def test_reducers_by_keyword():
    A, k = te.placeholder((3, 4)), te.reduce_axis((0, 4))
    product = te.comm_reducer(fcombine=lambda a, b: a * b, fidentity=lambda t: tir.const(1, t), name="p")
    P = te.compute(3, lambda i: product(A[i, k], axis=k, where=k < 2))
    M = te.compute(3, lambda i: te.min(expr=A[i, k], axis=k, where=k > 0, init=7.0))
    assert run([P, M], [A], X) == [[2, 30, 90], [2, 6, 7]]


def test_whole_tensors_with_scalars_on_either_side():
    A, R = te.placeholder((3, 4)), te.placeholder((4,))
    outputs = [2 + A, 2 - A, 2 * A, 24 / A, A / 2, -A, R[1] * A, A - R[1], np.float32(2) * A]
    expected = [2 + X, 2 - X, 2 * X, 24 / X, X / 2, -X, 2 * X, X - 2, 2 * X]
    np.testing.assert_allclose(run(outputs, [A, R], X, X[0]), expected, rtol=1e-6)


def test_a_buffer_with_its_own_data_strides_and_offset():
    data = tir.Var("memory", ts.ir.PointerType("float32", "global"))
    buffer = tir.decl_buffer((3, 2), "float32", "A", data=data, strides=[4, 2])
    assert isinstance(buffer, te.schedule.Buffer) and buffer.data is data
    assert (list(buffer.shape), list(buffer.strides), buffer.elem_offset) == ([3, 2], [4, 2], 0)
    _, A, B = increment((3, 2), "float32")
    assert run([B], [A], X[:, ::2], binds={A: buffer}) == [(X[:, ::2] + 1).tolist()]
    assert tir.decl_buffer(4, elem_offset=3).elem_offset == 3
    assert isinstance(tir.decl_buffer(4, offset_factor=2).elem_offset, tir.Var)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "Add": [-5, 4],
        "Sub": [-9, 0],
        "Mul": [-14, 4],
        "Div": [-3, 1],
        "Mod": [-1, 0],
        "FloorDiv": [-4, 1],
        "FloorMod": [1, 0],
        "Min": [-7, 2],
        "Max": [2, 2],
        "EQ": [0, 1],
        "NE": [1, 0],
        "LT": [1, 0],
        "LE": [1, 1],
        "GT": [0, 0],
        "GE": [0, 1],
    }.items(),
)
def test_binary_nodes_made_directly(name, values):
    node, A = getattr(tir, name), te.placeholder(2, "int32")
    assert node(x, y).a is x and node(x, y).b is y
    B = te.compute(2, lambda i: node(A[i], tir.IntImm("int32", 2)))
    assert run([B], [A], np.int32([-7, 2])) == [values]


def test_let_and_immediates():
    half, v = tir.FloatImm("float32", 0.5), tir.Var("v", "float32")
    assert (half.dtype, half.value, tir.StringImm("text").value) == ("float32", 0.5, "text")
    A = te.placeholder(4)
    B = te.compute(4, lambda i: tir.Let(var=v, value=A[i] + half, body=v * v))
    assert run([B], [A], X[0]) == [[2.25, 6.25, 12.25, 20.25]]


def test_statements_by_keyword_keep_their_fields():
    A, body = tir.decl_buffer(4, "int32", "A"), tir.Evaluate(value=x)
    for kind, fields in {
        tir.For: {"loop_var": x, "min": y, "extent": y + 1, "kind": tir.ForKind.UNROLLED, "body": body},
        tir.AttrStmt: {"node": x, "attr_key": "mine", "value": y, "body": body},
        tir.LetStmt: {"var": x, "value": y, "body": body},
        tir.IfThenElse: {"condition": x < y, "then_case": body, "else_case": tir.Evaluate(y)},
        tir.While: {"condition": x < y, "body": body},
    }.items():
        stmt = kind(**fields)
        assert all(getattr(stmt, name) is value for name, value in fields.items())
    store = tir.BufferStore(buffer=A, value=tir.BufferLoad(buffer=A, indices=[y]), indices=[x])
    assert (store.buffer, list(store.indices), list(store.value.indices)) == (A, [x], [y])
    space = tir.Allocate(buffer_var=A.data, dtype="int32", extents=[4], condition=True, body=store)
    assert (space.buffer_var, space.dtype, list(space.extents), space.body) == (A.data, "int32", [4], store)
    assert list(tir.SeqStmt(seq=[body, store]).seq) == [body, store]


def test_the_builder_and_the_functors_by_keyword():
    ib = tir.ir_builder.create()
    p = ib.pointer(content_type="int64", name="p")
    with ib.for_range(begin=2, end=5, name="n", dtype="int64", kind="unroll") as n:
        p[n] = n
    shorten = lambda loop: tir.For(loop.loop_var, loop.min, 1, loop.kind, loop.body)
    loop = tir.stmt_functor.ir_transform(ib.get(), preorder=None, postorder=shorten, only_enable=["tir.For"])
    assert (loop.loop_var.name, loop.loop_var.dtype, loop.min, loop.extent) == ("n", "int64", 2, 1)
    assert loop.kind == tir.ForKind.UNROLLED and loop.body.buffer.data.name == "p"


def test_a_bare_register_func_gets_arrays_strings_and_scalars():
    got = []

    @ts.register_func
    def rare_names_record(array, *rest):
        got.extend([type(array), *rest])
        array.copyfrom(np.int32([5]))

    call = lambda ins, outs: tir.call_packed("rare_names_record", outs[0], "text", 3, 0.5)
    assert run([te.extern((1,), [], call, dtype="int32")], []) == [[5]]
    assert got == [ts.nd.NDArray, "text", 3, 0.5]


def test_absent_devices_can_be_named():
    devices = [ts.device(name, 0) for name in ("metal", "vulkan -from_device=0", "rocm")]
    assert [(each.device_type, each.exist) for each in devices] == [(8, False), (7, False), (10, False)]
    assert [ts.device(name).device_type for name in ("llvm", "c", "cuda", "nvptx")] == [1, 1, 2, 2]


def test_the_older_ctx_keyword(dev):
    array = ts.nd.array(X, ctx=dev)
    assert array.device == dev and array.numpy().tolist() == X.tolist()


named = ts.testing.parameter(10, 20, ids=["ten", "twenty"])


def test_the_ids_of_a_parameter(named, request):
    assert request.node.callspec.id == {10: "ten", 20: "twenty"}[named]


def test_topi_by_keyword():
    A, I, Bias = te.placeholder((3, 4)), te.placeholder((3, 1), "int32"), te.placeholder(4)
    cases = {
        topi.concatenate(a_tuple=(A, A), axis=1): np.hstack([X, X]),
        topi.take(a=A, indices=I, axis=1, batch_dims=1): np.float32([[1], [7], [12]]),
        topi.sum(data=A, axis=0, keepdims=True): X.sum(0, keepdims=True),
        topi.argmin(data=A, axis=1, keepdims=True): np.zeros((3, 1)),
        topi.nn.matmul(A, A, bias=Bias, transpose_a=True): X.T @ X + X[0],
        topi.nn.matmul(A, A, out_dtype="float64", transpose_b=True): X @ X.T,
        topi.transform.reshape(topi.math.cast(A, "int8"), (2, 6)): X.reshape(2, 6),
    }
    got = run(list(cases), [A, I, Bias], X, np.int32([[-1], [2], [9]]), X[0])
    assert got == [each.tolist() for each in cases.values()]
    assert [each.dtype for each in list(cases)[-2:]] == ["float64", "int8"]


@pytest.mark.parametrize("family", ["generic", "x86", "cuda"])
def test_schedule_pool_and_windows_by_keyword(family):
    A, W = te.placeholder((1, 1, 3, 4)), te.placeholder((1, 1, 1, 1))
    C = topi.nn.conv2d(input=A, filter=W, strides=1, padding=0, dilation=1)
    window = {"kernel": (2, 2), "stride": (2, 2), "dilation": (1, 1), "padding": (0, 0, 0, 0)}
    P = topi.nn.pool2d(data=C, **window, pool_type="max", ceil_mode=True, layout="NCHW")
    s = getattr(topi, family).schedule_pool(outs=P, layout="NCHW")
    assert bool(found(tir.AttrStmt, at_phase(0, s, [A, W, P]))) == (family == "cuda")
    if family != "cuda":
        pooled = np.zeros((1, 1, 2, 2), "float32")
        ts.build(s, [A, W, P])(X[None, None], np.full((1, 1, 1, 1), 2, "float32"), pooled)
        assert pooled.ravel().tolist() == [12, 16, 20, 24]


def test_a_graph_without_a_reduction_is_one_kernel_under_the_reduce_schedule():
    A, B = te.placeholder((1,)), te.placeholder((1,))
    C = topi.identity(topi.logical_or(topi.less(A, B), topi.less(B, A)))
    func = at_phase(2, topi.testing.get_reduce_schedule("cuda")(C), [A, B, C])
    assert C.dtype == "bool" and needs_exactly(func, max_kernels=1) and not found(tir.Allocate, func)


@pytest.mark.parametrize(
    ("scope", "dtype", "limits"),
    [
        ("shared", "float32", {"max_shared_memory_per_block": 512, "max_threads_per_block": 128}),
        ("shared", "int8x4", {"max_shared_memory_per_block": 512}),
        ("local", "float32", {"max_local_memory_per_block": 512, "max_threads_per_block": 1}),
    ],
)
def test_the_memory_that_a_cache_needs(scope, dtype, limits):
    s, A, B = increment((1024,), dtype)
    cache = s.cache_read(tensor=A, scope=scope, readers=[B])
    block, thread = s[B].split(B.op.axis[0], 128)
    s[cache].compute_at(parent=s[B], scope=block)
    s[B].bind(block, te.thread_axis("blockIdx.x"))
    if scope == "shared":
        s[B].bind(thread, te.thread_axis("threadIdx.x"))
    assert needs_exactly(at_phase(2, s, [A, B]), **limits)


def test_two_stages_with_only_their_inner_axes_bound_are_two_kernels(on_gpu):
    _, A, B = increment((4, 32))
    C = B * 2
    s = te.create_schedule(C.op)
    for each in (B, C):
        s[each].bind(each.op.axis[1], te.thread_axis("threadIdx.x"))
    func = at_phase(2, s, [A, C])
    assert needs_exactly(func, max_kernels=2, max_thread_x=32)
    assert [loop.extent for loop in found(tir.For, func)] == [4, 4]
    on_gpu(s, [A, C])


@pytest.mark.parametrize("phase", [1, 2])
@pytest.mark.parametrize(("name", "extent"), [("vthread", 16), ("vx", 4)])
def test_the_limit_on_virtual_threads_sees_a_schedule(phase, name, extent):
    s, A, B = increment((8, extent))
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
    s[B].bind(B.op.axis[1], te.thread_axis("vthread", name=name))
    assert needs_exactly(at_phase(phase, s, [A, B]), max_vthread=extent)


@pytest.mark.parametrize(("dtype", "lanes", "size"), [("float32", 64, 256), ("float16", 8, 16)])
def test_the_limit_on_vectors_sees_a_schedule(dtype, lanes, size):
    s, A, B = increment((4, lanes), dtype)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.z"))
    s[B].vectorize(B.op.axis[1])
    assert needs_exactly(at_phase(2, s, [A, B]), max_vector_bytes=size, max_thread_z=4)


@pytest.mark.parametrize(("scope", "size"), [("wmma.matrix_a", 1), ("local", 1), ("shared", 8)])
def test_a_wmma_scope_is_as_private_as_local(scope, size):
    s, A, B = increment((8,))
    cache = s.cache_read(A, scope, [B])
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    s[cache].compute_at(s[B], B.op.axis[0])
    (region,) = found(tir.BufferRealize, at_phase(0, s, [A, B]))
    assert [each.extent for each in region.bounds] == [size]


def test_a_vectorized_loop_of_symbolic_extent():
    s, A, B = increment((te.var("n"),))
    s[B].vectorize(B.op.axis[0])
    with pytest.raises(ts.TVMError, match="vectorize"):
        ts.lower(s, [A, B])


def test_a_select_that_could_read_out_of_range_reads_only_its_branch():
    A = te.placeholder(4)
    B = te.compute(5, lambda i: tir.Select(i > 0, A[i - 1], 0.0))
    check(te.create_schedule(B.op), [A, B])
    assert run([B], [A], X[0]) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("offset", [3, -1, x + 1])
def test_an_argument_cannot_be_bound_at_an_offset(offset):
    s, A, B = increment((4,))
    buffer = tir.decl_buffer(4, "int32", "B", elem_offset=offset)
    with pytest.raises(ts.TVMError, match=r"B cannot have the elem_offset .* Pass a slice"):
        ts.build(s, [A, B], binds={B: buffer})
    with pytest.raises(ts.TVMError, match="B cannot have the elem_offset"):
        ts.build(tir.PrimFunc([buffer, x], buffer.vstore(3, 1)))


def test_a_variable_offset_of_an_argument_is_zero():
    _, A, B = increment((4,), "float32")
    assert run([B], [A], X[1], binds={A: tir.decl_buffer(4, offset_factor=16)}) == [[6, 7, 8, 9]]


@pytest.mark.parametrize("kind", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_thread_tag_with_two_extents_warns_and_then_raises(kind):
    if not ts.testing.device_enabled(kind):
        pytest.skip(f"There is no {kind} device.")
    s, A, B = increment((8, 7))
    for axis in B.op.axis:
        s[B].bind(axis, te.thread_axis("threadIdx.x"))
    assert not tir.analysis.verify_gpu_code(at_phase(2, s, [A, B]), {})
    with pytest.warns(UserWarning, match="extents 8 and 7"):
        f = ts.build(s, [A, B], kind)
    with pytest.raises(ts.TVMError, match="extents 8 and 7"):
        f(*(ts.nd.empty((8, 7), "int32", ts.device(kind)) for _ in "AB"))


def test_config_keys_that_change_nothing():
    s, A, B = increment((4,))
    config = {
        "tir.InjectDoubleBuffer": {"split_loop": 2},
        "tir.UnrollLoop": {"auto_max_depth": 8, "auto_max_extent": 8},
        **dict.fromkeys(("tir.detect_global_barrier", "tir.disable_cse_tir", "tir.use_async_copy"), True),
    }
    with ts.transform.PassContext(config=config):
        text = str(ts.lower(s, [A, B]))
    assert text == str(ts.lower(s, [A, B]))


def test_get_pad_tuple():
    pads = [topi.nn.get_pad_tuple(each, (3, 5)) for each in (1, (1, 2), (1, 2, 3, 4), "SAME", "VALID")]
    assert pads == [(1, 1, 1, 1), (1, 2, 1, 2), (1, 2, 3, 4), (1, 2, 1, 2), (0, 0, 0, 0)]
