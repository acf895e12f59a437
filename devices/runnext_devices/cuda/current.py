"""Making a card current without opening card 0.

Every thread starts on card 0, and to set a card is to open it. So to go back after a switch
would take memory on a card that the program may never use, or may not be allowed to.
"""

from collections import deque
from collections.abc import Callable, Container
from functools import partial
from typing import Any, TypeVar

from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.service_thread import ServiceThread
from runnext_devices.sync.waiting import Parker

T = TypeVar("T")


class CardScope:
    """`with` is for runnext's own threads, and `call` for any. `opened` holds the cards in use."""

    def __init__(self, cupy: Any, index: int, opened: Container[int]) -> None:
        self._cupy = cupy
        self._index = index
        self._opened = opened
        self._card = cupy.cuda.Device(index)
        self.use: Callable[[], None] = self._card.use
        self._proxy = ServiceThread(SYSTEM, f"runnext-cuda:{index}-proxy", self.use)
        self._calls: deque[Callable[[], None]] = deque()  # anyone appends; the proxy removes
        FORK_HANDLERS.add(self)

    def __enter__(self) -> None:
        if self._cannot_go_back():
            self.use()  # for good
        self._card.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        self._card.__exit__()

    def call(self, fn: Callable[[], T]) -> T:
        """Call `fn` with the card current, on another thread if this one could not go back."""
        cuda = self._cupy.cuda
        # A per-thread default stream cannot be reached from another thread.
        if not self._cannot_go_back() or cuda.get_current_stream(self._index) is cuda.Stream.ptds:
            with self:
                return fn()
        results: list[T] = []
        errors: list[Exception] = []
        done = Parker(SYSTEM)
        self._calls.append(partial(self._answer, fn, results, errors, done))
        self._proxy.call(self._serve)
        done.park()
        if errors:
            raise errors.pop()
        return results.pop()

    def _cannot_go_back(self) -> bool:
        return (
            self._index != 0
            and self._cupy.cuda.runtime.getDevice() == 0
            and 0 not in self._opened
            and not self._cupy.get_default_memory_pool().total_bytes()  # the user's own arrays
        )

    def _answer(
        self, fn: Callable[[], T], results: list[T], errors: list[Exception], done: Parker
    ) -> None:
        try:
            with self:
                results.append(fn())
        except Exception as error:
            errors.append(error)
        done.unpark()

    def _serve(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def _after_fork(self) -> None:
        self._calls = deque()
