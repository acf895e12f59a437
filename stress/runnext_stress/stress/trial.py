"""A *trial* is one run of a random pipeline, map, set of jobs or graph for the engine."""

import asyncio
import weakref
from collections import Counter
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from enum import StrEnum
from itertools import count
from typing import Any, TypeVar

import runnext
from runnext_stress.stress.task_runs import InjectedError

T = TypeVar("T")

DELAYS = (1e-5, 1e-4, 1e-3, 5e-3)  # around what an operation takes, so that either may come first


class Status(StrEnum):
    """How a task ended, in the words that a problem's text uses."""

    DONE = "success"
    FAILED = "its own error"
    CANCELLED = "cancellation"
    TIMED_OUT = "a timeout"

    @staticmethod
    def of(error: BaseException | None) -> str:
        """An error that no fault explains gives its `repr`, which equals no status."""
        if error is None:
            return Status.DONE
        if isinstance(error, CancelledError | asyncio.CancelledError):
            return Status.CANCELLED
        known = {InjectedError: Status.FAILED, TimeoutError: Status.TIMED_OUT}
        return known.get(type(error), repr(error))

    @staticmethod
    def of_task(future: runnext.Future[Any]) -> str:
        return Status.CANCELLED if future.cancelled() else Status.of(future.exception(0))


class Payload:
    """A value that can be referred to weakly, so that a leak shows."""

    __slots__ = ("__weakref__", "number")

    def __init__(self, number: int) -> None:
        self.number = number


class Trial:
    """Any thread may append to its lists, each time in one atomic call."""

    kind: str

    def __init__(self, executor: runnext.Executor) -> None:
        self.executor = executor
        self.clock = executor._scheduler.clock  # which is virtual in race mode
        self.tick = count().__next__  # orders what different threads note
        self.events: list[str] = []  # names of the mechanisms and faults that occurred
        self.problems: list[str] = []
        self.silent = runnext.Channel[Any]()  # nobody sends on it, or closes it
        self._payloads: list[weakref.ref[Payload]] = []
        self._group_errors: list[BaseException] = []

    def play(self) -> None:
        """Run the program. It may be called on a plain thread or in a task."""
        raise NotImplementedError

    def play_alone(self) -> None:
        """Called after `play`, once the round's other trials and its task graph have ended."""

    def check(self) -> Iterator[str]:
        """Yields a line for each problem. Call it after shutdown, when nothing can still run."""
        yield from self.problems
        if self.silent._receivers.first is not None:
            yield "a wait that has ended is still queued on a channel"

    def payload(self, number: int) -> Payload:
        self._payloads.append(weakref.ref(payload := Payload(number)))
        return payload

    def values_alive(self) -> int:
        return sum(payload() is not None for payload in self._payloads)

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


def without_awaiting(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one that blocks in place of awaiting, so that plain and async tasks share a body."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("the body of a plain task has awaited")
