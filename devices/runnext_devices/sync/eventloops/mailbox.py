"""Calls from other threads into an event loop, many to one system call."""

from collections import deque
from collections.abc import Callable

Call = Callable[[], object]


class Mailbox:
    """A sender adds its call and then reads the flag; the loop lowers the flag and then reads."""

    __slots__ = ("__weakref__", "_call_soon", "_calls", "_is_due")

    def __init__(self, call_soon: Callable[[Call], object]) -> None:
        self._call_soon = call_soon
        self._calls: deque[Call] = deque()
        self._is_due = False

    def post(self, call: Call) -> None:
        """From any thread. `call` must not raise, and is dropped if the loop has ended."""
        self._calls.append(call)
        if self._is_due:
            return
        try:
            self._is_due = True
            self._call_soon(self._deliver)
        except RuntimeError:  # as both libraries say that their loop has ended
            pass
        except BaseException:
            self._is_due = False
            raise

    def _deliver(self) -> None:
        self._is_due = False
        for _ in range(len(self._calls)):  # later ones have a delivery of their own
            self._calls.popleft()()
