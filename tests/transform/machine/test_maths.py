import runpy
from pathlib import Path

import numpy as np
import pytest

from tensorsched import te
from tensorsched.testing import check

ROOT = Path(__file__).parents[3]
MEASURE = runpy.run_path(str(ROOT / "tools" / "measure_maths.py"))
ROWS = (line.split("|")[1:-1] for line in (ROOT / "docs" / "numbers.md").read_text().splitlines())
DOCUMENTED = {row[0].strip(" `"): row[1:] for row in ROWS if row}


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="The truth needs a wider type than float64.")
@pytest.mark.parametrize("column,dtype", [(0, "float32"), (1, "float64")])
@pytest.mark.parametrize("name", MEASURE["TRUTH"])
def test_the_documented_accuracy_holds(name, column, dtype):
    inputs, error = MEASURE["errors"](name, dtype, 300, MEASURE["compiled"](name))
    limit = float(DOCUMENTED[name][column])
    assert error.max() <= limit + 0.1, [x[error.argmax()] for x in inputs]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_within_one_ulp(dtype):
    A = te.placeholder((500,), dtype)
    outputs = te.compute(A.shape, lambda i: [f(A[i]) for f in (te.exp, te.log1p, te.tanh, te.sin, te.erf)])
    check(te.create_schedule(outputs[0].op), [A, *outputs])
