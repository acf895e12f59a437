"""The task that runs a thread's deferred ops on the host."""

from collections.abc import Callable
from typing import Any

from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.memory.history import Work
from runnext.tensor.deferred import OPEN, Awaited, DeferredTask
from runnext.tensor.fusion.draft import Draft
from runnext_devices.cpu import HOST
from runnext_devices.interrupts import pop_into

_COST_SECONDS = 1e-3
_FRAMES_TO_RUN = 40  # about twice what a batch takes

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


class EagerBatch(Batch):
    """One that waits for nothing, and runs on the thread that needs it, helped by the workers."""

    __slots__ = ()

    def _wait(self, timeout: float | None) -> None:
        _require_stack(_FRAMES_TO_RUN)
        owned: list[Any] = []
        try:
            with self._lock:
                if self._stage == OPEN and pop_into(owned, self._ticket):
                    self._leave()
            if owned:
                self._fn(*self._args)
                self._settle_unstarted(None, even_if_running=True)
        except BaseException as error:
            if owned:
                cut_short = RuntimeError(f"the op that makes this value was cut short by {error!r}")
                self._settle_unstarted(cut_short, even_if_running=True)
            raise
        if not owned:
            super()._wait(timeout)


def _require_stack(frames: int) -> None:
    """Raise RecursionError now. Once a batch has begun, there would be no room to settle it."""
    if frames:
        _require_stack(frames - 1)
