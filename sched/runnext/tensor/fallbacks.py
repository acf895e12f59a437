"""The ops on a device's tensors that ran on the CPU."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from runnext.core.scheduler import Scheduler


class Fallbacks:
    def __init__(self, scheduler: Scheduler) -> None:
        self._lock = scheduler.platform.reentrant_lock()
        self._counts: Counter[str] = Counter()

    def count(self, name: str, operands: Iterable[Any]) -> None:
        with self._lock:
            self._counts[name] += 1

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
