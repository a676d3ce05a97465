import textwrap

import pytest

from tensorsched import tir
from tensorsched.tir import Var, const

x, y, z = Var("x"), Var("y"), Var("z")


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        (x + y, "x + y"),
        (tir.any(x < y, x > z + 1), "x < y or x > z + 1"),
        (tir.all(tir.any(x < y, x > z), y == z), "(x < y or x > z) and y == z"),
        ((x + y) * z - (x - y), "(x + y) * z - (x - y)"),
        (x * (y // z) % 3, "x * (y // z) % 3"),
        (tir.truncdiv(x, y), "truncdiv(x, y)"),
        (tir.Not(x < y), "not x < y"),
        (tir.exp(x) + 0.1, "exp(float32(x)) + 0.1"),
        (const(3, "int64"), "int64(3)"),
        (tir.Select(x < y, x, tir.min(y, z)), "select(x < y, x, min(y, z))"),
        (tir.Ramp(x, 1, 4) + y, "ramp(x, 1, 4) + broadcast(y, 4)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_expressions_read_like_python(expr, text):
    assert str(expr) == text


def test_a_shared_graph_prints_at_its_own_size():
    expr = x
    for _ in range(60):
        expr = expr * expr
    assert len(str(expr)) < 5000


def test_a_function_with_a_name_that_hides_another():
    A, ib = tir.decl_buffer((4, x), name="A"), tir.ir_builder.create()
    a = ib.buffer_ptr(A)
    with ib.for_range(0, 4, name="n", kind="parallel") as row:
        last = ib.allocate("float32", 1, name="last", scope="local")
        with ib.for_range(1, 3, name="n") as column:
            with ib.if_scope(row < column):
                last[0] = a[row, column]
            with ib.else_scope():
                a[row, column] = last[0] * 2
    assert str(tir.PrimFunc([A, x], ib.get())) == textwrap.dedent("""\
        def main(A: float32[4, x], x: int32):
            for n in parallel(4):
                last = allocate(float32[1], 'local')
                for n_1 in range(1, 3):
                    if n < n_1:
                        last[0] = A[n, n_1]
                    else:
                        A[n, n_1] = last[0] * 2.0""")
