"""A graph as a task. It takes more ops until someone needs it to start.

It is *open* while it takes ops, *sealed* once its inputs are fixed, and *started* once the
scheduler or a waiting thread has it. Only the thread that opened it adds ops, but any thread may
start it. So may a signal handler or a finalizer, in the middle of adding an op; see `OpList`.
"""

from collections.abc import Callable, Iterable
from operator import call
from typing import Any, TypeAlias
from weakref import ref

from runnext.core.lowlevel import DONE, Cost, EventFuture, Future, Listener, Scheduler, Scope
from runnext.memory.history import AccessHistory, RemovalCallback, Work
from runnext.memory.storage import Storage
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import OpenGraph, TensorImpl
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.lowering.templates import CallTemplate
from runnext.tensor.runtime.backpressure import HostOp
from runnext.tensor.runtime.hazards import Hazards
from runnext_devices.cpu import HOST

# The futures that are waited for, each with whether the waiter fails if it does.
Awaited: TypeAlias = dict[Future[Any], bool]

NAME = "fused ops"
OPEN, _SEALED, _STARTED = range(3)


class PendingGraph(HostOp, OpenGraph):
    """Histories list it like any other work, and whoever listens to it or waits for it starts it.

    It succeeds or fails as a whole. So an op joins only if it waits for the same outside work as
    the ops that are there. Otherwise one would be held up by the other's inputs, or fail with them.
    """

    __slots__ = (
        "_read",
        "_stage",
        "_written",
        "awaited",
        "budget",
        "due",
        "lock",
        "op_list",
        "outside",
        "scope",
        "work",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        op_list: OpList,
        run: Callable[[], object],
        cost: Cost,
        scope: Scope | None,
    ) -> None:
        super().__init__(scheduler, NAME, run, cost)
        self.scope = self._scope = scope
        self.budget = float("inf")  # bytes that it can take without asking whether there is room
        self.due = 0  # the number of ops at which to ask whether it is full
        # What its ops wait for, directly or not, other than graphs. Replaced, and never changed.
        self.outside: Awaited = {}
        self.lock: Any = scheduler.platform.reentrant_lock()
        # Guarded by the lock. The first two are dropped as it is sealed.
        self.op_list: OpList | None = op_list
        self.work: Work | None = None
        self.awaited: Awaited = {}
        self._read: list[AccessHistory] = []  # where it has listed itself, with no `Hazards`
        self._written: list[AccessHistory] = []
        self._stage = OPEN

    def list_as(self, work: Work) -> None:
        """Set the `Work` that stands for this graph in histories, until it is done."""
        self.work = work
        work.done._listen(RemovalCallback(work, self._read, self._written))

    def owns(self, future: Future[Any]) -> bool:
        """Whether `future` is this graph, or is settled by it."""
        return future is self or (isinstance(future, Follower) and self in future._inputs)

    def has_room_for(self, hazards: Hazards) -> bool:
        return True

    def extend(
        self, bound: BoundOp, hazards: Hazards, awaited: Awaited, info: Any
    ) -> CallTemplate | None:
        """Add an op, and return its template. Returns None if the graph takes no more ops."""
        with self.lock:
            op_list = self.op_list
            if op_list is None or not self._cell:
                return None
            if not op_list.is_adding:
                op_list.is_adding = True
                return self._add(op_list, bound, hazards, awaited, info)
        self.start()  # this op comes from a signal handler, or the last one was interrupted
        return None

    def _add(
        self, op_list: OpList, bound: BoundOp, hazards: Hazards, awaited: Awaited, info: Any
    ) -> CallTemplate | None:
        merge(self.awaited, awaited.items())
        if (work := self._work_for(hazards, info)) is None:
            return None
        # The call comes last, so that after Ctrl-C an op either runs in its turn or not at all.
        hazards.enter(work)
        template = op_list.add(bound, hazards.replicas, hazards.layouts, hazards.new, info)
        op_list.is_adding = False
        if op_list.has_missed_its_last_op():
            hazards.follows.append(work.done)  # which may give memory to its results
            return None
        return template

    def list_read(self, history: AccessHistory) -> None:
        """Record a read, as `history.enter` would. The caller holds the lock."""
        if (work := self.work) is not None and work not in history.reads_relaxed:
            self._read.append(history)
            history.reads_relaxed[work] = history.epoch = None

    def list_write(self, storage: Storage, earlier: Awaited) -> None:
        """Record a write on the host. The caller holds the lock.

        The graph waits for all that is `earlier`, so those are taken off the history.
        """
        if (work := self.work) is not None:
            self._written.append(history := storage.history)
            history.writes_relaxed[work] = history.epoch = None
            for other in (*history.reads_relaxed, *history.writes_relaxed) if earlier else ():
                if other.done in earlier:
                    history.reads_relaxed.pop(other, None)
                    history.writes_relaxed.pop(other, None)
            storage.note_write(HOST, storage.replicas[HOST])

    def store(self, tensor: TensorImpl) -> None:
        with self.lock:
            self._store(tensor)

    def start(self) -> None:
        """Submit the graph, if nobody has.

        It completes even after Ctrl-C, as others count on it.
        """
        if self._stage == _STARTED:
            return
        try:
            self._submit_once()
        except BaseException:
            self._submit_once()
            self._scheduler.repeat_wake_ups()
            raise

    def _submit_once(self) -> None:
        with self.lock:
            if self._stage == _STARTED:
                pass
            elif not self._cell:  # Ctrl-C may have come just after it was queued
                self._scheduler.unblock(self)
            elif self._stage == OPEN:
                self._seal()
                self._scheduler.submit(self, True)
            else:
                self._scheduler.block(self)
                self._on_done_again(DONE)
            self._leave()

    def _work_for(self, hazards: Hazards, info: Any) -> Work | None:
        """What stands for the next op in histories, or None if it is too late to add one."""
        return self.work

    def _is_ready_to_seal(self) -> bool:
        """Whether it is open, with nothing left to wait for."""
        return self._stage == OPEN and not unfinished(self.awaited) and not self._is_told_to_stop()

    def _store(self, tensor: TensorImpl) -> None:
        if tensor._cached_in is not self:
            return
        device, op_list, work = tensor._device, self.op_list, self.work
        storage = Storage(device, None, tensor._layout)
        if op_list is None or work is None:  # it was cancelled while it was open
            work = Work(self, self, device)
        else:
            op_list.numbers[ref(storage.replicas[device])] = tensor._cached
            self._written.append(storage.history)
        storage.history.writes_relaxed[work] = None
        tensor._take(storage)

    def _store_results(self) -> None:
        """Give a storage to each result that is still held.

        Called under the lock, before closing.
        """
        if (op_list := self.op_list) is not None:
            for tensor in [*map(call, op_list.unstored.values())]:
                if tensor is not None:
                    self._store(tensor)
            op_list.unstored = {}

    def _seal(self) -> None:
        self._store_results()
        self._close()
        needs = [future for future, is_needed in self.awaited.items() if is_needed]
        follows = [future for future, is_needed in self.awaited.items() if not is_needed]
        self._depend_on((*needs, *follows), len(needs))
        self._stage, self.awaited = _SEALED, {}

    def _close(self) -> None:
        """Take no more ops."""
        if (op_list := self.op_list) is not None and op_list.is_adding:
            op_list.freeze()
        self.op_list = self.work = None

    def _leave(self) -> None:
        """Mark it as started."""
        self._close()
        self._scheduler.deferred.pop(self, None)
        self._stage = _STARTED

    def _let_go(self) -> None:
        super()._let_go()
        self.awaited, self._read, self._written = {}, [], []
        self._leave()

    def _listen(self, listener: Listener) -> bool:
        # These three only keep track of it. Any other listener needs its result.
        if not isinstance(listener, (RemovalCallback, Scope, Follower)):
            self.start()
        return super()._listen(listener)

    def _wait(self, timeout: float | None) -> None:
        self.start()
        try:
            super()._wait(timeout)
        finally:
            del self  # if it ran inline and failed, its traceback reaches this frame


class Follower(EventFuture):
    """A future that a graph's result settles. Listening to it starts the graph."""

    __slots__ = ()

    def _listen(self, listener: Listener) -> bool:
        if not isinstance(listener, (RemovalCallback, Scope)):
            for graph in self._inputs:
                assert isinstance(graph, PendingGraph)
                graph.start()
        return super()._listen(listener)


def merge(awaited: Awaited, more: Iterable[tuple[Future[Any], bool]]) -> None:
    """Add to `awaited` those of `more` that could still hold up or fail their waiter."""
    for future, is_needed in more:
        if not future._done or (is_needed and future._exception is not None):
            awaited[future] = is_needed or awaited.get(future, False)


def unfinished(awaited: Awaited) -> Awaited:
    rest: Awaited = {}
    merge(rest, [*awaited.items()])
    return rest
