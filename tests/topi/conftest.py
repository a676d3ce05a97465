import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te


@pytest.fixture
def agrees():
    """Assert that `operator` of placeholders for `arrays` gives `expected`, by definition and when built.

    `symbolic` lists the axes whose extents are left to the call.
    """

    def check(operator, arrays, expected, symbolic=(), build=True):
        sizes, inputs = {}, []
        for number, array in enumerate(arrays):
            shape = [
                sizes.setdefault(extent, te.var(f"n{extent}")) if axis in symbolic else extent
                for axis, extent in enumerate(array.shape)
            ]
            inputs.append(te.placeholder(shape, array.dtype, f"X{number}"))
        outputs = operator(*inputs)
        outputs, expected = (each if isinstance(each, list) else [each] for each in (outputs, expected))
        args = [*inputs, *outputs]
        for got, wanted in zip(ts.testing.reference(args, *arrays), expected, strict=True):
            np.testing.assert_allclose(got, np.asarray(wanted), rtol=2e-5, atol=2e-6, strict=True)
        for target, _ in ts.testing.enabled_targets() if build else ():
            # A GPU's compiler is slow, so it gets only the cases that ask for it.
            if build == "everywhere" or not ts.target.Target(target).is_gpu:
                ts.testing.check(ts.autoschedule(outputs, target), args, target, inputs=arrays)

    return check


@pytest.fixture
def floats():
    random = np.random.default_rng(0)
    return lambda *shape: random.uniform(-2, 2, shape).astype("float32")
