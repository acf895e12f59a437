"""The executor that `parallel`, `runnext.nn` and `runnext.dask.get` use by default."""

from types import SimpleNamespace
from typing import Any

from runnext.executor import Executor
from runnext.race.modes import is_being_explored
from runnext.race.platform import calling
from runnext_devices.sync.platform import SYSTEM

_process = SimpleNamespace(default_executor=None)
_lock = SYSTEM.reentrant_lock()  # guards each holder's `default_executor`


def default_executor() -> Executor:
    """Return the executor that runnext uses where none is given, as in `parallel` and `runnext.nn`.

    It is made with default settings on first use, and again if it has been shut down. In a program
    that `explore` runs, it is the executor under test.
    """
    holder = _holder()
    with _lock:
        executor: Executor | None = holder.default_executor
        if executor is None or executor._scheduler.closed:
            executor = holder.default_executor = Executor()
    return executor


def set_default_executor(executor: Executor | None) -> None:
    """Make `executor` the one that `default_executor` returns from now on.

    With `None`, a new one is made on next use. The executor that is replaced is not shut down.

    **Raises** `TypeError` if `executor` is neither a `runnext.Executor` nor `None`.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"expected a runnext.Executor or None, not {type(executor).__name__}")
    with _lock:
        _holder().default_executor = executor


def _holder() -> Any:
    """Each explored run has a default executor of its own."""
    member = calling.managed
    return member.platform if member is not None and is_being_explored() else _process
