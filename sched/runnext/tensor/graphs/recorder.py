"""Adding an op to its thread's open graph, in its place in the order of reads and writes.

`record` is the general way. `repeat` is for an op like an earlier one: it finds the template by the
operands' layouts, so a loop pays one look-up for each op.

Joining a graph is cheap and starting one is not, so a small op should join only if more will
follow. The limit on inline ops therefore falls to `INLINE_SHARE` of the usual one while a graph is
open, or once graphs could have saved `_GRAPH_SECONDS` since a value was last read.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from threading import get_ident
from typing import Any
from weakref import ref

import numpy as np

from runnext.core.lowlevel import Scheduler, Scope, scope_for_op
from runnext.graph.ir import View
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.graphs.fast_path import find_dependencies, list_accesses
from runnext.tensor.graphs.on_device import DeviceGraph
from runnext.tensor.graphs.on_host import HostGraph, OpOutcome
from runnext.tensor.graphs.pending import Awaited, PendingGraph, merge, unfinished
from runnext.tensor.host.execution import Execution
from runnext.tensor.host.jobs import JobRunner
from runnext.tensor.impl import TensorImpl
from runnext.tensor.issue_info import issue_info_from, origin_now
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.lowering.routes import is_copied_in_order
from runnext.tensor.lowering.templates import CallTemplate, Row, issue_info_of
from runnext.tensor.runtime import backpressure
from runnext.tensor.runtime.hazards import Hazards
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice

MAX_OPS = 128
_MAX_OPEN = 64
_MAX_KNOWN = 4096
# About what it costs to record an op, and twice what it costs to start and end a graph.
_OP_SECONDS, _GRAPH_SECONDS = 3e-6, 400e-6
INLINE_SHARE = 1 / 50  # see above
# Scalars whose type says all. A Python integer is not one: it may not fit the other's dtype.
_NUMBERS = frozenset({float, bool, complex, *[np.dtype(code).type for code in "?ilfdFD"]})
_new = object.__new__


class GraphRecorder:
    """Each thread has at most one open graph on each device, which only that thread adds to."""

    def __init__(self, scheduler: Scheduler, owner: Callable[[], int] = get_ident) -> None:
        self._scheduler = scheduler
        self._owner = owner  # says whose open graphs the caller adds to
        self.open: dict[tuple[int, Device], PendingGraph] = {}  # one that is sealed may linger
        # What graphs could have saved on inline ops since a value was last read. Anyone writes it.
        self.forgone = 0.0
        self._known: dict[tuple[Any, ...], CallTemplate] = {}  # by the key that `repeat` makes

    def would_pay(self, seconds: float) -> bool:
        """Count an op that could run inline. True once so many have come that a graph would pay."""
        forgone = self.forgone + seconds - _OP_SECONDS
        self.forgone = forgone if forgone > 0 else 0.0
        return forgone > _GRAPH_SECONDS

    def record(
        self, bound: BoundOp, device: Device, results: Sequence[TensorImpl], info: Any = None
    ) -> CallTemplate | None:
        """Add an op on tensors and scalars. Returns None if it has to be issued by itself."""
        scheduler = self._scheduler
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        graph = self.open.get((self._owner(), device))
        if graph is not None and graph.scope is not scope:
            graph = None
        hazards = Hazards(scheduler, bound, device, results)
        while True:
            awaited, outside = awaited_by(hazards, graph, scheduler, scope)
            if graph is None or not _can_join(graph, hazards, outside):
                self.flush(device)
                if device is not HOST and not hazards.fit_easily():
                    return None
                awaited, outside = awaited_by(hazards, None, scheduler, scope)
                graph = self._begin(device, scope, outside)
            if (template := graph.extend(bound, hazards, awaited, info)) is not None:
                self._start_if_due(graph, device, scope)
                return template
            if graph.cancelled():  # with its group, perhaps before it had a single op
                return None
            graph = None

    def remember(self, bound: BoundOp, device: Device, template: CallTemplate) -> None:
        """Let `repeat` take later ops like this one, which has been recorded and cannot fail."""
        op, call = bound.op, template.call
        if len(call.outputs) != 1 or not op.in_numpy:
            return
        key: list[Any] = [op, device, details_of(bound)]
        for x, operand in zip(bound.operands, call.inputs + call.outputs, strict=False):
            if not isinstance(operand, View):
                key.append(_key_of_number(op, x))
            else:
                key.append(x._layout if x._layout == operand.layout else None)
        if None not in key:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[tuple(key)] = template

    def repeat(
        self, op: Any, tensor: TensorImpl, operands: Sequence[Any], details: Hashable = 0
    ) -> Any:
        """Record an op like an earlier one and return its result, or do nothing and return None.

        `tensor` is one of the operands. This is one long function because it is the hot path, and
        each further call would add a tenth to its time.
        """
        if RECORDINGS and recording_here():
            return None
        device, scheduler, cls = tensor._device, self._scheduler, type(tensor)
        graph = self.open.get((self._owner(), device))
        key = [op, device, details]
        buffers: list[Any] = []  # their numbers; for a tensor with a storage, at first the tensor
        scalars: tuple[Any, ...] = ()
        has_stored = False
        for x in operands:
            if type(x) is not cls:
                key.append(_key_of_number(op, x))
                scalars += (x,)
                continue
            key.append(x._layout)
            if x._cached_in is graph is not None:
                buffers.append(x._cached)
            else:
                buffers.append(x)
                has_stored = True
        if (template := self._known.get(tuple(key))) is None:
            return None
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        info: Any = None
        if device is HOST:
            if (info := origin_now(2)) is None:
                return None
            if template.calls_numpy:
                info = issue_info_from(info, template.seconds)
                info.context = copy_context()
        if has_stored:
            graph, awaited = self._graph_for(graph, template, tensor, buffers, scope)
        if graph is None or graph.scope is not scope:
            return None
        try:
            graph.lock.acquire()  # a `with` statement would add a quarter to the time
            if (op_list := graph.op_list) is None or not graph._cell or op_list.is_adding:
                return None
            op_list.is_adding = True
            if has_stored:
                list_accesses(graph, op_list, buffers, awaited, template.is_write)
            if template.is_write:
                result = operands[-1]
            else:
                if device is not HOST:
                    if op_list.nbytes + template.nbytes > graph.budget:
                        op_list.is_adding = False
                        return None
                    op_list.nbytes += template.nbytes
                result = _new(cls)
                result._dispatcher = tensor._dispatcher
                result._device = device
                result._layout = template.layout
                result._cached_in = graph
                result._cached = number = len(op_list.sizes)
                op_list.sizes.append(template.nbytes)
                op_list.unstored[number] = ref(result)
                buffers.append(number)
            op_list.rows.append((template, tuple(buffers), scalars, info))
            op_list.is_adding = False
            if op_list.frozen is not None and op_list.has_missed_its_last_op():
                return None
        finally:
            try:
                graph.lock.release()
            except RuntimeError:  # Ctrl-C came before it was taken
                pass
        if len(op_list.rows) >= graph.due or scheduler.closed or scope is not None:
            self._start_if_due(graph, device, scope)
        return result

    def flush(self, device: Device) -> None:
        """Start this thread's graph on that device."""
        if (graph := self.open.get((self._owner(), device))) is not None:
            was_open = graph.op_list is not None
            graph.start()
            self.open.pop((self._owner(), device), None)
            if was_open and device is HOST:
                backpressure.throttle(self._scheduler, backpressure.GRAPH_WINDOW.get())

    def flush_all(self) -> None:
        for thread, device in [*self.open]:
            if thread == self._owner():
                self.flush(device)

    def _start_if_due(self, graph: PendingGraph, device: Device, scope: Scope | None) -> None:
        """Start a graph that is full, or that nothing else would start any more."""
        op_list = graph.op_list
        if op_list is not None and len(op_list.rows) >= graph.due:
            graph.due = _length_for(op_list.rows)
        if op_list is not None and len(op_list.rows) >= graph.due:
            self.flush(device)
        elif self._scheduler.closed or (scope is not None and scope.closed):
            graph.start()  # it closed meanwhile, and may have missed this graph

    def _graph_for(
        self,
        graph: PendingGraph | None,
        template: CallTemplate,
        tensor: TensorImpl,
        operands: list[Any],
        scope: Scope | None,
    ) -> tuple[PendingGraph | None, Awaited]:
        """The graph for an op on storages, and what else it waits for.

        None if `dispatch` decides.
        """
        scheduler, device = self._scheduler, tensor._device
        if graph is not None and graph.op_list is None:
            graph = None
        found = find_dependencies(scheduler, scope, graph, device, operands, template.is_write)
        if found is None or scheduler.closed:
            return None, {}
        awaited, follows_graph = found
        if device is HOST and not awaited and not follows_graph:
            limit = tensor._dispatcher.inline_seconds
            if not template.calls_numpy and (graph is not None or self.forgone > _GRAPH_SECONDS):
                limit *= INLINE_SHARE
            if template.seconds <= limit:
                return None, {}
        may_overlap = template.is_write and device is HOST and len(operands) > 1
        if may_overlap and is_copied_in_order(
            BoundOp(template.call.op, operands[:-1], {}, operands[-1:])
        ):
            return None, {}
        return graph or self._begin(device, scope, {}), awaited

    def _execution_of(self, op_list: OpList) -> JobRunner:
        return Execution(self._scheduler, op_list)

    def _begin(self, device: Device, scope: Scope | None, outside: Awaited) -> PendingGraph:
        """Open a new graph for this thread."""
        if len(self.open) > _MAX_OPEN:  # of threads that may have ended
            for key, stale in {**self.open}.items():
                stale.start()
                self.open.pop(key, None)
        scheduler = self._scheduler
        graph: PendingGraph
        if isinstance(device, StreamDevice):
            graph = DeviceGraph(scheduler, device, scope)
        else:
            op_list = OpList(HOST)
            graph = HostGraph(scheduler, scope, op_list, self._execution_of(op_list))
        graph.outside, work = outside, graph.work
        scheduler.deferred[graph] = graph.start
        self.open[self._owner(), device] = graph
        if scope is not None and work is not None:
            scope.watch(graph)
            if work.done is not graph:
                scope.watch(work.done)
        return graph


