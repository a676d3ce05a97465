"""The decisions that go into a schedule: each is taken by rule, unless a search has given its answer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorsched.auto.flow import Node
from tensorsched.auto.search import IMPOSSIBLE, Setting

Answers = Mapping[str, Setting]  # By the name of the decision. Both are stored, so a name keeps its meaning.
Ranking = list[tuple[float, Setting]]


class Space(NamedTuple):
    """The settings that one decision may take."""

    ranked: Callable[[], Ranking]  # The best by a model, with their costs. The rule takes the first.
    cost: Callable[[Setting], float]  # At least `IMPOSSIBLE` for anything that is not allowed.
    around: Callable[[Setting], Iterable[Setting]] = lambda setting: ()


def listed(ranking: Ranking) -> Space:
    costs = {setting: cost for cost, setting in ranking}
    return Space(lambda: ranking, lambda setting: costs.get(setting, IMPOSSIBLE))


class Decision(NamedTuple):
    space: Space
    setting: Setting
    work: float  # Roughly the instructions that it bears on.


class Choices:
    """Takes decisions and keeps a record of them. A search shares `rankings` among its plans of a graph."""

    def __init__(self, given: Answers | None = None, rankings: dict[str, Ranking] | None = None) -> None:
        self.given, self.rankings = given or {}, {} if rankings is None else rankings
        self.decisions: dict[str, Decision] = {}
        self._prefix, self._work = "", 0.0

    def about(self, *nodes: Node) -> Choices:
        """The same record, for decisions on the pass over memory that computes `nodes`, its root first."""
        part = copy.copy(self)
        others = "".join(f"+{node.label}" for node in nodes[1:])
        part._prefix, part._work = f"stage {nodes[0].label}{others}: ", sum(node.work for node in nodes)
        return part

    def setting(self, name: str, space: Space) -> Setting:
        name = self._prefix + name
        setting = self.given.get(name)
        if setting is None or space.cost(setting) >= IMPOSSIBLE:
            setting = space.ranked()[0][1]
        self.decisions[name] = Decision(space, setting, self._work)
        return setting

    def tiling(self, extents: Sequence[int], space: Space) -> Setting:
        """A decision whose ranking takes long to work out."""
        name = f"tiling of {'x'.join(map(str, extents))}"
        key = self._prefix + name

        def ranked() -> Ranking:
            if key not in self.rankings:
                self.rankings[key] = space.ranked()
            return self.rankings[key]

        return self.setting(name, space._replace(ranked=ranked))

    def number(self, name: str, usual: int, others: Sequence[int]) -> int:
        return self.setting(name, listed([(1, (each,)) for each in dict.fromkeys([usual, *others])]))[0]

    def flag(self, name: str, usual: bool) -> bool:
        return bool(self.number(name, int(usual), (0, 1)))

    @property
    def used(self) -> dict[str, Setting]:
        """The given answers that were asked for and allowed."""
        taken = {name: decision.setting for name, decision in self.decisions.items()}
        return {name: setting for name, setting in self.given.items() if taken.get(name) == setting}
