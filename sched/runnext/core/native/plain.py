"""A job with no extension. Its nodes run in order, and free workers share each one's tiles."""

import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

from runnext.core.costs import Cost
from runnext.core.current import current
from runnext.core.hooks import Tracer
from runnext.core.settings import Settings
from runnext.core.task import Task
from runnext_devices.sync.platform import SYSTEM

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

# Its work (a callable or a capsule), its number of tiles, and the earlier nodes that it follows.
Node: TypeAlias = tuple[Any, int, tuple[int, ...]]

_HELPER_COST = Cost(1e-3, may_use_blas=False)


def may_share_tiles(settings: Settings) -> bool:
    """Not under a platform that says when each thread runs, since a job waits behind its back."""
    return settings.internals.platform is SYSTEM or settings.internals.engine_seed is not None


class PlainJob:
    def __init__(self, nodes: Sequence[Node], timed: bool = False, memory: object = None) -> None:
        self._outcomes: list[BaseException | None] = []  # anyone appends, and the first counts
        self._nodes = [_Tiles(*_checked(*each), self._outcomes) for each in enumerate(nodes)]
        self._is_timed = timed
        self._kept = [*nodes], memory
        self._lock = SYSTEM.reentrant_lock()  # held by the caller whose turn it is

    def cancel(self) -> None:
        self._outcomes.append(CancelledError())

    def seconds(self) -> list[float]:
        return [node.seconds * self._is_timed for node in self._nodes]

    def stretches(self, clock: Callable[[], float], /) -> list[tuple[int, float, float]]:
        """None, since its helpers are tasks, which a trace sees anyway."""
        return []

    def run(self, scheduler: "Scheduler") -> None:
        try:
            with self._lock:
                for index in range(len(self._nodes)):
                    self._nodes[index].finish(scheduler)
                self._outcomes.append(None)
            if self._outcomes[0] is not None:
                raise self._outcomes[0]
        finally:
            del self  # it holds its error, whose traceback reaches this frame


class _Tiles:
    """Of one node. Its caller waits for tiles that have begun, and never for a worker."""

    def __init__(
        self, work: Callable[[int], object], count: int, outcomes: list[BaseException | None]
    ) -> None:
        self._count = count
        # Dropped at the end, since a helper may stay in a queue for long after that.
        self._work: Any = work
        self._outcomes = outcomes
        self._callers_tile: list[int] = []  # stays here through Ctrl-C
        self._helpers: list[Any] = []  # a lock for each, listed before it takes a tile
        self._lock = SYSTEM.reentrant_lock()
        # Guarded by the lock:
        self._untaken = iter(range(count))
        self.seconds = 0.0

    def finish(self, scheduler: "Scheduler") -> None:
        """May be repeated after Ctrl-C."""
        if self._work is None:
            return
        if self._count > 1 and not self._outcomes:
            self._recruit(scheduler)
        self._take(self._callers_tile, scheduler.tracer)
        with self._lock:
            self._untaken = iter(())
        for is_busy in [*self._helpers]:
            with is_busy:
                pass
        self._work, self._outcomes = None, []

    def _recruit(self, scheduler: "Scheduler") -> None:
        if not may_share_tiles(scheduler.settings) or (scheduler.closed and current.runner is None):
            return
        for _ in range(min(self._count, scheduler.settings.workers) - 1):
            self._submit_helper(scheduler)

    def _submit_helper(self, scheduler: "Scheduler") -> None:
        helper = Task(scheduler, self._help, (scheduler.tracer,), None, _HELPER_COST)
        if (tracer := scheduler.tracer) is not None:
            tracer.recruit(helper)
        try:
            scheduler.submit(helper, True)
        except RuntimeError:  # no thread will start, so the caller does it all
            scheduler.retract(helper)
        except BaseException:
            scheduler.retract(helper)
            raise

    def _help(self, tracer: Tracer | None) -> None:
        is_busy = SYSTEM.reentrant_lock()
        with is_busy:
            self._helpers.append(is_busy)
            self._take([], tracer)

    def _take(self, taken: list[int], tracer: Tracer | None) -> None:
        started, count = perf_counter(), 0
        while not self._outcomes:
            with self._lock:
                taken += islice(self._untaken, 1 - len(taken))
            if not taken:
                break
            try:
                self._work(taken[0])
            except BaseException as error:
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and isinstance(error, KeyboardInterrupt):
                    raise
                self._outcomes.append(error)
            taken.clear()
            count += 1
        if count:
            seconds = perf_counter() - started
            with self._lock:
                self.seconds += seconds
            if tracer is not None:
                tracer.divide(seconds, count)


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
