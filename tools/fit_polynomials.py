"""Regenerate the coefficients of the inline maths functions: `python tools/fit_polynomials.py`.

Each polynomial is the shortest minimax fit that keeps the relative error of the whole function, not of the
polynomial alone, under TOLERANCE. Needs mpmath.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

TABLE = Path(__file__).parents[1] / "src/tensorsched/transform/machine/maths/coefficients.py"
PRECISIONS = {"float32": 24, "float64": 53}
TOLERANCE = 0.5  # In units of 2**-precision, which is between half an ulp and one.
GRID_POINTS = 800
mp.mp.prec = 256


class Problem(NamedTuple):
    formula: str  # How the polynomial P is used.
    low: mp.mpf
    high: mp.mpf
    target: Callable  # What P should be.
    weight: Callable  # The function's relative error for each unit of error in P.


def odd_series(function: Callable, limit: mp.mpf, name: str) -> Problem:
    return Problem(
        f"{name}(x) = x + x**3 * P(x**2)",
        0,
        limit**2,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def problems(precision: int) -> dict[str, Problem]:
    # Rounding can leave a reduced argument just outside its interval.
    step, eighth_turn = mp.ln2 * 1.0001, mp.pi / 4 * 1.0001
    exp_tail = lambda r: (mp.expm1(r) - r) / r**2
    # Where erf is all but 1, a floor under the weight keeps the fit from straying.
    erf_weight = lambda x: x * (mp.erfc(x) + mp.ldexp(2, -precision)) / mp.erf(x)
    return {
        "exp": Problem("exp(r) = 1 + r + r**2 * P(r)", -step, step, exp_tail, lambda r: r**2 / mp.exp(r)),
        "expm1": Problem(
            "exp(r) - 1 = r + r**2 * P(r)", -step / 2, step / 2, exp_tail, lambda r: r**2 / abs(mp.expm1(r))
        ),
        "erf": Problem(
            "erf(x) = 1 - exp(-x - x * P(x))",
            0,
            erf_limit(precision),
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            erf_weight,
        ),
        "erfc": Problem(
            "erfc(x) = 2**(x * P(x)), to an ulp of 2",
            0,
            erf_limit(precision),
            lambda x: mp.log(mp.erfc(x), 2) / x,
            lambda x: x * (mp.erfc(x) + mp.ldexp(2, -precision)) * mp.ln2 / 4,
        ),
        "log": Problem(
            "log((1 + s) / (1 - s)) = 2 * s + s**3 * P(s**2)",
            0,
            (3 - mp.sqrt(8)) ** 2,
            lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z / 2,
        ),
        "cos": Problem(
            "cos(x) = 1 + x**2 * P(x**2)",
            0,
            eighth_turn**2,
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
        ),
        "sin": odd_series(mp.sin, eighth_turn, "sin"),
        "sinh": odd_series(mp.sinh, mp.mpf(1), "sinh"),
        "atan": odd_series(mp.atan, mp.mpf(1), "atan"),
    }


def erf_limit(precision: int) -> int:
    """The first whole number whose erf rounds to 1."""
    return next(x for x in itertools.count(1) if mp.erfc(x) < mp.ldexp(1, -precision - 1))


def remez(samples: list[tuple], count: int) -> tuple[list, mp.mpf]:
    """The `count` coefficients of least weighted error on (x, target, weight) samples, and that error."""
    chosen = [(2 * n + 1) * len(samples) // (2 * count + 2) for n in range(count + 1)]
    while True:
        # Make the error alternate in sign at the chosen samples, then move those to its peaks.
        points = [samples[position] for position in chosen]
        rows = [[x**k for k in range(count)] + [(-1) ** n / w] for n, (x, _, w) in enumerate(points)]
        *coefficients, level = mp.lu_solve(rows, [target for _, target, _ in points])
        errors = [(mp.polyval(coefficients[::-1], x) - target) * w for x, target, w in samples]
        size = lambda position, errors=errors: abs(errors[position])
        runs = itertools.groupby(range(len(samples)), lambda position, errors=errors: errors[position] > 0)
        chosen = [max(run, key=size) for _, run in runs]
        worst = max(map(size, chosen))
        if worst < abs(level) * 1.001:
            return coefficients, worst
        while len(chosen) > count + 1:
            chosen.pop(0 if size(chosen[0]) < size(chosen[-1]) else -1)


def fit(problem: Problem, precision: int) -> list[float]:
    middle, radius = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
    grid = [middle - radius * mp.cospi(mp.mpf(n + 0.5) / GRID_POINTS) for n in range(GRID_POINTS)]
    samples = [(x, problem.target(x), problem.weight(x)) for x in grid]
    fits = (remez(samples, count) for count in itertools.count(2))
    best = next(coefficients for coefficients, error in fits if error < mp.ldexp(TOLERANCE, -precision))
    return [rounded(coefficient, precision) for coefficient in best]


def rounded(value: mp.mpf, bits: int, rounding: str = "n") -> float:
    return float(mp.fadd(value, 0, prec=bits, rounding=rounding))


def pieces(value: mp.mpf, count: int, precision: int, spare_bits: int) -> list[float]:
    """Floats that add up to `value`. Each but the last, times an integer of `spare_bits`, is exact."""
    if count == 1:
        return [rounded(value, precision)]
    head = rounded(value, precision - spare_bits, "d")
    return [head, *pieces(value - head, count - 1, precision, spare_bits)]


def entries(precision: int) -> list[tuple[str, str, list[float]]]:
    half_pi = pieces(mp.pi / 2, 2 if precision < 53 else 4, 53, 20)
    return [
        *((name, problem.formula, fit(problem, precision)) for name, problem in problems(precision).items()),
        ("erf_limit", "erf rounds to 1 from here on", [float(erf_limit(precision))]),
        ("ln2", "Pieces of log(2), for multiples below 2**11", pieces(mp.ln2, 2, precision, 11)),
        ("half_pi", "float64 pieces of pi / 2, for multiples below 2**20", half_pi),
    ]


def main() -> None:
    lines = ['"""Written by tools/fit_polynomials.py. Polynomials start with their constant term."""', ""]
    lines.append("COEFFICIENTS: dict[str, dict[str, tuple[float, ...]]] = {")
    for dtype, precision in PRECISIONS.items():
        lines.append(f'    "{dtype}": {{')
        for name, remark, values in entries(precision):
            lines += [f"        # {remark}", f'        "{name}": (']
            lines += [f"            {value!r}," for value in values]
            lines.append("        ),")
        lines.append("    },")
    TABLE.write_text("\n".join([*lines, "}  # fmt: skip", ""]))


if __name__ == "__main__":
    main()
