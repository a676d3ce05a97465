import numpy as np
import pytest
from tensorsched.tools.tensor_descriptor import TensorDescriptor

import tensorsched as ts
import tensorsched.language as tl


@tl.constexpr_function
def positions(shape):
    return tl.arange(0, int(np.prod(shape))).reshape(shape)


@ts.jit
def apply_formula(inputs, outputs, FORMULA: tl.constexpr, SHAPES: tl.constexpr, RESULTS: tl.constexpr):
    tiles = [tl.load(pointer + positions(shape)) for pointer, shape in zip(inputs, SHAPES, strict=True)]
    for pointer, value, shape in zip(outputs, FORMULA(*tiles), RESULTS, strict=True):
        tl.static_assert(value.dtype == pointer.dtype.element_ty, f"{value.dtype} for {pointer.dtype}")
        tl.static_assert(value.shape == shape, f"{value.shape} for {shape}")
        tl.store(pointer + positions(shape), value)


class Backend:
    """Runs kernels in the interpreter or on one kind of device."""

    def __init__(self, name):
        self.name = name
        self.device = {"opencl": ts.opencl, "cuda": ts.cuda}.get(name, ts.cpu)()

    def jit(self, kernel, **options):
        return ts.jit(kernel.fn, interpret=self.name == "interpreter", **options)

    def __call__(self, kernel, grid, *arguments, **keywords):
        """Launch with device copies of the NumPy arrays, and copy the results back into those."""
        copies = {}

        def moved(value):
            if isinstance(value, np.ndarray):
                return copies.setdefault(id(value), (value, ts.nd.array(value, self.device)))[1]
            if isinstance(value, TensorDescriptor):
                return type(value)(**vars(value) | {"base": moved(value.base)})
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(moved, value))
            return value

        if isinstance(kernel, ts.JITFunction):
            kernel = self.jit(kernel, debug=kernel.debug)
        kernel[grid](*moved(arguments), **keywords)
        for array, copy in copies.values():
            array[...] = copy.numpy().view(array.dtype)

    def check(self, formula, *inputs, tolerance=0):
        """`formula(*tiles)` gives pairs of a tile and the array that it must equal, dtype and all."""
        wanted = []

        @ts.jit(interpret=True)
        def survey(inputs, SHAPES: tl.constexpr, NOTE: tl.constexpr):
            NOTE([tl.load(pointer + positions(shape)) for pointer, shape in zip(inputs, SHAPES, strict=True)])

        shapes = tuple(each.shape for each in inputs)
        with np.errstate(all="ignore"):
            note = lambda tiles: wanted.extend(np.asarray(array) for _, array in formula(*tiles))
            survey[(1,)](tuple(map(ts.nd.array, inputs)), shapes, note)
            outputs = tuple(np.zeros(each.size, each.dtype) for each in wanted)
            values = tl.constexpr_function(lambda *tiles: [tile for tile, _ in formula(*tiles)])
            self(apply_formula, (1,), inputs, outputs, values, shapes, tuple(each.shape for each in wanted))
        for number, (got, array) in enumerate(zip(outputs, wanted, strict=True)):
            array, message = array.ravel(), f"Pair {number}"
            if array.dtype.kind in "biu":
                np.testing.assert_array_equal(got, array, message)
            else:
                got, array = got.astype("float64"), array.astype("float64")
                np.testing.assert_allclose(got, array, tolerance, tolerance / 16, err_msg=message)


@pytest.fixture(params=["interpreter", "llvm", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    if request.param in ("opencl", "cuda") and not ts.testing.device_enabled(request.param):
        pytest.skip(f"There is no {request.param} device.")
    return Backend(request.param)


@pytest.fixture
def whole_float32(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape, dtype="float32": generator.standard_normal(shape).astype(dtype)
