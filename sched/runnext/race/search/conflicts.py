"""Spending schedules where two actors touch the same object, and one of them may change it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random

from runnext.race.search.strategies import Kind, Recipe, holding
from runnext.race.simulation.actors import Step

_MAX_DEPTH = 3  # steps that one schedule holds back
_MAX_SITES = 64
_MAX_CANDIDATES = 2000


def contended(trace: Sequence[Step]) -> set[tuple[int, str]]:
    """The objects and fields that one actor writes and another touches."""
    actors: dict[tuple[int, str], set[int]] = defaultdict(set)
    written = set()
    for step in trace:
        for number, name, writes in step.touches:
            actors[number, name].add(step.actor.identity)
            if writes:
                written.add((number, name))
    return {place for place in written if len(actors[place]) > 1}


def overtaken(trace: Sequence[Step]) -> Iterator[Step]:
    """The steps that conflict with a later one of another actor, which could have come first."""
    later: dict[tuple[int, str, bool], set[int]] = defaultdict(set)
    for step in reversed(trace):
        rivals: set[int] = set()
        for number, name, writes in step.touches:
            rivals.update(later[number, name, True], later[number, name, False] if writes else ())
        if rivals - {step.actor.identity}:
            yield step
        for touch in step.touches:
            later[touch].add(step.actor.identity)


class Guide:
    """Learns from each run which steps conflict, and proposes schedules that turn them round."""

    def __init__(self, seed: int) -> None:
        self._draw = Random(f"guide {seed}").random
        self._sites: dict[int, None] = {}
        # Lists of steps to hold, by the sites of those steps, so that a loop counts only once.
        self._candidates: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        self._sites_of: dict[tuple[int, ...], tuple[int, ...]] = {(): ()}  # of each list seen
        self._tries: dict[tuple[int, ...], int] = defaultdict(int)
        self._proposed = 0

    def learn(self, recipe: Recipe, trace: Sequence[Step]) -> None:
        places = contended(trace)
        for step in trace:
            if len(self._sites) < _MAX_SITES and any(x[:2] in places for x in step.touches):
                self._sites[step.site] = None
        held = recipe.numbers if recipe.kind is Kind.HOLDS else None
        if held is None or len(held) >= _MAX_DEPTH or held not in self._sites_of:
            return
        for step in reversed(list(overtaken(trace))):
            holds = (*held, step.key)
            is_new = step.key not in held and holds not in self._sites_of
            if is_new and len(self._sites_of) < _MAX_CANDIDATES:
                sites = self._sites_of[holds] = (*self._sites_of[held], step.site)
                self._candidates.setdefault(sites, []).append(holds)

    def propose(self) -> Recipe | None:
        """In turn: hold a step back, and order the conflicting steps at random."""
        if not self._sites:
            return None
        self._proposed += 1
        if self._candidates and self._proposed % 2:
            sites = min(self._candidates, key=lambda x: (len(x) + self._tries[x], self._draw()))
            self._tries[sites] += 1
            holds = self._candidates[sites].pop(0)
            if not self._candidates[sites]:
                del self._candidates[sites]
            return holding(holds)
        return Recipe(Kind.CONFLICTS, (int(self._draw() * (1 << 21)), *self._sites))
