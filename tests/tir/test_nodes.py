import gc
import math
import weakref

import numpy as np
import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.tir import DataType, Var, const, walk
from tensorsched.tir.traverse import post_order, substitute_expr

x, y = Var("x"), Var("y")
A = tir.decl_buffer((4, 8), "float32", "A")


def axis(extent, name="k"):
    return tir.IterVar((0, extent), name, tir.IterVar.CommReduce)


def test_dtypes():
    dtype = DataType("int8x4")
    assert (dtype.bits, dtype.lanes, dtype.bytes, dtype.scalar) == (8, 4, 4, "int8")
    assert DataType(np.float16) is DataType("float16")
    assert DataType("uint1") == "bool"
    with pytest.raises(TVMError, match="Unknown dtype 'int7'"):
        DataType("int7")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_constants_round_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    values = rng.normal(size=300) * 10.0 ** rng.uniform(-46, 40, 300)
    with np.errstate(over="ignore"):
        assert [DataType(dtype).round(v) for v in values] == values.astype(dtype).tolist()


def test_equal_expressions_are_one_object():
    assert x + y * 2 is x + y * 2
    assert A[x, y] is A[x, y]
    assert const(math.nan) is const(math.nan)
    assert const(0.0) is not const(-0.0)
    assert Var("x") is not x
    assert tir.call_extern("int32", "rand") is not tir.call_extern("int32", "rand")


def test_expressions_are_immutable_and_are_freed():
    total = x + 123456
    with pytest.raises(AttributeError, match="immutable"):
        total.dtype = "int64"
    reference = weakref.ref(total)
    del total
    gc.collect()
    assert reference() is None


def test_fields_bear_the_names_of_the_parameters():
    ramp = tir.Ramp(x, 2, 4)
    assert (ramp.base, ramp.stride, ramp.lanes, ramp.dtype) == (x, 2, 4, "int32x4")
    assert tir.Broadcast(x, 4).value is tir.Cast("float32", x).value is tir.Not(x < y).a.a is x
    assert tir.Shuffle([ramp, x], [4, 0]).dtype == "int32x2"
    assert tir.Let(x, 1, x + y).variables == {y}
    assert A[0, ramp].dtype == "float32x4"
    loop = tir.For(x, 0, 4, tir.ForKind.PARALLEL, tir.BufferStore(A, 1.0, [x, 0]))
    assert (loop.loop_var, loop.min, loop.extent, loop.kind, loop.body.buffer) == (x, 0, 4, 1, A)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tir.Add(x, 1.0), "one dtype"),
        (lambda: tir.Let(x, 1.0, x), "cannot bind x"),
        (lambda: tir.LetStmt(x, 1.0, tir.Evaluate(0)), "Cannot bind x"),
        (lambda: tir.Select(x < y, 1, 1.0), "cannot choose"),
        (lambda: tir.Cast("int32x4", x), "lanes differ"),
        (lambda: tir.Ramp(x, 1, 1), "at least 2 lanes"),
        (lambda: tir.Shuffle([tir.Ramp(x, 1, 2)], [2]), "cannot take lanes"),
        (lambda: tir.IntImm("float32", 1), "integer dtype"),
        (lambda: tir.FloatImm("int32", 1), "float dtype"),
        (lambda: tir.Call("int32", "tir.nothing", []), "no intrinsic named"),
        (lambda: A[x], "2 axes but is given 1"),
        (lambda: A[x, 0.5], "indexed by"),
        (lambda: tir.BufferStore(A, 1, [0, 0]), "Cannot store int32"),
        (lambda: tir.decl_buffer((2, 2), strides=[1]), "1 strides"),
        (lambda: tir.PrimFunc([x + 1], tir.Evaluate(0)), "Var or a Buffer"),
        (lambda: tir.IRModule()["main"], "no function 'main'"),
        (lambda: tir.sum(x, axis=[y]), "reduce_axis"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(TVMError, match=message):
        build()


def test_vector_access_to_a_buffer():
    load = A.vload([1, 4], "float32x4")
    assert load.indices[1] is tir.Ramp(4, 1, 4)
    assert A.vstore([0, 0], load).indices[1] is tir.Ramp(0, 1, 4)
    assert A.element_strides() == (8, 1)


def test_reducers():
    k = axis(8)
    total = tir.sum(A[0, k], axis=k, where=k > 2, init=1.0)
    assert (total.axis, total.condition, total.init[0].value) == ((k,), k > 2, 1.0)
    assert tir.max(A[0, k], axis=k).combiner.identity_element[0].value == -math.inf
    assert tir.max(x, y, 3) is tir.Max(tir.Max(x, y), 3)
    both = tir.comm_reducer(lambda a, b: (a[0] + b[0], a[1] * b[1]), lambda s, p: (0, 1))
    results = both((A[0, k], k), axis=k)
    assert [(r.value_index, r.dtype) for r in results] == [(0, "float32"), (1, "int32")]


def test_a_buffer_parameter_becomes_a_handle_each_time():
    func = tir.PrimFunc([A, A, x], tir.Evaluate(0))
    assert [p.dtype for p in func.params] == ["handle", "handle", "int32"]
    assert list(func.buffer_map.values()) == [A, A]
    assert func.with_attr("a", 1).attrs.a == 1
    assert "global_symbol" not in tir.IRModule.from_expr(func)["main"].attrs


def test_traversals_cost_no_stack_and_see_a_shared_node_once():
    deep = doubled = x
    for n in range(5000):
        deep = deep + y * (n + 2)
    for _ in range(60):
        doubled = doubled * doubled
    assert substitute_expr(deep, {x: y}).variables == {y}
    assert len(list(post_order(doubled))) == 61
    nest = tir.BufferStore(A, 1.0, [x, y])
    for _ in range(3000):
        nest = tir.For(Var("i"), 0, 2, tir.ForKind.SERIAL, nest)
    assert walk.rewrite(nest, {tir.For: lambda loop: loop}) is nest
    assert walk.free_variables(nest) == [A.data, x, y]
    assert walk.written_memory(nest) == {A.data}


def test_the_bounds_of_a_realization_are_traversed():
    bounds = [tir.Range.from_min_extent(x, 1), tir.Range(8)]
    realize = tir.BufferRealize(A, bounds, const(True), tir.Evaluate(0))
    assert walk.substitute_stmt(realize, {x: y}).bounds[0].min is y
