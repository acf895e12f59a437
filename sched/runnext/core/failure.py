"""What a failed future holds: where its error came from, and whether anyone has seen it."""

import atexit
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import wraps
from itertools import islice
from traceback import walk_tb
from types import CodeType, TracebackType
from typing import Any, TypeVar, cast

from runnext.core.deadlock import DeadlockError
from runnext.core.text import line_text
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.interrupts import pop_into
from runnext_devices.sync.weak_registry import WeakRegistry

F = TypeVar("F", bound=Callable[..., Any])

_TASK_NOTE = "raised by the task "


class Failure:
    """Shared by a future and all that fail with it, so that reading any of them counts."""

    __slots__ = ("__weakref__", "is_read", "traceback")

    def __init__(self, traceback: TracebackType | None) -> None:
        self.traceback = traceback  # as it was then, since every raise lengthens the error's own
        self.is_read = False  # only ever raised


class WatchedFailure(Failure):
    """Logs its error if it is dropped, or the process ends, with nobody having read it."""

    __slots__ = ("_error", "label")

    def __init__(self, error: BaseException, label: str) -> None:
        super().__init__(error.__traceback__)
        self._error = error
        self.label = label
        _watched.add(self)
        FORK_HANDLERS.add(self)

    def log_if_unread(self) -> None:
        if not getattr(self, "is_read", True):  # Ctrl-C may have cut `__init__` short
            self.is_read = True
            logs_left = self._error._logs_left if type(self._error) is DeadlockError else None
            if logs_left is not None and not pop_into([], logs_left):
                return  # the same deadlock has been logged for other tasks
            details = (type(self._error), self._error, self.traceback)
            logger.error("%r failed, and nobody read its error", self.label, exc_info=details)

    __del__ = log_if_unread

    def _after_fork(self) -> None:
        self.is_read = True  # it is the parent's to report


def line_at(code: CodeType, offset: int) -> int | None:
    return next((line for _, end, line in code.co_lines() if offset < end), None)


def note_task(error: BaseException, label: str, code: CodeType, offset: int) -> None:
    """Name the first task that an error leaves. Those that pass it on are in its traceback."""
    place = line_text(code.co_filename, line_at(code, offset))
    try:
        if not any(note.startswith(_TASK_NOTE) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_TASK_NOTE}{label!r}, submitted at {place}")
    except Exception:
        pass  # a frozen dataclass takes no notes


def without_cycle(method: F) -> F:
    """Decorate a method that raises an error which its object holds.

    The error's traceback would hold the method's frames, and those the object, in a reference
    cycle.
    """

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            _clear_frames(error, method.__globals__["__package__"])
            raise

    return cast("F", call)


def _clear_frames(error: BaseException, package: str) -> None:
    """Clear the leading frames that are in the same subpackage of `runnext` as `package`."""
    for frame, _ in islice(walk_tb(error.__traceback__), 1, None):  # the first is still running
        if str(frame.f_globals.get("__package__")).split(".")[:2] != package.split(".")[:2]:
            break
        frame.clear()


@atexit.register
def _log_the_rest() -> None:
    for failure in _watched.members():
        failure.log_if_unread()


_watched: WeakRegistry[WatchedFailure] = WeakRegistry()


def safe_to_raise(error: BaseException) -> BaseException:
    """`StopIteration` would end an awaiting coroutine or a `map` iterator as if all were well."""
    if not isinstance(error, StopIteration):
        return error
    wrapper = RuntimeError("task raised StopIteration")
    wrapper.__cause__ = error
    return wrapper


def without_cancellations(error: BaseException | None) -> BaseException | None:
    """What is left of `error` without its `CancelledError`s, which an exception group may wrap."""
    if isinstance(error, BaseExceptionGroup) and error.subgroup(CancelledError):
        return error.split(CancelledError)[1]
    return None if isinstance(error, CancelledError) else error
