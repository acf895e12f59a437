"""`parallel`. For now it checks its arguments, and runs the function unchanged."""

import inspect
import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from runnext.core.text import label_of, printable
from runnext.defaults import default_executor
from runnext.executor import Executor
from runnext_devices.device import Device

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

DEFAULT_MIN_SIZE = 100_000
_LAZY = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


class Parallel(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def __get__(self, instance: object, owner: type | None = None) -> "Parallel[..., R_co]": ...

    def explain(self) -> str: ...


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Parallel[P, R]: ...


@overload
def parallel(
    fn: Callable[P, R],
    /,
    *,
    executor: Executor | None = None,
    device: Device | str | None = None,
    min_size: int = DEFAULT_MIN_SIZE,
) -> Parallel[P, R]: ...


@overload
def parallel(
    *,
    executor: Executor | None = None,
    device: Device | str | None = None,
    min_size: int = DEFAULT_MIN_SIZE,
) -> _Decorator: ...


def parallel(
    fn: Any = None,
    /,
    *,
    executor: Executor | None = None,
    device: Device | str | None = None,
    min_size: int = DEFAULT_MIN_SIZE,
) -> Any:
    """Decorate a NumPy function. For now it runs unchanged, on the calling thread.

    `executor` defaults to `default_executor()`. A call raises if that executor lacks `device`.
    `min_size` has no effect yet. `f.explain()` says how the function runs.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a runnext.Executor, not {type(executor).__name__}")
    if device is not None and not isinstance(device, Device | str):
        raise TypeError(f"device must be a name or a Device, not {type(device).__name__}")
    _check_size(min_size)
    decorate = partial(_wrap, executor=executor, device=device)
    return decorate if fn is None else decorate(fn)


def _wrap(fn: Any, executor: Executor | None, device: Device | str | None) -> Any:
    if isinstance(fn, staticmethod | classmethod | property):
        raise TypeError(f"put @{type(fn).__name__} above @parallel, not below it")
    if not callable(fn):
        raise TypeError(f"parallel takes a function, not {type(fn).__name__}")
    if any(test(x) for test in _LAZY for x in (fn, type(fn).__call__)):
        raise TypeError(
            f"{label_of(fn)!r} is a generator or async function, which returns before its work"
            " is done; put @parallel on a plain function that it calls"
        )

    @wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if device is not None:
            (executor or default_executor())._dispatcher.devices.find(device)._require_in_use()
        return fn(*args, **kwargs)

    def explain() -> str:
        return f"{printable(label_of(fn))}: runs unchanged, since parallel does not fuse ops yet"

    wrapper.explain = explain  # type: ignore[attr-defined]
    return wrapper


def _check_size(min_size: Any) -> None:
    if isinstance(min_size, float) and min_size.is_integer():  # as in `1e6`
        min_size = int(min_size)
    try:
        size = operator.index(min_size)
    except TypeError:
        raise TypeError(f"min_size must be a whole number of elements, not {min_size!r}") from None
    if size < 0:
        raise ValueError("min_size must not be negative")
