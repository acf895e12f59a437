"""Steps that Ctrl-C cannot cut in two.

Python raises a signal's exception as a function starts, at the end of a loop's body, and
after a call to C, but never inside one. So `x = take()` can lose what it took, while
`xs.extend(map(take, ...))` cannot. It only ever lands in the main thread.

On Python 3.14, a loop whose body ends in an `if` (a comprehension's filter too) jumps back with
no handler, so Ctrl-C there skips the `with` or `try` around it. Such a loop goes in a function.
"""

import _thread
import sys
import threading
from collections.abc import Container
from contextvars import Context
from itertools import compress
from operator import attrgetter
from traceback import walk_stack
from types import CodeType
from typing import Any

from runnext_devices.sync.forking import FORK_HANDLERS


def pop_into(taken: list[Any], cell: list[Any]) -> bool:
    """Move the cell's item, if it has one, so that it is always in one list or the other."""
    try:
        taken.extend(map(list.pop, (cell,)))
    except IndexError:
        return False
    return True


def withdraw(entries: list[Any], entry: object) -> bool:
    """False if another thread has taken it out first."""
    try:
        entries.remove(entry)
    except ValueError:
        return False
    return True


class ReentrantLock(_thread.RLock):  # type: ignore[misc]
    """Never left held by Ctrl-C or by fork. On Python 3.14, `with` a plain lock can be."""

    def __init__(self) -> None:
        FORK_HANDLERS.add(self)

    def __enter__(self) -> bool:  # type: ignore[override]
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, (True,)))
        except BaseException:
            if taken:
                self.release()
            raise
        return True

    def _after_fork(self) -> None:
        self._at_fork_reinit()  # type: ignore[attr-defined]


def start(thread: threading.Thread) -> None:
    """Start it with no context variables. After Ctrl-C it may start or not, but is never stuck."""
    if threading.get_ident() != threading.main_thread().ident:
        Context().run(thread.start)
        return
    # Interrupted, `Thread.start` can leave a lock held that the new thread needs.
    errors: list[BaseException] = []
    started = threading.Lock()
    started.acquire()

    def starter() -> None:
        try:
            thread.start()
        except BaseException as error:
            errors.append(error)
        started.release()

    _thread.start_new_thread(starter, ())
    started.acquire()
    if errors:
        raise errors.pop()


def is_inside(methods: Container[CodeType], owners: Container[object]) -> bool:
    """Whether this thread is in the middle of one of those methods, of one of those objects."""
    frames = dict(walk_stack(sys._getframe(1)))
    # No loop of ours goes over the whole stack, so a replay takes the same steps at any depth.
    matches = map(methods.__contains__, map(attrgetter("f_code"), frames))
    return any(frame.f_locals["self"] in owners for frame in compress(frames, matches))
