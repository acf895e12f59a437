"""Random graphs of tasks that depend, spawn and wait in every supported way."""

import concurrent.futures
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import runnext

Value: TypeAlias = NDArray[np.uint64]
Futures: TypeAlias = list[runnext.Future[Value]]

_WIDTH = 4
_HEAVY_ELEMENTS = 40_000  # enough to release the GIL for a while, and to be worth a wake-up
_BURST = 300  # more children than a default queue holds


def _by_result(futures: Futures) -> list[Value]:
    return [future.result() for future in futures]


def _by_timed_result(futures: Futures) -> list[Value]:
    return [future.result(timeout=1e6) for future in futures]


def _by_wait(futures: Futures) -> list[Value]:
    return [future.result(timeout=0) for future in concurrent.futures.wait(futures).done]


def _by_as_completed(futures: Futures) -> list[Value]:
    return [future.result(timeout=0) for future in concurrent.futures.as_completed(futures)]


def _under_blocking(futures: Futures) -> list[Value]:
    with runnext.blocking():
        return _by_result(futures)


_WAITS = (_by_result, _by_result, _by_timed_result, _by_wait, _by_as_completed, _under_blocking)


@dataclass(frozen=True)
class Node:
    number: int
    inputs: tuple[int, ...]  # numbers of earlier top-level nodes
    passing: str  # how they reach it
    heavy: bool
    children: tuple["Node", ...]
    wait: Callable[[Futures], list[Value]] | None  # None: it is an `async def` task


def generate(rng: random.Random, size: int) -> list[Node]:
    """Top-level nodes in an order fit for submission; about `size` tasks with their children."""
    count = 0

    def make(inputs: tuple[int, ...], depth: int) -> Node:
        nonlocal count
        number, count = count, count + 1
        fan_out = 0
        if depth < 3 and count < size and rng.random() < 0.15:
            fan_out = _BURST if depth == 0 and rng.random() < 0.03 else rng.randint(1, 6)
        children = tuple(make((), depth + 1) for _ in range(fan_out))
        passing = rng.choice(("arguments", "arguments", "keywords", "gather", "after"))
        wait = None if rng.random() < 0.15 else rng.choice(_WAITS)
        return Node(number, inputs, passing, rng.random() < 0.1, children, wait)

    nodes: list[Node] = []
    while count < size:
        # Mostly recent inputs, which makes chains; sometimes the first node, which makes a hub.
        near = [*nodes[-8:], *nodes[:1]]
        inputs = rng.choices(near, k=rng.choice((0, 1, 1, 2, 3))) if near else []
        nodes.append(make(tuple(node.number for node in inputs), 0))
    return nodes


def check(executor: runnext.Executor, nodes: Sequence[Node]) -> list[str]:
    """Run the graph, and return a line for each thing that went wrong."""
    run = _Run(executor)
    futures: dict[int, runnext.Future[Value]] = {}
    for node in nodes:
        futures[node.number] = run.submit(node, [futures[number] for number in node.inputs])
    concurrent.futures.wait(futures.values())

    problems = []
    expected: dict[int, Value] = {}
    for node in nodes:
        expected[node.number] = _serial(node, [expected[number] for number in node.inputs])
        if (error := futures[node.number].exception()) is not None:
            problems.append(f"task {node.number} raised {error!r}")
        elif not np.array_equal(futures[node.number].result(), expected[node.number]):
            problems.append(f"task {node.number} gave a wrong result")
    runs = Counter(run.started)
    for node in _walk(nodes):
        if runs[node.number] != 1:
            problems.append(f"task {node.number} ran {runs[node.number]} times")
    return problems


class _Run:
    def __init__(self, executor: runnext.Executor) -> None:
        self.executor = executor
        self.started: list[int] = []  # appended to by every task

    def submit(self, node: Node, inputs: Futures) -> runnext.Future[Value]:
        executor = self.executor
        body: Any = self._async if node.wait is None else self._heavy if node.heavy else self._sync
        future: runnext.Future[Value]
        if node.passing == "keywords":
            future = executor.submit(body, node, **{f"input{i}": f for i, f in enumerate(inputs)})
        elif node.passing == "gather" and inputs:
            future = executor.submit(body, node, executor.gather(inputs))
        elif node.passing == "after":
            future = executor.options(after=inputs).submit(body, node, inputs)
        else:
            future = executor.submit(body, node, *inputs)
        return future

    def _begin(self, node: Node, given: Iterable[Any]) -> tuple[list[Value], Futures]:
        self.started.append(node.number)
        items = [item for part in given for item in (part if type(part) is list else [part])]
        # Futures inside a list came by `after=`, which promises that they are done.
        values = [x.result(timeout=0) if isinstance(x, runnext.Future) else x for x in items]
        return values, [self.submit(child, []) for child in node.children]

    def _sync(self, node: Node, *args: Any, **kwargs: Any) -> Value:
        values, children = self._begin(node, [*args, *kwargs.values()])
        assert node.wait is not None
        return _combine(node, values, node.wait(children) if children else [])

    def _heavy(self, node: Node, *args: Any, **kwargs: Any) -> Value:
        """A function of its own, since the scheduler learns costs by function."""
        return self._sync(node, *args, **kwargs)

    async def _async(self, node: Node, *args: Any, **kwargs: Any) -> Value:
        values, children = self._begin(node, [*args, *kwargs.values()])
        return _combine(node, values, [await child for child in children])


def _combine(node: Node, inputs: list[Value], children: list[Value]) -> Value:
    """Wrapping integer arithmetic: exact, and changed by any input that is wrong or misplaced."""
    value = np.arange(node.number, node.number + _WIDTH, dtype=np.uint64)
    for item in inputs:
        value = value * np.uint64(6364136223846793005) + item
    for item in children:
        value = value + item * item
    if node.heavy:
        value = (np.arange(_HEAVY_ELEMENTS, dtype=np.uint64) * value[:, None]).sum(axis=1) + value
    return value


def _serial(node: Node, inputs: list[Value]) -> Value:
    return _combine(node, inputs, [_serial(child, []) for child in node.children])


def _walk(nodes: Iterable[Node]) -> Iterable[Node]:
    for node in nodes:
        yield node
        yield from _walk(node.children)
