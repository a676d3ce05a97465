"""The shape of what the late passes make. tests/codegen checks its values."""

import pytest

from tensorsched import tir
from tensorsched.limits import MAX_STACK_BYTES
from tensorsched.target import Target
from tensorsched.tir.walk import expressions, statements
from tensorsched.transform.machine import lower_to_machine
from tensorsched.transform.machine.unit import Role


@pytest.fixture
def ib():
    return tir.ir_builder.create()


@pytest.fixture
def A(ib):
    return ib.buffer_ptr(tir.decl_buffer(2**20, "float32", "A"))


def lowered(ib, *parameters, kind="c"):
    parameters = [getattr(each, "buffer", each) for each in parameters]
    return lower_to_machine(
        tir.PrimFunc(parameters, ib.get(), attrs={"global_symbol": "f"}), Target(kind), lambda: 32
    )


def of_kind(function, kind):
    return [stmt for stmt in statements(function.body) if type(stmt) is kind]


def test_invariant_indices_leave_a_loop_and_are_shared(ib, A):
    with ib.for_range(0, 8) as i, ib.for_range(0, 8) as j:
        A[i * 64 + 7 + j] = 1.0
        A[i * 64 + 7 + j * 2] = 2.0
    outer, inner = of_kind(lowered(ib, A).functions[1], tir.For)
    assert type(outer.body) is tir.LetStmt and outer.body.body is inner
    assert [outer.body.var in store.indices[0].variables for store in inner.body.seq] == [True, True]


def test_nothing_leaves_its_guard(ib, A):
    x = tir.Var("x")
    with ib.for_range(0, 8) as i:
        with ib.if_scope(tir.all(x >= 0, x < 10)):
            A[x * 64 + 7 + i] = 1.0
        with ib.for_range(0, x) as j:
            A[j] = tir.if_then_else(x < 10, A[x * 32 + 5], 0.0)
    (loop,) = tir.stmt_list(lowered(ib, A, x).functions[1].body)
    assert type(loop) is tir.For
    assert [type(stmt) for stmt in loop.body.seq] == [tir.IfThenElse, tir.For]


def test_only_unproved_arithmetic_is_made_unsigned(ib, A):
    x = tir.Var("x")
    with ib.for_range(0, 8) as i:
        A[i * 3 + 1] = (x + 1).astype("float32")
    sums = [node for node in expressions(lowered(ib, A, x).functions[1].body) if type(node) is tir.Add]
    assert sorted(node.dtype for node in sums) == ["int64", "uint32"]


def test_a_huge_nest_keeps_only_its_inner_loops_unrolled(ib, A):
    with ib.for_range(0, 1000, kind="unroll") as i, ib.for_range(0, 16, kind="unroll") as j:
        A[i * 16 + j] = 1.0
    kinds = [loop.kind for loop in of_kind(lowered(ib, A).functions[1], tir.For)]
    assert kinds == [tir.ForKind.SERIAL, tir.ForKind.UNROLLED]


@pytest.mark.parametrize("nests,functions", [(3, 1), (40, 41)])
def test_many_nests_get_a_function_each(ib, A, nests, functions):
    for nest in range(nests):
        with ib.for_range(0, 100) as i:
            A[i] = float(nest)
    assert [each.role for each in lowered(ib, A).functions] == [Role.ENTRY] + [Role.INNER] * functions


def test_the_smallest_allocations_get_the_stack(ib, A):
    sizes = {"large": MAX_STACK_BYTES // 4, "tile": 96, "panel": MAX_STACK_BYTES // 8}
    for buffer in [ib.allocate("float32", size, name) for name, size in sizes.items()]:
        buffer[0] = A[0]
    assert [each.buffer_var.name for each in of_kind(lowered(ib, A).functions[1], tir.Allocate)] == [
        "tile",
        "panel",
    ]


def test_a_mask_stays_one_access_on_llvm(ib, A):
    n, index = tir.Var("n"), tir.Ramp(0, 1, 16)
    ib.emit(tir.BufferStore(A.buffer, tir.const(1, "float32x16"), [index], index < n))
    (store,) = of_kind(lowered(ib, A, n, kind="llvm").functions[1], tir.BufferStore)
    assert store.predicate is not None and type(store.indices[0]) is tir.Ramp
