"""`RUNNEXT_SCHEDTRACE=MS`: prints the state of the queues and workers every MS milliseconds."""

import os
import time
import weakref
from functools import partial

from runnext.core.lowlevel import Scheduler, printable, snapshot
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import as_bystander

_LONGEST_SLEEP = 1e6  # seconds; the system refuses some that are longer


def report_every(scheduler: Scheduler, milliseconds: int) -> None:
    """Reports until the scheduler ends. It uses a thread of its own, so a hang cannot stop it."""
    name = f"{scheduler.settings.thread_name_prefix}_schedtrace"
    report = partial(_report, weakref.ref(scheduler), milliseconds / 1000)
    SYSTEM.start_thread(report, name, daemon=True)


@as_bystander()
def _report(reference: weakref.ref[Scheduler], seconds: float) -> None:
    began = time.monotonic()
    while (scheduler := reference()) is not None and not scheduler.load.is_over():
        line = f"SCHED {(time.monotonic() - began) * 1000:.0f}ms: {_state_of(scheduler)}\n"
        del scheduler
        try:
            # Not `sys.stderr`, whose lock a daemon thread must not hold as Python exits.
            os.write(2, line.encode(errors="backslashreplace"))
        except OSError:
            return
        time.sleep(min(seconds, _LONGEST_SLEEP))


def _state_of(scheduler: Scheduler) -> str:
    load, stats = scheduler.load, snapshot(scheduler)
    counts = {
        "executor": printable(scheduler.settings.thread_name_prefix),
        "workers": len(stats.workers),
        "idleworkers": load.idle_workers(),
        "threads": stats.threads,
        "idlethreads": load.idle_threads(),
        "suspended": load.suspended(),
        "blocked": load.blocked(),
        "done": stats.tasks_run,
        "runqueue": stats.global_queue_length,
    }
    queues = " ".join(str(worker.queue_length) for worker in stats.workers)
    return " ".join(f"{name}={value}" for name, value in counts.items()) + f" [{queues}]"
