import math

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, topi

RENAMED = {
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{"mod": "fmod", "floor_mod": "mod", "identity": "copy", "fast_exp": "exp", "fast_tanh": "tanh"},
}
WRITTEN = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **dict.fromkeys(("erf", "fast_erf"), np.vectorize(math.erf, ["float32"])),
}
ORDERED = (
    "add subtract multiply floor_divide mod floor_mod maximum minimum "
    "less greater equal not_equal less_equal greater_equal"
)
INTEGERS = np.array([[-7], [7], [3], [0]], "int32"), np.array([2, -2, 3], "int32")


def in_both(agrees, names, *arrays, **options):
    references = [WRITTEN.get(name) or getattr(np, RENAMED.get(name, name)) for name in names.split()]
    operator = lambda *inputs: [getattr(topi, name)(*inputs) for name in names.split()]
    agrees(operator, arrays, [reference(*arrays) for reference in references], **options)


def test_binary_operators_broadcast(agrees, floats):
    in_both(agrees, f"{ORDERED} divide", floats(2, 1, 5), floats(3, 1))
    in_both(agrees, "power", abs(floats(4, 5)), floats(5))
    in_both(agrees, f"{ORDERED} bitwise_and bitwise_or bitwise_xor", *INTEGERS)
    in_both(agrees, "left_shift right_shift", INTEGERS[0], abs(INTEGERS[1]))
    in_both(
        agrees, "logical_and logical_or logical_xor", *(each > 0 for each in INTEGERS), build="everywhere"
    )
    in_both(agrees, "add", floats(3, 4), floats(4), symbolic=(0, 1))


def test_integers_divide_towards_zero(agrees):
    agrees(topi.divide, INTEGERS, np.trunc(np.divide(*INTEGERS)).astype("int32"))


def test_scalars_are_operands(agrees, floats):
    x, y = floats(3), floats()
    agrees(
        lambda a, b: [topi.subtract(2, a), topi.maximum(a, b), topi.add(b, b)],
        [x, y],
        [2 - x, np.maximum(x, y), y + y],
    )
    n = te.var("n")
    assert topi.add(n, 2) is n + 2 and topi.cast(n, "int64") is n.astype("int64")


def test_unary_operators(agrees, floats):
    x = floats(3, 7)
    in_both(agrees, "exp sin cos tan atan sinh cosh tanh asinh sigmoid erf fast_exp fast_tanh fast_erf", x)
    in_both(agrees, "log log2 log10 sqrt rsqrt acosh", abs(x) + 1)
    in_both(agrees, "asin acos atanh", x / 3)
    special = np.float32([np.nan, -np.inf, 0, -1.7, 2.2])
    in_both(agrees, "abs floor ceil trunc round sign negative identity isnan isinf isfinite", special)
    in_both(agrees, "bitwise_not sign abs", INTEGERS[0])
    in_both(agrees, "sign", np.uint8([0, 200]))
    in_both(agrees, "logical_not", x > 0)


def test_conversions(agrees, floats):
    x = floats(9) * 10
    agrees(
        lambda a: [topi.cast(a, "int8"), topi.reinterpret(a, "int32")],
        [x],
        [x.astype("int8"), x.view("int32")],
    )
    agrees(lambda a: topi.clip(a, -3, 4.5), [x], x.clip(-3, 4.5))
    agrees(lambda a: topi.clip(a, -1, 300), [np.uint8([0, 100, 255])], np.uint8([0, 100, 255]))


def test_where_sum_and_broadcast_to(agrees, floats):
    x, y, chosen = floats(4, 3), floats(3), INTEGERS[0]
    agrees(topi.where, [chosen, x, y], np.where(chosen, x, y))
    agrees(lambda a: topi.elemwise_sum([a, a, a]), [x], x + x + x)
    agrees(lambda a: topi.broadcast_to(a, (2, 4, 3)), [chosen], np.broadcast_to(chosen, (2, 4, 3)))


def test_tensors_from_scalars(agrees):
    agrees(lambda: topi.full((2, 3), "float64", 0.1), [], np.full((2, 3), 0.1))
    agrees(lambda a: topi.full_like(a, 7.0), INTEGERS[:1], np.full((4, 1), 7, "int32"))
    cases = [(5,), (2, 11, 3), (9, 1, -2), (1, 3, 0.3), (4, 2)]
    agrees(lambda: [topi.arange(*c) for c in cases], [], [np.arange(*c).astype("float32") for c in cases])
    agrees(lambda a: topi.arange(1, a.shape[0], 2, "int32"), INTEGERS[:1], np.int32([1, 3]), symbolic=[0])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(agrees, axis):
    indices = np.int32([[0, 2], [-1, 3]])
    expected = np.moveaxis(np.float32([[[5, 1, 1], [1, 1, 5]], [[1, 1, 1], [1, 1, 1]]]), -1, axis)
    agrees(lambda a: topi.one_hot(a, 5, 1, 3, axis, "float32"), [indices], expected)
    np.testing.assert_array_equal(topi.testing.one_hot(indices, 5, 1, 3, axis, "float32"), expected)


def test_tags():
    A = te.placeholder((2, 2))
    assert (topi.exp(A).op.tag, topi.add(A, A).op.tag) == (topi.tag.ELEMWISE, topi.tag.BROADCAST)
    assert topi.tag.is_injective(topi.transpose(A).op.tag) and not topi.tag.is_broadcast(topi.flip(A).op.tag)
    with te.tag_scope("mine"):
        assert topi.exp(A).op.tag == topi.sum(A).op.tag == "mine"


def test_constant_shapes():
    n = te.var("n")
    shape = topi.utils.get_const_tuple(te.placeholder((3, n)).shape)
    assert type(shape[0]) is int and shape[0] == 3 and shape[1] is n
    assert topi.utils.get_const_int(ts.tir.const(4) + n - n) == 4
    with pytest.raises(ValueError, match="`n` is not a constant"):
        topi.utils.get_const_int(n)
