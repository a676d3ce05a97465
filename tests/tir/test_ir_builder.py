import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.tir import Var

n = Var("n")


@pytest.fixture
def ib():
    return tir.ir_builder.create()


def test_an_empty_builder_gives_evaluate_zero(ib):
    stmt = ib.get()
    assert (type(stmt), stmt.value) == (tir.Evaluate, 0)


def test_loops_nest_and_are_named_in_turn(ib):
    A = ib.allocate("float32", n, name="A", scope="shared")
    with ib.for_range(2, n) as i:
        A[i] = A[i] + 1
        with ib.for_range(0, 10, kind="vectorize", dtype="int64") as j:
            A[j] = 0
    allocation = ib.get()
    assert (allocation.buffer_var, allocation.buffer_var.scope) == (A.asobject(), "shared")
    loop = allocation.body
    assert (i.name, j.name, loop.min, loop.extent) == ("i", "j", 2, n - 2)
    store, inner = loop.body.seq
    assert (inner.kind, inner.extent.dtype) == (tir.ForKind.VECTORIZED, "int64")
    assert "A[i] = A[i] + 1" in str(store.span)
    assert "for_range(2, n)" in str(loop.span)


def test_branches_and_while(ib):
    A = ib.pointer("int32", name="A")
    with ib.while_loop(A[0] < 10):
        with ib.if_scope(ib.likely(A[0] % 2 == 0)):
            A[0] += 1
        with ib.else_scope():
            A[0] *= 2
    with ib.if_scope(A[1]):
        ib.emit(tir.Call(None, "tir.tvm_storage_sync", ["shared"]))
    assert str(ib.get()).splitlines() == [
        "while A[0] < 10:",
        "    if likely(A[0] % 2 == 0):",
        "        A[0] = A[0] + 1",
        "    else:",
        "        A[0] = A[0] * 2",
        "if A[1] != 0:",
        "    tvm_storage_sync('shared')",
    ]


def test_attributes_and_lets_end_with_their_scope(ib):
    A, tx = ib.pointer("int32"), tir.IterVar(None, "tx", tir.IterVar.ThreadIndex, "threadIdx.x")
    with ib.new_scope():
        ib.scope_attr(tx, "thread_extent", 32)
        twice = ib.let("twice", tx * 2)
        A[tx] = twice
    A[0] = 1
    kernel, after = ib.get().seq
    assert (kernel.node is tx, kernel.attr_key, kernel.value) == (True, "thread_extent", 32)
    assert (kernel.body.var, kernel.body.body.value, after.value) == (twice, twice, 1)


def test_a_lone_index_is_flat(ib):
    compact, strided = tir.decl_buffer((3, 4)), tir.decl_buffer((3, 4), strides=(8, 1))
    flat = ib.buffer_ptr(compact)[n]
    assert (flat.buffer.data, flat.buffer.shape, flat.indices) == (compact.data, (12,), (n,))
    assert ib.buffer_ptr(compact)[1, n] is compact[1, n]
    assert ib.buffer_ptr(strided)[n] is strided[n // 4, n % 4]
    assert ib.buffer_ptr(tir.decl_buffer(()))[0].buffer.shape == (1,)


def test_constants_take_the_element_type(ib):
    A, B = ib.pointer("float64"), ib.pointer("int8")
    A[0] = 0.1
    A[tir.Ramp(0, 1, 4)] = A[0]
    B[0] = 3
    assert [str(store.value) for store in ib.get().seq] == ["float64(0.1)", "broadcast(ptr[0], 4)", "int8(3)"]


def test_a_pointer_stands_for_its_data(ib):
    A = tir.decl_buffer(4, name="A")
    assert tir.PrimFunc([ib.buffer_ptr(A)], ib.get()).params[0] is A.data


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ib: ib.else_scope(), "straight after"),
        (lambda ib: ib.for_range(0, 4, kind="fast"), "serial, parallel"),
        (lambda ib: ib.for_range(0, 4.5), "integer bounds"),
        (lambda ib: ib.scope_attr(n, "thread_extent", 4), "thread_axis"),
        (lambda ib: ib.buffer_ptr(n), "needs a Buffer"),
        (lambda ib: ib.pointer("float32").__setitem__(0, n), r"astype\('float32'\)"),
        (lambda ib: ib.pointer("int32").__setitem__(0, 0.5), "Cannot store"),
        (lambda ib: ib.allocate("int32", (2, 2, 2))[0, 0], "3 axes"),
    ],
)
def test_refusals(ib, misuse, message):
    with pytest.raises(TVMError, match=message):
        misuse(ib)


def test_get_inside_a_block_is_refused(ib):
    with pytest.raises(TVMError, match="inside"), ib.new_scope():
        ib.get()
