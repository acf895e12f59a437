"""`parallel`: its arguments, and the wrapper that calls the function's rewritten form."""

import inspect
import logging
import operator
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from runnext.core.lowlevel import label_of, printable
from runnext.executor import Executor
from runnext.regions.explaining import explain
from runnext.regions.functions import Form, Functions
from runnext.regions.options import Options
from runnext.regions.syntax import package_of
from runnext.tracing.whole_process import explain_at_exit
from runnext_devices.device import Device

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

DEFAULT_MIN_SIZE = 2048
_LAZY = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
# From Python 3.12, debuggers and coverage tools may watch through `sys.monitoring`.
_tool = getattr(getattr(sys, "monitoring", None), "get_tool", None)
_DEBUGGER, _COVERAGE = 0, 1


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
    """Decorate a NumPy function, so that its array statements run fused on every worker.

    `executor` defaults to `default_executor()`. With a `device` they run there, and a call raises
    if that executor lacks it. A run of statements whose ops all have fewer than `min_size` elements
    is left to NumPy. `f.explain()` says what has run where.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a runnext.Executor, not {type(executor).__name__}")
    if device is not None and not isinstance(device, Device | str):
        raise TypeError(f"device must be a name or a Device, not {type(device).__name__}")
    decorate = partial(_wrap, executor=executor, device=device, min_size=_checked_size(min_size))
    return decorate if fn is None else decorate(fn)


def _wrap(fn: Any, executor: Executor | None, device: Device | str | None, min_size: int) -> Any:
    if isinstance(fn, staticmethod | classmethod | property):
        raise TypeError(f"put @{type(fn).__name__} above @parallel, not below it")
    if not callable(fn):
        raise TypeError(f"parallel takes a function, not {type(fn).__name__}")
    if any(test(x) for test in _LAZY for x in (fn, type(fn).__call__)):
        raise TypeError(
            f"{label_of(fn)!r} is a generator or async function, which returns before its work"
            " is done; put @parallel on a plain function that it calls"
        )

    decorated = _Decorated(fn, Options(executor, device, min_size))

    @wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return decorated.choose()(*args, **kwargs)

    wrapper.explain = decorated.explain  # type: ignore[attr-defined]
    return wrapper


class _Decorated:
    def __init__(self, fn: Any, options: Options) -> None:
        self._fn, self._options = fn, options
        self._functions = Functions(options, package_of(_function_in(fn)))
        self._form: Form | None = None
        self._rewritten: Any = None  # replaced whenever the function has changed

    def __reduce__(self) -> Any:
        return _Decorated, (self._fn, self._options)

    def choose(self) -> Any:
        """What to call."""
        fn, options, rewritten = self._fn, self._options, self._rewritten
        options.sightings += 1
        if options.device is not None:
            options.executor._dispatcher.devices.find(options.device)._require_in_use()
        if sys.gettrace() is not None or (_tool and (_tool(_DEBUGGER) or _tool(_COVERAGE))):
            return fn
        if (
            type(fn) is FunctionType
            and (form := self._form) is not None
            and fn.__code__ is form.original
            and fn.__defaults__ is rewritten.__defaults__
            and fn.__kwdefaults__ is rewritten.__kwdefaults__
        ):
            return rewritten
        return self._rewrite()

    def explain(self) -> str:
        if self._form is not None:
            return explain(label_of(self._fn), self._functions, self._form)
        if type(_function_in(self._fn)) is not FunctionType:
            state = "runs unchanged, since it is no Python function"
        elif self._options.sightings:
            state = "has run unchanged, since a debugger or a coverage tool was on"
        else:
            state = "has not run yet"
        return f"{printable(label_of(self._fn))}: {state}"

    def _rewrite(self) -> Any:
        self._rewritten = rewritten = self._functions.rewritten(self._fn)
        if type(inner := _function_in(self._fn)) is FunctionType:
            is_first, self._form = self._form is None, self._functions.form_of(inner)
            explain_at_exit(inner.__code__, self.explain)
            if is_first and self._form.lacks_source:
                logging.getLogger("runnext").warning("%s", self.explain())
        return rewritten


def _function_in(fn: Any) -> Any:
    while isinstance(fn, partial | MethodType):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    method = type(fn).__call__
    return method if type(method) is FunctionType else fn


def _checked_size(min_size: Any) -> int:
    if isinstance(min_size, float) and min_size.is_integer():  # as in `1e6`
        min_size = int(min_size)
    try:
        size = operator.index(min_size)
    except TypeError:
        raise TypeError(f"min_size must be a whole number of elements, not {min_size!r}") from None
    if size < 0:
        raise ValueError("min_size must not be negative")
    return size
