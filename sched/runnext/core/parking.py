"""Waiting until one of some cases fires: on a thread, in a task, or under an event loop.

A call attempts its cases, and then enlists each one that is still not ready. If one has become
ready meanwhile, it withdraws and begins again. So no wake-up is lost. Go's `select` locks all its
channels at once. Here a call holds one lock at a time, as Ctrl-C could leave some of a list held.

If an event loop's cancellation comes after a value has moved, it is raised at the next wait.
Otherwise the value would be lost, or sent again by a retry.
"""

import sys
import types
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from runnext.core.coroutines import Timed
from runnext.core.current import current
from runnext.core.process import PROCESS
from runnext.core.scope import Scope
from runnext.core.waiter import INTERRUPTED, TIMED_OUT, Case, Waiter, timeout_of
from runnext_devices.sync.awaiting import EventLoop, running_loop, until_done
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.timers import timer_heap
from runnext_devices.sync.waiting import this_thread

if TYPE_CHECKING:
    from runnext.core.hooks import Tracer
    from runnext.core.runner import Runner

_WATCH = PROCESS.deadlock_watch
_asyncgen_hooks = sys.get_asyncgen_hooks


def driving_loop() -> EventLoop | None:
    """`running_loop`, but quick in a task: trio and asyncio both set these hooks as they start."""
    if current.runner is not None and _asyncgen_hooks()[0] is None:
        return None
    return running_loop()


def attempt(cases: Sequence[Case]) -> Case | None:
    for case in cases if len(cases) == 1 else _shuffled(cases):
        if case.attempt():
            return case
    return None


def wait(cases: Sequence[Case], scope: Scope | None, timeout: float | None) -> Case:
    """Block until a case fires, and return it. The caller has already attempted them all."""
    deadline = None if timeout is None else _deadline_of(cases, timeout)
    while True:
        waiter = Waiter(cases, scope)
        try:
            if waiter.enlist():
                _sleep(waiter, None if deadline is None else deadline - timer_heap().clock())
            case = waiter.end()
        except BaseException:
            waiter.abandon()
            raise
        if case is not None or (case := attempt(cases)) is not None:
            return case


@types.coroutine
def park(
    cases: Sequence[Case], scope: Scope | None, timeout: float | None, loop: EventLoop | None
) -> Generator[Any, None, Case]:
    """`wait` for a coroutine. The loop is repeated so that a thread's wait needs no generator."""
    deadline = None if timeout is None else _deadline_of(cases, timeout)
    while True:
        waiter = Waiter(cases, scope)
        try:
            if not waiter.enlist():
                pass
            elif deadline is not None or loop is not None:
                yield from _park_until(waiter, deadline, loop)
            else:
                if not _WATCH.is_armed:
                    _WATCH.arm()
                yield waiter
            case = waiter.end()
        except BaseException:
            waiter.abandon()
            raise
        if case is not None or (case := attempt(cases)) is not None:
            return case


def _deadline_of(cases: Sequence[Case], timeout: float) -> float:
    if timeout <= 0:
        raise _would_block(cases)
    return timer_heap().clock() + timeout


def _sleep(waiter: Waiter, timeout: float | None) -> None:
    runner = current.runner
    try:
        _publish(waiter, runner)
        if timeout is None and not _WATCH.is_armed:
            _WATCH.arm()
        if runner is not None:
            _suspend(runner, waiter, timeout)
        elif (tracer := _any_tracer()) is not None:
            tracer.wait(waiter.traced(), waiter.block, timeout)
        else:
            waiter.block(timeout)
    finally:
        _WATCH.waiters.pop(waiter, None)
    waiter.outcomes.append(TIMED_OUT)


def _any_tracer() -> "Tracer | None":
    """A channel has no executor, so a plain thread's wait goes to the newest that is traced."""
    return next(filter(None, [each.tracer for each in PROCESS.schedulers.members()[::-1]]), None)


def _publish(waiter: Waiter, runner: "Runner | None") -> None:
    waiter.scheduler = None if runner is None else runner.scheduler
    _WATCH.waiters[waiter] = None
    if runner is not None and runner.scheduler.cancelling:
        waiter.decide(INTERRUPTED)


def _suspend(runner: "Runner", waiter: Waiter, timeout: float | None) -> None:
    futures = () if waiter.cases[0].source is None else waiter.futures()
    waiter._demand = None
    try:
        runner.suspender.suspend(
            waiter, timeout, futures, waiter if futures else None, needs_all=False
        )
    except RuntimeError:  # no thread is left; but a value that has moved must not be disowned
        if waiter.withdraw():
            raise


def _park_until(
    waiter: Waiter, deadline: float | None, loop: EventLoop | None
) -> Generator[Any, None, None]:
    heap, entry = timer_heap(), None
    try:
        if deadline is not None:
            entry = heap.add(deadline, waiter)
        if loop is None:
            yield Timed(waiter)
        else:
            yield from _park_in_loop(waiter, loop)
    finally:
        if entry is not None:
            heap.cancel(entry)


def _park_in_loop(waiter: Waiter, loop: EventLoop) -> Generator[Any, None, None]:
    try:
        if (runner := current.runner) is not None:
            _publish(waiter, runner)
        yield from until_done(waiter)
    except loop.Cancelled as cancellation:
        if waiter.withdraw():
            raise
        loop.postpone(cancellation)
    finally:
        _WATCH.waiters.pop(waiter, None)


def _shuffled(cases: Sequence[Case]) -> list[Case]:
    """Race mode replaces this and the next."""
    random_below, order = (this_thread.platform or SYSTEM).random_below, [*cases]
    for last in range(len(order) - 1, 0, -1):
        other = random_below(last + 1)
        order[last], order[other] = order[other], order[last]
    return order


def _would_block(cases: Sequence[Case]) -> TimeoutError:
    return timeout_of(cases)
