"""A draft as work in histories. It takes more ops until someone needs it to start."""

from typing import Any

from runnext.core.external import External
from runnext.core.future import Listener
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.core.task import Task
from runnext.memory.history import Work
from runnext.tensor.deferred import OPEN, Awaited, DeferredTask, merge, only_keeps_track
from runnext.tensor.graphs.draft import Draft
from runnext.tensor.hazards import SMALL_SHARE
from runnext_devices.interrupts import pop_into

_NAME = "fused ops"


class PendingGraph(DeferredTask[Draft]):
    """Done once the device has the graph. `end` is done once the device has run it."""

    __slots__ = ("budget", "end", "producers")

    def __init__(self, scheduler: Scheduler, draft: Draft, scope: Scope | None) -> None:
        super().__init__(scheduler, draft, Draft.launch, 0.0, scope)
        self._is_plumbing = True
        self.budget = draft.device._capacity() * SMALL_SHARE
        self.producers: list[Any] = []  # for a trace: what the stream will wait for
        self.end: _End | None = _End(scheduler, _NAME)  # dropped as it starts
        self.work = Work(self, self.end, draft.device)
        self.end.follow_result(self, 0)

    def outstanding(self) -> Awaited:
        """What its ops wait for, and has not succeeded yet."""
        waiting: Awaited = {}
        if awaited := self._awaited:
            merge(waiting, [*awaited.items()])
        return waiting

    def start(self) -> None:
        """With nothing to wait for it is launched here, as every worker may be busy."""
        owned: list[Any] = []
        draft = self.draft
        try:
            with self._lock:
                if self._stage == OPEN and not self.outstanding() and not self._is_told_to_stop():
                    pop_into(owned, self._ticket)
                self._trace()
            if owned:
                self._launch_here(draft)
        except BaseException:
            if owned:
                self._launch_here(draft)
            raise
        if not owned:
            super().start()

    def _launch_here(self, draft: Draft | None) -> None:
        assert draft is not None
        self._settle_unstarted(None, draft.launch(), even_if_running=True)

    def _trace(self) -> None:
        end, draft, self.end = self.end, self.draft, None
        if end is not None and draft is not None:
            end._name = self._name = name = draft.name()
            if (tracer := self._scheduler.tracer) is not None:
                stream = f"{draft.device} compute"
                tracer.issue(stream, name, draft.result_bytes(), self.producers)(end)
        self.producers = []

    def _let_go(self) -> None:
        super()._let_go()
        self.end = None

    def _listen(self, listener: Listener) -> bool:
        return Task._listen(self, listener) if listener is self.end else super()._listen(listener)


class _End(External):
    __slots__ = ()

    def _listen(self, listener: Listener) -> bool:
        if not only_keeps_track(listener):
            for graph in self._inputs:
                assert isinstance(graph, PendingGraph)
                graph.start()
        return super()._listen(listener)
