"""Ways to order steps. Each ranks a step as it becomes possible, and the lowest rank runs first.

Among equal ranks the oldest actor goes first. Tokens name these strategies, so what one does can
never change. They draw only on `Random.random`, whose sequence Python keeps from version to
version.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import count
from random import Random
from typing import NamedTuple, TypeAlias

from runnext.race.actors import Step
from runnext.race.switching import Switching

Ranking: TypeAlias = Callable[[Step], float]

_HELD_SHARE = 1 / 6


class Strategy(IntEnum):
    HOLDS = 0  # these steps run only when no other can, and then in this order
    NEWEST_FIRST = 1
    HOLD_ACTOR = 2  # all steps of one actor
    RANDOM = 3  # from a seed
    PCT = 4  # probabilistic concurrency testing, from a seed, a number of steps and a depth
    HOLD_SOME = 5  # from a seed
    CONFLICTS = 6  # from a seed and the sites at which to draw


class ScheduleSpec(NamedTuple):
    """All that is needed to repeat a schedule: a strategy, its arguments and the switch points."""

    strategy: Strategy = Strategy.HOLDS
    numbers: tuple[int, ...] = ()
    switching: Switching = Switching()  # which says what the steps are

    def ranking(self) -> Ranking:
        return _RANKINGS[self.strategy](*self.numbers)


PLAIN = (
    ScheduleSpec()
)  # the submitting code runs until it waits, and tasks run in order of submission


def holding(keys: Sequence[int]) -> ScheduleSpec:
    return ScheduleSpec(Strategy.HOLDS, tuple(keys))


def from_seed(seed: int, steps: int | None = None) -> ScheduleSpec:
    """One of the random strategies. `steps` is about how long the run is, if that is known."""
    draw = Random(f"recipe {seed}").random
    choice = int(draw() * 6)
    if choice < 2:
        return ScheduleSpec(Strategy.RANDOM, (seed,))
    if choice == 2:
        return ScheduleSpec(Strategy.HOLD_SOME, (seed,))
    return ScheduleSpec(Strategy.PCT, (seed, steps or 8 << int(draw() * 6), choice - 2))


def portfolio(seed: int, plain_run: Sequence[Step]) -> Iterator[ScheduleSpec]:
    """Holding each actor back in turn tries both orders of every two unordered tasks."""
    yield ScheduleSpec(Strategy.NEWEST_FIRST)
    draw = Random(seed).random
    actors = sorted(dict.fromkeys(step.actor.identity for step in plain_run), key=lambda _: draw())
    for _ in count():
        for identity in actors[:2]:
            yield ScheduleSpec(Strategy.HOLD_ACTOR, (identity,))
        del actors[:2]
        yield from_seed(int(draw() * (1 << 28)), len(plain_run))


def _holds(*keys: int) -> Ranking:
    ranks = {key: rank for rank, key in enumerate(keys, 1)}
    return lambda step: ranks.get(step.key, 0)


def _newest_first() -> Ranking:
    return lambda step: -step.actor.age


def _hold_actor(identity: int) -> Ranking:
    return lambda step: step.actor.identity == identity


def _random(seed: int) -> Ranking:
    """A step keeps its rank while it waits, so one can stay behind a long chain."""
    draw = Random(seed).random
    return lambda step: draw()


def _hold_some(seed: int) -> Ranking:
    draw = Random(seed).random
    return lambda step: draw() if draw() < _HELD_SHARE else 0


def _pct(seed: int, steps: int, depth: int) -> Ranking:
    """Each actor has a random priority, and at `depth - 1` random steps one drops to the bottom."""
    draw, offered = Random(seed).random, count(1)
    drops = {1 + int(draw() * steps) for _ in range(depth - 1)}
    priorities: dict[int, float] = {}

    def rank(step: Step) -> float:
        identity, number = step.actor.identity, next(offered)
        if number in drops:
            priorities[identity] = number
        return priorities.setdefault(identity, draw())

    return rank


def _conflicts(seed: int, *sites: int) -> Ranking:
    """An actor draws a new rank at each of those sites, and keeps it until the next."""
    draw, contended = Random(seed).random, frozenset(sites)
    share = (1.0, 0.5, 0.25)[seed % 3]  # fewer draws give longer runs of one actor
    ranks: dict[int, float] = {}

    def rank(step: Step) -> float:
        identity = step.actor.identity
        if identity not in ranks or (step.site in contended and draw() < share):
            ranks[identity] = draw()
        return ranks[identity]

    return rank


_RANKINGS: dict[Strategy, Callable[..., Ranking]] = {
    Strategy.HOLDS: _holds,
    Strategy.NEWEST_FIRST: _newest_first,
    Strategy.HOLD_ACTOR: _hold_actor,
    Strategy.RANDOM: _random,
    Strategy.PCT: _pct,
    Strategy.HOLD_SOME: _hold_some,
    Strategy.CONFLICTS: _conflicts,
}
