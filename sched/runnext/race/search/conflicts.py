"""Spending schedules where two actors touch the same object, and one of them may change it.

As in dynamic partial-order reduction, each run suggests others that turn one such pair of steps
round. There are too many to try, so pairs of lines that have been turned least often go first.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from runnext.race.actors import Step
from runnext.race.strategies import ScheduleSpec, Strategy, holding

_MAX_SITES = 64
_MAX_STEPS = 1000  # of a schedule that is given as a list, which a token may have to hold
_MAX_WAITING = 32  # reversals of one pair of lines, each of which keeps its trace
_LOOK_BACK = 8  # touches of one object


class Conflict(NamedTuple):
    """By places in a trace."""

    first: int
    second: int
    number: int  # the object's


def conflicts(trace: Sequence[Step]) -> Iterator[Conflict]:
    """Pairs each step with the latest of each other actor that it could have come before.

    Under a common lock they do not count, as the steps that take the lock do.
    """
    earlier: dict[tuple[int, str], deque[tuple[int, bool]]] = defaultdict(
        lambda: deque(maxlen=_LOOK_BACK)
    )
    for place, step in enumerate(trace):
        for number, name, writes in step.touches:
            met, touches = {step.actor}, earlier[number, name]
            for before, wrote in reversed(touches):
                other = trace[before]
                if (writes or wrote) and other.actor not in met:
                    met.add(other.actor)
                    if other.locks.isdisjoint(step.locks) and not step.follows(other):
                        yield Conflict(before, place, number)
            touches.append((place, writes))


class _Reversal(NamedTuple):
    trace: Sequence[Step]
    first: int
    second: int
    branch: tuple[int, int]  # the state before the first, and who is to go on from there

    def spec(self) -> ScheduleSpec:
        trace, delayed = self.trace, self.trace[self.first].actor
        between = sorted(trace[self.first : self.second + 1], key=lambda x: x.actor is delayed)
        return holding([x.key for x in (*trace[: self.first], *between, *trace[self.second + 1 :])])


class ConflictGuide:
    """Learns from each run which steps conflict, and proposes schedules."""

    def __init__(self, seed: int) -> None:
        self._draw = Random(f"guide {seed}").random
        self._sites: dict[int, None] = {}
        self._taken: set[tuple[int, int]] = set()  # branches
        self._reversals: dict[tuple[int, int], deque[_Reversal]] = defaultdict(deque)  # by sites
        self._tries: Counter[tuple[int, int]] = Counter()
        self._proposed = 0

    def learn(self, trace: Sequence[Step]) -> None:
        pairs = list(dict.fromkeys(conflict[:2] for conflict in conflicts(trace)))
        states = _states(trace, {place for pair in pairs for place in pair})
        self._taken.update((state, trace[place].actor.identity) for place, state in states.items())
        for first, second in pairs:
            sites = trace[first].site, trace[second].site
            if len(self._sites) < _MAX_SITES:
                self._sites.update(dict.fromkeys(sites))
            branch = states[first], trace[second].actor.identity
            is_full = len(self._reversals.get(sites, ())) >= _MAX_WAITING
            if not (is_full or branch in self._taken or len(trace) > _MAX_STEPS):
                self._reversals[sites].append(_Reversal(trace, first, second, branch))

    def propose(self) -> ScheduleSpec | None:
        """Every third orders the conflicting steps at random, which may reach further."""
        if not self._sites:
            return None
        self._proposed += 1
        while self._reversals and self._proposed % 3:
            sites = min(self._reversals, key=lambda sites: (self._tries[sites], self._draw()))
            reversal = self._reversals[sites].popleft()
            if not self._reversals[sites]:
                del self._reversals[sites]
            if reversal.branch not in self._taken:
                self._taken.add(reversal.branch)
                self._tries[sites] += 1
                return reversal.spec()
        return ScheduleSpec(Strategy.CONFLICTS, (int(self._draw() * (1 << 21)), *self._sites))


def _states(trace: Sequence[Step], places: set[int]) -> dict[int, int]:
    """A hash of what came before each place, whatever the order of unrelated steps."""
    states, state = {}, 0
    latest: dict[tuple[int, str], int] = {}  # the hash of the last write
    for place in sorted(places):
        step, states[place] = trace[place], state
        mark = hash((step.key, *(latest.get(touch[:2], 0) for touch in step.touches)))
        latest.update({touch[:2]: mark for touch in step.touches if touch[2]})
        state += mark
    return states
