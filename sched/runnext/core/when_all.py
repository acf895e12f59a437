"""A future that stands for several others."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runnext.core.costs import Cost
from runnext.core.future import DONE, EMPTY, Future
from runnext.core.run_queue import ClaimCell
from runnext.core.task import Task
from runnext_devices.sync.interrupts import pop_into

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_FREE = Cost(0.0, may_use_blas=False)


class WhenAll(Task[None]):
    """Done when `needs` and `follows` all are, with the first failure among `needs`.

    Nothing can cancel it, and it keeps no result alive. It is a task so that the search for
    deadlock sees it, and so that a chain of joins can end through the queue and not by recursion.
    """

    __slots__ = ("_last_step",)

    def __init__(
        self,
        scheduler: "Scheduler",
        name: str,
        needs: Sequence[Future[Any]],
        follows: Sequence[Future[Any]] = (),
    ) -> None:
        super().__init__(scheduler, _nothing, (), None, _FREE)
        self._name = name
        self._context = None
        self._last_step, self._cell = self._cell, EMPTY
        self._depend_on((*needs, *follows), len(needs))
        if (observer := scheduler.observer) is not None:
            observer.submit(self)
        self._on_done(DONE)

    def _on_done(self, source: Future[Any] | None) -> None:
        for other in self._unchecked:
            if not other._done_relaxed and other._listen(self):
                return
        self._finish(source)

    def _ready_cell(self) -> ClaimCell | None:
        return self._last_step if self._is_ready else None

    def _become_ready(self) -> None:
        self._finish(self)

    def _finish(self, last: Future[Any] | None) -> None:
        # On the spot only if nobody listens yet, or on a worker, which Ctrl-C cannot reach.
        scheduler = self._scheduler
        if last is DONE or (scheduler.is_between_tasks() and not isinstance(last, WhenAll)):
            if pop_into([], self._last_step):
                self._take_inputs()
                self._done = True
                if (observer := scheduler.observer) is not None:
                    observer.finish(self)
                self._announce()
        else:
            self._is_ready = True
            scheduler.enqueue(self._last_step, _FREE)
            if (demand := self._demand) is not None:
                demand.add(self)


def _nothing() -> None:
    pass
