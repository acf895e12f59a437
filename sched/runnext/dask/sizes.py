"""The sizes of a graph's results: measured as they are made, and estimated for the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Alias
from dask.utils import key_split

from runnext.dask.graph import TaskGraph
from runnext.dask.internals import Key
from runnext.dask.order import find_loaders
from runnext.memory.layout import Array
from runnext.memory.sizeof import SIZEABLE, size_of

_CUTS = 3  # scenarios in which the data is reduced to nothing, each one step later


class Estimate(NamedTuple):
    scenarios: list[Array]  # in each, the bytes that every task allocates
    owners: Array  # for every task, the one whose memory its result holds
    measured_groups: int


class MeasuredSizes:
    """A task adds its own entry, before it counts as finished. None is ever changed."""

    def __init__(self, graph: TaskGraph) -> None:
        self.bytes: dict[int, int] = {}  # of the sizeable results that own their memory
        self.owners: dict[int, int] = {}  # of views and aliases: the task whose memory they hold
        self._graph = graph

    def measure(self, task: int, value: Any, values: Mapping[Key, Any]) -> None:
        """`values` holds the task's inputs."""
        graph = self._graph
        inputs = graph.inputs[task]
        if len(inputs) == 1 and _is_view(value, values[graph.keys[inputs[0]]]):
            self.owners[task] = self.owners.get(inputs[0], inputs[0])
        # With no reader it is not freed anyway, so it is weighed only if that is quick.
        elif graph.readers[task] or type(value) is np.ndarray:
            size = size_of(value)
            if size >= SIZEABLE:
                self.bytes[task] = size


def _is_view(value: Any, of: Any) -> bool:
    if value is of:
        return True
    if type(value) is not np.ndarray or type(of) is not np.ndarray or value.base is None:
        return False
    return value.base is of or value.base is of.base


class SizeEstimator:
    """Takes a task to be like the finished ones of its *group*, such as the chunks of one array."""

    def __init__(self, graph: TaskGraph, topological: Sequence[int]) -> None:
        self._graph, self._loaders = graph, find_loaders(graph)
        names = [key[0] if type(key) is tuple and key else key for key in graph.keys]
        # Delayed calls have a name each, and are alike if only its token differs.
        stems = {name: key_split(name) for name, count in Counter(names).items() if count == 1}
        numbers: dict[tuple[Any, bool], int] = {}
        self._examples: list[int] = []  # each group's first task, so inputs' groups come earlier
        self.group_of = group_of = [0] * len(names)
        for task in topological:
            label = stems.get(names[task], names[task]), type(graph.nodes[task]) is Alias
            if label not in numbers:
                numbers[label] = len(numbers)
                self._examples.append(task)
            group_of[task] = numbers[label]
        self._groups = np.array(group_of)
        self._is_alias = np.array([is_alias for _, is_alias in numbers])
        self._only_inputs = np.array(
            [found[0] if len(found) == 1 else task for task, found in enumerate(graph.inputs)]
        )

    def estimate(self, measured: MeasuredSizes, is_finished: Array) -> Estimate:
        groups, tasks = self._groups, np.arange(len(self._groups))
        sizes, is_view = np.zeros(len(tasks)), np.zeros(len(tasks), bool)
        known = {**measured.bytes}
        sizes[list(known)] = list(known.values())
        is_view[[*measured.owners]] = True

        finished = np.bincount(groups, is_finished)
        views = np.bincount(groups, is_finished & is_view)
        means = np.bincount(groups, is_finished * sizes) / np.maximum(finished - views, 1)
        makes_views = self._is_alias | (2 * views > finished)
        is_view = np.where(is_finished, is_view, makes_views[groups])
        owners = np.where(is_view, self._only_inputs, tasks)
        while not np.array_equal(further := owners[owners], owners):
            owners = further
        guesses = self._guess(means.tolist(), (finished > 0).tolist(), makes_views.tolist())
        scenarios = [
            np.where(is_finished, sizes, np.array(guess)[groups]) * (owners == tasks)
            for guess in guesses
        ]
        return Estimate(scenarios, owners, int(np.count_nonzero(finished)))

    def _guess(
        self, means: list[float], is_measured: list[bool], makes_views: list[bool]
    ) -> list[list[float]]:
        """Sizes by group, in several scenarios while some group has no finished task.

        Such a task may reduce its inputs to nothing, or *move* all its share of them, as a rechunk
        does. In the last scenario it *keeps* the size of a chunk, or splits its only input.
        A source makes a chunk like the largest so far.
        """
        graph, group_of, chunk = self._graph, self.group_of, max(means)
        kept, moved = means.copy(), means.copy()
        depths = [0] * len(means)  # how many unmeasured groups lead up to each
        for group, task in enumerate(self._examples):
            if is_measured[group] and not makes_views[group]:
                continue
            inputs = [(group_of[x], len(graph.readers[x])) for x in graph.inputs[task]]
            largest = max((kept[x] for x, _ in inputs), default=0)
            if not inputs or (task in self._loaders and not largest):
                kept[group] = moved[group] = chunk
                continue
            moved[group] = sum(moved[x] / readers for x, readers in inputs)
            kept[group] = largest / inputs[0][1] if len(inputs) == 1 else largest
            depths[group] = max(depths[x] for x, _ in inputs) + (not makes_views[group])
        if not any(depths):
            return [kept]
        cuts = range(min(_CUTS, max(depths) + 1))
        pairs = list(zip(moved, depths, strict=True))
        return [*([size * (depth <= cut) for size, depth in pairs] for cut in cuts), kept]
