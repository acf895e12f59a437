"""Spreading the pieces of one op over the workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any, TypeVar

from runnext.core.lowlevel import Cost, OpTask, Scheduler, Task, Tracer, current, on_one_thread
from runnext.ops.pieces import Piece, run_serially

T = TypeVar("T")

_HELPER_COST = Cost(1e-3, may_use_blas=False)


def parallel_for(
    scheduler: Scheduler, name: str, pieces: Sequence[T], work: Callable[[Iterator[T]], object]
) -> None:
    """Call `work` here, and on whichever workers come free meanwhile. Each piece goes to one.

    Nothing is still running when this returns or raises, unless Ctrl-C comes twice.
    """
    remaining = deque(pieces)
    errors: list[Exception] = []
    if (tracer := scheduler.tracer) is not None:
        work = partial(_counting_pieces, tracer, work)

    def drain() -> None:
        try:
            work(_taking_from(remaining))
        except Exception as error:
            remaining.clear()
            errors.append(error.with_traceback(None))

    helpers: list[Task[Any]] = []
    try:
        if not scheduler.closed or current.runner is not None:
            for _ in range(min(len(pieces), scheduler.settings.workers) - 1):
                helpers.append(OpTask(scheduler, name, drain, _HELPER_COST))
                if tracer is not None:
                    tracer.recruit(helpers[-1])
                scheduler.submit_op(helpers[-1])
        drain()
        _dismiss(helpers)
    except BaseException:
        remaining.clear()
        _dismiss(helpers)
        raise
    if errors:
        raise errors.pop()


def run_in_parallel(
    scheduler: Scheduler, name: str, pieces: Iterable[Piece], *, calls_blas: bool
) -> None:
    def work(taken: Iterator[Piece]) -> None:
        if calls_blas and scheduler.settings.blas_threads is not None:
            on_one_thread(lambda: run_serially(taken))
        else:
            run_serially(taken)

    parallel_for(scheduler, name, list(pieces), work)


def _counting_pieces(
    tracer: Tracer, work: Callable[[Iterator[T]], object], pieces: Iterator[T]
) -> None:
    taken, started = count(), perf_counter()
    work(piece for piece, _ in zip(pieces, taken, strict=False))
    tracer.divide(perf_counter() - started, next(taken))


def _taking_from(remaining: deque[T]) -> Iterator[T]:
    while True:
        try:
            piece = remaining.popleft()
        except IndexError:
            return
        yield piece


def _dismiss(helpers: list[Task[Any]]) -> None:
    """Cancel the helpers that have not started, and wait for the rest."""
    for helper in [helper for helper in helpers if not helper.cancel()]:
        helper.result()
