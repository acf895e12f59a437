"""Random graphs of tasks that depend, spawn, wait, share memory and fail, and their values."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runnext_stress.stress.settings import Fault

Grid: TypeAlias = NDArray[np.uint64]

_MULTIPLIER = 6364136223846793005
_MODULUS = 2**64
_GRID_SIDE = 6
_BURST = 300  # more children than a default queue holds
_FAULT_RATE = 0.03

_PASSINGS = ("arguments", "arguments", "keywords", "gather", "after")
_WAITS = ("result", "result", "timed", "wait", "as_completed", "blocking", "await")
_SPANS = (slice(None), slice(0, 1), slice(2, 4), slice(3, None), slice(1, None, 2))


class Failed(NamedTuple):
    origin: int  # the number of the task that raised it


class NoResult(Enum):
    CANCELLED = "cancelled"


Outcome: TypeAlias = int | Failed | NoResult


class Access(NamedTuple):
    region: tuple[slice, slice]  # of the graph's grid
    to_write: bool


@dataclass(slots=True)
class Node:
    number: int
    inputs: tuple[int, ...] = ()  # numbers of earlier siblings
    passing: str = "arguments"  # how they reach it
    heavy: bool = False
    children: tuple["Node", ...] = ()
    wait: str = "result"  # how it waits for them; "await" makes it an `async def` task
    grouped: bool = False  # its children run in a group
    access: Access | None = None
    raises: bool = False
    passes_errors_on: bool = False  # it raises its first failed child's error
    # The submitter cancels it this many submits later, or with -1 as its first input ends.
    cancel_after: int | None = None
    cancel_group_at: int | None = None  # it cancels its group before submitting that child


def generate(rng: random.Random, size: int, faults: frozenset[Fault] = frozenset()) -> list[Node]:
    """Top-level nodes in an order fit for submission; about `size` tasks with their children."""
    generator = _Generator(rng, size, faults)
    nodes: list[Node] = []
    while generator.count < size:
        # Mostly recent inputs, which makes chains; sometimes the first node, which makes a hub.
        nodes.append(generator.node([*nodes[-8:], *nodes[:1]], 0))
    return nodes


class _Generator:
    def __init__(self, rng: random.Random, size: int, faults: frozenset[Fault]) -> None:
        self.count = 0
        self._rng = rng
        self._size = size
        self._errors = Fault.ERRORS in faults
        self._cancellations = Fault.CANCELLATIONS in faults
        self._may_fail: set[int] = set()

    def node(self, near: Sequence[Node], depth: int) -> Node:
        rng = self._rng
        node = Node(self.count, heavy=rng.random() < 0.1, wait=rng.choice(_WAITS))
        self.count += 1
        if near:
            chosen = rng.choices(near, k=rng.choice((0, 1, 1, 2, 3)))
            # Most of those that may fail are left out, or failure would spread to most tasks.
            node.inputs = tuple(
                x.number for x in chosen if x.number not in self._may_fail or rng.random() < 0.4
            )
            node.passing = rng.choice(_PASSINGS)
        if depth == 0 and rng.random() < 0.06:
            node.access = Access((rng.choice(_SPANS), rng.choice(_SPANS)), rng.random() < 0.5)
        if depth < 3 and self.count < self._size and rng.random() < 0.15:
            self._add_children(node, depth)
        self._add_faults(node)
        return node

    def _add_children(self, node: Node, depth: int) -> None:
        rng = self._rng
        bursts = depth == 0 and self._size > _BURST and rng.random() < 0.03
        children: list[Node] = []
        for _ in range(_BURST if bursts else rng.randint(1, 6)):
            children.append(self.node(children[-3:] if rng.random() < 0.2 else (), depth + 1))
        node.children = tuple(children)
        node.grouped = rng.random() < (0.1 if bursts else 0.3)

    def _add_faults(self, node: Node) -> None:
        rng = self._rng
        if self._errors:
            node.raises = rng.random() < _FAULT_RATE
            node.passes_errors_on = bool(node.children) and rng.random() < 0.3
        if self._cancellations and rng.random() < _FAULT_RATE:
            node.cancel_after = -1 if node.inputs and rng.random() < 0.5 else rng.randrange(8)
        if self._cancellations and node.grouped and rng.random() < 0.25:
            node.cancel_group_at = rng.randint(0, len(node.children))
        may_fail = node.raises or node.passes_errors_on or node.cancel_after is not None
        if may_fail or not self._may_fail.isdisjoint(node.inputs):
            self._may_fail.add(node.number)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if node.children:
            yield from walk(node.children)


def new_grid() -> Grid:
    return np.arange(_GRID_SIDE**2, dtype=np.uint64).reshape(_GRID_SIDE, _GRID_SIDE)


def use(node: Node, view: Grid) -> int:
    """Read and perhaps write declared memory, so that any other order of accesses shows."""
    seen = int(view.sum())
    if node.access is not None and node.access.to_write:
        view[...] = view * np.uint64(_MULTIPLIER) + np.uint64(node.number + 1)
    return seen


def conclude(node: Node, inputs: Iterable[int], children: Sequence[Outcome]) -> int | Failed:
    """How a task ends. Its value is changed by any input or child that is wrong or misplaced."""
    if node.raises:
        return Failed(node.number)
    value = node.number + 1
    for item in inputs:
        value = (value * _MULTIPLIER + item) % _MODULUS
    for child in children:
        if isinstance(child, Failed):
            if node.passes_errors_on:
                return child
            child = ~child.origin
        value = (value * _MULTIPLIER + (1 if isinstance(child, NoResult) else child)) % _MODULUS
    return value
