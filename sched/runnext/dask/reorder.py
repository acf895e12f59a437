"""Changes a run's order for the one with the lowest peak, by simulation with measured sizes.

The graph alone does not say which results are large, or which are views that keep a whole chunk
alive. So a run starts in a cheap order, and *reviews* it each time the memory that it holds reaches
a new height, or an array's first large chunk is made. The candidates are the first order, a
depth-first one, greedy ones that start from what is held, and Dask's own.

Dask's order takes 20 to 40 microseconds a task, which is several times as much as running an empty
one. So it is a candidate only once the run holds more than Dask would have spent on its
bookkeeping. To go on in that order takes at most its peak plus what is held by then.

While an array is unmeasured, an order is judged by its worst case among several *scenarios* of
sizes. A single guess, of a reduction or of a copy, would pick the wrong order for the other.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from runnext.dask.graph import TaskGraph
from runnext.dask.greedy import GreedyOrder
from runnext.dask.order import dasks_order
from runnext.dask.sizes import Estimate, MeasuredSizes, SizeEstimator
from runnext.memory.layout import Array

_DASK_BYTES_PER_TASK = 1750  # about the least that its order and its state take
_LEAST_BYTES = 1 << 20
_OWN_ORDERS_FROM = 0.75  # of the bytes at which Dask's is tried, as they are cheaper
_GROWTH = 1.2  # from one review to the next
_GREEDY_GROWTH = 2  # from one greedy search to the next, as it costs more than a review
_MOST_LARGE_GROUPS = 6  # to call for a review, as each input file may be a group
_LEAST_GAIN = 1.03  # the factor by which another order has to beat the current one
_ROUNDING = 1.01  # slack in comparing a result with its share of its inputs
_MEAN_WEIGHT = 0.1  # of the mean beside the peak, to tell apart orders that share a peak


def first_review(graph: TaskGraph) -> float:
    """The bytes that a run may hold before its order is reviewed."""
    return _OWN_ORDERS_FROM * _bookkeeping(graph)


def _bookkeeping(graph: TaskGraph) -> int:
    return max(_LEAST_BYTES, _DASK_BYTES_PER_TASK * len(graph.keys))


class Reorderer:
    """Guarded by its run's lock."""

    def __init__(self, graph: TaskGraph, order: Sequence[int]) -> None:
        self._next_review = 0.0  # in bytes held
        self._bookkeeping = _bookkeeping(graph)
        self._graph = graph
        self._estimator = SizeEstimator(graph, order)
        self._current = _inverse(order)
        self._greedy = GreedyOrder(graph, order, self._estimator.group_of)
        # Orders are kept as the rank of each task.
        self._candidates = {"initial": self._current, "postorder": _inverse(self._greedy.postorder)}
        self._greedy_from = 0  # in bytes held
        self._greedy_groups = 0  # how many were measured at the last search
        self._large_groups: set[int] = set()
        # The two ends of each edge.
        self._sources = np.fromiter(chain.from_iterable(graph.inputs), np.intp)
        self._readers = np.repeat(np.arange(len(order)), list(map(len, graph.inputs)))

    def is_due(self, held: int, finished: int, size: int) -> bool:
        """At a new height, or when a group gives its first large result, which may change much."""
        group, seen = self._estimator.group_of[finished], self._large_groups
        if size >= self._bookkeeping and group not in seen and len(seen) < _MOST_LARGE_GROUPS:
            seen.add(group)
            self._greedy_from = 0
            return True
        return held >= self._next_review

    def review(
        self, held: int, measured: MeasuredSizes, is_started: Array, running: list[int]
    ) -> list[int] | None:
        """A better order, if there is one. It has every task, started or not."""
        self._next_review = max(self._next_review, _GROWTH * held)
        if held < self._bookkeeping:
            self._next_review = min(self._next_review, self._bookkeeping)
        elif "dask" not in self._candidates:
            self._candidates["dask"] = _inverse(dasks_order(self._graph))
        is_finished = is_started.copy()
        is_finished[running] = False
        estimate = self._estimator.estimate(measured, is_finished)
        if held >= self._greedy_from and estimate.measured_groups > self._greedy_groups:
            self._greedy_from = _GREEDY_GROWTH * held
            self._greedy_groups = estimate.measured_groups
            self._search_greedily(estimate, is_started)
        best = self._choose(estimate, is_started)
        if best is self._current:
            return None
        self._current = best
        order: list[int] = _inverse(best).tolist()
        return order

    def _search_greedily(self, estimate: Estimate, is_started: Array) -> None:
        order, owners = _inverse(self._current), estimate.owners
        started = order[is_started[order]].tolist()
        read = owners[self._sources]
        # A view takes no share of its input: its readers do.
        counts = np.maximum(
            np.bincount(read, owners[self._readers] == self._readers, len(order)), 1
        )
        extremes = estimate.scenarios[:1] + estimate.scenarios[1:][-1:]
        for name, sizes in zip(("greedy", "wary greedy"), extremes, strict=False):
            shares = np.bincount(self._readers, (sizes / counts)[read], len(order))
            is_eager = (sizes <= _ROUNDING * shares).tolist()
            found = self._greedy.after(
                started, sizes.astype(int).tolist(), owners.tolist(), is_eager
            )
            self._candidates[name] = _inverse(found)

    def _choose(self, estimate: Estimate, is_started: Array) -> Array:
        """The order whose peak is nearest to the lowest, in the scenario that suits it worst."""
        others = [ranks for ranks in self._candidates.values() if ranks is not self._current]
        choices = [self._current, *others]
        peaks = np.array([self._peaks(np.where(is_started, 0, x + 1), estimate) for x in choices])
        regrets = (peaks / peaks.min(axis=0)).max(axis=1)
        regrets[0] /= _LEAST_GAIN
        return choices[int(regrets.argmin())]

    def _peaks(self, times: Array, estimate: Estimate) -> list[float]:
        """For each scenario, if one worker runs the tasks to come at these times."""
        end = len(times) + 1
        last_uses = times.copy()
        np.maximum.at(last_uses, estimate.owners[self._sources], times[self._readers])
        last_uses[estimate.owners[: self._graph.wanted_count]] = end
        moments = np.append(times[times > 0], end)
        peaks = []
        for sizes in estimate.scenarios:
            changes = np.bincount(times, sizes, end + 2) - np.bincount(
                last_uses + 1, sizes, end + 2
            )
            alive = changes.cumsum()[moments]
            peaks.append(1 + alive.max() + _MEAN_WEIGHT * alive.mean())
        return peaks


def _inverse(permutation: Sequence[int] | Array) -> Array:
    """The rank of each task from an order, or the other way."""
    inverse = np.empty(len(permutation), np.intp)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
