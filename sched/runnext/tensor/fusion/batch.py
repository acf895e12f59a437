"""The task that runs a thread's deferred ops on the host."""

from collections.abc import Callable

from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.memory.history import Work
from runnext.tensor.deferred import OPEN, Awaited, DeferredTask
from runnext.tensor.fusion.draft import Draft
from runnext_devices.cpu import HOST

_COST_SECONDS = 1e-3

# Each keeps its scheduler alive, which starts it at exit: its writes may be to a mapped file.
_unstarted_writers: set["Batch"] = set()


class Batch(DeferredTask[Draft]):
    __slots__ = ("outsiders",)

    def __init__(
        self,
        scheduler: Scheduler,
        run: Callable[[Draft], None],
        scope: Scope | None = None,
        outsiders: Awaited | None = None,
    ) -> None:
        super().__init__(scheduler, Draft(), run, _COST_SECONDS, scope)
        self.work = Work(self, self, HOST)
        # What every one of its ops waits for, directly or not, other than batches.
        self.outsiders = outsiders or {}

    def must_run_by_exit(self) -> None:
        with self._lock:
            if self._stage == OPEN:
                _unstarted_writers.add(self)

    def _leave(self) -> None:
        _unstarted_writers.discard(self)
        super()._leave()
