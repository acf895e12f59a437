"""What the programs of channels, maps and jobs share: one run, and what it saw."""

import asyncio
import weakref
from collections import Counter
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import runnext
from runnext_stress.stress.task_runs import InjectedError

T = TypeVar("T")

DELAYS = (1e-5, 1e-4, 1e-3, 5e-3)  # around what an operation takes, so that either may come first

DONE, FAILED, CANCELLED, TIMED_OUT = "success", "its own error", "cancellation", "a timeout"


class Parcel:
    """A value that can be referred to weakly, so that a leak shows."""

    __slots__ = ("__weakref__", "number")

    def __init__(self, number: int) -> None:
        self.number = number


class Trial:
    """Any thread adds to its lists, each time in one atomic call."""

    kind: str

    def __init__(self, executor: runnext.Executor) -> None:
        self.executor = executor
        self.clock = executor._scheduler.clock  # which is virtual in race mode
        self.tick = count().__next__  # orders what different threads note
        self.events: list[str] = []  # names of the mechanisms and faults that occurred
        self.problems: list[str] = []
        self.silent = runnext.Channel[Any]()  # nobody sends on it, or closes it
        self._parcels: list[weakref.ref[Parcel]] = []
        self._group_errors: list[BaseException] = []

    def play(self) -> None:
        """On a thread or in a task."""
        raise NotImplementedError

    def play_alone(self) -> None:
        """Called after `play`, once the round's other trials and its task graph have ended."""

    def check(self) -> Iterator[str]:
        """Ask after shutdown, when nothing can run late."""
        yield from self.problems
        if self.silent._receivers.first is not None:
            yield "a wait that has ended is still queued on a channel"

    def parcel(self, number: int) -> Parcel:
        self._parcels.append(weakref.ref(parcel := Parcel(number)))
        return parcel

    def values_alive(self) -> int:
        return sum(parcel() is not None for parcel in self._parcels)

    def timer(self, seconds: float) -> runnext.Future[None]:
        def check_time(timer: Any) -> None:
            if not timer.cancelled():
                self.events.append("timers")
                if self.clock() < due:
                    self.problems.append("a timer rang early")

        due, timer = self.clock() + seconds, runnext.timer(seconds)
        timer.add_done_callback(check_time)
        return timer

    @contextmanager
    def group(self, is_wanted: bool, limit: int | None = None) -> Iterator[Any]:
        """Gives a group, or else the executor. It keeps the errors that the group raises."""
        if not is_wanted:
            yield self.executor
            return
        try:
            with self.executor.group(limit=limit) as group:
                yield group
        except ExceptionGroup as errors:
            self._group_errors += errors.exceptions

    def take_group_errors(self) -> list[BaseException]:
        """Their tracebacks hold values, so they must not stay."""
        errors, self._group_errors = self._group_errors, []
        return errors

    def expect_errors_of(self, members: Iterable[runnext.Future[Any]]) -> None:
        due = [error for x in members if not x.cancelled() and (error := x.exception(0))]
        if Counter(raised := self.take_group_errors()) != Counter(due):
            self.problems.append(f"the group raised {raised}, not {due}")


def ending_of(error: BaseException | None) -> str:
    if error is None:
        return DONE
    if isinstance(error, CancelledError | asyncio.CancelledError):
        return CANCELLED
    return {InjectedError: FAILED, TimeoutError: TIMED_OUT}.get(type(error), repr(error))


def ending_of_task(future: runnext.Future[Any]) -> str:
    return CANCELLED if future.cancelled() else ending_of(future.exception(0))


def without_awaiting(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one that blocks in place of awaiting, so that plain and async tasks share a body."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("the body of a plain task has awaited")
