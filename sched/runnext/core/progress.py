"""Counting tasks for a progress bar. `progress_display.py` draws it.

Each bar is drawn by a thread of its own. So a stuck terminal stops no task, and no worker waits for
a lock of rich's that Ctrl-C has left held.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from runnext.core.future import Dependency, Future
from runnext.core.process import PROCESS
from runnext.core.scope import Scope
from runnext.core.text import printable
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import Parker, as_bystander

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_REDRAW_SECONDS = 0.1
_PATIENCE = 0.2  # for the last drawing, which a full pipe could hold up for ever


def title_of(progress: bool | str) -> str | None:
    """Check a `progress=` argument. Return the bar's title as plain text, or None for no bar."""
    if isinstance(progress, str):
        return printable(progress)
    if progress not in (True, False, None):
        raise TypeError(f"progress must be True, False or a title, not {progress!r}")
    return "" if progress else None


class Bar:
    """The counts of one bar, and the thread that draws it."""

    def __init__(self, title: str) -> None:
        self._title = title
        # Anyone appends to these, and the drawing thread takes from them.
        self.added: deque[None] = deque()
        self.ended: deque[None] = deque()
        self._is_closed = False  # only ever raised
        self._wake, self._drawn = Parker(SYSTEM), Parker(SYSTEM)

    def show(self, items: Iterable[Any] = ()) -> None:
        """Begin to draw, and count each of `items` as it ends."""
        from runnext.core.progress_display import shown_bar  # `import runnext` must not load rich

        for item in items:
            self.added.append(None)
            futures = item._unfinished() if isinstance(item, Dependency) else ()
            if not (futures and futures[-1]._listen(self)):
                self.ended.append(None)
        # No daemon, which could hold the stream's lock as Python exits.
        draw = partial(self._draw, shown_bar(self._title, sys.stderr))
        SYSTEM.start_thread(draw, "runnext-progress", daemon=False)

    def gather(self, *values: Any) -> list[Any]:
        self.ended += len(values) * [None]  # an item's listeners may not all have heard yet
        self.close()
        return list(values)

    gather.__qualname__ = "gather"  # its task's name

    def close(self) -> None:
        """Returns once it is drawn for the last time, so that later output comes below it."""
        was_closed, self._is_closed = self._is_closed, True
        self._wake.unpark()
        if not was_closed:
            self._drawn.park(_PATIENCE)

    def _on_done(self, future: Future[Any]) -> None:
        self.ended.append(None)

    def _draw(self, shown: AbstractContextManager[Callable[[int, int], None]]) -> None:
        try:
            total = ended = 0
            with shown as redraw, as_bystander():
                while True:
                    is_last = self._is_closed or PROCESS.is_exiting
                    ended += _take_all(self.ended)
                    total += _take_all(self.added)
                    redraw(min(ended, total), total)
                    if is_last:
                        break
                    self._wake.park(_REDRAW_SECONDS)
        except (OSError, ValueError):  # the stream is closed
            pass
        finally:
            self._drawn.unpark()


class ShownScope(Scope):
    """The scope of a group with a bar. It counts the members as they come and go."""

    def __init__(self, scheduler: "Scheduler", title: str) -> None:
        super().__init__(scheduler)
        self._bar = Bar(title)
        self._counted: dict[Future[Any], bool] = {}  # whoever removes a member counts its end

    def open(self) -> None:
        super().open()
        self._bar.show()

    def close(self) -> None:
        super().close()
        for member in [*self._counted]:
            if member._done and self._counted.pop(member, False):  # its worker has yet to say so
                self._bar.ended.append(None)
        self._bar.close()

    def watch(self, member: Future[Any]) -> None:
        self._counted[member] = True
        self._bar.added.append(None)
        super().watch(member)

    def _on_done(self, member: Future[Any]) -> None:
        if self._counted.pop(member, False):
            self._bar.ended.append(None)
        super()._on_done(member)


def _take_all(marks: deque[None]) -> int:
    count = len(marks)
    for _ in range(count):
        marks.popleft()
    return count
