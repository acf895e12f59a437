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
from runnext.regions.functions import Rewrite, Rewriter
from runnext.regions.options import ParallelOptions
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
    """The type of a function that `parallel` has decorated."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def __get__(self, instance: object, owner: type | None = None) -> "Parallel[..., R_co]": ...

    def explain(self) -> str:
        """Say, for each line, what was fused the last time, and why the rest was not."""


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
    """Decorate a NumPy function, so that its array statements run fused and on every worker.

    The function keeps taking and returning ordinary arrays. On the first call, `parallel` rewrites
    its source so that each *region*, a straight run of array statements, runs as one program with
    no full-size temporaries. Whatever it cannot fuse runs as you wrote it. Functions of your own
    that it calls are treated in the same way.

    ```python
    @runnext.parallel
    def norm(x, y):
        return np.sqrt(x * x + y * y)
    ```

    Side effects, exceptions and warnings are those of the undecorated function. On the CPU the
    results are NumPy's, except that very large sums of floats may round differently, and that the
    sign of a zero or a NaN may differ where NumPy leaves it to the processor. The function runs
    unchanged if its source cannot be found, under a debugger or a coverage tool, and in an install
    without the native engine.

    Parameters:

    - `fn`: the function, or another callable. Without it, `parallel` returns a decorator that has
      the other arguments, as in `@parallel(min_size=100_000)`.
    - `executor`: the executor whose workers help the calling thread. The default is whatever
      `default_executor()` returns at the time of a call.
    - `device`: a device of that executor, or its name, such as `"cuda:0"`. The regions then run
      there, and arrays are copied to and from it as needed. The default is the CPU.
    - `min_size`: a region is left to NumPy unless one of its operations has at least this many
      elements. On the CPU, a region of a single operation needs 16 times as many.

    Returns a function with the signature of `fn`. Its `explain()` returns text that says, for each
    line, what was fused the last time and why the rest was not.

    Raises `TypeError` if `fn` is not callable, is a generator or an `async def` function, or is a
    `staticmethod`, `classmethod` or `property` (put those above `@parallel`), and if another
    argument has the wrong type. Raises `ValueError` if `min_size` is negative. A call raises
    `DeviceError` if the executor does not have `device`, or if that device fails.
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

    decorated = _Decorated(fn, ParallelOptions(executor, device, min_size))

    @wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return decorated.choose()(*args, **kwargs)

    wrapper.explain = decorated.explain  # type: ignore[attr-defined]
    return wrapper


class _Decorated:
    def __init__(self, fn: Any, options: ParallelOptions) -> None:
        self._fn, self._options = fn, options
        self._rewriter = Rewriter(options, package_of(_function_in(fn)))
        self._own_rewrite: Rewrite | None = None
        self._rewritten: Any = None  # replaced whenever the function has changed

    def __reduce__(self) -> Any:
        return _Decorated, (self._fn, self._options)

    def choose(self) -> Any:
        """The rewritten function, or the original if a debugger or a coverage tool is watching."""
        fn, options, rewritten = self._fn, self._options, self._rewritten
        options.activity += 1
        if options.device is not None:
            options.executor._dispatcher.devices.find(options.device)._require_in_use()
        if sys.gettrace() is not None or (_tool and (_tool(_DEBUGGER) or _tool(_COVERAGE))):
            return fn
        if (
            type(fn) is FunctionType
            and (rewrite := self._own_rewrite) is not None
            and fn.__code__ is rewrite.original
            and fn.__defaults__ is rewritten.__defaults__
            and fn.__kwdefaults__ is rewritten.__kwdefaults__
        ):
            return rewritten
        return self._rewrite()

    def explain(self) -> str:
        if self._own_rewrite is not None:
            return explain(label_of(self._fn), self._rewriter, self._own_rewrite)
        if type(_function_in(self._fn)) is not FunctionType:
            state = "runs unchanged, since it is no Python function"
        elif self._options.activity:
            state = "has run unchanged, since a debugger or a coverage tool was on"
        else:
            state = "has not run yet"
        return f"{printable(label_of(self._fn))}: {state}"

    def _rewrite(self) -> Any:
        self._rewritten = rewritten = self._rewriter.rewritten(self._fn)
        if type(inner := _function_in(self._fn)) is FunctionType:
            is_first, self._own_rewrite = (
                self._own_rewrite is None,
                self._rewriter.rewrite_of(inner),
            )
            explain_at_exit(inner.__code__, self.explain)
            if is_first and self._own_rewrite.lacks_source:
                logging.getLogger("runnext").warning("%s", self.explain())
        return rewritten


def _function_in(fn: Any) -> Any:
    """The function behind a partial, a bound method or a callable object."""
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
