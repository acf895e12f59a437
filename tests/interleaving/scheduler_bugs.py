"""Bugs to plant in the scheduler. Most show only under one narrow interleaving."""

from interleaving import queue_cases, waiting_cases
from interleaving.planting import Bug
from runnext.core.finder import Finder
from runnext.core.future import Future
from runnext.core.monitor import Monitor
from runnext.core.pool import Pool
from runnext.core.run_queue import RunQueue
from runnext.core.runner import Runner
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.core.suspension import Suspender
from runnext.core.task import Task

BUGS = {
    "no second look before parking": Bug(
        Pool.park,
        {"work = self.has_work()": "work = False"},
        queue_cases.push_and_park,
        "every thread is asleep",
    ),
    "wake before publish": Bug(
        Scheduler.enqueue,
        {
            "is None:\n            pool.global_queue.append(ticket)": (
                "is None:\n            pool.notify(urgent=urgent); "
                "pool.global_queue.append(ticket); return"
            )
        },
        queue_cases.cheap_push_and_park,
        "every thread is asleep",
    ),
    "threads started without the lock": Bug(
        Pool.start_runner,
        {"with self.lock:": "if True:"},
        queue_cases.two_producers_start_threads,
        "more threads than workers",
    ),
    "a costly task wakes no second worker": Bug(
        Runner._execute,
        {"scheduler.pool.notify(urgent=True)": "pass"},
        queue_cases.costly_tasks_wake_each_worker,
        "with work queued",
    ),
    "a thief reads and then removes": Bug(
        RunQueue._take_oldest,
        {"self.tickets.popleft())": "self.tickets[0]); self.tickets.popleft()"},
        queue_cases.two_thieves,
        "the tasks that ran",
    ),
    "overflow copies and then removes": Bug(
        RunQueue._shed,
        {
            "self._take_oldest(self.capacity // 2))": (
                "list(self.tickets)[: self.capacity // 2]); self._take_oldest(self.capacity // 2)"
            )
        },
        queue_cases.overflow_and_steal,
        "the tasks that ran",
    ),
    "the last worker steps down too": Bug(
        Pool.park,
        {" and len(self.idle) < len(self.workers)": ""},
        queue_cases.step_down,
        "with work queued",
        needs_gil=True,
    ),
    "the monitor sleeps without a second look": Bug(
        Monitor._serve,
        {"if self._is_needed():": "if False:"},
        queue_cases.monitor_dozes_off,
        "the tasks that ran",
    ),
    "shutdown looks before it listens": Bug(
        Scheduler._next_change,
        {
            "self.joiners[change] = None": "pass",
            "        return change": "        self.joiners[change] = None; return change",
            "with pool.lock:": "if True:",
        },
        queue_cases.shutdown_and_park,
        "every thread is asleep",
    ),
    "done before the result is stored": Bug(
        Runner._execute,
        {"task._result = result": "task._done = True; task._result = result"},
        waiting_cases.finish_and_wait,
        "the callback heard [None]",
    ),
    "a listener misses the finish": Bug(
        Future._listen,
        {"return not (self._done_relaxed and withdraw(listeners, listener))": "return True"},
        waiting_cases.finish_and_depend,
        "every thread is asleep",
    ),
    "a worker claims a task in two steps": Bug(
        Finder.next_task,
        {"= ticket.pop()": "= ticket[0]; ticket.clear()"},
        waiting_cases.cancel_and_start,
        "but cancel() said [True]",
    ),
    "two cancels without the lock": Bug(
        Future._settle_unstarted,
        {"with self._transition_lock():": "if True:"},
        waiting_cases.two_cancels_and_start,
        "but cancel() said",
    ),
    "a task suspends without a second look": Bug(
        Suspender._sleep_aside,
        {"if latch.is_set and pop_into([], ticket):": "if False:", "not latch.is_set": "ticket"},
        waiting_cases.suspend_and_resume,
        "every thread is asleep",
    ),
    "a waiter whose wait has just ended gives up its worker": Bug(
        Suspender._sleep_aside,
        {"if latch.is_set and pop_into([], ticket):": "if False:"},
        waiting_cases.hand_back_past_blockers,
        "every thread is asleep",
    ),
    "a group closes without a second look": Bug(
        Scope.next_to_await,
        {"True\n                if not self._members:": "True\n                if True:"},
        waiting_cases.group_exit_and_late_submit,
        "but the block saw",
    ),
    "a task is unblocked before it is queued": Bug(
        Task._on_done,
        {"scheduler.enqueue(": "scheduler.unblock(self); scheduler.enqueue("},
        waiting_cases.event_and_shutdown,
        "the tasks that ran",
    ),
}
