"""`async def` tasks, which hold no thread while they wait.

Such a task runs in *steps*, from one `await` that has to wait to the next. Between two steps it is
*parked*, as a goroutine is, and whoever ends its wait queues the next step.
"""

from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NamedTuple

from runnext.core.current import current
from runnext.core.future import EMPTY, Future
from runnext.core.run_queue import ClaimCell
from runnext.core.waitable import Wait
from runnext.core.waiter import INTERRUPTED, Waiter
from runnext_devices.sync.awaiting import Completion, Park
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.task import Task

_allocate = object.__new__

# What asyncio and trio raise outside their event loops. Neither has a class for this error.
_NO_LOOP_MESSAGES = ("no running event loop", "must be called from async context")
_NO_LOOP_HINT = (
    "An `async def` task runs on runnext's workers, and not in an event loop, so it cannot use "
    "asyncio or trio. To sleep, use `await runnext.timer(seconds)`. To give a coroutine a loop of "
    "its own, use `ex.submit(lambda: asyncio.run(main()))` or `ex.submit(trio.run, main)`."
)


class Timed(NamedTuple):
    """Yielded in place of a waiter that has a timeout, and so is on no cycle."""

    waiter: Waiter


def advance(runner: "Runner", task: "Task[Any]", coroutine: "CoroutineType[Any, Any, Any]") -> Any:
    """Run `coroutine` to its next wait. Returns its result, or `Parked`."""
    error = None
    if type(parked := task._fn) is Parked:
        task._scheduler.end_wait(parked)
        error = parked.error
    del parked
    while True:
        try:
            if error is None:
                request = task._context.run(coroutine.send, None)
            else:
                request = task._context.run(coroutine.throw, error)
        except StopIteration as stop:
            return stop.value
        except BaseException as failure:
            _explain_missing_loop(failure)
            del task, error  # the traceback holds this frame
            raise
        kind = type(request)
        if kind is not Waiter and kind is not Park and kind is not Timed and request is not None:
            error = RuntimeError(
                "a task can await only runnext's futures, tensors, events and channels, "
                f"not {request!r}"
            )
        elif runner.worker is None:
            waiter = request.waiter if kind is Timed else request
            is_served = type(waiter) is Waiter and not waiter.withdraw()
            error = None if is_served else RuntimeError("cannot await inside runnext.blocking()")
        else:
            break
    parked = _allocate(Parked)  # with no `__init__`, which would re-enter the interpreter through C
    parked.tasks, parked.func, parked.cell = (task,), coroutine, [task]
    parked.needs_all = parked.is_endless = parked.is_elsewhere = False
    parked.error = parked.leads_back = parked.until = None
    if kind is Waiter:
        parked.latch = request
        parked.futures = () if request.cases[0].source is None else request.futures()
    elif kind is Timed:
        parked.latch, parked.futures = request.waiter, ()
    else:
        parked.until = until = None if request is None else request.until
        parked.futures = (until,) if isinstance(until, Future) else ()
        parked.latch, parked.needs_all = Latch(task._scheduler.platform), True
    task._cell = EMPTY  # it is spent, and every byte counts with many tasks parked
    return parked


def _explain_missing_loop(error: BaseException) -> None:
    message = error.args[0] if type(error) is RuntimeError and error.args else None
    is_missing = type(message) is str and message in _NO_LOOP_MESSAGES
    if is_missing and _NO_LOOP_HINT not in getattr(error, "__notes__", ()):
        error.add_note(_NO_LOOP_HINT)


class Parked(Wait):
    """Takes the place of a task's function between two steps, and is the record of that wait."""

    __slots__ = ("cell", "func", "until")

    cell: ClaimCell  # not the task's own, as it can no longer be cancelled
    func: "CoroutineType[Any, Any, Any]"  # spelled as in `partial`, to lend the task its name
    until: Completion | None  # None for a bare yield, or if the latch is a waiter

    def commit(self) -> None:
        """Arrange the next step, which another thread may begin at once."""
        task, latch = self.tasks[0], self.latch
        scheduler = task._scheduler
        if type(latch) is Waiter:
            if (tracer := scheduler.tracer) is not None:
                tracer.park(task, latch.traced())
            # The latch may be set already, and then `_fn` lets a demand begin the step.
            latch.scheduler = scheduler
            scheduler.begin_wait(self)
            task._args, task._kwargs = (), None
            task._fn, latch.wake = self, self._ready
            if latch.is_set:
                self._ready()
            elif scheduler.cancelling:
                latch.decide(INTERRUPTED)
            return
        if (tracer := scheduler.tracer) is not None:
            tracer.park(task, [self.until] if isinstance(self.until, Future) else ())
        task._fn, task._args, task._kwargs = self, (), None
        if self.until is None:
            latch.set()
            scheduler.pool.global_queue.append(self.cell)
            scheduler.pool.notify(urgent=False)
            if (demand := task._demand) is not None:
                demand.add(task)
            return
        latch.wake = partial(scheduler.queue_step, task, self.cell)
        scheduler.begin_wait(self)
        self.until._subscribe(latch.set)
        if (demand := task._demand) is not None:
            for future in self.futures:
                demand.add(future)

    def _ready(self) -> None:
        """The next step takes the `runnext` slot of the task that has ended the wait."""
        task, runner = self.tasks[0], current.runner
        scheduler = task._scheduler
        if runner is None or runner.task is None or runner.scheduler is not scheduler:
            scheduler.queue_step(task, self.cell)
        elif not scheduler.policies or scheduler.admit(task, self.cell):
            scheduler.enqueue(self.cell, task._cost, True)
            if (demand := task._demand) is not None:
                demand.add(task)

    def __call__(self) -> "CoroutineType[Any, Any, Any]":
        return self.func
