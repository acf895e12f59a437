"""Channels in race mode, with the edges of Go's memory model. Each operation ends a step.

The nth send comes before the nth receive, and that before the end of the send that takes its
place in the buffer. A close comes before whatever finds the channel closed.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from runnext.core import parking
from runnext.core.channel import CLOSED, NOTHING, Channel, Receive, Send
from runnext.core.limit import Limit
from runnext.core.wait_queue import WaitQueue
from runnext.core.waiter import Case, Waiter
from runnext.race.simulation.instrumenting import Method, around, calling_world, swap
from runnext.race.simulation.schedule import World

_LOOP_TURNS = 8  # that an event loop's other coroutines get before a partner must run


class _Ledger:
    """One channel's operations in one world. The holder of the baton writes it."""

    def __init__(self, channel: Channel[Any]) -> None:
        self.capacity = channel._capacity
        # The clock of each that has happened, in order.
        self.sends: list[int] = []
        self.receives: list[int] = []
        self.blocked: dict[Case, int] = {}  # the clock of each
        self.served: dict[Case, int] = {}  # its place in `sends` or `receives`
        self.is_complete = not channel._buffer  # or some were out of sight, and numbers mislead

    def note(self, is_send: bool, clock: int) -> int:
        clocks = self.sends if is_send else self.receives
        clocks.append(clock)
        return len(clocks) - 1

    def clock_before(self, is_send: bool, number: int) -> int | None:
        """None if it is not known."""
        others, number = (
            (self.receives, number - self.capacity) if is_send else (self.sends, number)
        )
        if not self.is_complete or number >= len(others):
            return None
        return others[number] if number >= 0 else 0


_ledgers: WeakKeyDictionary[World, WeakKeyDictionary[Channel[Any], _Ledger]] = WeakKeyDictionary()
_used_outside: WeakSet[Channel[Any]] = WeakSet()  # by a thread that is in no world


def _ledger_of(world: World, channel: Channel[Any]) -> _Ledger:
    ledgers = _ledgers.setdefault(world, WeakKeyDictionary())
    if (ledger := ledgers.get(channel)) is None:
        ledger = ledgers[channel] = _Ledger(channel)
    ledger.is_complete &= channel not in _used_outside
    return ledger


def _release(world: World, *sent: object) -> int:
    """The sender keeps what it sends in hand, so its later writes are watched."""
    if (actor := world.running_actor()) is not None and sent:
        world.detector.share(actor, [("", sent[0])])
    return world.detector.release(actor)


def _acquire(world: World, channel: Channel[Any], clock: int | None, value: object) -> None:
    detector = world.detector
    if (actor := world.running_actor()) is None:
        return
    if value is CLOSED:
        detector.acquire(actor, detector.published(channel, default=detector.finished))
        return
    detector.acquire(actor, detector.finished if clock is None else clock)
    reach = detector.share(actor, [("", value)])
    if actor.age:
        detector.suspect(actor, [array for _, array in reach.arrays])


def _probe_attempt(name: str, is_send: bool) -> None:
    usual = vars(Channel)[name]

    def attempt(channel: Channel[Any], *sent: object) -> Any:
        if (world := calling_world()) is None:
            _used_outside.add(channel)
            return usual(channel, *sent)
        ledger, clock = _ledger_of(world, channel), _release(world, *sent)
        if (value := usual(channel, *sent)) is CLOSED:
            _acquire(world, channel, None, value)
        elif value is not NOTHING:
            number = ledger.note(is_send, clock)
            _acquire(world, channel, ledger.clock_before(is_send, number), value)
            world.pause()
        return value

    swap(Channel, name, attempt)


_probe_attempt("_try_send", is_send=True)
_probe_attempt("_try_receive", is_send=False)


@around(Channel, "close")
def _close(world: World, call: Method, channel: Channel[Any]) -> None:
    world.detector.publish(channel, _release(world))
    call()
    world.pause()


@around(WaitQueue, "append")
def _block(world: World, call: Method, queue: WaitQueue, case: Case, waiter: Waiter) -> None:
    if isinstance(case, Send | Receive):
        _ledger_of(world, case.channel).blocked[case] = _release(world)
    call()


@around(WaitQueue, "serve")
def _serve(world: World, call: Method, queue: WaitQueue, value: object) -> Any:
    case = call()
    if isinstance(case, Send | Receive) and value is not CLOSED:
        ledger = _ledger_of(world, case.channel)
        ledger.is_complete &= case in ledger.blocked
        ledger.served[case] = ledger.note(isinstance(case, Send), ledger.blocked.get(case, 0))
    return case


@around(Waiter, "end")
def _resume(world: World, call: Method, waiter: Waiter) -> Any:
    clocks = {}
    for each in waiter.cases:
        if isinstance(each, Send | Receive):
            ledger = _ledger_of(world, each.channel)
            ledger.blocked.pop(each, None)
            if (number := ledger.served.pop(each, None)) is not None:
                clocks[each] = ledger.clock_before(isinstance(each, Send), number)
    if isinstance(case := call(), Send | Receive):
        _acquire(world, case.channel, clocks.get(case), case.value)
    return case


@around(Waiter, "done")
def _ask_if_done(world: World, call: Method, waiter: Waiter) -> Any:
    """Only an event loop asks."""
    if not call():
        world.poll(waiter, patience=_LOOP_TURNS)
    return call()


@around(parking, "_would_block")
def _poll(world: World, call: Method, cases: Sequence[Case]) -> Any:
    world.poll(world)
    return call()


@around(parking, "_shuffled")
def _choose(world: World, call: Method, cases: Sequence[Case]) -> list[Case]:
    """The schedule says which of the ready cases fires."""
    ready = [case for case in cases if case.is_ready()]
    first = world.choose_among(len(ready))
    return [*ready[first : first + 1], *cases]


@around(Limit, "leave")
def _make_room(world: World, call: Method, limit: Limit, holder: object) -> None:
    world.detector.publish(limit, _release(world))
    call()


@around(Limit, "follow")
def _take_room(world: World, call: Method, limit: Limit, task: object) -> None:
    """Whoever is let in may count on the end of any task that has left."""
    world.detector.acquire(world.running_actor(), world.detector.published(limit))
    call()