def awaited_by(
    hazards: Hazards, graph: PendingGraph | None, scheduler: Scheduler, scope: Scope | None
) -> tuple[Awaited, Awaited]:
    """What the op waits for besides `graph`, and the outside work among and behind that.

    Outside work is anything but a graph of the same executor and group, since such a graph ends
    unless its own outside work holds it up. Other graphs are started here, so that two open ones
    never wait for each other.
    """
    awaited: Awaited = {}
    for futures, is_needed in ((hazards.needs, True), (hazards.follows, False)):
        others = [x for x in futures if graph is None or not graph.owns(x)]
        for future in others:
            for other in future._inputs if isinstance(future, OpOutcome) else (future,):
                if isinstance(other, PendingGraph):
                    other.start()
        merge(awaited, [(future, is_needed) for future in others])
    outside: Awaited = {}
    for future, is_needed in awaited.items():
        if (
            isinstance(future, PendingGraph)
            and not future._done
            and (future._scheduler, future.scope) == (scheduler, scope)
        ):
            merge(outside, [(x, y and is_needed) for x, y in future.outside.items()])
        else:
            merge(outside, [(future, is_needed)])
    return awaited, outside


def details_of(bound: BoundOp) -> Hashable:
    """What tells a call from others of its op on the same operands, for `repeat`."""
    params, outs = bound.params, len(bound.outs)
    return (outs, *params.items(), *map(type, params.values())) if params else outs


