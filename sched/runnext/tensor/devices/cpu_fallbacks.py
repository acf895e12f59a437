"""Counting the ops on a device's tensors that ran on the CPU, for `stats` and traces."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from runnext.core.lowlevel import Scheduler
from runnext.memory.storage import Storage
from runnext.tensor.impl import TensorImpl
from runnext_devices.cpu import HOST


class CpuFallbacks:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = scheduler.platform.reentrant_lock()
        self._counts: Counter[str] = Counter()

    def count(self, name: str, operands: Iterable[Any]) -> None:
        """Call it before the operands are fetched, so that a trace learns how many bytes move."""
        self.count_fetched(name, self.bytes_to_fetch(operands))

    def count_fetched(self, name: str, nbytes: int) -> None:
        with self._lock:
            self._counts[name] += 1
        if (tracer := self._scheduler.tracer) is not None:
            tracer.fall_back(name, nbytes)

    def bytes_to_fetch(self, operands: Iterable[Any]) -> int:
        """Only a trace wants to know, so with none it is 0."""
        if self._scheduler.tracer is None:
            return 0
        return sum(x.nbytes() for x in set(_storages(operands)) if x.replica_on(HOST) is None)

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


def _storages(operands: Iterable[Any]) -> Iterator[Storage]:
    for operand in operands:
        if isinstance(operand, TensorImpl):
            yield operand._storage
        elif type(operand) in (list, tuple):
            yield from _storages(operand)
