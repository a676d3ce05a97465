"""Programs that write or rewrite the IR themselves."""

import numpy as np
import pytest

import tensorsched as tvm
from tensorsched import te, tir


def extern(inputs, write, shape=None, dtype=None):
    """The schedule and the arguments for a kernel that `write(ib, *pointers)` emits."""

    def body(ins, outs):
        ib = tir.ir_builder.create()
        write(ib, *map(ib.buffer_ptr, (*ins, *outs)))
        return ib.get()

    output = te.extern(shape or inputs[0].shape, inputs, body, name="out", dtype=dtype)
    return te.create_schedule(output.op), [*inputs, output]


def test_a_pass_that_vectorizes_loops():
    loops = []

    def find(op):
        if isinstance(op, tir.For) and isinstance(op.extent, tir.IntImm) and op.extent.value % 8 == 0:
            loops.append(op)

    def split(op):
        if op not in loops:
            return None
        outer, inner = (te.var(f"{op.loop_var.name}.{part}") for part in ("outer", "inner"))
        body = tir.stmt_functor.substitute(op.body, {op.loop_var: outer * 8 + inner})
        body = tir.For(inner, 0, 8, tir.ForKind.VECTORIZED, body)
        return tir.For(outer, 0, op.extent.value // 8, tir.ForKind.SERIAL, body)

    @tir.transform.prim_func_pass(opt_level=0)
    def vectorize(f, mod, ctx):
        tir.stmt_functor.post_order_visit(f.body, find)
        return f.with_body(tir.stmt_functor.ir_transform(f.body, None, split, ["tir.For"]))

    n = tir.const(128, "int32")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    c = te.compute((n,), lambda i: a[i] + b[i], name="c")
    s, stores = te.create_schedule(c.op), []
    with tvm.transform.PassContext(config={"tir.add_lower_pass": [(1, vectorize)]}):
        lowered = tvm.lower(s, [a, b, c])
        tvm.testing.check(s, [a, b, c])
    tir.stmt_functor.post_order_visit(lowered["main"].body, stores.append)
    assert [each.value.dtype for each in stores if isinstance(each, tir.BufferStore)] == ["float32x8"]


def test_lowered_modules_are_built_together():
    A = te.placeholder((4,), "int32", "A")
    modules = [
        tvm.lower(te.create_schedule(B.op), [A, B], name=f) for B, f in ((A + 1, "next"), (A * 2, "twice"))
    ]
    library = tvm.driver.build([tir.transform.Simplify()(each) for each in modules], target="llvm")
    a, b, c = (tvm.nd.array(np.arange(4, dtype="int32")) for _ in range(3))
    library["next"](a, b)
    library["twice"](b, c)
    assert c.numpy().tolist() == [2, 4, 6, 8]


def test_options_that_mean_nothing_here_change_nothing():
    A = te.placeholder((4,), name="A")
    B = te.compute((4,), lambda i: tir.pow(A[i], 2), name="B")
    s = te.create_schedule(B.op)
    text = str(tvm.lower(s, [A, B]))
    config = {"tir.UnrollLoop": {"auto_max_depth": 8}, "tir.InjectDoubleBuffer": {"split_loop": 2}}
    with tvm.transform.PassContext(config=config):
        assert tvm.lower(s, [A, B]).script(show_meta=True) == tvm.lower(s, [A, B]).astext() == text


def test_pytorch_calls_a_module():
    torch = pytest.importorskip("torch")
    A = te.placeholder((3,))
    B, b = A + 1.0, torch.zeros(3)
    tvm.contrib.dlpack.to_pytorch_func(tvm.build(te.create_schedule(B.op), [A, B]))(torch.ones(3), b)
    assert b.tolist() == [2, 2, 2]


def test_simplifying_indices():
    x, analyzer = te.var("x"), tvm.arith.Analyzer()
    tvm.ir.assert_structural_equal(analyzer.simplify(x // 4 * 4 + x % 4), x)
    analyzer.bind(x, tvm.ir.Range(0, 8))
    assert analyzer.can_prove(x // 8 == 0) and not analyzer.can_prove(x < 7)
    assert analyzer.can_prove_equal((x + 8) % 8, x)


def test_a_while_loop_in_a_parallel_loop():
    def collatz_steps(ib, start, steps):
        with ib.for_range(0, 9, kind="parallel") as i:
            value = ib.allocate("int32", (1,), name="value", scope="local")
            value[0], steps[i] = start[i], 0
            with ib.while_loop(value[0] > 1):
                with ib.if_scope(tir.floormod(value[0], 2) == 1):
                    value[0] = 3 * value[0] + 1
                with ib.else_scope():
                    value[0] = value[0] >> 1
                steps[i] += 1

    out = tvm.nd.empty((9,), "int32")
    tvm.build(*extern([te.placeholder((9,), "int32")], collatz_steps))(np.arange(1, 10, dtype="int32"), out)
    assert out.numpy().tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]


def test_vector_loads_and_stores():
    A = te.placeholder((8,), name="A")

    def body(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, 2) as i:
            vector = ins[0].vload(i * 4, "float32x4") + tir.const(1, "float32x4")
            ib.emit(outs[0].vstore(i * 4, tir.Shuffle([vector], [3, 2, 1, 0])))
        return ib.get()

    B, b = te.extern(A.shape, [A], body), np.zeros(8, "float32")
    tvm.build(te.create_schedule(B.op), [A, B])(np.arange(8, dtype="float32"), b)
    assert b.tolist() == [4, 3, 2, 1, 8, 7, 6, 5]


def test_an_extern_with_declared_buffers():
    A = te.placeholder((4,), "int32", "A")
    source = tir.decl_buffer(A.shape, A.dtype, "source", data_alignment=4, elem_offset=0)
    result = tir.decl_buffer((1,), "int32", "result")

    def first_outlier(ins, outs):
        assert ins[0] is source and outs[0] is result
        value = source[result[0]]
        goes_on = tir.And(result[0] < 3, tir.Not(tir.Or(value < 0, value > 9)))
        assert isinstance(goes_on, tir.PrimExpr) and tir.exp(value).op.same_as(tvm.ir.Op.get("tir.exp"))
        body = tir.SeqStmt([result.vstore(0, 0), tir.While(goes_on, result.vstore(0, result[0] + 1))])
        assert [type(each) for each in tir.stmt_list(body)] == [tir.BufferStore, tir.While]
        return body

    B, b = te.extern((1,), [A], first_outlier, in_buffers=source, out_buffers=result), np.int32([7])
    module = tvm.build(te.create_schedule(B.op), [A, B], target="llvm", target_host="llvm")
    module["default_function"](np.int32([3, 4, 12, 5]), b)
    assert b.tolist() == [2]


def test_a_function_made_of_nodes_returns_early():
    out, n, i, square = tir.decl_buffer((5,), "int32", "out"), te.var("n"), te.var("i"), te.var("square")
    store = tir.LetStmt(square, i * i, tir.BufferStore(out, square, [i]))
    body = tir.SeqStmt([tir.IfThenElse(i >= n, tir.Evaluate(tir.ret(0)), None), store])
    func = tir.PrimFunc([out, n], tir.For(i, 0, 5, tir.ForKind.SERIAL, body)).with_attr(
        "global_symbol", "squares"
    )
    result = np.full(5, -1, "int32")
    tvm.build(tvm.IRModule({"squares": func}), target="llvm")(result, 3)
    assert result.tolist() == [0, 1, 4, -1, -1]


@tvm.testing.parametrize_targets("cuda", "opencl")
def test_a_tree_sum_in_shared_memory(target, dev):
    n, threads = te.size_var("n"), 32

    def block_sums(ib, values, sums):
        bx, tx = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
        ib.scope_attr(bx, "thread_extent", tir.indexdiv(n + threads - 1, threads))
        ib.scope_attr(tx, "thread_extent", threads)
        tile = ib.allocate("float32", (threads,), name="tile", scope="shared")
        tile[tx] = 0.0
        with ib.if_scope(ib.likely(bx * threads + tx < n)):
            tile[tx] = values[bx * threads + tx]
        with ib.for_range(0, 5) as level:
            ib.emit(tir.Call(None, "tir.tvm_storage_sync", tvm.runtime.convert(["shared"])))
            half = ib.let("half", 16 >> level)
            with ib.if_scope(tx < half):
                tile[tx] += tile[tx + half]
        ib.emit(tir.tvm_storage_sync("shared"))
        with ib.if_scope(tx == 0):
            sums[bx] = tile[0]

    kernel = tvm.build(*extern([te.placeholder((n,))], block_sums, [(n + 31) // 32]), target)
    sums = tvm.nd.empty((3,), "float32", dev)
    kernel(tvm.nd.array(np.ones(70, "float32"), dev), sums)
    assert sums.numpy().tolist() == [32, 32, 6]