def _key_of_number(op: Any, x: Any) -> object:
    """None if it is no number, or none that `repeat` takes."""
    if (kind := type(x)) is int or (kind is float and op.types_by_value):
        return kind, x
    return kind if kind in _NUMBERS and not op.types_by_value else None


def _length_for(rows: Sequence[Row]) -> int:
    """The number of ops at which the graph is full.

    It ends where a loop's body does, so that the next graph is the same and finds its program.
    """
    least = -(-3 * MAX_OPS // 4)
    if len(rows) < least:
        return least
    if rows[0][3] is None:
        return MAX_OPS
    first = issue_info_of(rows[0]).site
    for period in range(1, MAX_OPS // 4):
        if rows[period][0] is rows[0][0] and issue_info_of(rows[period]).site.is_at(first):
            return MAX_OPS if period == 1 else -(-least // period) * period
    return MAX_OPS


def _can_join(graph: PendingGraph, hazards: Hazards, outside: Awaited) -> bool:
    if (op_list := graph.op_list) is None:
        return False
    if op_list.borrowers and (hazards.outs or op_list.written):
        exports = [x.borrowed for x in (*op_list.borrowers, *hazards.storages())]
        if len({x.shift for x in exports if x is not None and x.shift}) > 1:
            return False  # two maps may be of one file, which their addresses do not show
    own = [x for x in hazards.needs if graph.owns(x)]
    if not hazards.new and any(isinstance(x, OpOutcome) for x in own):
        return False  # a write must not happen at all if its value fails
    graph.outside = theirs = unfinished(graph.outside)
    # One that reads the graph's results waits for all that the graph does anyway.
    if theirs != outside and not (own and outside.items() <= theirs.items()):
        return False
    return graph.has_room_for(hazards)
