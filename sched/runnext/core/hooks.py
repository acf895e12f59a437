"""The two ways to extend the core without slowing it: each is None when off."""

from collections.abc import Callable
from typing import Any, Protocol

from runnext.core.future import Future
from runnext.core.task import Task


class Observer(Protocol):
    """Hears of each step on the thread that takes it. Must not raise or wait."""

    def submit(self, task: Task[Any]) -> None: ...

    def edge(self, source: Future[Any], task: Task[Any]) -> None:
        """`task` will not start before `source` is done."""

    def start(self, task: Task[Any], worker: int) -> None:
        """Once per task, or once per step of an `async def` task."""

    def finish(self, task: Task[Any]) -> None:
        """Once per task, started or not, and per event of a device, before dependants hear."""

    def steal(self, thief: int, victim: int, count: int) -> None: ...


class Gate(Protocol):
    """Decides when a task whose inputs are ready may enter a run queue."""

    def admit(self, task: Task[Any], release: Callable[[Task[Any]], None]) -> bool:
        """Return True to let it in now; or False, and call `release(task)` from any thread."""
