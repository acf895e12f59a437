"""What all the regions under one use of `parallel` have in common."""

from typing import Any

from runnext.defaults import default_executor
from runnext.executor import Executor
from runnext_devices.device import Device


class Options:
    __slots__ = ("_executor", "device", "min_size", "sightings")

    def __init__(
        self, executor: Executor | None, device: Device | str | None, min_size: int
    ) -> None:
        self._executor = executor
        self.device = device
        self.min_size = min_size
        self.sightings = 0  # of large arrays, and calls. Only a hint, so threads may race to add.

    def __reduce__(self) -> Any:
        return Options, (self._executor, self.device, self.min_size)

    @property
    def executor(self) -> Executor:
        return self._executor or default_executor()
