"""An order for a graph's tasks in which few results are alive at once.

Each task follows its last input at once, so a shared input meets all its readers before the
next is made. What is left to choose is the order of the *sources*, the tasks that free
nothing. No one rule suits every graph, so where the first leaves many shared results
alive, others are tried and the best is taken.
"""

from collections import OrderedDict
from collections.abc import Sequence

from runnext.dask.graph import Graph

_FEW = 8  # sources, or readers of one result
_SHARED_WEIGHT = 2  # results with one reader are more often partial sums, which are small
_GOOD_ENOUGH = 16  # shared results alive at once
_MAX_DESCENT = 32
_PULL_DOUBT = 2  # what it keeps instead of shared results is the hardest to size
_PULL_BIAS = 4  # toward the tasks that hold a shared result


def initial_order(graph: Graph) -> Sequence[int]:
    """Every task once, each after its inputs. If there is a cycle, some are left out."""
    inputs = graph.inputs
    if not any(inputs):
        return range(len(inputs))
    roots = [task for task, sources in enumerate(inputs) if not sources]
    widest = max(map(len, graph.readers))
    hubs = _hubs(graph) if widest > _FEW else set()
    held = {task for hub in hubs for task in graph.readers[hub]}
    held = {task for task in held if hubs.issuperset(inputs[task])}
    order = _Cascade(graph, set()).through(roots)
    if len(order) < len(inputs) or len(roots) + len(held) <= _FEW:
        return order
    postorder = _postorder(graph, order)
    if widest <= 1:
        return postorder
    order = _Cascade(graph, held).through(postorder)
    if _peak(graph, order, [len(found) > 1 for found in graph.readers]) <= _GOOD_ENOUGH:
        return order
    sizes = _guess_sizes(graph, order, held)
    pulled = _Pull(graph, held, hubs).through(postorder)
    choices = (order, 1), (postorder, 1), (pulled, _PULL_DOUBT)
    return min(choices, key=lambda choice: choice[1] * _peak(graph, choice[0], sizes))[0]


class _Cascade:
    """Takes sources as given. `held` are the sources that have inputs."""

    def __init__(self, graph: Graph, held: set[int]) -> None:
        self.graph = graph
        self.held = held
        self.missing = list(map(len, graph.inputs))  # -1 once the task is in the order
        self.order: list[int] = []

    def through(self, tasks: Sequence[int]) -> list[int]:
        missing = self.missing
        for task in tasks:
            if not missing[task]:
                self.add(task)
        return self.order

    def add(self, source: int) -> None:
        readers, missing, held, order = self.graph.readers, self.missing, self.held, self.order
        ready = [source]
        while ready:
            task = ready.pop()
            order.append(task)
            missing[task] = -1
            for reader in reversed(readers[task]):
                missing[reader] -= 1
                if not missing[reader] and (reader not in held or self._is_awaited(reader)):
                    ready.append(reader)

    def _is_awaited(self, source: int) -> bool:
        """Whether it is all that a task lacks to free another result."""
        inputs, readers = self.graph.inputs, self.graph.readers
        for reader in readers[source]:
            if self.missing[reader] == 1:
                for other in inputs[reader]:
                    if other != source and len(readers[other]) <= _FEW:
                        return True
        return False


