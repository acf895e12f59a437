"""Go's channels.

A value goes straight to the oldest blocked receiver, and the oldest blocked sender's value takes
the place that a receive frees. So receivers wait only while the buffer is empty, senders only
while it is full, and no newcomer can overtake either.

Ctrl-C lands only after a call to C, as a function starts, or at the end of a loop's body. At each
such point a value is in the channel or in a local that an `except` clause gives back.

Every operation first checks for cancellation, even if it need not wait, since a stream that never
blocks must stop too.
"""

import _thread
import operator
import sys
from collections import deque
from typing import Any, Generic, NamedTuple, Self, TypeVar

from runnext.core.failure import line_at
from runnext.core.parking import driving_loop, park, wait
from runnext.core.scope import cancellation_point
from runnext.core.settings import seconds_or_none
from runnext.core.text import line_text
from runnext.core.wait_queue import QueuedCase, WaitQueue
from runnext.core.waiter import Waiter
from runnext_devices.sync import forking
from runnext_devices.sync.interrupts import ReentrantLock
from runnext_devices.sync.waiting import this_thread

T = TypeVar("T")

NOTHING: Any = object()  # in place of a value: the receive would have to wait
CLOSED: Any = object()  # likewise: the channel is closed
_NO_BUFFER: Any = ()  # until a value needs one, since a deque is as large as a parked task
_NO_QUEUE = WaitQueue(None)  # likewise, until somebody waits; always empty
# Before Python 3.14, Ctrl-C cannot leave the plain lock held, and that is much the quicker.
_system_lock = _thread.RLock if sys.version_info < (3, 14) else ReentrantLock
_FORK_LOCK = ReentrantLock()


class ChannelClosed(Exception):
    """Raised by a send on a closed channel, and by a receive on one that is closed and empty.

    Its attribute `channel` is that channel, which tells you which case of a `select` raised it.
    """

    channel: "Channel[Any] | None" = None  # which tells the cases of a `select` apart

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**vars(self), "channel": None}


