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
from runnext.race.simulation.instrumenting import Method, around, calling_simulation, swap
from runnext.race.simulation.schedule import Simulation

_LOOP_TURNS = 8  # that an event loop's other coroutines get before a partner must run


class _ChannelClocks:
    """The clocks of one channel's operations in one run. Only the running thread writes it."""

    def __init__(self, channel: Channel[Any]) -> None:
        self.capacity = channel._capacity
        # The clock of each that has happened, in order.
        self.sends: list[int] = []
        self.receives: list[int] = []
        self.blocked: dict[Case, int] = {}  # the clock of each
        self.served: dict[Case, int] = {}  # its place in `sends` or `receives`
        self.is_complete = not channel._buffer  # False if no probe saw some of them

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


_clocks_by_simulation: WeakKeyDictionary[
    Simulation, WeakKeyDictionary[Channel[Any], _ChannelClocks]
] = WeakKeyDictionary()
_used_outside: WeakSet[Channel[Any]] = WeakSet()  # by a thread that is in no simulation


def _clocks_of(simulation: Simulation, channel: Channel[Any]) -> _ChannelClocks:
    by_channel = _clocks_by_simulation.setdefault(simulation, WeakKeyDictionary())
    if (channel_clocks := by_channel.get(channel)) is None:
        channel_clocks = by_channel[channel] = _ChannelClocks(channel)
    channel_clocks.is_complete &= channel not in _used_outside
    return channel_clocks


def _release(simulation: Simulation, *sent: object) -> int:
    """The sender can still reach what it sends, so its later writes to that are watched."""
    if (actor := simulation.running_actor()) is not None and sent:
        simulation.detector.share(actor, [("", sent[0])])
    return simulation.detector.release(actor)


def _acquire(
    simulation: Simulation, channel: Channel[Any], clock: int | None, value: object
) -> None:
    detector = simulation.detector
    if (actor := simulation.running_actor()) is None:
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
        if (simulation := calling_simulation()) is None:
            _used_outside.add(channel)
            return usual(channel, *sent)
        channel_clocks, clock = _clocks_of(simulation, channel), _release(simulation, *sent)
        if (value := usual(channel, *sent)) is CLOSED:
            _acquire(simulation, channel, None, value)
        elif value is not NOTHING:
            number = channel_clocks.note(is_send, clock)
            _acquire(simulation, channel, channel_clocks.clock_before(is_send, number), value)
            simulation.pause()
        return value

    swap(Channel, name, attempt)


_probe_attempt("_try_send", is_send=True)
_probe_attempt("_try_receive", is_send=False)


@around(Channel, "close")
def _close(simulation: Simulation, call: Method, channel: Channel[Any]) -> None:
    simulation.detector.publish(channel, _release(simulation))
    call()
    simulation.pause()


@around(WaitQueue, "append")
def _block(
    simulation: Simulation, call: Method, queue: WaitQueue, case: Case, waiter: Waiter
) -> None:
    if isinstance(case, Send | Receive):
        _clocks_of(simulation, case.channel).blocked[case] = _release(simulation)
    call()


@around(WaitQueue, "serve")
def _serve(simulation: Simulation, call: Method, queue: WaitQueue, value: object) -> Any:
    case = call()
    if isinstance(case, Send | Receive) and value is not CLOSED:
        channel_clocks = _clocks_of(simulation, case.channel)
        channel_clocks.is_complete &= case in channel_clocks.blocked
        channel_clocks.served[case] = channel_clocks.note(
            isinstance(case, Send), channel_clocks.blocked.get(case, 0)
        )
    return case


@around(Waiter, "end")
def _resume(simulation: Simulation, call: Method, waiter: Waiter) -> Any:
    clocks = {}
    for each in waiter.cases:
        if isinstance(each, Send | Receive):
            channel_clocks = _clocks_of(simulation, each.channel)
            channel_clocks.blocked.pop(each, None)
            if (number := channel_clocks.served.pop(each, None)) is not None:
                clocks[each] = channel_clocks.clock_before(isinstance(each, Send), number)
    if isinstance(case := call(), Send | Receive):
        _acquire(simulation, case.channel, clocks.get(case), case.value)
    return case


@around(Waiter, "done")
def _ask_if_done(simulation: Simulation, call: Method, waiter: Waiter) -> Any:
    """Only an event loop asks."""
    if not call():
        simulation.poll(waiter, patience=_LOOP_TURNS)
    return call()


@around(parking, "_would_block")
def _poll(simulation: Simulation, call: Method, cases: Sequence[Case]) -> Any:
    simulation.poll(simulation)
    return call()


@around(parking, "_shuffled")
def _choose(simulation: Simulation, call: Method, cases: Sequence[Case]) -> list[Case]:
    """The schedule says which ready case fires, so that choice is explored and replayed too."""
    ready = [case for case in cases if case.is_ready()]
    first = simulation.choose_among(len(ready))
    return [*ready[first : first + 1], *cases]


@around(Limit, "leave")
def _make_room(simulation: Simulation, call: Method, limit: Limit, holder: object) -> None:
    simulation.detector.publish(limit, _release(simulation))
    call()


@around(Limit, "follow")
def _take_room(simulation: Simulation, call: Method, limit: Limit, task: object) -> None:
    """A task that a group's limit admits comes after every task that has left the group."""
    simulation.detector.acquire(simulation.running_actor(), simulation.detector.published(limit))
    call()
