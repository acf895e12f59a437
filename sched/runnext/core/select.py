"""Go's `select`: exactly one of several channel operations, futures and events."""

import concurrent.futures
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

from runnext.core.channel import CLOSED, Channel, Receive, Send, Sending
from runnext.core.future import Future
from runnext.core.parking import attempt, driving_loop, park, wait
from runnext.core.scope import cancellation_point
from runnext.core.settings import seconds_or_none
from runnext.core.submitter import adopt
from runnext.core.waiter import Case, Waiter
from runnext_devices.sync.event import Event

Selectable: TypeAlias = Channel[Any] | Sending | concurrent.futures.Future[Any] | Event


def select(*cases: Selectable, timeout: float | None = None) -> tuple[int, Any]:
    """Block until one of `cases` is ready, carry out only that one, and return `(index, value)`.

    ```python
    index, value = runnext.select(results, runnext.timer(1.0))
    ```

    | Case | It is ready when | Value |
    |---|---|---|
    | A `Channel` | A value can be received | That value |
    | `channel.sending(x)` | `x` can be sent | `None` |
    | A future, of any executor | It is done | Its result |
    | An `Event` | It has settled | `None` |

    If several cases are ready, it chooses one at random. The others are left as they were.

    **Raises** whatever the chosen case raises, such as `ChannelClosed` or a future's error. It also
    raises `TimeoutError` if no case is ready within `timeout` seconds, and `CancelledError` if the
    caller is cancelled. With `timeout=0` it never blocks.
    """
    timeout, options = seconds_or_none("timeout", timeout), _cases_of(cases)
    scope = cancellation_point()
    if (case := attempt(options)) is None:
        for option in options:
            if isinstance(option, Send | Receive):
                option.channel._check_may_block(timeout)
        case = wait(options, scope, timeout)
    # No call is made on a received value's way out, since Ctrl-C could land after one.
    if case.value is _FINISHED:
        return case.outcome[0], _outcome_of(case)
    if case.value is CLOSED:
        raise _closed_error(case)
    return case.outcome[0], case.value


async def aselect(*cases: Selectable, timeout: float | None = None) -> tuple[int, Any]:
    """Like `select`, for an `async def` task, trio or asyncio. It blocks no thread."""
    timeout, options = seconds_or_none("timeout", timeout), _cases_of(cases)
    if (loop := driving_loop()) is not None:
        await loop.checkpoint()
    scope = cancellation_point()
    if (case := attempt(options)) is None:
        case = await park(options, scope, timeout, loop)
    if case.value is _FINISHED:
        assert isinstance(case, Finish)
        return case.outcome[0], await case.source  # a cluster's result has yet to be fetched
    if case.value is CLOSED:
        raise _closed_error(case)
    return case.outcome[0], case.value


_FINISHED = object()  # in place of a value, which the future keeps


class Finish(Case):
    """The end of a future or an event."""

    __slots__ = ("_unsubscribe", "source")

    source: Future[Any] | Event

    def __init__(self, source: Future[Any] | Event, outcome: tuple[int] = (0,)) -> None:
        self.source = source
        self.outcome = outcome
        self.value = _FINISHED
        self._unsubscribe: Callable[[], object] | None = None

    def attempt(self) -> bool:
        return self.source._has_settled()

    is_ready = attempt

    def enlist(self, waiter: Waiter) -> bool:
        self._unsubscribe = self.source._subscribe(partial(waiter.decide, self.outcome[0]))
        return True

    def leave(self) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()
            self._unsubscribe = None

    def describe(self) -> str:
        return "for an event" if isinstance(self.source, Event) else self.source._describe_wait()


def _cases_of(given: tuple[Selectable, ...]) -> list[Case]:
    if not given:
        raise ValueError("select needs at least one case")
    cases: list[Case] = []
    for index, item in enumerate(given):
        if isinstance(item, Channel):
            cases.append(Receive(item, (index,)))
        elif isinstance(item, Sending):
            cases.append(Send(item.channel, item.value, (index,)))
        elif isinstance(item, Future | Event):
            cases.append(Finish(item, (index,)))
        elif isinstance(item, concurrent.futures.Future):
            cases.append(Finish(_twin_of(item), (index,)))
        else:
            raise TypeError(
                f"case {index} must be a channel, channel.sending(x), a future or an event, "
                f"not {type(item).__name__}"
            )
    return cases


# A foreign future's callback keeps its twin alive.
_twins: WeakKeyDictionary[concurrent.futures.Future[Any], ref[Future[Any]]] = WeakKeyDictionary()


def _twin_of(foreign: concurrent.futures.Future[Any]) -> Future[Any]:
    """A runnext future that mirrors `foreign`.

    All calls share it, since a done-callback cannot be removed. It may lag, so one that is done
    gets a new twin.
    """
    twin = None if foreign.done() or foreign not in _twins else _twins[foreign]()
    if twin is None:
        twin = adopt(foreign)
        _twins[foreign] = ref(twin)
    return twin


def _outcome_of(case: Case) -> Any:
    assert isinstance(case, Finish)
    if isinstance(case.source, Event):
        case.source.wait()
        return None
    return case.source.result()


def _closed_error(case: Case) -> Exception:
    assert isinstance(case, Send | Receive)
    return case.channel._closed_error()
