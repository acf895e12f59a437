"""The executor that `parallel`, `runnext.nn` and `runnext.dask.get` use by default."""

from types import SimpleNamespace
from typing import Any

from runnext.executor import Executor
from runnext.race.modes import is_being_explored
from runnext.race.simulation.platform import calling
from runnext_devices.sync.platform import SYSTEM

_process = SimpleNamespace(default_executor=None)
_lock = SYSTEM.reentrant_lock()  # guards each holder's `default_executor`


def default_executor() -> Executor:
    """The shared executor. It is made on first use, and again after it has been shut down.

    Under `explore` it is the explored one.
    """
    holder = _holder()
    with _lock:
        executor: Executor | None = holder.default_executor
        if executor is None or executor._scheduler.closed:
            executor = holder.default_executor = Executor()
    return executor


def set_default_executor(executor: Executor | None) -> None:
    """Share this executor from now on, or with None, a new one. The one it replaces runs on."""
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"expected a runnext.Executor or None, not {type(executor).__name__}")
    with _lock:
        _holder().default_executor = executor


def _holder() -> Any:
    member = calling.member
    return member.baton if member is not None and is_being_explored() else _process
