"""Cases for events, and for the hand-offs between a stream device's threads.

The simulator runs each step as late as its waits allow, and reuses a freed block at once.
So a missing wait or an early free gives a wrong answer.
"""

from math import inf

import numpy as np

from runnext_devices.simulated.driver import SimulatedDriver
from runnext_devices.simulated.pool import MemoryPool
from runnext_devices.simulated.timeline import Timeline
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync import service_thread
from runnext_devices.sync.event import Event

X = (np.arange(512) % 251).astype(np.uint8)  # one of the pool's grains, and two unlike chunks


class Card:
    def __init__(self, stage, blocks=64):
        pool = MemoryPool(stage, blocks * X.nbytes)
        pool._has_gil = True  # or each shortage would cost a full collection
        driver = SimulatedDriver("sim", Timeline(stage, 0.0, inf, None), pool)
        self.device = StreamDevice("sim", driver, stage)

    def send(self, array):
        return self.device.send(array.data)[0]

    def resident(self, array):
        buffer, arrived, _ = self.device.send(array.data)
        arrived.wait()
        return buffer

    def plus(self, buffer, amount):
        def add(xp, block):
            return [block + amount]

        return self.device.launch(add, [buffer], [X.nbytes], 0)[0][0]

    def increase(self, buffer, amount):
        def add_in_place(xp, block):
            block += amount
            return []

        return self.device.launch(add_in_place, [buffer], [], 1)[1]

    def receive(self, buffer):
        destination = np.zeros_like(X)
        return destination, self.device.receive(buffer, destination.data)

    def check(self, receipt, expected):
        actual, event = receipt
        event.wait()
        assert (actual == expected).all(), f"wrong answer: {actual[::100]} for {expected[::100]}"


def settle_and_wait(stage):
    event, heard, winners = Event(_platform=stage), [], []

    def settle():
        winners.append(event.settle())

    with stage.exploring():
        stage.spawn(settle)
        stage.spawn(event.add_done_callback, heard.append)
        stage.spawn(settle)
        assert event.wait(), "the wait ended early"
        stage.settle()
    assert heard == [event], f"the callback heard {heard}"
    assert sorted(winners) == [False, True], f"settle() said {winners}"


def _call_service_thread(stage, callers, idle_seconds):
    worker, work, done, serving = (
        service_thread.ServiceThread(stage, "service_thread", lambda: None),
        [],
        [],
        [],
    )

    def job():
        serving.append(True)
        assert len(serving) == 1, "two threads serve at once"
        while work:
            done.append(work.pop())
        stage.give_way()
        serving.pop()

    def call(name):
        work.append(name)
        worker.call(job)

    call("first")
    stage.settle()
    with stage.exploring():
        stage.advance(idle_seconds)
        for name in callers:
            stage.spawn(call, name)
        stage.settle()
    assert sorted(done) == [*callers, "first"], f"every thread is asleep, with {work} not done"


def service_thread_call_and_sleep(stage):
    _call_service_thread(stage, "ab", idle_seconds=0)


def service_thread_call_and_leave(stage):
    _call_service_thread(stage, "ab", idle_seconds=service_thread._LINGER)


def two_callers_and_the_submission_thread(stage):
    card = Card(stage)
    buffer, events, issuing = card.resident(X), [], []
    stage.settle()

    def double(xp, block):
        issuing.append(True)
        assert len(issuing) == 1, "two threads issue kernels"
        stage.give_way()
        block *= 2
        issuing.pop()
        return []

    def launch():
        events.append(card.device.launch(double, [buffer], [], 1)[1])

    with stage.exploring():
        other = stage.spawn(launch)
        launch()
        other.join()
        for event in events:
            event.wait()
    card.check(card.receive(buffer), X * 4)


def watch_and_drain(stage):
    """The third launch waits for room in the window."""
    card = Card(stage)
    buffer = card.resident(X)
    card.increase(buffer, 1).wait()
    stage.settle()
    with stage.exploring():
        events = [card.increase(buffer, 1) for _ in range(3)]
        stage.settle()
    assert all(event.done() for event in events), "every thread is asleep, with work in flight"
    card.check(card.receive(buffer), X + 4)


def send_launch_receive(stage):
    card = Card(stage)
    with stage.exploring():
        card.check(card.receive(card.plus(card.send(X), 1)), X + 1)


def receive_and_overwrite(stage):
    card = Card(stage)
    buffer = card.resident(X)
    with stage.exploring():
        before = card.receive(buffer)
        card.increase(buffer, 1)
        card.check(before, X)
    card.check(card.receive(buffer), X + 1)


def drop_an_input_and_send(stage):
    """The send would take the dropped block, were it free before the kernel has read it."""
    card = Card(stage)
    buffer = card.resident(X)
    with stage.exploring():
        result = card.plus(buffer, 1)
        del buffer
        card.resident(X + 7)
    card.check(card.receive(result), X + 1)


def evict_and_restore(stage):
    card = Card(stage, blocks=1)
    first = card.resident(X)
    second = card.resident(X + 7)
    with stage.exploring():
        card.increase(first, 1)
        card.resident(X + 9)
    assert card.device._stats().evictions == 3, "two buffers fitted"
    card.check(card.receive(first), X + 1)
    card.check(card.receive(second), X + 7)


CASES = [
    settle_and_wait,
    service_thread_call_and_sleep,
    service_thread_call_and_leave,
    two_callers_and_the_submission_thread,
    watch_and_drain,
    send_launch_receive,
    receive_and_overwrite,
    drop_an_input_and_send,
    evict_and_restore,
]
