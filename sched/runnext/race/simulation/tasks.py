"""The tasks that `submit` makes on a simulation's threads."""

from typing import Any

from runnext.core import submitter
from runnext.core.future import CANCELLED
from runnext.core.task import Task
from runnext.race.platform import Aborted
from runnext.race.simulation.instrumenting import calling_simulation, swap


class _RaceTask(Task[Any]):
    __slots__ = ("_number",)
    _number: int

    def __hash__(self) -> int:
        """`wait` and `as_completed` keep futures in sets, whose order would go by address."""
        return self._number

    def _wait(self, timeout: float | None) -> None:
        """Once a run has been given up, its tasks may never end."""
        error = getattr(self._scheduler.platform, "final_error", None)
        if error is not None and not self._done:
            raise error
        super()._wait(timeout)

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, Aborted):
            self._exception = CANCELLED
        else:
            super()._raised(error)


def _allocate(kind: type) -> object:
    if (simulation := calling_simulation()) is None:
        return object.__new__(kind)
    task = object.__new__(_RaceTask)
    task._number = next(simulation.task_numbers)
    return task


swap(submitter, "_allocate", _allocate)
