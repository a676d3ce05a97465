import math

import numpy as np
import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.tir import Var, const
from tensorsched.tir.operators import unravel

x, y, z = Var("x"), Var("y"), Var("z")
f = Var("f", "float32")


@pytest.mark.parametrize("a", [-7, -6, 0, 7])
@pytest.mark.parametrize("b", [-3, 2])
def test_division_rounds_as_its_name_says(a, b):
    A, B = const(a), const(b)
    assert [(A // B).value, tir.indexdiv(A, B).value, tir.floordiv(a, b).value] == [a // b] * 3
    assert [(A % B).value, tir.indexmod(A, B).value, tir.floormod(a, b).value] == [a % b] * 3
    assert [tir.truncdiv(A, B).value, tir.div(A, B).value] == [int(a / b)] * 2
    assert tir.truncmod(A, B).value == math.fmod(a, b)


def test_division_nodes():
    built = [x // y, x % y, tir.div(x, y), tir.truncmod(x, y), f / x, 3 // x]
    assert list(map(type, built)) == [tir.FloorDiv, tir.FloorMod, tir.Div, tir.Mod, tir.Div, tir.FloorDiv]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: f // 2, "needs integers"),
        (lambda: f % 2.0, "fmod"),
        (lambda: x / y, "divides two integers"),
        (lambda: x // 0, "Divide by zero"),
        (lambda: x % 0, "Divide by zero"),
        (lambda: tir.truncdiv(x, 0), "Divide by zero"),
        (lambda: f / 0.0, "Divide by zero"),
        (lambda: const(300, "int8"), "does not fit in int8"),
        (lambda: const(math.inf, "int32"), "does not fit in int32"),
        (lambda: Var("u", "uint32") + -1, "does not fit in uint32"),
        (lambda: f & 1, "needs integers"),
        (lambda: x | f, "needs integers"),
        (lambda: ~f, "needs an integer"),
        (lambda: x << 32, r"\[0, 32\)"),
        (lambda: x >> -1, r"\[0, 32\)"),
        (lambda: Var("b", "int8") << 8, r"\[0, 8\)"),
        (lambda: tir.power(x, 2), "power needs a float"),
        (lambda: tir.if_then_else(x, 1, 2), "bool condition"),
        (lambda: tir.all(x < y, x), "bool condition"),
        (lambda: tir.any(f), "bool condition"),
        (lambda: Var("a", "int32x4") + Var("b", "int32x2"), "lanes differ"),
        (lambda: Var("p", "handle") + 1, "only numbers"),
        (lambda: tir.popcount(f), "needs an integer"),
        (lambda: tir.reinterpret("int64", f), "sizes differ"),
        (lambda: tir.convert([1]), "Expected a number"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(TVMError, match=message):
        build()


@pytest.mark.parametrize(
    ("dtype", "number", "result"),
    [
        ("int8", 1, "int32"),
        ("int32", 2**40, "int64"),
        ("float16", 1.0, "float32"),
        ("float16", 1, "float16"),
        ("int64", 1.0, "float32"),
        ("int8", np.int8(1), "int8"),
        ("float16", np.float16(1), "float16"),
        ("float32", np.float64(1), "float64"),
    ],
)
def test_numbers_have_a_dtype_before_promotion(dtype, number, result):
    assert (Var("v", dtype) + number).dtype == (number + Var("v", dtype)).dtype == result


def test_a_python_float_keeps_its_digits_beside_a_double():
    assert (Var("d", "float64") + 0.1).b.value == 0.1
    assert (f + 0.1).b.value == float(np.float32(0.1))


def test_a_python_int_takes_the_other_dtype_in_bit_operations():
    b = Var("b", "uint8")
    assert {e.dtype for e in (b << 1, b >> 1, b & 3, 3 | b, b ^ 3, 1 << b)} == {"uint8"}


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("int64", "float16", "float16"),
        ("float16", "float64", "float64"),
        ("float16", "bfloat16", "float32"),
        ("int8", "int64", "int64"),
        ("uint8", "int32", "int32"),
        ("int32", "uint32", "uint32"),
        ("bool", "int8", "int8"),
        ("int32", "float32x4", "float32x4"),
        ("int8x4", "int32", "int32x4"),
    ],
)
def test_promotion(a, b, result):
    for p, q in [(Var("p", a), Var("q", b)), (Var("p", b), Var("q", a))]:
        built = [p + q, p * q, tir.min(p, q), tir.max(p, q), tir.if_then_else(x < y, p, q), (p < q).a]
        assert {e.dtype for e in built} == {result}


def test_constants_fold():
    assert (const(3) + 4) * 2 - 1 is const(13)
    assert const(127, "int8") + const(1, "int8") is const(-128, "int8")
    assert const(1.5) * 2 is const(3.0)
    assert (const(3) < 4) is const(True)
    assert (const(6) & 3) << 2 is const(8)
    assert math.isnan(tir.max(const(math.nan), 1.0).value)
    assert math.isnan(tir.min(1.0, const(math.nan)).value)
    assert tir.if_then_else(const(2) > 1, x, y) is x


def test_identities_return_the_operand_itself():
    assert all(e is x for e in (x + 0, 0 + x, x - 0, x * 1, 1 * x, x // 1, x << 0))
    condition = x < y
    assert tir.all(condition, True) is tir.any(False, condition) is condition
    assert tir.all(condition, False) is const(False)
    assert type(f * 0) is tir.Mul  # NaN times zero is NaN.


def test_truth():
    with pytest.raises(ValueError, match=r"te\.all"):
        bool(x < y)
    assert const(1) < 2
    assert x + y == x + y
    assert x != y
    assert not bool(x == Var("x"))
    assert const(4, "int64") == 4
    assert {4: "four"}[const(4)] == "four"
    assert int(const(4)) == len(range(const(4))) == 4


def test_casts_and_rounding_of_constants():
    assert [const(v).astype("int32").value for v in (2.9, -2.9)] == [2, -2]
    assert const(300).astype("uint8").value == 44
    assert const(0.5).astype("bool").value == 1
    assert [tir.nearbyint(v).value for v in (0.5, 1.5, 2.5, -2.5)] == [0, 2, 2, -2]
    assert [tir.round(v).value for v in (0.5, 1.5, 2.5, -2.5)] == [1, 2, 3, -3]
    assert [g(-1.5).value for g in (tir.floor, tir.ceil, tir.trunc, tir.abs)] == [-2, -1, -1, 1.5]
    assert tir.floor(x) is x


def test_extreme_values_are_finite():
    assert tir.min_value("float32").value == np.finfo("float32").min
    assert tir.max_value("float16").value == 65504
    assert (tir.min_value("int8").value, tir.max_value("uint64").value) == (-128, 2**64 - 1)


def test_only_if_then_else_is_lazy():
    assert tir.if_then_else(x < y, x, y).op.name == "tir.if_then_else"
    assert type(tir.Select(x < y, x, y)) is tir.Select


def test_maths_functions_make_calls():
    assert (tir.exp(f).op.name, tir.exp(f).args) == ("tir.exp", (f,))
    assert tir.sqrt(x).dtype == tir.power(f, 2).dtype == "float32"
    assert tir.clz(Var("w", "int64")).dtype == "int32"
    assert tir.isnan(x) is const(False)


def test_unravel_matches_numpy():
    for position in range(24):
        assert tuple(map(int, unravel(position, (2, 3, 4)))) == np.unravel_index(position, (2, 3, 4))
    assert unravel(x, ()) == ()
    assert len(unravel(x, (3, 0))) == 2
