"""`async def` tasks, which hold no thread while they wait."""

from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from runnext.core.future import Future
from runnext.core.run_queue import Ticket
from runnext.core.waitable import Wait
from runnext_devices.sync.awaiting import Completion, Park
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.task import Task


def advance(runner: "Runner", task: "Task[Any]", coroutine: "CoroutineType[Any, Any, Any]") -> Any:
    """Run `coroutine` to its next wait. Returns its result, or `Parked`."""
    error = task._fn.finish() if type(task._fn) is Parked else None
    while True:
        try:
            if error is None:
                request = task._context.run(coroutine.send, None)
            else:
                request = task._context.run(coroutine.throw, error)
        except StopIteration as stop:
            return stop.value
        except BaseException:
            del task, error  # the traceback holds this frame
            raise
        if request is not None and type(request) is not Park:
            error = RuntimeError(
                f"a task can await only runnext's futures, tensors and events, not {request!r}"
            )
        elif runner.worker is None:
            error = RuntimeError("cannot await inside runnext.blocking()")
        else:
            return Parked(task, coroutine, None if request is None else request.until)


class Parked:
    """Takes the place of a task's function between two steps."""

    __slots__ = ("func", "task", "ticket", "until", "wait")

    def __init__(
        self, task: "Task[Any]", coroutine: "CoroutineType[Any, Any, Any]", until: Completion | None
    ) -> None:
        self.task = task
        self.ticket: Ticket = [task]  # not the task's own, as it can no longer be cancelled
        self.func = coroutine  # spelled as in `partial`, to lend the task its name
        self.until = until  # None for a bare yield
        futures = (until,) if isinstance(until, Future) else ()
        self.wait = Wait((task,), futures, True, Latch(task._scheduler.platform))

    def commit(self) -> None:
        """Arrange the next step, which another thread may begin at once."""
        task, latch = self.task, self.wait.latch
        scheduler = task._scheduler
        if (tracer := scheduler.tracer) is not None:
            tracer.park(task, [self.until] if isinstance(self.until, Future) else ())
        task._fn, task._args, task._kwargs = self, (), None
        if self.until is None:
            latch.set()
            scheduler.pool.global_queue.append(self.ticket)
            scheduler.pool.notify(urgent=False)
            if (demand := task._demand) is not None:
                demand.add(task)
            return
        latch.wake = partial(scheduler.queue_step, task, self.ticket)
        scheduler.begin_wait(self.wait)
        self.until._subscribe(latch.set)
        if (demand := task._demand) is not None:
            for future in self.wait.futures:
                demand.add(future)

    def __call__(self) -> "CoroutineType[Any, Any, Any]":
        return self.func

    def finish(self) -> BaseException | None:
        """The error to throw in, if the wait was broken."""
        self.task._scheduler.end_wait(self.wait)
        return self.wait.error
