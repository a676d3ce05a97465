"""Which candidate to measure next: one of the best so far, with another answer to one of its decisions."""

from __future__ import annotations

import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from tensorsched.auto.choices import Answers, Choices, Decision, Ranking
from tensorsched.auto.search import IMPOSSIBLE, Setting
from tensorsched.auto.store import Trial
from tensorsched.auto.tuning import surrogate
from tensorsched.error import TVMError
from tensorsched.te.schedule import Schedule

_ODDS = (4, 2, 1)  # That each of the best three is the one to change.
_MOST_BASES = 16  # The rest of these are changed once nothing is left around those three.
_DOWN_THE_LIST = 150
_WORST_COST = 2.5  # Times that of the model's favourite. The models are seldom so far out.
_TRUST = 0.7  # In a model's word that one setting is slower than another.
_WORST_RATIO = 1.8  # How much slower than that a candidate is, or that it fails, teaches no more.
_MOST_REMEMBERED = 300  # Trials, as the surrogate's time grows with their cube.

Identity = frozenset[tuple[str, Setting]]


def identity_of(answers: Answers) -> Identity:
    return frozenset(answers.items())


class Proposer:
    def __init__(self, plan: Callable[[Choices], Schedule], seed: int) -> None:
        self._plan, self._random = plan, random.Random(seed)
        self._rankings: dict[str, Ranking] = {}
        self._decisions: dict[Identity, dict[str, Decision]] = {}  # Of each candidate that has been planned.
        self._known: dict[str, Decision] = {}  # One of each name, for its costs.
        self._alternatives: dict[tuple[str, Setting], list[Setting]] = {}
        self._tried: set[Identity] = set()
        self._texts: set[str] = set()
        self._idle: set[tuple[str, Setting]] = set()  # Answers that have changed nothing in a schedule.
        self._admit({})

    def _admit(self, answers: Answers) -> Answers | None:
        """Those of `answers` that apply, if they make a schedule that has not been seen."""
        self._tried.add(identity_of(answers))
        choices = Choices(answers, self._rankings)
        try:
            text = self._plan(choices).as_python()
        except TVMError:
            self._decisions[identity_of(answers)] = {}
            return None
        self._tried.add(identity_of(choices.used))
        for each in (answers, choices.used):
            self._decisions[identity_of(each)] = choices.decisions
        self._known = choices.decisions | self._known
        is_new = text not in self._texts
        self._texts.add(text)
        return choices.used if is_new else None

    def _decisions_of(self, answers: Answers) -> dict[str, Decision]:
        if identity_of(answers) not in self._decisions:  # It comes from the store.
            self._admit(answers)
        return self._decisions[identity_of(answers)]

    def applies(self, answers: Answers) -> bool:
        decisions = self._decisions_of(answers)
        return all(name in decisions and decisions[name].setting == each for name, each in answers.items())

    def _share(self, decision: Decision) -> float:
        """How much of the whole it bears on. One that is about no stage bears on all."""
        return decision.work / max(each.work for each in self._known.values()) if decision.work else 1

    def _others(self, name: str, decision: Decision) -> list[Setting]:
        """Down the model's list, and around the present setting."""
        space, setting, _ = decision
        if (name, setting) not in self._alternatives:
            ranked = space.ranked()
            found = dict.fromkeys([*(each for _, each in ranked[:_DOWN_THE_LIST]), *space.around(setting)])
            worst = _WORST_COST * ranked[0][0]
            self._alternatives[name, setting] = [x for x in found if x != setting and space.cost(x) <= worst]
        return [each for each in self._alternatives[name, setting] if (name, each) not in self._idle]

    def _described(self, candidates: Sequence[Answers]) -> tuple[np.ndarray, np.ndarray]:
        """Coordinates for the surrogate, and the logarithm of the ratio that the models expect."""
        columns, expected = [np.zeros((len(candidates), 0))], np.zeros(len(candidates))
        for name in {name for each in candidates for name in each} & self._known.keys():
            space, share = self._known[name].space, self._share(self._known[name])
            least, usual = space.ranked()[0]
            settings = [each.get(name, usual) for each in candidates]
            settings = [each if len(each) == len(usual) else usual for each in settings]
            columns.append(math.sqrt(share) * np.log2(1 + np.abs(np.array(settings, float))))
            costs = np.array([space.cost(each) for each in settings], float)
            expected += _TRUST * share * np.log(np.where(costs < IMPOSSIBLE, costs / least, 1))
        return np.concatenate(columns, axis=1), expected

    def _most_promising(
        self, candidates: Sequence[Answers], trials: Sequence[Trial], pending: Sequence[Answers]
    ) -> int:
        points, expected = self._described([*(trial.choices for trial in trials), *pending, *candidates])
        first, second = len(trials), len(trials) + len(pending)
        values = np.log([min(trial.ratio, _WORST_RATIO) for trial in trials]) - expected[:first]
        mean, deviation = surrogate.predict(points[:first], values, points[first:second], points[second:])
        daring = self._random.uniform(0.3, 2)
        return int(np.argmin(expected[second:] + mean - daring * deviation))

    def _changed(self, base: Answers, trials: Sequence[Trial], pending: Sequence[Answers]) -> Answers | None:
        decisions = self._decisions_of(base)
        while True:
            options = {
                name: [
                    x for x in self._others(name, each) if identity_of({**base, name: x}) not in self._tried
                ]
                for name, each in decisions.items()
            }
            odds = [math.sqrt(len(options[name]) * self._share(each)) for name, each in decisions.items()]
            if not any(odds):
                return None
            (name,) = self._random.choices(list(decisions), odds)
            candidates = [{**base, name: setting} for setting in options[name]]
            chosen = candidates[self._most_promising(candidates, trials, pending)]
            if admitted := self._admit(chosen):
                return admitted
            if not decisions[name].work:  # Rules of fusion seldom matter, and each try costs a plan.
                self._idle.add((name, chosen[name]))

    def propose(self, trials: Sequence[Trial], pending: Sequence[Answers]) -> Answers | None:
        """None if nothing is left to try around the best."""
        self._tried.update(identity_of(trial.choices) for trial in trials)
        bases = leaders(trials, self.applies, _MOST_BASES)
        remembered = sorted(_corrected(trials), key=lambda trial: trial.ratio)[:_MOST_REMEMBERED]
        for base in self._random.choices(bases[: len(_ODDS)], _ODDS[: len(bases)]) + bases:
            if found := self._changed(base, remembered, pending):
                return found
        return None


def _corrected(trials: Sequence[Trial]) -> list[Trial]:
    """A candidate gets no credit for a moment in which the untuned schedule was slower than usual."""
    usual = statistics.median([trial.untuned for trial in trials if trial.untuned] or [0])
    return [
        trial._replace(untuned=min(trial.untuned, usual)) if trial.untuned and not trial.is_final else trial
        for trial in trials
    ]


def standings(trials: Sequence[Trial]) -> dict[Identity, float]:
    """Each candidate's latest ratio, the best first. One that has ever failed is left out."""
    ratios = {identity_of(trial.choices): trial.ratio for trial in _corrected(trials)} | {identity_of({}): 1}
    failed = {identity_of(trial.choices) for trial in trials if trial.error and trial.choices}
    return {each: ratios[each] for each in sorted(ratios, key=ratios.__getitem__) if each not in failed}


def leaders(trials: Sequence[Trial], applies: Callable[[Answers], bool], count: int) -> list[Answers]:
    return list(itertools.islice(filter(applies, (dict(sorted(each)) for each in standings(trials))), count))
