"""An order for the rest of a run that always works toward freeing the memory it holds."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from runnext.dask.graph import TaskGraph
from runnext.dask.order import deepest_last, depth_first

_MAX_DESCENT = 32  # keeps the search linear on deep graphs


class GreedyOrder:
    """Builds such orders. A *group* is a set of like tasks, such as the chunks of one array.

    A task is *eager* if its result is no larger than its share of its inputs, and it then follows
    them at once. Any other runs when the group that holds the most bytes needs it in order to free
    its oldest result.
    """

    def __init__(self, graph: TaskGraph, topological: Sequence[int], groups: list[int]) -> None:
        self._groups = groups
        self._inputs = deepest_last(graph, topological)
        self.postorder = depth_first(self._inputs, graph.wanted_count)
        self._readers: list[list[int]] = [[] for _ in groups]  # the first needed comes last
        for task in reversed(self.postorder):
            for source in graph.inputs[task]:
                self._readers[source].append(task)

    def after(
        self, started: Iterable[int], sizes: list[int], owners: list[int], is_eager: list[bool]
    ) -> list[int]:
        """Every task, beginning with `started`, in which each comes after its inputs."""
        inputs, readers, groups = self._inputs, self._readers, self._groups
        order: list[int] = []
        missing = list(map(len, inputs))  # -1 once the task is in the order
        unmet = list(missing)  # of a task's inputs, those from this index on are in the order
        unread = [0] * len(inputs)  # by owner
        awaited: defaultdict[int, deque[int]] = defaultdict(deque)  # by owner: its readers
        alive: defaultdict[int, deque[int]] = defaultdict(deque)  # by group: owners, oldest first
        held: dict[int, int] = {}  # by group: bytes, if any
        ready: list[int] = []

        def add(task: int) -> None:
            order.append(task)
            missing[task] = -1
            if (found := readers[task]) and sizes[owner := owners[task]]:
                if owner == task:
                    alive[groups[task]].append(task)
                    held[groups[task]] = held.get(groups[task], 0) + sizes[task]
                unread[owner] += len(found)
                awaited[owner].extend(reversed(found))
            for reader in found:
                missing[reader] -= 1
                if not missing[reader] and is_eager[reader]:
                    ready.append(reader)
            for source in inputs[task]:
                if sizes[owner := owners[source]]:
                    unread[owner] -= 1
                    if not unread[owner]:
                        del awaited[owner]
                        held[groups[owner]] -= sizes[owner]
                        if not held[groups[owner]]:
                            del held[groups[owner]]

        def most_needed() -> int | None:
            results = alive[max(held, key=held.__getitem__)]
            while not unread[results[0]]:
                results.popleft()
            waiting = awaited[results[0]]
            while missing[waiting[0]] < 0:
                waiting.popleft()
            task = waiting[0]
            for _ in range(_MAX_DESCENT):
                if not missing[task]:
                    return task
                while missing[source := inputs[task][unmet[task] - 1]] < 0:
                    unmet[task] -= 1
                task = source
            return None

        for task in started:
            add(task)
        upcoming = (task for task in self.postorder if not missing[task])
        while len(order) < len(inputs):
            if not ready:
                needed = most_needed() if held else None
                add(next(upcoming) if needed is None else needed)
            elif not missing[task := ready.pop()]:
                add(task)
        return order
