"""Reading what a user asks to have tuned: the graph, the sizes to measure it at, and the device."""

from __future__ import annotations

import contextlib
import json
import reprlib
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from tensorsched.auto import store
from tensorsched.auto.choices import Answers, Choices
from tensorsched.auto.graph_data import fingerprint
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.scheduler import first_that_applies, outputs_among, plan, usual_plan
from tensorsched.auto.tuning.host import describe
from tensorsched.auto.tuning.problem import Problem, packed
from tensorsched.auto.tuning.samples import view_of
from tensorsched.error import TVMError
from tensorsched.runtime.dlpack import is_array
from tensorsched.target import BACK_ENDS, Target
from tensorsched.te.operation import PlaceholderOp
from tensorsched.te.reference import Evaluator, array_shape, bind_sizes, from_stored
from tensorsched.te.reference.expressions import scalar
from tensorsched.te.reference.sampling import by_object, given_sizes, variables_of
from tensorsched.te.schedule import Schedule
from tensorsched.te.tensor import Tensor
from tensorsched.tir.dtype import NOT_IN_NUMPY
from tensorsched.tir.expr import Var


def _on_host(given: Any, name: str) -> np.ndarray:
    """The values of any library's array, or of nested lists."""
    if is_array(given) and not isinstance(given, np.ndarray):
        view = view_of(given)
        return from_stored(view.numpy(), view.dtype.scalar)
    with contextlib.suppress(ValueError):  # Lists of unequal lengths.
        values = np.asarray(given)
        if values.dtype.kind in "biuf" or values.dtype.name in NOT_IN_NUMPY:
            return values
    raise TVMError(f"`inputs` must give {name} an array of real numbers, not {reprlib.repr(given)}.")


def _device_behind(executor: Executor | None, target: str) -> tuple[str, Cpu | Gpu]:
    if executor is None:
        return describe(target)
    try:
        return executor.submit(describe, target).result()
    except Exception as error:
        raise TVMError(
            f"The executor cannot run tensorsched, which must be installed on its workers: {error!r}"
        ) from error


class Case:
    def __init__(self, args: Any, target: Any, executor: Any, sizes: Any, inputs: Any) -> None:
        self.outputs, self.target = outputs_among(args, "tune"), Target(target or Target.current() or "llvm")
        if not isinstance(args, Sequence) or not all(isinstance(arg, Tensor | Var) for arg in args):
            raise TVMError(f"tune needs all that build will be given, as in [A, B, C], and not {args!r}.")
        if self.target.kind.name not in BACK_ENDS:
            raise TVMError(f"tune cannot run {self.target.kind}. It runs {', '.join(BACK_ENDS)}.")
        if not isinstance(executor, Executor | None):
            raise TVMError(
                f"`executor` must be a concurrent.futures.Executor, not {type(executor).__name__}. "
                "For a Dask client, pass client.get_executor()."
            )
        self.args = list(args)
        device, self.hardware = _device_behind(executor, str(self.target))
        if not device:
            where = "the executor's worker" if executor else "this machine"
            raise TVMError(
                f"tune must run what it builds, but {where} has no {self.target.kind} device. Pass an "
                "`executor` whose workers have one, or use autoschedule."
            )
        _, usual, cases = usual_plan(self.outputs, self.hardware, Choices())
        self.sizes = self._read_sizes(usual, sizes, inputs)
        evaluator = Evaluator({variable: scalar(n, variable.dtype) for variable, n in self.sizes.items()})
        applying = ((n, case[1]) for n, case in enumerate(cases, 1) if evaluator.number(case[0]))
        self.version, self._planned_sizes = next(applying, (0, usual))
        self.key = store.Key(fingerprint(self.outputs), device, json.dumps(list(self.sizes.values())))

    def _read_sizes(self, usual: Mapping[Var, int], sizes: Any, inputs: Any) -> dict[Var, Any]:
        tensors = [arg for arg in self.args if isinstance(arg, Tensor)]
        variables = list(dict.fromkeys([*usual, *variables_of(self.args)]))
        given = given_sizes(sizes, variables)
        placeholders = [each for each in tensors if isinstance(each.op, PlaceholderOp)]
        arrays = by_object(inputs, placeholders, "inputs")
        self.inputs = {tensor: _on_host(array, tensor.name) for tensor, array in arrays.items()}
        values = {**usual, **bind_sizes(self.inputs, given)}
        if missing := [each.name for each in variables if each not in values]:
            raise TVMError(f"tune needs a value for {missing[0]}. Give one as sizes={{{missing[0]!r}: ...}}.")
        for tensor in tensors:
            shape = array_shape(tensor, values)
            if tensor in self.inputs and (found := self.inputs[tensor].shape) != shape:
                raise TVMError(f"{tensor.name} has the shape {shape}, but `inputs` gives it one of {found}.")
        return {each: (float if each.dtype.is_float else int)(values[each]) for each in variables}

    def problem(self) -> Problem:
        inputs = {n: self.inputs[arg] for n, arg in enumerate(self.args) if arg in self.inputs}
        graph, target = packed(self.args, self.sizes), str(self.target)
        return Problem(uuid.uuid4(), graph, target, self.key.device, self.hardware, self.version, inputs)

    def plan(self, choices: Choices) -> Schedule:
        """Only the version that is being tuned."""
        return plan(self.outputs, self.hardware, self._planned_sizes, choices).schedule

    def schedule(self, answers: Answers) -> Schedule:
        """With what is stored for its other versions."""
        own = {self.version: answers}
        others = store.best_answers(self.key.graph, self.key.device)
        return first_that_applies(self.outputs, self.hardware, others | own, own)
