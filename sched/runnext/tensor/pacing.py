"""Keeping a thread that issues ops from running far ahead of the workers, and filling memory."""

from runnext.core.current import current
from runnext.core.scheduler import Scheduler
from runnext.core.task import RankedTask
from runnext_devices.awaiting import in_event_loop

# Tasks that may wait for their inputs before the next single op, or the next batch, pauses.
OP_WINDOW = 4096
BATCH_WINDOW = 8
MAX_OPEN_BATCHES = 64


class HostOp(RankedTask[object]):
    """Once running it waits for nothing of the user's, so it is safe to wait for."""

    __slots__ = ()


def keep_pace(scheduler: Scheduler, window: int) -> None:
    if len(scheduler.blocked) > window and not in_event_loop():
        for runner in scheduler.pool.active_runners():
            if isinstance(task := runner.task, HostOp) and runner is not current.runner:
                task._wait(None)
                return
