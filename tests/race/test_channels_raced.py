"""Channels, timers and limits under `explore`."""

import numpy as np
import pytest
import trio

import runnext
from runnext import Channel, RaceError, explore

RUNS = 12


def hand_over(ex, capacity, *, reuses=False, is_async=False):
    channel, array = Channel(capacity), np.zeros(4)

    def produce():
        array[:] = 1
        channel.send(array)
        if reuses:
            array[:] = 5
        channel.close()

    def consume():
        channel.receive()[:] += 1

    async def aconsume():
        (await channel.areceive())[:] += 1

    for future in [ex.submit(produce), ex.submit(aconsume if is_async else consume)]:
        future.result()
    return array.sum()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("capacity", [0, 1])
def test_a_send_orders_what_came_before_it_and_no_more(capacity, is_async):
    assert explore(lambda ex: hand_over(ex, capacity, is_async=is_async), runs=RUNS) == 8

    def racy(ex):
        hand_over(ex, capacity, reuses=True, is_async=is_async)

    with pytest.raises(RaceError, match="race") as caught:
        explore(racy, runs=RUNS)
    with pytest.raises(RaceError, match="race"):
        runnext.replay(racy, caught.value.token)


def guarded(ex, capacity):
    lock, array = Channel(capacity), np.zeros(4)

    def add():
        lock.send(None)
        array[:] += 1
        lock.receive()

    with ex.group() as group:
        for _ in range(2):
            group.submit(add)


def test_a_channel_of_one_is_a_lock_and_a_channel_of_two_is_not():
    explore(lambda ex: guarded(ex, 1), runs=RUNS)
    with pytest.raises(RaceError, match="race"):
        explore(lambda ex: guarded(ex, 2), runs=RUNS)


def test_a_limit_of_one_orders_its_tasks():
    def program(ex):
        array = np.zeros(4)
        with ex.group(limit=1) as group:
            for _ in range(3):
                group.submit(np.add, array, 1, out=array)
        return array.sum()

    assert explore(program, runs=RUNS) == 12


def test_the_choice_of_a_select_is_explored_and_replayed():
    def program(ex):
        assert runnext.select(Channel(1).sending(0), Channel(1).sending(0))[0] == 0

    with pytest.raises(RaceError, match="AssertionError") as caught:
        explore(program, runs=60)
    with pytest.raises(RaceError, match="AssertionError"):
        runnext.replay(program, caught.value.token)


def test_time_is_virtual_and_passes_only_when_nothing_works():
    def work():
        for _ in range(30):
            runnext.check_cancelled()
        return "done"

    def program(ex):
        late = ex.options(timeout=3600).submit(Channel().areceive)
        first = runnext.select(runnext.timer(7200), runnext.timer(60))[0]
        return first, ex.options(timeout=1).submit(work).result(), type(late.exception()).__name__

    assert explore(program, runs=4) == (1, "done", "TimeoutError")


def test_polls_and_event_loops_let_their_partners_run():
    def program(ex):
        channel = Channel(1)
        ex.submit(lambda: [channel.send(value) for value in (1, 2)])
        while True:
            try:
                return channel.receive(timeout=0), trio.run(channel.areceive)
            except TimeoutError:
                pass

    assert explore(program, runs=4) == (1, 2)


def test_a_deadlock_names_the_channel():
    with pytest.raises(RaceError, match=r"deadlock[\s\S]*waits to receive from the channel made"):
        explore(lambda ex: ex.submit(Channel().areceive).result(), runs=1, timeout=0.2)
