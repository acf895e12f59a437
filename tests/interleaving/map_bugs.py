"""Bugs to plant in a map's batches."""

from interleaving import map_cases
from interleaving.planting import Bug
from runnext.core.batch import Batch, Carrier, Results
from runnext.core.scheduler import Scheduler

BUGS = {
    "a stretch stores a value without a second look for its reader": Bug(
        Carrier._run_stretch,
        {"batch.wake_reader()": "pass"},
        map_cases.reader_arrives_during_a_stretch,
        "every thread is asleep",
    ),
    "a map's reader sleeps without a second look": Bug(
        Results._sleep,
        {"if not self.has(index):": "if True:"},
        map_cases.reader_awaits_a_stretch,
        "every thread is asleep",
    ),
    "a stretch claims a call in two steps": Bug(
        Carrier._run_stretch,
        {
            "self.index = following = pop_index()": (
                "following = batch.unclaimed[-1]; pop_index(); self.index = following"
            )
        },
        map_cases.two_workers_share_a_map,
        "a call was lost or ran twice",
    ),
    "a carrier claims its call before it queues a successor": Bug(
        Carrier._take_inputs,
        {
            "if len(batch.unclaimed) > batch.width:": "if False:",
            "if index == 0:": (
                "index >= batch.width and self._queue_successor(batch)\n        if index == 0:"
            ),
        },
        map_cases.calls_meet_ahead_of_a_later_task,
        "the tasks that ran",
    ),
    "a successor goes behind later tasks": Bug(
        Carrier._queue_successor,
        {"global_queue.appendleft(": "global_queue.append("},
        map_cases.calls_meet_ahead_of_a_later_task,
        "the tasks that ran",
    ),
    "a shutdown cancels only the queued carriers": Bug(
        Scheduler._fail_unstarted,
        {"batch.drop(error)": "pass"},
        map_cases.cancelling_shutdown_and_map,
        "calls began after the shutdown",
    ),
    "calls are dropped and their reader is not told": Bug(
        Batch.drop,
        {"self.wake_reader()": "pass"},
        map_cases.group_cancels_under_a_reader,
        "every thread is asleep",
    ),
    "a successor stays out of its group": Bug(
        Carrier._queue_successor,
        {"scope.watch(successor)": "pass"},
        map_cases.group_exit_and_map,
        "the tasks that ran",
    ),
}
