"""Where one actor learns of another's progress, which orders memory or ends a step.

Where it can, a probe sits on the field that carries the news, and so covers all code that reads it.
Code that means something else by a read uses another name for the same slot or method, such as
`Future._done_relaxed`. So no probe looks at its caller, and with race mode off the names are alike.
"""

from concurrent.futures import Future as StandardFuture
from functools import partial
from typing import Any

from runnext.core import submitter
from runnext.core.future import DONE, Future
from runnext.core.futures_compat import WaiterLatch
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope
from runnext.core.task import Task
from runnext.core.when_all import WhenAll
from runnext.memory import history
from runnext.memory.addresses import AddressMap
from runnext.memory.history import History
from runnext.memory.storage import Export, Storage
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation import horizons
from runnext.race.simulation.instrumenting import Method, around, calling_world, swap
from runnext.race.simulation.schedule import World
from runnext.tensor.access import TaskArgument
from runnext.tensor.declared import Granted
from runnext_devices.sync import awaiting
from runnext_devices.sync.event import Event

_LOOP_TURNS = 8  # that an event loop's other coroutines get before an awaited task must run


def _field(kind: type, name: str, on_read: Method, on_write: Method | None = None) -> None:
    slot = vars(kind)[name]

    def read(self: Any) -> Any:
        value = slot.__get__(self)
        if (world := calling_world()) is not None:
            on_read(world, self, value)
        return value

    def write(self: Any, value: Any) -> None:
        if on_write is not None and (world := calling_world()) is not None:
            on_write(world, self, value)
        slot.__set__(self, value)

    swap(kind, name, property(read, write))


def _release_into(world: World, channel: object) -> None:
    world.detector.publish(channel, world.detector.release(world.running_actor()))


def clock_of(world: World, finished: object) -> int:
    """One that was finished out of sight may follow anything."""
    detector = world.detector
    return 0 if finished is DONE else detector.published(finished, default=detector.finished)


def _acquire_from(world: World, finished: object) -> None:
    world.detector.acquire(world.running_actor(), clock_of(world, finished))


def _saw_future(world: World, future: Future[Any], is_done: bool) -> None:
    if is_done:
        _acquire_from(world, future)


def _saw_result(world: World, future: Future[Any], is_done: bool) -> None:
    _saw_future(world, future, is_done)
    if is_done and future._exception is None and (actor := world.running_actor()) is not None:
        reach = world.detector.share(actor, [("", future._result)])
        if actor.age:
            world.detector.suspect(actor, [array for _, array in reach.arrays])


def _finished_future(world: World, future: Future[Any], is_done: bool) -> None:
    if is_done:
        _release_into(world, future)
        horizons.mark(world, future)


def _saw_history(topic: str, world: World, seen: History, listing: object) -> None:
    """Finished work has been struck off, so its absence is the news."""
    world.detector.acquire(world.running_actor(), world.detector.published(seen, topic))


_field(Future, "_done", _saw_future, _finished_future)
_field(Future, "_done_for_result", _saw_result)
_field(History, "reads", partial(_saw_history, "reads"))
_field(History, "writes", partial(_saw_history, "writes"))


@around(history.RemovalCallback, "_on_done")
def _strike_off(world: World, call: Method, entry: Any, future: Future[Any]) -> None:
    for topic, histories in (("reads", entry.read), ("writes", entry.written)):
        for each in histories:
            world.detector.publish(each, clock_of(world, future), topic)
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
            world.detector.publish(task, clock_of(world, source))
        else:
            _acquire_from(world, source)
    if _is_ordered_by_us(task) and (actor := world.running_actor()) is not None:
        horizons.follow_ops(world, actor, horizons.of(world, (task, *task._inputs)))
    return call()


def _is_ordered_by_us(task: Task[Any]) -> bool:
    if not task._is_users():
        return not isinstance(task, WhenAll)
    _, args, kwargs = task._call()
    return any(isinstance(x, Granted | TaskArgument) for x in (*args, *kwargs.values()))


@around(AddressMap, "histories_of")
def _consult_addresses(world: World, call: Method, addresses: AddressMap, array: Any) -> Any:
    _follow_ended(world, array, with_ops=True)
    return call()


@around(AddressMap, "register")
def _register(
    world: World, call: Method, addresses: AddressMap, array: Any, storage: Storage, export: Export
) -> None:
    """A new borrower's history lacks the ops of earlier ones. Any other storage's has its own."""
    _follow_ended(world, array, with_ops=export is storage.borrowed)
    call()


def _follow_ended(world: World, array: Any, *, with_ops: bool) -> None:
    """The caller has waited for the tasks that declared the array, or made its ops wait."""
    if (actor := world.running_actor()) is not None and is_plain_data(array):
        world.detector.follow_declared(actor, array, writes=True)
        if with_ops:
            horizons.follow_ops(world, actor, world.detector.finished)


@around(Scope, "_on_done")
def _member_done(world: World, call: Method, scope: Scope, member: Future[Any]) -> None:
    world.detector.publish(scope, clock_of(world, member))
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


@around(Event, "_has_settled")
def _has_settled(world: World, call: Method, event: Event) -> Any:
    if is_done := call():
        _acquire_from(world, event)
    return is_done


def _poll(world: World, subject: Future[Any] | Event, patience: int) -> bool:
    if not subject._has_settled():
        world.poll(subject, patience=patience)
    return subject._has_settled()


@around(Future, "done")
@around(Event, "done")
def _ask_if_done(world: World, call: Method, subject: Future[Any] | Event) -> bool:
    return _poll(world, subject, patience=1)


@around(awaiting, "poll_to_await")
def _poll_to_await(world: World, call: Method, subject: object) -> Any:
    return _poll(world, subject, _LOOP_TURNS) if isinstance(subject, Future | Event) else call()


@around(Task, "_poll_for_stop")
def _check_cancelled(world: World, call: Method, task: Task[Any]) -> Any:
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
            detector.runtime_clock |= clock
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
    horizons.mark(world, task)
    call()
    if scheduler.platform is world and task._is_users():  # an op's dispatcher pauses instead
        world.pause()


@around(submitter, "adopt")
def _adopt(world: World, call: Method, item: Any) -> Any:
    world.expects_outsiders |= isinstance(item, StandardFuture) and not isinstance(item, Future)
    return call()
