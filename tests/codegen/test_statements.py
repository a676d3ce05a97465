import numpy as np
import pytest

from tensorsched import abi, runtime, tir
from tensorsched.error import TVMError


def test_loops_branches_and_variables(code):
    a = np.array([1, 6, 7, 27], "int32")
    A, B = code.array(a), code.output(4, "int32")
    with code.each(4) as i:
        state = code.ib.allocate("int32", 2, scope="local")
        state[0], state[1] = A[i], 0
        with code.ib.while_loop(state[0] != 1):
            value = code.ib.let("value", state[0])
            with code.ib.if_scope((value % 2).equal(0)):
                state[0] = value // 2
            with code.ib.else_scope():
                state[0] = value * 3 + 1
            state[1] = state[1] + 1
        with code.ib.for_range(0, state[0]):  # The extent is read once.
            state[0] = state[0] + 5
        with code.ib.for_range(3, i - 2):
            state[0] = 0
        B[i] = state[1] * 10 + state[0]
    np.testing.assert_array_equal(code.run()[1], [6, 86, 166, 1116])


def test_a_variable_bound_again_is_restored(code):
    B, x = code.output(3, "int32"), tir.Var("x")
    with code.each():
        store = lambda position: tir.BufferStore(B.buffer, x, [position])
        inner = tir.LetStmt(x, x + 1, store(1))
        code.ib.emit(tir.LetStmt(x, tir.const(4), tir.SeqStmt([store(0), inner, store(2)])))
    np.testing.assert_array_equal(code.run()[0], [4, 5, 4])


def test_shared_subexpressions_stay_under_their_guard(code):
    picks = np.array([1, 10**9, 0], "int32")
    A, P, B = code.array(np.array([2, 3], "int32")), code.array(picks), code.output(3, "int32")
    with code.each(3) as i:
        value = A[P[i]]
        for _ in range(4):
            value = value * value % 1009 + 1
        B[i] = tir.if_then_else(P[i] < 2, value, -1)
    want = np.array([3, 2])
    for _ in range(4):
        want = want * want % 1009 + 1
    np.testing.assert_array_equal(code.run()[2], [want[0], -1, want[1]])


def test_a_failed_assertion_skips_its_body_and_raises(code):
    P, B = code.array(np.array([1, 10**9], "int32")), code.output(2, "int32")
    with code.each(2, "parallel") as i:
        code.ib.emit(tir.AssertStmt(P[i] < 2, tir.StringImm('P is "out" of range'), B.buffer.vstore(P[i], 1)))
    with pytest.raises(TVMError, match='P is "out" of range'):
        code.run()


def test_scratch_of_any_size(code):
    n = tir.Var("n")
    A, B = code.array(np.arange(5, dtype="int32"), shape=(n,)), code.output(5, "int32")
    scratch = [code.ib.allocate("int32", size) for size in (n, 2**22, 5)]
    for source, target in zip([A, *scratch], [*scratch, B], strict=True):
        with code.each(n, "parallel") as i:
            target[i] = source[n - 1 - i] + i
    want = np.arange(5)
    for _ in range(4):
        want = want[::-1] + np.arange(5)
    np.testing.assert_array_equal(code.run()[1], want)


def test_a_failed_allocation_raises(cpu_code):
    B, n = cpu_code.output(1, "int32"), cpu_code.scalar(2**40, "int64")
    small, huge = cpu_code.ib.allocate("int32", n >> 39), cpu_code.ib.allocate("int32", n)
    small[0], huge[n - 1] = 1, 2
    B[0] = small[0] + huge[n - 1]
    with pytest.raises(TVMError, match=r"memory|allocate"):
        cpu_code.run()


def test_parallel_loops_have_their_own_scratch(cpu_code):
    code = cpu_code
    B = code.output((64, 2), "int64")
    with code.ib.for_range(3, 67, kind="parallel") as i, code.ib.for_range(0, 2, kind="parallel") as j:
        row = code.ib.allocate("int64", 100_000)
        with code.ib.for_range(0, 100_000) as k:
            row[k] = (i + j + k).astype("int64")
        B[(i - 3) * 2 + j] = row[i * 1000]
    np.testing.assert_array_equal(code.run()[0], np.arange(3, 67)[:, None] * 1001 + np.arange(2))


def test_return(cpu_code):
    code = cpu_code
    B, scratch = code.output(4, "int32"), code.ib.allocate("int32", 2**20)
    with code.ib.for_range(0, 4) as i:
        with code.ib.if_scope(i > 1):
            code.ib.emit(tir.ret())
        scratch[i] = i
        B[i] = scratch[i]
    np.testing.assert_array_equal(code.run()[0], [0, 1, 77, 77])


