"""`group(limit=)`: a first-come, first-served bound on a group's unfinished tasks.

A submit from a member, or from anything below one, counts but never waits, since the member may be
waiting for it.
"""

from contextvars import ContextVar
from typing import Any

from runnext.core.current import current
from runnext.core.future import Future
from runnext.core.parking import driving_loop, park, wait
from runnext.core.scope import Scope, cancellation_point
from runnext.core.task import Task
from runnext.core.wait_queue import QueuedCase, WaitQueue
from runnext.core.waiter import Waiter

# The limited groups whose members this code descends from. A scope would not reach as far as a
# context does: into other executors, event loops and `to_thread`.
_below: ContextVar[tuple[Scope, ...]] = ContextVar("runnext_limits", default=())


class Limit:
    """It lists the holders and keeps no count, so `leave` can be repeated after Ctrl-C."""

    def __init__(self, scope: Scope, size: int) -> None:
        self.size = size
        self._lock = scope.scheduler.platform.reentrant_lock()
        # Guarded by the lock:
        self._holders: dict[object, None] = {}
        self._waiting = WaitQueue(self._lock)

    def enter(self, holder: Task[Any], group: Scope, *, waits: bool) -> None:
        """The caller calls `leave`, even after an exception."""
        outer = [x for x in _below.get() if x is not group and not x.closed]
        holder._own_context().run(_below.set, (*outer, group))
        if not waits or _is_nested_in(group):
            with self._lock:
                self._holders[holder] = None
            return
        scope, room = cancellation_point(), _Room(self, holder)
        if not room.attempt():
            wait((room,), scope, None)

    async def aenter(self, holder: object, group: Scope) -> None:
        if (loop := driving_loop()) is not None:
            await loop.checkpoint()
        if not _is_nested_in(group):
            scope, room = cancellation_point(), _Room(self, holder)
            if not room.attempt():
                await park((room,), scope, None, loop)

    def follow(self, task: Future[Any]) -> None:
        """Make room again when `task` ends."""
        if not task._listen(self):
            self.leave(task)

    def leave(self, holder: object) -> None:
        room = None
        try:
            with self._lock:
                self._holders.pop(holder, None)
                if len(self._holders) < self.size and (room := self._waiting.serve(None)):
                    self._holders[room.holder] = None
            if room is not None:
                room.waiter.set()
        except BaseException:
            if room is None:
                self.leave(holder)
            else:
                room.waiter.set_again()
            raise

    def _on_done(self, task: Future[Any]) -> None:
        self.leave(task)


class _Room(QueuedCase):
    __slots__ = ("holder", "limit")

    def __init__(self, limit: Limit, holder: object) -> None:
        self.limit = limit
        self.holder = holder
        self.outcome = (0,)
        self.queue = None

    def attempt(self) -> bool:
        with self.limit._lock:
            if not self.is_ready():
                return False
            self.limit._holders[self.holder] = None
        return True

    def is_ready(self, waiter: Waiter | None = None) -> bool:
        return len(self.limit._holders) < self.limit.size

    def enlist(self, waiter: Waiter) -> bool:
        with self.limit._lock:
            return self.join(self.limit._waiting, waiter)

    def describe(self) -> str:
        return f"for room in a group with limit={self.limit.size:,}"


def _is_nested_in(group: Scope) -> bool:
    """Whether a member may be waiting for the calling code. If so, that must not wait for one."""
    if group in _below.get():
        return True
    runner = current.runner  # the task may have entered another context
    context = None if runner is None or runner.task is None else runner.task._context
    return context is not None and group in context.get(_below, ())
