"""Running trials on this machine: several workers compile, and one for each device measures."""

from __future__ import annotations

import os
import threading
import time
import uuid
from typing import NamedTuple

from tensorsched import abi
from tensorsched.auto.choices import Answers
from tensorsched.auto.hardware import Cpu, Gpu, device_name, hardware_of
from tensorsched.auto.tuning import bench, locks
from tensorsched.auto.tuning.problem import Problem
from tensorsched.auto.tuning.worker import Failure, Overdue, Worker
from tensorsched.error import TVMError
from tensorsched.target import Target

SETTING_UP = 10  # The untuned schedule and the data get this many times a trial's limit.
_IDLE_SECONDS = 10  # After which workers leave, and give back their memory.


class Job(NamedTuple):
    problem: Problem
    answers: Answers
    is_final: bool
    limit: float  # Seconds, for compiling and again for measuring.
    patience: float  # Seconds, after which nobody wants the outcome.
    identity: uuid.UUID  # Dask would answer an equal job from memory.


class Outcome(NamedTuple):
    seconds: float | None
    untuned: float | None
    error: str = ""


class _Measurer(NamedTuple):
    worker: Worker
    problem: uuid.UUID  # The one whose bench it holds,
    seconds: float  # and how long the untuned schedule takes on it.


class Host:
    """Any number of threads may call `run`."""

    def __init__(self) -> None:
        self._lock, self._is_closed, self._running = threading.RLock(), False, 0
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._measurers: dict[str, _Measurer] = {}  # By device.
        self._programs: dict[tuple[uuid.UUID, str], list[abi.Program]] = {}  # Finalists come back.
        self._timer = threading.Timer(_IDLE_SECONDS, self._dismiss_if_idle)

    def run(self, job: Job) -> Outcome | None:
        """None if its patience runs out, which says nothing against the candidate."""
        deadline, target = time.monotonic() + job.patience, Target(job.problem.target)
        if (device := device_name(target)) != job.problem.device:
            raise TVMError(
                f"The executor's workers must have the same device, but one has {job.problem.device} and "
                f"another has {device or 'none'}."
            )
        with self._lock:
            self._running += 1
            self._timer.cancel()
        try:
            programs = self._compile(job, deadline) if job.answers else []
            return (
                None if programs is None else self._measure(job, programs, locks.device_of(target), deadline)
            )
        except Failure as failure:
            return Outcome(None, None, str(failure))
        finally:
            with self._lock:
                self._running -= 1
                if not self._running and not self._is_closed:
                    self._timer = threading.Timer(_IDLE_SECONDS, self._dismiss_if_idle)
                    self._timer.daemon = True
                    self._timer.start()

    def _new_worker(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise Failure("The search has ended.")
            self._workers.append(Worker())
            return self._workers[-1]

    def _compile(self, job: Job, deadline: float) -> list[abi.Program] | None:
        key = job.problem.identity, repr(sorted(job.answers.items()))
        if key in self._programs:
            return self._programs[key]
        with locks.compiling():
            if (limit := min(job.limit, deadline - time.monotonic())) <= 0:
                return None
            with self._lock:
                self._idle = [worker for worker in self._idle if worker.is_alive]
                worker = self._idle.pop() if self._idle else self._new_worker()
            try:
                programs = worker.call(limit, job.problem._replace(inputs={}).compiled, job.answers)
            except Overdue:
                if limit < job.limit:
                    return None
                raise
            finally:
                with self._lock:
                    self._idle.append(worker)
        return self._programs.setdefault(key, programs)

    def _measurer(self, job: Job, device: str) -> _Measurer:
        former = self._measurers.pop(device, None)
        worker = former.worker if former and former.worker.is_alive else self._new_worker()
        if former and (former.worker, former.problem) == (worker, job.problem.identity):
            return self._measurers.setdefault(device, former)
        try:
            seconds = worker.call(SETTING_UP * job.limit, bench.set_up, job.problem)
        except Failure as failure:
            worker.stop()
            raise TVMError(f"tune cannot run the untuned schedule. {failure}") from None
        return self._measurers.setdefault(device, _Measurer(worker, job.problem.identity, seconds))

    def _measure(self, job: Job, programs: list[abi.Program], device: str, deadline: float) -> Outcome | None:
        with locks.timing(device):
            if time.monotonic() > deadline:
                return None
            worker, _, seconds = self._measurer(job, device)
            try:
                limit = job.limit + bench.MOST_CALLS * seconds
                return Outcome(*worker.call(limit, bench.measure, programs, job.is_final))
            except Failure:
                worker.stop()  # The candidate may have spoilt its data or its device.
                raise

    def _dismiss(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._workers, self._idle, self._measurers, self._programs = [], [], {}, {}

    def _dismiss_if_idle(self) -> None:
        with self._lock:
            if not self._running:
                self._dismiss()

    def close(self) -> None:
        """End every worker now. Trials that are under way fail."""
        with self._lock:
            self._is_closed = True
            self._timer.cancel()
            self._dismiss()


_hosts: dict[int, Host] = {}  # By process, as a forked one cannot use its parent's workers.


def run_here(job: Job) -> Outcome | None:
    """What a user's executor is given to run."""
    return _hosts.setdefault(os.getpid(), Host()).run(job)


def describe(target: str) -> tuple[str, Cpu | Gpu]:
    return device_name(Target(target)), hardware_of(Target(target))
