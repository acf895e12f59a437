"""A device's event as a future, so that tasks can depend on it and shutdown waits for it."""

from typing import Any

from runnext.core.future import EMPTY, Future
from runnext.core.scheduler import Scheduler
from runnext.core.task import Task
from runnext_devices.sync.event import Event


class EventFuture(Task[None]):
    """Never queued and never cancelled. It is a task so that the search for deadlock sees it."""

    __slots__ = ("_event", "_index")

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self._cell = self._listeners = EMPTY
        self._result = self._exception = self._fn = self._scope = None
        self._done = self._is_ready = False
        self._scheduler = scheduler
        self._name = name
        self._inputs = ()

    def follow(self, event: Event) -> None:
        self._event = event
        try:
            self._scheduler.blocked[self] = None
            event._register(event._wakers, self._finish)
        except BaseException:  # Ctrl-C must not leave shutdown something to wait for in vain
            self._scheduler.unblock(self)
            raise

    def follow_result(self, launcher: Future[Any], index: int) -> None:
        """Follow one of the events that `launcher` returns, or share its failure."""
        self._inputs, self._index = (launcher,), index
        if not launcher._listen(self):
            self._on_done(launcher)

    def _on_done(self, source: Future[Any] | None) -> None:
        assert source is not None
        self._inputs = ()
        if source._exception is None:
            self.follow(source._result[self._index])
        else:
            self._result, self._exception, self._done = source._result, source._exception, True
            self._announce()

    def _on_done_again(self, source: Future[Any]) -> None:
        self._on_done(source)

    def _finish(self) -> None:
        self._record(None, self._event._error())
        if (observer := self._scheduler.observer) is not None:
            observer.finish(self)
        self._announce()  # first, so that its dependants are queued before shutdown looks again
        self._scheduler.unblock(self)
