"""Keeping a thread that issues ops from running far ahead of the workers, and filling memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from runnext.core.lowlevel import OpTask, Scheduler, current
from runnext_devices.sync.awaiting import in_event_loop

# Tasks that may wait for their inputs before the next single op, or the next graph, pauses.
OP_WINDOW = 4096
GRAPH_WINDOW = ContextVar("graph_window", default=8)
_MAX_WAITS = 4


class HostOp(OpTask[object]):
    """An op or a graph as a task.

    Once it runs it waits for no user's code, so a wait for it is safe.
    """

    __slots__ = ()


@contextmanager
def running_ahead() -> Iterator[None]:
    """Let more graphs queue up than usual, for a burst whose length is bounded already."""
    token = GRAPH_WINDOW.set(OP_WINDOW)
    try:
        yield
    finally:
        GRAPH_WINDOW.reset(token)


def throttle(scheduler: Scheduler, window: int) -> None:
    """While more than `window` tasks wait for their inputs, wait for an op that is running.

    It waits for a few in turn, to make up for earlier calls that found none running.
    """
    for _ in range(_MAX_WAITS):
        if scheduler.load.blocked() <= window or in_event_loop():
            return
        if (task := _running_op(scheduler)) is None:
            return
        task._wait(None)


def _running_op(scheduler: Scheduler) -> HostOp | None:
    own = current.runner and current.runner.task
    for task in scheduler.load.running():
        if isinstance(task, HostOp) and task is not own:
            return task
    return None
