"""Making room on a device: wait for work in flight, then evict what was used least recently.

An evicted buffer keeps its bytes on the host, and the next launch that needs it sends them back.
Tensors never see this, so no op can lose an input between its placement and its launch.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from runnext_devices.device import DeviceError
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import Stream, allocate
from runnext_devices.streams.staging import Downloader
from runnext_devices.streams.submission import Job, SubmissionQueue
from runnext_devices.sync.waiting import Parker, this_thread

T = TypeVar("T")

# A failed allocation costs CuPy a collection and a device-wide wait, so free a good part at once.
_EVICTED_SHARE = 1 / 16
_MAX_ROOM_REQUESTS = 8  # times that others may snatch the room made for a user's function


class DeviceMemoryError(DeviceError, MemoryError):
    """Work does not fit in a device's memory. The device stays in use."""


class MemoryNeed(NamedTuple):
    """The device memory that one kernel, send or allocation needs all at once."""

    name: str
    inputs: Sequence[StreamBuffer]
    new: Sequence[int]  # the bytes of each result
    wait_for_functions: bool = True  # False if a user's function asks: it would wait for itself

    def input_sizes(self) -> list[int]:
        return [buffer.nbytes for buffer in dict.fromkeys(self.inputs)]

    def describe(self) -> str:
        inputs, new = self.input_sizes(), self.new
        if not inputs or not new:
            return f"{_listed([*inputs, *new])} bytes"
        return f"{_listed(inputs)} bytes for its inputs and {_listed(new)} for its results"