class Channel(Generic[T]):
    """A first-in, first-out queue between tasks, threads and event loops, like Go's channels.

    ```python
    channel = runnext.Channel()
    ex.submit(channel.send, "hello")
    print(channel.receive())  # hello
    ```

    It buffers up to `capacity` values. With the default of 0, each send waits for its receiver.
    `for` and `async for` receive values until it is closed and empty.

    Unlike a wait on a `queue.Queue`, a wait on a channel frees the task's worker and is ended by
    cancellation. It raises `DeadlockError` if nobody is left who could end it. A channel works
    within one process, and cannot be pickled.

    **Raises** `TypeError` if `capacity` is no integer, and `ValueError` if it is negative.
    """

    __slots__ = (
        "__weakref__",
        "_buffer",
        "_capacity",
        "_code",
        "_generation",
        "_is_closed",
        "_lock",
        "_offset",
        "_receivers",
        "_senders",
    )

    def __init__(self, capacity: int = 0) -> None:
        try:
            self._capacity = operator.index(capacity)
        except TypeError:
            raise TypeError(f"capacity must be an integer, not {type(capacity).__name__}") from None
        if self._capacity < 0:
            raise ValueError(f"capacity must be 0 or more, not {capacity}")
        caller = sys._getframe()
        while caller.f_back is not None and caller.f_globals.get("__name__") in _NOT_THE_CALLER:
            caller = caller.f_back
        self._code, self._offset = caller.f_code, caller.f_lasti
        del caller  # it may be this frame
        # Guarded by the lock, as are the two queues:
        self._buffer: deque[T] = _NO_BUFFER
        self._is_closed = False
        self._begin()

    def send(self, value: T, timeout: float | None = None) -> None:
        """Block until a receiver or the buffer takes `value`.

        **Raises** `ChannelClosed` if the channel is closed, `TimeoutError` after `timeout` seconds,
        and `CancelledError` if the caller is cancelled. In each case the value has not been sent.
        With `timeout=0` it never blocks.
        """
        if timeout is not None:
            timeout = seconds_or_none("timeout", timeout)
        scope = cancellation_point()
        outcome = self._try_send(value)
        if outcome is NOTHING:
            self._check_may_block(timeout)
            outcome = wait((Send(self, value),), scope, timeout).value
        if outcome is CLOSED:
            raise self._closed_error()

    def receive(self, timeout: float | None = None) -> T:
        """Block until there is a value, and return the oldest.

        **Raises** `ChannelClosed` once the channel is closed and empty, `TimeoutError` after
        `timeout` seconds, and `CancelledError` if the caller is cancelled. With `timeout=0` it
        never blocks.
        """
        if timeout is not None:
            timeout = seconds_or_none("timeout", timeout)
        scope = cancellation_point()
        value: T = self._try_receive()
        if value is NOTHING:
            self._check_may_block(timeout)
            value = wait((Receive(self),), scope, timeout).value
        if value is CLOSED:
            raise self._closed_error()
        return value

    async def asend(self, value: T, timeout: float | None = None) -> None:
        """Like `send`, for an `async def` task, trio or asyncio. It blocks no thread."""
        if timeout is not None:
            timeout = seconds_or_none("timeout", timeout)
        if (loop := driving_loop()) is not None:
            await loop.checkpoint()
        scope = cancellation_point()
        outcome = self._try_send(value)
        if outcome is NOTHING:
            outcome = (await park((Send(self, value),), scope, timeout, loop)).value
        if outcome is CLOSED:
            raise self._closed_error()

    async def areceive(self, timeout: float | None = None) -> T:
        """Like `receive`, for an `async def` task, trio or asyncio. It blocks no thread."""
        if timeout is not None:
            timeout = seconds_or_none("timeout", timeout)
        if (loop := driving_loop()) is not None:
            await loop.checkpoint()
        scope = cancellation_point()
        value: T = self._try_receive()
        if value is NOTHING:
            value = (await park((Receive(self),), scope, timeout, loop)).value
        if value is CLOSED:
            raise self._closed_error()
        return value

    def sending(self, value: T) -> "Sending":
        """Return a case for `select` that sends `value`. Nothing is sent unless it is chosen."""
        return Sending(self, value)

    def close(self) -> None:
        """Refuse further values. It is safe to close a channel twice.

        Senders get `ChannelClosed` at once, including those that are blocked. Receivers get the
        buffered values first.
        """
        served: list[QueuedCase] = []
        try:
            self._serve_all(served)
            for case in served:
                case.waiter.set()
        except BaseException:
            self._serve_all(served)
            for case in served:
                case.waiter.set_again()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.receive()
        except ChannelClosed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.areceive()
        except ChannelClosed:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        state = f"{len(self._buffer):,} of {self._capacity:,}" + ", closed" * self._is_closed
        return f"<Channel made at {self._place()}, {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a channel works within one process, and cannot be pickled or copied")

    def _try_send(self, value: T) -> Any:
        """Send without waiting. Returns None if it did, or else `NOTHING` or `CLOSED`."""
        if self._generation != forking.generation:
            self._after_fork()
        receiver, lock = None, self._lock
        try:
            try:  # `with` takes twice as long, which is a fifth of a send
                lock.acquire()
                has_room = len(self._buffer) < self._capacity
                if has_room and self._buffer is _NO_BUFFER:
                    self._make_buffer()
                # A signal handler may find a receiver beside a value, or close it inside `serve`.
                if self._receivers.first is not None and not self._buffer:
                    receiver = self._receivers.serve(value)
                if receiver is None:
                    if self._is_closed:
                        return CLOSED
                    return self._buffer.append(value) if has_room else NOTHING
            finally:
                try:
                    lock.release()
                except RuntimeError:  # Ctrl-C came while it waited for the lock
                    pass
            receiver.waiter.set()
        except BaseException:
            if receiver is not None:
                receiver.waiter.set_again()
            raise
        return None

    def _try_receive(self) -> Any:
        """Receive without waiting. Returns the value, or else `NOTHING` or `CLOSED`."""
        if self._generation != forking.generation:
            self._after_fork()
        value, sender, lock = NOTHING, None, self._lock
        try:
            try:
                lock.acquire()
                # A value that was given back may have overfilled the buffer.
                if self._senders.first is not None and len(self._buffer) <= self._capacity:
                    sender = self._senders.serve(None)
                buffer = self._buffer
                if sender is not None and not buffer:
                    value = sender.sent
                else:
                    if sender is not None:
                        buffer.append(sender.sent)
                    if buffer:
                        value = buffer[0]
                        del buffer[0]
                    elif self._is_closed:
                        value = CLOSED
            finally:
                try:
                    lock.release()
                except RuntimeError:  # Ctrl-C came while it waited for the lock
                    pass
            if sender is not None:
                sender.waiter.set()
        except BaseException:
            if sender is not None:
                sender.waiter.set_again()
            self._give_back(value)
            raise
        return value

    def _give_back(self, value: T) -> None:
        """Put back a value that Ctrl-C kept from its receiver: first, even if full or closed."""
        if value is NOTHING or value is CLOSED:
            return
        self._after_fork()
        with self._lock:
            if (receiver := self._receivers.serve(value)) is None:
                self._make_buffer()
                self._buffer.appendleft(value)
                return
        receiver.waiter.set()

    def _make_buffer(self) -> None:
        buffer = deque[T]()
        if self._buffer is _NO_BUFFER:  # asked last, as a signal handler may have sent meanwhile
            self._buffer = buffer

    def _serve_all(self, served: list[QueuedCase]) -> None:
        self._after_fork()
        with self._lock:
            self._is_closed = True
            _serve_closed(self._receivers, served)
            _serve_closed(self._senders, served)

    def _check_may_block(self, timeout: float | None) -> None:
        """Refuse to wait while this thread holds the lock, since nobody could end that wait."""
        if (timeout is None or timeout > 0) and getattr(self._lock, "_is_owned", bool)():
            raise RuntimeError(
                "a signal handler or a finalizer cannot wait on the channel that it has "
                "interrupted; pass timeout=0, or close the channel"
            )

    def _closed_error(self) -> ChannelClosed:
        cancellation_point()  # a cancelled sender's clean-up must not look like the end of its data
        error = ChannelClosed(f"{self._label()} is closed")
        error.channel = self
        return error

    def _label(self) -> str:
        return f"the channel made at {self._place()}"

    def _place(self) -> str:
        return line_text(self._code.co_filename, line_at(self._code, self._offset))

    def _after_fork(self) -> None:
        """A child keeps the buffer. The waiters are the parent's.

        This is left to its first use there, as a list of all channels would add a third to each.
        """
        if self._generation != forking.generation:
            with _FORK_LOCK:
                if self._generation != forking.generation:
                    self._begin()

    def _begin(self) -> None:
        platform = this_thread.platform
        self._lock: Any = _system_lock() if platform is None else platform.reentrant_lock()
        self._receivers, self._senders = _NO_QUEUE, _NO_QUEUE
        self._generation = forking.generation  # last, as other threads then use the rest


