"""Fused graphs under a schedule. The usual code records, orders and starts them.

On the host each op is an actor with one step, in which the reference back end runs it. It comes
after its issuer, the graph's earlier ops and what the graph then waited for. It does not come after
whoever starts the graph, which without race mode could happen at any time. On a simulated device,
each kernel is a step of its stream.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from copy import copy
from threading import get_ident
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from runnext.core.lowlevel import Future, Scheduler, Scope
from runnext.graph.ir import View
from runnext.memory.storage import Replica
from runnext.race.actors import Actor, user_line
from runnext.race.detector.accesses import AccessKind
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation import assumed_order
from runnext.race.simulation.probes import clock_of
from runnext.race.simulation.schedule import Simulation
from runnext.tensor.graphs.pending import PendingGraph
from runnext.tensor.graphs.recorder import GraphRecorder
from runnext.tensor.host.execution import Execution
from runnext.tensor.host.jobs import Failures, JobRunner
from runnext.tensor.impl import TensorImpl
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.lowering.templates import RecordedOp, Row, issue_info_of
from runnext_devices.cpu import HOST
from runnext_devices.device import Device


class _Issued(NamedTuple):
    """An op as it was recorded."""

    actor: Actor
    awaited: tuple[Future[Any], ...]
    assumed: int


class SteppedRecorder(GraphRecorder):
    """Keeps an open graph for each actor, not each thread, since schedules ignore threads."""

    def __init__(self, simulation: Simulation, scheduler: Scheduler) -> None:
        super().__init__(scheduler, lambda: getattr(simulation.running_actor(), "age", get_ident()))
        self._world = simulation
        self._issued: WeakKeyDictionary[OpList, list[_Issued]] = WeakKeyDictionary()

    def repeat(
        self, op: Any, tensor: TensorImpl, operands: Sequence[Any], details: Hashable = 0
    ) -> Any:
        if (result := super().repeat(op, tensor, operands, details)) is not None:
            if (graph := self.open.get((self._owner(), HOST))) is not None:
                self._note_new_ops(graph)
            self._world.pause()
        return result

    def _start_if_due(self, graph: PendingGraph, device: Device, scope: Scope | None) -> None:
        self._note_new_ops(graph)
        super()._start_if_due(graph, device, scope)

    def _execution_of(self, op_list: OpList) -> JobRunner:
        issued = self._issued[op_list] = []
        return _SteppedExecution(self._world, self._scheduler, op_list, issued)

    def _note_new_ops(self, graph: PendingGraph) -> None:
        if (op_list := graph.op_list) is not None and (
            issued := self._issued.get(op_list)
        ) is not None:
            issued += [_issue(self._world, x, graph.awaited) for x in op_list.rows[len(issued) :]]


def _issue(simulation: Simulation, row: Row, awaited: Iterable[Future[Any]]) -> _Issued:
    """Its actor has the name that it would have as a task."""
    name, site = row[0].call.op.name, user_line(sys._getframe())
    actor = simulation.new_actor(name, f"the tensor op {name!r}", f"issued at {site}")
    simulation.opening = simulation.opening or actor.identity
    return _Issued(actor, (*awaited,), simulation.detector.finished)


class _SteppedExecution(JobRunner):
    """Each op is a program of its own. No job is prepared for the whole, so no thread helps."""

    def __init__(
        self, simulation: Simulation, scheduler: Scheduler, op_list: OpList, issued: list[_Issued]
    ) -> None:
        super().__init__(scheduler)
        self._world = simulation
        self._op_list = op_list
        self._issued = issued
        # The rest is for the thread that runs it. After Ctrl-C, another goes on from here.
        self._next = 0
        self._current: Execution | None = None
        self._replicas: dict[int, Replica] = {}  # by buffer
        self._failures: Failures = {}
        self._clock = 0  # of the ops so far

    def run(self, is_nested: bool = False) -> Failures:
        op_list, issued = self._op_list.frozen or self._op_list, self._issued
        # A signal handler or a finalizer may start a graph before its last op has been noted.
        issued += [_issue(self._world, row, ()) for row in op_list.rows[len(issued) :]]
        try:
            self._run_ops(op_list, is_nested)
        finally:
            self._world.detector.acquire(self._world.running_actor(), self._clock)
        self._world.pause()  # what follows is a step of the graph's task, or of its waiter
        return self._failures

    def release(self) -> None:
        self._replicas, self._current = {}, None
        self._issued.clear()

    def _run_ops(self, op_list: OpList, is_nested: bool) -> None:
        kept = {**op_list.inputs, **op_list.live_results()}
        self._replicas.update(kept)
        last_uses = {x: number for number, row in enumerate(op_list.rows) for x in row[1]}
        for number in range(self._next, len(op_list.rows)):
            row = op_list.rows[number]
            if self._failures.keys().isdisjoint(issue_info_of(row).risks):
                with self._step_of(self._issued[number], row):
                    self._run_op(op_list, number, is_nested)
            self._next, self._current = number + 1, None
            for buffer in row[1]:
                if last_uses[buffer] == number and buffer not in kept:
                    self._replicas.pop(buffer, None)

    def _run_op(self, op_list: OpList, number: int, is_nested: bool) -> None:
        if self._is_cancelled:
            raise CancelledError
        if self._current is None:
            alone = self._op_list_of(op_list, op_list.rows[number])
            self._current = Execution(self._scheduler, alone, in_numpy=True)
        if failures := self._current.run(is_nested):
            self._failures[number] = failures[0]

    def _op_list_of(self, whole: OpList, row: Row) -> OpList:
        form, buffers, scalars, _ = row
        op_list, numbers = OpList(HOST), {}
        op_list.borrowers = whole.borrowers
        targets = buffers[-len(form.call.outputs) :]
        for buffer in dict.fromkeys(buffers):
            is_new = buffer in targets and not form.is_write
            add = op_list.add_buffer if is_new else op_list.add_input
            numbers[buffer] = add(self._replicas.setdefault(buffer, Replica()), whole.sizes[buffer])
        if form.is_write:
            op_list.written.update(numbers[x] for x in targets)
        note = copy(issue_info_of(row))
        note.risks = (0,) if note.may_fail else ()
        op_list.rows.append((form, tuple(numbers[x] for x in buffers), scalars, note))
        return op_list

    @contextmanager
    def _step_of(self, op: _Issued, row: Row) -> Iterator[None]:
        """The calling thread is the op's actor for the block."""
        simulation, detector = self._world, self._world.detector
        managed, runner = simulation.running, simulation.running_actor()
        if runner is None:
            yield
            return
        detector.end_step(runner)
        managed.actor = op.actor
        try:
            simulation.pause()
            yield
            if simulation.is_callers_turn():
                self._note_accesses(op, row)
        finally:
            op.actor.is_finished = True
            managed.actor = runner
            if simulation.is_callers_turn():
                detector.end_step(op.actor)
                self._clock |= op.actor.clock
                detector.begin_step(runner)

    def _note_accesses(self, op: _Issued, row: Row) -> None:
        simulation, actor, call = self._world, op.actor, RecordedOp.of(row).call
        ended = [future for future in op.awaited if future._done_relaxed]
        for clock in (self._clock, *[clock_of(simulation, future) for future in ended]):
            simulation.detector.acquire(actor, clock)
        assumed = op.assumed | assumed_order.clock_from(simulation, ended)
        assumed_order.follow_ops(simulation, actor, assumed)
        uses = [
            (x.layout.view(block), writes)
            for views, writes in ((call.inputs, False), (call.outputs, True))
            for x in views
            if type(x) is View and (block := self._replicas[x.buffer].buffer) is not None
        ]
        uses = [(array, writes) for array, writes in uses if is_plain_data(array)]
        for array, writes in uses:
            assumed_order.follow_declared(simulation, actor, array, writes, assumed)
        for array, writes in uses:
            simulation.detector.record(actor, array, writes, AccessKind.OBSERVED)
        assumed_order.note_op(simulation, actor)
