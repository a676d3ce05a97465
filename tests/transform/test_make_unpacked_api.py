import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.target import Target
from tensorsched.transform import MakeUnpackedAPI

X, n = tir.decl_buffer(4, name="X"), tir.Var("n")
BODY = tir.Evaluate(n)


def unpack(parameters, **attrs):
    return MakeUnpackedAPI()(tir.IRModule.from_expr(tir.PrimFunc(parameters, BODY, attrs=attrs)))["main"]


@pytest.mark.parametrize(("target", "device_type"), [("c", 1), ("cuda", 2), ("opencl", 4)])
def test_buffers_become_their_data(target, device_type):
    func = unpack([X, n, X], global_symbol="f", target=Target(target))
    assert (func.params, func.buffer_map, func.ret_type) == ([X.data, n, X.data], {}, "int32")
    remarks = [(stmt.node, stmt.attr_key, stmt.value) for stmt in (func.body, func.body.body)]
    assert remarks == [("default", "device_id", 0), ("default", "device_type", device_type)]
    assert func.body.body.body is BODY


def test_a_function_without_buffers_keeps_its_body():
    assert unpack([n], global_symbol="f", target=Target("llvm")).body is BODY


def test_another_calling_convention_is_left_alone():
    assert len(unpack([X], calling_conv=1).buffer_map) == 1


def test_both_attributes_are_needed():
    with pytest.raises(TVMError, match="have the global_symbol attribute"):
        unpack([X])
    with pytest.raises(TVMError, match="Require the target attribute"):
        unpack([X], global_symbol="f")