_NOT_THE_CALLER = (__name__, "typing")  # `Channel[int]()` comes through the latter


def _serve_closed(queue: WaitQueue, served: list[QueuedCase]) -> None:
    while (case := queue.serve(CLOSED)) is not None:
        served.append(case)


class Sending(NamedTuple):
    channel: Channel[Any]
    value: Any


class Send(QueuedCase):
    __slots__ = ("channel", "sent")

    def __init__(self, channel: Channel[Any], sent: Any, outcome: tuple[int] = (0,)) -> None:
        self.channel = channel
        self.sent = sent
        self.outcome = outcome
        self.queue = None

    def attempt(self) -> bool:
        self.value = self.channel._try_send(self.sent)
        return self.value is not NOTHING

    def is_ready(self, waiter: Waiter | None = None) -> bool:
        channel = self.channel
        if len(channel._buffer) < channel._capacity or channel._is_closed:
            return True
        return channel._receivers.first is not None and channel._receivers.has_partner_for(waiter)

    def enlist(self, waiter: Waiter) -> bool:
        channel = self.channel
        with channel._lock:
            if channel._senders is _NO_QUEUE:
                channel._senders = WaitQueue(channel._lock)
            return self.join(channel._senders, waiter)

    def describe(self) -> str:
        return f"to send to {self.channel._label()}"


class Receive(QueuedCase):
    __slots__ = ("channel",)

    def __init__(self, channel: Channel[Any], outcome: tuple[int] = (0,)) -> None:
        self.channel = channel
        self.outcome = outcome
        self.queue = None

    def attempt(self) -> bool:
        self.value = self.channel._try_receive()
        return self.value is not NOTHING

    def is_ready(self, waiter: Waiter | None = None) -> bool:
        channel = self.channel
        if channel._buffer or channel._is_closed:
            return True
        return channel._senders.first is not None and channel._senders.has_partner_for(waiter)

    def enlist(self, waiter: Waiter) -> bool:
        channel = self.channel
        with channel._lock:
            if channel._receivers is _NO_QUEUE:
                channel._receivers = WaitQueue(channel._lock)
            return self.join(channel._receivers, waiter)

    def undo(self) -> None:
        self.channel._give_back(self.value)

    def describe(self) -> str:
        return f"to receive from {self.channel._label()}"
