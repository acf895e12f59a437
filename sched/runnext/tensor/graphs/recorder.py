"""Adding an op to its thread's open graph, in its place in the order of reads and writes."""

from collections.abc import Sequence
from functools import partial
from threading import get_ident

from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope, scope_for_op
from runnext.memory.history import Work
from runnext.tensor.deferred import MAX_OPS, Awaited, OpenTasks, merge
from runnext.tensor.graphs.draft import Draft
from runnext.tensor.graphs.pending import PendingGraph
from runnext.tensor.handle import Handle
from runnext.tensor.hazards import Hazards
from runnext.tensor.record import OpRecord
from runnext.tensor.sites import Site, user_frame
from runnext_devices.streams.device import StreamDevice


class Recorder:
    """A graph succeeds or fails as a whole. So an op joins one only if it waits for the same work
    as the ops that are there, and none of them can fail on its values or for its size.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._open: OpenTasks[PendingGraph] = OpenTasks()

    def record(self, record: OpRecord, device: StreamDevice, results: Sequence[Handle]) -> bool:
        """`record` holds tensors and scalars only. Returns False if it has to go by itself."""
        scheduler = self._scheduler
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        graph = self._open.by_thread.get(get_ident())
        if not (
            results
            and graph is not None
            and graph.scope is scope
            and graph.device is device
            and graph.append(record, results)
        ):
            graph = self._join(graph, record, device, results, scope)
            if graph is None:
                return False
        if (draft := graph.draft) is not None and len(draft.calls) >= MAX_OPS:
            self.flush()
        else:
            graph.start_if_closed()
        return True

    def flush(self) -> None:
        """Set this thread's graph going."""
        if (graph := self._open.by_thread.get(get_ident())) is not None:
            graph.start()
            self._open.by_thread.pop(get_ident(), None)

    def _join(
        self,
        graph: PendingGraph | None,
        record: OpRecord,
        device: StreamDevice,
        results: Sequence[Handle],
        scope: Scope | None,
    ) -> PendingGraph | None:
        """Add it to the open graph, or else to a new one. Returns which."""
        scheduler = self._scheduler
        hazards = Hazards(scheduler, record, device, results)
        while True:
            awaited = _awaited(hazards, graph)
            if graph is None or not _can_join(graph, hazards, awaited, scope):
                self.flush()
                if not hazards.fit_easily():
                    return None
                graph = self._begin(device, scope)
                awaited = _awaited(hazards, graph)
            if scheduler.tracer is not None:
                graph.producers += [x for x in hazards.producers() if x is not graph.end]
            if graph.extend(awaited, partial(_add, record, hazards, results)):
                return graph
            if graph.cancelled():  # with its group, perhaps before it had a single op
                return None
            graph = None

    def _begin(self, device: StreamDevice, scope: Scope | None) -> PendingGraph:
        graph = PendingGraph(self._scheduler, Draft(device, Site(user_frame(2)).place), scope)
        end = graph.end
        self._open.add(graph)
        if scope is not None and end is not None:
            scope.watch(end)
        return graph


def _awaited(hazards: Hazards, graph: PendingGraph | None) -> Awaited:
    """Other graphs are started here, so that two open ones never wait for each other."""
    awaited: Awaited = {}
    for futures, is_needed in ((hazards.needs, True), (hazards.follows, False)):
        for future in futures:
            if future is not graph:
                if isinstance(future, PendingGraph) and not future._done:
                    future.start()
                merge(awaited, [(future, is_needed)])
    return awaited


def _can_join(graph: PendingGraph, hazards: Hazards, awaited: Awaited, scope: Scope | None) -> bool:
    draft = graph.draft
    if draft is None or graph.device is not hazards.device or graph.scope is not scope:
        return False
    outstanding = graph.outstanding()
    # One that reads the graph's results waits for all that the graph does anyway.
    if outstanding != awaited and not (
        graph in hazards.needs and awaited.items() <= outstanding.items()
    ):
        return False
    if draft.nbytes + hazards.nbytes() <= graph.budget:
        return True
    draft.recount()
    return hazards.fit_easily(draft.nbytes)


def _add(
    record: OpRecord, hazards: Hazards, results: Sequence[Handle], draft: Draft, work: Work
) -> None:
    """The call comes last, so that after Ctrl-C an op either runs in its turn or not at all."""
    hazards.enter(work)
    draft.add(record, hazards.replicas, hazards.layouts, results)
