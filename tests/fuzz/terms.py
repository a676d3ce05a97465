"""Expressions on data, as Python text.

A float that a schedule may round differently never meets a comparison or an integer, and floats are clamped
before they can overflow. So the reference's tolerance stays a few ulp wide, and a wrong element shows.
"""

import math
from typing import NamedTuple

from tensorsched.tir.dtype import DataType

FLOATS = {"float32": 6, "float64": 2, "float16": 2, "bfloat16": 2}
INTEGERS = {"int32": 10, "int64": 2, "int8": 2, "int16": 1, "uint8": 2, "uint16": 1, "uint32": 1, "uint64": 1}
DTYPES = INTEGERS | FLOATS | {"bool": 1}
_LARGE = 20


class Term(NamedTuple):
    text: str
    dtype: DataType
    is_exact: bool = True  # Every schedule gives the same bits, and they are not a NaN.
    bound: float = 1  # On the magnitude of a float.


def number(value, dtype):
    return Term(f"te.const({value}, '{dtype}')", dtype, bound=abs(value))


def constant(dice, dtype):
    if dtype.is_float or dtype.is_bool:
        return number(dice.pick([1.5, -0.75, 0.1, 3]) if dtype.is_float else dice.chance(50), dtype)
    return number(
        dice.pick([3, 7, dtype.wrap(-5), dtype.limits[1] - 2, dtype.wrap(0x9E3779B97F4A7C15)]), dtype
    )


def tamed(term):
    if not term.dtype.is_float or term.bound <= _LARGE:
        return term
    high, low = (number(limit, term.dtype).text for limit in (8, -8))
    return term._replace(text=f"te.max(te.min({term.text}, {high}), {low})", bound=8)


def converted(dice, term, dtype):
    """`term` as `dtype`, which must be a float unless `term` is exact."""
    source, text, is_exact, bound = term.dtype, term.text, term.is_exact, term.bound
    if source == dtype:
        return tamed(term)
    if source.is_float and dtype.is_integer:
        text = f"({text} / {number(2**-6, source).text})"
    elif source.is_integer and dtype.is_float:
        is_whole = dtype.bits > 16 and dice.chance(25)
        text, bound = (text, math.inf) if is_whole else (f"({text} % 13)", 13)
    elif source.is_integer and dtype.is_bool:
        text = f"({text} & 2)"
    elif dtype.is_float:
        is_exact = is_exact and (source.bits, dtype.bits) != (64, 16)  # A device may round twice.
    return tamed(Term(f"{text}.astype('{dtype}')", dtype, is_exact, bound))


def chosen(condition, a, b, function="te.if_then_else"):
    text = f"{function}({condition}, {a.text}, {b.text})"
    return Term(text, a.dtype, a.is_exact and b.is_exact, max(a.bound, b.bound))


