import contextlib

import numpy as np
import pytest

from tensorsched import runtime, tir
from tensorsched.codegen import generate
from tensorsched.target import Target


class Code:
    """One function of hand-made, lowered IR, written with `ib`, for one back end."""

    def __init__(self, kind):
        self.kind, self.target = kind, Target(kind)
        self.ib = tir.ir_builder.create()
        self.parameters, self.values, self.attrs = [], [], {"global_symbol": "case"}

    def array(self, values, name="A", dtype=None, shape=None):
        """An argument, as a flat pointer."""
        dtype = tir.DataType(dtype or values.dtype.name)
        shape = shape or (values.shape[:-1] if dtype.lanes > 1 else values.shape)
        buffer = tir.decl_buffer(shape, dtype, name)
        self.parameters.append(buffer)
        self.values.append(values)
        return self.ib.buffer_ptr(buffer)

    def output(self, shape, dtype, name="B"):
        return self.array(np.full(shape, 77).astype(dtype), name)

    def scalar(self, value, dtype, name="x"):
        self.parameters.append(tir.Var(name, dtype))
        self.values.append(value)
        return self.parameters[-1]

    def thread(self, tag, extent):
        axis = tir.IterVar((0, extent), tag, tir.IterVar.ThreadIndex, tag)
        self.ib.scope_attr(axis, "thread_extent", extent)
        return axis.var

    @contextlib.contextmanager
    def each(self, count=1, kind="serial"):
        """A kernel with `count` blocks, or on a CPU a loop."""
        if self.target.is_gpu:
            with self.ib.new_scope():
                yield self.thread("blockIdx.x", count)
        else:
            with self.ib.for_range(0, count, kind=kind) as i:
                yield i

    def generate(self):
        self.program = generate(tir.PrimFunc(self.parameters, self.ib.get(), attrs=self.attrs), self.target)
        return self.program

    def run(self):
        """The arrays after a call. With no device the code is compiled, and then the test is skipped."""
        self.module, device = runtime.Module([self.generate()]), runtime.device(self.kind)
        if not device.exist:
            pytest.skip(f"compiled, but there is no {self.kind} device to run it")
        self.arrays, arguments = [], []
        for parameter, value in zip(self.parameters, self.values, strict=True):
            if isinstance(parameter, tir.Buffer):
                lanes = parameter.dtype.lanes
                empty = runtime.ndarray.empty(
                    value.shape[: value.ndim - (lanes > 1)], parameter.dtype, device
                )
                self.arrays.append(empty.copyfrom(value))
            arguments.append(self.arrays[-1] if isinstance(parameter, tir.Buffer) else value)
        self.module(*arguments)
        device.sync()
        originals = [value for value in self.values if isinstance(value, np.ndarray)]
        return [array.numpy().view(old.dtype) for array, old in zip(self.arrays, originals, strict=True)]


@pytest.fixture(params=["llvm", "c", "opencl", "cuda"])
def code(request):
    return Code(request.param)


@pytest.fixture(params=["llvm", "c"])
def cpu_code(request):
    return Code(request.param)


@pytest.fixture(params=["opencl", "cuda"])
def gpu_code(request):
    return Code(request.param)


@pytest.fixture
def code_for():
    return Code
