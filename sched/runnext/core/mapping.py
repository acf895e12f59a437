"""`map`: submitting its calls, and giving their results in order.

Calls go in batches where nothing could tell that from a task for each, and otherwise by `submit`.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from inspect import iscoroutinefunction
from itertools import chain, count, islice, repeat
from operator import length_hint
from types import CodeType
from typing import TYPE_CHECKING, Any

from runnext.core.batch import MAX_CALLS, NO_VALUE, Results, has_short_calls
from runnext.core.current import current
from runnext.core.future import Dependency, Future
from runnext.core.scope import Scope, scope_for_task
from runnext.core.text import label_of

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler
    from runnext.core.submitter import Submitter

_CALLS_PER_CARRIER = 20  # with fewer, a task for each call is as quick

# Reading these runs none of the user's code. A generator might wait for the call before.
_INERT = frozenset(
    {list, tuple, range, str, bytes, set, frozenset, dict, deque, repeat, count}
    | {type({}.keys()), type({}.values()), type({}.items())}
)


def start_map(
    submitter: "Submitter",
    fn: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
) -> Generator[Any, None, None]:
    if buffersize is not None and not isinstance(buffersize, int):
        raise TypeError("buffersize must be an integer or None")
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")
    scheduler = submitter._scheduler
    clock, least = scheduler.clock, _CALLS_PER_CARRIER * scheduler.settings.io_workers
    deadline = None if timeout is None else clock() + timeout
    if (
        buffersize is None
        and _are_long_and_inert(iterables, least)
        and _may_batch(submitter)
        and _pays_to_batch(scheduler, fn)
    ):
        return _results(_submit_batches(submitter, fn, iterables, least), iter(()), deadline, clock)
    upcoming = (submitter.submit(fn, *args) for args in zip(*iterables, strict=False))
    return _results(deque(islice(upcoming, buffersize)), upcoming, deadline, clock)


def _are_long_and_inert(iterables: tuple[Iterable[Any], ...], least: int) -> bool:
    for iterable in iterables:
        kind = type(iterable)
        if kind not in _INERT and kind is not getattr(sys.modules.get("numpy"), "ndarray", None):
            return False
        try:
            if length_hint(iterable, least) < least:
                return False
        except OverflowError:  # a vast range
            pass
    return True


def _may_batch(submitter: "Submitter") -> bool:
    """False if something deals with tasks one by one."""
    scheduler, scope = submitter._scheduler, _scope_of(submitter)
    return not (
        submitter._submits_each
        or submitter._after
        or scheduler.policies
        or scheduler.observer is not None
        or (scope is not None and type(scope) is not Scope)  # as with a progress bar
        or submitter._has_custom_submit()
    )


def _pays_to_batch(scheduler: "Scheduler", fn: Callable[..., Any]) -> bool:
    """A carrier costs a little more than a task, so it must have a chance of a stretch."""
    # A reader's own worker goes back to it after each call, so stretches need another.
    is_in_task = (runner := current.runner) is not None and runner.scheduler is scheduler
    has_no_helper = is_in_task and (scheduler.inline or not scheduler.pool.idle)
    return not (has_no_helper or iscoroutinefunction(fn))


def _scope_of(submitter: "Submitter") -> Scope | None:
    return submitter._scope or scope_for_task(submitter._scheduler)


def _submit_batches(
    submitter: "Submitter",
    fn: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    least: int,
) -> deque[Future[Any] | Results]:
    name = label_of(fn) if submitter._name is None else submitter._name
    scope, line = _scope_of(submitter), _line_of_map()
    scheduler = submitter._scheduler
    cost, is_unary = scheduler.costs.of(fn), len(iterables) == 1
    source = iter(iterables[0]) if is_unary else zip(*iterables, strict=False)
    may_depend = any(type(iterable) is not range for iterable in iterables)
    ahead: deque[Future[Any] | Results] = deque()
    while items := [*islice(source, MAX_CALLS)]:
        arguments = items if is_unary else chain.from_iterable(items)
        saves_nothing = len(items) < least or not has_short_calls(scheduler, cost)
        if saves_nothing or (may_depend and _has_dependency(arguments)):
            for args in zip(items) if is_unary else items:
                ahead.append(submitter.submit(fn, *args))
        else:
            ahead.append(results := Results(scheduler, cost, items, is_unary=is_unary))
            results.batch.submit(fn, name, scope, line)
    return ahead


def _has_dependency(arguments: Iterable[Any]) -> bool:
    return any(map(isinstance, arguments, repeat(Dependency)))


def _line_of_map() -> tuple[CodeType, int]:
    """The line that called `Submitter.map`, or that method's own if C called it."""
    frame = sys._getframe(3)
    frame = frame.f_back or frame
    return frame.f_code, frame.f_lasti


def _results(
    ahead: deque[Any],  # of futures, and of the `Results` of batches
    upcoming: Iterator[Future[Any]],
    deadline: float | None,
    clock: Callable[[], float],
) -> Generator[Any, None, None]:
    has_failed = False
    values: list[Any] = []
    try:
        while ahead:
            if type(ahead[0]) is not Results:
                ahead.extend(islice(upcoming, 1))
                # It stays in `ahead` while we wait, to be cancelled on a timeout.
                ahead[0].result(None if deadline is None else deadline - clock())
                yield ahead.popleft().result()
                continue
            values = ahead[0].values
            while values:
                if values[-1] is not NO_VALUE or not _put_future_first(ahead, deadline, clock):
                    yield values.pop()
                else:
                    break  # to read that future, and then come back
            else:
                ahead.popleft()
    except Exception:
        has_failed = bool(ahead) and getattr(ahead[0], "_exception", None) is not None
        raise
    finally:
        values = []  # a traceback holds this frame
        while ahead:
            if type(ahead[0]) is Results:
                ahead[0].close(has_failed=has_failed)
            elif not ahead[0].cancel() and ahead[0]._done and has_failed:
                ahead[0]._error()  # the first failure stands for the rest in the log
            ahead.popleft()


def _put_future_first(
    ahead: deque[Any], deadline: float | None, clock: Callable[[], float]
) -> bool:
    """Wait until a batch's next call has a future or a value. False if it is a value."""
    future = ahead[0].take_future(None if deadline is None else deadline - clock())
    if future is not None:
        ahead.appendleft(future)
    return future is not None
