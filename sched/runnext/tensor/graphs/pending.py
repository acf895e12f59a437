"""A draft as work in histories. It takes more ops until someone needs it to start."""

from collections.abc import Sequence
from typing import Any

from runnext.core.external import External
from runnext.core.future import Listener
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.core.task import Task
from runnext.memory.history import History, Listing, Work
from runnext.tensor.deferred import OPEN, Awaited, DeferredTask, merge, only_keeps_track
from runnext.tensor.graphs.draft import Draft
from runnext.tensor.handle import Handle
from runnext.tensor.hazards import SMALL_SHARE
from runnext.tensor.record import OpRecord
from runnext_devices.interrupts import pop_into

_NAME = "fused ops"


class PendingGraph(DeferredTask[Draft]):
    """Done once the device has the graph. `end` is done once the device has run it."""

    __slots__ = ("_results", "budget", "device", "end", "producers")

    def __init__(self, scheduler: Scheduler, draft: Draft, scope: Scope | None) -> None:
        super().__init__(scheduler, draft, Draft.launch, 0.0, scope)
        self._is_plumbing = True
        self.device = draft.device
        self.budget = draft.device._capacity() * SMALL_SHARE
        self.producers: list[Any] = []  # for a trace: what the stream will wait for
        self.end: _End | None = _End(scheduler, _NAME)  # dropped as it starts
        self.work = Work(self, self.end, draft.device)
        self.end.follow_result(self, 0)
        self._results: list[History] = []  # of the ops that `append` took
        self.end._listen(Listing(self.work, [], self._results))

    def append(self, record: OpRecord, results: Sequence[Handle]) -> bool:
        """The short way in, for an op that only reads what the graph has read or made already.

        Such an op has nothing new to wait for, and its reads are listed.
        """
        with self._lock:
            draft, work, views = self.draft, self.work, []
            if draft is None or work is None or self._awaited or not self._ticket:
                return False
            for x in record.inputs:
                if isinstance(x, Handle):
                    writes = x._storage.history.writes
                    view = draft.view_of(x)
                    if view is None or (writes and (len(writes) > 1 or work not in writes)):
                        return False
                    views.append(view)
            if draft.nbytes + results[0]._storage.nbytes() > self.budget:
                return False
            for result in results:
                self._results.append(history := result._storage.history)
                history.writes[work] = None
            draft.add_call(record, views, results)
        return True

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
        self.end, self._results = None, []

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
