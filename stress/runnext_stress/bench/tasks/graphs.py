"""The graph patterns, as plain data that any scheduler can run."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Graph(NamedTuple):
    # Each node is a function and the positions of its arguments, which are earlier nodes.
    nodes: list[tuple[Callable[..., Any], tuple[int, ...]]]
    outputs: range


def empty(*inputs: object) -> None:
    pass


def independent(tasks: int) -> Graph:
    return Graph([(empty, ())] * tasks, range(tasks))


def chain(tasks: int) -> Graph:
    return _layers(1, tasks, lambda step, column: (column,))


def stencil(tasks: int, width: int = 8) -> Graph:
    return _layers(width, tasks, lambda step, i: ((i - 1) % width, i, (i + 1) % width))


def butterfly(tasks: int, stages: int = 6) -> Graph:
    return _layers(2**stages, tasks, lambda step, i: (i, i ^ (1 << step % stages)))


def tree(tasks: int) -> Graph:
    nodes = independent(tasks // 2 + 1).nodes
    nodes += [(empty, (2 * index, 2 * index + 1)) for index in range(len(nodes) - 1)]
    return _ending_in_last(nodes)


def fib(n: int) -> Graph:
    """The call tree of the naive recursion, unrolled for schedulers that cannot nest."""
    nodes: list[tuple[Callable[..., Any], tuple[int, ...]]] = []

    def add(n: int) -> int:
        nodes.append((partial(int, n), ()) if n < 2 else (int.__add__, (add(n - 1), add(n - 2))))
        return len(nodes) - 1

    add(n)
    return _ending_in_last(nodes)


def cholesky(matrix: Any, tile: int) -> Graph:
    """Right-looking and tiled. The output is the factor's last tile, which needs all the others."""
    count = len(matrix) // tile
    nodes: list[tuple[Callable[..., Any], tuple[int, ...]]] = []

    def add(fn: Callable[..., Any], *inputs: int) -> int:
        nodes.append((fn, inputs))
        return len(nodes) - 1

    tiles = matrix.reshape(count, tile, count, tile)
    latest = {(i, j): add(tiles[i, :, j].copy) for i in range(count) for j in range(i + 1)}
    for k in range(count):
        latest[k, k] = add(np.linalg.cholesky, latest[k, k])
        if k + 1 < count:
            inverse = add(np.linalg.inv, latest[k, k])
        for i in range(k + 1, count):
            latest[i, k] = add(_times_transpose, latest[i, k], inverse)
        for j in range(k + 1, count):
            for i in range(j, count):
                latest[i, j] = add(_update, latest[i, j], latest[i, k], latest[j, k])
    return _ending_in_last(nodes)


def _times_transpose(left: Any, right: Any) -> Any:
    return left @ right.T


def _update(target: Any, left: Any, right: Any) -> Any:
    target -= left @ right.T  # each version of a tile has one reader
    return target


def _layers(width: int, tasks: int, columns: Callable[[int, int], tuple[int, ...]]) -> Graph:
    nodes = independent(width).nodes
    for step in range(tasks // width - 1):
        above = step * width
        nodes += [(empty, tuple(above + c for c in columns(step, i))) for i in range(width)]
    return Graph(nodes, range(len(nodes) - width, len(nodes)))


def _ending_in_last(nodes: list[tuple[Callable[..., Any], tuple[int, ...]]]) -> Graph:
    return Graph(nodes, range(len(nodes) - 1, len(nodes)))
