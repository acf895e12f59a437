"""`options(timeout=)`: a scope around one task and what it submits, which a timer cancels.

It catches no errors and nobody waits for it. Its members belong to the enclosing scopes as well.

The task's future is done only when the task has really ended. So a done future still means that
nothing writes to the task's arrays.
"""

from collections.abc import Coroutine
from concurrent.futures import CancelledError
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from runnext.core.failure import WatchedFailure, note_task
from runnext.core.future import Future
from runnext.core.scope import Scope
from runnext.core.task import Task, WrappedCall
from runnext_devices.sync.timers import Entry, timer_heap

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler


class Deadline(Scope):
    def __init__(
        self, scheduler: "Scheduler", outer: Scope | None, task: Task[Any], seconds: float
    ) -> None:
        super().__init__(scheduler)
        self.owner = self  # it has no `with` block, so it is nobody's
        self.parent = outer
        # Those that have lapsed are left out, or tasks that each submit the next would pile up.
        self._deadlines: list[Deadline] = []
        if isinstance(outer, Deadline):
            self._deadlines = [x for x in (outer, *outer._deadlines) if not x.closed]
            outer = outer._group
        self._group: Scope | None = outer
        self._task: Task[Any] | None = task  # until it ends
        self._seconds = seconds
        self._heap = timer_heap()
        self._due = self._heap.clock() + seconds
        self._entry: Entry | None = None
        self._has_begun = False  # the task raises it, and then reads the clock
        self._is_late: list[bool] = []  # the task and the timer both append, and the first counts
        task._fn = _TimedCall(task._fn, self)

    def enrol(self, task: Task[Any]) -> None:
        task._scope = self
        Scope.watch(self, task)  # first, so that a submit that fails from here on detaches it
        if task is self._task:
            self.scheduler.scopes[self] = None
            for outer in self._enclosing():
                outer._children[self] = None
                if outer.cancelled:
                    self.cancelled = True
        self._share(task)
        if self._group is not None:
            self._group.refuse_if_closed(task)

    def watch(self, member: Future[Any]) -> None:
        super().watch(member)
        self._share(member)

    def confirm(self, task: Task[Any]) -> None:
        super().confirm(task)
        if task is self._task:
            self._entry = self._heap.add(self._due, self)
            if self._task is None:  # it ended before there was a timer to cancel
                self._heap.cancel(self._entry)

    def error_for(self, task: Task[Any]) -> BaseException | None:
        if task is self._task and self._is_late[:1] == [True]:
            return TimeoutError(f"the task did not end within its timeout of {self._seconds:g} s")
        return None

    def check_time(self) -> None:
        """On the task's thread, which may be ahead of the timers' one."""
        self._has_begun = True
        if self._heap.clock() >= self._due:
            self._ring()
            raise CancelledError

    def check_end(self) -> None:
        if self._heap.clock() < self._due:
            self._is_late.append(False)
        else:
            self._ring()
        if self._is_late[0]:
            self.cancel()
            raise CancelledError(
                f"it ran on for {max(self._heap.clock() - self._due, 0):.3g} s, as nothing can "
                "interrupt a task. Call runnext.check_cancelled() in it, or use result(timeout)"
            )

    def _enclosing(self) -> list[Scope]:
        return [*self._deadlines, *filter(None, [self._group])]

    def _share(self, member: Future[Any]) -> None:
        if self._group is not None:
            self._group.watch(member)
        for outer in self._deadlines:
            if not outer.closed:
                Scope.watch(outer, member)

    def _on_done(self, member: Future[Any]) -> None:
        if member is self._task:
            self._is_late.append(False)
            self._task = None
            self.closed = not self.cancelled  # what it has submitted may now take any time
            if self._entry is not None:
                self._heap.cancel(self._entry)
        self._members.pop(member, None)
        if isinstance(member, Task):
            member._scope = None
        if self._task is None and not self._members:
            for outer in self._enclosing():
                outer._children.pop(self, None)
            self._deadlines, self.parent = [], self._group
            self.close()

    def _ring(self) -> None:
        self._is_late.append(not self.cancelled)
        if (task := self._task) is None or not self._is_late[0]:
            return
        # Between its claim and its start, a worker would call the task cancelled, and not late.
        if self._has_begun:
            self.cancel()
        elif (error := self.error_for(task)) is not None:
            note_task(error, task._label(), task._code, task._offset)
            failure = WatchedFailure(error, task._label())
            if not task._settle_unstarted(error, failure):
                failure.is_read = True

    def _is_awaited(self) -> bool:
        return True

    def _after_fork(self) -> None:
        pass


class _TimedCall(WrappedCall):
    __slots__ = ("_deadline",)

    def __init__(self, fn: Any, deadline: Deadline) -> None:
        super().__init__(fn)
        self._deadline = deadline

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._deadline.check_time()
        result = self.wrapped(*args, **kwargs)
        if type(result) is CoroutineType:
            coroutine: Any = self._to_the_end(result)
            coroutine.__qualname__ = result.__qualname__
            return coroutine
        self._deadline.check_end()
        return result

    async def _to_the_end(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        result = await coroutine
        self._deadline.check_end()
        return result
