"""A task that collects a thread's ops, and takes more until someone needs it to end."""

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, Generic, TypeAlias, TypeVar

from runnext.core.costs import Cost
from runnext.core.future import DONE, Future, Listener
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.memory.history import Listing, Work
from runnext.tensor.pacing import HostOp
from runnext.tensor.starting import next_rank

D = TypeVar("D")

# What is waited for, and whether its failure is shared.
Awaited: TypeAlias = dict[Future[Any], bool]

MAX_OPS = 128
OPEN, _SEALED, _STARTED = range(3)
_MAX_OPEN = 64


class DeferredTask(HostOp, Generic[D]):
    """Histories list it like any other work, and whoever listens to it or waits starts it."""

    __slots__ = ("_awaited", "_lock", "_stage", "draft", "scope", "work")

    def __init__(
        self,
        scheduler: Scheduler,
        draft: D,
        run: Callable[[D], object],
        seconds: float,
        scope: Scope | None,
    ) -> None:
        super().__init__(scheduler, run, (draft,), None, Cost(seconds, may_use_blas=False))
        self._rank = next_rank()
        self._name = "fused ops"
        self.scope = self._scope = scope
        self._lock = scheduler.platform.reentrant_lock()
        # Guarded by the lock. The first two are dropped as it is sealed.
        self.draft: D | None = draft
        self.work: Work | None = None  # a subclass says what histories list
        self._awaited: Awaited = {}
        self._stage = OPEN

    def extend(self, awaited: Awaited, add: Callable[[D, Work], None]) -> bool:
        """Call `add`, unless it is too late."""
        with self._lock:
            draft, work = self.draft, self.work
            if draft is None or work is None or not self._ticket:
                return False
            if awaited:
                merge(self._awaited, awaited.items())
            add(draft, work)
        return True

    def start(self) -> None:
        """Any thread may call it, and may repeat it after Ctrl-C."""
        if self._stage == _STARTED:
            return
        with self._lock:
            if self._stage == _STARTED or not self._ticket:
                pass
            elif self._stage == OPEN:
                self._seal()
                self._scheduler.submit(self, True)
            else:
                self._scheduler.blocked[self] = None
                self._on_done_again(DONE)
            self._leave()

    def start_if_closed(self) -> None:
        """Its executor or its group may have closed meanwhile, and missed it."""
        if self._scheduler.closed or (self.scope is not None and self.scope.closed):
            self.start()

    def _seal(self) -> None:
        self.draft = self.work = None
        needs = [future for future, is_needed in self._awaited.items() if is_needed]
        follows = [future for future, is_needed in self._awaited.items() if not is_needed]
        self._depend_on((*needs, *follows), len(needs))
        self._stage, self._awaited = _SEALED, {}

    def _leave(self) -> None:
        self.draft = self.work = None
        self._scheduler.deferred.pop(self, None)
        self._stage = _STARTED

    def _let_go(self) -> None:
        super()._let_go()
        self._awaited = {}
        self._leave()

    def _listen(self, listener: Listener) -> bool:
        if not only_keeps_track(listener):
            self.start()
        return super()._listen(listener)

    def _wait(self, timeout: float | None) -> None:
        self.start()
        try:
            super()._wait(timeout)
        finally:
            del self  # if it ran inline and failed, its traceback reaches this frame


T = TypeVar("T", bound=DeferredTask[Any])


class OpenTasks(Generic[T]):
    """Each thread has at most one, which only that thread adds ops to."""

    def __init__(self) -> None:
        self.by_thread: dict[int, T] = {}  # one that has been sealed may linger

    def add(self, task: T) -> None:
        if len(self.by_thread) > _MAX_OPEN:  # of threads that may have ended
            for thread, stale in {**self.by_thread}.items():
                stale.start()
                self.by_thread.pop(thread, None)
        task._scheduler.deferred[task] = task.start
        self.by_thread[get_ident()] = task
        if task.scope is not None:
            task.scope.watch(task)


def only_keeps_track(listener: Listener) -> bool:
    return isinstance(listener, (Listing, Scope))


def merge(awaited: Awaited, more: Iterable[tuple[Future[Any], bool]]) -> None:
    """Add those that have not succeeded yet."""
    for future, is_needed in more:
        if not future._done or (is_needed and future._exception is not None):
            awaited[future] = is_needed or awaited.get(future, False)
