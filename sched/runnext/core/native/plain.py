"""A job with no extension: one thread at a time runs its tiles, in order."""

import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any, TypeAlias

from runnext_devices.platform import SYSTEM

# Its work (a callable or a capsule), its number of tiles, and the earlier nodes that it follows.
Node: TypeAlias = tuple[Any, int, tuple[int, ...]]


class PlainJob:
    def __init__(self, nodes: Sequence[Node], timed: bool = False) -> None:
        self._nodes = [_checked(index, node) for index, node in enumerate(nodes)]
        self._is_timed = timed
        self._outcomes: list[BaseException | None] = []  # anyone appends, and the first counts
        self._lock = SYSTEM.reentrant_lock()
        # Guarded by the lock:
        self._next = (0, 0)  # node and tile
        self._seconds = [0.0] * len(self._nodes)

    def cancel(self) -> None:
        self._outcomes.append(CancelledError())

    def seconds(self) -> list[float]:
        return [*self._seconds]

    def run(self) -> None:
        try:
            with self._lock:
                self._run_tiles()
            if self._outcomes[0] is not None:
                raise self._outcomes[0]
        finally:
            del self  # it holds its error, whose traceback reaches this frame

    def _run_tiles(self) -> None:
        while not self._outcomes and self._next[0] < len(self._nodes):
            index, tile = self._next
            work, tiles = self._nodes[index]
            started = perf_counter()
            try:
                work(tile)
            except BaseException as error:
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and isinstance(error, KeyboardInterrupt):
                    raise
                self._outcomes.append(error)
            self._next = (index, tile + 1) if tile + 1 < tiles else (index + 1, 0)
            if self._is_timed:
                self._seconds[index] += perf_counter() - started
        self._outcomes.append(None)
        del self  # likewise


def _checked(index: int, node: Node) -> tuple[Callable[[int], object], int]:
    if not (isinstance(node, tuple) and len(node) == 3 and isinstance(node[2], tuple)):
        raise TypeError(f"node {index} must be a tuple of work, tiles and a tuple")
    work, tiles, after = node
    if not callable(work):
        raise TypeError(f"node {index} needs a callable")
    if operator.index(tiles) < 1:
        raise ValueError(f"node {index} needs at least one tile")
    if not all(0 <= operator.index(earlier) < index for earlier in after):
        raise ValueError(f"node {index} can only come after earlier nodes")
    return work, tiles
