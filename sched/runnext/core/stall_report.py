"""What the log says of a stall."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

from runnext.core.process import dump
from runnext.core.text import counted
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import as_bystander

_MAX_ERRORS = 3


class Cause(NamedTuple):
    finding: str
    remedy: str


_USE_A_CHANNEL = "Between tasks, use a runnext.Channel in place of a queue"
WORKERS_BLOCKED = Cause(
    "every worker has been blocked on a lock or a queue for {seconds}, while tasks are queued",
    f"{_USE_A_CHANNEL}. Put any other such wait inside `with runnext.blocking():`, "
    "or raise max_workers.",
)
TASKS_BLOCKED = Cause(
    "{who} has waited {seconds} for tasks that are blocked on a lock or a queue",
    f"A cancellation cannot end such a wait. {_USE_A_CHANNEL}, "
    "or wait with a timeout and call runnext.check_cancelled().",
)
TASKS_WAITING = Cause(
    "{who} has waited {seconds} for tasks that wait for something that has not come",
    "Close the channels, and set or cancel the futures and events, that they wait for.",
)
BLOCK_WAITING = Cause(
    "a group has failed, and its block has not moved for {seconds}",
    "The error is raised only when the block ends. A cancellation ends a wait on a "
    "runnext.Channel, but not one on a lock or a queue.",
)
RESUBMITTING = Cause(
    "{who} has waited {seconds} only for work that tasks keep resubmitting",
    "If that work has no end, stop it with group.cancel() or shutdown(cancel_futures=True).",
)


class Stall(NamedTuple):
    cause: Cause
    who: str
    seconds: float
    errors: list[BaseException]

    def text(self) -> str:
        finding = self.cause.finding.format(who=self.who, seconds=f"{self.seconds:.0f} s")
        parts = [f"runnext has stalled: {finding}.\n{self.cause.remedy}"]
        if self.errors:
            parts.append(f"This holds back {counted(len(self.errors), 'error')}:")
        parts += ["".join(traceback.format_exception(x)) for x in self.errors[:_MAX_ERRORS]]
        return "\n\n".join([*map(str.rstrip, parts), dump()])


def log_aside(text: Callable[[], str]) -> None:
    """On a thread of its own, since a handler or an error's text may wait for what has stalled."""

    @as_bystander()
    def log() -> None:
        logger.warning("%s", text())

    try:
        SYSTEM.start_thread(log, "runnext-stall-log", daemon=True)
    except RuntimeError:  # no thread is to be had
        log()
