"""Bugs to plant in a map's batches."""

from interleaving import map_cases
from interleaving.planting import (
    Bug,
    assume,
    insert,
    override,
    sets,
    skip,
    uses,
)
from runnext.core.batch import Batch, Carrier, Results
from runnext.core.shutdown import Shutdown


def read_and_then_pop(indices):
    index = indices[-1]
    indices.pop()
    return index


def queue_successor(carrier):
    if carrier.index >= carrier._batch.width:
        carrier._queue_successor(carrier._batch)


def append(queue, cell):
    queue.append(cell)


BUGS = {
    "a stretch stores a value without a second look for its reader": Bug(
        Carrier._run_stretch,
        [skip(uses("wake_reader"))],
        map_cases.reader_arrives_during_a_stretch,
        "every thread is asleep",
    ),
    "a map's reader sleeps without a second look": Bug(
        Results._sleep,
        [assume(uses("has", nth=-1), True)],
        map_cases.reader_awaits_a_stretch,
        "every thread is asleep",
    ),
    "a stretch claims a call in two steps": Bug(
        Carrier._run_stretch,
        [override(uses("pop"), read_and_then_pop)],
        map_cases.two_workers_share_a_map,
        "a call was lost or ran twice",
    ),
    "a carrier claims its call before it queues a successor": Bug(
        Carrier._take_inputs,
        [skip(uses("width")), skip(sets("_batch")), insert(queue_successor, after=sets("index"))],
        map_cases.calls_meet_ahead_of_a_later_task,
        "the tasks that ran",
    ),
    "a successor goes behind later tasks": Bug(
        Carrier._queue_successor,
        [override(uses("appendleft"), append)],
        map_cases.calls_meet_ahead_of_a_later_task,
        "the tasks that ran",
    ),
    "a shutdown cancels only the queued carriers": Bug(
        Shutdown._fail_unstarted,
        [skip(uses("drop"))],
        map_cases.cancelling_shutdown_and_map,
        "calls began after the shutdown",
    ),
    "calls are dropped and their reader is not told": Bug(
        Batch.drop,
        [skip(uses("wake_reader"))],
        map_cases.group_cancels_under_a_reader,
        "every thread is asleep",
    ),
    "a successor stays out of its group": Bug(
        Carrier._queue_successor,
        [skip(uses("watch"))],
        map_cases.group_exit_and_map,
        "the tasks that ran",
    ),
}
