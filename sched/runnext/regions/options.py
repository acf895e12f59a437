"""The settings that all the regions under one use of `parallel` share."""

from typing import Any

from runnext.defaults import default_executor
from runnext.executor import Executor
from runnext_devices.device import Device


class ParallelOptions:
    __slots__ = ("_executor", "activity", "device", "min_size")

    def __init__(
        self, executor: Executor | None, device: Device | str | None, min_size: int
    ) -> None:
        self._executor = executor
        self.device = device
        self.min_size = min_size
        # Counts calls of the function, and tries on large arrays, so that a `CallRouter` can tell
        # that its callee is idle. It is only a hint, so threads may race to add to it.
        self.activity = 0

    def __reduce__(self) -> Any:
        return ParallelOptions, (self._executor, self.device, self.min_size)

    @property
    def executor(self) -> Executor:
        return self._executor or default_executor()
