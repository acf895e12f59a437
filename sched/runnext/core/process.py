"""What becomes of the schedulers when the process exits or forks.

The exit is handled in `threading`'s hook, since an `atexit` handler would run only after Python has
joined the threads. A forked child fails the tasks that it inherits and tells no listener, since
their callbacks and waiters are the parent's.
"""

import gc
import threading
import time
from typing import TYPE_CHECKING, Any

from runnext.core.current import current
from runnext.core.dump import dump_of
from runnext.core.future import EMPTY
from runnext.core.global_deadlock import DeadlockWatch
from runnext.core.second_interrupt import is_ending_the_process
from runnext.core.task import Task
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.service_thread import any_device_is_busy
from runnext_devices.sync.timers import timer_heap
from runnext_devices.sync.waiting import as_bystander, this_thread
from runnext_devices.sync.weak_registry import WeakRegistry

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_EXIT_POLL = 0.002


class _Process:
    def __init__(self) -> None:
        # A scheduler joins and then reads the flag; the exit raises it and then reads the registry.
        self.schedulers: WeakRegistry[Scheduler] = WeakRegistry()
        self.is_exiting = False
        self.deadlock_watch = DeadlockWatch(lambda: self.schedulers.members())
        FORK_HANDLERS.add(self)

    def finish_work(self) -> None:
        """Python would join our threads next, but could not say what it is waiting for."""
        self.is_exiting = True
        schedulers = self.schedulers.members()
        try:
            if is_ending_the_process() and _has_started_task(schedulers):
                raise KeyboardInterrupt("leaving the tasks that are still running")
            for scheduler in schedulers:
                scheduler.close(cancel=is_ending_the_process())
            with as_bystander():
                _wait_for(schedulers)
        except KeyboardInterrupt:  # raised from here, it keeps Python from joining the threads
            if _has_started_task(schedulers):
                logger.error("interrupted at exit, with tasks unfinished:\n%s", dump())
            for scheduler in schedulers:
                scheduler.close(cancel=True)
            raise

    def _after_fork(self) -> None:
        schedulers = self.schedulers.members()
        current.runner = this_thread.host = this_thread.on_block = None
        self.is_exiting = False
        if any(each.load.is_busy() for each in schedulers):
            # Only the collector can find a task that a thread was just moving.
            found = [task for task in gc.get_referrers(*schedulers) if isinstance(task, Task)]
            # The lists have those that `gc.freeze` hides from it.
            for task in (*found, *[x for each in schedulers for x in each.load.unfinished()]):
                _disown(task)
        for scheduler in schedulers:
            scheduler.start_afresh()


def dump() -> str:
    """Return a text that describes every unfinished task of every executor in the process.

    It gives each task's name, the line that submitted it, its state, what it waits for and its
    stack. Tasks that are alike are counted together, and the stacks of other threads follow.

    It never blocks, so a signal handler may call it. With `RUNNEXT_DUMP=SIGUSR1` in the
    environment, the process prints this text whenever it gets that signal.
    """
    return dump_of(PROCESS.schedulers.members())


def _has_started_task(schedulers: "list[Scheduler]") -> bool:
    return any(each.load.started() for each in schedulers)


def _wait_for(schedulers: "list[Scheduler]") -> None:
    # Work is in neither place for a moment, on its way from a device to a worker.
    while _will_move(schedulers) or _will_move(schedulers):
        time.sleep(_EXIT_POLL)
        for scheduler in schedulers:
            if scheduler.load.is_busy():
                scheduler.stalls.watch_end("the exit")


def _will_move(schedulers: "list[Scheduler]") -> bool:
    """Whether work is left that can still end. A task behind a future that nobody sets cannot."""
    if any(each.pool.runners or each.is_holding() for each in schedulers):
        return True
    return any(each.blocked or each.waits for each in schedulers) and (
        any_device_is_busy() or timer_heap().is_awaited() or PROCESS.deadlock_watch.will_step_in()
    )


def _disown(task: Task[Any]) -> None:
    """Fail it, and tell nobody: its callbacks are the parent's to run."""
    if not getattr(task, "_done", True):  # one that is half made has no reader
        task._cell.clear()
        task._listeners = EMPTY
        task._record(None, RuntimeError("the task was unfinished when the process forked"))


PROCESS = _Process()
# The hook that ThreadPoolExecutor uses. A plain `atexit` handler would run after the join.
threading._register_atexit(PROCESS.finish_work)  # type: ignore[attr-defined]
