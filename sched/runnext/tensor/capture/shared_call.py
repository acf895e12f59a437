"""Several tiles of one node, which share the pieces of one call to NumPy."""

from collections import deque
from collections.abc import Callable, Iterable
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from runnext.ops.pieces import Piece, RunPieces
from runnext_devices.sync.platform import SYSTEM


class SharedCall:
    """The first tile to come makes the call. The others wait only for that one, which is running.

    No tile may run on the main thread, where Ctrl-C could lose a piece.
    """

    def __init__(self, tiles: int, around: Callable[[Callable[[], None]], object]) -> None:
        """Each thread calls `around` with its share of the work."""
        self._tiles, self._around = tiles, around
        self._first_tile = [None]  # whoever pops it
        self._offers: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def run_tile(self, call: Callable[[RunPieces], object]) -> None:
        try:
            self._first_tile.pop()
        except IndexError:
            while (offer := self._offers.get()) is not None:
                offer()
            self._offers.put(None)
            return
        try:
            call(self._run_pieces)
        finally:
            self._offers.put(None)

    def _run_pieces(self, pieces: Iterable[Piece]) -> None:
        remaining, errors = deque(pieces), list[Exception]()
        takers: list[Any] = []  # a lock for each, listed before it takes a piece

        def take() -> None:
            with (is_busy := SYSTEM.reentrant_lock()):
                takers.append(is_busy)
                while not errors:
                    try:
                        piece = remaining.popleft()
                    except IndexError:
                        return
                    try:
                        piece()
                    except Exception as error:
                        errors.append(error.with_traceback(None))

        for _ in range(min(self._tiles, len(remaining)) - 1):
            self._offers.put(partial(copy_context().run, self._around, take))
        self._around(take)
        for is_busy in [*takers]:
            with is_busy:
                pass
        if errors:
            remaining.clear()
            raise errors.pop()
