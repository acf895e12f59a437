"""Timing several ways of doing one job, in turns, so that drift hits them all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeAlias

from runnext.backends import jit

# One way in which a contender can do the job. It returns the answer.
Way: TypeAlias = Callable[[], Any]

_RUNS_TO_GET_HOT = 3
_SECONDS_TO_GET_HOT = 1


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    iterations: int
    best: float
    median: float
    trimmed_mean: float  # of the middle half
    worst: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        ordered, cut = sorted(samples), len(samples) // 4
        middle = statistics.fmean(ordered[cut : len(ordered) - cut])
        return Timing(len(ordered), ordered[0], statistics.median(ordered), middle, ordered[-1])


def compare(
    contenders: Mapping[str, Sequence[Way]],
    check: Callable[[Any], bool],
    max_iters: int,
    max_time: float,
    clock: Callable[[], float] = time.perf_counter,
    prepare: Callable[[], object] = object,
) -> dict[str, Timing]:
    """Time each contender's fastest way, until either limit is reached; at least once."""

    def seconds_of(way: Way) -> float:
        prepare()
        gc.collect()  # the collector stays on, but each starts from the same state
        started = clock()
        way()
        return clock() - started

    def verify(name: str, result: Any) -> None:
        if not check(result):
            raise RuntimeError(f"{name} gave a wrong result")

    def trial(name: str, way: Way) -> float:
        results: list[Any] = []
        seconds = seconds_of(lambda: results.append(way()))
        verify(name, results.pop())
        return seconds

    def fastest(name: str, ways: Sequence[Way]) -> Way:
        """Each way runs and is checked, which is also its warm-up."""
        if len(ways) == 1:
            prepare()
            verify(name, ways[0]())
            return ways[0]
        trials = [trial(name, way) for way in ways]
        if trials[0] > min(trials):  # it paid for the contender's cold start, so it tries again
            trials[0] = seconds_of(ways[0])
        return ways[trials.index(min(trials))]

    chosen = {name: fastest(name, ways) for name, ways in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in chosen}
    names, deadline = list(chosen), clock() + max_time
    for turn in range(max_iters):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(seconds_of(chosen[name]))
        if clock() >= deadline:
            break
    return {name: Timing.of(taken) for name, taken in samples.items()}


def warm_up(way: Way, prepare: Callable[[], object] = object) -> None:
    """Hot kernels are compiled in the background, which a timing should not share a core with."""
    if jit.is_available():
        import_module(jit.LLVM)
    deadline = time.perf_counter() + _SECONDS_TO_GET_HOT
    for _ in range(_RUNS_TO_GET_HOT):
        prepare()
        way()
        if time.perf_counter() > deadline:
            break
    jit.wait()
