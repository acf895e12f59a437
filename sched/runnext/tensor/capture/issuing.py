"""Giving a replay its place in the order of reads and writes.

A short replay whose inputs are ready runs on the calling thread. Any other is one task.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext import ops
from runnext.core.lowlevel import Failure, Scope, scope_for_op
from runnext.memory.storage import Replica, Storage
from runnext.tensor import access
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.capture.plan import ReplayPlan
from runnext.tensor.capture.replay import Replay
from runnext.tensor.capture.replay_errors import ANY, poison
from runnext.tensor.capture.serial import SerialReplay
from runnext.tensor.capture.steps import Recorded
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.graphs.on_host import HostGraph
from runnext.tensor.graphs.recorder import awaited_by
from runnext.tensor.issue_info import current_errstate, may_raise
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.readiness import waits_only_for_ops
from runnext.tensor.runtime import backpressure
from runnext.tensor.runtime.hazards import Hazards
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.sync.awaiting import in_event_loop

# A shorter replay whose inputs are ready runs on its caller: a task would add a tenth or more.
INLINE_SECONDS = 1e-3


class Issuer:
    """Issues the replays of one plan."""

    def __init__(self, dispatcher: Dispatcher, recorded: Recorded, plan: ReplayPlan) -> None:
        self._dispatcher, self._scheduler, self._plan = dispatcher, dispatcher.scheduler, plan
        self._arguments, self._written = len(recorded.parameters), plan.written
        # Replays that write take turns to be issued, or one could lose another's update.
        self._lock = self._scheduler.platform.reentrant_lock()
        self._serial = SerialReplay(dispatcher, recorded, plan) if plan.is_serial else None

    def run_at_once(self, arrays: Sequence[Any]) -> list[Tensor] | None:
        """Run a serial plan on the caller's own arguments. Returns None if that cannot be done."""
        scheduler = self._scheduler
        if self._serial is None or not self._may_run_here(
            scope_for_op(scheduler) if scheduler.scopes else None
        ):
            return None
        for x in arrays:  # outside the lock, as a task that writes one may replay too
            if type(x) is np.ndarray:
                self._dispatcher.synchronize(x, to_write=False)
        if not self._written:
            return self._serial.run(arrays)
        with self._lock:
            return self._serial.run(arrays)

    def issue(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Issue a replay on the plan's inputs, and return its outputs.

        Returns None, with nothing done, if the ops have to go one by one.
        """
        plan, scheduler = self._plan, self._scheduler
        errstate, modes = current_errstate()
        modes |= plan.modes
        if not plan.can_run_under(modes):
            return None
        written = [tensors[at] for at in self._written]
        # A failed tensor hides what was written to it, but an array over its memory would not.
        is_visible = any(x._storage.borrowed or x._storage.exports for x in written)
        if is_visible and (plan.may_fail or may_raise(modes)):
            return None
        scope = scope_for_op(scheduler) if scheduler.scopes else None
        storages = [Storage(HOST, None, layout) for layout in plan.layouts]
        outputs = [Tensor(self._dispatcher, storages[at], HOST, x) for at, x in plan.outputs]
        if self._may_run_here(scope):
            if not written:
                has_run = self._run_here(tensors, storages, errstate)
            else:
                with self._lock:
                    has_run = self._run_here(tensors, storages, errstate)
            if has_run:
                return outputs
        is_exposed = any(x._storage.is_exposed() for x in tensors)
        if scheduler.closed or (
            is_exposed and (in_event_loop() or not waits_only_for_ops(tensors, written))
        ):
            return None
        self._dispatcher.start_deferred()
        with self._lock:
            graph = self._launch(tensors, storages, scope, is_visible)
        if graph is None:
            return None
        if is_exposed:  # plain memory can change behind our back
            graph._wait(None)
        backpressure.throttle(scheduler, backpressure.GRAPH_WINDOW.get())
        return outputs

    def _may_run_here(self, scope: Scope | None) -> bool:
        plan, scheduler, usual = self._plan, self._scheduler, self._dispatcher.inline_seconds
        if scheduler.tracer is not None or usual < 0 or (scope is not None and scope.cancelled):
            return False
        is_short = plan.seconds <= INLINE_SECONDS or scheduler.closed
        return plan.suits_main_thread and (
            plan.seconds <= usual or (is_short and not in_event_loop())
        )

    def _run_here(self, tensors: Sequence[Tensor], storages: list[Storage], errstate: Any) -> bool:
        """Run it now, unless it has anything to wait for. No history lists such a replay."""
        replicas: Any = [access.settled_replica(x._storage) for x in tensors]
        if None in replicas:
            return False
        for at in self._written:
            if not access.has_no_readers(tensors[at]._storage):
                return False
        for at in self._written:
            tensors[at]._storage.note_write(HOST, replicas[at])
        replay = self._replay(tensors, replicas, storages, errstate)
        try:
            replay.run_to_end()
        except Exception as error:
            if replay.has_begun and replay.failures is None:  # it may have written a part
                whole = Failure(None), error
                replay.failures = {self._plan.inputs[at]: whole for at in self._written}
            raise
        finally:
            if replay.failures:
                written = [tensors[at]._storage for at in self._written]
                poison(self._dispatcher, self._plan, written + storages, replay.failures)
            replay.release()
        return True

    def _replay(
        self,
        tensors: Sequence[Tensor],
        replicas: Sequence[Replica],
        storages: list[Storage],
        errstate: Any,
    ) -> Replay:
        inputs: list[Any] = [(x, None) for x in replicas]
        for at in range(self._arguments):
            if (layout := tensors[at]._final_layout()).offset:
                inputs[at] = replicas[at], layout
        results = [x.replicas[HOST] for x in storages]
        return Replay(self._scheduler, self._plan, inputs, results, errstate)

    def _launch(
        self,
        tensors: Sequence[Tensor],
        storages: list[Storage],
        scope: Scope | None,
        is_visible: bool,
    ) -> HostGraph | None:
        """Submit it as a task. `is_visible` if it writes memory that the user has an array over."""
        plan, scheduler, (errstate, modes) = self._plan, self._scheduler, current_errstate()
        written = [tensors[at] for at in self._written]
        new = [
            Tensor(self._dispatcher, x, HOST, y)
            for x, y in zip(storages, plan.layouts, strict=True)
        ]
        hazards = Hazards(scheduler, BoundOp(ops.COPY, tensors, {}, written), HOST, new)
        awaited, outside = awaited_by(hazards, None, scheduler, scope)
        if is_visible and any(outside.values()):
            return None
        replay = self._replay(tensors, hazards.replicas[: len(tensors)], storages, errstate)
        graph = HostGraph(scheduler, scope, OpList(HOST), replay)
        work, outcomes = graph.work, []
        assert work is not None
        if plan.may_fail or any(outside.values()) or may_raise(modes | plan.modes):
            # Each tensor then fails alone, with the op or the input that it is made from.
            replay.expect_failures([access.unfinished(x) for x in tensors])
            awaited, outside = dict.fromkeys(awaited, False), dict.fromkeys(outside, False)
            outcomes = [graph.work_at_risk(frozenset([x])) for x in plan.targets]
            graph.work_at_risk(frozenset([ANY]))
        graph.awaited, graph.outside = awaited, outside

        def enter() -> None:
            for history, outcome in zip(hazards.written, outcomes, strict=False):
                history.add_write(outcome)
            hazards.enter(work)
            if scope is not None:
                scope.watch(graph)
            graph.start()

        try:
            enter()
        except BaseException:  # Ctrl-C must not leave it listed for only some of its tensors
            enter()
            raise
        return graph
