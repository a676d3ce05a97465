import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.tir import Var
from tensorsched.tir.stmt_functor import ir_transform, post_order_visit, substitute

n = Var("n")
A = tir.decl_buffer((n,), "int32", "A")


def program():
    ib = tir.ir_builder.create()
    a = ib.buffer_ptr(A)
    with ib.for_range(0, n) as i:
        a[i] = a[i] + 1
    with ib.for_range(0, 8) as j:
        a[j] = j * 2
    return ib.get()


def test_children_are_visited_first_and_a_variable_once():
    seen = []
    post_order_visit(program()[0], lambda node: seen.append(type(node).__name__))
    assert seen == ["IntImm", "Var", "Var", "BufferLoad", "IntImm", "Add", "BufferStore", "For"]


def test_untouched_nodes_keep_their_identity():
    body, loops = program(), []
    post_order_visit(body, lambda node: loops.append(node) if isinstance(node, tir.For) else None)
    assert ir_transform(body, lambda node: None, lambda node: None) is body

    def unroll(loop):
        return loop.replace(kind=tir.ForKind.UNROLLED) if loop in loops[1:] else None

    changed = ir_transform(body, None, unroll, ["tir.For"])
    assert (changed[0] is body[0], changed[1].kind) == (True, tir.ForKind.UNROLLED)


def test_a_result_from_preorder_stops_the_descent():
    def keep_short_loop(node):
        return node if isinstance(node, tir.For) and node.extent == 8 else None

    def to_subtraction(node):
        return None if isinstance(node, tir.For) else node.a - node.b

    changed = ir_transform(program(), keep_short_loop, to_subtraction, ["tir.For", "tir.Add", "tir.Mul"])
    assert [str(loop.body) for loop in changed.seq] == ["A[i] = A[i] - 1", "A[j] = j * 2"]


def test_substitute_reaches_into_buffers():
    other = tir.decl_buffer(4, "int32", "other")
    loop = substitute(program(), {n: 4, A.data: other.data})[0]
    assert str(loop) == "for i in range(4):\n    other[i] = other[i] + 1"
    assert loop.body.buffer is loop.body.value.a.buffer
    assert loop.body.buffer.shape == (4,)
    assert substitute(n + 1, {n: n * 2}) is n * 2 + 1


def test_depth_and_sharing_cost_nothing():
    expr = n
    for _ in range(3000):
        expr = expr * expr
    seen = []
    post_order_visit(substitute(tir.Evaluate(expr), {n: Var("m")}), seen.append)
    assert len(seen) == 3002


def test_refusals():
    with pytest.raises(TVMError, match=r"\['For'\]"):
        ir_transform(program(), None, None, ["For"])
    with pytest.raises(TVMError, match=r"\.body"):
        post_order_visit(tir.PrimFunc([A], program()), print)
    with pytest.raises(TVMError, match="not one"):
        substitute(n, {n + 1: 2})
