"""Making a failing schedule small, and finding the two steps whose order decides it."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import product

from runnext.race.actors import Step

_MAX_RUNS = 300
_MAX_STEPS = 200_000  # in all those runs together
_MIN_RUNS = 4


def shrink(steps: list[int], fails: Callable[[list[int]], bool]) -> list[int]:
    """Holding every step in order repeats the schedule. Drop each hold that failing can spare."""
    holds, size = steps, len(steps)
    budget = max(_MIN_RUNS, min(_MAX_RUNS, _MAX_STEPS // (1 + len(steps))))
    while holds and budget:
        start, count = 0, len(holds)
        while start < len(holds) and budget:
            budget -= 1
            if fails(fewer := holds[:start] + holds[start + size :]):
                holds = fewer
            else:
                start += size
        if size > 1:
            size = max(1, min(size + 1, len(holds)) // 2)
        elif len(holds) == count:
            break
    return holds


def blame(
    trace: list[Step], holds: tuple[int, ...], fails: Callable[[list[int]], bool]
) -> tuple[int, int]:
    """The places of the step that came too early, and of the held one that it overtook.

    If no held step can be moved far enough by itself, its actor's other steps move with it.
    """
    keys = [step.key for step in trace]
    held = [keys.index(key) for key in reversed(holds) if key in keys]
    for is_alone, late in product((True, False), held):

        def fails_at(place: int, is_alone: bool = is_alone, late: int = late) -> bool:
            own = [x.key for x in trace[place:] if x.actor is trace[late].actor]
            moved = [keys[late]] if is_alone else own
            return fails(list(dict.fromkeys([*keys[:place], *moved, *keys[place:]])))

        if not fails_at(0):
            return bisect_left(range(late), True, key=fails_at) - 1, late
    return 0, 0
