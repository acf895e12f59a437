"""Simulated streams: queues of commands, which run only when a thread waits for one of them.

Of the commands that may legally run next, the timeline takes the one that was issued last, which
leaves every other as late as it can be. With a seed it takes any of them.
"""

import random
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from runnext_devices.host_arrays import Array
from runnext_devices.sync.platform import Platform
from runnext_devices.sync.waiting import Parker


class SimulatedFault(RuntimeError):
    """What the simulated driver raises once the device has failed."""


class StreamEvent:
    def __init__(self, timeline: "Timeline", due: float = 0.0) -> None:
        self._timeline = timeline
        self.due = due  # the host hears of it no earlier
        self.reached = False

    def reach(self) -> None:
        self.reached = True

    def synchronize(self) -> None:
        self._timeline.run_until(self)


class MemoryUse(NamedTuple):
    """The device memory that a kernel or a copy uses, for race mode."""

    name: str
    reads: Sequence[Array] = ()
    writes: Sequence[Array] = ()


class StreamCommand(NamedTuple):
    """A kernel or a copy (`is_work`), the recording of an event, or a wait for `after`."""

    number: int
    queue: "deque[StreamCommand]"
    action: Callable[[], object] | None
    after: StreamEvent | None
    is_work: bool


class Stream:
    def __init__(self, timeline: "Timeline") -> None:
        self._timeline = timeline
        self.steps: deque[StreamCommand] = (
            deque()
        )  # anyone appends; removed under the timeline's lock
        self._busy_until = 0.0  # a lost update only changes the pace

    def __enter__(self) -> None:
        self._timeline.entered.streams.append(self)

    def __exit__(self, *exc_info: object) -> None:
        self._timeline.entered.streams.pop()

    def run(
        self, action: Callable[[], object], seconds: float = 0.0, touch: MemoryUse | None = None
    ) -> None:
        """`action` holds raw memory and no block, as a kernel holds only addresses."""
        self._busy_until = max(self._busy_until, self._timeline.platform.clock()) + seconds
        self._add(action, None, is_work=True)

    def record(self) -> StreamEvent:
        timeline = self._timeline
        stream_event = StreamEvent(
            timeline, max(self._busy_until, timeline.platform.clock()) + timeline.latency
        )
        self._add(stream_event.reach, None)
        return stream_event

    def wait(self, stream_event: StreamEvent) -> None:
        self._busy_until = max(self._busy_until, stream_event.due - self._timeline.latency)
        self._add(None, stream_event)

    def copy_in(self, block: Any, offset: int, pinned: Array) -> None:
        on_device, on_host = _aligned(block, offset, pinned)
        self._copy(on_device, on_host, MemoryUse("a send", writes=[on_device]))

    def copy_out(self, block: Any, offset: int, pinned: Array) -> None:
        on_device, on_host = _aligned(block, offset, pinned)
        self._copy(on_host, on_device, MemoryUse("a receive", reads=[on_device]))

    def copy_across(self, block: Any, source: Any, nbytes: int) -> None:
        here, there = block._bytes()[:nbytes], source._bytes()[:nbytes]
        self._copy(here, there, MemoryUse("a copy between devices", [there], [here]))

    def _copy(self, target: Array, source: Array, touch: MemoryUse) -> None:
        seconds = source.nbytes / self._timeline.bandwidth
        self.run(partial(np.copyto, target, source), seconds, touch)

    def _add(self, action: Any, after: StreamEvent | None, is_work: bool = False) -> None:
        self._timeline.check()
        self.steps.append(
            StreamCommand(next(self._timeline.numbers), self.steps, action, after, is_work)
        )


def _aligned(block: Any, offset: int, pinned: Array) -> tuple[Array, Array]:
    host = pinned.reshape(-1).view(np.uint8)
    return block._bytes()[offset : offset + len(host)], host


class _EnteredStreams(threading.local):
    def __init__(self) -> None:
        self.streams: list[Stream] = []


class Timeline:
    """All the streams of one simulated device."""

    def __init__(
        self, platform: Platform, latency: float, bandwidth: float, seed: int | None
    ) -> None:
        self.platform = platform
        self.latency = latency
        self.bandwidth = bandwidth
        self.numbers = count()
        self.entered = _EnteredStreams()
        self.streams: list[Stream] = []
        self.default_stream = self.new_stream()
        self._lock = platform.reentrant_lock()
        # Guarded by the lock:
        self._random = None if seed is None else random.Random(seed)
        self._fault: str | None = None
        self._work_before_fault: int | None = None
        self._sleepers: list[Parker] = []

    def new_stream(self) -> Stream:
        self.streams.append(stream := Stream(self))
        return stream

    def current_stream(self) -> Stream:
        return self.entered.streams[-1] if self.entered.streams else self.default_stream

    def check(self) -> None:
        if self._fault is not None:
            raise SimulatedFault(self._fault)

    def stall(self, streams: list[Stream]) -> Callable[[], None]:
        """Hold these streams where they are, as a slow kernel would. Returns the way to go on."""
        gate = StreamEvent(self)
        for stream in streams:
            stream.wait(gate)

        def resume() -> None:
            with self._lock:
                gate.reach()
                self._wake_sleepers()

        return resume

    def plan_fault(self, after: int) -> None:
        with self._lock:
            self._work_before_fault = after
            if not after:
                self._break("an injected fault")

    def run_until(self, stream_event: StreamEvent) -> None:
        parker = Parker(self.platform)
        if (delay := stream_event.due - self.platform.clock()) > 0:
            parker.park(delay)
        while not stream_event.reached:
            with self._lock:
                self.check()
                if stream_event.reached or self._take_step():
                    continue
                self._sleepers.append(parker)
            parker.park()

    def _take_step(self) -> bool:
        heads = [stream.steps[0] for stream in [*self.streams] if stream.steps]
        legal = [step for step in heads if step.after is None or step.after.reached]
        if not legal:
            return False
        choose = self._random.choice if self._random else partial(max, key=attrgetter("number"))
        self._perform(choose(legal).queue.popleft())
        return True

    def _perform(self, step: StreamCommand) -> None:
        if step.is_work and self._work_before_fault is not None:
            if not self._work_before_fault:
                self._break("an injected fault")
                return
            self._work_before_fault -= 1
        try:
            if step.action is not None:
                with np.errstate(all="ignore"):
                    step.action()
        except Exception as error:
            self._break(f"a kernel failed: {error!r}")

    def _break(self, reason: str) -> None:
        self._fault = self._fault or reason
        for stream in self.streams:
            stream.steps.clear()
        self._wake_sleepers()

    def _wake_sleepers(self) -> None:
        while self._sleepers:
            self._sleepers.pop().unpark()
