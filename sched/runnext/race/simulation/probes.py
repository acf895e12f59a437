"""Probes where one actor learns of another's progress, which orders memory or ends a step.

Where it can, a probe replaces the field that shows the progress, and so covers all code that reads
it. A read that is only bookkeeping uses another name for the same slot or method, such as
`Future._done_relaxed`, or `_has_settled` for `done`. Race mode swaps one name and leaves the other,
so no probe has to look at its caller, and with race mode off the two are the same.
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
from runnext.memory.history import AccessHistory
from runnext.memory.storage import Export, Storage
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation import assumed_order
from runnext.race.simulation.instrumenting import Method, around, calling_simulation, swap
from runnext.race.simulation.schedule import Simulation
from runnext.tensor.access import TaskArgument
from runnext.tensor.declared import DeclaredArgument
from runnext_devices.sync import awaiting
from runnext_devices.sync.event import Event

_LOOP_TURNS = 8  # that an event loop's other coroutines get before an awaited task must run


def _field(kind: type, name: str, on_read: Method, on_write: Method | None = None) -> None:
    slot = vars(kind)[name]

    def read(self: Any) -> Any:
        value = slot.__get__(self)
        if (simulation := calling_simulation()) is not None:
            on_read(simulation, self, value)
        return value

    def write(self: Any, value: Any) -> None:
        if on_write is not None and (simulation := calling_simulation()) is not None:
            on_write(simulation, self, value)
        slot.__set__(self, value)

    swap(kind, name, property(read, write))


def _release_into(simulation: Simulation, channel: object) -> None:
    simulation.detector.publish(channel, simulation.detector.release(simulation.running_actor()))


def clock_of(simulation: Simulation, finished: object) -> int:
    """The clock at which a future or event finished. If no probe saw that, assume everything."""
    detector = simulation.detector
    return 0 if finished is DONE else detector.published(finished, default=detector.finished)


def _acquire_from(simulation: Simulation, finished: object) -> None:
    simulation.detector.acquire(simulation.running_actor(), clock_of(simulation, finished))


def _saw_future(simulation: Simulation, future: Future[Any], is_done: bool) -> None:
    if is_done:
        _acquire_from(simulation, future)


def _saw_result(simulation: Simulation, future: Future[Any], is_done: bool) -> None:
    _saw_future(simulation, future, is_done)
    if is_done and future._exception is None and (actor := simulation.running_actor()) is not None:
        reach = simulation.detector.share(actor, [("", future._result)])
        if actor.age:
            simulation.detector.suspect(actor, [array for _, array in reach.arrays])


def _finished_future(simulation: Simulation, future: Future[Any], is_done: bool) -> None:
    if is_done:
        _release_into(simulation, future)
        assumed_order.record(simulation, future)


def _saw_history(topic: str, simulation: Simulation, seen: AccessHistory, listing: object) -> None:
    """Finished work is removed from a history, so reading one also shows what has finished."""
    simulation.detector.acquire(
        simulation.running_actor(), simulation.detector.published(seen, topic)
    )


_field(Future, "_done", _saw_future, _finished_future)
_field(Future, "_done_for_result", _saw_result)
_field(AccessHistory, "reads", partial(_saw_history, "reads"))
_field(AccessHistory, "writes", partial(_saw_history, "writes"))


@around(history.RemovalCallback, "_on_done")
def _remove_ended(simulation: Simulation, call: Method, entry: Any, future: Future[Any]) -> None:
    for topic, histories in (("reads", entry.read), ("writes", entry.written)):
        for each in histories:
            simulation.detector.publish(each, clock_of(simulation, future), topic)
    call()


@around(AccessHistory, "absorb")
def _absorb(
    simulation: Simulation, call: Method, taker: AccessHistory, other: AccessHistory
) -> None:
    for topic in ("reads", "writes"):
        simulation.detector.publish(taker, simulation.detector.published(other, topic), topic)
    call()


@around(Task, "_take_inputs")
def _take_inputs(simulation: Simulation, call: Method, task: Task[Any]) -> Any:
    for source in task._inputs:
        if isinstance(task, WhenAll):
            simulation.detector.publish(task, clock_of(simulation, source))
        else:
            _acquire_from(simulation, source)
    if _is_ordered_by_us(task) and (actor := simulation.running_actor()) is not None:
        assumed_order.follow_ops(
            simulation, actor, assumed_order.clock_from(simulation, (task, *task._inputs))
        )
    return call()


def _is_ordered_by_us(task: Task[Any]) -> bool:
    if not task._is_users():
        return not isinstance(task, WhenAll)
    _, args, kwargs = task._call()
    return any(isinstance(x, DeclaredArgument | TaskArgument) for x in (*args, *kwargs.values()))


@around(AddressMap, "histories_of")
def _consult_addresses(
    simulation: Simulation, call: Method, addresses: AddressMap, array: Any
) -> Any:
    _follow_ended(simulation, array, with_ops=True)
    return call()


@around(AddressMap, "register")
def _register(
    simulation: Simulation,
    call: Method,
    addresses: AddressMap,
    array: Any,
    storage: Storage,
    export: Export,
) -> None:
    """A new borrower's history lacks the ops of earlier ones. Any other storage's has its own."""
    _follow_ended(simulation, array, with_ops=export is storage.borrowed)
    call()


def _follow_ended(simulation: Simulation, array: Any, *, with_ops: bool) -> None:
    """The caller has waited for the tasks that declared the array, or made its ops wait."""
    if (actor := simulation.running_actor()) is not None and is_plain_data(array):
        simulation.detector.follow_declared(actor, array, writes=True)
        if with_ops:
            assumed_order.follow_ops(simulation, actor, simulation.detector.finished)


@around(Scope, "_on_done")
def _member_done(simulation: Simulation, call: Method, scope: Scope, member: Future[Any]) -> None:
    simulation.detector.publish(scope, clock_of(simulation, member))
    call()


@around(Scope, "next_to_await")
def _leave_group(simulation: Simulation, call: Method, scope: Scope) -> Any:
    if (member := call()) is None:
        simulation.detector.acquire(
            simulation.running_actor(), simulation.detector.published(scope)
        )
    return member


@around(Event, "settle")
def _settle(simulation: Simulation, call: Method, event: Event, *error: Any) -> Any:
    _release_into(simulation, event)
    return call()


@around(Event, "_has_settled")
def _has_settled(simulation: Simulation, call: Method, event: Event) -> Any:
    if is_done := call():
        _acquire_from(simulation, event)
    return is_done


def _poll(simulation: Simulation, subject: Future[Any] | Event, patience: int) -> bool:
    if not subject._has_settled():
        simulation.poll(subject, patience=patience)
    return subject._has_settled()


@around(Future, "done")
@around(Event, "done")
def _ask_if_done(simulation: Simulation, call: Method, subject: Future[Any] | Event) -> bool:
    return _poll(simulation, subject, patience=1)


@around(awaiting, "poll_to_await")
def _poll_to_await(simulation: Simulation, call: Method, subject: object) -> Any:
    return (
        _poll(simulation, subject, _LOOP_TURNS) if isinstance(subject, Future | Event) else call()
    )


@around(Task, "_poll_for_stop")
def _check_cancelled(simulation: Simulation, call: Method, task: Task[Any]) -> Any:
    simulation.poll(task, is_working=True)
    return call()


@around(Future, "add_done_callback")
@around(Event, "add_done_callback")
def _add_callback(
    simulation: Simulation, call: Any, subject: Any, fn: Method | None = None
) -> None:
    """A callback is part of the step that runs it, and comes after the one that added it."""
    callback, detector = fn or call.keywords["fn"], simulation.detector
    clock = detector.release(adder := simulation.running_actor())
    if adder is not None:
        detector.share(adder, [("", callback)])

    def watched(finished: Any) -> None:
        if (actor := simulation.running_actor()) is not None:
            detector.acquire(actor, clock)
            detector.share(actor, [("", callback)])
        elif simulation.is_callers_turn():
            detector.runtime_clock |= clock
        try:
            callback(finished)
        finally:  # now, while the callback keeps its arrays alive
            detector.release(simulation.running_actor())

    call.func(subject, watched)


@around(Event, "_wait")
def _wait_for_event(
    simulation: Simulation, call: Method, event: Event, timeout: float | None = None
) -> Any:
    if is_done := _wait_or_poll(simulation, call, event, timeout):
        _acquire_from(simulation, event)
    return is_done


@around(Future, "_wait")
@around(WaiterLatch, "wait")
def _wait_or_poll(
    simulation: Simulation, call: Method, subject: Any, timeout: float | None = None
) -> Any:
    if timeout is not None and timeout <= 0:
        simulation.poll(simulation)
    return call()


@around(Scheduler, "submit")
def _submit(
    simulation: Simulation, call: Method, scheduler: Scheduler, task: Task[Any], *_: Any
) -> None:
    simulation.expects_unmanaged |= scheduler.platform is not simulation
    assumed_order.record(simulation, task)
    call()
    if scheduler.platform is simulation and task._is_users():  # an op's dispatcher pauses instead
        simulation.pause()


@around(submitter, "adopt")
def _adopt(simulation: Simulation, call: Method, item: Any) -> Any:
    simulation.expects_unmanaged |= isinstance(item, StandardFuture) and not isinstance(
        item, Future
    )
    return call()
