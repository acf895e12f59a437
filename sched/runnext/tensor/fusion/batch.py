"""The task that runs a thread's deferred ops. It takes more until someone needs it to end."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from runnext.core.costs import Cost
from runnext.core.future import DONE, Future, Listener
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.memory.history import Listing, Work
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.pacing import HostOp
from runnext.tensor.starting import next_rank
from runnext_devices.cpu import HOST
from runnext_devices.interrupts import pop_into

# What is waited for, and whether its failure is shared.
Awaited: TypeAlias = dict[Future[Any], bool]

_COST_SECONDS = 1e-3
_FRAMES_TO_RUN = 40  # about twice what a batch takes
_OPEN, _SEALED, _STARTED = range(3)

# Each keeps its scheduler alive, which starts it at exit: its writes may be to a mapped file.
_unstarted_writers: set["Batch"] = set()


class Batch(HostOp):
    """Histories list it like any other work, and whoever listens to it or waits starts it."""

    __slots__ = ("_awaited", "_lock", "_stage", "draft", "outsiders", "scope", "work")

    def __init__(
        self,
        scheduler: Scheduler,
        run: Callable[[Draft], None],
        scope: Scope | None = None,
        outsiders: Awaited | None = None,
    ) -> None:
        draft = Draft()
        super().__init__(scheduler, run, (draft,), None, Cost(_COST_SECONDS, may_use_blas=False))
        self._rank = next_rank()
        self._name = "fused ops"
        self.scope = self._scope = scope
        # What every one of its ops waits for, directly or not, other than batches.
        self.outsiders = outsiders or {}
        self._lock = scheduler.platform.reentrant_lock()
        # Guarded by the lock. The first two are dropped as it is sealed.
        self.draft: Draft | None = draft
        self.work: Work | None = Work(self, self, HOST)
        self._awaited: Awaited = {}
        self._stage = _OPEN

    def extend(self, awaited: Awaited, add: Callable[[Draft, Work], None]) -> bool:
        """Call `add`, unless it is too late."""
        with self._lock:
            draft, work = self.draft, self.work
            if draft is None or work is None or not self._ticket:
                return False
            merge(self._awaited, awaited.items())
            add(draft, work)
        return True

    def must_run_by_exit(self) -> None:
        _unstarted_writers.add(self)

    def start(self) -> None:
        """Any thread may call it, and may repeat it after Ctrl-C."""
        if self._stage == _STARTED:
            return
        with self._lock:
            if self._stage == _STARTED or not self._ticket:
                pass
            elif self._stage == _OPEN:
                self._seal()
                self._scheduler.submit(self, True)
            else:
                self._scheduler.blocked[self] = None
                self._on_done_again(DONE)
            self._leave()

    def _seal(self) -> None:
        self.draft = self.work = None
        needs = [future for future, is_needed in self._awaited.items() if is_needed]
        follows = [future for future, is_needed in self._awaited.items() if not is_needed]
        self._depend_on((*needs, *follows), len(needs))
        self._stage, self._awaited = _SEALED, {}

    def _leave(self) -> None:
        self.draft = self.work = None
        self._scheduler.deferred.pop(self, None)
        _unstarted_writers.discard(self)
        self._stage = _STARTED

    def _let_go(self) -> None:
        super()._let_go()
        self._awaited = {}
        self._leave()

    def _listen(self, listener: Listener) -> bool:
        if not isinstance(listener, Listing | Scope):  # which only keep track of it
            self.start()
        return super()._listen(listener)

    def _wait(self, timeout: float | None) -> None:
        self.start()
        try:
            super()._wait(timeout)
        finally:
            del self  # if it ran inline and failed, its traceback reaches this frame


class EagerBatch(Batch):
    """One that waits for nothing, and runs on the thread that needs it, helped by the workers."""

    __slots__ = ()

    def _wait(self, timeout: float | None) -> None:
        _require_stack(_FRAMES_TO_RUN)
        owned: list[Any] = []
        try:
            with self._lock:
                if self._stage == _OPEN and pop_into(owned, self._ticket):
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


def merge(awaited: Awaited, more: Iterable[tuple[Future[Any], bool]]) -> None:
    """Add those that have not succeeded yet."""
    for future, is_needed in more:
        if not future._done or (is_needed and future._exception is not None):
            awaited[future] = is_needed or awaited.get(future, False)
