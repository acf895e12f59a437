"""Serial orders that follow from a graph's shape alone.

In a *cascade* each task follows its last input at once, so a shared input meets all its readers
before the next is made. What is left to choose is the order of the sources.
"""

from collections.abc import Container, Iterable, Sequence

from runnext.dask.graph import TaskGraph
from runnext.dask.internals import dask_priorities

_FEW = 8  # sources, or readers of one result


def initial_order(graph: TaskGraph) -> Sequence[int]:
    """Every task once, each after its inputs. If there is a cycle, some are left out."""
    inputs = graph.inputs
    if not any(inputs):
        return range(len(inputs))
    roots = [task for task, sources in enumerate(inputs) if not sources]
    loaders = find_loaders(graph)
    order = _cascade(inputs, graph.readers, roots)
    if len(order) < len(inputs) or len(roots) + len(loaders) <= _FEW:
        return order
    order = depth_first(deepest_last(graph, order), graph.wanted_count)
    if max(map(len, graph.readers)) <= 1:
        return order
    return _cascade(inputs, graph.readers, order, loaders)


def dasks_order(graph: TaskGraph) -> list[int]:
    """As one worker of Dask's goes: what became ready last, and among those by priority."""
    priorities = dask_priorities(dict(zip(graph.keys, graph.nodes, strict=True)), graph.literals)
    priority_of = [priorities[key] for key in graph.keys].__getitem__
    readers = [sorted(found, key=priority_of) for found in graph.readers]
    return _cascade(graph.inputs, readers, sorted(range(len(readers)), key=priority_of))


def _cascade(
    inputs: Sequence[Sequence[int]],
    readers: Sequence[Sequence[int]],
    sources: Iterable[int],
    loaders: Container[int] = (),
) -> list[int]:
    """Passes over any of `sources` that is not ready. Loaders wait for their turn among them."""
    order = []
    missing = list(map(len, inputs))  # -1 once the task is in the order
    for source in sources:
        if missing[source]:
            continue
        ready = [source]
        while ready:
            task = ready.pop()
            order.append(task)
            missing[task] = -1
            for reader in reversed(readers[task]):
                missing[reader] -= 1
                if not missing[reader] and reader not in loaders:
                    ready.append(reader)
    return order


def find_loaders(graph: TaskGraph) -> set[int]:
    """The tasks that read only *hubs*, and so are sources though they have inputs.

    A hub, such as an open file, has far more readers than there are results like it.
    """
    if max(map(len, graph.readers)) <= _FEW:
        return set()
    counts = {task: len(found) for task, found in enumerate(graph.readers) if len(found) > _FEW}
    descending = sorted(counts.values(), reverse=True)
    # It has f readers, and fewer than f / 2 results have as many as f / 2.
    hubs = {
        task
        for task, count in counts.items()
        if count // 2 > len(descending) or 2 * descending[count // 2 - 1] < count
    }
    readers = {task for hub in hubs for task in graph.readers[hub]}
    return {task for task in readers if hubs.issuperset(graph.inputs[task])}


def deepest_last(graph: TaskGraph, topological: Sequence[int]) -> list[Sequence[int]]:
    """Each task's inputs, from the shallowest to the deepest, and equals by falling keys."""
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
    return last_first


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
