"""Graphs of tiles, run without the GIL by their caller and the executor's idle workers.

`Job(nodes, timed, memory)` takes nodes of the form `(work, tiles, after)`. The work is a capsule
named "runnext.tiles", which points to a `Work` of `job.h`, or a callable that takes the tile's
number. A callable may run on any thread, in that thread's context, and must not wait for a task. If
Ctrl-C lands inside it, that tile is run again from its start, since nobody can tell how far it got.
So a callable must be safe to repeat. The job keeps `memory` alive, and is itself kept alive while
any thread is inside a tile.

The engine has no threads of its own. A job's *caller* works on it until it ends, so nothing depends
on a free worker. The executor's parked threads sleep in C, and are woken there as *helpers*. Each
helper fills the *vacancy* of an idle worker, so tasks and tiles together use `max_workers` cores.
Python reports vacancies as threads park and wake, which costs a task nothing. A helper leaves for a
task after its present tile. `engine.h` argues that no wake-up is lost.

A callable must not wait for a task because the job's caller keeps its worker while it waits for
that tile. A forked child gets a new engine, and refuses a job that had begun, since the threads
that held its tiles are gone. Race mode has no engine, as it cannot choose when a thread runs in C.
"""

from concurrent.futures import CancelledError
from threading import get_ident, main_thread
from typing import TYPE_CHECKING, TypeAlias

from runnext.core.current import current
from runnext.core.native.plain import Node, PlainJob, may_share_tiles
from runnext.core.settings import Settings, usable_cpus
from runnext_devices.extensions import load

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

__all__ = ["IS_COMPILED", "Job", "Node", "engine_for", "run_job"]

IS_COMPILED = load("runnext.core.native._queues")

if TYPE_CHECKING or IS_COMPILED:
    from runnext.core.native import _queues

    Engine: TypeAlias = _queues.Engine
    Job: TypeAlias = _queues.Job
else:
    Job = PlainJob


def engine_for(settings: Settings) -> "Engine | None":
    if IS_COMPILED and may_share_tiles(settings):
        return Engine(settings.workers, usable_cpus(), settings.internals.engine_seed)
    return None


def run_job(scheduler: "Scheduler", job: Job | PlainJob) -> None:
    """Take part until the job has ended and no thread is inside a tile, and then raise its error.

    Any thread may call this, and several at once. After Ctrl-C, another call finishes the job.
    """
    try:
        if isinstance(job, PlainJob):
            job.run(scheduler)
            return
        pool, runner = scheduler.pool, current.runner
        is_external = runner is None or runner.scheduler is not scheduler or runner.worker is None
        if (engine := pool.engine) is None:
            engine = Engine(1, 1, None)
        elif job.width > len(pool.parked) + 1 and not (is_external and pool.retiring):
            pool.start_helpers(job.width - 1)
        if not engine.run(job, is_external, get_ident() == main_thread().ident):
            raise CancelledError
    finally:
        del job  # it holds its error, whose traceback reaches this frame
