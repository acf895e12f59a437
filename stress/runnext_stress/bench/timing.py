"""Timing several ways of doing one job, in turns, so that drift hits them all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Way: TypeAlias = Callable[[], Any]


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

    def seconds(way: Way) -> float:
        prepare()
        gc.collect()  # the collector stays on, but each starts from the same state
        started = clock()
        way()
        return clock() - started

    chosen = {}
    for name, ways in contenders.items():
        for way in ways:  # also the warm-up
            prepare()
            if not check(way()):
                raise RuntimeError(f"{name} gave a wrong result")
        chosen[name] = ways[0] if len(ways) == 1 else min(ways, key=seconds)

    samples: dict[str, list[float]] = {name: [] for name in chosen}
    names, deadline = list(chosen), clock() + max_time
    for turn in range(max_iters):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(seconds(chosen[name]))
        if clock() >= deadline:
            break
    return {name: Timing.of(taken) for name, taken in samples.items()}