def combined(dice, a, b):
    """One operation on two terms of the same dtype."""
    dtype, x, y, is_exact = a.dtype, a.text, b.text, a.is_exact and b.is_exact
    if is_exact and dice.chance(10):
        comparison = f"{x} {dice.pick(['<', '<=', '==', '!='])} {y}"
        return chosen(comparison, a, constant(dice, dtype), dice.pick(["te.if_then_else", "tir.Select"]))
    if dtype.is_bool:
        return Term(dice.pick([f"({x} ^ {y})", f"te.all({x}, {y})", f"te.any({x}, ~{y})"]), dtype)
    if dtype.is_integer:
        forms = {
            f"({x} {symbol} {y})": weight for symbol, weight in zip("+-*^|", (10, 5, 6, 3, 1), strict=True)
        }
        forms |= {
            f"te.{name}({x}, {y})": 1 for name in ("min", "max", "floordiv", "floormod", "div", "truncmod")
        }
        count = f"({y} & {2 * dtype.bits - 1})"  # Half of these shift every bit out.
        if not y.startswith("te.const"):
            forms |= {f"({x} >> {count})": 1, f"({x} << {count})": 1}
        return Term(dice.weighted(forms | {f"(te.abs({x}) + te.popcount({y}))": 1}), dtype)
    function = dice.pick(["tanh", "sigmoid", "sin", "erf"])
    forms = {
        (f"({x} + {y})", is_exact, a.bound + b.bound): 8,
        (f"({x} - {y})", is_exact, a.bound + b.bound): 3,
        (f"({x} * {y})", False, a.bound * b.bound): 7,
        (f"te.max({x}, {y})", is_exact, max(a.bound, b.bound)): 1,
        (f"te.min({x}, {y})", is_exact, max(a.bound, b.bound)): 1,
        (f"({x} / (te.abs({y}) + 1))", False, a.bound): 1,
        (f"({x} + te.{function}({y}))", False, a.bound + 1): 1,
        (f"(te.floor({x}) - {y})", True, a.bound + b.bound + 1): is_exact,
    }
    text, is_exact, bound = dice.weighted(forms)
    return tamed(Term(text, dtype, is_exact, bound))


def reduced(dice, term, steps, position):
    """A reducer for `steps` terms like `term`: its definition, the terms that it takes, and its results."""
    dtype, x = term.dtype, term.text
    index_dtype = DataType("int32").with_lanes(dtype.lanes)
    zero, one = number(0, dtype), number(1, dtype)
    total = term._replace(is_exact=not dtype.is_float, bound=term.bound * steps + 3)
    extreme = term._replace(bound=math.inf)
    is_wide_float = dtype.is_float and dtype.bits > 16 and dtype.lanes == 1 and steps <= 32

    def reducer(combine, *identity):
        return f"te.comm_reducer(lambda a, b: {combine}, lambda *_: ({', '.join(identity)}))"

    least = f"te.min_value('{dtype}')"
    kinds = {
        "sum": 14 * (not dtype.is_bool),
        "extreme": 5,
        "product": dtype.is_integer,
        "xor": not dtype.is_float,
        "ordered": dtype.is_integer,
        "argmax": 3 * (term.is_exact and not dtype.is_bool),
        "sum and max": 2 * (not dtype.is_bool),
        "welford": 2 * is_wide_float,
        "log-sum-exp": 2 * is_wide_float,
    }
    match dice.weighted(kinds):
        case "sum":
            return "te.sum", [x], [total]
        case "extreme":
            return dice.pick(["te.max", "te.min"]), [x], [extreme]
        case "product":
            return reducer("a * b", one.text), [f"({x} | 1)"], [term]
        case "xor":
            return reducer("a ^ b", zero.text), [x], [term]
        case "ordered":
            return reducer(f"a * {number(3, dtype).text} + b", zero.text), [x], [term]
        case "argmax":  # The lower position wins a tie, so that the order of the terms does not matter.
            wins = "te.any(b[1] > a[1], te.all(b[1] == a[1], b[0] < a[0]))"
            text = reducer(f"(tir.Select({wins}, b[0], a[0]), te.max(a[1], b[1]))", "2**31 - 1", least)
            return text, [f"({position}).astype('{index_dtype}')", x], [Term("", index_dtype), extreme]
        case "sum and max":
            return reducer("(a[0] + b[0], te.max(a[1], b[1]))", zero.text, least), [x, x], [total, extreme]
        case "welford":
            text = reducer("(a[0] + b[0], a[1] + (b[1] - a[1]) * b[0] / (a[0] + b[0]))", "0", "0")
            return text, [one.text, x], [total._replace(bound=steps), total]
    peak = "te.max(a[0], b[0])"
    text = reducer(f"({peak}, a[1] * te.exp(a[0] - {peak}) + b[1] * te.exp(b[0] - {peak}))", "-np.inf", "0")
    return text, [x, one.text], [extreme, total._replace(bound=steps)]
