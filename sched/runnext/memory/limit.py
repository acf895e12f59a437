"""A scheduler with a `memory_limit`. One without pays nothing for it."""

from typing import Any

from runnext.core.current import current
from runnext.core.scheduler import Scheduler
from runnext.core.settings import Settings
from runnext.core.task import Task
from runnext.memory.holding import HoldingFinder, arguments_of
from runnext.memory.meter import Meter
from runnext.memory.releasing import ReleasingMonitor


class LimitedScheduler(Scheduler):
    finder: HoldingFinder

    def __init__(self, settings: Settings, limit: int) -> None:
        self._limit = limit
        super().__init__(settings)

    def _begin(self) -> None:
        super()._begin()
        self.meter = Meter(self._limit, self.platform)
        self.finder = HoldingFinder(self)
        self.monitor = ReleasingMonitor(self)

    def submit(self, task: Task[Any], even_if_closed: bool = False) -> None:
        if task._is_users():
            task._listen(self.meter)
            if (runner := current.runner) is not None and runner.task is not None:
                vars(task)["_is_child"] = True
            for source in task._inputs:  # a lost update only delays the verdict
                vars(source)["_reader_count"] = vars(source).get("_reader_count", 0) + 1
            for value in arguments_of(task):
                self.meter.note_reader(value)
        super().submit(task, even_if_closed)

    def unstarted(self) -> list[Task[Any]]:
        return [*self.finder.held(), *super().unstarted(), *self.finder.held()]