class Evictor:
    """Used by the submission thread, except where a method says otherwise."""

    def __init__(
        self,
        context: DeviceContext,
        submissions: SubmissionQueue,
        downloader: Downloader,
        stream: Stream,
        drains: Sequence[Callable[[], None]],
    ) -> None:
        self._context = context
        self._submissions = submissions
        self._downloader = downloader
        self._stream = stream
        self._drains = drains
        self.clock = 0  # counts uses
        # Anyone adds or removes. In order, so that ties do not go by address.
        self._buffers: dict[weakref.ref[StreamBuffer], None] = {}
        # Users' functions that hold memory and are not waiting. Each removes itself, then unparks.
        self.functions: set[object] = set()
        self._room_requests: deque[Job] = deque()  # anyone appends
        self._parker = Parker(context.platform)

    def track(self, buffer: StreamBuffer) -> None:
        """From any thread: count this buffer among those that may be evicted."""
        buffer.last_use = self.clock
        self._buffers[weakref.ref(buffer, self._buffers.pop)] = None

    def dismiss(self, function: object) -> None:
        """From any thread: a user's function has ended or is blocked, so do not wait for it."""
        self.functions.discard(function)
        self._parker.unpark()

    def require_fit(self, need: MemoryNeed) -> None:
        """Raise if it would not fit even on an empty device."""
        capacity = self._context.driver.capacity()
        if sum(need.input_sizes()) + sum(need.new) > capacity:
            raise DeviceMemoryError(
                f"{need.name!r} can never fit on {self._context.name}, which has {capacity:,} "
                f"bytes: it needs {need.describe()}. Split the work into chunks"
            )

    def with_room(self, attempt: Callable[[], None], need: MemoryNeed) -> None:
        """Call `attempt`, and `retry` it if it runs out of memory."""
        try:
            return attempt()
        except MemoryError:
            pass  # leave the handler first, as the error's frames hold device memory
        self.retry(attempt, need)

    def retry(self, attempt: Callable[[], None], need: MemoryNeed) -> None:
        """Make room and repeat `attempt`, which must have no effect if it runs out of memory."""
        for _ in self._remedies(need):
            self._trim()  # the pool would not give way to a library, or to another stream
            try:
                return attempt()
            except MemoryError as error:
                shortage = str(error)
        raise DeviceMemoryError(
            f"{need.name!r} does not fit on {self._context.name} with every other tensor evicted: "
            f"it needs {need.describe()}, and scratch space ({shortage})"
        )

    def keep_headroom(self, keep: Sequence[StreamBuffer], always: bool = False) -> None:
        """Leave the libraries some memory, as far as that can be done. Never raises.

        Asking the driver is slow, so unless `always` it asks only once the pool has grown.
        """
        driver = self._context.driver
        try:
            if not (always or driver.has_grown()) or not driver.missing_headroom():
                return
            self._drain()
            self._trim()
            spare = sum(x.nbytes for x in self._evictable() if x not in keep)
            # If others have filled the card, evicting would be in vain.
            while 0 < (missing := driver.missing_headroom()) <= spare:
                if not self._evict(0, keep, at_least=missing):
                    return
                self._trim()
        except Exception as error:
            self._context.diagnose(error)

    def retry_on_oom(self, attempt: Callable[[], T], nbytes: int) -> T:
        """From a user's thread: have room made whenever `attempt` lacks it."""
        for _ in range(_MAX_ROOM_REQUESTS):
            try:
                return attempt()
            except MemoryError:
                pass
            self._request_room(nbytes)
        try:
            return attempt()
        except MemoryError as error:
            raise DeviceMemoryError(f"{self._context.name} has no room left: {error}") from None

    def has_room(self, nbytes: int) -> bool:
        """From any thread: whether evicting could free that much, as things stand."""
        missing = nbytes - self._context.driver.free()
        return missing <= 0 or missing <= sum(buffer.nbytes for buffer in self._evictable())

    def _request_room(self, nbytes: int) -> None:
        answered = self._context.event()
        # A pool keeps each stream's gaps for that stream, so room on another is of no use.
        stream = self._context.driver.current_stream()

        def trial() -> None:
            with self._context.using(stream):
                allocate(self._context.driver, nbytes)

        def make_room() -> None:
            try:
                self.with_room(
                    trial, MemoryNeed("allocation", (), [nbytes], wait_for_functions=False)
                )
                answered.settle()
            except Exception as error:
                answered.settle(error)

        # The submission thread may be waiting for this very function, and not see its backlog.
        self._room_requests.append(make_room)
        self._parker.unpark()
        self._submissions.queue(self._serve_room_requests)
        on_block, this_thread.on_block = this_thread.on_block, None
        try:
            answered.wait()
        finally:
            this_thread.on_block = on_block

    def _serve_room_requests(self) -> None:
        while self._room_requests:
            self._room_requests.popleft()()

    def _remedies(self, need: MemoryNeed) -> Iterator[None]:
        """Frees memory in ever more costly ways, and yields whenever an attempt is worth making."""
        self.require_fit(need)
        _, inputs, new, wait_for_functions = need
        while True:
            is_held = wait_for_functions and bool(self.functions)
            self._drain()
            yield
            missing = sum(new) + sum(x.nbytes for x in inputs if x.block is None)
            while self._evict(missing, inputs):
                yield
            if not is_held:
                break
            while self.functions:
                self._serve_room_requests()
                self._parker.park()
        # An input may be a small piece of a large cached block, which the pool cannot release.
        self._drain()
        if self._move_out(
            [x for x in dict.fromkeys(inputs) if x.block is not None and x.evictable]
        ):
            yield

    def _drain(self) -> None:
        for drain in self._drains:
            drain()

    def _trim(self) -> None:
        with self._context.using(self._stream):
            self._context.driver.trim()

    def _evictable(self) -> list[StreamBuffer]:
        return [
            buffer
            for ref in [*self._buffers]
            if (buffer := ref()) is not None and buffer.block is not None and buffer.evictable
        ]

    def _evict(self, nbytes: int, keep: Sequence[StreamBuffer], at_least: int = 0) -> bool:
        """Try to leave that much free. Returns False if there is nothing left to move."""
        resident = self._evictable()
        capacity, kept, victims = self._context.driver.capacity(), set(keep), []
        # At the least: others may hold memory too, and then the next attempt asks again.
        shortfall = nbytes + sum(buffer.nbytes for buffer in resident) - capacity
        wanted = max(shortfall, at_least, capacity * _EVICTED_SHARE)
        for buffer in sorted(resident, key=attrgetter("last_use")):
            if wanted > 0 and buffer not in kept:
                victims.append(buffer)
                wanted -= buffer.nbytes
        return self._move_out(victims)

    def _move_out(self, victims: Sequence[StreamBuffer]) -> bool:
        """Copy these to the host, unless they have a copy there, and free their blocks."""
        copies = []
        for buffer in victims:
            if buffer.spill is None and buffer.error is None:
                spill, event = np.empty(buffer.nbytes, np.uint8), self._context.event()
                self._downloader.download(buffer, spill, event)
                copies.append((buffer, spill, event))
        for buffer, spill, event in copies:
            event.wait()
            buffer.spill = spill
        for buffer in victims:
            buffer.block = buffer.last_write = None
        self._context.stats.evictions += len(victims)
        return bool(victims)


def _listed(sizes: Sequence[int]) -> str:
    return " + ".join(f"{size:,}" for size in sizes) if len(sizes) <= 4 else f"{sum(sizes):,}"
