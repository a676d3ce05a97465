"""One call's share of a search: keeping the workers busy, recording what they find, and the finals."""

from __future__ import annotations

import concurrent.futures
import itertools
import math
import sqlite3
import time
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tensorsched.auto import store
from tensorsched.auto.choices import Answers
from tensorsched.auto.store import Key, Result, Trial
from tensorsched.auto.tuning.host import SETTING_UP, Job, Outcome
from tensorsched.auto.tuning.problem import Problem
from tensorsched.auto.tuning.proposals import Proposer, identity_of, leaders, standings
from tensorsched.error import TVMError

_FINALISTS = 4
_FINALS_SECONDS = 1.5
_WINNING = 0.99  # A smaller gain cannot be told from noise, even in the finals.
_WINNING_UNCONFIRMED = 0.95


class Budget(NamedTuple):
    seconds: float
    trials: float
    limit: float  # Seconds for one trial.


class Crew(NamedTuple):
    submit: Callable[[Job], Future[Outcome | None]]
    size: int  # How many trials to have under way.
    # Whether the next trials are planned only once all are done, since planning would disturb the timings.
    works_in_batches: bool


class Campaign:
    def __init__(
        self,
        key: Key,
        problem: Problem,
        proposer: Proposer,
        budget: Budget,
        trials: list[Trial],
        start: float,
    ) -> None:
        """`trials` are those of earlier calls, and `start` is when this one began."""
        self.key, self.problem, self.proposer = key, problem, proposer
        self.budget, self.trials = budget, trials
        self.origin = start - max((trial.elapsed for trial in trials), default=0)
        self.pending: dict[Future[Outcome | None], Job] = {}
        self.is_stored = True

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    @property
    def count(self) -> int:
        return sum(not trial.is_final for trial in self.trials)

    def _store(self, entry: Trial | Result) -> None:
        try:
            if self.is_stored:
                store.add(self.key, entry)
        except (sqlite3.Error, OSError) as error:
            self.is_stored = False
            warnings.warn(
                f"tune cannot write to {store.path()}: {error}. It goes on, but nothing will be remembered. "
                "Set TENSORSCHED_TUNING_FILE to use another file.",
                stacklevel=2,
            )

    def _submit(self, crew: Crew, answers: Answers, patience: float, is_final: bool = False) -> None:
        job = Job(self.problem, answers, is_final, self.budget.limit, patience, uuid.uuid4())
        try:
            self.pending[crew.submit(job)] = job
        except Exception as error:  # Each kind of executor has its own way to say that it is closed.
            raise concurrent.futures.BrokenExecutor(repr(error)) from error

    def _collect(self, until: float, report: Callable[[Trial | None], None]) -> None:
        """Record what finishes soon."""
        patience = min(max(until - self.elapsed, 0), 0.25)
        done, _ = concurrent.futures.wait(self.pending, patience, concurrent.futures.FIRST_COMPLETED)
        for future in done:
            job = self.pending.pop(future)
            # Any other error is the executor's, such as a lost worker, and is no fault of the candidate.
            error = None if future.cancelled() else future.exception()
            if isinstance(error, TVMError):
                raise error
            if error and not job.answers:
                raise TVMError(f"The executor cannot run a trial: {error!r}") from error
            if future.cancelled() or error or (outcome := future.result()) is None:
                continue
            if outcome.error and not job.answers:
                raise TVMError(f"The untuned schedule failed when it was run again. {outcome.error}")
            if outcome.error and not self.trials:  # The fault may be the problem's, as will soon show.
                continue
            self._store(trial := Trial(self.elapsed, *outcome, job.is_final, job.answers))
            self.trials.append(trial)
            report(trial)
        report(None)

    def _wait_for(self, is_wanted: Callable[[Job], bool], report: Callable[[Trial | None], None]) -> None:
        """An executor that has lost all its workers might never answer, so there is an end to it."""
        until = self.elapsed + 2 * SETTING_UP * self.budget.limit
        while any(map(is_wanted, self.pending.values())) and self.elapsed < until:
            self._collect(until, report)

    def _search(self, crew: Crew, report: Callable[[Trial | None], None]) -> None:
        end = self.budget.seconds - min(self.budget.seconds / 4, _FINALS_SECONDS)
        if not self.trials:  # Whatever is wrong with the problem itself shows here.
            self._submit(crew, {}, math.inf)
        is_first = True
        while self.elapsed < end:
            has_room = is_first or not (crew.works_in_batches and self.pending)
            while has_room and len(self.pending) < min(crew.size, self.budget.trials - self.count):
                answers = self.proposer.propose(self.trials, [job.answers for job in self.pending.values()])
                if answers is None or self.elapsed >= end:
                    break
                self._submit(crew, answers, end - self.elapsed)
            if not self.pending:
                break
            is_first = False
            self._collect(end, report)
        self.abandon(lambda job: bool(job.answers))
        self._wait_for(lambda job: not job.answers, report)

    def abandon(self, is_unwanted: Callable[[Job], bool] = lambda job: True) -> None:
        for future, job in self.pending.items():
            if is_unwanted(job):
                future.cancel()

    def best_so_far(self) -> Answers:
        (best,) = leaders(self.trials, self.proposer.applies, 1)
        is_confirmed = any(trial.is_final and trial.choices == best for trial in self.trials)
        bar = _WINNING if is_confirmed else _WINNING_UNCONFIRMED
        return best if standings(self.trials)[identity_of(best)] < bar else {}

    def run(self, crew: Crew, report: Callable[[Trial | None], None], earlier: Answers) -> Answers:
        """`report` gets each trial, and None now and then. An `earlier` winner defends its place."""
        self._search(crew, report)
        # The best of many timings is partly luck, so only a new measurement can name the winner.
        best = itertools.takewhile(bool, leaders(self.trials, self.proposer.applies, _FINALISTS))
        finalists, first = {identity_of(each): each for each in (*best, earlier) if each}, len(self.trials)
        for answers in finalists.values():
            self._submit(crew, answers, math.inf, is_final=True)
        self._wait_for(lambda job: job.is_final, report)
        finals = [trial for trial in self.trials[first:] if trial.is_final]
        winners = sorted((trial for trial in finals if trial.ratio < _WINNING), key=lambda trial: trial.ratio)
        winner = winners[0].choices if winners else {}
        if finalists and not finals:  # The executor has lost them all, so the next call must try again.
            return self.best_so_far()
        spent = self.elapsed if self.count >= self.budget.trials else self.budget.seconds
        self._store(Result(self.problem.version, min(spent, self.budget.seconds), self.count, winner))
        return winner
