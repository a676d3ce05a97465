"""The simplifier against plain evaluation."""

import itertools
import operator
import random

import pytest

from tensorsched import tir
from tensorsched.arith import Facts, Form
from tensorsched.tir.traverse import fold_expr

i, j, k, f = (tir.Var(name) for name in "ijkf")
n, m = tir.SizeVar("n"), tir.SizeVar("m")


def loops(*ranges):
    facts = Facts()
    for variable, extent in ranges:
        facts = facts.with_variable(variable, Form.of(0), facts.unbounded(tir.convert(extent)))
    return facts


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


MEANINGS = {
    tir.Add: operator.add,
    tir.Sub: operator.sub,
    tir.Mul: operator.mul,
    tir.FloorDiv: lambda a, b: b and a // b,
    tir.FloorMod: lambda a, b: b and a % b,
    tir.Div: lambda a, b: b and truncated(a, b),
    tir.Mod: lambda a, b: b and a - b * truncated(a, b),
    tir.Min: min,
    tir.Max: max,
    tir.LT: operator.lt,
    tir.LE: operator.le,
    tir.GT: operator.gt,
    tir.GE: operator.ge,
    tir.EQ: operator.eq,
    tir.NE: operator.ne,
    tir.Cast: lambda a: a,
    tir.Select: lambda condition, a, b: a if condition else b,
}


def evaluate(expr, values):
    def value(node, operands):
        if not operands:
            return values[node] if isinstance(node, tir.Var) else node.value
        return node.dtype.wrap(int(MEANINGS[type(node)](*operands)))

    return fold_expr(expr, value)


def random_index(rng, depth):
    if depth == 0:
        return rng.choice([i, j, k, i, j, k, n, tir.const(rng.randint(-4, 9))])
    a = random_index(rng, depth - 1)
    constant = tir.const(rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 16, -1, -3, 0, 2**30 + 1]))
    kind = rng.choice(
        [*list(MEANINGS)[:9], tir.Add, tir.Add, tir.Mul, tir.FloorDiv, tir.FloorMod, tir.Select]
    )
    b = random_index(rng, rng.randrange(depth))
    if kind is tir.Select:
        return tir.Select(random_condition(rng, depth - 1), a, b)
    return kind(a, constant if kind not in (tir.Add, tir.Sub) and rng.random() < 0.8 else b)


def random_condition(rng, depth):
    return rng.choice(list(MEANINGS)[9:15])(random_index(rng, depth), random_index(rng, rng.randint(0, 1)))


@pytest.mark.parametrize("seed", range(8))
def test_values_and_bounds_survive(seed):
    rng = random.Random(seed)
    for _ in range(60):
        rows, columns = rng.choice([1, 3, 4, 6]), rng.choice([2, 4, n])
        guard = random_condition(rng, 2) if rng.random() < 0.5 else tir.LE(i, i)
        facts = loops((i, rows), (j, columns), (k, rng.choice([4, j + 1]))).assuming(guard)
        depends = k in facts.ends
        expr, condition = random_index(rng, rng.randint(1, 4)), random_condition(rng, 3)
        pairs = [
            (expr, facts.simplify(expr)),
            (expr, facts.index(expr)),
            (condition, facts.simplify(condition)),
        ]
        low, high = facts.bounds(expr)
        for point in itertools.product(range(rows), range(4), range(4), (1, 4)):
            values = dict(zip((i, j, k, n), point, strict=True))
            inside = values[j] < evaluate(tir.convert(columns), values) and (
                not depends or values[k] <= values[j]
            )
            if inside and evaluate(guard, values):
                assert low <= evaluate(expr, values) <= high, (expr, guard)
                for before, after in pairs:
                    assert evaluate(before, values) == evaluate(after, values), (before, after, guard, values)


@pytest.mark.parametrize(
    "expr, text",
    [
        ((i * 4 + j) // 4, "i"),
        ((i * 4 + j) % 4, "j"),
        ((i * 4 + j) // 8, "i // 2"),
        ((i * 4 + j) % 8, "i % 2 * 4 + j"),
        (f // 12 * 12 + f // 4 % 3 * 4 + f % 4, "f"),
        (f % 12 // 4 - f // 4 % 3, "0"),
        (j + 3 + i * 4, "i * 4 + j + 3"),
        (i * 4 + j < 12, "i < 3"),
        (tir.min(i, 50), "i"),
        (i + (2**31 - 3) > i, "i + 2147483645 > i"),
    ],
)
def test_identities(expr, text):
    assert str(loops((i, 10), (j, 4), (f, 100)).simplify(expr)) == text


def test_symbolic_proofs():
    facts = loops((i, n), (j, m))
    size = Form.of(n) * Form.of(m)
    assert facts.nonnegative(size - facts.unbounded(i * m + j) - 1)
    assert not facts.nonnegative(size - facts.unbounded(i * m + j) - 2)
    fused = tir.Var("fused", "int64")
    facts = Facts().with_variable(fused, Form.of(0), size)
    row, column = facts.floordiv(Form.of(fused), Form.of(m)), facts.floormod(Form.of(fused), Form.of(m))
    assert facts.nonnegative(Form.of(n) - row - 1)
    assert facts.expr(row * Form.of(m) + column) is fused


def test_offsets_are_wide_unless_proved_narrow():
    assert loops((i, 1000)).expr(Form.of(i) * 1000).dtype == "int32"
    assert loops((i, 3000)).expr(Form.of(i) * 1000003).dtype == "int64"


def test_a_loop_from_a_loosely_bounded_start_keeps_its_whole_range():
    wide, counter = tir.Var("wide", "int64"), tir.Var("counter", "int64")
    facts = Facts().with_variable(wide, Form.of(0), Form.of(n) * Form.of(m))
    start = Form.of(wide) - facts.floordiv(Form.of(wide), Form.of(m)) * Form.of(m)
    assert facts.bounds(start)[0] < -(2**40)
    inside = facts.with_variable(counter, start, Form.of(17))
    assert inside.bounds(counter)[1] >= 16
    assert not inside.nonnegative(Form.of(m) - Form.of(counter))
