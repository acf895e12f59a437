"""Adding an op to its thread's open graph, in its place in the order of reads and writes."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any
from weakref import ref

from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope, scope_for_op
from runnext.graph.ir import View
from runnext.memory.layout import Layout
from runnext.memory.storage import Storage
from runnext.ops.op import Op
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.graphs.calls import Call, Number
from runnext.tensor.graphs.draft import Entry
from runnext.tensor.graphs.notes import note_for
from runnext.tensor.graphs.on_device import DeviceGraph
from runnext.tensor.graphs.on_host import HostGraph, Outcome
from runnext.tensor.graphs.pending import Awaited, PendingGraph, merge, unfinished
from runnext.tensor.impl import TensorImpl
from runnext.tensor.runtime import backpressure
from runnext.tensor.runtime.hazards import Hazards
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice

MAX_OPS = 128
_MAX_OPEN = 64
_MAX_KNOWN = 4096
_NUMBERS = {int: Number(int), float: Number(float)}
_new = tuple.__new__  # a named tuple's own constructor is Python, and takes twice as long


class Recorder:
    """Each thread has at most one open graph on each device, which only that thread adds to."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.open: dict[tuple[int, Device], PendingGraph] = {}  # one that is sealed may linger
        # By an op and its operands' forms: the result's layout and bytes, and the op's cost.
        self._known: dict[tuple[Any, ...], tuple[Layout, int, float]] = {}

    def record(
        self, bound: BoundOp, device: Device, results: Sequence[TensorImpl], note: Any = None
    ) -> bool:
        """`bound` holds tensors and scalars only. Returns False if it has to go by itself."""
        scheduler = self._scheduler
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        graph = self.open.get((get_ident(), device))
        if graph is not None and graph.scope is not scope:
            graph = None
        hazards = Hazards(scheduler, bound, device, results)
        if (graph := self._join(graph, bound, hazards, scope, note)) is None:
            return False
        if (draft := graph.draft) is not None:
            self._remember(bound, device, draft.entries[-1], results)
        self._start_if_due(graph, device, scope)
        return True

    def repeat(self, op: Op | None, tensor: TensorImpl, inputs: Sequence[Any]) -> Any:
        """The fast path, which returns the op's result or else None and has done nothing.

        It takes an op like an earlier one, on tensors that the open graph has read or made. Such an
        op has nothing new to wait for, and its reads are listed. It is one function, as each
        further call would cost a tenth of the whole.
        """
        device, scheduler = tensor._device, self._scheduler
        graph = self.open.get((get_ident(), device))
        if graph is None or (draft := graph.draft) is None:
            return None
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        work, needs_graph = graph.work, False
        key: list[Any] = [op, device]
        operands: list[Any] = []
        scalars: tuple[Any, ...] = ()
        for x in inputs:
            if type(x) is not type(tensor):
                if (kind := type(x)) is not float and kind is not int:
                    return None
                key.append(x if kind is int else kind)  # an integer may not fit the other's dtype
                operands.append(_NUMBERS[kind])
                scalars += (x,)
                continue
            storage, layout = x._storage, x._layout
            if storage.tapes or storage.claims or x._device is not device:
                return None
            replica = storage.replica_on(device)
            if replica is None or (number := draft.numbers.get(ref(replica))) is None:
                return None
            for write in [*storage.history.writes]:
                if write is work:
                    needs_graph = True
                elif not graph.awaited.get(write.launched):
                    return None
            key.append(layout)
            operands.append(_new(View, (number, layout)))
        known = self._known.get(tuple(key))
        if known is None or graph.scope is not scope or (graph.outside and not needs_graph):
            return None
        layout, nbytes, seconds = known
        note = None
        if device is HOST:
            if (note := note_for(seconds, 2)) is None:
                return None
        elif draft.nbytes + nbytes > graph.budget:
            return None
        storage = Storage(device, None, layout)
        result = type(tensor)(tensor._dispatcher, storage, device, layout)
        with graph.lock:
            if graph.draft is None or not graph._ticket or work is None:
                return None
            graph.results.append(storage.history)
            storage.history.writes[work] = None
            output = _new(View, (draft.add_buffer(storage.replicas[device], nbytes), layout))
            call = _new(Call, (op, tuple(operands), (), (output,), False, True))
            draft.entries.append(_new(Entry, (call, scalars, note)))
        if 4 * len(draft.entries) >= 3 * MAX_OPS or scheduler.closed or scope is not None:
            self._start_if_due(graph, device, scope)
        return result

    def flush(self, device: Device) -> None:
        """Set this thread's graph on that device going."""
        if (graph := self.open.get((get_ident(), device))) is not None:
            was_open = graph.draft is not None
            graph.start()
            self.open.pop((get_ident(), device), None)
            if was_open and device is HOST:
                backpressure.throttle(self._scheduler, backpressure.GRAPH_WINDOW.get())

    def flush_all(self) -> None:
        for thread, device in [*self.open]:
            if thread == get_ident():
                self.flush(device)

    def _start_if_due(self, graph: PendingGraph, device: Device, scope: Scope | None) -> None:
        if (draft := graph.draft) is not None and _is_full(draft.entries):
            self.flush(device)
        elif self._scheduler.closed or (scope is not None and scope.closed):
            graph.start()  # it closed meanwhile, and may have missed this graph

    def _remember(
        self, bound: BoundOp, device: Device, entry: Entry, results: Sequence[TensorImpl]
    ) -> None:
        """For `repeat`."""
        op, call = bound.op, entry.call
        if len(results) != 1 or call.params or not (call.is_fused and op.in_numpy):
            return
        if entry.note is not None and entry.note.may_fail:
            return
        key: list[Any] = [op, device]
        for x, operand in zip(bound.inputs, call.inputs, strict=True):
            if isinstance(operand, View):
                key.append(operand.layout)
            elif operand == _NUMBERS.get(type(x)) and not (op.types_by_value and type(x) is float):
                key.append(x if type(x) is int else float)
            else:
                return
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        layout = call.outputs[0].layout
        self._known[tuple(key)] = layout, layout.nbytes, entry.note.seconds if entry.note else 0.0

    def _join(
        self,
        graph: PendingGraph | None,
        bound: BoundOp,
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
            if graph.extend(bound, hazards, awaited, note):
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


def _is_full(entries: Sequence[Entry]) -> bool:
    """A nearly full graph ends where a loop's body does, so that the next one has its program."""
    count = len(entries)
    if count >= MAX_OPS or 4 * count < 3 * MAX_OPS or entries[0].note is None:
        return count >= MAX_OPS
    first = entries[0].note.site
    repeats = (n for n in range(1, MAX_OPS // 4) if entries[n].note.site.is_at(first))
    return (period := next(repeats, 1)) > 1 and count % period == 0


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
