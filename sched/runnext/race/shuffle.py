"""`shuffle=`: real threads, with the order of the queues and the timing disturbed."""

import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from runnext.core.event_future import EventFuture
from runnext.core.run_queue import ClaimCell, RunQueue
from runnext.core.settings import Internals
from runnext.core.task import Task
from runnext_devices.sync.platform import Platform

_JITTER_CHANCE = 1 / 8
_LONGEST_JITTER = 200e-6


def shuffled(internals: Internals, seed: int) -> Internals:
    platform = _JitteryPlatform(seed)
    queue: Any = partial(_ShuffledQueue, platform.random)
    observer = _JitteryObserver(platform)
    return replace(internals, platform=platform, queue=queue, observer=observer, engine_seed=seed)


class _JitteryPlatform(Platform):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.random = Random(seed)
        self.lock = partial(_JitteryLock, self)

    def random_below(self, bound: int) -> int:
        return self.random.randrange(bound)

    def jitter(self) -> None:
        if (draw := self.random.random()) < _JITTER_CHANCE:
            time.sleep(draw / _JITTER_CHANCE * _LONGEST_JITTER)


class _JitteryLock:
    """Every sleep and wake-up of the scheduler uses one, except those in the native engine."""

    def __init__(self, platform: _JitteryPlatform) -> None:
        self._jitter = platform.jitter
        self._lock = threading.Lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock.locked():
            self._jitter()
        return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        self._jitter()
        self._lock.release()


class _ShuffledQueue(RunQueue):
    __slots__ = ("_random",)

    def __init__(self, random: Random, capacity: int, overflow: deque[ClaimCell]) -> None:
        super().__init__(capacity, overflow)
        self._random = random

    def put_next(self, cell: ClaimCell) -> None:
        if self._random.random() < 0.5:
            self.put(cell)
        else:
            super().put_next(cell)

    def _take_oldest(self, count: int) -> list[ClaimCell]:
        """Overflow and stolen batches both come this way."""
        batch = super()._take_oldest(count)
        self._random.shuffle(batch)
        return batch


class _JitteryObserver:
    def __init__(self, platform: _JitteryPlatform) -> None:
        self._platform = platform

    def submit(self, task: Task[Any]) -> None:
        pass

    def start(self, task: Task[Any], worker: int) -> None:
        task._scheduler.wake_worker()  # or cheap tasks would stay on one worker, in order
        self._platform.jitter()

    def finish(self, task: Task[Any]) -> None:
        if isinstance(task, EventFuture):
            self._platform.jitter()

    def steal(self, thief: int, victim: int, count: int) -> None:
        self._platform.jitter()
