"""All that another process needs in order to build and run the candidates of one search."""

from __future__ import annotations

import pickle
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tensorsched import abi
from tensorsched.auto import graph_data
from tensorsched.auto.choices import Answers
from tensorsched.auto.hardware import Cpu, Gpu
from tensorsched.auto.scheduler import outputs_among, write_schedule
from tensorsched.driver import build
from tensorsched.error import TVMError
from tensorsched.runtime import Module
from tensorsched.runtime.registry import get_global_func, register_func
from tensorsched.tir.expr import StringImm, Var
from tensorsched.tir.intrinsic import Op, register_op_attr
from tensorsched.transform.intrinsic_rules import register_intrin_lowering

_RULE = ".FLowerIntrinsic"


class Problem(NamedTuple):
    identity: uuid.UUID
    graph: bytes  # From `packed`.
    target: str
    device: str
    hardware: Cpu | Gpu
    version: int  # The version of the schedule that serves these sizes.
    inputs: Mapping[int, np.ndarray]  # Those that the user has given, by their positions.

    def unpacked(self) -> tuple[Sequence[Any], dict[Var, Any]]:
        """The arguments, and the values of their variables."""
        records, functions, intrinsics = pickle.loads(self.graph)
        for name, function in functions.items():
            register_func(name, function, override=True)
        for name, attributes in intrinsics.items():
            for key, value in attributes.items():
                register_op_attr(name, key, value)
                if key.endswith(_RULE):
                    register_intrin_lowering(name, key.removesuffix(_RULE), f=value)
        args, sizes = graph_data.rebuild(records)
        return args, sizes

    def built(self, answers: Answers) -> Module:
        args, _ = self.unpacked()
        schedule = write_schedule(outputs_among(args, "tune"), self.hardware, {self.version: answers})
        return build(schedule, args, self.target)

    def compiled(self, answers: Answers) -> list[abi.Program]:
        """Another process on this machine loads these at once, as their machine code is in the cache."""
        with warnings.catch_warnings(action="ignore"):  # Of a device's limits, which are raised instead.
            programs = self.built(answers).programs
        if programs[0].refusal:  # Found out at the call, it would cost the worker that measures.
            raise TVMError(programs[0].refusal)
        return programs


def packed(args: Iterable[Any], sizes: Mapping[Var, Any]) -> bytes:
    """The graph, with the Python functions and the intrinsics that it calls by name."""
    records = graph_data.flatten([list(args), sizes])
    texts = [arguments[0] for make, arguments in records if make is StringImm]
    functions = {text: function for text in texts if (function := get_global_func(text, allow_missing=True))}
    intrinsics = {arguments[0]: make(*arguments).attrs for make, arguments in records if make == Op.get}
    try:
        return cloudpickle.dumps((records, functions, intrinsics))
    except (pickle.PicklingError, TypeError, TVMError) as error:
        names = ", ".join([*functions, *intrinsics])
        raise TVMError(
            f"tune must send the functions that the graph calls ({names}) to other processes, but one "
            f"refers to something that cannot be pickled: {error}"
        ) from None
