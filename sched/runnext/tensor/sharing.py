"""Spreading the pieces of one op over the workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

from runnext.core.blas import on_one_thread
from runnext.core.costs import Cost
from runnext.core.current import current
from runnext.core.hooks import Tracer
from runnext.core.scheduler import Scheduler
from runnext.core.task import Task
from runnext.tensor import starting

T = TypeVar("T")
Piece: TypeAlias = Callable[[], object]
Share: TypeAlias = Callable[[Iterable[Piece]], None]

_HELPER_COST = Cost(1e-3, may_use_blas=False)


def share_out(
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
                helpers.append(starting.prepare(scheduler, name, drain, _HELPER_COST, []))
                if tracer is not None:
                    tracer.recruit(helpers[-1])
                starting.submit(scheduler, helpers[-1])
        drain()
        _dismiss(helpers)
    except BaseException:
        remaining.clear()
        _dismiss(helpers)
        raise
    if errors:
        raise errors.pop()


def in_turn(pieces: Iterable[Piece]) -> None:
    """How a kernel's pieces run where there are no workers to share them with."""
    for piece in pieces:
        piece()


def share_pieces(
    scheduler: Scheduler, name: str, pieces: Iterable[Piece], *, calls_blas: bool
) -> None:
    def work(taken: Iterator[Piece]) -> None:
        if calls_blas and scheduler.blas is not None:
            on_one_thread(lambda: in_turn(taken))
        else:
            in_turn(taken)

    share_out(scheduler, name, list(pieces), work)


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
    for helper in [helper for helper in helpers if not helper.cancel()]:
        helper.result()
