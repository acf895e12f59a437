"""Where one actor learns of another's progress, which orders memory or ends a step.

Where it can, a probe sits on the field that carries the news, and so covers all code that reads it.
"""

import sys
from concurrent.futures import Future as StandardFuture
from functools import partial
from types import CodeType
from typing import Any

from runnext.core import submitter
from runnext.core.future import DONE, Future
from runnext.core.futures_compat import WaiterLatch
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope, check_cancelled
from runnext.core.task import Task
from runnext.core.when_all import WhenAll
from runnext.memory import history, region_tracker
from runnext.memory.addresses import AddressMap
from runnext.memory.history import History
from runnext.memory.storage import Export
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation.actors import is_ours
from runnext.race.simulation.instrumenting import Method, around, calling_world, swap
from runnext.race.simulation.schedule import World
from runnext.tensor.declared import _GrantedArray
from runnext_devices.sync.awaiting import until_done
from runnext_devices.sync.event import Event


def _codes(*functions: Any) -> frozenset[CodeType]:
    codes = [function.__code__ for function in functions]
    return frozenset([*codes, *(x for c in codes for x in c.co_consts if type(x) is CodeType)])


# These only keep books: what they see lets the calling code assume nothing.
_CLERKS = _codes(
    *(Task._on_done, WhenAll._on_done, Future._listen, Future.__repr__, Future._describe_state),
    *(region_tracker._unfinished, history.enter, history.RemovalCallback._on_done),
    *(Export.has_escaped, _GrantedArray.accesses),
)


def _field(kind: type, name: str, on_read: Method, on_write: Method | None = None) -> None:
    slot = vars(kind)[name]

    def read(self: Any) -> Any:
        value = slot.__get__(self)
        if (world := calling_world()) is not None and sys._getframe(1).f_code not in _CLERKS:
            on_read(world, self, value)
        return value

    def write(self: Any, value: Any) -> None:
        if on_write is not None and (world := calling_world()) is not None:
            on_write(world, self, value)
        slot.__set__(self, value)

    swap(kind, name, property(read, write))


def _release_into(world: World, channel: object) -> None:
    world.detector.publish(channel, world.detector.release(world.running_actor()))


def _clock_of(world: World, finished: object) -> int:
    """One that was finished out of sight may follow anything."""
    detector = world.detector
    return 0 if finished is DONE else detector.published(finished, default=detector.finished)


def _acquire_from(world: World, finished: object) -> None:
    world.detector.acquire(world.running_actor(), _clock_of(world, finished))


def _saw_future(world: World, future: Future[Any], is_done: bool) -> None:
    if is_done and (actor := world.running_actor()) is not None:
        _acquire_from(world, future)
        if sys._getframe(2).f_code in _READERS and future._exception is None:
            reach = world.detector.share(actor, [("", future._result)])
            if actor.age:
                world.detector.suspect(actor, [array for _, array in reach.arrays])


def _finished_future(world: World, future: Future[Any], is_done: bool) -> None:
    if is_done:
        _release_into(world, future)


def _saw_history(topic: str, world: World, seen: History, listing: object) -> None:
    """Finished work has been struck off, so its absence is the news."""
    world.detector.acquire(world.running_actor(), world.detector.published(seen, topic))


_LOOP_TURNS = 8  # that an event loop's other coroutines get before an awaited task must run
_READERS = _codes(Future.result, Future._wait)
_field(Future, "_done", _saw_future, _finished_future)
_field(History, "reads", partial(_saw_history, "reads"))
_field(History, "writes", partial(_saw_history, "writes"))


@around(history.RemovalCallback, "_on_done")
def _strike_off(world: World, call: Method, entry: Any, future: Future[Any]) -> None:
    for topic, histories in (("reads", entry.read), ("writes", entry.written)):
        for each in histories:
            world.detector.publish(each, _clock_of(world, future), topic)
    call()


