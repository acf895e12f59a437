"""Completion events."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from runnext_devices.sync import forking
from runnext_devices.sync.awaiting import until_done
from runnext_devices.sync.callbacks import run_callback
from runnext_devices.sync.interrupts import withdraw
from runnext_devices.sync.platform import SYSTEM, Platform
from runnext_devices.sync.waiting import Latch, this_thread


class Event:
    """The completion of some work, such as a transfer or a kernel on a device.

    An event begins as pending, and *settles* exactly once, as done or as failed. You can wait for
    it, await it, add a callback, or pass it to `select`, `gather` or `options(after=...)`. Unlike a
    `threading.Event`, it cannot be cleared. `Event()` makes a pending one, which `settle`
    completes.
    """

    __slots__ = ("__weakref__", "_callbacks", "_generation", "_outcomes", "_platform", "_wakers")

    def __init__(self, *, _platform: Platform = SYSTEM) -> None:
        self._platform = _platform
        self._generation = forking.generation
        # Every settler appends its outcome, and the first entry counts.
        self._outcomes: list[list[BaseException | None]] = []
        # Whoever removes an entry from either calls it.
        self._wakers: list[Callable[[], None]] = []
        self._callbacks: list[Callable[[], None]] = []

    def done(self) -> bool:
        """Return whether the event has settled, as done or as failed."""
        if not self._outcomes and self._generation != forking.generation:
            # With no callback, as those are the parent's to run.
            self._outcomes.append([RuntimeError("the event was pending when the process forked")])
        return bool(self._outcomes)

    _has_settled = done  # for runnext's own code, since in race mode `done` ends a step

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the event settles and return `True`, or `False` after `timeout` seconds.

        If the event has failed, this raises its error. A task frees its worker while it waits.
        """
        if not self._wait(timeout):
            return False
        error = self._error()
        if error is None:
            return True
        try:
            raise error
        finally:
            del self, error  # the traceback holds this frame

    def add_done_callback(self, fn: Callable[["Event"], object]) -> None:
        """Call `fn(event)` once the event has settled, or at once if it already has.

        An exception from `fn` is logged.
        """
        self._register(self._callbacks, partial(run_callback, fn, self))

    def settle(self, error: BaseException | None = None) -> bool:
        """Mark the event as done, or as failed with `error`, and wake those who wait for it.

        Only the first call has an effect, and only that call returns `True`. Any thread may call
        it.
        """
        outcome = [error]
        wakers = None
        try:
            self._outcomes.append(outcome)
            if self._outcomes[0] is not outcome:
                return False
            if self._wakers:
                wakers = [*self._wakers]
                _call_each(self._wakers)
        except BaseException:  # Ctrl-C; a wake-up can be repeated
            for wake in wakers or [*self._wakers]:
                wake()
            raise
        if self._callbacks:
            self._run_callbacks()
        return True

    def __await__(self) -> Generator[Any, None, None]:
        yield from until_done(self)
        try:
            self.wait()
        finally:
            del self

    def __repr__(self) -> str:
        if not self._outcomes:
            return "<Event pending>"
        error = self._error()
        return "<Event done>" if error is None else f"<Event failed: {error!r}>"

    def _error(self) -> BaseException | None:
        return self._outcomes[0][0]

    def _wait(self, timeout: float | None = None) -> bool:
        """Like `wait`, but a failure is not raised."""
        if self._outcomes:
            return True
        latch = Latch(self._platform)
        unsubscribe = self._subscribe(latch.set)
        try:
            return latch.wait(timeout)
        finally:
            unsubscribe()

    def _follow(self, settled: "Event") -> None:
        self.settle(settled._error())

    def _run_callbacks(self) -> None:
        run = partial(_call_each, self._callbacks)
        if this_thread.serves_device:  # a callback that waited here could wait for ever
            try:
                self._platform.start_thread(run, "runnext-callbacks", daemon=True)
                return
            except RuntimeError:
                pass
        run()

    def _subscribe(self, wake: Callable[[], None]) -> Callable[[], object]:
        self._register(self._wakers, wake)
        return partial(withdraw, self._wakers, wake)

    def _register(self, entries: list[Callable[[], None]], entry: Callable[[], None]) -> None:
        entries.append(entry)
        if self._has_settled() and withdraw(entries, entry):
            entry()


def _call_each(entries: list[Callable[[], None]]) -> None:
    entries.reverse()
    while entries:
        try:
            entry = entries.pop()
        except IndexError:
            break
        entry()
