"""Failures, cancellations and time spent queued. A task that succeeds touches none of this."""

from typing import Any

from runnext.core.batch import Carrier
from runnext.core.future import CANCELLED
from runnext.core.load import Load
from runnext.core.task import Task
from runnext_devices.sync.platform import SYSTEM


class Counters:
    __slots__ = ("_load", "_lock", "cancellations", "failures", "queued_seconds")

    def __init__(self, load: Load) -> None:
        self._load = load
        self._lock = SYSTEM.reentrant_lock()  # not the platform's, as it orders nothing
        self.failures = self.cancellations = 0  # guarded by the lock
        self.queued_seconds = 0.0  # the monitor writes it

    def add_task(self, task: Task[Any]) -> None:
        """For a task that may not have succeeded, once its outcome is stored."""
        is_call = task.has_call() if type(task) is Carrier else task._runs_users_code()
        if is_call and task._exception is not None:
            self.add(task._exception, 1)

    def add(self, error: BaseException, tasks: int) -> None:
        with self._lock:
            if error is CANCELLED:
                self.cancellations += tasks
            else:
                self.failures += tasks

    def sample_queues(self, seconds: float) -> None:
        """At each visit of the monitor, with the time since its last.

        The tasks' waits add up to the queues' length over time, so no task need read a clock.
        """
        self.queued_seconds += seconds * self._load.estimate_queued()
