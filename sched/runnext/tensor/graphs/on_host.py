"""A graph on the CPU. A worker runs it, or else the thread that waits for it.

A call to NumPy that may fail on its values has a future of its own, an `OpOutcome`, which the ops
that use its result share. So its failure leaves the rest of the graph alone.
"""

from typing import Any

from runnext.core.lowlevel import Cost, Future, Scheduler, Scope
from runnext.memory.history import Work
from runnext.memory.storage import Storage
from runnext.tensor.graphs.pending import NAME, Awaited, Follower, PendingGraph
from runnext.tensor.host.jobs import JobRunner
from runnext.tensor.issue_info import IssueInfo
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.runtime.hazards import Hazards
from runnext_devices.cpu import HOST
from runnext_devices.sync.awaiting import in_event_loop
from runnext_devices.sync.interrupts import pop_into

_COST_SECONDS = 1e-3
_FRAMES_TO_RUN = 60  # about twice what planning and running a graph take

# Each keeps its scheduler alive, which starts it at exit: its writes may be to a mapped file.
_unstarted_writers: set["HostGraph"] = set()


class HostGraph(PendingGraph):
    """Its result holds the failures of single ops, by their numbers."""

    __slots__ = ("_execution", "_outcomes")

    def __init__(
        self, scheduler: Scheduler, scope: Scope | None, op_list: OpList, execution: JobRunner
    ) -> None:
        self._execution: JobRunner | None = execution  # dropped as it ends
        cost = Cost(_COST_SECONDS, may_use_blas=False)
        super().__init__(scheduler, op_list, execution.run, cost, scope)
        self._outcomes: dict[frozenset[int], Work] = {}  # guarded by the lock
        self.list_as(Work(self, self, HOST))

    def cancel(self) -> bool:
        if self._is_told_to_stop():
            self._stop_early()
        return super().cancel()

    def _stop_early(self) -> None:
        if (execution := self._execution) is not None:
            execution.cancel()

    def list_write(self, storage: Storage, earlier: Awaited) -> None:
        if storage.borrowed is not None:
            _unstarted_writers.add(self)
        super().list_write(storage, earlier)

    def _work_for(self, hazards: Hazards, info: IssueInfo) -> Work | None:
        """An op that may fail, and what is made from it, are listed apart from the graph."""
        if (op_list := self.op_list) is None:
            return None
        if any(x._storage.borrowed is not None for x in hazards.outs):
            _unstarted_writers.add(self)
        risks = frozenset([len(op_list.rows)] if info.may_fail else ()).union(
            *[x.risks for x in hazards.needs if isinstance(x, OpOutcome) and self.owns(x)]
        )
        if not risks:
            return super()._work_for(hazards, info)
        info.risks = risks
        return self.work_at_risk(risks)

    def work_at_risk(self, risks: frozenset[int]) -> Work:
        """The work that ends with this graph, and fails if one of the ops numbered `risks` does."""
        if (work := self._outcomes.get(risks)) is None:
            outcome = OpOutcome(self._scheduler, NAME)
            outcome.risks = risks
            outcome.follow_result(self, 0)
            if self.scope is not None:
                self.scope.watch(outcome)
            self._outcomes[risks] = work = Work(outcome, outcome, HOST)
        return work

    def _leave(self) -> None:
        _unstarted_writers.discard(self)
        self._outcomes = {}
        super()._leave()

    def _let_go(self) -> None:
        self._execution = None
        super()._let_go()

    def _announce(self) -> None:
        # A worker does not call `_let_go`, and a recorder may keep this.
        if (execution := self._execution) is not None:
            execution.release()
        self._execution = None
        super()._announce()

    def _record(self, result: Any, error: BaseException | None) -> None:
        """After Ctrl-C, it may be cancelled while workers are still in its tiles."""
        if error is not None and self._execution is not None:
            self._execution.stop()
        super()._record(result, error)

    def _wait(self, timeout: float | None) -> None:
        try:
            if timeout is None and not in_event_loop() and _has_stack(_FRAMES_TO_RUN):
                _take_part(self)
            if not self._done:
                super()._wait(timeout)
        finally:
            del self  # if it ran here and failed, its traceback reaches this frame

    def _run_here(self) -> None:
        """If its inputs have succeeded: run it, or else help the thread that does."""
        owned: list[Any] = []
        execution, scheduler, tracer = self._execution, self._scheduler, self._scheduler.tracer
        if execution is None or not execution.suits_this_thread():
            return
        try:
            with self.lock:
                self._store_results()
                if self._is_ready_to_seal() or self._is_queued():
                    pop_into(owned, self._cell)
                if owned:
                    scheduler.block(self)
                    self._leave()
            if not owned:
                if tracer is None:
                    execution.help()
                elif self.running():
                    tracer.wait((self,), execution.help)
                return
            if tracer is not None:
                tracer.adopt(self)
            try:
                result: object = execution.run()
            except Exception as error:
                self._raised(error)
                result = self._result
            self._settle_unstarted(None, result, even_if_running=True)
        except BaseException:
            if owned and not self._done:  # a worker finishes it
                if tracer is not None:
                    tracer.park(self, ())
                self._leave()
                self._exception = None
                self._unclaim()
                self._become_ready()
                scheduler.repeat_wake_ups()
            raise

    def _is_queued(self) -> bool:
        """Whether it has been submitted, and all its inputs have succeeded."""
        return (
            self.op_list is None
            and all(x._done and x._exception is None for x in self._inputs)
            and not self._is_told_to_stop()
        )

    def _earlier(self) -> "HostGraph | None":
        """An unfinished graph that it waits for."""
        for future in (*self._inputs, *self.awaited):
            for graph in future._inputs if isinstance(future, OpOutcome) else (future,):
                if isinstance(graph, HostGraph) and not graph._done:
                    return graph
        return None


def _take_part(last: HostGraph) -> None:
    """Run `last` and the graphs before it on this thread, until one is held up by other work."""
    graphs = [last]
    while graphs:
        graph = graphs[-1]
        if (earlier := graph._earlier()) is not None:
            graphs.append(earlier)
            continue
        graph._run_here()
        if not graph._done:
            if not graph.running() or graph is last:
                return
            PendingGraph._wait(graph, None)
        graphs.pop()


def _has_stack(frames: int) -> bool:
    """Whether that many more frames fit. A `RecursionError` must not become a graph's failure."""
    try:
        return not frames or _has_stack(frames - 1)
    except RecursionError:
        return False


class OpOutcome(Follower):
    """The future of some of a graph's ops. It fails if one of those numbered `risks` does."""

    __slots__ = ("risks",)

    risks: frozenset[int]

    def _on_done(self, source: Future[Any] | None) -> None:
        assert source is not None
        if source._exception is not None:
            self._result, self._exception = source._result, source._exception
        elif failed := self.risks.intersection(source._result):
            self._result, self._exception = source._result[min(failed)]
        self._inputs, self._done = (), True
        self._announce()

    def _wait(self, timeout: float | None) -> None:
        for graph in self._inputs if timeout is None else ():
            graph._wait(None)
        super()._wait(timeout)
