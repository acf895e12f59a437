"""Keeps the standard primitives and the user's lines intercepted for as long as a run needs it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from runnext.race.simulation.lines import tracing
from runnext.race.simulation.primitives import (
    clocks,
    locks,  # noqa: F401
    patches,
    threads,  # noqa: F401
)
from runnext.race.switching import Switching
from runnext_devices.sync.platform import SYSTEM

_lock = SYSTEM.reentrant_lock()


class _Shared:
    """Entered for its first user, and left after its last. The lock guards it."""

    def __init__(self, install: Callable[[], AbstractContextManager[None]]) -> None:
        self._install = install
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with _lock:
            if not self._users:
                self._undo.enter_context(self._install())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_PATCHES, _CLOCKS, _TRACING = map(_Shared, (patches.installed, clocks.installed, tracing.installed))


@contextmanager
def intercepting(switching: Switching) -> Iterator[None]:
    """Nests. A search holds it across its runs, which would each have to install it anew."""
    with ExitStack() as stack:
        stack.enter_context(_PATCHES)
        if switching.switch != "tasks":
            stack.enter_context(_CLOCKS)
            stack.enter_context(_TRACING)
            with _lock:
                tracing.include(switching.include)
        yield
