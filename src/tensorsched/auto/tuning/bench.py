"""In the worker that measures: one problem's data and untuned function, against which each candidate runs."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched import abi
from tensorsched.auto.scheduler import outputs_among
from tensorsched.auto.tuning.problem import Problem
from tensorsched.auto.tuning.samples import VARIETIES, Variety, sample
from tensorsched.auto.tuning.verifier import Verifier, usual_size
from tensorsched.error import TVMError
from tensorsched.runtime import Module, devices, ndarray
from tensorsched.runtime.timing import call_times
from tensorsched.target import Target
from tensorsched.te.dependencies import producers_first
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.reference import array_shape
from tensorsched.te.tensor import Tensor
from tensorsched.tir.dtype import FLOAT_FORMATS
from tensorsched.tir.expr import Var

_FEWEST_ROUNDS, _ROUNDS, _FINAL_ROUNDS = 2, 4, 7
_WARMING, _BURST = 2, 8  # Milliseconds.
_HOPELESS = 1.25  # Times the untuned time. One round is enough for a candidate that is so slow.
MOST_CALLS = 10 * _FINAL_ROUNDS  # Of a kernel that takes longer than a burst, in one measurement.


def _tolerance(outputs: Sequence[Tensor]) -> float:
    """Half the digits of the narrowest float that is computed: a regrouped sum rounds another way."""
    ops = producers_first(tensor.op for tensor in outputs)
    dtypes = [each.dtype for op in ops if not isinstance(op, PlaceholderOp) for each in op.outputs]
    return max((2 ** (-FLOAT_FORMATS[x.scalar].precision / 2) for x in dtypes if x.is_float), default=0)


class Bench:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.target, self.device = Target(problem.target), devices.device(problem.target)
        (self.args, self.sizes), self.untuned = problem.unpacked(), problem.built({})
        outputs = outputs_among(self.args, "tune")
        self.values: dict[int, Any] = {}  # By the positions of the arguments.
        for position, arg in enumerate(self.args):
            self.values[position] = self.sizes[arg] if isinstance(arg, Var) else self._array(arg)
        written = [n for n, arg in enumerate(self.args) if any(arg is output for output in outputs)]
        written = [n for n in written if math.prod(self.values[n].shape)]
        sizes, tolerance, self.verifiers = self._choose_inputs(written), _tolerance(outputs), []
        for position, size in zip(written, sizes, strict=True):
            arg, wanted = self.args[position], self.values[position]
            output = self.values[position] = self._array(arg)
            self.verifiers.append(Verifier(arg.name, output, wanted, size, tolerance, self.target))

    def _array(self, tensor: Tensor) -> ndarray.NDArray:
        return ndarray.empty(array_shape(tensor, self.sizes)[: tensor.ndim], tensor.dtype, self.device)

    def _run_on(self, variety: Variety) -> None:
        for position, arg in enumerate(self.args):
            if position in self.problem.inputs:
                self.values[position].copyfrom(self.problem.inputs[position])
            elif isinstance(arg, Tensor) and isinstance(arg.op, PlaceholderOp):
                values = sample(array_shape(arg, self.sizes), arg.dtype, variety, position)
                self.values[position].copyfrom(values)
        self.bound(self.untuned)()
        self.device.sync()

    def _choose_inputs(self, written: Sequence[int]) -> list[float]:
        """Run on the most varied valid inputs, with no NaN if possible. Gives the outputs' usual sizes."""
        for variety in VARIETIES:
            try:
                self._run_on(variety)
            except TVMError as error:
                failure = error
                continue
            found = [usual_size(self.values[position]) for position in written]
            if -1 not in variety.signs or not any(has_nan for _, has_nan in found):
                return [size for size, _ in found]
        raise TVMError(f"{failure}\nIf only some inputs are valid, give them to tune as `inputs`.")

    def bound(self, module: Module) -> Callable[[], None]:
        return functools.partial(module, *self.values.values())

    def summary(self, times: Sequence[float]) -> float:
        """Other work can only slow a CPU down, but a GPU's clock goes both ways."""
        return statistics.median(times) if self.target.is_gpu else min(times)

    def seconds(self, module: Module) -> float:
        is_cuda = self.device.device_type == abi.CUDA
        return self.summary(call_times(self.bound(module), _WARMING, _BURST, is_cuda)) / 1e3

    def measure(self, module: Module, is_final: bool) -> tuple[float, float]:
        for verifier in self.verifiers:
            verifier.spoil()
        self.bound(module)()
        for verifier in self.verifiers:
            verifier.verify()
        own: list[float] = []
        untuned: list[float] = []
        for number in range(_FINAL_ROUNDS if is_final else _ROUNDS):
            # Whichever runs second meets the heat and the caches that the first has left.
            for times, each in [(own, module), (untuned, self.untuned)][:: -1 if number % 2 else 1]:
                times.append(self.seconds(each))
            # On a CPU, what looks like a gain is often a disturbance of the untuned calls.
            ratio = self.summary(own) / self.summary(untuned)
            is_settled = len(own) >= _FEWEST_ROUNDS and (self.target.is_gpu or ratio >= 1)
            if not is_final and (is_settled or ratio > _HOPELESS):
                break
        # One lucky burst must not decide the finals, so they go by the middle round.
        ratios = [a / b for a, b in zip(own, untuned, strict=True)]
        usual = self.summary(untuned)
        return usual * statistics.median(ratios) if is_final else self.summary(own), usual


_benches: list[Bench] = []  # At most one.


def set_up(problem: Problem) -> float:
    """Gives the seconds of the untuned schedule."""
    _benches.clear()
    _benches.append(bench := Bench(problem))
    return bench.seconds(bench.untuned)


def measure(programs: Sequence[abi.Program], is_final: bool) -> tuple[float, float]:
    """The seconds of a candidate if its values are right, and of the untuned one, which needs no programs."""
    (bench,) = _benches
    return bench.measure(Module(programs) if programs else bench.untuned, is_final)
