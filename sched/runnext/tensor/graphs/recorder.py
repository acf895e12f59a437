"""Adding an op to its thread's open graph, in its place in the order of reads and writes."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope, scope_for_op
from runnext.tensor import pacing
from runnext.tensor.graphs.on_device import DeviceGraph
from runnext.tensor.graphs.on_host import HostGraph, Outcome
from runnext.tensor.graphs.pending import Awaited, PendingGraph, merge, unfinished
from runnext.tensor.handle import Handle
from runnext.tensor.hazards import Hazards
from runnext.tensor.record import OpRecord
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice

MAX_OPS = 128
_MAX_OPEN = 64


class Recorder:
    """Each thread has at most one open graph on each device, which only that thread adds to."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.open: dict[tuple[int, Device], PendingGraph] = {}  # one that is sealed may linger

    def record(
        self, record: OpRecord, device: Device, results: Sequence[Handle], note: Any = None
    ) -> bool:
        """`record` holds tensors and scalars only. Returns False if it has to go by itself."""
        scheduler = self._scheduler
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        graph = self.open.get((get_ident(), device))
        if graph is not None and graph.scope is not scope:
            graph = None
        is_plain = results and (note is None or not note.may_fail)
        if not (is_plain and graph is not None and graph.append(record, results, note)):
            hazards = Hazards(scheduler, record, device, results)
            if (graph := self._join(graph, record, hazards, scope, note)) is None:
                return False
        if (draft := graph.draft) is not None and len(draft.entries) >= MAX_OPS:
            self.flush(device)
        elif scheduler.closed or (scope is not None and scope.closed):
            graph.start()  # it closed meanwhile, and may have missed this graph
        return True

    def flush(self, device: Device) -> None:
        """Set this thread's graph on that device going."""
        if (graph := self.open.get((get_ident(), device))) is not None:
            was_open = graph.draft is not None
            graph.start()
            self.open.pop((get_ident(), device), None)
            if was_open and device is HOST:
                pacing.keep_pace(self._scheduler, pacing.GRAPH_WINDOW.get())

    def flush_all(self) -> None:
        for thread, device in [*self.open]:
            if thread == get_ident():
                self.flush(device)

    def _join(
        self,
        graph: PendingGraph | None,
        record: OpRecord,
        hazards: Hazards,
        scope: Scope | None,
        note: Any,
    ) -> PendingGraph | None:
        """Add it to the open graph, or else to a new one. Returns which."""
        device = hazards.device
        while True:
            awaited, outside = self._awaited(hazards, graph, scope)
            if graph is None or not _can_join(graph, hazards, outside):
                self.flush(device)
                if device is not HOST and not hazards.fit_easily():
                    return None
                awaited, outside = self._awaited(hazards, None, scope)
                graph = self._begin(device, scope, outside)
            if graph.extend(record, hazards, awaited, note):
                return graph
            if graph.cancelled():  # with its group, perhaps before it had a single op
                return None
            graph = None

    def _awaited(
        self, hazards: Hazards, graph: PendingGraph | None, scope: Scope | None
    ) -> tuple[Awaited, Awaited]:
        """What the op waits for besides `graph`, and the outside work that this comes down to.

        Other graphs end unless their own outside work holds them up. They are started here, so
        that two open ones never wait for each other.
        """
        awaited: Awaited = {}
        for futures, is_needed in ((hazards.needs, True), (hazards.follows, False)):
            others = [x for x in futures if graph is None or not graph.owns(x)]
            for future in others:
                for other in future._inputs if isinstance(future, Outcome) else (future,):
                    if isinstance(other, PendingGraph):
                        other.start()
            merge(awaited, [(future, is_needed) for future in others])
        outside: Awaited = {}
        for future, is_needed in awaited.items():
            if (
                isinstance(future, PendingGraph)
                and not future._done
                and (future._scheduler, future.scope) == (self._scheduler, scope)
            ):
                merge(outside, [(x, y and is_needed) for x, y in future.outside.items()])
            else:
                merge(outside, [(future, is_needed)])
        return awaited, outside

    def _begin(self, device: Device, scope: Scope | None, outside: Awaited) -> PendingGraph:
        if len(self.open) > _MAX_OPEN:  # of threads that may have ended
            for key, stale in {**self.open}.items():
                stale.start()
                self.open.pop(key, None)
        scheduler = self._scheduler
        graph: PendingGraph
        if isinstance(device, StreamDevice):
            graph = DeviceGraph(scheduler, device, scope)
        else:
            graph = HostGraph(scheduler, scope)
        graph.outside, work = outside, graph.work
        scheduler.deferred[graph] = graph.start
        self.open[get_ident(), device] = graph
        if scope is not None and work is not None:
            scope.watch(graph)
            if work.done is not graph:
                scope.watch(work.done)
        return graph


def _can_join(graph: PendingGraph, hazards: Hazards, outside: Awaited) -> bool:
    if graph.draft is None:
        return False
    own = [x for x in hazards.needs if graph.owns(x)]
    if not hazards.new and any(isinstance(x, Outcome) for x in own):
        return False  # a write must not happen at all if its value fails
    graph.outside = theirs = unfinished(graph.outside)
    # One that reads the graph's results waits for all that the graph does anyway.
    if theirs != outside and not (own and outside.items() <= theirs.items()):
        return False
    return graph.has_room_for(hazards)