@around(History, "absorb")
def _absorb(world: World, call: Method, taker: History, other: History) -> None:
    for topic in ("reads", "writes"):
        world.detector.publish(taker, world.detector.published(other, topic), topic)
    call()


@around(Task, "_take_inputs")
def _take_inputs(world: World, call: Method, task: Task[Any]) -> Any:
    for source in task._inputs:
        if isinstance(task, WhenAll):
            world.detector.publish(task, _clock_of(world, source))
        else:
            _acquire_from(world, source)
    return call()


@around(AddressMap, "histories_of")
@around(AddressMap, "register")
def _consult_addresses(world: World, call: Method, addresses: Any, array: Any, *rest: Any) -> Any:
    """Whoever does has waited for the tasks that declared the array, or made its ops wait."""
    actor = world.running_actor()
    if actor is not None and is_plain_data(array) and sys._getframe(2).f_code not in _CLERKS:
        world.detector.follow_declared(actor, array, writes=True)
    return call()


@around(Scope, "_on_done")
def _member_done(world: World, call: Method, scope: Scope, member: Future[Any]) -> None:
    world.detector.publish(scope, _clock_of(world, member))
    call()


@around(Scope, "next_to_await")
def _leave_group(world: World, call: Method, scope: Scope) -> Any:
    if (member := call()) is None:
        world.detector.acquire(world.running_actor(), world.detector.published(scope))
    return member


@around(Event, "settle")
def _settle(world: World, call: Method, event: Event, *error: Any) -> Any:
    _release_into(world, event)
    return call()


@around(Future, "done")
@around(Event, "done")
def _ask_if_done(world: World, call: Method, subject: Any) -> Any:
    caller = sys._getframe(2)
    if not is_ours(caller) and not call():
        world.poll(subject)
    elif caller.f_code is until_done.__code__ and not call():
        world.poll(subject, patience=_LOOP_TURNS)
    if is_done := call():
        _acquire_from(world, subject)
    return is_done


@around(Task, "_is_told_to_stop")
def _check_cancelled(world: World, call: Method, task: Task[Any]) -> Any:
    if sys._getframe(2).f_code is check_cancelled.__code__:
        world.poll(task, is_working=True)
    return call()


@around(Future, "add_done_callback")
@around(Event, "add_done_callback")
def _add_callback(world: World, call: Any, subject: Any, fn: Method | None = None) -> None:
    """A callback is part of the step that runs it, and comes after the one that added it."""
    callback, detector = fn or call.keywords["fn"], world.detector
    clock = detector.release(adder := world.running_actor())
    if adder is not None:
        detector.share(adder, [("", callback)])

    def watched(finished: Any) -> None:
        if (actor := world.running_actor()) is not None:
            detector.acquire(actor, clock)
            detector.share(actor, [("", callback)])
        elif world.holds_baton():
            detector.backstage |= clock
        try:
            callback(finished)
        finally:  # now, while the callback keeps its arrays alive
            detector.release(world.running_actor())

    call.func(subject, watched)


@around(Event, "_wait")
def _wait_for_event(world: World, call: Method, event: Event, timeout: float | None = None) -> Any:
    if is_done := _wait_or_poll(world, call, event, timeout):
        _acquire_from(world, event)
    return is_done


@around(Future, "_wait")
@around(WaiterLatch, "wait")
def _wait_or_poll(world: World, call: Method, subject: Any, timeout: float | None = None) -> Any:
    if timeout is not None and timeout <= 0:
        world.poll(world)
    return call()


@around(Scheduler, "submit")
def _submit(world: World, call: Method, scheduler: Scheduler, task: Task[Any], *_: Any) -> None:
    world.expects_outsiders |= scheduler.platform is not world
    call()
    if scheduler.platform is world and task._is_users():  # an op's dispatcher pauses instead
        world.pause()


@around(submitter, "adopt")
def _adopt(world: World, call: Method, item: Any) -> Any:
    world.expects_outsiders |= isinstance(item, StandardFuture) and not isinstance(item, Future)
    return call()
