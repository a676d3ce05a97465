import pytest

from tensorsched import tir
from tensorsched.target import Target
from tensorsched.tir import Var
from tensorsched.tir.structural import assert_structural_equal, expr_deep_equal, structural_equal

x, y = Var("x"), Var("y")


def function(name="A", step=1, kind="serial", scope="local", target="llvm"):
    n = Var("n")
    A, ib = tir.decl_buffer((n,), "int32", name), tir.ir_builder.create()
    a, total = ib.buffer_ptr(A), ib.allocate("int32", 1, scope=scope)
    with ib.for_range(0, n, name=name.lower(), kind=kind) as i:
        total[0] = ib.let("value", a[i]) + step
    return tir.PrimFunc([A], ib.get()).with_attr("target", Target(target))


def test_names_do_not_matter():
    assert_structural_equal(function("A"), function("B"))
    assert structural_equal(tir.IRModule({"f": function()}), tir.IRModule({"f": function()}))
    assert not structural_equal(tir.IRModule({"f": function()}), tir.IRModule({"g": function()}))


@pytest.mark.parametrize("change", [{"step": 2}, {"kind": "unroll"}, {"scope": "shared"}, {"target": "c"}])
def test_everything_else_does(change):
    assert not structural_equal(function(), function(**change))


def test_the_error_says_where():
    with pytest.raises(ValueError, match=r"<root>.body.body.body.body.value.b:\n  left:  1 .*\n  right: 2"):
        assert_structural_equal(function(step=1), function(step=2))


def test_free_variables_pair_one_for_one_and_only_on_request():
    assert not structural_equal(x + 1, y + 1)
    assert structural_equal(x + y, y + x, map_free_vars=True)
    assert not structural_equal(x + x, x + y, map_free_vars=True)
    assert not structural_equal(x + y, x + x, map_free_vars=True)
    assert not structural_equal(x, Var("x", "int64"), map_free_vars=True)
    assert structural_equal(function().body, function().body, map_free_vars=True)
    assert not structural_equal(tir.const(1, "int64"), 1)


def test_expressions_that_define_variables():
    def total():
        k = tir.IterVar((0, 4), "k", tir.IterVar.CommReduce)
        return tir.sum(k * 2, axis=k)

    assert structural_equal(total(), total())
    assert structural_equal(tir.Let(x, 1, x + 2), tir.Let(y, 1, y + 2))
    assert not expr_deep_equal(tir.Let(x, 1, x + 2), tir.Let(y, 1, y + 2))
    assert expr_deep_equal(tir.call_extern("int32", "f", x), tir.call_extern("int32", "f", x))


def test_a_loop_variable_may_be_used_again():
    def loops(*variables):
        return tir.SeqStmt([tir.For(v, 0, 2, 0, tir.Evaluate(v + 1)) for v in variables])

    assert structural_equal(loops(x, x), loops(x, y))


def test_depth_and_sharing_cost_nothing():
    a, b = x, y
    for _ in range(3000):
        a, b = a * a, b * b
    assert structural_equal(a, b, map_free_vars=True)
    with pytest.raises(ValueError, match=r"differ at \.\.\."):
        assert_structural_equal(a, b)