def test_external_functions_and_prefetch(code):
    A, B = code.array(np.array([8.0]), name="cbrt"), code.output(1, "float64")
    with code.each():
        code.ib.emit(tir.Call(None, "tir.prefetch", [tir.address_of(A[0])]))
        B[0] = tir.call_pure_extern("float64", "cbrt", A[0])
    np.testing.assert_allclose(code.run()[1], 2)


IMPORTS = {
    "llvm": "define void @seven(ptr %to) { store i32 7, ptr %to\n ret void }",
    "c": "static void seven(int* to) { *to = 7; }",
    "cuda": "__device__ void seven(int* to) { *to = 7; }",
    "opencl": "void seven(__global int* to) { *to = 7; }",
}


def test_imported_code(code):
    B = code.output(2, "int32")
    with code.each():
        code.ib.scope_attr(
            B, "pragma_import_llvm" if code.kind == "llvm" else "pragma_import_c", IMPORTS[code.kind]
        )
        code.ib.emit(tir.call_extern("void", "seven", B.buffer.access_ptr("w", offset=1)))
    np.testing.assert_array_equal(code.run()[0], [77, 7])


def test_python_functions(cpu_code):
    @runtime.register_func("codegen.fill", override=True)
    def fill(array, text, number):
        array.copyfrom(np.full(array.shape, len(text) + number, "float32"))

    B = cpu_code.output(3, "float32")
    cpu_code.ib.emit(tir.call_packed("codegen.fill", B.buffer, 'a"b', 0.5))
    np.testing.assert_array_equal(cpu_code.run()[0], [3.5] * 3)


def test_awkward_names(code):
    names = [
        "int",
        "kernel",
        "größe",
        "x",
        "x",
        "x_1",
        '"; */',
        "",
        "2",
        "threadIdx",
        "floorf",
        "float4",
        "变",
    ]
    names += [
        "min_int32",
        "as_float",
        "CLK_LOCAL_MEM_FENCE",
        "INT32_MAX",
        "context",
        "__global",
        "lane",
        "half",
    ]
    code.attrs["global_symbol"] = 'floorf"ß'
    inputs = [code.array(np.full(4, n + 0.5, "float32"), name) for n, name in enumerate(names)]
    B, index = code.output(4, "float32"), tir.Ramp(0, 1, 4)
    with code.each(kind="parallel"):
        B[index] = sum(tir.floor(A[index]) for A in inputs)
    np.testing.assert_array_equal(code.run()[-1], sum(range(len(names))))


def test_sizes_that_are_expressions(cpu_code):
    n = tir.Var("n")
    A, B = cpu_code.array(np.zeros(7, "int32"), shape=(2 * n + 1,)), cpu_code.output(1, "int32")
    B[0] = n + A[0]
    assert cpu_code.run()[1] == 3
    with pytest.raises(TVMError, match="axis 0 of argument A must be"):
        cpu_code.module(np.zeros(8, "int32"), np.zeros(1, "int32"))


def test_arrays_that_may_be_the_same(cpu_code):
    code, a = cpu_code, np.arange(8, dtype="int32")
    A, C, B = code.array(a), code.array(a), code.output(8, "int32")
    code.attrs["in_place"] = {B.buffer.data: [A.buffer.data]}
    with code.each(8) as i:
        B[i] = A[i] + C[i]
        B[i] = A[i] * 2
    code.run()
    same = a.copy()
    code.module(same, a, same)
    np.testing.assert_array_equal(same, a * 4)
    assert code.program.signature.parameters[2] == abi.ArrayParameter("B", "int32", (8,), None, True, 4, (0,))


def test_refusals(code_for):
    def refused(kind, write, message):
        code = code_for(kind)
        write(code, code.output(1, "int32"))
        with pytest.raises(TVMError, match=message):
            code.generate()

    def in_kernel(make):
        def write(code, B):
            code.thread("threadIdx.x", 1)
            code.ib.emit(tir.BufferStore(B.buffer, make(code), [0]))

        return write

    refused("metal", lambda code, B: None, "no back end for metal")
    refused("llvm", in_kernel(lambda code: 1), "has no GPU threads")
    refused("cuda", in_kernel(lambda code: tir.Var("ghost")), "value of ghost")
    refused("cuda", in_kernel(lambda code: tir.call_packed("f")), "cannot call a Python function")
    refused("cuda", in_kernel(lambda code: tir.call_extern("int32", "f(); g")), "name of a C function")
    shuffle = tir.Call("int32", "tir.warp_shuffle", [0, 0, 0])
    refused("opencl", in_kernel(lambda code: shuffle), "tir.warp_shuffle has no meaning in opencl")
    unbounded = lambda code: code.ib.allocate("int32", code.scalar(1, "int32"), "row")[0]
    refused("cuda", in_kernel(unbounded), "row is allocated inside a kernel")
