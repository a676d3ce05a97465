"""One case: a graph, a schedule of it, and the verdict on what the compiler makes of them."""

import re
import traceback
import warnings
from typing import NamedTuple

import tensorsched as ts
from tensorsched.error import InternalError

from .graphs import random_graph
from .schedules import Scheduler

RIGHT, REFUSED, FAILED = "right", "refused", "failed"


class Verdict(NamedTuple):
    outcome: str
    is_legal: bool = True
    fault: str = ""  # Much the same for failures that have the same cause.
    report: str = ""


class Automatic:
    """`autoschedule` in the place of the random scheduler."""

    is_legal = True

    def __init__(self, outputs, args, target):
        self.s, self.args, self.target = ts.te.create_schedule(outputs), args, target

    def run(self):
        self.s = ts.autoschedule(self.args, self.target)


class Case:
    def __init__(self, dice, target, is_automatic=False):
        self.graph = random_graph(dice, is_large=is_automatic and dice.chance(50))
        self.target, self.seed = target, dice.below(1000)
        graph, on_gpu = self.graph, "gpu" in ts.target.Target(target).keys
        sizes = {graph.names[name]: value for name, value in graph.sizes.items()}
        self.scheduler = (
            Automatic(graph.outputs, graph.args, target)
            if is_automatic
            else Scheduler(dice, graph.outputs, graph.args, sizes, on_gpu, is_daring=dice.chance(15))
        )
        self.error = None
        try:
            self.scheduler.run()
        except Exception as error:
            self.error = error

    @property
    def is_legal(self):
        return self.scheduler.is_legal

    def program(self):
        """A program that runs this case by itself, up to any step that raised."""
        script = re.sub(r"(?m)^(from tensorsched|# Needs).*\n+", "", self.scheduler.s.as_python())
        call = f"ts.testing.check(s, args, {self.target!r}, sizes={self.graph.sizes}, seed={self.seed})"
        return f"{self.graph.source}\n{script}{call}\n"

    def _check(self):
        if self.error:
            raise self.error
        s, graph, names = self.scheduler.s, self.graph, dict(self.graph.names)
        ts.testing.check(s, graph.args, self.target, sizes=graph.sizes, seed=self.seed)
        exec(s.as_python(), names)
        if str(ts.lower(s, graph.args)) != str(ts.lower(names["s"], graph.args)):
            raise AssertionError("Replaying as_python() gives other IR.")

    def run(self):
        is_legal = self.scheduler.is_legal
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A kernel that `build` warns of is refused at the call.
                self._check()
        except Exception as error:
            if not is_legal and isinstance(error, ts.TVMError) and not isinstance(error, InternalError):
                return Verdict(REFUSED, is_legal)
            notes = "".join(f"# {line}\n" for line in _describe(error).splitlines())
            kind = "legal by construction" if is_legal else "arbitrary"
            return Verdict(
                FAILED, is_legal, _fault(error), f"{self.program()}# The schedule is {kind}.\n{notes}"
            )
        return Verdict(RIGHT, is_legal)


def _is_crash(error):
    return not isinstance(error, ts.TVMError | AssertionError) or isinstance(error, InternalError)


def _describe(error):
    if _is_crash(error):
        return "".join(traceback.format_exception(error.__cause__ or error, limit=-3, chain=False))[-1500:]
    return f"{type(error).__name__}: {error}"[:1500]


def _fault(error):
    if _is_crash(error):
        cause = error.__cause__ or error
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        return f"{type(cause).__name__} in {frame.name}"
    if "its definition gives" in str(error):
        return "wrong value"
    return " ".join(re.findall(r"(?<![\w.])[A-Za-z]{2,}(?![\w.])", re.sub("`.*?`", "", str(error)))[:7])
