import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.target import Target
from tensorsched.transform import intrinsic_rules
from tensorsched.transform.intrinsic_rules import apply_intrinsic_rules, register_intrin_lowering

x = tir.Var("x", "float32")


@pytest.fixture(autouse=True)
def no_rules(monkeypatch):
    monkeypatch.setattr(intrinsic_rules, "_rules", {})


def lowered(expr, target="cuda"):
    return apply_intrinsic_rules(tir.PrimFunc([x], tir.Evaluate(expr)), Target(target)).body.value


def extern(name):
    return lambda call: tir.call_pure_extern(call.dtype, name, *call.args)


def test_the_most_specific_target_and_the_highest_level_win():
    register_intrin_lowering("tir.exp", target="cuda", f=extern("high"), level=99)
    register_intrin_lowering("tir.exp", target="cuda", f=extern("low"))
    register_intrin_lowering("tir.exp", target="gpu", f=extern("gpu"), level=100)
    assert [lowered(tir.exp(x), target).args[0] for target in ("cuda", "opencl")] == ["high", "gpu"]
    assert lowered(tir.exp(x), "llvm") is tir.exp(x)


def test_rules_chain_but_never_repeat():
    @register_intrin_lowering("tir.sinh", target="default")
    def through_exp(call):
        return tir.exp(call.args[0]) + call

    register_intrin_lowering("tir.exp", "cuda", f=lambda call: call * 2)
    inner = tir.exp(x) * 2
    assert lowered(tir.sinh(tir.exp(x))) is tir.exp(inner) * 2 + tir.sinh(inner)


def test_a_rule_must_keep_the_dtype():
    register_intrin_lowering("tir.exp", "cuda", f=lambda call: 1)
    with pytest.raises(TVMError, match="float32, into int32"):
        lowered(tir.exp(x))