class _Pull(_Cascade):
    """Prefers a source that is missed by the task which has held its other inputs longest."""

    def __init__(self, graph: Graph, held: set[int], hubs: set[int]) -> None:
        super().__init__(graph, held)
        self._hubs = hubs  # no one reader frees these
        self._unmet = list(map(list, graph.inputs))

    def through(self, tasks: Sequence[int]) -> list[int]:
        readers, missing, order = self.graph.readers, self.missing, self.order
        sharing: OrderedDict[int, None] = OrderedDict()  # begun tasks that hold a shared result
        others: OrderedDict[int, None] = OrderedDict()
        upcoming = iter(tasks)
        while len(order) < len(missing):
            is_sharings_turn = sharing and _PULL_BIAS * (len(sharing) + _FEW) >= len(others)
            begun = sharing if is_sharings_turn else others
            source = self._source_for(next(iter(begun))) if begun else None
            if source is None:
                source = next(task for task in upcoming if not missing[task])
            start = len(order)
            self.add(source)
            for task in order[start:]:
                sharing.pop(task, None)
                others.pop(task, None)
                for reader in () if task in self._hubs else readers[task]:
                    if missing[reader] <= 0 or reader in sharing:
                        continue
                    if len(readers[task]) > 1:
                        others.pop(reader, None)
                        sharing[reader] = None
                    else:
                        others[reader] = None
        return order

    def _source_for(self, task: int) -> int | None:
        missing = self.missing
        for _ in range(_MAX_DESCENT):
            if not missing[task]:
                return task
            unmet = self._unmet[task]
            while missing[unmet[-1]] < 0:
                unmet.pop()
            task = unmet[-1]
        return None


def _hubs(graph: Graph) -> set[int]:
    """A *hub*, such as an open file, has far more readers than there are results like it."""
    counts = {task: len(found) for task, found in enumerate(graph.readers) if len(found) > _FEW}
    descending = sorted(counts.values(), reverse=True)
    # It has f readers, and fewer than f / 2 results have as many as f / 2.
    return {
        task
        for task, count in counts.items()
        if count // 2 > len(descending) or 2 * descending[count // 2 - 1] < count
    }


def _postorder(graph: Graph, topological: list[int]) -> list[int]:
    """Depth first from the wanted tasks: the deepest input first, and equals by their keys."""
    inputs, key_of = graph.inputs, graph.keys.__getitem__
    heights = [0] * len(inputs)
    height_of = heights.__getitem__
    last_first = list(inputs)
    for task in topological:
        if len(sources := inputs[task]) == 1:
            heights[task] = heights[sources[0]] + 1
        elif sources:
            try:
                ranked = sorted(sources, key=key_of, reverse=True)
            except TypeError:
                ranked = sorted(sources, key=lambda source: str(key_of(source)), reverse=True)
            ranked.sort(key=height_of)
            heights[task] = heights[ranked[-1]] + 1
            last_first[task] = tuple(ranked)
    return depth_first(last_first, graph.wanted_count)


def depth_first(last_first: Sequence[Sequence[int]], wanted_count: int) -> list[int]:
    """Each task after its inputs, which `last_first` lists in reverse."""
    order = []
    is_seen = bytearray(len(last_first))
    stack = list(reversed(range(wanted_count)))
    while stack:
        task = stack.pop()
        if task < 0:
            order.append(~task)
        elif not is_seen[task]:
            is_seen[task] = True
            if sources := last_first[task]:
                stack.append(~task)
                stack += sources
            else:
                order.append(task)
    return order


def _guess_sizes(graph: Graph, topological: list[int], held: set[int]) -> list[float]:
    """A source makes one chunk. Tasks with one input split it, and others keep the size."""
    readers = graph.readers
    sizes = [1.0] * len(readers)
    for task in topological:
        if not (sources := graph.inputs[task]) or task in held:
            continue
        if len(sources) == 1:
            sizes[task] = sizes[sources[0]] / len(readers[sources[0]])
        else:
            sizes[task] = max([sizes[source] for source in sources])
    return [
        size * (_SHARED_WEIGHT if len(found) > 1 else len(found))
        for size, found in zip(sizes, readers, strict=True)
    ]


def _peak(graph: Graph, order: Sequence[int], sizes: Sequence[float]) -> float:
    """The greatest size of the results that wait for a reader at one time."""
    inputs, unread = graph.inputs, list(map(len, graph.readers))
    alive = peak = 0.0
    for task in order:
        alive += sizes[task]
        if alive > peak:
            peak = alive
        for source in inputs[task]:
            unread[source] -= 1
            if not unread[source]:
                alive -= sizes[source]
    return peak
