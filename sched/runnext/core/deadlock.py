"""Finding tasks that wait for each other.

The monitor searches, not the waiter: a wait then costs the same however large
the graph behind it, and one thread picks the one wait to break.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from runnext.core.waitable import Wait, Waitable

Node: TypeAlias = Waitable

_MAX_NAMES = 12


class DeadlockError(RuntimeError):
    """Raised by a wait that can never end, in place of a hang. The message names who is waiting.

    Either tasks wait for each other in a cycle, or a wait is on a channel and every other task and
    thread is waiting too. A wait that has a timeout never raises it.
    """

    # One deadlock may end many waits, whose errors share this. Each that is logged pops an item.
    _logs_left: list[bool] | None = None


class _Edges(NamedTuple):
    targets: list[Node]
    needs_all: bool
    wait: Wait | None  # None for a task that has not started and waits for its inputs


def break_deadlocks(waits: Iterable[Wait]) -> bool:
    """Fail one wait on every cycle. Returns True if there was a cycle."""
    graph = _wait_graph(waits)
    stuck = _stuck_nodes(graph)
    # The graph was read piecemeal. If all of this part still holds, it held all at once.
    if any(_has_moved(node, graph[node]) for node in stuck):
        return True
    visited: set[Node] = set()
    for node in reversed(stuck):
        path = []
        while node not in visited:
            visited.add(node)
            path.append(node)
            node = next(target for target in graph[node].targets if target in stuck)
        if node in path:
            _break(path[path.index(node) :], graph)
    return bool(stuck)


def _wait_graph(waits: Iterable[Wait]) -> dict[Node, _Edges]:
    graph: dict[Node, _Edges] = {}
    schedulers = set()
    frontier: list[Node] = [wait.tasks[-1] for wait in waits]
    while frontier:
        node = frontier.pop()
        if node._done or (scheduler := node._scheduler) is None:
            continue
        if scheduler not in schedulers:
            schedulers.add(scheduler)
            for wait in [*scheduler.waits]:
                for caller, callee in pairwise(wait.tasks):
                    graph[caller] = _Edges([callee], True, wait)
                targets = list(wait.futures)
                if targets and not wait.latch.is_set:
                    graph[wait.tasks[-1]] = _Edges(targets, wait.needs_all, wait)
                    frontier.extend(targets)
        if node not in graph and (inputs := [*node._prerequisites()]):
            graph[node] = _Edges(inputs, True, None)
            frontier.extend(inputs)
    return graph


def _stuck_nodes(graph: dict[Node, _Edges]) -> dict[Node, None]:
    """Those that cannot finish even if everything that waits for nothing does."""
    needed: dict[Node, int] = {}
    waiters: dict[Node, list[Node]] = {}
    for node, edges in graph.items():
        needed[node] = len(edges.targets) if edges.needs_all else 1
        for target in edges.targets:
            waiters.setdefault(target, []).append(node)
    free = [target for target in waiters if target not in graph]
    while free:
        for node in waiters.get(free.pop(), ()):
            needed[node] -= 1
            if needed[node] == 0:
                free.append(node)
    return {node: None for node, count in needed.items() if count > 0}


def _has_moved(node: Node, edges: _Edges) -> bool:
    wait = edges.wait
    if wait is None:
        return node._done
    return node._done or wait.latch.is_set or wait not in wait.tasks[-1]._scheduler.waits


def _break(cycle: list[Node], graph: dict[Node, _Edges]) -> None:
    for index, node in enumerate(cycle):
        wait = graph[node].wait
        if wait is not None and wait.tasks[-1] is node:
            names = [repr(t._label()) for t in cycle[index:] + cycle[:index]]
            if len(names) > _MAX_NAMES:
                names[_MAX_NAMES - 1 : -1] = [f"({len(names) - _MAX_NAMES} more)"]
            wait.error = DeadlockError(
                f"tasks wait for each other: {' -> '.join(names)} -> {names[0]}"
            )
            wait.latch.set()
            return
