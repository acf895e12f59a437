"""Which interleavings to try, and in what order.

A strategy's `pick(step, options)` gives the index of the thread that goes on. Index 0 is the
default, so a *departure* is a preemption, or another thread than the usual after a block.
"""

import random
from collections import deque
from itertools import count


class Departures:
    """Index 0 at every step but these. Any run can be replayed as one."""

    def __init__(self, index_by_step):
        self._index_by_step = index_by_step

    def pick(self, step, options):
        return self._index_by_step.get(step, 0)


class Priorities:
    """PCT: the thread of highest priority runs, and drops to the bottom at `depth - 1` steps."""

    def __init__(self, seed, depth, steps):
        self._random = random.Random(seed)
        self._drops = {self._random.randrange(steps) for _ in range(depth - 1)}
        self._priorities = {}

    def pick(self, step, options):
        priorities = self._priorities
        for member in options:
            if member not in priorities:
                priorities[member] = self._random.random()
        if step in self._drops:
            priorities[max(options, key=priorities.get)] = -1 - step
        return options.index(max(options, key=priorities.get))


class Coin:
    """Switches with a fixed chance at every step, which finds bugs that need many switches."""

    def __init__(self, seed, chance):
        self._random = random.Random(seed)
        self._chance = chance

    def pick(self, step, options):
        if self._random.random() < self._chance:
            return self._random.randrange(len(options))
        return 0


def departures_of(choices):
    return {step: choice.taken for step, choice in enumerate(choices) if choice.taken}


def bounded_runs(run, bound):
    """Every run with no departure, then with one, and so on up to `bound`."""
    yield (outcome := run(Departures({})))
    parents = [_children({}, _widths(outcome))]
    for level in range(1, bound + 1):
        # In turns, so that a short budget is not spent on the children of one parent.
        broods, parents = deque(parents), []
        while broods:
            if (departures := next(broods[0], None)) is None:
                broods.popleft()
                continue
            broods.rotate(-1)
            yield (outcome := run(Departures(departures)))
            if level < bound:
                parents.append(_children(departures, _widths(outcome)))


def random_runs(run):
    steps = 1
    for seed in count():
        if seed % 4 == 0:
            outcome = run(Coin(seed, chance=(0.03, 0.1, 0.3)[seed % 3]))
        else:
            outcome = run(Priorities(seed, depth=1 + seed % 4, steps=steps))
        steps = max(steps, len(outcome.choices))
        yield outcome


def _widths(outcome):
    """All that is kept of a run, as there may be thousands: the number of options at each step."""
    return bytes(len(choice.names) for choice in outcome.choices)


def _children(departures, widths):
    """One departure more, after the last. Each step is tried once before any is tried twice."""
    steps = list(range(max(departures, default=-1) + 1, len(widths)))
    random.Random(str(departures)).shuffle(steps)
    for index in range(1, max(widths, default=0)):
        yield from ({**departures, step: index} for step in steps if index < widths[step])
