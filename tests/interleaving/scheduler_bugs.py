"""Bugs to plant in the scheduler. Most show only under one narrow interleaving."""

from interleaving import queue_cases, waiting_cases
from interleaving.planting import (
    Bug,
    assume,
    insert,
    move,
    override,
    returns,
    rewrite,
    sets,
    skip,
    unlock,
    uses,
)
from runnext.core.future import Future
from runnext.core.monitor import Monitor
from runnext.core.picker import TaskPicker
from runnext.core.pool import Pool
from runnext.core.run_queue import RunQueue
from runnext.core.runner import Runner
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.core.shutdown import Shutdown
from runnext.core.suspension import Suspender
from runnext.core.task import Task


def notify_and_then_queue(scheduler, cell, cost, is_new=False, rank=0):
    scheduler.pool.notify(urgent=cost.seconds > scheduler.costly_seconds)
    scheduler.pool.global_queue.append(cell)


def read_and_then_popleft(cells):
    cell = cells[0]
    cells.popleft()
    return cell


def read_and_then_clear(cell):
    task = cell[0]
    cell.clear()
    return task


def copy_and_then_take(queue, count):
    cells = list(queue.cells)[:count]
    queue._take_oldest(count)
    return cells


def mark_done(runner, task):
    task._done = True


def has_no_worker(suspender):
    return suspender.runner.worker is None


def unblock(task):
    task._scheduler.unblock(task)


BUGS = {
    "no second look before parking": Bug(
        Pool.park,
        [assume(uses("has_work"), False)],
        queue_cases.push_and_park,
        "every thread is asleep",
    ),
    "wake before publish": Bug(
        Scheduler.enqueue,
        [rewrite(notify_and_then_queue)],
        queue_cases.cheap_push_and_park,
        "every thread is asleep",
    ),
    "threads started without the lock": Bug(
        Pool.start_runner,
        [unlock(uses("lock"))],
        queue_cases.two_producers_start_threads,
        "more threads than workers",
    ),
    "a costly task wakes no second worker": Bug(
        Runner._execute,
        [skip(uses("notify"))],
        queue_cases.costly_tasks_wake_each_worker,
        "with work queued",
    ),
    "a thief reads and then removes": Bug(
        RunQueue._take_oldest,
        [override(uses("popleft"), read_and_then_popleft)],
        queue_cases.two_thieves,
        "the tasks that ran",
    ),
    "overflow copies and then removes": Bug(
        RunQueue._shed,
        [override(uses("_take_oldest"), copy_and_then_take)],
        queue_cases.overflow_and_steal,
        "the tasks that ran",
    ),
    "the last worker steps down too": Bug(
        Pool.park,
        [assume(uses("workers"), True)],
        queue_cases.park_for_the_gil,
        "with work queued",
        needs_gil=True,
    ),
    "the monitor sleeps without a second look": Bug(
        Monitor._serve,
        [assume(uses("_is_needed"), False)],
        queue_cases.monitor_dozes_off,
        "the tasks that ran",
    ),
    "shutdown looks before it listens": Bug(
        Shutdown._next_change,
        [move(uses("joiners", nth=0), before=returns(nth=0)), unlock(uses("lock"))],
        queue_cases.shutdown_and_park,
        "every thread is asleep",
    ),
    "done before the result is stored": Bug(
        Runner._execute,
        [insert(mark_done, before=sets("_result"))],
        waiting_cases.finish_and_wait,
        "the callback heard [None]",
    ),
    "a listener misses the finish": Bug(
        Future._listen,
        [assume(uses("_done_relaxed"), False)],
        waiting_cases.finish_and_depend,
        "every thread is asleep",
    ),
    "a worker claims a task in two steps": Bug(
        TaskPicker.next_task,
        [override(uses("pop"), read_and_then_clear)],
        waiting_cases.cancel_and_start,
        "but cancel() said [True]",
    ),
    "two cancels without the lock": Bug(
        Future._settle_unstarted,
        [unlock(uses("_transition_lock"))],
        waiting_cases.two_cancels_and_start,
        "but cancel() said",
    ),
    "a task suspends without a second look": Bug(
        Suspender._sleep_aside,
        [assume(uses("is_set", nth=1), has_no_worker), assume(uses("pop_into"), False)],
        waiting_cases.suspend_and_resume,
        "every thread is asleep",
    ),
    "a waiter whose wait has just ended gives up its worker": Bug(
        Suspender._sleep_aside,
        [assume(uses("pop_into"), False)],
        waiting_cases.hand_back_past_blockers,
        "every thread is asleep",
    ),
    "a group closes without a second look": Bug(
        Scope.next_to_await,
        [assume(uses("_members", nth=1), True)],
        waiting_cases.group_exit_and_late_submit,
        "but the block saw",
    ),
    "a task is unblocked before it is queued": Bug(
        Task._on_done,
        [insert(unblock, before=uses("enqueue"))],
        waiting_cases.event_and_shutdown,
        "the tasks that ran",
    ),
}
